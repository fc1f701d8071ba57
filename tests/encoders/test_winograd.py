import pytest
import torch
import torch.nn.functional as F
from torch import nn

from curlrun.encoders import winograd
from curlrun.encoders.convolutional import ResNet18
from curlrun.encoders.winograd import WinogradConv2d, convolve_by_winograd


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 4), (4, 4), (5, 2), (7, 7), (8, 6)])
def test_convolution_and_gradients_equal_the_direct_ones(size):
    torch.manual_seed(0)
    x = torch.randn(3, 5, *size, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, 5, 3, 3, dtype=torch.float64, requires_grad=True)
    actual = convolve_by_winograd(x, weight)
    expected = F.conv2d(x, weight, padding=1)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, weight), output_gradient),
        torch.autograd.grad(expected, (x, weight), output_gradient),
    )


def test_encoder_uses_winograd_only_for_large_float32_batches(monkeypatch):
    def record_call(x, weight):
        sides.append(x.shape[2])
        return convolve_by_winograd(x, weight)

    sides = []
    monkeypatch.setattr(winograd, "convolve_by_winograd", record_call)
    monkeypatch.setattr(winograd, "MIN_BATCH_SIZE", 2)
    torch.manual_seed(0)
    encoder = ResNet18([32, 32, 3], 10).eval()
    images = torch.randint(256, (2, 32, 32, 3))
    expected = torch.cat([encoder(image) for image in images.split(1)])
    with torch.autocast("cpu"):
        encoder(images)
    assert sides == []
    torch.testing.assert_close(encoder(images), expected)
    assert sides == [8, 8, 8, 4, 4, 4]


@pytest.mark.parametrize("change", [{}, {"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}])
def test_only_plain_convolutions_are_converted(change):
    layer = nn.Conv2d(256, 2, 3, padding=1, bias=False, **change)
    winograd.accelerate_convolutions(layer)
    assert isinstance(layer, WinogradConv2d) == (not change)
