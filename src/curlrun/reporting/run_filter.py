"""Conditions on runs, such as `objective.k=1,4` and `seed!=0`."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from curlrun.config.schema import abbreviate_key, flatten_keys
from curlrun.errors import CurlrunError, format_suggestion
from curlrun.experiment.code_hash import UNKNOWN_CODE
from curlrun.experiment.results import Results
from curlrun.experiment.run_groups import get_objective_name


class Condition(NamedTuple):
    """`key` is a config key, its abbreviation in labels, `code`, or `data` for the name of the data set."""

    key: str
    operator: str  # "=" or "!="
    text: str  # a value, or values with commas between

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([\w.]+)(!?=)(.+)", text, re.DOTALL)
        if match is None:
            raise CurlrunError(f"Cannot parse the condition {text}: expected KEY=VALUE or KEY!=VALUE.")
        return cls(*match.groups())

    def matches(self, results: Results) -> bool:
        """A run that lacks the key matches only `!=`."""
        values = [value for key, value in _list_attributes(results) if key == self.key]
        is_equal = any(_equals_text(value, text) for value in values for text in (self.text, *self.text.split(",")))
        return is_equal == (self.operator == "=")

    def __str__(self) -> str:
        return "".join(self)


def check_condition_keys(conditions: Sequence[Condition], runs: Iterable[Results]) -> None:
    """Raise `CurlrunError` for a key that no run has, since a misspelt key with `!=` would match every run."""
    valid_keys = {key for results in runs for key, _ in _list_attributes(results)}
    for condition in conditions:
        if valid_keys and condition.key not in valid_keys:
            raise CurlrunError(f"No run has the key {condition.key}: {format_suggestion(condition.key, valid_keys)}")


def _list_attributes(results: Results) -> list[tuple[str, Any]]:
    settings = flatten_keys(results["config"]).items()
    return [
        *settings,
        *((abbreviate_key(key), value) for key, value in settings),
        ("objective", get_objective_name(results)),
        ("data", results["data"]["name"]),
        ("code", results["training"].get("code") or UNKNOWN_CODE),
    ]


def _equals_text(value: Any, text: str) -> bool:
    if type(value) in (int, float):
        with suppress(ValueError):
            return float(text) == value
    return text in (str(value), json.dumps(value, separators=(",", ":")))
