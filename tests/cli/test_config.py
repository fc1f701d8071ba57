"""Overrides, and the configs that they compose."""

import os
import re
from pathlib import Path

import hydra
import pytest
import synthetic_data
from helpers import call_main
from hydra.core.global_hydra import GlobalHydra
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import PROJECT_ROOT, run_module

import curlrun
from curlrun import CurlrunError
from curlrun.cli.config import (
    USER_DATA_EXPERIMENTS,
    compose_config,
    compose_hydra_config,
    parse_overrides,
    quote_override,
)
from curlrun.config.registry import BUILT_IN_COMPONENTS


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.blocksize=3", "did you mean block_size"),
        ("trian.steps=3", "did you mean train"),
        ("train.stpes=3", "train.stpes is not a setting here: did you mean steps"),
        ("objective=supervised objective.k=3", "objective.k is not a setting"),
        ("sampler=labels", "sampler=labels is incompatible with BlockLoss"),
        ("+train.augment.blur=1", "train.augment.blur is not a setting"),
        ("+encoder.width=3", "encoder.width is not a setting"),
        ("objective.k=0", "objective.k=0 is not valid: it should be greater than 0 or 'all'"),
        ("train.lr=fast", "train.lr=fast is not valid"),
        ("objective.k=500", "needs at least 501 blocks"),
        ("objective.block_size=500", "largest group has 147"),
        ("encoder=vgg16", "VGG16 takes image items, but the data has vector items"),
        ("encoder=vgg", "no encoder named vgg"),
        ("experiment=cifar100", r"\+experiment=NAME"),
        ("objective.k=1,2", "add -m"),
        ("objective.k", "objective.k: expected key=value"),
        ("+experiment=images", "dataset.path must be set"),
        ("+experiment=images dataset.path=nowhere", "dataset.path=nowhere does not exist"),
        ("+experiment=wiki3029 objective=quickthoughts", "needs sentences in their order"),
        ("objective=rotation", "does not work on vector"),
        ("device=cuda:99", "CUDA devices"),
        ("device=mps", "mps is not supported: use auto, cpu, cuda or cuda:N"),
        ("eval.similarity=x", "needs a text encoder"),
        ("eval.figure=top-1/mu5", "did you mean top-1/mu-5"),
        ("dataset.blocks=900000000", "past curlrun's limit"),
    ],
)
def test_run_rejects_invalid_override_in_one_line_and_writes_nothing(run, overrides, message):
    with pytest.raises(CurlrunError, match=message) as exception_info:
        run(*overrides.split())
    assert "\n" not in str(exception_info.value)
    assert not list(Path().iterdir())


@given(
    st.text(st.sampled_from("aé0_ ,=()[]{}'\\$:\"*"), min_size=1).filter(
        lambda text: not (len(text) > 1 and text[0] == text[-1] in "'\"")
    )
    | st.sampled_from(["2024_01", "007", "1e3", "true", "a${b}", "a\\${b}", "choice(a,b)"])
)
def test_compose_config_keeps_path_verbatim(path):
    assert compose_config("dataset=cifar100", f"dataset.path={path}").dataset.settings["path"] == path


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("first,second", ["first", "second"]),
        ("choice(first,second)", ["first", "second"]),
        ("choice(café, 2024_01)", ["café", "2024_01"]),
        ("choice('a,b', c)", ["a,b", "c"]),
        ("'a,b',c", ["a,b", "c"]),
        ("Bob's,Al's", ["Bob's", "Al's"]),
        ("first,null", ["first", None]),
        ("sort(second,first)", ["first", "second"]),
    ],
)
def test_quote_override_keeps_sweep_elements(value, expected):
    override = parse_overrides([quote_override(f"study={value}", is_sweep=True)])["study"]
    assert [getattr(element, "text", element) for element in override.value().list] == expected


def test_quote_override_does_not_split_existing_path():
    Path("a,b").touch()
    assert parse_overrides([quote_override("dataset.path=a,b", is_sweep=True)])["dataset.path"].value() == "a,b"


def test_run_directory_defaults_to_dataset_name(run, capsys):
    results = run("dataset=cifar100", "eval.trained=false")
    assert re.search(r"outputs/cifar100/\d{4}-\d\d-\d\d_[\d-]{8}_\w{6}$", results["folder"])
    assert "+experiment=cifar100_cpu" in capsys.readouterr().out


def test_run_directory_follows_hydra_run_dir(run):
    results = run("hydra.run.dir=runs/${name}/${hydra:runtime.choices.encoder}")
    assert results["folder"] == str(Path("runs/digits/mlp").resolve())


def test_compose_config_restores_callers_hydra():
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        caller_hydra = GlobalHydra.instance().hydra
        compose_config()
        assert GlobalHydra.instance().hydra is caller_hydra


def test_config_dir_adds_choices(capsys):
    Path("my_conf/encoder").mkdir(parents=True)
    Path("my_conf/encoder/narrow.yaml").write_text("{_target_: mlp, dim: 3}")
    call_main("--config-dir", "my_conf", "--help")
    assert " narrow," in capsys.readouterr().out
    call_main("encoder=narrow", "--config-dir", "my_conf", "--cfg", "job", "--package", "encoder.dim")
    assert capsys.readouterr().out == "3\n"


def test_config_dir_must_exist():
    with pytest.raises(CurlrunError, match="my_conf does not exist"):
        curlrun.run(config_dir="my_conf")


def test_stored_config_has_no_module_paths(run):
    assert "curlrun." not in Path(run("+experiment=wiki3029_cpu")["folder"], "config.yaml").read_text()


@pytest.mark.parametrize("section", ["sampler", "objective"])
def test_choices_cover_built_in_components(section):
    for name in BUILT_IN_COMPONENTS[section].keys() - {"block"}:  # the target of `logistic` and `hinge`
        assert compose_hydra_config([f"{section}={name}"])[section]["_target_"] == name


def test_choices_include_documented_user_data_experiments():
    names = [f"{reader}{suffix}" for reader in ("images", "texts", "table", "pairs") for suffix in ("", "_pretrained")]
    assert {*USER_DATA_EXPERIMENTS} == {*names, *(f"{name}_images" for name in names[4:])}
    config = compose_config("+experiment=pairs_pretrained_images", "dataset.path=x")
    assert config.name == "pairs_pretrained_images"
    assert config.dataset.target == "pairs"
    assert config.encoder.target == "timm"


def test_compose_config_selects_image_experiment_for_table_of_image_paths():
    image_paths = synthetic_data.write_image_groups(Path("photos"), 2, 2).rglob("*.png")
    synthetic_data.write_csv("photos.csv", [["file", "product"], *([path, path.parent.name] for path in image_paths)])
    config = compose_config(
        "+experiment=table", "dataset.path=photos.csv", "dataset.item=file", "dataset.group=product"
    )
    assert config.name == "table_images"


def test_public_names_have_static_types():
    statements = [f"reveal_type(curlrun.{name})" for name in curlrun.__all__]
    statements += [
        "reveal_type(curlrun.run()['metrics']['top-1']['mu'])",
        "reveal_type(curlrun.certify([], [])['tau'])",
    ]
    Path("client.py").write_text("\n".join(["import curlrun", *statements]))
    options = (
        "--config-file",
        PROJECT_ROOT / "pyproject.toml",
        "--cache-dir",
        PROJECT_ROOT / ".mypy_cache",
    )
    process = run_module("client.py", *options, module="mypy", env=os.environ | {"MYPYPATH": str(PROJECT_ROOT / "src")})
    type_names = re.findall(r'Revealed type is "(.*)"', process.stdout)
    assert process.returncode == 0, process.stdout
    assert len(type_names) == len(statements), process.stdout
    assert not [name for name in type_names if re.search(r"(^|-> )Any$", name)]
    assert all(name.endswith("float") for name in type_names[-2:])
    assert all(getattr(curlrun, name) for name in curlrun.__all__)
