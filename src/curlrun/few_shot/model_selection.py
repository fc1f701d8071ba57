"""Select between two English models of a similar size, by the out-of-fold loss of a head on each."""

import logging
from collections.abc import Sequence

import numpy as np

from curlrun.data.conversion import convert_items
from curlrun.encoders.language import ENGLISH_MODEL, LARGER_MODELS
from curlrun.few_shot.class_names import Names
from curlrun.few_shot.examples import build_examples, check_classes_have_examples
from curlrun.few_shot.fine_tuning import load_initial_encoder
from curlrun.few_shot.learner import Learner, embed_items
from curlrun.groups import Groups
from curlrun.inference.trained import TrainedEncoder

logger = logging.getLogger(__name__)

ALTERNATIVE_MODELS = {  # weak on sentiment, but better on some intents
    ENGLISH_MODEL: "sentence-transformers/all-MiniLM-L6-v2",
    LARGER_MODELS[ENGLISH_MODEL]: "sentence-transformers/all-mpnet-base-v2",
}
MIN_ITEM_COUNT = 200  # with fewer, the difference of the losses is mostly noise
SAMPLE_SIZE = 1000
MIN_SAMPLED_CLASS_SIZE = 5


def select_english_encoder(
    default_encoder: TrainedEncoder,
    default_model: str,
    texts: Sequence[str],
    class_indices: np.ndarray,
    classes: np.ndarray,
    names: Names,
    group_ids: np.ndarray | None,
    seed: int,
) -> tuple[TrainedEncoder, str]:
    """Return `default_encoder`, which is `default_model`, or its alternative, and its name."""
    if len(texts) < MIN_ITEM_COUNT:
        return default_encoder, default_model
    class_groups = Groups.from_group_ids(class_indices).shuffle_items(np.random.default_rng(seed))
    rows = class_groups.truncate_groups(max(SAMPLE_SIZE // len(classes), MIN_SAMPLED_CLASS_SIZE)).index
    items = convert_items(np.asarray(texts, object)[rows], "text")
    examples = build_examples(items, class_indices[rows], classes, names, None, default_encoder.training_items)
    check_classes_have_examples(examples)
    examples = examples.group_related_items(items, None, None if group_ids is None else group_ids[rows], seed)

    def compute_loss(encoder: TrainedEncoder) -> float:
        inputs = encoder.module.prepare(examples.items)
        embeddings = embed_items(encoder, inputs, np.arange(len(inputs)))
        return Learner(encoder, examples, inputs, embeddings, seed, verbose=False).compute_frozen_loss()

    alternative_model = ALTERNATIVE_MODELS[default_model]
    alternative_encoder, _ = load_initial_encoder(alternative_model, texts, default_encoder.device)
    if compute_loss(alternative_encoder) < compute_loss(default_encoder):
        logger.info(f"The model is {alternative_model}, whose cross-validated loss is below that of {default_model}.")
        return alternative_encoder, alternative_model
    return default_encoder, default_model
