"""Writes a directory from which a classifier predicts without torch and curlrun."""

import json
import logging
import operator
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from curlrun.data import pixels
from curlrun.data.conversion import convert_to_sequence
from curlrun.encoders.base import Encoder
from curlrun.encoders.transformer import Transformer
from curlrun.encoders.word_table import WordEncoder
from curlrun.errors import CurlrunError, Hint, ParameterError, import_optional_dependency
from curlrun.inference.classifier import FittedClassifier, check_output_directory, convert_to_json
from curlrun.inference.predictor import Predictor
from curlrun.inference.quantisation import quantise_graph
from curlrun.inference.sentence_transformers import create_word_tokenizer
from curlrun.inference.trained import TrainedEncoder, create_example_items
from curlrun.serialization.files import check_empty_directory, write_directory_atomically, write_json, write_text

logger = logging.getLogger(__name__)

MIN_AGREEMENT = 0.98  # the fraction of the checked items on which the export must give the classifier's label
PRECISIONS = (0.8, 0.85, 0.9, 0.95, 0.98, 0.99)  # whose thresholds are exported, if they are attainable
REQUIREMENTS = {"text": ["tokenizers"], "image": ["pillow"], "vector": []}  # besides onnxruntime and numpy
PACKAGE_DIRECTORY = Path(__file__).parent


def export_classifier(
    classifier: FittedClassifier, directory: Path, int8: bool = False, check: Iterable[Any] | None = None
) -> None:
    """Write the new `directory`. Nothing is written if the export disagrees with `classifier` on the items `check`."""
    if int8 and check is None:
        raise ParameterError("int8", True, "requires items to check its labels on.", Hint("Add {}.", "check"))
    if isinstance(check, str | Path):
        raise ParameterError("check", check, "must be a list of items.")
    check_items = None if check is None else list(convert_to_sequence(check))
    if check_items is not None:
        import_optional_dependency("onnxruntime", "onnx")
        if not check_items:
            raise CurlrunError("There is no item to check the export on.", Hint("Give at least 1 in {}.", "check"))
    check_output_directory(directory)
    check_empty_directory(directory)
    with tempfile.TemporaryDirectory() as temporary_name:
        build_directory = Path(temporary_name)
        config = _write_predictor(classifier, build_directory)
        if int8:
            quantise_graph(build_directory / "model.onnx")
        check_summary = check_items and _check_agreement(classifier, build_directory, check_items)
        card = _render_model_card(classifier, config=config, int8=int8, check_summary=check_summary)
        write_text(build_directory / "README.md", card)
        try:
            with write_directory_atomically(directory) as staging_directory:
                for path in filter(Path.is_file, build_directory.iterdir()):
                    shutil.copyfile(path, staging_directory / path.name)
        except OSError as error:
            raise CurlrunError(f"Could not write {directory}: {error.strerror or error}.") from error


def _write_predictor(classifier: FittedClassifier, directory: Path) -> dict[str, Any]:
    """Write every file but the model card, and return the content of classifier.json."""
    encoder = classifier.encoder
    config = {
        "kind": encoder.kind,
        **_write_preprocessing(encoder, directory),
        "labels": convert_to_json(classifier.classes),
        "thresholds": None if classifier.thresholds is None else classifier.thresholds.tolist(),
        "min_similarity": classifier.out_of_fold.min_similarity,
        "precisions": _compute_precision_rules(classifier),
    }
    write_json(directory / "classifier.json", config)
    write_text(directory / "requirements.txt", "\n".join(["numpy", "onnxruntime", *REQUIREMENTS[encoder.kind], ""]))
    shutil.copyfile(PACKAGE_DIRECTORY / "predictor.py", directory / "predictor.py")
    classifier.export_onnx(directory / "model.onnx")
    return config


def _write_preprocessing(encoder: TrainedEncoder, directory: Path) -> dict[str, Any]:
    """Write the tokenizer or the image conversion, and return the settings with which the predictor applies it."""
    module = encoder.module
    if encoder.kind == "vector":
        return {"shape": encoder.shape, "dtype": encoder.onnx_inputs(create_example_items(encoder))["items"].dtype.name}
    if encoder.kind == "image":
        shutil.copyfile(pixels.__file__, directory / "pixels.py")
        resize = module.image_resize and module.image_resize._asdict()
        return {"shape": encoder.shape, "sixteen_bit_scaling": encoder.sixteen_bit_scaling, "resize": resize}
    tokenizer, settings = _describe_tokenisation(module)
    write_text(directory / "tokenizer.json", tokenizer.to_str())
    return settings


def _describe_tokenisation(module: Encoder) -> tuple[Any, dict[str, Any]]:
    """Return a `tokenizers.Tokenizer`, and the settings of the steps that it cannot perform."""
    if isinstance(module, WordEncoder):
        table = module.table
        hashing = {"first_id": 1 + len(table.words), "bucket_count": table.bucket_count, "max_tokens": table.max_tokens}
        return create_word_tokenizer(table), {"hashing": hashing} if table.bucket_count else {}
    if not isinstance(module, Transformer):
        raise CurlrunError(f"The tokenisation of {type(module).__name__} cannot be exported: use export_onnx.")
    if module.max_chunks == 1:
        return module.tokenizer, {"prefix": module.prefix}
    leading_count, trailing_count = module.repeated_token_counts
    chunking = {
        "leading_count": leading_count,
        "trailing_count": trailing_count,
        "max_tokens": module.max_tokens,
        "max_chunks": module.max_chunks,
        "side": module.truncation_side,
    }
    return module.untruncated_tokenizer, {"prefix": module.prefix, "chunking": chunking}


def _compute_precision_rules(classifier: FittedClassifier) -> dict[str, dict[str, Any]]:
    """Return, for each attainable precision, the confidence threshold and the labels that are never answered."""
    rules = {}
    for precision in PRECISIONS:
        with suppress(ParameterError):
            min_confidence = classifier.find_min_confidence(precision)
            withheld_labels = classifier.classes[classifier.out_of_fold.find_imprecise_classes(precision)]
            rules[str(precision)] = {
                "min_confidence": min_confidence,
                "withheld_labels": convert_to_json(withheld_labels),
            }
    return rules


def _check_agreement(classifier: FittedClassifier, directory: Path, items: list[Any]) -> str:
    """Return a sentence on how often the export in `directory` gives the classifier's label. Raise if too seldom."""
    expected_labels = convert_to_json(classifier.predict(items).label)
    actual_labels = Predictor(directory).predict(items)
    agreement_count = sum(map(operator.eq, actual_labels, expected_labels))
    summary = f"The export gives the classifier's label for {agreement_count:,} of {len(items):,} checked items"
    if agreement_count / len(items) < MIN_AGREEMENT:
        raise CurlrunError(
            f"{summary}, which is under {MIN_AGREEMENT:.0%}. Nothing was written.",
            Hint("Export without {}.", "int8", True),
        )
    logger.info(f"{summary}.")
    return f"{summary}."


def _render_model_card(classifier: FittedClassifier, **values: Any) -> str:
    base_model = classifier.base_model
    if base_model and Path(base_model).is_absolute():
        base_model = Path(base_model).name  # a local path is private
    template = jinja2.Template(
        (PACKAGE_DIRECTORY / "model_card.md").read_text("utf-8"), trim_blocks=True, keep_trailing_newline=True
    )
    labels = json.dumps(values["config"]["labels"], ensure_ascii=False)
    return template.render(classifier=classifier, base_model=base_model, labels=labels, **values)
