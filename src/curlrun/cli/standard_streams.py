"""Standard input and output as temporary files, since a table is read several times and written atomically."""

import codecs
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from curlrun.errors import CurlrunError

STREAM_ARGUMENT = "-"
INPUT_NAME = "standard input"
OUTPUT_NAME = "standard output"


@contextmanager
def open_input_path(argument: str, file_format: str) -> Iterator[str]:
    """Yield `argument`; or for "-", the path of a copy of standard input that has the suffix `file_format`."""
    if argument != STREAM_ARGUMENT:
        yield argument
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{INPUT_NAME}.{file_format}")
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        except OSError as error:
            raise CurlrunError(f"Could not copy {INPUT_NAME} to {directory}: {error.strerror}.") from error
        yield str(path)


@contextmanager
def open_output_path(argument: str, file_format: str) -> Iterator[Path]:
    """Yield `argument`; or for "-", a path whose content goes to standard output, and messages to standard error."""
    if argument != STREAM_ARGUMENT:
        yield Path(argument)
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{OUTPUT_NAME}.{file_format}")
        with redirect_stdout(sys.stderr):
            yield path
        _copy_to_standard_output(path)


def _copy_to_standard_output(path: Path) -> None:
    """Omit a byte-order mark, which most programs in a pipeline would take for data."""
    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes the buffer again at exit
            if not isinstance(error, BrokenPipeError):  # a reader such as `head` may stop early
                raise CurlrunError(f"Could not write to {OUTPUT_NAME}: {error.strerror}.") from error
