import pytest
import torch
import torch.nn.functional as F
from torch import nn

from curlrun import matmul
from curlrun.matmul import accelerate_linear_layers, compute_inner_products


@pytest.fixture(autouse=True)
def enable_onednn_at_every_size(monkeypatch):
    monkeypatch.setattr(matmul, "CPU_CAPABILITY", "AVX512")
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATION_COUNT", 1)
    matmul._probe_onednn.cache_clear()
    yield
    matmul._probe_onednn.cache_clear()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN")
def test_probe_accepts_the_installed_torch():
    assert matmul._probe_onednn()


@pytest.mark.parametrize("operator", [None, torch.ops.aten.relu, lambda x, rows, *_: x @ rows.T])
def test_inner_products_fall_back_if_the_private_operator_changes(operator, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    operands = [torch.randn(5, 7), torch.randn(3, 7), torch.randn(3)]
    assert torch.equal(compute_inner_products(*operands), F.linear(*operands))


@pytest.mark.parametrize(
    ("capability", "row_count", "expected"),
    [("AVX512", 16, True), ("AVX2", 16, False), ("AVX2", 17, True), ("DEFAULT", 17, False)],
)
def test_onednn_is_selected_by_capability_and_alignment(capability, row_count, expected, monkeypatch):
    monkeypatch.setattr(matmul, "CPU_CAPABILITY", capability)
    assert matmul._is_onednn_faster(torch.ones(5, 7), torch.ones(row_count, 7)) == expected


@pytest.mark.parametrize("shape", [(0, 7), (1, 1), (33, 301), (2, 5, 19)])
def test_inner_products_have_float32_accuracy(shape):
    torch.manual_seed(0)
    x = torch.randn(*shape, 2)[..., 0]
    rows = torch.randn(shape[-1], 23).T
    bias = torch.randn(23)
    expected = x.double() @ rows.double().T + bias
    torch.testing.assert_close(compute_inner_products(x, rows, bias).double(), expected, atol=5e-5, rtol=0)


def test_accelerated_layers_preserve_names_gradients_and_autocast():
    model = nn.Sequential(nn.Linear(8, 3))
    x = torch.randn(5, 8)
    expected = torch.autograd.grad(model(x).square().sum(), model.parameters())
    accelerate_linear_layers(model)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert isinstance(model[0], matmul.OneDnnLinear)
    torch.testing.assert_close(torch.autograd.grad(model(x).square().sum(), model.parameters()), expected)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
