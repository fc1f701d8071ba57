"""Select the best setting on validation data, among all runs of a grid, also those of earlier commands."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from curlrun.config.schema import select_result_affecting_settings
from curlrun.errors import CurlrunError
from curlrun.experiment.results import Results, is_fine_tuning_undone
from curlrun.experiment.run_directory import RunDirectory
from curlrun.experiment.run_groups import HASH_KEYS, RunGroup, get_group_keys, get_sort_key, serialize_keys
from curlrun.serialization.schemas import Grid

LOWER_BOUNDS = {"objective.k": 1, "objective.block_size": 1}  # for any other key, 0


class Selection(NamedTuple):
    best: RunGroup
    grid: Grid
    nearest_run: Results  # of the current command; it differs from `best` only in tuned keys
    metric_value: float
    setting_count: int


def select_best_setting(
    root: Path, job_runs: Sequence[Results], failed_configs: Sequence[dict[str, Any]], metric_name: str
) -> Selection:
    """Select the setting with the highest mean over common seeds, and store the outcome in each run of the grid.

    The grid has `job_runs`, which share their data, and each run under `root` that differs from one of them only in
    keys that this or that run's command swept. The values in `failed_configs` count as tried.
    """
    job_keys = [get_group_keys(results) for results in job_runs]
    failed_keys = [select_result_affecting_settings(config) for config in failed_configs]
    swept_keys = _collect_varied_values(job_keys, failed_keys).keys()
    grids = read_grids(root)
    nearest_runs = {}
    for group in _group_runs([*job_runs, *_iter_stored_runs(root)]):
        group.grid = find_grid(grids, group.keys)
        tuned_keys = {key for key in (*swept_keys, *group.tuned_keys) if not key.endswith("._target_")}
        differences = [list_differing_keys(group.keys, keys) for keys in job_keys]
        indices = [index for index, keys in enumerate(differences) if keys <= tuned_keys]
        if indices and group.get_values_by_seed(metric_name):
            nearest_runs[group] = job_runs[min(indices, key=lambda index: len(differences[index]))]
    members = list(nearest_runs)
    best, metric_value = _find_best_group(members, metric_name)

    earlier_keys = [{key: value} for group in members for key, value in _iter_tried_values(group.grid)]
    values = _collect_varied_values([group.keys for group in members], failed_keys + earlier_keys)
    edge_keys = [key for key in values if _is_at_edge(key, best.keys.get(key), values[key])]
    grid = Grid(values=values, metric_name=metric_name, is_best=True, edge_keys=edge_keys)
    for group in members:
        group.grid = grid.model_copy(update={"is_best": group is best})
        for results in group.runs:
            RunDirectory(results["folder"]).write_grid(group.grid)
    return Selection(best, grid, nearest_runs[best], metric_value, len(members))


def read_grids(root: Path) -> dict[str, Grid]:
    """Return the outcome of tuning for each setting under `root`, for `find_grid`."""
    grids = {}
    for file in sorted(root.rglob("grid.json")):
        run_directory = RunDirectory(file.parent)
        with suppress(CurlrunError, KeyError, TypeError):  # a report lists an unreadable run
            grids[_identify_setting(get_group_keys(run_directory.read_results()))] = run_directory.read_grid()
    return grids


def find_grid(grids: Mapping[str, Grid], group_keys: dict[str, Any]) -> Grid | None:
    """Return the outcome of tuning for the setting of a run on either split, if that setting was in a grid."""
    return grids.get(_identify_setting(group_keys))


def list_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    return {key for key in {*first, *second} if first.get(key) != second.get(key)}


def _identify_setting(group_keys: dict[str, Any]) -> str:
    return serialize_keys({key: value for key, value in group_keys.items() if key not in ("data", "eval.split")})


def _iter_stored_runs(root: Path) -> Iterator[Results]:
    for file in sorted(root.rglob("results.json")):
        with suppress(CurlrunError, KeyError, TypeError):  # a report lists an unreadable run
            results = RunDirectory(file.parent).read_results()
            get_group_keys(results)  # raises if a key is missing
            results["folder"] = str(file.parent)
            yield results


def _group_runs(runs: Iterable[Results]) -> list[RunGroup]:
    groups: dict[str, RunGroup] = {}
    for results in runs:
        keys = get_group_keys(results)
        groups.setdefault(serialize_keys(keys), RunGroup(keys)).add_run(results)
    return list(groups.values())


def _find_best_group(groups: list[RunGroup], metric_name: str) -> tuple[RunGroup, float]:
    """A run whose fine-tuning was undone has the pretrained model's metrics, which say nothing of its setting."""
    candidates = [group for group in groups if not any(map(is_fine_tuning_undone, group.runs))] or groups
    all_metrics = [group.get_values_by_seed(metric_name) for group in candidates]
    common_seeds = set.intersection(*map(set, all_metrics))
    means = [statistics.fmean(metrics[seed] for seed in common_seeds or metrics) for metrics in all_metrics]
    return max(zip(candidates, means, strict=True), key=lambda entry: entry[1])


def _iter_tried_values(grid: Grid | None) -> Iterator[tuple[str, Any]]:
    for key, values in grid.values.items() if grid else ():
        yield from ((key, value) for value in values)


def _collect_varied_values(
    settings: Sequence[dict[str, Any]], other_settings: Sequence[dict[str, Any]]
) -> dict[str, list[Any]]:
    """Return the sorted values, over both lists, of each config key of `settings` that has more than one."""
    values: dict[str, list[Any]] = {key: [] for setting in settings for key in setting if key not in HASH_KEYS}
    for setting in (*settings, *other_settings):
        for key in setting.keys() & values.keys():
            if setting[key] not in values[key]:
                values[key].append(setting[key])
    return {key: sorted(key_values, key=get_sort_key) for key, key_values in values.items() if len(key_values) > 1}


def _is_at_edge(key: str, value: Any, tried_values: list[Any]) -> bool:
    """Return whether `value` is the lowest or the highest number tried, and the grid can be extended beyond it."""
    numbers = [number for number in tried_values if type(number) in (int, float)]
    if type(value) not in (int, float):
        return False
    is_lowest = value == min(numbers) and value != LOWER_BOUNDS.get(key, 0)
    return is_lowest or (value == max(numbers) and "all" not in tried_values)
