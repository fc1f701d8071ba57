"""A text model reads long texts in chunks, honours its library's settings, and needs a matching checkpoint."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import synthetic_data
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import curlrun
from curlrun import CurlrunError
from curlrun.data.items import Texts
from curlrun.encoders import transformer
from curlrun.encoders.base import build_encoder
from curlrun.groups import NO_ITEM
from curlrun.inference.trained import TrainedEncoder
from curlrun.serialization.migrations import upgrade_document

WORDS = [f"t{topic}w{index}" for topic in range(12) for index in range(6)]
CHUNK_LENGTH = 12  # including [CLS] and [SEP]
TEXTS = [" ".join(WORDS[:word_count]) for word_count in (3, 25, 0, 10, 11, 72)]


@pytest.fixture(autouse=True)
def write_tiny_transformer():
    torch.manual_seed(0)
    synthetic_data.save_tiny_transformer()


def create_library_model(*top_modules, truncation_side="right", **options):
    body = modules.Transformer(
        "bert", max_seq_length=CHUNK_LENGTH, processor_kwargs={"truncation_side": truncation_side}
    )
    return SentenceTransformer(modules=[body, *(top_modules or [modules.Pooling(16)])], device="cpu", **options)


def create_encoder(model, **settings):
    module = build_encoder(transformer.Transformer, {"model": model, **settings}, Texts(pl.Series(["a"])), np.arange(1))
    return TrainedEncoder(module, None, "text", [], torch.device("cpu"))


def embed_texts(encoder, texts, statistics=None):
    return np.concatenate(list(encoder.stream(texts, statistics)))


@pytest.mark.parametrize("pooling_mode", ["mean", "cls"])
def test_long_text_is_the_length_weighted_mean_of_its_chunks(pooling_mode):
    library_model = create_library_model(modules.Pooling(16, pooling_mode))
    chunks = [" ".join(WORDS[start:stop]) for start, stop in [(0, 9), (9, 18), (18, 25)]]
    expected = np.average(library_model.encode(chunks, prompt="the "), axis=0, weights=[12, 12, 10])
    assert create_encoder(library_model, prefix="the ").embed(TEXTS)[1] == pytest.approx(expected, abs=1e-5)


def test_short_text_matches_the_library_in_a_batch_with_long_texts():
    library_model = create_library_model(modules.Pooling(16), modules.Dense(16, 6), modules.Normalize())
    actual = create_encoder(library_model).embed(TEXTS)
    assert actual[[0, 2, 3]] == pytest.approx(library_model.encode(TEXTS)[[0, 2, 3]], abs=1e-5)
    assert np.linalg.norm(actual, axis=1) == pytest.approx(1)


@pytest.mark.parametrize(("side", "retained_words"), [("right", WORDS[:30]), ("left", WORDS[-30:])])
def test_text_is_truncated_after_the_last_chunk(side, retained_words, monkeypatch):
    monkeypatch.setattr(transformer, "DEFAULT_MAX_TOKENS", 3 * CHUNK_LENGTH)
    encoder = create_encoder(create_library_model(truncation_side=side))
    statistics = Counter()
    actual = embed_texts(encoder, TEXTS[-1:], statistics)
    assert actual == pytest.approx(encoder.embed(" ".join(retained_words)), abs=1e-6)
    assert statistics["cut_tokens"] == 42
    with pytest.warns(UserWarning, match="1 text is truncated"):
        encoder.embed(TEXTS[-1:])


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, (512, 4)), (100, (100, 1)), (5000, (512, 10))])
def test_max_tokens_determines_the_chunks(max_tokens, expected):
    module = create_encoder("bert", max_tokens=max_tokens).module
    assert (module.max_tokens, module.max_chunks) == expected


def test_recomputed_chunks_give_the_same_gradients():
    module = create_encoder(create_library_model()).module.train()
    tokens, lengths = module.prepare(Texts(pl.Series(TEXTS))).fetch_batch(np.arange(len(TEXTS)))
    weight = next(parameter for parameter in module.parameters() if parameter.requires_grad)
    [actual] = torch.autograd.grad(module(tokens, lengths)[:, 0].sum(), weight)
    padded_embeddings = module.forward_padded(transformer.pad_tokens(tokens, lengths), lengths)
    [expected] = torch.autograd.grad(padded_embeddings[:, 0].sum(), weight)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_text_without_tokens_does_not_depend_on_its_batch():
    module = create_encoder(create_library_model()).module.eval()
    tokens, lengths = module.prepare(Texts(pl.Series(TEXTS))).fetch_batch(np.array([NO_ITEM, 1]))
    torch.testing.assert_close(module(tokens, lengths)[:1], module(tokens[:0], lengths[:1]))


def test_run_trains_on_chunks_in_bfloat16(run):
    create_library_model().save("model", create_model_card=False)
    synthetic_data.write_articles(Path("articles"))
    overrides = ["dataset.path=articles", "encoder.model=model", "train.precision=bfloat16"]
    results = run("+experiment=texts_pretrained", "encoder.prefix=the a of ", *overrides)
    assert results["data"]["unread"]["cut_tokens"] == 0
    assert np.isfinite(results["curves"]["training"][-1]["loss"])


def test_classifier_reads_texts_behind_a_shared_header():
    create_library_model().save("model", create_model_card=False)
    texts = ["the a of and " * 5 + f"t{topic}w0 t{topic}w1 {word}" for topic in (0, 1) for word in WORDS[-6:]]
    labels = np.repeat([0, 1], 6)
    classifier = curlrun.FewShotClassifier("model", tune=False).fit(texts[::2], labels[::2])
    assert classifier.predict(texts[1::2]).tolist() == labels[1::2].tolist()


def test_onnx_export_pools_chunks():
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    encoder = create_encoder(create_library_model(modules.Pooling(16, "max"), modules.Normalize(), truncate_dim=8))
    encoder.export_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for texts in (TEXTS, TEXTS[:1], TEXTS[1:2], TEXTS[3:4]):
        assert session.run(None, encoder.onnx_inputs(texts))[0] == pytest.approx(encoder.embed(texts), abs=1e-4)


def test_truncation_side_and_truncate_dim_match_the_library_and_are_exported():
    create_library_model(truncation_side="left", truncate_dim=8).save("model", create_model_card=False)
    expected = SentenceTransformer("model").encode(TEXTS)
    assert embed_texts(create_encoder("model", pool_chunks=False), TEXTS) == pytest.approx(expected, abs=1e-5)
    with pytest.warns(UserWarning, match="truncates a text at 12 tokens"):
        create_encoder("model").export_sentence_transformers("exported")
    assert SentenceTransformer("exported").encode(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_format_2_config_truncates_on_the_right_after_one_chunk():
    config = upgrade_document("config", {"format": 2, "encoder": {"_target_": "transformer"}}, Path("config.yaml"))
    del config["encoder"]["_target_"]
    encoder = create_encoder(create_library_model(truncation_side="left"), **config["encoder"])
    assert embed_texts(encoder, TEXTS) == pytest.approx(create_library_model().encode(TEXTS), abs=1e-5)


def test_library_model_is_not_modified():
    library_model = create_library_model()
    encoder = create_encoder(library_model, max_tokens=5)
    assert library_model.max_seq_length == CHUNK_LENGTH
    assert json.loads(json.dumps(encoder.module.arguments)).keys() == {"derived"}


def test_model_of_another_type_is_rejected():
    with pytest.raises(CurlrunError, match="must be a name"):
        create_encoder(torch.nn.Identity())


def test_model_with_other_tokenisation_is_rejected():
    library_model = create_library_model()
    library_model[0].processing_kwargs = {"text": {"add_special_tokens": False}}
    with pytest.raises(CurlrunError, match="other tokens"):
        create_encoder(library_model)


@pytest.mark.parametrize(
    ("rename_key", "message"),
    [
        (lambda key: [f"_orig_mod.{key}"], "lacks .* unexpected keys, such as _orig_mod"),
        (lambda key: [] if key.endswith("0.output.dense.bias") else [key], "lacks 1 "),
        (lambda key: [key, key.replace("layer.0", "layer.1")], "more layers than its config"),
    ],
)
def test_mismatched_checkpoint_is_rejected(rename_key, message):
    weights = load_file("bert/model.safetensors")
    weights = {new_key: tensor.clone() for key, tensor in weights.items() for new_key in rename_key(key)}
    save_file(weights, "bert/model.safetensors", {"format": "pt"})
    with pytest.raises(CurlrunError, match=message):
        create_encoder("bert")


def test_checkpoint_with_a_task_head_and_no_pooler_is_accepted():
    shutil.copytree("bert", "masked")
    transformers.BertForMaskedLM.from_pretrained("bert").save_pretrained("masked")
    assert create_encoder("masked").embed(TEXTS) == pytest.approx(create_encoder("bert").embed(TEXTS), abs=1e-6)


@pytest.mark.parametrize("create_context", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_embeddings_do_not_depend_on_the_callers_torch_mode(create_context):
    expected = create_encoder("bert").embed(TEXTS)
    with create_context():
        actual = create_encoder("bert").embed(TEXTS)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:The encoder reads")
@pytest.mark.parametrize("create_context", [lambda: torch.autocast("cpu"), torch.inference_mode])
@pytest.mark.parametrize("name", ["gru-finished", "transformer-finished"])
def test_stored_encoder_does_not_depend_on_the_callers_torch_mode(name, create_context):
    path = Path(__file__).parents[1] / "fixtures/format-2" / name
    expected = curlrun.load(path).embed(TEXTS)
    with create_context():
        actual = curlrun.load(path).embed(TEXTS)
    np.testing.assert_array_equal(actual, expected)
