"""Writes an embedding or a prediction for each row of an input of any size, in bounded memory."""

import itertools
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from curlrun.data.images import UnreadableImagesError, format_image_errors
from curlrun.data.sources import DirectorySource, ItemSource
from curlrun.data.tables import CellFormat, format_column, normalize_name
from curlrun.errors import CurlrunError
from curlrun.inference.classifier import FittedClassifier
from curlrun.inference.explanations import NEAREST_EXAMPLE_SCHEMA, RUNNER_UP_SCHEMA, LabelledExamples, find_runners_up
from curlrun.inference.trained import CHUNK_ITEM_COUNTS, TrainedEncoder
from curlrun.serialization.files import (
    NpyWriter,
    reject_input_as_output,
    remove_temporary_files,
    write_atomically,
    write_text,
)
from curlrun.serialization.spreadsheets import encode_safe_csv

logger = logging.getLogger(__name__)

PREDICTION_SCHEMA = {"label": pl.String(), "confidence": pl.Float32(), "out_of_scope": pl.Boolean()}
MAX_LOGGED_ERROR_COUNT = 20


def embed_file(
    encoder: TrainedEncoder, source: ItemSource, output_path: Path, token_statistics: Counter[str] | None = None
) -> int:
    """Write an embedding for each row of `source`, in order, and return their count.

    A row whose image is missing or unreadable is NaN. For a directory, OUTPUT.files.txt lists the files in order.
    """
    writers = {".npy": _write_npy, ".parquet": _write_embedding_table}
    if output_path.suffix.lower() not in writers:
        raise CurlrunError(f"The output must end in .npy or .parquet; got {output_path.name}.")
    _prepare_output(output_path, source)
    listing_path = output_path.with_suffix(".files.txt")
    relative_paths = source.relative_paths if isinstance(source, DirectorySource) and source.path.is_dir() else []
    if relative_paths:
        _prepare_output(listing_path, source)
    empty_chunk = encoder.embed([])  # of shape (0, dim), so an empty input gives a valid file
    chunks = itertools.chain([empty_chunk], _embed_batches(encoder, source, empty_chunk.shape[1], token_statistics))
    with write_atomically(output_path) as temporary_path:
        row_count = writers[output_path.suffix.lower()](chunks, temporary_path)
    if relative_paths:
        write_text(listing_path, "\n".join(relative_paths) + "\n")
    return row_count


def _prepare_output(output_path: Path, source: ItemSource) -> None:
    """Raise if `output_path` is one of the input files, and remove its stale temporary files."""
    reject_input_as_output(output_path, source.file_paths)
    remove_temporary_files(output_path.parent, output_path.name)


def _embed_batches(
    encoder: TrainedEncoder, source: ItemSource, dim: int, token_statistics: Counter[str] | None
) -> Iterator[np.ndarray]:
    """Yield the embeddings of each batch. An empty text has one, but a missing or unreadable image has NaN."""

    def embed_items(items: Any) -> np.ndarray:
        return np.concatenate(list(encoder.stream(items, token_statistics)))

    image_errors: list[str] = []
    row_count = 0
    for batch in source.iter_batches():
        if source.kind == "text":
            batch = batch.with_columns(pl.col("item").fill_null(""))
        rows = batch.with_row_index("index")
        missing_indices = rows.filter(pl.col("item").is_null())["index"]
        image_errors += [f"Row {row_count + index + 1} of {source.path} has no image." for index in missing_indices]
        embeddings = np.full((len(batch), dim), np.nan, np.float32)
        for readable_rows, chunk in apply_to_readable_items(embed_items, source, rows.drop_nulls("item"), image_errors):
            embeddings[readable_rows["index"].to_numpy()] = chunk
        row_count += len(batch)
        yield embeddings
    report_image_errors(image_errors, row_count)
    if image_errors:
        logger.warning(f"The embedding is NaN in {len(image_errors):,} of the {row_count:,} rows.")


def _write_npy(chunks: Iterable[np.ndarray], path: Path) -> int:
    with path.open("wb") as file:
        writer = NpyWriter(file)
        for chunk in chunks:
            writer.append_rows(chunk)
    return writer.row_count


def _write_embedding_table(chunks: Iterable[np.ndarray], path: Path) -> int:
    _write_parquet((pl.Series("0", chunk).to_frame() for chunk in chunks), ["embedding"], path)
    return pl.scan_parquet(path, glob=False).select(pl.len()).collect().item()


def _write_parquet(frames: Iterable[pl.DataFrame], names: list[str], path: Path) -> None:
    """Write a file for each frame and merge them, since polars can stream from many files but cannot append to one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        chunks = []
        for index, frame in enumerate(frames):
            frame.write_ipc(chunk_path := Path(directory, str(index)))
            chunks.append(pl.scan_ipc(chunk_path, glob=False))
        rows = pl.concat(chunks or [pl.LazyFrame(schema=dict.fromkeys(names, pl.String))], how="vertical_relaxed")
        columns = [pl.nth(index).alias(name) for index, name in enumerate(names)]
        rows.select(columns).sink_parquet(path, compression="uncompressed", row_group_size=4096)


def _write_csv(frames: Iterable[pl.DataFrame], names: list[str], path: Path) -> None:
    with path.open("wb") as file:
        file.write(encode_safe_csv(names))
        for frame in frames:
            file.write(encode_safe_csv(frame.with_columns(pl.col("^.*confidence$").round(4))))


def _write_json_lines(frames: Iterable[pl.DataFrame], names: list[str], path: Path) -> None:
    """The input's cells are already JSON, so that a number keeps its spelling and a column may mix types."""
    keys = [json.dumps(name, ensure_ascii=False) for name in names]
    with path.open("w", encoding="utf-8", newline="") as file:
        for frame in frames:
            added_dtypes = {name: dtype for name, dtype in frame.schema.items() if not name.isdigit()}
            columns = (format_column(pl.col(name), dtype, "json").alias(name) for name, dtype in added_dtypes.items())
            for row in frame.with_columns(columns).iter_rows():
                members = ", ".join(f"{key}: {value}" for key, value in zip(keys, row, strict=True))
                file.write(f"{{{members}}}\n")


class OutputFormat(NamedTuple):
    cell_format: CellFormat
    write: Callable[[Iterable[pl.DataFrame], list[str], Path], None]


OUTPUT_FORMATS = {
    ".csv": OutputFormat("text", _write_csv),
    ".parquet": OutputFormat("native", _write_parquet),
    ".jsonl": OutputFormat("json", _write_json_lines),
}


def get_output_format(output_path: Path) -> OutputFormat:
    if output_path.suffix.lower() not in OUTPUT_FORMATS:
        raise CurlrunError(f"The output must end in .csv, .parquet or .jsonl; got {output_path.name}.")
    return OUTPUT_FORMATS[output_path.suffix.lower()]


def write_table(
    frames: Iterable[pl.DataFrame], added_names: Sequence[str], input_names: Sequence[str], output_path: Path
) -> None:
    """Write `frames` atomically. Their columns are `added_names`, and then "0", "1", ... for `input_names`."""
    output_format = get_output_format(output_path)
    names = _name_output_columns(added_names, input_names, allow_repeats=output_format.cell_format == "text")
    with write_atomically(output_path) as temporary_path:
        output_format.write(frames, names, temporary_path)


def _name_output_columns(added_names: Sequence[str], input_names: Sequence[str], allow_repeats: bool) -> list[str]:
    """Prefix with `input_` each name that the output already has, until it is unique."""
    names = list(added_names)
    for name in input_names:
        if normalize_name(name) in added_names or (name in names and not allow_repeats):
            while normalize_name(name) in map(normalize_name, [*names, *input_names]):
                name = f"input_{name}"
        names.append(name)
    return names


@dataclass(frozen=True)
class RowPredictor:
    """Computes the columns that `predict_file` adds, and accumulates `counts` and `token_statistics`.

    `counts` has the `rows`, and those that are `empty`, `unreadable`, `out_of_scope` and `unanswered`.
    """

    classifier: FittedClassifier
    precision: float | None = None
    includes_runner_up: bool = False
    examples: LabelledExamples | None = None
    counts: Counter[str] = field(default_factory=Counter)
    token_statistics: Counter[str] = field(default_factory=Counter)

    @property
    def schema(self) -> dict[str, pl.DataType]:
        runner_up_schema = RUNNER_UP_SCHEMA if self.includes_runner_up else {}
        example_schema = NEAREST_EXAMPLE_SCHEMA if self.examples else {}
        return {**PREDICTION_SCHEMA, **runner_up_schema, **example_schema}

    def predict_file(self, source: ItemSource, output_path: Path) -> None:
        """Write each prediction before the row's cells. `source` has all columns, in the output's `cell_format`."""
        _prepare_output(output_path, source)
        if self.precision is not None:
            self.classifier.find_min_confidence(self.precision)  # an unattainable one fails before any row is read
        write_table(self._iter_frames(source), list(self.schema), source.column_names, output_path)

    def _iter_frames(self, source: ItemSource) -> Iterator[pl.DataFrame]:
        """Yield the output's rows. The added columns are null for a row without a readable item."""
        image_errors: list[str] = []
        for batch in source.iter_batches():
            rows = batch.with_row_index("index")
            item_rows = rows.filter(pl.col("item").is_not_null(), pl.col("skip_reason").is_null())
            self.counts.update(rows=len(rows), empty=len(rows) - len(item_rows))
            frames = [pl.DataFrame(schema={**self.schema, "index": pl.UInt32()})]
            for chunk, predictions in apply_to_readable_items(self._predict_items, source, item_rows, image_errors):
                frames.append(predictions.with_columns(chunk["index"]))
            predictions = rows.select("index").join(pl.concat(frames), "index", "left", maintain_order="left")
            yield predictions.drop("index").hstack(batch.select(map(str, range(len(source.column_names)))))
        self.counts["unreadable"] = len(image_errors)
        report_image_errors(image_errors, self.counts["rows"] - self.counts["empty"])

    def _predict_items(self, items: Any) -> pl.DataFrame:
        classifier = self.classifier
        embeddings = np.concatenate(list(classifier.encoder.stream(items, self.token_statistics)))
        answers = classifier.predict_embeddings(embeddings, self.precision)
        self.counts.update(out_of_scope=int(answers.out_of_scope.sum()), unanswered=int((~answers.answered).sum()))
        predictions = pl.select(
            label=pl.when(pl.Series(answers.answered)).then(classifier.format_labels(answers.label)),
            confidence=pl.Series(answers.confidence),
            out_of_scope=pl.Series(answers.out_of_scope) if classifier.out_of_fold.min_similarity else None,
        )
        if self.includes_runner_up:
            predictions = predictions.hstack(find_runners_up(classifier, embeddings))
        if self.examples:
            predictions = predictions.hstack(self.examples.find_nearest(embeddings))
        return predictions.cast(pl.Schema(self.schema))


def apply_to_readable_items[T](
    function: Callable[[Any], T], source: ItemSource, rows: pl.DataFrame, image_errors: list[str]
) -> Iterator[tuple[pl.DataFrame, T]]:
    """Yield chunks of `rows` with the result of `function` on their items. Unreadable images go to `image_errors`."""
    # The encoder decodes one chunk at a time, and the indices of an error refer to that chunk.
    for chunk in rows.iter_slices(CHUNK_ITEM_COUNTS[source.kind]):
        try:
            yield chunk, function(source.get_items(chunk))
        except UnreadableImagesError as error:
            image_errors += error.messages.values()
            readable_rows = chunk.filter(~pl.int_range(pl.len()).is_in(list(error.messages)))
            if len(readable_rows):
                yield readable_rows, function(source.get_items(readable_rows))


def report_image_errors(image_errors: list[str], item_count: int) -> None:
    """Log the first of `image_errors`, or raise them if none of the `item_count` images is readable."""
    if not image_errors:
        return
    message = format_image_errors(image_errors, MAX_LOGGED_ERROR_COUNT)
    if len(image_errors) == item_count:
        raise CurlrunError(message)
    logger.warning(message)
