"""Atomic and streamed writes of files and directories."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from curlrun.errors import CurlrunError

LOCK_FILE_NAME = ".lock"
OWNER_FILE_NAME = ".curlrun"  # created once the lock is held, so a directory with it and a free lock is stale
MAX_TEMPORARY_PREFIX_LENGTH = 48  # characters of up to four bytes, in a file name of at most 255 bytes


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is flushed to disk and renamed to `path` on success.

    An existing file keeps its mode, and a symbolic link keeps pointing to it.
    """
    try:
        target_path = Path(os.path.realpath(path))
        if target_path.exists() and not target_path.is_file():
            raise CurlrunError(f"Could not write {path}: it exists, and is not a regular file.")
        with _create_temporary_directory(target_path) as directory:
            temporary_path = directory / f"content{path.suffix}"
            temporary_path.touch()
            # It is read first, since a library may replace the temporary file with one of mode 0600.
            mode = (target_path if target_path.exists() else temporary_path).stat().st_mode
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(PermissionError):  # some file systems have no modes
                temporary_path.chmod(mode)
            temporary_path.replace(target_path)
    except OSError as error:
        raise CurlrunError(f"Could not write {path}: {error.strerror or error}.") from error


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, which is renamed to `directory` on success. `OSError` propagates."""
    target_directory = Path(os.path.realpath(directory))
    target_directory.parent.mkdir(parents=True, exist_ok=True)
    with _create_temporary_directory(target_directory) as temporary_directory:
        staging_directory = temporary_directory / "content"  # unlike its parent, it has the umask's mode
        staging_directory.mkdir()
        yield staging_directory
        staging_directory.replace(target_directory)


@contextmanager
def _create_temporary_directory(path: Path) -> Iterator[Path]:
    """Yield a private directory beside `path`, and hold its lock. Those of killed processes are removed first."""
    for owner_path in path.parent.glob(f".*.partial/{OWNER_FILE_NAME}"):
        _remove_unless_locked(owner_path.parent)
    prefix = f".{path.name[:MAX_TEMPORARY_PREFIX_LENGTH]}."
    with (
        tempfile.TemporaryDirectory(".partial", prefix, path.parent, ignore_cleanup_errors=True) as directory,
        FileLock(Path(directory, LOCK_FILE_NAME)),
    ):
        Path(directory, OWNER_FILE_NAME).touch()
        yield Path(directory)


def _remove_unless_locked(directory: Path) -> None:
    with suppress(OSError):  # which includes filelock's Timeout
        FileLock(directory / LOCK_FILE_NAME).acquire(timeout=0).lock.release()
        shutil.rmtree(directory)


def remove_temporary_files(directory: Path, name: str | None = None) -> None:
    """Remove the temporary files and directories that a killed process left for `name`, or by default for any name."""
    for path in directory.glob(f".{glob.escape(name) if name else '*'}.????????.partial"):
        with suppress(OSError):
            if path.is_dir():
                _remove_unless_locked(path)
            else:
                path.unlink()


def check_writable(path: Path) -> None:
    """Raise `CurlrunError` unless a file can be created beside `path`."""
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise CurlrunError(f"Could not write {path}: {error.strerror}.") from error


def check_empty_directory(directory: Path) -> None:
    """Raise `CurlrunError` unless `directory` is empty or does not exist."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise CurlrunError(f"{directory} is not empty: pass a new or empty directory.")


def reject_input_as_output(output_path: Path, input_paths: Iterable[str | Path]) -> None:
    """Raise `CurlrunError` if `output_path` is one of `input_paths`, or a link to one."""
    if output_path.exists() and any(Path(path).exists() and output_path.samefile(path) for path in input_paths):
        raise CurlrunError(f"{output_path} is an input file: choose another output path.")


@dataclass
class NpyWriter:
    """Streams rows to a .npy file. A full disk raises `OSError`, whereas a memory map would crash the process."""

    file: BinaryIO
    row_count: int = 0

    def append_rows(self, rows: np.ndarray) -> None:
        self.row_count += len(rows)
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self.row_count, *rows.shape[1:])}
        self.file.seek(0)  # the header is padded, so its length does not depend on the row count
        np.lib.format.write_array_header_1_0(self.file, header)
        self.file.seek(0, os.SEEK_END)
        self.file.write(rows.tobytes())


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
