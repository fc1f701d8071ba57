"""Prediction by a classifier, its static student and its 8-bit export, against SetFit and model2vec.

The classifier is all-MiniLM-L6-v2, tuned on Banking77's five labels a class. few_shot.py locates the data.
Times exclude imports. SetFit's body is not fine-tuned, which affects its accuracy and not its time. model2vec has
potion-base-8M, cut to the student's dimension, and a logistic regression on the same labels.
"""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.linear_model import LogisticRegression

from curlrun import FewShotClassifier, load_classifier
from curlrun.cli import predict as predict_command
from curlrun.data.conversion import convert_items
from curlrun.encoders.base import build_encoder
from curlrun.encoders.transformer import Transformer
from curlrun.few_shot.distillation import distil_classifier
from curlrun.inference import streaming  # noqa: F401 (excludes the import from the command's time)
from curlrun.inference.predictor import Predictor
from curlrun.inference.trained import TrainedEncoder
from scripts.bench.few_shot import HAS_TASKS, format_test_accuracy, read_split
from scripts.bench.harness import Row, Timing, get_device, load_wiki3029, time_call
from scripts.few_shot import L2_PENALTIES, MINILM

TEXT_COUNT = 100_000
SETFIT_TEXT_COUNT = 1000  # its time is extrapolated to TEXT_COUNT
REPETITION_COUNT = 3
FROZEN_TEACHER_SETTINGS = {"model": "intfloat/e5-small-v2", "prefix": "query: ", "max_tokens": 128}
POOL_SIZES = {"ag_news": 3000, "enron_spam": 2000, "banking77": None}


def get_or_build(name, write):
    """Return the path `name` in the directory that all rows share. `write(path)` creates it on first use."""
    path = Path(os.environ["CURLRUN_BENCH_SCRATCH"], name)
    if not path.exists():
        write(path)
    return path


def load_frozen_encoder():
    module = build_encoder(Transformer, FROZEN_TEACHER_SETTINGS, convert_items(["text"]), np.arange(1))
    return TrainedEncoder(module, 1.0, "text", [], get_device())


def load_teacher(task="banking77"):
    def write_teacher(path):
        is_tuned = task == "banking77"
        model = MINILM if is_tuned else load_frozen_encoder()
        FewShotClassifier(model, tune=is_tuned, forecast=False).fit(*read_split(task, "shots")).save(path)

    return load_classifier(get_or_build(f"{task}-teacher", write_teacher), str(get_device()))


def get_student_path(task="banking77"):
    """Return the directory of a student without a forecast, whose pool is the training split without its labels."""

    def write_student(path):
        teacher = replace(load_teacher(task).fitted_, forecast=None)
        pool = read_split(task, "train")[0][: POOL_SIZES[task]]
        distil_classifier(teacher, *read_split(task, "shots"), pool, None, None, seed=0, verbose=False).save(path)

    return get_or_build(f"{task}-student", write_student)


def get_texts_path():
    """Return a CSV file of different Wikipedia sentences. Repeated texts would favour a tokeniser's cache."""

    def write_texts(path):
        pl.DataFrame({"text": load_wiki3029().items.texts.sample(TEXT_COUNT, shuffle=True, seed=0)}).write_csv(path)

    return get_or_build("texts.csv", write_texts)


def load_setfit():
    import setfit

    model = setfit.SetFitModel.from_pretrained(MINILM, device=str(get_device()))
    texts, labels = read_split("banking77", "shots")
    model.model_head.fit(model.encode(texts), labels.tolist())
    return model


def time_fastest_call(function):
    return min(time_call(function)[0] for _ in range(REPETITION_COUNT))


def write_labels(predict, input_path, row_count=None):
    table = pl.read_csv(input_path, n_rows=row_count)
    table.with_columns(label=np.asarray(predict(table["text"].to_list()), str)).write_csv("out.csv")


def measure_student_file():
    """The time includes loading the model, as model2vec's does."""
    arguments = [str(get_student_path()), str(get_texts_path()), "out.csv", "--item", "text", "--device", "cpu"]
    seconds = time_fastest_call(lambda: predict_command.main(arguments))
    return Timing(seconds, format_test_accuracy("banking77", load_classifier(get_student_path()).predict))


def measure_setfit_file():
    model = load_setfit()
    texts_path = get_texts_path()
    seconds, _ = time_call(lambda: write_labels(model.predict, texts_path, SETFIT_TEXT_COUNT))
    return Timing(seconds * TEXT_COUNT / SETFIT_TEXT_COUNT, f"extrapolated from {SETFIT_TEXT_COUNT:,} texts")


def measure_model2vec_file():
    from model2vec import StaticModel
    from model2vec.inference import StaticModelPipeline
    from model2vec.inference.mlp import Activation, Layer, MLPHead

    dim = load_classifier(get_student_path()).encoder_.module.dim
    model = StaticModel.from_pretrained("minishlab/potion-base-8M", dimensionality=dim, force_download=False)
    texts, labels = read_split("banking77", "shots")
    regression = LogisticRegression(alpha=min(L2_PENALTIES), max_iter=1000).fit(model.encode(texts), labels)
    layer = Layer(regression.coef_.astype(np.float32), regression.intercept_.astype(np.float32))
    pipeline = StaticModelPipeline(model, MLPHead([layer], Activation.SOFTMAX, regression.classes_))
    pipeline.save_pretrained("model2vec")
    texts_path = get_texts_path()
    seconds = time_fastest_call(
        lambda: write_labels(StaticModelPipeline.from_pretrained("model2vec").predict, texts_path)
    )
    return Timing(seconds, format_test_accuracy("banking77", pipeline.predict))


def measure_test_prediction(task, classifier):
    return Timing(*time_call(lambda: format_test_accuracy(task, classifier.predict)))


def measure_student_accuracy(task):
    return measure_test_prediction(task, load_classifier(get_student_path(task)))


def measure_teacher_accuracy(task):
    return measure_test_prediction(task, load_teacher(task))


def measure_predict_calls(predictor, is_batched):
    """Return the time of one call with all test texts if `is_batched`, else the mean time of a call with one text."""
    texts = read_split("banking77", "test")[0]
    predictor.predict(texts[:64])
    if is_batched:
        return measure_test_prediction("banking77", predictor)
    sample = texts[::10]
    return Timing(time_call(lambda: [predictor.predict([text]) for text in sample])[0] / len(sample))


def measure_int8_prediction(is_batched):
    import onnxruntime

    check_texts = read_split("banking77", "valid")[0]
    directory = get_or_build("int8", lambda path: load_teacher().export(path, int8=True, check=check_texts))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return measure_predict_calls(Predictor(directory, sess_options=options), is_batched)


def measure_teacher_prediction(is_batched):
    return measure_predict_calls(load_teacher(), is_batched)


def measure_setfit_prediction(is_batched):
    return measure_predict_calls(load_setfit(), is_batched)


FILE_PEERS = {"SetFit": measure_setfit_file, "model2vec": measure_model2vec_file}
INT8_PEERS = {"SetFit": measure_setfit_prediction, "curlrun in float32": measure_teacher_prediction}
ROWS = [
    Row(f"The student: {TEXT_COUNT:,} texts, file to file", measure_student_file, FILE_PEERS),
    *(
        Row(
            f"The student: {task}'s test split",
            measure_student_accuracy,
            {"Its teacher": measure_teacher_accuracy},
            (task,),
        )
        for task in POOL_SIZES
    ),
]
if importlib.util.find_spec("onnxruntime"):  # it has no build for Python 3.15
    ROWS += [
        Row("The 8-bit export: Banking77's 3,080 test texts", measure_int8_prediction, INT8_PEERS, (True,)),
        Row("The 8-bit export: one text", measure_int8_prediction, INT8_PEERS, (False,)),
    ]
if not HAS_TASKS:
    ROWS.clear()
