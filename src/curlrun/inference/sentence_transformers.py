"""Export of a text encoder to a directory that sentence-transformers loads with its built-in modules."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from curlrun.data.items import Texts
from curlrun.encoders.base import Encoder, reset_torch_modes
from curlrun.encoders.embedding import Embedder, Loader
from curlrun.encoders.transformer import SAMPLE_TEXTS, Transformer, import_library_modules
from curlrun.encoders.word_table import MeanWords, WordTable
from curlrun.errors import CurlrunError, import_optional_dependency
from curlrun.serialization.files import check_empty_directory, write_directory_atomically

FINAL_SIGMA_PATTERN = r"(?<=\p{L})Σ(?!\p{L})"  # tokenizers lower-cases each character without its context


@reset_torch_modes()
def export_encoder(encoder: Encoder, temperature: float | None, directory: Path) -> None:
    """Write `directory` atomically, after verifying that the exported model reproduces the output of `encoder`."""
    if not isinstance(encoder, Transformer | MeanWords):
        raise CurlrunError(f"sentence-transformers has no equivalent of {type(encoder).__name__}: use export_onnx.")
    check_empty_directory(directory)
    model_class = import_optional_dependency("sentence_transformers", "pretrained").SentenceTransformer
    prefix = getattr(encoder, "prefix", "")
    prompt_options = {"prompts": {"curlrun": prefix}, "default_prompt_name": "curlrun"} if prefix else {}
    words = encoder.table.words.head(40).to_list() if isinstance(encoder, MeanWords) else []
    texts = [*SAMPLE_TEXTS, " ".join([*words, *SAMPLE_TEXTS] * 30)]  # the last text also tests truncation
    encoder = copy.deepcopy(encoder).cpu()
    if isinstance(encoder, Transformer) and encoder.max_chunks > 1:
        warnings.warn(
            f"sentence-transformers truncates a text at {encoder.max_tokens} tokens, whereas this encoder pools up to "
            f"{encoder.max_chunks} chunks of that length. Longer texts get other embeddings, unlike with export_onnx.",
            stacklevel=4,
        )
        encoder.max_chunks = 1
    loader = Loader(encoder.prepare(Texts(pl.Series(texts))), torch.device("cpu"))
    expected = Embedder(encoder, temperature, loader, torch.float32)(np.arange(len(texts))).numpy()
    try:
        with (
            write_directory_atomically(directory) as staging_directory,
            tempfile.TemporaryDirectory(dir=staging_directory.parent) as scratch_directory,
        ):
            modules = _convert_encoder(encoder, temperature, scratch_directory)
            model = model_class(modules=modules, device="cpu", **prompt_options)
            model.save(str(staging_directory), create_model_card=False)
            actual = model_class(str(staging_directory), device="cpu").encode(texts)
            if np.linalg.norm(actual - expected) > 0.01 * np.linalg.norm(expected):
                raise CurlrunError("The exported model's embeddings differ by more than 1%: use export_onnx.")
    except OSError as error:
        raise CurlrunError(f"Could not write {directory}: {error.strerror or error}.") from error


def _convert_encoder(encoder: Transformer | MeanWords, temperature: float | None, scratch_directory: str) -> list[Any]:
    """Return the sentence-transformers modules that are equivalent to `encoder` at `temperature`."""
    if isinstance(encoder, Transformer):
        modules = _convert_transformer(encoder, scratch_directory)
    else:
        modules = [_convert_word_table(encoder)]
    if isinstance(encoder.head, nn.Linear):
        modules.append(_build_dense_module(encoder.head.weight, encoder.head.bias))
    if temperature is not None:
        modules.append(import_library_modules().Normalize())
    if temperature not in (None, 1):
        modules.append(_build_dense_module(torch.eye(encoder.dim) * temperature**-0.5, None))
    return modules


def _convert_transformer(encoder: Transformer, scratch_directory: str) -> list[Any]:
    encoder.body.save_pretrained(scratch_directory)
    tokenizer = import_optional_dependency("transformers", "pretrained").PreTrainedTokenizerFast(
        tokenizer_object=encoder.untruncated_tokenizer,
        model_max_length=encoder.max_tokens,
        truncation_side=encoder.truncation_side,
    )
    tokenizer.pad_token = encoder.tokenizer.id_to_token(getattr(encoder.body.config, "pad_token_id", None) or 0)
    tokenizer.save_pretrained(scratch_directory)
    transformer = import_library_modules().Transformer(scratch_directory, max_seq_length=encoder.max_tokens)
    modules = [transformer, *encoder.top]
    library = import_optional_dependency("sentence_transformers", "pretrained")
    full_dim = library.SentenceTransformer(modules=modules, device="cpu").get_embedding_dimension()
    if full_dim > encoder.dim:  # the library would apply `truncate_dim` after the head and the normalisation
        modules.append(_build_dense_module(torch.eye(encoder.dim, full_dim), None))
    return modules


def _convert_word_table(encoder: MeanWords) -> Any:
    table = encoder.table
    if table.bucket_count:
        raise CurlrunError(
            "sentence-transformers cannot hash out-of-vocabulary words: use export_onnx, "
            "or train with encoder.unknown_scale=0."
        )
    _, vectors = encoder.get_word_vectors()
    weights = torch.cat([torch.zeros(1, table.width), vectors])
    return import_library_modules().StaticEmbedding(create_word_tokenizer(table), embedding_weights=weights)


def create_word_tokenizer(table: WordTable) -> Any:
    """Return a `tokenizers.Tokenizer` that gives the token ids of `table`, with 0 for an out-of-vocabulary word."""
    tokenizers = import_optional_dependency("tokenizers", "pretrained")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, **table.token_ids}, "[UNK]"))
    final_sigma = tokenizers.normalizers.Replace(tokenizers.Regex(FINAL_SIGMA_PATTERN), "ς")
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFKC(), final_sigma, tokenizers.normalizers.Lowercase()]
    )
    # Oniguruma has another syntax for a set difference, and its \w lacks the zero-width joiners.
    pattern = table.pattern.replace("--[", "&&[^").replace(r"\w", "[\\w\u200c\u200d]")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    tokenizer.enable_truncation(table.max_tokens)
    return tokenizer


def _build_dense_module(weight: Tensor, bias: Tensor | None) -> Any:
    return import_library_modules().Dense(
        in_features=weight.shape[1],
        out_features=len(weight),
        bias=bias is not None,
        activation_function=nn.Identity(),
        init_weight=weight.detach(),
        init_bias=None if bias is None else bias.detach(),
    )
