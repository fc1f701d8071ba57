"""Generate docs/api.md from the docstrings of the public names: python -m scripts.api"""

import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path
from typing import Any

import curlrun
from curlrun.inference.trained import TrainedEncoder

PAGE_PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# Python reference

Every name is an attribute of `curlrun`, except `TrainedEncoder`, which `load` returns. Members that are not listed here
are internal. **`help(curlrun.NAME)` gives each one's arguments, result and an example.** `python -m scripts.api`
generates this page."""

# A member is public only if it is listed here. Removing or renaming one breaks users' programs.
PUBLIC_MEMBERS = {
    "Batches": "divide_among",
    "Dataset": "fingerprint groups_are_classes evaluation_only with_labels",
    "Encoder": "for_settings adapt prepare sample_batch features forward_padded choose_kernels capturable",
    "FewShotClassifier": (
        "fit predict predict_proba decision_function transform score answer least_confidence save export export_onnx"
    ),
    "MeanClassifier": "fit decision_function predict",
    "Neighbours": "nearest",
    "Objective": (
        "on_train_start on_optimizer_step capturable encode_inputs project add_projection_head batches view optimizer "
        "check"
    ),
    "Sampler": "sample",
    "TrainedEncoder": "embed stream words onnx_inputs export_onnx export_sentence_transformers",
    "WordSpace": "nearest analogy score_analogies aligned_to score_alignment save",
}
SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


def format_signature(definition: Any) -> str:
    """Return the parenthesised parameters of a function or constructor, without annotations; "" if it has neither."""
    if isinstance(definition, property | cached_property):
        return ""
    if inspect.isclass(definition) and "__init__" not in vars(definition):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(definition, annotation_format=Format.STRING).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def format_description(definition: Any) -> str:
    """Return the docstring of `definition` up to its first section."""
    return SECTION_HEADING.split(inspect.getdoc(definition))[0].strip()


def format_entry(name: str, definition: Any) -> list[str]:
    """Return the Markdown blocks of one public name and of its public members."""
    blocks = [f"## `{name}`"]
    if signature := format_signature(definition):
        blocks.append(f"`{name}{signature}`")
    blocks.append(format_description(definition))
    for member_name in PUBLIC_MEMBERS.get(name, "").split():
        member = getattr(definition, member_name)
        blocks += [f"### `{name}.{member_name}{format_signature(member)}`", format_description(member)]
    return blocks


def render_page() -> str:
    definitions = {name: getattr(curlrun, name) for name in curlrun.__all__} | {"TrainedEncoder": TrainedEncoder}
    blocks = [INTRODUCTION]
    for name in sorted(definitions, key=str.lower):
        blocks += format_entry(name, definitions[name])
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
