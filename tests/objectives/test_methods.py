import numpy as np
import pytest
import torch
import torch.nn.functional as F

from curlrun.data.items import Tokens
from curlrun.objectives.rotation import Rotation
from curlrun.objectives.word2vec import Word2Vec
from curlrun.samplers.words import Words


def test_rotation_view_rotates_each_copy_differently():
    image = torch.arange(4 * 4 * 3).view(4, 4, 3)
    (rotated,) = Rotation(2).view(image.expand(8, -1, -1, -1))
    assert all(np.array_equal(rotated[n], np.rot90(image.numpy(), n % 4)) for n in range(8))


def create_word_batches(token_ids, lengths, subsample=0.0, size=512):
    vocabulary_size = token_ids.max() + 1
    tokens = Tokens(token_ids, Tokens.from_lengths(token_ids, lengths).starts, lengths, np.arange(vocabulary_size))
    return Words(vocabulary_size, 5, subsample).create_batches(tokens, 32, size, 0)


def test_word_sampler_context_stays_in_text_and_window():
    lengths = np.random.default_rng(0).integers(1, 20, 300)
    batch = create_word_batches(np.repeat(np.arange(1, 301), lengths), lengths)(0)  # each text repeats one unique word
    words = batch.index.ravel()
    (left, right) = batch.target[..., 1:3].astype(int).reshape(-1, 2).T
    positions = np.arange(len(words))
    assert (words[positions - left] == words).all()
    assert (words[positions + right] == words).all()
    assert set(left) == set(right) == set(range(6))


def test_word_sampler_noise_and_subsampling_follow_counts():
    token_ids = np.random.default_rng(0).permutation(np.repeat([1, 2], [81_000, 1000]))
    batches = create_word_batches(token_ids, np.array([len(token_ids)]), subsample=0.01, size=2048)
    words, _, _, noise_weights, _ = np.concatenate([batches(step).target for step in range(40)]).T
    assert noise_weights.mean() == pytest.approx(1)
    assert noise_weights[words == 1].sum() / noise_weights[words == 2].sum() == pytest.approx(81**0.75, rel=0.1)
    keep_rate = (820 / 81_000) ** 0.5 + 820 / 81_000
    assert (words == 1).sum() / (words == 2).sum() == pytest.approx(81 * keep_rate, rel=0.1)


def create_word2vec_inputs(model):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    batches = create_word_batches(rng.integers(1, 9, 480), np.tile([1, 3, 20], 20), size=64)
    objective = Word2Vec(3, 9, model)
    torch.nn.init.normal_(objective.output.weight)
    return objective, torch.randn(2, 32, 3, requires_grad=True), torch.from_numpy(batches(0).target)


def compute_pair_loss(objective, target, vector, predicted_index, noise_index):
    """The noise words are the other words of the batch whose index has the parity of `noise_index`."""
    outputs = objective.output.weight[target[..., 0].long().flatten()]
    indices = [index for index in range(noise_index % 2, 64, 2) if index != noise_index]
    noise_terms = F.logsigmoid(-outputs[indices] @ vector) * target[..., 3].flatten()[indices]
    return -F.logsigmoid(vector @ outputs[predicted_index]) - 5 * noise_terms.mean()


def test_skipgram_loss_is_weighted_mean_over_pairs():
    objective, z, target = create_word2vec_inputs("skipgram")
    losses = []
    weights = []
    for index, (_, left, right, _, radius) in enumerate(target.flatten(0, 1).long().tolist()):
        for other_index in range(index - min(left, radius), index + min(right, radius) + 1):
            if other_index != index and other_index // 32 == index // 32:
                losses.append(compute_pair_loss(objective, target, z.flatten(0, 1)[index], other_index, index).item())
                weights.append(32 / (32 - abs(index - other_index)))
    assert objective(z, target).item() == pytest.approx(np.average(losses, weights=weights), rel=1e-4)


def test_cbow_loss_and_gradients_match_a_loop_over_words():
    objective, z, target = create_word2vec_inputs("cbow")
    losses = []
    for index, (_, left, right, _, _) in enumerate(target.flatten(0, 1).long().tolist()):
        if offsets := [offset for offset in range(-left, right + 1) if offset]:
            weights = (6 - torch.tensor(offsets).abs()) / 5
            total = weights @ z.flatten(0, 1)[index + torch.tensor(offsets)]
            mean = total.detach() / weights.sum() + (total - total.detach())  # the gradient is not divided
            losses.append(compute_pair_loss(objective, target, mean, index, index))
    assert len(losses) < 64

    loss = objective(z, target)
    torch.testing.assert_close(loss, torch.stack(losses).mean())
    actual = torch.autograd.grad(loss, [z, objective.output.weight])
    expected = torch.autograd.grad(sum(losses), [z, objective.output.weight])
    torch.testing.assert_close([gradient.to_dense() for gradient in actual], expected)
