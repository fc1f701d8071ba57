"""The recurrence in torch operators. Texts are sorted by length, so each step processes only the leading rows.

A cell computes one step on tensors of shape (direction, text, units). Its `forward` may overwrite `input_products`.
Its `backward` converts `d_h` and `d_c` in place, from gradients of the state after the step to gradients of the state
before it, and writes the gradients of the input and hidden products to `d_input` and `d_hidden`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curlrun.arrays import compute_offsets

# oneDNN compiles a kernel for each shape of matrix product, so row counts are rounded up to these multiples.
STEP_ROW_MULTIPLE = 16
INPUT_ROW_MULTIPLE = 128

_backpropagate_sigmoid = torch.ops.aten.sigmoid_backward.grad_input
_backpropagate_tanh = torch.ops.aten.tanh_backward.grad_input

type SavedTensors = tuple[Tensor, ...]


class StackedWeights(NamedTuple):
    """The weights of both directions. Gates are in torch's order: r, z, n for a GRU and i, f, g, o for an LSTM."""

    input: Tensor  # (2 × gates × hidden, word_dim)
    hidden: Tensor  # (2, gates × hidden, hidden)
    bias: Tensor  # (2 × gates × hidden): the sum of the biases that can be added before the recurrence
    candidate_bias: Tensor | None  # (2, hidden): the bias that a GRU's reset gate multiplies; None for an LSTM


def stack_weights(rnn: nn.GRU | nn.LSTM, dtype: torch.dtype) -> StackedWeights:
    """Stack the two directions of the weights of `rnn`, converted to `dtype`."""
    input_weight, hidden_weight, input_bias, hidden_bias = map(torch.stack, zip(*rnn.all_weights, strict=True))
    candidate_bias = None
    if isinstance(rnn, nn.GRU):
        candidate_bias = hidden_bias[:, -rnn.hidden_size :].to(dtype).contiguous()
        hidden_bias = F.pad(hidden_bias[:, : -rnn.hidden_size], (0, rnn.hidden_size))
    bias = (input_bias + hidden_bias).to(dtype).flatten()
    return StackedWeights(input_weight.to(dtype).flatten(0, 1), hidden_weight.to(dtype), bias, candidate_bias)


def compute_portable_states(
    rnn: nn.GRU | nn.LSTM, x: Tensor, lengths: Tensor, row_indices: Tensor | None = None
) -> Tensor:
    """Compute the final states of `rnn` in the dtype of `x`, the concatenated word vectors.

    With `row_indices`, the word vectors are `x[row_indices]`, and each row's input product is computed only once.
    """
    sorted_lengths, order = lengths.sort(descending=True, stable=True)
    active_counts = (len(lengths) - torch.bincount(sorted_lengths).cumsum(0))[:-1]  # texts with a token at each step
    row_counts = active_counts + (-active_counts) % STEP_ROW_MULTIPLE

    # The token position of each row of each step, in the forward and in the backward direction.
    steps = torch.repeat_interleave(row_counts)
    text_indices = torch.arange(len(steps), device=x.device) - compute_offsets(row_counts)[steps]
    text_indices = text_indices.clamp(max=active_counts[steps] - 1)
    ends = lengths.cumsum(0)[order][text_indices]
    positions = torch.stack([ends - sorted_lengths[text_indices] + steps, ends - 1 - steps])
    x_rows = positions if row_indices is None else row_indices[positions]
    product_rows = 2 * x_rows + torch.arange(2, device=x.device)[:, None]

    weights = stack_weights(rnn, x.dtype)
    input_products = F.linear(F.pad(x, (0, 0, 0, -len(x) % INPUT_ROW_MULTIPLE)), weights.input, weights.bias)
    states = _Recurrence.apply(
        input_products.view(-1, weights.hidden.shape[1]),
        weights.hidden,
        weights.candidate_bias,
        product_rows,
        row_counts.tolist(),
        [len(lengths), *active_counts.tolist(), 0],
    )
    return states.transpose(0, 1).flatten(1)[order.argsort()]


class _GRUCell:
    def __init__(self, weight: Tensor, candidate_bias: Tensor) -> None:
        self.weight = weight
        self.transposed_weight = weight.mT.contiguous()
        self.candidate_bias = candidate_bias[:, None]

    def forward(self, input_products: Tensor, h: Tensor) -> tuple[Tensor, SavedTensors]:
        input_gates, input_candidate = input_products.split(2 * h.shape[2], 2)
        hidden_gates, hidden_candidate = (h @ self.transposed_weight).split(2 * h.shape[2], 2)
        reset_gate, update_gate = hidden_gates.add_(input_gates).sigmoid_().chunk(2, 2)
        hidden_candidate += self.candidate_bias
        candidate = _compute_tanh(torch.addcmul(input_candidate, reset_gate, hidden_candidate))
        return torch.lerp(candidate, h, update_gate), (h, reset_gate, update_gate, candidate, hidden_candidate)

    def backward(self, saved: SavedTensors, d_h: Tensor, d_c: Tensor, d_input: Tensor, d_hidden: Tensor) -> None:
        h, reset_gate, update_gate, candidate, hidden_candidate = saved
        d_reset_gate, d_update_gate, d_candidate = d_input.chunk(3, 2)
        d_bypass = d_h * update_gate
        _backpropagate_tanh(d_h - d_bypass, candidate, grad_input=d_candidate)
        _backpropagate_sigmoid(d_candidate * hidden_candidate, reset_gate, grad_input=d_reset_gate)
        _backpropagate_sigmoid((h - candidate).mul_(d_h), update_gate, grad_input=d_update_gate)
        d_products = torch.cat([d_reset_gate, d_update_gate, d_candidate * reset_gate], 2)
        d_hidden.copy_(d_products)
        torch.add(d_bypass, d_products @ self.weight, out=d_h)


class _LSTMCell:
    def __init__(self, weight: Tensor, c: Tensor) -> None:
        self.weight = weight
        self.transposed_weight = weight.mT.contiguous()
        self.c = c

    def forward(self, input_products: Tensor, h: Tensor) -> tuple[Tensor, SavedTensors]:
        logits = input_products.baddbmm_(h, self.transposed_weight).chunk(4, 2)
        input_gate, forget_gate, output_gate = (logits[index].sigmoid() for index in (0, 1, 3))
        candidate = _compute_tanh(logits[2])
        previous_c = self.c[:, : h.shape[1]]
        self.c = (forget_gate * previous_c).addcmul_(input_gate, candidate)
        tanh_c = _compute_tanh(self.c)
        return output_gate * tanh_c, (h, input_gate, forget_gate, candidate, output_gate, previous_c, tanh_c)

    def backward(self, saved: SavedTensors, d_h: Tensor, d_c: Tensor, d_input: Tensor, d_hidden: Tensor) -> None:
        _, input_gate, forget_gate, candidate, output_gate, previous_c, tanh_c = saved
        d_input_gate, d_forget_gate, d_candidate, d_output_gate = d_input.chunk(4, 2)
        d_c += torch.ops.aten.tanh_backward(d_h * output_gate, tanh_c)
        _backpropagate_sigmoid(d_c * candidate, input_gate, grad_input=d_input_gate)
        _backpropagate_sigmoid(d_c * previous_c, forget_gate, grad_input=d_forget_gate)
        _backpropagate_tanh(d_c * input_gate, candidate, grad_input=d_candidate)
        _backpropagate_sigmoid(d_h * tanh_c, output_gate, grad_input=d_output_gate)
        d_c *= forget_gate
        d_h.copy_(d_input @ self.weight)


class _Recurrence(torch.autograd.Function):
    """The time loop. Its explicit backward pass computes the weight gradient as one product, accumulated in float32.

    `active_counts` starts with the number of texts and ends with 0. The texts from `active_counts[t + 2]` to
    `active_counts[t + 1]` end at step t.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input_products: Tensor,
        weight: Tensor,
        candidate_bias: Tensor | None,
        product_rows: Tensor,
        row_counts: list[int],
        active_counts: list[int],
    ) -> Tensor:
        final_states = input_products.new_zeros(2, active_counts[0], weight.shape[2])
        h = F.pad(final_states, (0, 0, 0, STEP_ROW_MULTIPLE))
        ctx.cell = _LSTMCell(weight, h) if candidate_bias is None else _GRUCell(weight, candidate_bias)
        ctx.product_rows = product_rows
        ctx.row_counts = row_counts
        ctx.input_shape = input_products.shape
        ctx.steps = []
        for step, rows in enumerate(product_rows.split(row_counts, 1)[: len(row_counts)]):
            h, saved = ctx.cell.forward(F.embedding(rows, input_products), h[:, : row_counts[step]].contiguous())
            finished = slice(active_counts[step + 2], active_counts[step + 1])
            final_states[:, finished] = h[:, finished]
            if any(ctx.needs_input_grad):
                ctx.steps.append((finished, saved))
        return final_states

    @staticmethod
    def backward(ctx: Any, d_final: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        _, text_count, hidden_size = d_final.shape
        is_lstm = isinstance(ctx.cell, _LSTMCell)
        d_h, d_c = d_final.new_zeros(2, 2, text_count + STEP_ROW_MULTIPLE, hidden_size)
        d_input = d_final.new_empty(2, sum(ctx.row_counts), ctx.input_shape[1])
        d_hidden = d_input if is_lstm else torch.empty_like(d_input)
        states = d_final.new_empty(2, sum(ctx.row_counts), hidden_size)
        d_input_steps, d_hidden_steps, state_steps = (x.split(ctx.row_counts, 1) for x in (d_input, d_hidden, states))
        for step, (finished, saved) in reversed(list(enumerate(ctx.steps))):
            rows = slice(ctx.row_counts[step])
            d_h[:, finished] = d_final[:, finished]
            ctx.cell.backward(saved, d_h[:, rows], d_c[:, rows], d_input_steps[step], d_hidden_steps[step])
            state_steps[step].copy_(saved[0])
        d_input_products = _sum_by_index(d_input.flatten(0, 1), ctx.product_rows.flatten(), ctx.input_shape[0])
        d_candidate_bias = None if is_lstm else d_hidden[..., -hidden_size:].sum(1)
        return d_input_products, d_hidden.mT @ states, d_candidate_bias, None, None, None


def _compute_tanh(x: Tensor) -> Tensor:
    """In float32, use 2σ(2x) − 1, which takes half the time of `tanh` on a CPU. In bfloat16 it is inaccurate near 0."""
    if x.dtype != torch.float32:
        return x.tanh()
    return (2 * x).sigmoid_().mul_(2).sub_(1)


def _sum_by_index(values: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Sum the rows of `values` by `indices`. `index_add_` would round to bfloat16 after each term."""
    offsets = compute_offsets(torch.bincount(indices, minlength=row_count))
    return F.embedding_bag(indices.argsort(stable=True), values, offsets, mode="sum")
