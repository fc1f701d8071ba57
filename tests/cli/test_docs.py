"""The guides' commands and code, run as written on generated files, with few training steps."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
from omegaconf import OmegaConf
from synthetic_data import PROJECT_ROOT, run_module

import curlrun
from curlrun.cli.config import CONFIG_DIRECTORY, compose_hydra_config
from curlrun.cli.main import SUBCOMMANDS
from curlrun.config.schema import flatten_keys
from curlrun.few_shot import fine_tuning
from curlrun.limits import LIMITS

SHORT_TRAINING = "train.auto.least=3 train.auto.most=3 eval.draws=2".split()
SHORT_EVALUATION = "eval.probes=0 eval.baselines=false".split()


def run_guide_command(line):
    """Run `curlrun ...`, `python -m curlrun ...` or `python -m curlrun.NAME ...`. Tiny models replace the hub's."""
    module, *arguments = shlex.split(line.removeprefix("python -m "))
    if arguments and arguments[0] in SUBCOMMANDS:
        module = f"curlrun.{arguments.pop(0)}"
    if module == "curlrun.fit":
        arguments += [
            "--model",
            fine_tuning.select_default_model("text" if arguments[0].endswith(".csv") else "image", []),
        ]
    if module != "curlrun" or "--config-dir" in arguments:
        process = run_module(*arguments, module=module)
        assert process.returncode == 0, process.stderr
        return
    if "_pretrained" in arguments[0]:
        has_images = "images" in arguments[0]
        arguments += (
            [synthetic_data.save_tiny_timm(), "dataset.size=32"]
            if has_images
            else [synthetic_data.save_tiny_transformer()]
        )
    assert curlrun.run(*arguments, *SHORT_EVALUATION)["data"]["training_items"]


@pytest.mark.parametrize("guide", ["own-data", "extending", "evaluation", "theory", "few-labels", "tutorial"])
def test_guide_code_blocks_run(guide, monkeypatch):
    synthetic_data.write_image_groups(Path("photos"))
    synthetic_data.write_image_groups(Path("photos-by-colour"), 2, 40)
    synthetic_data.write_articles(Path("articles"))
    synthetic_data.write_csv("tickets.csv", synthetic_data.generate_ticket_rows())
    synthetic_data.write_csv("faq.csv", [["question", "answer"], *([f"why n{n}?", f"because n{n}"] for n in range(40))])
    features, customers = synthetic_data.generate_blobs([20] * 8)
    np.savez("features.npz", x=features, customer=customers)
    if guide == "few-labels":
        synthetic_data.write_csv(
            "labelled.csv", [["text", "intent"], *zip(*synthetic_data.generate_intents(4, 10), strict=True)]
        )
        synthetic_data.write_csv(
            "test.csv", [["text", "intent"], *zip(*synthetic_data.generate_intents(4, 10, seed=2), strict=True)]
        )
        synthetic_data.write_csv("new.csv", [["text"], *zip(synthetic_data.generate_intents(seed=1)[0])])
        model_overrides = {"text": synthetic_data.save_tiny_transformer(), "image": synthetic_data.save_tiny_dinov2()}
        model_paths = {kind: override.partition("=")[2] for kind, override in model_overrides.items()}
        monkeypatch.setattr(fine_tuning, "select_default_model", lambda kind, _: model_paths[kind])
    run = curlrun.run
    monkeypatch.setattr(curlrun, "run", lambda *overrides, **options: run(*overrides, *SHORT_TRAINING, **options))
    monkeypatch.syspath_prepend(Path.cwd())
    namespace = {}
    skipped_block_count = 0
    code_blocks = re.findall(
        r"```(bash|python|yaml)\n(.*?)```", (PROJECT_ROOT / f"docs/{guide}.md").read_text(), re.DOTALL
    )
    assert code_blocks
    for language, code in code_blocks:
        if path_comment := re.match(r"# (\S+\.(py|yaml))\n", code):
            Path(path_comment[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(path_comment[1]).write_text(code)
        elif "import onnxruntime" in code and find_spec("onnxruntime") is None:
            skipped_block_count += 1
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_guide_command(line)
    if skipped_block_count:
        pytest.skip("onnxruntime has no build for Python 3.15; the guide's other code blocks passed")


def test_config_page_documents_every_key():
    keys = {
        key for key in flatten_keys(OmegaConf.to_container(compose_hydra_config([]))) if not key.startswith("hydra.")
    }
    for group in ("dataset", "encoder", "objective"):
        keys |= {f"{group}.{key}" for path in (CONFIG_DIRECTORY / group).glob("*.yaml") for key in OmegaConf.load(path)}
    sections = dict(
        re.findall(r"## `?(\w+)`?\n(.*?)(?=\n## |$)", (PROJECT_ROOT / "docs/config.md").read_text(), re.DOTALL)
    )
    for key in keys:
        section, _, name = key.partition(".")
        if name not in ("_target_", "defaults") and f"`{key}`" not in sections["General"]:
            assert f"`{name}`" in sections[section], key


def test_large_runs_page_documents_every_limit():
    page = (PROJECT_ROOT / "docs/large-runs.md").read_text().lower()
    for description, limit in LIMITS.items():
        formatted_limit = f"{limit >> 30} gib" if description.startswith("bytes") else f"{limit:,}"
        assert f"| {description} | {formatted_limit} |" in page


def test_api_page_is_current():
    from scripts import api

    assert api.PAGE_PATH.read_text(encoding="utf-8") == api.render_page(), "run python -m scripts.api"


def test_page_links_have_targets():
    for page_path in [PROJECT_ROOT / "README.md", *(PROJECT_ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
            target_path = page_path.parent / target if target else page_path
            assert target_path.exists(), (page_path.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page_path.name, anchor)
