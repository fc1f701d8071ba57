"""`python -m scripts.tour`, and the all-class bounds that only it computes."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.tour.__main__ import main
from scripts.tour.sections import compute_all_class_bounds, compute_coverage_probability


def parse_numbers(pattern, text):
    """Return the number at each `#` of `pattern` in `text`."""
    match = re.search(re.escape(pattern).replace(r"\#", r"(-?\d+(?:\.\d+)?)"), text)
    assert match, pattern
    return [float(number) for number in match.groups()]


def test_tour_measurements_support_its_claims(capsys):
    main(["tour", "train.steps=10", "dataset.size=2000", "dataset.noise_dim=2", "eval.trained=false", "eval.draws=2"])
    output = capsys.readouterr().out
    assert Path("tour/theory.html").read_text().count("<img") == 9

    assert parse_numbers("above the supervised loss at # of # points", output) == [11, 11]

    l_sup_mu, pair_bound, block_bound = parse_numbers("is #. Its bound is # for pairs and # for b", output)
    assert block_bound == pytest.approx(l_sup_mu, abs=0.02)
    assert pair_bound > block_bound + 0.1

    l_sup_mu, l_un = parse_numbers("= # but L_un = #,", output)
    assert l_sup_mu < 1 < l_un

    [bound] = parse_numbers("The lowest bound is #", output)
    [measured_loss] = parse_numbers("The measured loss there is #", output)
    assert measured_loss <= bound

    accuracy, negative_count = parse_numbers("f1 scores #% on binary tasks, but from K = # collisions", output)
    assert accuracy > 99
    assert negative_count > 1


@given(st.integers(2, 4), st.integers(2, 5))
def test_coverage_probability_matches_enumeration(class_count, sample_size):
    samples = product(range(class_count), repeat=sample_size)
    expected = np.mean([len(set(sample)) == class_count for sample in samples])
    assert compute_coverage_probability(class_count, sample_size) == pytest.approx(expected)


@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 999), st.sampled_from([0.1, 1]))
def test_all_class_bounds_hold_for_finite_population(class_count, k, seed, std):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(class_count, 1, 2)) + std * rng.normal(size=(class_count, 2, 2))
    rows = points.reshape(-1, 2)
    contrastive_losses = []
    supervised_losses = []
    for label, anchor in zip(np.repeat(range(class_count), 2), rows, strict=True):
        supervised_losses.append(np.logaddexp.reduce(points.mean(1) @ anchor) - points[label].mean(0) @ anchor)
        for positive, *negatives in product(points[label] @ anchor, *[rows @ anchor] * k):
            contrastive_losses.append(np.logaddexp.reduce([positive, *negatives]) - positive)
    bounds = compute_all_class_bounds(np.mean(contrastive_losses), class_count, k, np.linalg.norm(rows, axis=1).max())
    assert (bounds["Arora et al. 2019"] is None) == (k + 1 < class_count)
    assert min(bound for bound in bounds.values() if bound is not None) >= np.mean(supervised_losses) - 1e-9
