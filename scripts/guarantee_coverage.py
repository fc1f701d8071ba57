"""Simulate how often `certify_distinct_groups` holds: python -m scripts.guarantee_coverage [--trials N]"""

import argparse
from dataclasses import dataclass

import numpy as np

from curlrun import certify_distinct_groups

WAYS = 2, 5, 10
SHOT_COUNT = 5
DIM = 8
OUTLIER_SCALE = 1000
TASKS_PER_CHUNK = 10_000


@dataclass(frozen=True)
class Scenario:
    """Groups whose items are a centre plus noise. Their sizes differ up to 10 times, and their spreads 4 times."""

    group_count: int = 20
    min_group_size: int = 12
    centre_norm: float = 4.0
    degrees_of_freedom: float = 1.5  # of Student's t; at 2 or less, the noise has infinite variance
    outlier_rate: float = 0.0
    new_groups: bool = False  # whether each trial and each task samples its own groups

    def sample_groups(self, shape: tuple[int, ...], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres and the spreads of independent groups."""
        directions = rng.normal(size=(*shape, DIM))
        centres = self.centre_norm * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        return centres, rng.uniform(0.3, 1.2, (*shape, 1))

    def sample_items(self, centres: np.ndarray, spreads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one item for each centre."""
        scales = np.where(rng.random(spreads.shape) < self.outlier_rate, OUTLIER_SCALE, spreads)
        scales /= np.sqrt(rng.chisquare(self.degrees_of_freedom, spreads.shape) / self.degrees_of_freedom)
        return centres + scales * rng.normal(size=centres.shape)

    def get_fixed_groups(self) -> tuple[np.ndarray, np.ndarray]:
        return self.sample_groups((self.group_count,), np.random.default_rng(0))


SCENARIOS = {
    "heavy tails": Scenario(),
    "rare outliers": Scenario(centre_norm=20, degrees_of_freedom=1000, outlier_rate=0.005),
    "new groups, heavy tails": Scenario(group_count=40, min_group_size=6, new_groups=True),
    "noise, heavy tails": Scenario(centre_norm=0),
}


def simulate_accuracy(scenario: Scenario, way_count: int, chunk_count: int = 10) -> float:
    """Return the true avg-k in percent, from tasks that each have new items."""
    rng = np.random.default_rng([1, way_count])
    accuracies = []
    for _ in range(chunk_count):
        if scenario.new_groups:
            centres, spreads = scenario.sample_groups((TASKS_PER_CHUNK, way_count), rng)
        else:
            group_indices = rng.random((TASKS_PER_CHUNK, scenario.group_count)).argsort(1)[:, :way_count]
            centres, spreads = (values[group_indices] for values in scenario.get_fixed_groups())
        queries = scenario.sample_items(centres[:, :1], spreads[:, :1], rng)
        means = np.mean([scenario.sample_items(centres, spreads, rng) for _ in range(SHOT_COUNT)], 0)
        accuracies.append(np.mean((queries * means).sum(2).argmax(1) == 0))
    return 100 * float(np.mean(accuracies))


def simulate_trial(scenario: Scenario, seed: int) -> list[float]:
    """Sample a test set, and return its guarantee for each of `WAYS`."""
    rng = np.random.default_rng([2, seed])
    if scenario.new_groups:
        centres, spreads = scenario.sample_groups((scenario.group_count,), rng)
    else:
        centres, spreads = scenario.get_fixed_groups()
    sizes = scenario.min_group_size * np.geomspace(1, 10, scenario.group_count)
    y = np.repeat(np.arange(scenario.group_count), sizes.round().astype(int))
    x = scenario.sample_items(centres[y], spreads[y], rng)
    certificate = certify_distinct_groups(x, y, WAYS, SHOT_COUNT, new_groups=scenario.new_groups, seed=seed)
    return [guarantee["guaranteed"] for guarantee in certificate["ways"].values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trial_count = parser.parse_args().trials
    print("| Scenario | Task | True accuracy | Mean bound | Largest bound | Bound holds | Vacuous |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for name, scenario in SCENARIOS.items():
        trials = np.array([simulate_trial(scenario, seed) for seed in range(trial_count)])
        for way_count, bounds in zip(WAYS, trials.T, strict=True):
            accuracy = simulate_accuracy(scenario, way_count)
            print(
                f"| {name} | avg-{way_count} | {accuracy:.1f} | {bounds.mean():.1f} | {bounds.max():.1f} | "
                f"{np.mean(bounds <= accuracy):.1%} | {np.mean(bounds <= 100 / way_count):.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
