"""MoCo, BYOL, VICReg and Barlow Twins against loops that follow their papers, and their training."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from curlrun.cli.config import compose_config
from curlrun.errors import CurlrunError
from curlrun.experiment.components import validate_components
from curlrun.objectives.barlow_twins import BarlowTwins
from curlrun.objectives.byol import BYOL
from curlrun.objectives.moco import MoCo
from curlrun.objectives.vicreg import VICReg

DIM = 4
BLOCK_SIZES = st.lists(st.integers(2, 4), min_size=2, max_size=5)
assert_close = partial(torch.testing.assert_close, rtol=1e-6, atol=1e-8)


def create_blocks(sizes, dim=DIM, seed=0):
    """Return embeddings whose padding is NaN, and their mask."""
    mask = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    z = 0.3 + torch.randn(*mask.shape, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return z.where(mask[..., None], torch.nan).requires_grad_(), mask


def list_positive_pairs(sizes):
    return [(block, i, j) for block, size in enumerate(sizes) for i, j in itertools.permutations(range(size), 2)]


def assert_same_loss_and_gradient(actual, expected, z, mask):
    assert_close(actual, expected)
    [actual_gradient] = torch.autograd.grad(actual, z)
    [expected_gradient] = torch.autograd.grad(expected, z)
    assert_close(actual_gradient[mask], expected_gradient[mask])
    assert not actual_gradient[~mask].any()


def compute_centring_penalty(rows):
    return F.normalize(rows).mean(0).square().sum()


def standardise_rows(rows):
    return (rows - rows.mean(0)) / (rows.var(0, correction=0) + 1e-5).sqrt()


@given(BLOCK_SIZES, st.sampled_from([0, 3, 100]))
def test_moco_matches_reference(sizes, queue_size):
    objective = MoCo(DIM, queue_size, temperature=0.2).double()
    earlier_z, earlier_mask = create_blocks([2, 3], 2 * DIM, seed=1)
    objective(earlier_z, earlier_mask)
    queue = earlier_z.flatten(0, 1)[:queue_size][earlier_mask.flatten()[:queue_size], DIM:].detach()
    z, mask = create_blocks(sizes, 2 * DIM)
    keys = z[..., DIM:].detach()
    losses = []
    for block, i, j in list_positive_pairs(sizes):
        other_keys = [keys[other, :size] for other, size in enumerate(sizes) if other != block]
        candidates = torch.cat([keys[block, j, None], *other_keys, queue])
        logits = F.cosine_similarity(z[block, i, None, :DIM], candidates) / 0.2
        losses.append(F.cross_entropy(logits, torch.tensor(0)))
    assert_same_loss_and_gradient(objective(z, mask), torch.stack(losses).mean(), z, mask)


def test_moco_queue_keeps_latest_keys():
    objective = MoCo(DIM, queue_size=6, temperature=1.0).double()
    batches = [create_blocks([2, 2], 2 * DIM, seed)[0] for seed in range(3)]
    for z in batches:
        objective(z)
    objective.eval()(batches[0])
    expected_keys = torch.cat([batches[2].flatten(0, 1), batches[1][0]])[:, DIM:]
    assert_close(objective.queue, F.normalize(expected_keys))


@given(BLOCK_SIZES)
def test_byol_matches_reference(sizes):
    torch.manual_seed(0)
    objective = BYOL(DIM, predictor_dim=7, centring=0.5).double()
    batch_norm = torch.nn.BatchNorm1d(7, affine=False).double()
    predictor = torch.nn.Sequential(objective.hidden_layer, batch_norm, torch.nn.ReLU(), objective.output_layer)
    z, mask = create_blocks(sizes, 2 * DIM)
    predictions = predictor(z[mask][:, :DIM]).split(sizes)
    targets = standardise_rows(z[mask][:, DIM:].detach()).split(sizes)
    losses = [
        (F.normalize(predictions[block][i], dim=0) - F.normalize(targets[block][j], dim=0)).square().sum()
        for block, i, j in list_positive_pairs(sizes)
    ]
    expected = torch.stack(losses).mean() + 0.5 * compute_centring_penalty(z[mask][:, :DIM])
    assert_same_loss_and_gradient(objective(z, mask), expected, z, mask)


@given(BLOCK_SIZES)
def test_vicreg_matches_reference(sizes):
    z, mask = create_blocks(sizes)
    views = [z[mask[:, i], i] for i in range(max(sizes)) if mask[:, i].sum() > 1]
    invariances = [F.mse_loss(z[block, i], z[block, j]) for block, i, j in list_positive_pairs(sizes)]
    variances = [F.relu(1 - (view.var(0) + 1e-4).sqrt()).mean() for view in views]
    covariances = [2 * view.T.cov().triu(1).square().sum() / DIM for view in views]
    expected = (
        3 * torch.stack(invariances).mean()
        + 5 * torch.stack(variances).mean()
        + 7 * torch.stack(covariances).mean()
        + 11 * compute_centring_penalty(z[mask])
    )
    assert_same_loss_and_gradient(VICReg(3, 5, 7, 11)(z, mask), expected, z, mask)


@given(BLOCK_SIZES)
def test_barlow_twins_matches_reference(sizes):
    z, mask = create_blocks(sizes)
    standardised = {}
    for i in range(max(sizes)):
        blocks = mask[:, i].nonzero()[:, 0].tolist()
        standardised |= {(block, i): row for block, row in zip(blocks, standardise_rows(z[blocks, i]), strict=True)}
    pairs = [(standardised[block, i], standardised[block, j]) for block, i, j in list_positive_pairs(sizes) if i < j]
    correlations = torch.stack([torch.outer(*pair) for pair in pairs]).mean(0)
    weights = 0.3 + 0.7 * torch.eye(DIM, dtype=torch.float64)
    expected = (weights * (correlations - torch.eye(DIM)).square()).sum() + 2 * compute_centring_penalty(z[mask])
    assert_same_loss_and_gradient(BarlowTwins(0.3, 2)(z, mask), expected, z, mask)


def test_momentum_loss_averages_encoder_and_projection_head():
    encoder = torch.nn.Linear(3, DIM)
    objective = BYOL(2, momentum=0.6)
    objective.add_projection_head(DIM, 2)
    objective.on_train_start(encoder)
    online_weights = [*encoder.parameters(), *objective.projection_head.parameters()]
    initial_weights = [weight.detach().clone() for weight in online_weights]
    with torch.no_grad():
        for weight in online_weights:
            weight += 1
        objective.on_optimizer_step(encoder, 1 / 3)
    rate = 0.4 * (1 + math.cos(math.pi / 3)) / 2
    torch.testing.assert_close([*objective.target_network.parameters()], [weight + rate for weight in initial_weights])
    x = torch.randn(5, 3)
    target = objective.target_network["head"](objective.target_network["encoder"](x))
    expected = torch.cat([objective.projection_head(encoder(x)), target], 1)
    torch.testing.assert_close(objective.project(objective.encode_inputs(encoder, x)), expected)


@pytest.mark.parametrize("override", ["objective.momentum=1", "objective.queue_size=-1", "objective.queue_size=70000"])
def test_moco_rejects_invalid_setting(override):
    with pytest.raises(CurlrunError, match=f"{override}.* is not valid"):
        validate_components(compose_config("objective=moco", override))


@pytest.mark.parametrize("name", ["moco", "byol", "vicreg", "barlow_twins"])
def test_objective_beats_untrained_encoder(run, name):
    overrides = "train.steps=60", "encoder.hidden=[64]", "encoder.dim=10", "eval.trained=false", "eval.baselines=true"
    results = run(f"objective={name}", *overrides)
    assert results["metrics"]["top-1"]["mu"] > results["baselines"]["untrained"]["metrics"]["top-1"]["mu"] + 15
