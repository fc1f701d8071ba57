"""curlrun and SetFit, from a few labels to a saved classifier, with curlrun's default model and dtype on both sides.

CURLRUN_INTENTS and CURLRUN_TEXTS are the directories of intent and text tasks that scripts/few_shot.py describes. Times
exclude imports. SetFit has num_iterations=20, the class names as examples, and the head's L2 penalty that is best on
the validation split; that search is not timed.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.base import clone

from curlrun import FewShotClassifier
from curlrun.encoders.language import ENGLISH_MODEL
from scripts.bench.harness import Row, Timing, enable_mixed_precision, get_device, time_call
from scripts.few_shot import L2_PENALTIES, MINILM, read_intents

HAS_TASKS = {"CURLRUN_INTENTS", "CURLRUN_TEXTS"} <= os.environ.keys()
LABELS_PER_CLASS = 8
UNLABELLED_COUNT = 3000
SELECTED_MODELS = {"ag_news": ENGLISH_MODEL, "banking77": MINILM}  # by curlrun


def read_split(task, split):
    """Return texts and labels. The split "shots" is Banking77's published five a class, or else the first eight."""
    if task == "banking77":
        return read_intents(Path(os.environ["CURLRUN_INTENTS"], task), "train_5" if split == "shots" else split)
    file_name = f"{'train' if split == 'shots' else split}.csv.gz"
    table = pl.read_csv(Path(os.environ["CURLRUN_TEXTS"], task, file_name)).drop_nulls()
    if split == "shots":
        table = table.filter(pl.int_range(pl.len()).over("label") < LABELS_PER_CLASS)
    return table["text"].to_list(), table["label"].to_numpy()


def format_test_accuracy(task, predict):
    texts, labels = read_split(task, "test")
    return f"{100 * np.mean(np.asarray(predict(texts)) == labels):.1f}%"


def measure_fit(task, unlabelled_count=0):
    import sentence_transformers  # noqa: F401 (excludes the import from the time, as for SetFit)

    classifier = FewShotClassifier()
    unlabelled = read_split(task, "train")[0][-unlabelled_count:] if unlabelled_count else None
    seconds, _ = time_call(lambda: classifier.fit(*read_split(task, "shots"), unlabelled).save("out", overwrite=True))
    assert classifier.fitted_.base_model == SELECTED_MODELS[task], "SetFit must have the same model"
    return Timing(seconds, format_test_accuracy(task, classifier.predict))


def measure_setfit_fit(task):
    import datasets
    import setfit

    texts, labels = read_split(task, "shots")
    class_names = sorted(set(labels))
    examples = {"text": texts + [name.replace("_", " ") for name in class_names], "label": [*labels, *class_names]}

    def fit_and_save():
        model = setfit.SetFitModel.from_pretrained(SELECTED_MODELS[task], device=str(get_device()))
        arguments = setfit.TrainingArguments(
            num_iterations=20, save_strategy="no", report_to="none", show_progress_bar=False
        )
        trainer = setfit.Trainer(model, arguments, datasets.Dataset.from_dict(examples))
        # SetFit 1.2 sets its batch size after sentence-transformers 6.4 has read it, which doubles the steps.
        trainer.st_trainer._train_batch_size = arguments.embedding_batch_size
        # SetFit's use_amp supports only float16 on a GPU.
        model.model_body.forward = enable_mixed_precision()(model.model_body.forward)
        trainer.train()
        del model.model_body.forward
        model.save_pretrained("out")
        return model

    seconds, model = time_call(fit_and_save)
    validation_texts, validation_labels = read_split(task, "valid")
    x = model.encode(examples["text"])
    validation_x = model.encode(validation_texts)
    heads = [
        clone(model.model_head).set_params(alpha=alpha, max_iter=1000).fit(x, examples["label"])
        for alpha in L2_PENALTIES
    ]
    model.model_head = max(heads, key=lambda head: head.score(validation_x, validation_labels))
    return Timing(seconds, format_test_accuracy(task, model.predict))


PEERS = {"SetFit": measure_setfit_fit}
ROWS = [
    Row("`fit` with its forecast: AG News, 4 classes × 8", measure_fit, PEERS, ("ag_news",)),
    Row("`fit` with its forecast: Banking77, 77 classes × 5", measure_fit, PEERS, ("banking77",)),
    Row(
        f"`fit` with {UNLABELLED_COUNT:,} unlabelled texts: AG News",
        partial(measure_fit, unlabelled_count=UNLABELLED_COUNT),
        {"`fit` without them": measure_fit},
        ("ag_news",),
    ),
]
if not HAS_TASKS:
    ROWS.clear()
