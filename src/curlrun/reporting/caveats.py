"""The notes without which a figure would be misread: undone fine-tuning, extension, and comparison on test data."""

from collections import defaultdict
from collections.abc import Sequence

from curlrun.experiment.results import Results, is_fine_tuning_undone
from curlrun.experiment.run_groups import RunGroup, serialize_keys

UNDONE_NOTE = (
    "Fine-tuning undone: it made the model worse, so train.keep_better restored the pretrained weights, and the "
    "figures are theirs."
)
EXTENSION_NOTE = (
    "Extended: training finished, and continued with a new warm-up and decay. This differs from one run of that length."
)
TEST_COMPARISON_NOTE = (
    "Settings are compared on test data, so the best figure is optimistic. To select a setting, use validation data."
)


def describe_training_caveats(results: Results) -> list[str]:
    notes = [UNDONE_NOTE] if is_fine_tuning_undone(results) else []
    return [*notes, EXTENSION_NOTE] if results["config"]["train"]["extended_from"] else notes


def list_comparison_caveats(groups: Sequence[RunGroup]) -> list[str]:
    """Return the notes for a table of `groups`."""
    untuned_settings: dict[str, set[str]] = defaultdict(set)  # by data fingerprint
    for group in groups:
        if group.keys["eval.split"] == "test" and not group.is_selected:
            untuned_settings[group.keys["data"]].add(serialize_keys(group.keys | {"code": None}))
    notes = [TEST_COMPARISON_NOTE] if any(len(settings) > 1 for settings in untuned_settings.values()) else []
    notes += [note for group in groups for results in group.runs for note in describe_training_caveats(results)]
    return list(dict.fromkeys(notes))
