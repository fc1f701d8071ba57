"""The sentences that summarise a run: its comparison with the baselines and the next step, or why it has no metric."""

import shlex

from curlrun.config.registry import BUILT_IN_COMPONENTS
from curlrun.evaluation.geometry import GEOMETRY_METRICS
from curlrun.experiment.comparison import (
    RETRIEVAL_METRIC,
    compare_with_baselines,
    has_user_labels,
    is_compared_on_unseen_classes,
)
from curlrun.experiment.results import Results

FINDINGS = {
    "better": "This encoder beats the baselines",
    "worse": "This encoder is worse than a baseline, so do not use it",
    "inconclusive": "This encoder is not clearly better than the baselines",
}
FIT_ADVICE = "Next, label a few items of each class and run: python -m curlrun fit LABELLED OUT --model {}"
EMBED_ADVICE = "Next, embed your items and search them: python -m curlrun embed {} INPUT OUTPUT.npy"


def describe_comparison(results: Results, run_directory: str) -> list[str]:
    """Return the finding and the next step. The list is empty for a benchmark, and for a run without baselines."""
    comparison = compare_with_baselines(results)
    if results["data"]["benchmark"] or not comparison:
        return []
    has_task = results["metrics"] or "unseen_classes" in results
    metric = f"{results['config']['eval']['shots']}-shot top-1" if has_task else RETRIEVAL_METRIC
    if is_compared_on_unseen_classes(results):
        metric += " on unseen classes"
    finding = (
        f"{FINDINGS[comparison.outcome]}: {metric} is {comparison.value:.1f}% "
        f"({comparison.baseline_name}: {comparison.baseline_value:.1f}%)."
    )
    if comparison.outcome == "better":
        encoder_name = results["config"]["encoder"]["_target_"]
        if encoder_name not in BUILT_IN_COMPONENTS["encoder"]:  # `fit` cannot load a custom encoder
            return [finding, f"{EMBED_ADVICE.format(run_directory)} --encoder-class {shlex.quote(encoder_name)}"]
        return [finding, (FIT_ADVICE if has_task else EMBED_ADVICE).format(run_directory)]
    if not has_user_labels(results) and "labelled" in results["config"]["dataset"]:
        finding += " To evaluate other classes than the groups, add dataset.labelled."
    return [finding, f"Next, {_suggest_alternative(results)}, or train on more groups."]


def explain_missing_metrics(results: Results) -> list[str]:
    """Return the reasons why a run has no metric. The list is empty if it has one besides the geometry."""
    if results["metrics"] or "unseen_classes" in results or results.get("scores", {}).keys() - GEOMETRY_METRICS:
        return []
    exclusions = [f"Excluded: {reason} ({count:,})." for reason, count in results["data"]["left_out"].items()]
    return ["There is no accuracy to report: it requires labels, a benchmark or held-out items.", *exclusions]


def _suggest_alternative(results: Results) -> str:
    if results["data"]["kind"] == "vector":
        return "use the features as they are (python -m curlrun fit LABELLED OUT)"
    if "model" in results["config"]["encoder"]:
        return "use the pretrained model as it is (python -m curlrun fit LABELLED OUT)"
    reader = results["config"]["dataset"]["_target_"]
    option = f" (+experiment={reader}_pretrained)" if reader in ("images", "texts", "table", "pairs") else ""
    return f"start from a pretrained model{option}"
