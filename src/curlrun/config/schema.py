"""The typed schema of an experiment. docs/config.md says what each key means.

New runs take their values from `conf/`. A default here applies to a stored run that lacks the key, so a new key's
default must preserve the earlier behaviour, and no default may ever change.
"""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from curlrun.config.metric_keys import MetricKey
from curlrun.errors import CurlrunError, ParameterFormatter, format_suggestion

Fraction = Annotated[float, Field(ge=0, lt=1)]
Split = Literal["test", "val"]
Level = Literal["fine", "coarse"]
Switch = bool | Literal["auto"]  # of a fast path: forced, disabled, or used where it works and is faster
COMPONENT_SECTIONS = ("dataset", "encoder", "objective", "sampler")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Component(Section):
    """A class or function named by `_target_`. Its signature is the schema of the other keys: see `registry`."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class DatasetConfig(Component):
    blocks: PositiveInt | None = None
    block_items: PositiveInt | None = None
    disjoint: bool = False
    labels: PositiveInt | None = None
    noise: Annotated[float, Field(ge=0, le=1)] = 0.0


@dataclass(frozen=True)
class AugmentConfig:
    """Not a pydantic model, which torch.compile could not trace through."""

    shift: Fraction = 0.0
    zoom: Fraction = 0.0
    flip: bool = False
    colour: Fraction = 0.0
    grey: Fraction = 0.0
    cutout: Fraction = 0.0
    orientations: Literal[1, 2, 8, "auto"] = 1


class AutoSteps(Section):
    epochs: PositiveFloat = 30.0
    least: PositiveInt = 200
    most: PositiveInt = 2000


class TrainConfig(Section):
    steps: NonNegativeInt | Literal["auto"] = 500
    auto: AutoSteps = AutoSteps()
    extended_from: list[PositiveInt] = []  # the step counts at which the run had finished; only `resume` sets it
    batch_size: Annotated[int, Field(ge=2)] = 192
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: PositiveFloat = 0.005
    matrix_lr: PositiveFloat = 0.02
    muon_linear: bool = False
    embedding_lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.05
    warmup: Fraction = 0.1
    cooldown: Annotated[float, Field(gt=0, le=1)] | None = None
    clip: PositiveFloat | None = None
    projection: PositiveInt | None = None
    tuples: Literal["all", "one"] = "one"
    keep_better: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    fused_rnn: Switch = "auto"
    compile: Switch = "auto"
    cuda_graph: Switch = "auto"
    checkpoint_seconds: NonNegativeFloat | None = 120.0
    augment: AugmentConfig = AugmentConfig()


class EvalConfig(Section):
    split: Split = "test"
    ways: list[Annotated[int, Field(ge=2)]] = [2, 5]
    top: list[PositiveInt] = [5, 1]
    shots: PositiveInt = 5
    draws: Annotated[int, Field(ge=2)] = 100
    trained: bool = True
    tasks: PositiveInt = 1000
    l2: PositiveFloat = 0.1
    more_shots: list[PositiveInt] = []
    neighbours: list[PositiveInt] = []
    geometry: bool = False
    similarity: str | None = None
    analogies: str | None = None
    baselines: bool = True
    theory: bool = True
    block_size: PositiveInt = 10
    probes: NonNegativeInt = 10
    figure: str = "auto"  # the metric by which runs are tuned and compared, as in top-1/mu-5

    @pydantic.model_validator(mode="after")
    def _validate_primary_metric(self) -> Self:
        tasks = [f"avg-{k}" for k in self.ways] + [f"top-{r}" for r in self.top]
        shot_counts = [self.shots, *self.more_shots]
        keys = [
            MetricKey(task, "mu", *shots) for task in tasks for shots in itertools.product(shot_counts, [False, True])
        ]
        classifiers = {"mu": True, "tr": self.trained, "knn": bool(self.neighbours)}
        keys += [MetricKey(task, name) for task in tasks for name, is_measured in classifiers.items() if is_measured]
        valid_names = list(map(str, keys))
        if self.figure != "auto" and self.figure not in valid_names:
            raise CurlrunError(
                f"eval.figure={self.figure} is not measured: {format_suggestion(self.figure, valid_names)}"
            )
        return self


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "curlrun"
    entity: str | None = None
    group: str | None = None
    name: str | None = None


def check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise CurlrunError(f"The device {name} is not supported: use auto, cpu, cuda or cuda:N.")
    return name


class Config(Section):
    format: Literal[3] = 3  # see `serialization.migrations`
    name: str
    study: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Annotated[str, pydantic.AfterValidator(check_device)] = "auto"
    dataset: DatasetConfig
    sampler: Component = Component(_target_="auto")
    encoder: Component
    objective: Component
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    wandb: WandbConfig = WandbConfig()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any], section: str = "") -> Model:
    """Validate `values`, and report the first error in one sentence that names its key."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as validation_error:
        errors = validation_error.errors()
    error = errors[0]
    if isinstance(cause := error.get("ctx", {}).get("error"), CurlrunError):
        raise cause
    path: list[str] = []
    value: Any = values
    for segment in error["loc"]:  # list indices and union branches follow the keys
        if isinstance(value, Mapping):
            path.append(str(segment))
            value = value.get(segment)
    key = ".".join([section, *path] if section else path)
    if error["type"] == "missing":
        raise CurlrunError(f"{key} must be set.")
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        parent: Any = model
        for name in path[:-1]:
            parent = parent.model_fields[name].annotation
        valid_names = getattr(parent, "model_fields", None) or getattr(parent, "__dataclass_fields__", None)
        advice = format_suggestion(path[-1], valid_names) if valid_names else "remove it."
        raise CurlrunError(f"{key} is not a setting here: {advice}")
    messages = [other["msg"].removeprefix("Input should be ") for other in errors if other["input"] == error["input"]]
    raise CurlrunError(f"{key}={value} is not valid: it should be {' or '.join(dict.fromkeys(messages))}.")


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert `{"train": {"lr": 1}}` to `{"train.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def get_path_keys(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys that name data files. These may change, since the fingerprint identifies the data."""
    is_npy = str(config["dataset"].get("path")).lower().endswith(".npy")
    return "dataset.path", "dataset.labelled", *(["dataset.group", "dataset.label"] if is_npy else [])


def select_result_affecting_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat keys and values that affect a run's result, without those that only affect its execution."""
    execution_keys = (
        "device",
        "wandb.",
        "eval.figure",
        "train.fused_rnn",
        "train.compile",
        "train.cuda_graph",
        "train.checkpoint_seconds",
    )
    return {key: value for key, value in flatten_keys(config).items() if not key.startswith(execution_keys)}


def diff_configs(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each result-affecting key that differs between two serialized configs."""
    old = select_result_affecting_settings(before)
    new = select_result_affecting_settings(after)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def create_key_formatter(config: Mapping[str, Any]) -> ParameterFormatter:
    """Return a formatter that names a parameter by its key in `config`: `max_tokens` as `encoder.max_tokens`."""
    keys = {key: key for key in ("seed", "device", *COMPONENT_SECTIONS)}
    for section in (*COMPONENT_SECTIONS, "train", "eval", "wandb"):  # the first section that has a name wins
        for key in flatten_keys(config.get(section, {}), f"{section}."):
            keys.setdefault(key.rpartition(".")[2], key)
            keys[key] = key

    def format_key(parameter: str, value: object) -> str | None:
        if parameter not in keys:
            return None
        if value is ...:
            return keys[parameter]
        return f"{keys[parameter]}={json.dumps(value) if isinstance(value, bool | None) else value}"

    return format_key


def abbreviate_key(key: str) -> str:
    """Return the symbol that the paper uses for `key`, for labels."""
    symbols = {"objective.k": "k", "objective.block_size": "b", "objective.temperature": "T"}
    symbols |= {"dataset.blocks": "blocks", "dataset.labels": "labels", "dataset.noise": "noise"}
    return symbols.get(key, key.removesuffix("._target_").removeprefix("objective."))
