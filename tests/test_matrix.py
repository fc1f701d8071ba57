"""Each combination of dataset, sampler, encoder and objective trains, or raises the error that is listed here."""

import itertools
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
import torch
from synthetic_data import QUICK_OVERRIDES

from curlrun import CurlrunError
from curlrun.cli.config import (
    CONFIG_DIRECTORY,
    USER_DATA_EXPERIMENTS,
    compose_config,
    compose_hydra_config,
    quote_override,
    resolve_config,
)
from curlrun.config.registry import BUILT_IN_COMPONENTS
from curlrun.config.schema import Config
from curlrun.experiment.components import load_dataset, validate_components
from curlrun.pipeline import build_experiment
from scripts.trainers import create_trainer

PATHS = {
    "images": "photos",
    "texts": "articles",
    "corpus": "articles",
    "vectors": "v.npz",
    "table": "t.csv",
    "pairs": "t.csv",
}
COLUMNS = {"table": {"item": "message", "group": "ticket"}, "pairs": {"item": "message", "other": "ticket"}}
KINDS = {"cifar100": "image", "images": "image", "digits": "vector", "gaussian": "vector", "vectors": "vector"}
ENCODERS = {
    "image": ["mlp", "convnet", "vgg16", "resnet18", "timm"],
    "vector": ["mlp", "linear"],
    "text": ["mean_words", "gru", "lstm", "transformer", "word_vectors"],
}
SLOW_ENCODERS = ["vgg16", "resnet18", "timm", "transformer"]
# `encoder=` cannot select these: a classifier or a model's name does.
IMPLICIT_ENCODERS = {"standardised", "static_words", "transformers_image"}
SMALL_SETTINGS = {
    "word_dim": 12,
    "min_count": 1,
    "hidden": 4,
    "widths": [4, 4],
    "k": 2,
    "block_size": 1,
    "subsample": 0,
}
MODEL_DIRECTORIES = {"timm": "net", "transformer": "bert"}
ALTERNATIVE_LOSSES = ["supcon", "debiased", "spectral", "moco", "byol", "vicreg", "barlow_twins"]
LOSSES = ["logistic", "hinge", *ALTERNATIVE_LOSSES]
METHOD_SAMPLERS = {
    "quickthoughts": "adjacent",
    "augmentation": "augment",
    "rotation": "augment",
    "supervised": "labels",
    "word2vec": "words",
}
OBJECTIVES = [*LOSSES, *METHOD_SAMPLERS]
BLOCK_SAMPLERS = ["blocks", "balanced", "adjacent", "augment"]
SAMPLERS = [*BLOCK_SAMPLERS, "labels", "words"]


def get_expected_error(dataset, sampler, encoder, objective):
    """Return a substring of the combination's error message, or None if the combination is valid."""
    kind = KINDS.get(dataset, "text")
    default_sampler = METHOD_SAMPLERS.get(objective, "blocks")
    if sampler == "auto":
        sampler = default_sampler
    compatible_samplers = (
        BLOCK_SAMPLERS if objective in (*LOSSES, "quickthoughts", "augmentation") else [default_sampler]
    )
    rules = [
        (encoder not in ENCODERS[kind], "items, but the data has"),
        (objective == "word2vec" and encoder != "word_vectors", "needs encoder=word_vectors"),
        (objective in ("rotation", "augmentation") and kind != "image", "does not work on"),
        (encoder == "word_vectors" and objective != "word2vec", "is for objective=word2vec"),
        (sampler not in compatible_samplers, "is incompatible with"),
        (sampler == "adjacent" and dataset not in ("imdb", "texts", "table"), "needs sentences in their order"),
        (sampler == "balanced" and dataset in ("cifar100", "wiki3029", "digits", "gaussian"), "always redrawn"),
        (sampler in ("blocks", "balanced") and dataset == "corpus", "No group has two"),
        (sampler == "labels" and dataset in ("corpus", "pairs"), "needs labels"),
    ]
    return next((message for is_violated, message in rules if is_violated), None)


@cache
def get_small_settings(section, name):
    settings = dict(compose_hydra_config([f"{section}={name}"])[section])
    for key in settings.keys() & SMALL_SETTINGS.keys():
        if (name, key) != ("mlp", "hidden"):
            settings[key] = SMALL_SETTINGS[key]
    if name in MODEL_DIRECTORIES:
        settings["model"] = MODEL_DIRECTORIES[name]
    if name == "rotation":
        settings.pop("block_size", None)
    return settings


def iter_combinations(dataset):
    """Yield (sampler, encoder, objective), without the slow combinations that others cover."""
    encoders = sorted(BUILT_IN_COMPONENTS["encoder"].keys() - IMPLICIT_ENCODERS)
    for sampler, encoder, objective in itertools.product(["auto", *SAMPLERS], encoders, OBJECTIVES):
        is_slow = encoder in SLOW_ENCODERS and encoder in ENCODERS[KINDS.get(dataset, "text")]
        # A slow encoder is combined once with each sampler and once with each objective.
        if is_slow and (dataset not in ("images", "texts") or (sampler != "auto" and objective != "logistic")):
            continue
        # These losses accept the same batches as hinge.
        if objective in ALTERNATIVE_LOSSES and (is_slow or sampler not in ("auto", "labels")):
            continue
        yield sampler, encoder, objective


def test_matrix_lists_every_encoder_and_sampler():
    assert set(BUILT_IN_COMPONENTS["encoder"]) == IMPLICIT_ENCODERS.union(*ENCODERS.values())
    assert set(BUILT_IN_COMPONENTS["sampler"]) == set(SAMPLERS)


@pytest.mark.parametrize("dataset", BUILT_IN_COMPONENTS["dataset"])
def test_combination_trains_or_raises_expected_error(dataset):
    synthetic_data.write_image_groups(Path("photos"), group_size=6)
    synthetic_data.write_articles(Path("articles"), line_count=20)
    synthetic_data.write_csv("t.csv", synthetic_data.generate_ticket_rows(12, 6))
    np.savez("v.npz", *synthetic_data.generate_blobs([10] * 8))
    synthetic_data.save_tiny_timm()
    synthetic_data.save_tiny_transformer()
    overrides = [f"dataset={dataset}", "train.batch_size=12", *QUICK_OVERRIDES]
    overrides += [f"dataset.{key}={column}" for key, column in COLUMNS.get(dataset, {}).items()]
    if dataset in PATHS:
        overrides.append(f"dataset.path={PATHS[dataset]}")
    base_config = resolve_config(compose_hydra_config(list(map(quote_override, overrides))))
    split = load_dataset(Config(**base_config))
    for combination in iter_combinations(dataset):
        sampler, encoder, objective = combination
        components = {
            "sampler": {"_target_": sampler},
            "encoder": get_small_settings("encoder", encoder),
            "objective": get_small_settings("objective", objective),
        }
        expected_error = get_expected_error(dataset, *combination)
        try:
            experiment = build_experiment(Config(**base_config | components), split)
        except CurlrunError as error:
            assert expected_error is not None, (combination, error)
            assert expected_error in str(error), combination
            continue
        assert expected_error is None, combination
        trainer = create_trainer(experiment, torch.device("cpu"))
        trainer.train_step(trainer.fetch_batch(experiment.sampling.batches(0)))
        assert trainer.metrics.totals.isfinite().all(), combination


@pytest.mark.parametrize(
    "recipe",
    sorted([*(path.stem for path in (CONFIG_DIRECTORY / "experiment").glob("*.yaml")), *USER_DATA_EXPERIMENTS]),
)
def test_recipe_accepts_every_encoder_and_objective(recipe):
    dataset = compose_hydra_config([f"+experiment={recipe}"]).dataset
    # Iteration yields a key whose value is missing, but `in` is false for it.
    overrides = [f"+experiment={recipe}", *(f"dataset.{key}=x" for key in dataset if key not in dataset)]
    default_encoder = compose_config(*overrides).encoder.target
    encoders = {name for names in ENCODERS.values() if default_encoder in names for name in names}
    if default_encoder == "mlp":
        encoders = {"linear"}
    for encoder, objective in itertools.zip_longest(sorted(encoders), OBJECTIVES, fillvalue=default_encoder):
        config = compose_config(*overrides, f"encoder={encoder}", f"objective={objective}")
        validate_components(config)
        assert config.encoder.target == encoder


CUSTOM_OBJECTIVES_SOURCE = """
import torch, curlrun

class Triplet(curlrun.Objective):
    temperature = 0.01

    def forward(self, z, mask):
        assert (z.norm(dim=2) - 10).abs().max() < 1e-3
        return torch.nn.functional.triplet_margin_loss(z[:, 0], z[:, 1], z[:, 1].roll(1, 0))

class Views(Triplet):
    draws = "copies"

    def view(self, x):
        return (x + torch.randn_like(x),)

class Batching(Triplet):
    def batches(self, inputs, train, size, seed):
        collate_rows = lambda rows, _: curlrun.Batch(train[rows, None].repeat(2, 1), rows)
        return curlrun.Batches(len(train), 2, collate_rows, size, seed)
"""


@pytest.fixture
def install_custom_objectives(monkeypatch):
    Path("conf/objective").mkdir(parents=True)
    Path("custom_objectives.py").write_text(CUSTOM_OBJECTIVES_SOURCE)
    for name in ("Triplet", "Views", "Batching"):
        Path(f"conf/objective/{name.lower()}.yaml").write_text(f"_target_: custom_objectives.{name}")
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.usefixtures("install_custom_objectives")
@pytest.mark.parametrize(
    ("recipe", "supervision"),
    [
        ("augmentation_cpu objective.block_size=1", "nothing: a block is 2 views of one item"),
        ("wiki3029_cpu", "that the 11 items of a block share a class, in 240 blocks that are drawn once"),
        ("imdb_cpu", "that the 6 items of a block share a group, in new blocks at every step"),
    ],
)
def test_supervision_is_independent_of_loss(run, recipe, supervision, capsys):
    overrides = *f"+experiment={recipe}".split(), "train.batch_size=66", "eval.trained=false"
    for objective in ("logistic", "hinge", "triplet"):
        training = run(*overrides, f"objective={objective}", config_dir="conf")["training"]
        assert training["told"] == supervision
        assert f"Training is told {supervision}." in capsys.readouterr().out
    assert training["loss"] == "custom_objectives.Triplet"
    assert training["certified_loss"] == "logistic"


@pytest.mark.usefixtures("install_custom_objectives")
def test_objective_determines_sampler(run):
    overrides = "+experiment=augmentation_cpu", "train.batch_size=12", "eval.trained=false"
    assert run(*overrides, "objective=supervised")["training"]["told"] == "every label"
    assert run("objective=views", config_dir="conf")["training"]["sampler"] == "augment"
    assert "Batching makes its own batches" in run("objective=batching", config_dir="conf")["training"]["told"]
    for objective, message in [("batching", "makes its own batches"), ("views", "is incompatible")]:
        with pytest.raises(CurlrunError, match=message):
            run(f"objective={objective}", "sampler=blocks", config_dir="conf")
