"""The hook after each optimiser step, and the state of objectives in checkpoints and under the fast paths."""

from functools import cache

import pytest
import torch

import curlrun
from curlrun.cli.config import compose_config
from curlrun.experiment.components import load_dataset
from curlrun.objectives.byol import BYOL
from curlrun.pipeline import build_experiment
from curlrun.serialization.tensor_files import read_tensors, write_tensors
from curlrun.training.trainer import encode_batch
from scripts.trainers import create_trainer
from tests.training.test_cuda_path import SynchronizationRecorder

METHODS = ["moco", "byol", "vicreg", "barlow_twins"]
BLOCKS = "+experiment=cifar100_plain train.projection=5"
AUGMENTATIONS = "+experiment=augmentation_cpu encoder.layer=2"
STEP_COUNT = 4


class CallRecorder(curlrun.BlockLoss):
    def on_train_start(self, encoder):
        self.calls = []

    def on_optimizer_step(self, encoder, progress):
        self.calls.append((progress, encoder.head.weight.clone(), torch.is_grad_enabled()))


class UnregisteredState(BYOL):
    def on_optimizer_step(self, encoder, progress):
        self.momentum = progress / 2


@cache
def compose_small_config(overrides):
    small_overrides = f"encoder.widths=[4,4] encoder.dim=6 train.batch_size=12 train.steps={STEP_COUNT}"
    return compose_config(*overrides.split(), *small_overrides.split(), "train.precision=float32")


@pytest.fixture(scope="module")
def build_trainer():
    dataset = load_dataset(compose_small_config(BLOCKS))

    def build_trainer_and_batches(overrides):
        experiment = build_experiment(compose_small_config(overrides), dataset)
        trainer = create_trainer(experiment, torch.device("cpu"))
        return trainer, [trainer.fetch_batch(experiment.sampling.batches(step)) for step in range(STEP_COUNT)]

    return build_trainer_and_batches


def test_hook_sees_updated_weights_once_per_step(build_trainer):
    trainer, batches = build_trainer(f"{BLOCKS} objective._target_={__name__}.CallRecorder")
    expected_calls = []
    for step, batch in enumerate(batches, 1):
        trainer.train_step(batch)
        expected_calls.append((step / STEP_COUNT, trainer.encoder.head.weight.detach().clone(), False))
    torch.testing.assert_close(trainer.objective.calls, expected_calls, rtol=0, atol=0)


def test_hook_rejects_state_outside_checkpoint(build_trainer):
    trainer, batches = build_trainer(f"{BLOCKS} objective._target_={__name__}.UnregisteredState")
    with pytest.raises(curlrun.CurlrunError, match=r"assigns self\.momentum.*register_buffer"):
        trainer.train_step(batches[0])


@pytest.mark.parametrize("name", ["CallRecorder", "UnregisteredState"])
def test_custom_hook_disables_cuda_graph(build_trainer, name):
    trainer, _ = build_trainer(f"{BLOCKS} objective._target_={__name__}.{name}")
    assert trainer._find_capture_obstacle() == f"{name}.capturable returns False"


@pytest.mark.parametrize("recipe", [BLOCKS, AUGMENTATIONS])
@pytest.mark.parametrize("method", METHODS)
def test_method_resumes_bit_for_bit(build_trainer, method, recipe, tmp_path):
    trainer, batches = build_trainer(f"{recipe} objective={method}")
    for batch in batches[:2]:
        trainer.train_step(batch)
    write_tensors(tmp_path / "checkpoint.safetensors", trainer.state_dict(), {})
    resumed_trainer, _ = build_trainer(f"{recipe} objective={method}")
    resumed_trainer.load_state_dict(read_tensors(tmp_path / "checkpoint.safetensors")[0])
    for batch in batches[2:]:
        trainer.train_step(batch)
        resumed_trainer.train_step(batch)
    torch.testing.assert_close(resumed_trainer.state_dict(), trainer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_method_step_is_capturable(build_trainer, method):
    trainer, batches = build_trainer(f"{BLOCKS} objective={method}")
    assert trainer._find_capture_obstacle() is None
    trainer.train_step(batches[0])
    addresses = [tensor.data_ptr() for tensor in trainer.model.state_dict().values()]
    with SynchronizationRecorder() as recorder:
        trainer._update_weights(*batches[1])
    trainer.train_step(batches[2])
    assert recorder.operations == []
    assert [tensor.data_ptr() for tensor in trainer.model.state_dict().values()] == addresses


def test_compiled_encoding_follows_momentum_updates(build_trainer):
    states = []
    for encode in (encode_batch, torch.compile(encode_batch, backend="eager", fullgraph=True)):
        trainer, batches = build_trainer(f"{BLOCKS} objective=moco")
        trainer._encode_batch = encode
        for batch in batches:
            trainer.train_step(batch)
        states.append(trainer.state_dict())
    torch.testing.assert_close(*states)
