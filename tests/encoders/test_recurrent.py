import pytest
import torch
from synthetic_data import PROJECT_ROOT, run_module
from torch import nn

from curlrun.encoders.recurrent.encoder import _apply_dropout, compute_packed_states
from curlrun.encoders.recurrent.portable import compute_portable_states
from curlrun.fast_paths import compute_relative_error


def compute_fused_states(rnn, x, lengths):
    pytest.importorskip("triton", reason="Triton is not installed")
    from curlrun.encoders.recurrent import fused

    return fused.compute_fused_states(rnn, x, lengths)


@pytest.mark.parametrize("compute_states", [compute_portable_states, compute_packed_states, compute_fused_states])
@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("hidden_size", "text_count", "max_length"), [(5, 1, 2), (70, 19, 6)])
def test_states_and_gradients_match_torch(
    compute_states, rnn_class, hidden_size, text_count, max_length, kernel_device
):
    torch.manual_seed(0)
    rnn = rnn_class(11, hidden_size, bidirectional=True).to(kernel_device)
    lengths = torch.randint(1, max_length + 1, (text_count,))
    x = torch.randn(int(lengths.sum()) + 3, 11, device=kernel_device, requires_grad=True)  # 3 tokens pad the batch
    _, state = rnn(nn.utils.rnn.pack_sequence(x[:-3].split(lengths.tolist()), enforce_sorted=False))
    expected = (state[0] if rnn_class is nn.LSTM else state).transpose(0, 1).flatten(1)

    lengths_with_empty_text = torch.cat([torch.zeros(1).long(), lengths]).to(kernel_device)
    actual = compute_states(rnn, x, lengths_with_empty_text)
    tolerance = {"atol": 1e-5 if kernel_device == "cpu" else 2e-2, "rtol": 1e-4}  # a GPU multiplies in TF32
    assert not actual[0].any()
    torch.testing.assert_close(actual[1:], expected, **tolerance)
    output_gradient = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, [x, *rnn.parameters()], output_gradient) for y in (actual[1:], expected)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("compute_states", [compute_portable_states, compute_packed_states])
def test_states_of_empty_texts_are_zero(compute_states):
    rnn = nn.GRU(3, 4, bidirectional=True)
    assert torch.equal(compute_states(rnn, torch.zeros(0, 3), torch.zeros(2).long()), torch.zeros(2, 8))


@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
def test_gradient_of_a_frequent_word_is_accurate_in_bfloat16(rnn_class):
    torch.manual_seed(0)
    rnn = rnn_class(5, 4, bidirectional=True)
    lengths = torch.randint(1, 4, (3000,))
    x = torch.randn(3, 5).requires_grad_()
    tokens = torch.randint(3, (int(lengths.sum()),))

    def append_gradients(states):
        return [states, *torch.autograd.grad(states.sum(), [x, *rnn.parameters()])]

    expected = append_gradients(compute_packed_states(rnn, x[tokens], lengths))
    actual = append_gradients(compute_portable_states(rnn, x.bfloat16(), lengths, tokens))
    assert max(map(compute_relative_error, actual, expected)) < 0.02


def test_dropout_has_the_given_probability_and_preserves_the_mean():
    torch.manual_seed(0)
    x = _apply_dropout(torch.ones(999, 301), 0.3)
    assert (x == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert x.mean() == pytest.approx(1, abs=0.01)


def test_kernels_compile_with_fp_fusion_within_shared_memory(monkeypatch, tmp_path):
    """Triton's interpreter accepts code that its compiler rejects."""
    pytest.importorskip("triton", reason="Triton is not installed")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # the kernels must enable fusion themselves
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # Capability 8.6 has the least shared memory, and the float32 LSTM needs the most.
    cases = ["86,LSTM,160,float32", "90,GRU,97,bfloat16"]
    process = run_module(*cases, module="scripts.compile_kernels", cwd=PROJECT_ROOT, new_interpreter=True)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    assert process.stdout.count(": 8 kernels") == len(cases)  # forward and backward, at 4 tile configurations
