"""Finds the runs under a directory, and assigns each to a section of the report."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from curlrun.errors import CurlrunError, format_error
from curlrun.experiment.results import Results
from curlrun.experiment.run_directory import RunDirectory
from curlrun.experiment.run_groups import RunGroup, distinguish_groups, get_group_keys, serialize_keys
from curlrun.experiment.tuning import find_grid, read_grids
from curlrun.reporting.run_filter import Condition, check_condition_keys
from curlrun.reporting.run_tables import build_run_tables, format_data_title

REPETITION_REASON = "repeats the config, data, code and seed of another run, which is at least as recent"


def find_run_groups(
    root: Path, conditions: Sequence[Condition] = ()
) -> tuple[dict[str, list[RunGroup]], list[list[str]]]:
    """Return the groups of the runs that match, by section title, and the directory and reason of each unusable run."""
    runs, exclusions = _load_runs(root)
    if conditions:
        check_condition_keys(conditions, runs)
        runs = [results for results in runs if all(condition.matches(results) for condition in conditions)]
        if not runs:
            raise CurlrunError(f"No finished run under {root} has {' and '.join(map(str, conditions))}.")
    grids = read_grids(root)
    sections: dict[str, dict[str, RunGroup]] = defaultdict(dict)
    for results in runs:
        keys = get_group_keys(results)
        title = ": ".join(filter(None, [results["config"]["study"], format_data_title(results)]))
        group = sections[title].setdefault(serialize_keys(keys), RunGroup(keys, grid=find_grid(grids, keys)))
        if dropped := group.add_run(results):
            exclusions.append([dropped["folder"], REPETITION_REASON])
    groups_by_title = {title: distinguish_groups(list(groups.values())) for title, groups in sorted(sections.items())}
    return groups_by_title, sorted(exclusions)


def _load_runs(root: Path) -> tuple[list[Results], list[list[str]]]:
    files = [file for name in ("results.json", "status.json") for file in root.rglob(name)]
    directories = sorted({file.parent for file in files if "wandb" not in file.relative_to(root).parts})
    if not directories:
        raise CurlrunError(f"There is no run under {root}.")
    runs = []
    exclusions = []
    for directory in directories:
        relative_path = str(directory.relative_to(root))
        try:
            results = _load_results(RunDirectory(directory))
        except (CurlrunError, KeyError, TypeError, ValueError, AttributeError) as error:
            reason = format_error(error) if isinstance(error, CurlrunError) else f"unreadable: {format_error(error)}"
            exclusions.append([relative_path, reason])
        else:
            results["folder"] = relative_path
            runs.append(results)
    return runs, exclusions


def _load_results(run_directory: RunDirectory) -> Results:
    if not run_directory.results_file.exists():
        status = run_directory.read_status()
        state = "still running, or killed" if status.state == "running" else status.state
        raise CurlrunError(f"{state}: {status.error}" if status.error else f"{state}, with no results.json")
    results = run_directory.read_results()
    # These raise if a key is missing, before any part of the report is written.
    build_run_tables(results)
    get_group_keys(results)
    return results
