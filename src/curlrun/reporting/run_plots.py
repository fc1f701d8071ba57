"""The plots of one run: its guarantees, its loss curves and a projection of its embeddings."""

from collections.abc import Iterator
from typing import Literal

from curlrun.experiment.results import Results
from curlrun.reporting.document import LineStyle, Plot, Series
from curlrun.reporting.run_tables import FEW_SHOT_NOTES, POPULATION_TITLES
from curlrun.theory.types import Certificate, FewShotPoint

PROBE_SERIES: dict[str, tuple[str, LineStyle]] = {
    "l_un_train": ("L_un, training blocks", "marked"),
    "l_un": ("L_un, held out", "marked"),
    "bound": ("bound (L_un − τ)/(1 − τ)", "dashed"),
    "bound_collisions": ("bound L≠ + 2τ/(1 − τ)·s(f)", "dashed"),
    "l_sup_mu": ("L_sup μ, held out", "marked"),
}


def iter_run_plots(results: Results) -> Iterator[Plot]:
    """Yield each plot for which `results` has data."""
    if theory := results.get("theory"):
        for population, certificate in theory.get("few_shot", {}).items():
            suffix = f"on {POPULATION_TITLES[population]}"
            if len(points := certificate["by_shots"]) > 1:
                yield _plot_few_shot_guarantee(f"Guarantee from blocks alone against shots, {suffix}", "shots", points)
            if len(points := certificate["by_blocks"]) > 1:
                title = f"{certificate['shots']}-shot guarantee from blocks alone against blocks, {suffix}"
                yield _plot_few_shot_guarantee(title, "blocks", points)
        yield _plot_bound_slack(theory)
    if curve := results["curves"]["training"]:
        yield Plot("Training loss", "step", "loss", [_build_series(curve, "loss", "training objective", "line")])
    if results["curves"]["probes"]:
        yield plot_probe_losses(results)
    if classes := results.get("map"):
        series = [Series(entry["class"], entry["x"], entry["y"], style="points") for entry in classes]
        yield Plot("Map of some classes", "first principal axis", "second principal axis", series)


def plot_probe_losses(results: Results, title: str = "Unsupervised and supervised losses") -> Plot:
    """Plot the losses that the probes measured during training."""
    curve = results["curves"]["probes"]
    series = [
        _build_series(curve, key, label, style) for key, (label, style) in PROBE_SERIES.items() if key in curve[0]
    ]
    notes = ["With one negative. The held-out losses and the bounds are computed on one fixed sample of items."]
    return Plot(title, "step", "loss", series, notes=notes)


def _build_series(curve: list[dict[str, float]], key: str, label: str, style: LineStyle) -> Series:
    return Series(label, [point["step"] for point in curve], [point[key] for point in curve], style=style)


def _plot_few_shot_guarantee(title: str, x_key: Literal["shots", "blocks"], points: list[FewShotPoint]) -> Plot:
    series = []
    for task in points[-1]["ways"]:
        scored_points = [point for point in points if point["ways"][task]["tuples"]]
        x = [point[x_key] for point in scored_points]
        guarantees = [point["ways"][task]["guaranteed"] for point in scored_points]
        series.append(Series(task, x, guarantees))
    notes = [*FEW_SHOT_NOTES, "More shots may leave fewer blocks."]
    return Plot(title, x_key, "guaranteed accuracy (%)", series, "x", notes)


def _plot_bound_slack(theory: Certificate) -> Plot:
    """Plot a bar for each inequality of the proof, from the previous bound to the next."""
    bounds = {
        "the error rate": 1 - theory["measured"] / 100,
        "a loss for the error: L_sup μ": theory["l_sup_mu"],
        "blocks for class means: L≠": theory["l_neq"],
        "collisions: the bound (L_un − τ)/(1 − τ)": theory["bound"],
    }
    if "bound_collisions" in theory:
        bounds["s(f) for L=: the bound L≠ + 2τ/(1 − τ)·s(f)"] = theory["bound_collisions"]
    levels = [0, *bounds.values()]
    series = [Series(label, [index] * 2, levels[index : index + 2], style="bar") for index, label in enumerate(bounds)]
    notes = [f"On a task of two classes. The largest slack in the first bound is in: {theory['largest_slack']}."]
    return Plot("From the error to the paper's bounds", "link of the chain", "loss", series, notes=notes)
