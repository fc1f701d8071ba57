"""The schemas of stored documents. A field's alias, or else its name, is the stored key and must never change."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

STATUS_FILE_NAME = "status.json"
ENCODER_FILE_NAME = "encoder.safetensors"
CLASSIFIER_FILE_NAME = "classifier.safetensors"
# The tensors in both files that identify the training items of the encoder. Without them, those are unknown.
TRAINING_KEYS_TENSOR = "curlrun.training_items.keys"
TRAINING_SKETCHES_TENSOR = "curlrun.training_items.sketches"


class Document(BaseModel):
    """Unknown keys are ignored, so adding a key needs no new format version."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class DataSignature(Document):
    """What a run depends on besides its config. A run resumes only if each value that it stored is unchanged."""

    fingerprint: str
    files_hash: str | None = Field(default=None, alias="files")  # of word vectors, model and benchmark files
    item_count: int | None = Field(default=None, alias="items")
    group_count: int | None = Field(default=None, alias="training groups")
    vocabulary_hash: str | None = Field(default=None, alias="vocabulary or pretrained model")
    token_hash: str | None = Field(default=None, alias="the texts' tokens")
    code_hash: str | None = Field(default=None, alias="code")  # may change: see `chain_code_hashes`


class RunStatus(Document):
    """status.json: the progress of a run."""

    state: Literal["running", "interrupted", "failed", "finished"] | None = None
    error: str | None = None
    wandb_id: str | None = None
    data_signature: DataSignature | None = Field(default=None, alias="data")
    step_count: int | None = Field(default=None, alias="steps")


class Grid(Document):
    """grid.json: the outcome of tuning, in each validation run of the grid."""

    values: dict[str, list[Any]]  # those that were tried, for each tuned config key
    metric_name: str
    is_best: bool  # whether this run's setting was selected
    edge_keys: list[str]  # the keys whose selected value is at an edge of the grid


class SplitHeader(Document):
    """The header of split.safetensors, whose tensors are item indices and labels."""

    source_hash: str  # of the items, groups, labels and reader settings to which the indices refer
    classes: dict[str, list[str]]  # for each task that the split has
    exclusion_counts: dict[str, int]


class StoredForecast(Document):
    accuracy: float | None
    low: float | None
    high: float | None
    tested: int
    confusions: list[tuple[int, int, int]]  # two class indices and a count
    balanced_accuracy: float | None = None
    majority_baseline: float | None = None
    recalls: list[tuple[int, float]] = []  # a class index and its recall
    is_above_chance: bool | None = None
    trained_count: int = 0
    reason: str | None = None


class StoredMultiLabelForecast(Document):
    micro_f1: float | None
    low: float | None
    high: float | None
    tested: int
    macro_f1: float | None
    exact_match: float | None
    constant_baseline: float | None
    f1_scores: list[tuple[int, float]]  # a tag index and its F1
    is_above_chance: bool | None
    trained_count: int
    reason: str | None


class StoredTagFormat(Document):
    separator: str
    is_indicator: bool


class ClassifierHeader(Document):
    """What classifier.safetensors holds besides an encoder and the head's tensors."""

    classes: list[Any]
    label_dtype: str = Field(alias="dtype")
    forecast: StoredForecast | StoredMultiLabelForecast | None
    parameters: dict[str, Any] = Field(alias="settings")
    example_counts: dict[str, int] = Field(alias="used")
    is_tuned: bool = Field(alias="tuned")
    item_column: str | None = Field(alias="column")
    feature_names: list[Any] = Field(alias="features")
    base_model: str | None = None  # the name or absolute path of the model that fitting started from
    tag_format: StoredTagFormat | None = None  # None unless the classifier is multi-label


class EncoderDetails(Document):
    """What embedding needs besides the module itself, and what a run or a classifier stores with it."""

    kind: Literal["image", "vector", "text"]
    shape: list[int]
    temperature: float | None
    sixteen_bit_scaling: Literal["adaptive", "bit_depth", "full_range"] = "adaptive"
    history: dict[str, Any] | None = None
    classifier: ClassifierHeader | None = None


class EncoderHeader(EncoderDetails):
    """The header of encoder.safetensors and classifier.safetensors. It holds no module path."""

    name: str | None = Field(default=None, alias="encoder")  # of a built-in encoder
    custom_class_name: str | None = Field(default=None, alias="foreign")
    arguments: dict[str, Any]  # for the constructor
    reference_embedding: list[float] | None = Field(default=None, alias="sample")  # checked on loading
    library_versions: str | None = Field(default=None, alias="libraries")
