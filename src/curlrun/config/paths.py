"""Paths in config values, whose directories must not reach W&B or a report's labels."""

import os
import re
from pathlib import PureWindowsPath
from typing import Any

PATH_KEYS = ("path", "labelled", "vectors", "similarity", "analogies")
PATH_PATTERN = re.compile(r"^([/~.]|[A-Za-z]:)|\\")


def strip_directories(value: Any, key: str = "") -> Any:
    """Replace each path in the value of the config key `key` with its last component."""
    if isinstance(value, dict):
        return {child_key: strip_directories(child, child_key) for child_key, child in value.items()}
    if isinstance(value, list):
        return [strip_directories(child, key) for child in value]
    is_path_key = key.rpartition(".")[2] in PATH_KEYS
    if isinstance(value, str) and (is_path_key or PATH_PATTERN.search(value) or os.path.lexists(value)):
        return ",".join(PureWindowsPath(path).name for path in value.split(","))
    return value
