import pytest
import torch

from curlrun.config.schema import TrainConfig
from curlrun.encoders.convolutional import SmallConvNet
from curlrun.objectives.block import BlockLoss
from curlrun.objectives.word2vec import RowSGD
from curlrun.training.optimizers import Muon, build_optimizers, compute_lr_factor, orthogonalise_matrix
from curlrun.training.trainer import Trainer


def test_row_sgd_damps_only_frequent_rows():
    table = torch.zeros(3, 1)
    rows = torch.tensor([[0] + [1] * 50])
    table.grad = torch.sparse_coo_tensor(rows, torch.ones(51, 1), (3, 1), check_invariants=True)
    RowSGD([table], 0.01, terms_per_word=36).step()
    assert table[:, 0].tolist() == pytest.approx([-0.01, -RowSGD.MAX_TOTAL_RATE / 36, 0], abs=1e-6)


@pytest.mark.parametrize("shape", [(8, 30), (30, 30)])
def test_orthogonalise_matrix_equalises_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -0.5, shape[0])[:, None]
    values = torch.linalg.svdvals(orthogonalise_matrix(matrix))[:-2]
    assert values.min() > 0.6
    assert values.max() < 1.25


@pytest.mark.parametrize("noise", [0.01, 10])
def test_iteration_on_gram_matrix_equals_plain_iteration(noise):
    torch.manual_seed(0)
    matrix = torch.randn(128, 4) @ torch.randn(4, 600) + noise * torch.randn(128, 600)
    expected = orthogonalise_matrix(matrix.double())
    assert (orthogonalise_matrix(matrix) - expected).norm() < 1e-3 * expected.norm()


def test_lr_factor_warms_up_and_follows_cosine():
    factors = [compute_lr_factor(step, 100, 0.1) for step in range(100)]
    assert factors[:3] == pytest.approx([0.1, 0.2, 0.3])
    assert factors[50] == pytest.approx(0.5)
    assert factors[-1] < 1e-3
    assert factors.index(max(factors)) == 9
    assert max(factors) == pytest.approx(0.98, abs=0.001)


def test_lr_factor_with_cooldown_is_constant_then_linear():
    factors = [compute_lr_factor(step, 10, 0.2, cooldown=0.5) for step in range(10)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("linear", [False, True])
def test_muon_takes_linear_layers_only_if_enabled(linear):
    net = SmallConvNet([8, 8, 3], 4, [4, 4])
    config = TrainConfig(optimizer="muon", muon_linear=linear)
    muon = build_optimizers(net, BlockLoss(), config, torch.float32)[-1]
    linear_weights = [net.head.weight] if linear else []
    assert set(muon.param_groups[0]["params"]) == {net.stages[1][0].weight, *linear_weights}


def test_trainer_follows_schedule(run, monkeypatch):
    rates = []
    monkeypatch.setattr(
        Trainer, "backward", lambda self, *_: rates.append(float(self.optimizers[0].param_groups[0]["lr"]))
    )
    monkeypatch.setattr("curlrun.training.trainer.MetricsBuffer.start_transfer", lambda *_: None)
    run("train.steps=4", "train.lr=0.1", "train.warmup=0.5")
    assert rates == pytest.approx([0.05, 0.08536, 0.05, 0.01464], abs=1e-5)


def test_muon_steps_along_orthogonalised_nesterov_direction():
    torch.manual_seed(0)
    weight = torch.randn(6, 4, 3, 3)
    momentum = 0
    expected = weight.clone()
    optimizer = Muon([weight], 0.1, 0.5, torch.float32)
    for gradient in torch.randn(3, 6, 4, 3, 3):
        momentum = 0.9 * momentum + gradient
        expected = expected * 0.95 - 0.1 * orthogonalise_matrix((gradient + 0.9 * momentum).flatten(1)).view_as(weight)
        weight.grad = gradient
        optimizer.step()
    torch.testing.assert_close(weight, expected, atol=1e-4, rtol=0)


def test_augmentation_applies_only_in_training(run, monkeypatch):
    def record_cutout(encoder, images):
        has_cutout[encoder.training].append(bool((images == 128).all(3).flatten(1).any(1).all()))
        return forward(encoder, images)

    has_cutout = {True: [], False: []}
    forward = SmallConvNet.forward
    monkeypatch.setattr(SmallConvNet, "forward", record_cutout)
    run("+experiment=cifar100_cpu", "encoder.widths=[4,4]", "train.augment.cutout=0.5", "eval.trained=false")
    assert has_cutout[True] == [True] * 4
    assert set(has_cutout[False]) == {False}
