import shutil

import pytest
import safetensors.torch
import synthetic_data
import torch

from curlrun import FewShotClassifier
from curlrun.few_shot import fine_tuning, model_selection


@pytest.mark.parametrize(
    ("default", "alternative", "min_item_count", "expected"),
    [("constant", "bert", 40, "bert"), ("bert", "constant", 40, "bert"), ("constant", "bert", 41, "constant")],
)
def test_fit_selects_the_model_with_the_lower_loss(monkeypatch, default, alternative, min_item_count, expected):
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()
    shutil.copytree("bert", "constant")
    weights = safetensors.torch.load_file("bert/model.safetensors")
    next(tensor for name, tensor in weights.items() if "word_embeddings" in name).zero_()
    safetensors.torch.save_file(weights, "constant/model.safetensors", {"format": "pt"})
    monkeypatch.setattr(fine_tuning, "select_default_model", lambda *_: default)
    monkeypatch.setitem(model_selection.ALTERNATIVE_MODELS, default, alternative)
    monkeypatch.setattr(model_selection, "MIN_ITEM_COUNT", min_item_count)
    classifier = FewShotClassifier(tune=False).fit(*synthetic_data.generate_intents(4, 10))
    assert classifier.fitted_.base_model == expected
