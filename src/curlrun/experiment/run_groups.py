"""Groups of runs that differ only in their seed, and the statistics over those seeds."""

import json
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from curlrun.config.paths import strip_directories
from curlrun.config.schema import COMPONENT_SECTIONS, abbreviate_key, get_path_keys, select_result_affecting_settings
from curlrun.evaluation.scoring import Estimate
from curlrun.experiment.code_hash import UNKNOWN_CODE
from curlrun.experiment.comparison import flatten_metrics
from curlrun.experiment.results import Results, is_fine_tuning_undone
from curlrun.serialization.schemas import Grid

MAX_PAIRWISE_GROUP_COUNT = 6  # with more groups, each is compared only with the first
PROBLEM_KEYS = ("data", "dataset.noise", "dataset.labels", "dataset.blocks")
HASH_KEYS = ("data", "files", "code")
EXTENSION_KEY = "train.extended_from"

type TableKey = Literal["metrics", "unseen_classes"]


class SeedStatistics(NamedTuple):
    """`mean` is None if no run has the metric, and `std` if fewer than 2 have it."""

    mean: float | None
    std: float | None


@dataclass(eq=False)
class RunGroup:
    """Runs with the same config, data and code, one for each seed."""

    keys: dict[str, Any]  # from `get_group_keys`
    runs: list[Results] = field(default_factory=list)
    varied: dict[str, Any] = field(default_factory=dict)  # the keys that differ from other groups of the same name
    grid: Grid | None = None  # if this setting was tried on validation data

    @property
    def first(self) -> Results:
        return self.runs[0]

    @property
    def tuned_keys(self) -> list[str]:
        return [key for key in self.grid.values if key in self.keys] if self.grid else []

    @property
    def is_selected(self) -> bool:
        """Whether this setting was the best of its grid on validation data."""
        return self.grid is not None and self.grid.is_best

    @property
    def is_rejected(self) -> bool:
        return self.grid is not None and not self.grid.is_best

    def add_run(self, results: Results) -> Results | None:
        """Keep the latest run of each seed, and return the run that is dropped."""
        for index, other in enumerate(self.runs):
            if other["config"]["seed"] == results["config"]["seed"]:
                if results.get("finished_at", "") <= other.get("finished_at", ""):
                    return results
                self.runs[index] = results
                return other
        self.runs.append(results)
        return None

    def format_label(self, omitted_key: str = "", siblings: Sequence[RunGroup] = ()) -> str:
        """Return the name, the varied keys and the status. The name is omitted if all `siblings` have it."""
        settings = self.format_settings(key for key in self.varied if key != omitted_key)
        omits_name = settings and {group.keys["name"] for group in siblings} == {self.keys["name"]}
        status = self.format_status(shows_rejection=omitted_key not in self.tuned_keys)  # a curve has every value
        return " ".join(filter(None, ["" if omits_name else self.keys["name"], *settings, status]))

    def format_settings(self, keys: Iterable[str]) -> list[str]:
        settings = (f"{abbreviate_key(key)}={format_value(key, self.keys[key])}" for key in keys)
        return [setting.removeprefix("objective=") for setting in settings]

    def format_status(self, shows_rejection: bool = True) -> str:
        """Return, in parentheses, what a reader cannot tell from the settings. It is empty for an ordinary run."""
        statuses = []
        if step_counts := self.keys.get(EXTENSION_KEY):
            statuses.append(f"extended from {' to '.join(map(str, [*step_counts, self.keys['train.steps']]))} steps")
        if undone_count := sum(map(is_fine_tuning_undone, self.runs)):
            seeds = f" in {undone_count} of {len(self.runs)} seeds" if undone_count < len(self.runs) else ""
            statuses.append(f"fine-tuning undone{seeds}")
        if shows_rejection and self.is_rejected and self.keys["eval.split"] == "test":
            statuses.append("not the best on validation data")
        return f"({'; '.join(statuses)})" if statuses else ""

    def summarize_value(self, *path: str) -> SeedStatistics:
        """Return the statistics of `results[path[0]][path[1]]...` over the runs that have it."""
        values = []
        for run in self.runs:
            value: Any = run
            for key in path:
                value = value.get(key) if value else None
            if value is not None:
                values.append(value)
        return _compute_seed_statistics(values)

    def summarize_metric(self, metric_name: str) -> SeedStatistics:
        return _compute_seed_statistics(list(self.get_values_by_seed(metric_name).values()))

    def get_values_by_seed(self, metric_name: str) -> dict[int, float]:
        metrics = {run["config"]["seed"]: flatten_metrics(run) for run in self.runs}
        return {seed: values[metric_name] for seed, values in metrics.items() if metric_name in values}

    def average_accuracy_curves(self) -> tuple[list[float], list[float]] | None:
        """Return the mean training seconds and accuracy at each probe but the first, if the runs' probes align."""
        curves = [curve for run in self.runs if len(curve := _compute_accuracy_curve(run)) > 1]
        if len(set(map(len, curves))) != 1:
            return None
        seconds, accuracies = np.mean(curves, 0)[1:].T
        return seconds.tolist(), accuracies.tolist()


class PairedDifference(NamedTuple):
    """The mean of `a` − `b` over their common seeds, with Student's 95% interval."""

    a: RunGroup
    b: RunGroup
    seed_count: int
    estimate: Estimate

    @property
    def is_significant(self) -> bool:
        return abs(self.estimate.value) > self.estimate.ci95


def get_group_keys(results: Results) -> dict[str, Any]:
    """Return the config values and fingerprints that are equal for the runs of one group."""
    config = results["config"]
    keys = {
        key: value
        for key, value in select_result_affecting_settings(config).items()
        if key not in ("seed", "dataset.decimals", "dataset.decoding", *get_path_keys(config))  # see "data" below
    }
    keys |= {"data": results["data"]["fingerprint"], "files": results["training"].get("files")}
    keys["code"] = results["training"].get("code") or UNKNOWN_CODE
    if results["training"].get("judged_again"):
        keys["trained on"] = results["training"]["data"][:6]
    return keys


def serialize_keys(keys: dict[str, Any]) -> str:
    return json.dumps(keys, sort_keys=True)


def get_objective_name(results: Results) -> str:
    """Return the name that selects a built-in objective, such as "hinge", or the name of a custom one's class."""
    objective = results["config"]["objective"]
    is_block_loss = objective["_target_"] == "block"
    return objective.get("loss", "logistic") if is_block_loss else format_value("_target_", objective["_target_"])


def distinguish_groups(groups: list[RunGroup]) -> list[RunGroup]:
    """Set `varied` on each group, and return the groups sorted by name and varied values."""
    for group in groups:
        siblings = [sibling.keys for sibling in groups if sibling.keys["name"] == group.keys["name"]]
        group.varied = {
            key: value
            for key, value in group.keys.items()
            if key in group.tuned_keys or any(_is_varied(key, group.keys, keys) for keys in siblings)
        }
        group.varied.pop(EXTENSION_KEY, None)  # `format_status` shows it
        # A fingerprint is redundant if the other keys already identify the group.
        varies_dataset = any(key.startswith("dataset.") for key in group.varied)
        for key in ("data", "files") if varies_dataset else ("files",):
            if sum(keys | {key: ""} == group.keys | {key: ""} for keys in siblings) == 1:
                group.varied.pop(key, None)
    return sorted(groups, key=lambda group: (group.keys["name"], list(map(get_sort_key, group.varied.values()))))


def compute_paired_differences(
    groups: list[RunGroup], metric_name: str, reference: RunGroup | None = None
) -> Iterator[PairedDifference]:
    """Yield the differences from `reference`, or else of each comparable pair, that have at least 2 common seeds."""
    pairs = [(reference, group) for group in groups if group is not reference] if reference else _select_pairs(groups)
    for b, a in pairs:
        a_values = a.get_values_by_seed(metric_name)
        b_values = b.get_values_by_seed(metric_name)
        gaps = np.array([a_values[seed] - b_values[seed] for seed in sorted(a_values.keys() & b_values.keys())])
        if len(gaps) >= 2:
            half_width = stdtrit(len(gaps) - 1, 0.975) * gaps.std(ddof=1) / np.sqrt(len(gaps))
            yield PairedDifference(a, b, len(gaps), Estimate(float(gaps.mean()), float(half_width)))


def _select_pairs(groups: list[RunGroup]) -> list[tuple[RunGroup, RunGroup]]:
    """Pair groups with equal `PROBLEM_KEYS`, or all groups if no two have equal values."""
    by_problem: dict[str, list[RunGroup]] = defaultdict(list)
    for group in groups:
        by_problem[str([group.keys.get(key) for key in PROBLEM_KEYS])].append(group)
    partitions = list(by_problem.values()) if len(by_problem) < len(groups) else [groups]
    return [
        (first, second)
        for partition in partitions
        for first, second in combinations(partition, 2)
        if first is partition[0] or len(partition) <= MAX_PAIRWISE_GROUP_COUNT
    ]


def _compute_seed_statistics(values: list[float]) -> SeedStatistics:
    mean = statistics.fmean(values) if values else None
    return SeedStatistics(mean, statistics.stdev(values) if len(values) > 1 else None)


def _compute_accuracy_curve(run: Results) -> list[tuple[float, float]]:
    """Return (training seconds, accuracy) at each probe, assuming that all steps take equal time."""
    seconds = run["seconds"].get("training", 0) - run["seconds"].get("probes", 0)
    points = [point for point in run["curves"]["probes"] if "accuracy" in point]
    return [(seconds * point["step"] / run["training"]["steps"], point["accuracy"]) for point in points]


def _is_varied(key: str, keys: dict[str, Any], other_keys: dict[str, Any]) -> bool:
    """A key that a component with a different `_target_` lacks does not count: the `_target_` already differs."""
    if key == "code":  # other components have other code, and `judge` adds the hash of its own
        return other_keys[key] != keys[key] and _list_component_labels(other_keys) == _list_component_labels(keys)
    target_key = f"{key.partition('.')[0]}._target_"
    return other_keys.get(key) != keys[key] and (
        key in other_keys or other_keys.get(target_key) == keys.get(target_key)
    )


def _list_component_labels(keys: dict[str, Any]) -> list[str | None]:
    target_keys = [f"{section}._target_" for section in COMPONENT_SECTIONS]
    return [*(format_value(key, keys[key]) for key in target_keys), keys.get("trained on")]


def get_sort_key(value: Any) -> tuple[int, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def format_value(key: str, value: Any) -> str:
    if key.endswith("_target_"):
        return value.rpartition(".")[2]
    if key in ("data", "files"):
        return str(value)[:6]
    if (name := strip_directories(value, key)) != value:  # the checksum distinguishes paths with the same name
        return f"{name}@{zlib.crc32(str(value).encode()):08x}"
    return "all" if key == "dataset.labels" and value is None else str(value)
