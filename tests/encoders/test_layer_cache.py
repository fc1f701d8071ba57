import copy

import pytest
import torch
import transformers

from curlrun.encoders import layer_cache
from curlrun.encoders.layer_cache import LAYER_LIST_PATHS, LayerCache

TOKENS = torch.tensor([[5, 6, 7, 8], [9, 5, 0, 0], [9, 5, 0, 0]])
MASK = (TOKENS > 0).long()


def build_body(model_type):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(model_type, intermediate_size=8, hidden_dim=8, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def compute_states_and_gradients(body, states):
    states = states[MASK.bool()]
    weights = [weight for weight in body.parameters() if weight.requires_grad]
    return states, torch.autograd.grad(states[:, 0].sum(), weights)


@pytest.mark.parametrize("model_type", LAYER_LIST_PATHS)
@pytest.mark.parametrize("upper_layer_count", [2, 4])
def test_layer_cache_matches_the_whole_model(model_type, upper_layer_count):
    body = build_body(model_type)
    cache = LayerCache()
    with cache.open(body, upper_layer_count):
        cache.compute_token_states(body, TOKENS[1:2, :2], MASK[1:2, :2])
        actual = compute_states_and_gradients(body, cache.compute_token_states(body, TOKENS, MASK))
    expected = compute_states_and_gradients(body, body(input_ids=TOKENS, attention_mask=MASK).last_hidden_state)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("max_byte_count", "expected_count"), [(2**20, 1), (0, 2)])
def test_layer_cache_runs_lower_layers_once_within_its_limit(monkeypatch, max_byte_count, expected_count):
    monkeypatch.setattr(layer_cache, "MAX_CACHE_BYTE_COUNT", max_byte_count)
    body = build_body("bert")
    calls = []
    body.encoder.layer[0].register_forward_hook(lambda *_: calls.append(None))
    cache = LayerCache()
    with cache.open(body, 1):
        cache.compute_token_states(body, TOKENS, MASK)
        copy.deepcopy(cache).compute_token_states(body, TOKENS, MASK)
    assert len(calls) == expected_count
    assert not cache.states
