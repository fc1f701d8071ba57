"""Arguments and messages that several commands share."""

import argparse
import pkgutil
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from curlrun.cli.process import configure_process, exit_on_user_error
from curlrun.console import package_logger
from curlrun.errors import CurlrunError, format_parameters_with


class JoinValues(argparse.Action):
    """Joins the values of a repeated option with commas."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest), values])))


def add_run_arguments(
    parser: argparse.ArgumentParser, metavar: str = "RUN_DIR", description: str = "a run directory"
) -> None:
    parser.add_argument("run", metavar=metavar, help=description)
    parser.add_argument("--encoder-class", type=_import_class, metavar="MODULE.CLASS", help="a custom encoder's class")


def _import_class(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {name}: {error}") from error


def add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="the encoding of a text file without a byte-order mark (default: UTF-8)")
    parser.add_argument("--sheet", help="the sheet to read, if several have the column")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def add_multi_label_options(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--multi-label", nargs="?", const=True, metavar="SEPARATOR", help=description)
    parser.add_argument(
        "--no-multi-label",
        dest="multi_label",
        action="store_const",
        const=False,
        help="a label such as a;b is one class",
    )


@contextmanager
def enter_command(*parameters: str, **spellings: str) -> Iterator[None]:
    """Configure the process, and exit with a message on a user error or a signal.

    Errors name the input options, `--PARAMETER` for each of `parameters`, and the options in `spellings`.
    """
    options = (
        {name: f"--{name.replace('_', '-')}" for name in ("encoding", "sheet", "device", *parameters)}
        | {"path": "INPUT"}
        | spellings
    )

    def format_option(parameter: str, value: object) -> str | None:
        if parameter not in options or value is ... or value is True:
            return options.get(parameter)
        return (
            options[parameter].replace("--", "--no-")
            if value is False
            else f"{options[parameter]} {shlex.quote(str(value))}"
        )

    configure_process()
    with exit_on_user_error(), format_parameters_with(format_option), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: package_logger.info(f"Warning: {message}")
        try:
            yield
        except PermissionError as error:
            raise CurlrunError(
                f"{error.filename or 'A file'} cannot be accessed: {error.strerror or error}."
            ) from error


def log_skipped_counts(path: object, skipped_counts: Mapping[str, int]) -> None:
    if descriptions := [f"{count:,} {reason}" for reason, count in skipped_counts.items() if count]:
        package_logger.info(f"Skipped in {path}: {'; '.join(descriptions)}.")
