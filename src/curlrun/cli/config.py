"""Compose a config from `conf/` and command-line overrides. Importing this module does not import torch."""

import argparse
import os
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from curlrun.config.registry import BUILT_IN_COMPONENTS, create_settings_schema, find_component
from curlrun.config.schema import COMPONENT_SECTIONS, Config, validate_settings
from curlrun.errors import CurlrunError, format_suggestion, get_first_line

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
CONFIG_DIRECTORY = PACKAGE_DIRECTORY / "conf"  # in a wheel
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = PACKAGE_DIRECTORY.parents[1] / "conf"  # in a checkout
SAMPLER_NAMES = ("auto", "adjacent", "augment", "balanced", "blocks", "labels", "words")
# The experiments for users' data: the `dataset` choice, and the recipe in conf/experiment/common.
USER_DATA_EXPERIMENTS = {
    "images": ("images", "own_images"),
    "images_pretrained": ("images", "pretrained_images"),
    "texts": ("texts", "own_texts"),
    "texts_pretrained": ("texts", "pretrained_texts"),
    "table": ("table", "own_texts"),
    "table_images": ("table", "own_images"),
    "table_pretrained": ("table", "pretrained_texts"),
    "table_pretrained_images": ("table", "pretrained_images"),
    "pairs": ("pairs", "own_texts"),
    "pairs_images": ("pairs", "own_images"),
    "pairs_pretrained": ("pairs", "pretrained_texts"),
    "pairs_pretrained_images": ("pairs", "pretrained_images"),
}


# Keys whose values are arbitrary strings. Unquoted, Hydra would reject `café` and convert `2024_01` to 202401.
STRING_KEY_PATTERN = re.compile(
    r"name|study|sweep\.out|hydra\.(run|sweep)\.dir|wandb\.(project|entity|group|name)|encoder\.(vectors|model|prefix)"
    r"|dataset\.(path|item|other|match|group|label|labelled|sheet|encoding|language)|eval\.(similarity|analogies)"
)
RESUME_PREFIXES = ("resume=", "+resume=", "++resume=")
RERUN_KEY = "rerun"  # an option of a sweep, which is not stored in the config of its runs
QUOTED_PATTERN = re.compile(r"'.*'|\".*\"")
SWEEP_FUNCTION_PATTERN = re.compile(r"(choice|glob|range|shuffle|sort|tag)\((.*)\)")
SWEEP_ELEMENT_PATTERN = re.compile(r"""\s*(?:'[^']*'|"[^"]*")\s*(?=,|$)|[^,]+""")
# Hydra accepts only keys that are in a YAML file, and in a sweep it checks them before it selects the experiment.
# Keys of these sections therefore get the prefix `++`, and the schema validates them.
SCHEMA_SECTIONS = ("dataset.", "sampler.", "encoder.", "objective.", "train.", "eval.", "wandb.")


def add_hydra_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that training and tuning share."""
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a sweep takes KEY=VALUE,VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a sweep")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a directory of additional YAML files")


def quote_override(override: str, is_sweep: bool = False) -> str:
    """Return `override` in Hydra's syntax, with a path or a column name quoted so that it is parsed verbatim."""
    prefixed_key, separator, value = override.partition("=")
    key = prefixed_key.lstrip("+")
    if not separator:
        return override
    if STRING_KEY_PATTERN.fullmatch(key):
        can_sweep = is_sweep and not key.startswith(("hydra.", "sweep.", "eval.")) and not os.path.lexists(value)
        if not key.startswith("hydra.") and not QUOTED_PATTERN.fullmatch(value):  # hydra.run.dir may use `${now:...}`
            value = escape_interpolations(value)
        value = _quote_sweep(value) if can_sweep else _quote_value(value)
    return f"++{key}={value}" if key.startswith(SCHEMA_SECTIONS) or key == RERUN_KEY else f"{prefixed_key}={value}"


def _quote_value(value: str) -> str:
    if value == "null" or QUOTED_PATTERN.fullmatch(value):
        return value
    return QuotedString(value, Quote.single).with_quotes()


def _quote_sweep(value: str) -> str:
    """Quote each element of `a,b` or `choice(a,b)`. Hydra's other sweep functions are left to Hydra."""
    function_call = SWEEP_FUNCTION_PATTERN.fullmatch(value)
    if function_call is None:
        return ",".join(map(_quote_value, SWEEP_ELEMENT_PATTERN.findall(value)))
    if function_call[1] != "choice":
        return value
    elements = SWEEP_ELEMENT_PATTERN.findall(function_call[2])
    return f"choice({','.join(_quote_value(element.strip()) for element in elements)})"


def unquote_override(override: str) -> str:
    """Remove the quotes of a simple value, if `protect` would restore them."""
    unquoted = re.sub(r"='([\w./-]+)'$", r"=\1", override)
    return unquoted if quote_override(unquoted).lstrip("+") == override.lstrip("+") else override


def parse_overrides(quoted_overrides: Sequence[str]) -> dict[str, Override]:
    """Return the last override of each key."""
    try:
        overrides = OverridesParser.create().parse_overrides(list(quoted_overrides))
    except OverrideParseException as error:
        raise CurlrunError(f"Cannot parse the override {error.override}: expected key=value.") from None
    return {override.key_or_group: override for override in overrides}


def escape_interpolations(value: Any) -> Any:
    """Escape `${` in a string, or in the strings of a nested dict, so that OmegaConf reads it as text."""
    if isinstance(value, dict):
        return {key: escape_interpolations(child) for key, child in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def compose_config(*overrides: str) -> Config:
    """Return the validated config that `curlrun OVERRIDES` trains with."""
    return compose_run(overrides)[0]


def compose_run(overrides: Sequence[str], config_directory: str | Path | None = None) -> tuple[Config, Path]:
    """Return the validated config of a new run, and its `hydra.run.dir`."""
    quoted_overrides = prepare_overrides(overrides)
    with open_hydra(config_directory) as hydra:
        composed = hydra.compose_config("config", quoted_overrides, RunMode.RUN)
        HydraConfig.instance().set_config(composed)  # for `${hydra:...}` in users' YAML files
        config = validate_settings(Config, resolve_config(composed, parse_overrides(quoted_overrides)))
        return config, Path(composed.hydra.run.dir)


def compose_hydra_config(
    quoted_overrides: Sequence[str], config_directory: str | Path | None = None, mode: RunMode = RunMode.RUN
) -> DictConfig:
    """Return the unresolved config, with its `hydra` section. `RunMode.MULTIRUN` ignores swept overrides."""
    with open_hydra(config_directory) as hydra:
        return hydra.compose_config("config", list(quoted_overrides), mode)


def prepare_overrides(overrides: Sequence[str], is_sweep: bool = False) -> list[str]:
    """Quote `overrides`, select the experiment for the item kind, and add a new `hydra.launch_id`."""
    quoted_overrides = [quote_override(override, is_sweep) for override in overrides]
    return [*_select_experiment(quoted_overrides), f"++hydra.launch_id='{create_launch_id()}'"]


def create_launch_id() -> str:
    """Return a timestamp with a random suffix, which distinguishes commands that start in the same second."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"


def _select_experiment(quoted_overrides: list[str]) -> list[str]:
    """Replace `+experiment=NAME` with `+experiment=NAME_images` if the table's item column holds image paths."""
    overrides = parse_overrides(quoted_overrides)
    experiment = overrides.get("experiment")
    if experiment is None or f"{experiment.value()}_images" not in USER_DATA_EXPERIMENTS:
        return quoted_overrides
    from curlrun.data.sources import SourceOptions, TableSource

    data_overrides = [str(overrides[key].input_line) for key in overrides if key.startswith(("experiment", "dataset."))]
    try:
        dataset = compose_hydra_config(data_overrides).dataset
        options = SourceOptions(dataset.kind, dataset.item, encoding=dataset.encoding, sheet=dataset.sheet)
        has_images = TableSource(dataset.path, options).kind == "image"
    except CurlrunError, OmegaConfBaseException, OSError, TypeError:
        return quoted_overrides  # the run reports the error
    return [f"{line}_images" if has_images and line == experiment.input_line else line for line in quoted_overrides]


def resolve_config(config: DictConfig, overridden_keys: Collection[str] = ()) -> dict[str, Any]:
    """Resolve `config` to a dict, without the experiment's settings for a component that an override replaced."""
    task_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        values: Any = OmegaConf.to_container(task_config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise CurlrunError(f"{error.full_key} must be set: add {error.full_key}=… to the command.") from None
    values.pop("sweep", None)
    if not isinstance(rerun := values.pop(RERUN_KEY, False), bool):
        raise CurlrunError(f"{RERUN_KEY}={rerun} is not valid: it should be true or false.")
    for section in COMPONENT_SECTIONS if overridden_keys else ():
        for key in _find_inapplicable_keys(values[section].get("_target_"), section, overridden_keys):
            values[section].pop(key, None)
    if "objective" in overridden_keys and "sampler" not in overridden_keys:
        from curlrun.experiment.components import selects_sampler

        if selects_sampler(find_component(values["objective"]["_target_"], "objective")):
            values["sampler"] = {"_target_": "auto"}
    return values


def _find_inapplicable_keys(target: str | None, section: str, overridden_keys: Collection[str]) -> list[str]:
    """Return the keys that only other built-in components have. A misspelt key remains, and fails validation."""
    components = BUILT_IN_COMPONENTS[section]
    is_replaced = {section, "experiment"} <= {*overridden_keys} or f"{section}._target_" in overridden_keys
    if target in (None, "auto") or not (target in components or is_replaced):
        return []
    schemas = [create_settings_schema(find_component(name, section), section) for name in components]
    all_keys = {key for schema in schemas for key in schema.model_fields}
    target_keys = create_settings_schema(find_component(str(target), section), section).model_fields
    return [key for key in all_keys if key not in target_keys and f"{section}.{key}" not in overridden_keys]


def apply_overrides(stored_config: Config, overrides: Sequence[str], imported_sections: Collection[str]) -> Config:
    """Return a run's stored config with `overrides` applied. A group or an experiment replaces whole sections.

    A run directory is untrusted data. In `imported_sections`, a `_target_` that is not built in must therefore be
    repeated in `overrides`.
    """
    parsed_overrides = parse_overrides([quote_override(override) for override in overrides])
    config = OmegaConf.create(escape_interpolations(stored_config.to_dict()))
    if groups := {*COMPONENT_SECTIONS, "eval", "experiment"} & parsed_overrides.keys():
        composed = compose_hydra_config([str(parsed_overrides[group].input_line) for group in groups])
        for section in (*COMPONENT_SECTIONS, "eval", "name", "train") if "experiment" in groups else groups:
            config[section] = composed[section]
    for key, override in parsed_overrides.items():
        if key not in groups:
            OmegaConf.update(config, key, override.value(), merge=False)
    for section in imported_sections:
        target = config[section]["_target_"]
        if target not in ("auto", *BUILT_IN_COMPONENTS[section]) and f"{section}._target_" not in parsed_overrides:
            raise CurlrunError(
                f"The run names {target}, which is not part of curlrun: to import it, add {section}._target_={target}."
            )
    return validate_settings(Config, resolve_config(config))


@contextmanager
def open_hydra(config_directory: str | Path | None = None) -> Iterator[Any]:
    """Yield the `Hydra` object for `conf/` and `config_directory`, and raise its errors as `CurlrunError`.

    `hydra.main` is unsuitable: it reads `sys.argv`, returns nothing, and its parser fails on Python 3.14.
    """
    if config_directory and not Path(config_directory).is_dir():
        raise CurlrunError(f"The config directory {config_directory} does not exist.")
    _register_choices()
    # A program that calls `curlrun.run` may have initialized Hydra itself.
    caller_hydra = GlobalHydra.instance().hydra
    caller_config = HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        initialize_config_dir(str(CONFIG_DIRECTORY), job_name="curlrun", version_base="1.3")
        hydra: Any = GlobalHydra.instance().hydra
        if config_directory:
            search_path = hydra.config_loader.get_search_path()
            search_path.prepend("command-line", f"file://{Path(config_directory).resolve()}", SearchPathQuery("schema"))
            hydra.config_loader.repository.initialize_sources(search_path)
        yield hydra
    except (HydraException, OmegaConfBaseException) as error:
        raise CurlrunError(_format_hydra_error(error)) from None
    finally:
        GlobalHydra.instance().hydra = caller_hydra
        HydraConfig.instance().cfg = caller_config


def _register_choices() -> None:
    """Register the `by_device` resolver, and the choices that have no YAML file."""
    OmegaConf.register_new_resolver("by_device", _select_by_device, replace=True)
    store = ConfigStore.instance()
    store.store("rotation", {"_target_": "rotation", "block_size": 2}, "objective")
    for name in SAMPLER_NAMES:
        store.store(name, {"_target_": name}, "sampler")
    for name, (dataset, recipe) in USER_DATA_EXPERIMENTS.items():
        defaults = [f"common/{recipe}", "_self_", {"override /dataset": dataset}]
        store.store(name, {"defaults": defaults, "name": name}, "experiment", "_global_")


def _select_by_device(device: str, cpu_value: Any, cuda_value: Any) -> Any:
    import torch

    return cuda_value if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()) else cpu_value


def _format_hydra_error(error: Exception) -> str:
    message = get_first_line(error)
    if isinstance(error, MissingConfigException):
        path = Path(error.missing_cfg_file or "")
        return f"There is no {path.parent} named {path.name}: {format_suggestion(path.name, error.options or [])}"
    if match := re.match(r"Could not override '(.*?)'", message):
        if (CONFIG_DIRECTORY / match[1]).is_dir():
            return f"{match[1]} is not in the defaults list: write +{match[1]}=NAME."
        return f"{match[1]} is not a setting: {format_suggestion(match[1].partition('.')[0], Config.model_fields)}"
    if match := re.match(r"Ambiguous value for argument '\+*(.*)'", message):
        return f"{match[1]} has several values: add -m to sweep, or write a list as [a,b]."
    return message
