"""Pretrained text encoders. sentence-transformers loads the model, and its modules pool the token states."""

import copy
import math
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from curlrun.arrays import compute_offsets, iter_slices
from curlrun.config.schema import Fraction
from curlrun.data.cache import get_or_build_cache_entry
from curlrun.data.items import Items, Texts, Tokens
from curlrun.data.words import MIN_CACHED_TEXT_COUNT
from curlrun.encoders.base import EncoderSpec
from curlrun.encoders.layer_cache import LayerCache
from curlrun.encoders.pretrained import (
    PretrainedEncoder,
    build_transformers_model,
    check_checkpoint_keys,
    check_embeddings,
    describe_transformers_model,
    translate_load_errors,
)
from curlrun.encoders.word_table import pad_tokens
from curlrun.errors import CurlrunError, ParameterError, import_optional_dependency
from curlrun.serialization.files import read_json

DEFAULT_MAX_TOKENS = 2048  # of one text, over all its chunks: 8 chunks for a model that reads 256 tokens
PASS_TOKEN_COUNTS = {"cpu": 1024, "cuda": 16_384}  # per forward pass over chunks of similar length
MIN_PASS_TOKEN_COUNTS = {"cpu": 192, "cuda": 16_384}  # beyond this, a pass excludes chunks that need much padding
MIN_LENGTH_RATIO = 0.75  # of a chunk to the longest one of its pass
MAX_MATH_ATTENTION_LENGTH = 128  # on a CPU, flash attention's backward pass is many times slower on shorter texts
# cuDNN's backend is excluded because it builds a plan for each new batch shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TOP_MODULE_NAMES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")  # supported after the transformer
TOKEN_CACHE_FILE_NAMES = ("flat.npy", "lengths.npy", "uncut.npy")
# Stored encoders contain an embedding of these texts, so they must never change.
SAMPLE_TEXTS = ["A short Text.", "Then a longer one, in which the words go on for some time, and the café closes."]


class Transformer(PretrainedEncoder):
    """A transformer, followed by the pooling modules of its sentence-transformers model.

    A text that exceeds `max_tokens` is split into at most `max_chunks` chunks. Each has the prefix and the special
    tokens, and all but the last have exactly `max_tokens` tokens. Their pooled states are averaged, weighted by length.
    """

    kinds = ("text",)

    def __init__(self, derived: dict[str, Any], frozen: bool = False, dropout: Fraction = 0.0) -> None:
        config = derived["config"]
        dropout_rates = {key: dropout for key in config if "drop" in key and isinstance(config[key], float)}
        body = build_transformers_model(derived["class"], config | dropout_rates)
        super().__init__(body, derived["dim"], frozen)
        # Token embeddings are most of a small model's weights, and a batch uses few: updating them is slow.
        body.get_input_embeddings().requires_grad_(False)
        self.top: Any = _build_top_modules(derived["modules"]).requires_grad_(not frozen)
        self.layer_cache = LayerCache()
        self.prefix = derived["prefix"]
        self.prefix_length = derived["prefix_tokens"]
        self.max_tokens = derived["max_tokens"]
        self.max_chunks = derived.get("max_chunks", 1)
        self.truncation_side = derived.get("truncation_side", "right")
        self.tokenizer = _load_tokenizer(derived["tokenizer"])
        self.tokenizer.enable_truncation(self.max_tokens, direction=self.truncation_side)
        self.untruncated_tokenizer = _load_tokenizer(derived["tokenizer"])

    @classmethod
    def adapt(  # type: ignore[override]
        cls,
        items: Items,
        train: np.ndarray,
        model: str,
        max_tokens: PositiveInt | None = None,
        prefix: str | None = None,
        pooling: Literal["mean"] | None = None,
        pool_chunks: bool = True,
        match_library: bool = True,
        **settings: Any,
    ) -> EncoderSpec:
        """Load `model`: a name, a directory, or a `SentenceTransformer`, which is copied.

        `prefix` and `pooling` override its prompt and pooling modules. A text is truncated at `max_tokens`, rounded up
        to whole chunks; without `pool_chunks`, after one chunk. Without `match_library`, truncation is always on the
        right, and the model is not verified.
        """
        library_model = _load_library_model(model) if isinstance(model, str) else _copy_library_model(model)
        model_name = model if isinstance(model, str) else type(model).__name__
        _check_architecture(model_name, library_model)
        library_model.max_seq_length, max_chunks = _select_chunking(library_model, max_tokens, pool_chunks)
        transformer, *top_modules = library_model
        body = transformer.auto_model
        if prefix is None:
            prefix = library_model.prompts.get(library_model.default_prompt_name, "")
        derived = describe_transformers_model(body) | {
            "tokenizer": transformer.tokenizer.backend_tokenizer.to_str(),
            "max_tokens": library_model.max_seq_length,
            "max_chunks": max_chunks,
            "truncation_side": transformer.tokenizer.truncation_side if match_library else "right",
            "prefix": prefix,
            "dim": library_model.get_embedding_dimension(),
            "prefix_tokens": int(library_model.preprocess(["a"], prompt=prefix).get("prompt_length", 0)),
            "modules": [(type(module).__name__, module.get_config_dict()) for module in top_modules],
        }
        weights = body.state_dict(prefix="body.")
        if pooling:
            derived["dim"] = body.config.hidden_size
            derived["modules"] = [("Pooling", {"embedding_dimension": derived["dim"], "pooling_mode": pooling})]
        else:
            weights |= nn.Sequential(*top_modules).state_dict(prefix="top.")
        if match_library and isinstance(model, str):
            check_checkpoint_keys(model, body, _read_loading_info(model, body))
        if match_library and not pooling:
            _verify_encoder(model_name, library_model, derived, weights)
        return EncoderSpec(settings | {"derived": derived}, weights)

    def prepare(self, items: Texts) -> Tokens:  # type: ignore[override]
        def write_cache(directory: Path) -> None:
            for name, array in zip(TOKEN_CACHE_FILE_NAMES, self._tokenise_texts(items), strict=True):
                np.save(directory / name, array)

        if len(items) < MIN_CACHED_TEXT_COUNT:
            tokens, lengths, full_lengths = self._tokenise_texts(items)
        else:
            cache_key = (items.fingerprint, self.prefix, self.tokenizer.to_str(), self.max_chunks)
            directory = get_or_build_cache_entry("word-pieces", cache_key, write_cache)
            tokens, lengths, full_lengths = (np.load(directory / name, "r") for name in TOKEN_CACHE_FILE_NAMES)
        unknown_ids = [self.tokenizer.token_to_id(token) for token in ("[UNK]", "<unk>")]
        unknown = np.array([token_id for token_id in unknown_ids if token_id is not None])
        return Tokens(
            tokens, compute_offsets(lengths), np.array(lengths), original_lengths=full_lengths, unknown_ids=unknown
        )

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        if self.max_chunks == 1 or lengths.max() <= self.max_tokens:
            return self._apply_top_modules(self._pool_chunks(tokens, lengths))
        chunk_lengths = self._compute_chunk_lengths(lengths, self.max_chunks)
        weights = self._compute_chunk_lengths(lengths.clamp(min=1), self.max_chunks)  # an empty text has one chunk
        is_chunk = weights > 0
        # With recomputation, a training step needs no more memory than it would for one full chunk of each text.
        should_recompute = torch.is_grad_enabled() and len(tokens) > len(lengths) * self.max_tokens
        pooled = self._pool_chunks(tokens, chunk_lengths[is_chunk], should_recompute)
        padded = pooled.new_zeros(*is_chunk.shape, pooled.shape[1]).masked_scatter(is_chunk[..., None], pooled)
        return self._apply_top_modules(_average_chunks(padded, weights))

    def forward_padded(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        if self.max_chunks == 1:
            return self._apply_top_modules(self._pool_padded_chunks(tokens, lengths))
        max_length = tokens.shape[1]
        chunk_count = (max_length + self.max_tokens - 1) // self.max_tokens
        chunk_lengths = self._compute_chunk_lengths(lengths.clamp(min=1), chunk_count)
        starts = torch.arange(chunk_count, device=tokens.device) * self.max_tokens
        positions = starts[:, None] + torch.arange(torch.sym_min(max_length, self.max_tokens), device=tokens.device)
        chunks = tokens[:, positions.clamp(max=max_length - 1)]
        pooled = self._pool_padded_chunks(chunks.flatten(0, 1), chunk_lengths.flatten())
        return self._apply_top_modules(_average_chunks(pooled.unflatten(0, chunk_lengths.shape), chunk_lengths))

    def sample_batch(self) -> tuple[Tensor, ...]:
        return self.prepare(Texts(pl.Series([" ".join(SAMPLE_TEXTS * 3)]))).fetch_batch(np.arange(1))

    def capturable(self, device: torch.device) -> bool:
        return False

    def _compute_chunk_lengths(self, lengths: Tensor, chunk_count: int) -> Tensor:
        """Return the length of each chunk, of shape (texts, chunk_count). An absent chunk has length 0."""
        starts = torch.arange(chunk_count, device=lengths.device) * self.max_tokens
        return (lengths[:, None] - starts).clamp(0, self.max_tokens)

    def _pool_chunks(self, tokens: Tensor, lengths: Tensor, should_recompute: bool = False) -> Tensor:
        """Return the pooled states of each of the concatenated chunks, batched by length."""
        sorted_lengths, order = lengths.sort(descending=True, stable=True)
        rows = pad_tokens(tokens, lengths)[order]
        host_lengths = sorted_lengths.cpu().numpy().clip(1)
        # Dropout masks depend on the passes, so a run's training keeps the passes with which its checkpoints resume.
        limits_padding = self.layer_cache.is_open or not self.training
        pooled = []
        start = 0
        while start < len(rows):
            max_length = int(host_lengths[start])
            stop = start + _count_pass_rows(host_lengths[start:], tokens.device.type, limits_padding)
            batch = rows[start:stop, :max_length], sorted_lengths[start:stop]
            if should_recompute:
                pooled.append(checkpoint(self._pool_with_fastest_attention, *batch, use_reentrant=False))
            else:
                pooled.append(self._pool_with_fastest_attention(*batch))
            start = stop
        return torch.cat(pooled)[order.argsort()]

    def _pool_with_fastest_attention(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        uses_math_backend = self.body.training and not tokens.is_cuda and tokens.shape[1] <= MAX_MATH_ATTENTION_LENGTH
        with sdpa_kernel(SDPBackend.MATH if uses_math_backend else ATTENTION_BACKENDS):
            return self._pool_padded_chunks(tokens, lengths)

    def _pool_padded_chunks(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        mask = (torch.arange(tokens.shape[1], device=tokens.device) < lengths.clamp(min=1)[:, None]).long()
        if self.layer_cache.is_open:
            states = self.layer_cache.compute_token_states(self.body, tokens, mask)
        else:
            states = self.body(input_ids=tokens, attention_mask=mask).last_hidden_state
        features = {"token_embeddings": states, "attention_mask": mask, "prompt_length": self.prefix_length}
        pooling = self.top[0]
        if torch.compiler.is_exporting() and not pooling.include_prompt and "weightedmean" not in pooling.pooling_mode:
            # Pooling excludes the prefix with a data-dependent branch, which torch.export cannot trace.
            features |= {"attention_mask": mask * (mask.cumsum(1) > self.prefix_length), "prompt_length": 0}
        return pooling(features)["sentence_embedding"]

    def _apply_top_modules(self, pooled: Tensor) -> Tensor:
        """Apply the modules that follow the pooling, the model's `truncate_dim`, and the head."""
        features = {"sentence_embedding": pooled}
        for module in list(self.top)[1:]:
            features = module(features)
        return self.head(features["sentence_embedding"][:, : self.dim])

    def _tokenise_texts(self, items: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the concatenated token ids, each text's length, and its length before truncation."""
        token_arrays = [np.empty(0, np.int32)]
        lengths, dropped_counts = np.zeros((2, len(items)), np.int64)
        for rows in iter_slices(len(items), 10_000):
            texts = self.prefix + items.texts[rows]
            token_ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts.to_list())]
            long_indices = [index for index, ids in enumerate(token_ids) if len(ids) == self.max_tokens]
            full_encodings = self.untruncated_tokenizer.encode_batch_fast(texts.gather(long_indices).to_list())
            for index, encoding in zip(long_indices, full_encodings, strict=True):
                dropped_count = len(encoding) - self.max_tokens
                if dropped_count and self.max_chunks > 1:
                    token_ids[index], dropped_count = self._split_into_chunks(encoding.ids)
                dropped_counts[rows.start + index] = dropped_count
            token_arrays.append(np.fromiter(chain.from_iterable(token_ids), np.int32))
            lengths[rows] = list(map(len, token_ids))
        return np.concatenate(token_arrays), lengths, lengths + dropped_counts

    def _split_into_chunks(self, token_ids: list[int]) -> tuple[list[int], int]:
        """Return the concatenated chunks of one text's untruncated `token_ids`, and the number of dropped tokens."""
        leading_count, trailing_count = self.repeated_token_counts
        content_stop = len(token_ids) - trailing_count
        content = token_ids[leading_count:content_stop]
        chunk_size = self.max_tokens - leading_count - trailing_count
        capacity = self.max_chunks * chunk_size
        retained = content[:capacity] if self.truncation_side == "right" else content[-capacity:]
        chunks = (
            [*token_ids[:leading_count], *ids, *token_ids[content_stop:]] for ids in batched(retained, chunk_size)
        )
        return list(chain.from_iterable(chunks)), len(content) - len(retained)

    @cached_property
    def repeated_token_counts(self) -> tuple[int, int]:
        """The number of tokens that each chunk repeats before its content (the prefix included), and after it."""
        sequence_ids = self.untruncated_tokenizer.encode("a").sequence_ids  # None for a special token
        trailing_count = sequence_ids[::-1].index(0)
        prefix_count = len(self.untruncated_tokenizer.encode(self.prefix.rstrip(), add_special_tokens=False))
        return min(sequence_ids.index(0) + prefix_count, self.max_tokens - trailing_count - 1), trailing_count


def _count_pass_rows(descending_lengths: np.ndarray, device_type: str, limits_padding: bool) -> int:
    """Return how many of the first chunks share a forward pass."""
    max_length = int(descending_lengths[0])
    lengths = descending_lengths[: PASS_TOKEN_COUNTS[device_type] // max_length]
    if not limits_padding:
        return max(1, len(lengths))
    similar_count = int(np.count_nonzero(lengths >= MIN_LENGTH_RATIO * max_length))
    return max(1, similar_count, MIN_PASS_TOKEN_COUNTS[device_type] // max_length)


def _average_chunks(pooled: Tensor, chunk_lengths: Tensor) -> Tensor:
    """Average `pooled`, of shape (texts, chunks, dim), over the chunks, weighted by their lengths."""
    weights = chunk_lengths / chunk_lengths.sum(1, keepdim=True)
    return (pooled.where(chunk_lengths[..., None] > 0, 0) * weights[..., None]).sum(1)


def import_library_modules() -> Any:
    """Import the package of sentence-transformers that contains `Pooling`, `Dense` and the other modules."""
    return import_optional_dependency("sentence_transformers.sentence_transformer.modules", "pretrained")


def _load_library_model(model: str) -> Any:
    with translate_load_errors(model):
        library_model = import_optional_dependency("sentence_transformers", "pretrained").SentenceTransformer(
            model, device="cpu", trust_remote_code=False, model_kwargs={"use_safetensors": True}
        )
    return library_model.float()


def _copy_library_model(model: Any) -> Any:
    if not isinstance(model, import_optional_dependency("sentence_transformers", "pretrained").SentenceTransformer):
        requirement = "must be a name, a directory, a TrainedEncoder or a SentenceTransformer."
        raise ParameterError("model", type(model).__name__, requirement)
    if model.backend != "torch":
        raise ParameterError("model", type(model).__name__, f"has backend={model.backend!r}; expected 'torch'.")
    return copy.deepcopy(model).cpu().float()


def _check_architecture(model: str, library_model: Any) -> None:
    module_names = [type(module).__name__ for module in library_model]
    if module_names[:2] != ["Transformer", "Pooling"] or not set(module_names[2:]) <= set(TOP_MODULE_NAMES[1:]):
        expected = f"Transformer and Pooling, followed by any of {', '.join(TOP_MODULE_NAMES[1:])}"
        raise ParameterError("model", model, f"has the modules {', '.join(module_names)}; expected {expected}.")
    if hasattr(library_model[0].auto_model, "decoder"):
        raise ParameterError("model", model, "is an encoder-decoder; expected a text encoder, such as BERT.")


def _read_loading_info(model: str, body: Any) -> dict[str, Any]:
    """Map the checkpoint of `body` again, since sentence-transformers does not return its missing keys."""
    utilities = import_optional_dependency("sentence_transformers.util", "pretrained")
    with translate_load_errors(model), torch.random.fork_rng([]):
        modules_file = utilities.load_file_path(body.name_or_path, "modules.json", local_files_only=True)
        return type(body).from_pretrained(
            body.name_or_path,
            subfolder=read_json(Path(modules_file))[0]["path"] if modules_file else "",
            config=body.config,
            local_files_only=True,
            use_safetensors=True,
            output_loading_info=True,
        )[1]


def _load_tokenizer(definition: str) -> Any:
    tokenizer = import_optional_dependency("tokenizers", "pretrained").Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _build_top_modules(definitions: list[tuple[str, dict[str, Any]]]) -> nn.Sequential:
    """Build modules from (name, config) pairs. The names come from a stored file, so only listed ones are accepted."""
    modules = nn.Sequential()
    for name, config in definitions:
        activation = config.get("activation_function", "Identity").rpartition(".")[2]
        if name not in TOP_MODULE_NAMES or activation not in [*nn.modules.activation.__all__, "Identity"]:
            raise CurlrunError(f"The module {name} with the activation {activation} is unsupported.")
        overrides = {"activation_function": getattr(nn, activation)()} if "activation_function" in config else {}
        modules.append(getattr(import_library_modules(), name)(**config | overrides))
    return modules


def _select_chunking(library_model: Any, max_tokens: int | None, pool_chunks: bool) -> tuple[int, int]:
    """Return the length of a chunk, and the number of chunks that cover `max_tokens`."""
    body = library_model[0].auto_model
    position_count = getattr(body.config, "max_position_embeddings", None) or np.inf
    first_position = getattr(getattr(body, "embeddings", None), "padding_idx", -1) + 1  # RoBERTa starts after padding
    max_length = position_count - first_position
    model_length = library_model.max_seq_length if (library_model.max_seq_length or np.inf) < 10**6 else 512
    if not pool_chunks or (max_tokens and max_tokens <= max_length):
        return int(min(max_tokens or model_length, max_length)), 1
    chunk_length = int(min(model_length, max_length))
    return chunk_length, math.ceil((max_tokens or DEFAULT_MAX_TOKENS) / chunk_length)


@torch.no_grad()
def _verify_encoder(model: str, library_model: Any, derived: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Raise `ParameterError` unless the encoder of `derived` and `weights` agrees with `library_model` on one chunk."""
    with torch.random.fork_rng([]):
        encoder = Transformer(derived).eval()
    encoder.load_state_dict(weights)
    long_text = " ".join([*SAMPLE_TEXTS, *map(str, range(encoder.max_tokens)), "the end"])
    for text in [*SAMPLE_TEXTS, "  Größe:\t42 €\n東京 ", long_text]:
        actual_ids = encoder.tokenizer.encode(encoder.prefix + text).ids
        features = library_model.preprocess([text], prompt=encoder.prefix)
        expected_ids = features["input_ids"][features["attention_mask"].bool()].tolist()
        if actual_ids != expected_ids:
            raise ParameterError(
                "model",
                model,
                f"is unsupported: sentence-transformers gives {text[:30]!r} other tokens than the model's tokenizer "
                f"alone ({len(expected_ids)} and {len(actual_ids)}), through a chat template or processing_kwargs.",
            )
    encoder.max_chunks = 1
    actual = encoder(*encoder.prepare(Texts(pl.Series(SAMPLE_TEXTS))).fetch_batch(np.arange(len(SAMPLE_TEXTS))))
    expected = library_model.encode(SAMPLE_TEXTS, prompt=encoder.prefix, batch_size=1, convert_to_tensor=True)
    check_embeddings(model, "sentence-transformers", actual, expected)
