"""A custom loss gets its temperature exactly once."""

import pytest
import torch
import torch.nn.functional as F

import curlrun
from curlrun.objectives.temperature import get_input_temperature


class UsesScaledInput(curlrun.Objective):
    def __init__(self, temperature: float = 0.25):
        super().__init__()
        self.temperature = temperature

    def extra_repr(self):
        return f"temperature={self.temperature}"

    def forward(self, z, mask):
        return F.cross_entropy(self.compute_logits(z), torch.arange(len(z)))

    def compute_logits(self, z):
        return z[:, 0] @ z[:, 1].T


class DividesInMethod(UsesScaledInput):
    def compute_logits(self, z):
        return super().compute_logits(z) / self.temperature


class NormalisesAndDivides(UsesScaledInput):
    def forward(self, z, mask):
        return super().forward(F.normalize(z, dim=2) / self.temperature**0.5, mask)


class DividesInProperty(UsesScaledInput):
    @property
    def scale(self):
        return 1 / self.temperature

    @torch.autocast("cpu", enabled=False)
    def forward(self, z, mask):
        return sum(row.sum() * self.scale for row in z)


class RequestsScaledInput(DividesInMethod):
    scales_itself = False


class RequestsUnscaledInput(DividesInMethod):
    scales_itself = True


@pytest.mark.parametrize(
    ("objective_class", "expected"),
    [(UsesScaledInput, 0.25), (DividesInProperty, 1), (RequestsScaledInput, 0.25), (RequestsUnscaledInput, None)],
)
def test_input_temperature_depends_on_forward(objective_class, expected):
    assert get_input_temperature(objective_class()) == expected


def test_loss_is_independent_of_who_applies_temperature(run):
    losses = [
        run(f"objective._target_={__name__}.{name}", "eval.trained=false")["curves"]["training"][-1]["loss"]
        for name in ("UsesScaledInput", "DividesInMethod", "NormalisesAndDivides")
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)
