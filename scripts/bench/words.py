"""word2vec in curlrun and gensim, with the same tokens and settings, on the text of `dataset=wiki3029`.

Both are scored on the benchmarks that gensim bundles. gensim runs in the interpreter that `--gensim-python` names.
"""

import os
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cosine
from scipy.stats import spearmanr

import curlrun
from curlrun.data.benchmarks import read_analogies, read_rated_pairs
from curlrun.data.datasets.built_in import read_corpus
from curlrun.data.words import split_words
from scripts.bench import GENSIM_VARIABLE
from scripts.bench.harness import CPU_COUNT, Row, Timing, load_wiki3029, run_experiment

PEER_SCRIPT = Path(__file__).with_name("gensim_peer.py")


@cache
def write_corpus():
    with Path("corpus.txt").open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in load_wiki3029().items.texts)
    return "corpus.txt"


@cache
def write_tokens():
    """A file is gensim's fastest input."""
    words = split_words(read_corpus(write_corpus()).items)
    tokens = words.types.to_numpy()[words.tokens.flat]
    with Path("tokens.txt").open("w", encoding="utf-8") as file:
        file.writelines(" ".join(line) + "\n" for line in np.split(tokens, words.tokens.starts[1:]))
    return "tokens.txt"


def train_with_curlrun(model_name, lr, epoch_count):
    overrides = f"objective.model={model_name}", f"train.lr={lr}", f"train.auto.epochs={round(epoch_count)}"
    results = run_experiment("+experiment=word2vec", f"dataset.path={write_corpus()}", *overrides)
    return results["seconds"]["training"], curlrun.load_words(f"{results['folder']}/vectors.txt")


def run_gensim_python(*arguments):
    command = [os.environ[GENSIM_VARIABLE], *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def train_with_gensim(model_name, lr, epoch_count):
    seconds = run_gensim_python(
        PEER_SCRIPT, write_tokens(), "gensim.txt", model_name, lr, round(epoch_count), CPU_COUNT
    )
    return float(seconds), curlrun.load_words("gensim.txt")


@cache
def locate_gensim_file(name):
    return run_gensim_python("-c", f"from gensim.test.utils import datapath; print(datapath({name!r}))")


def score_analogies(space):
    return 100 * space.score_analogies(read_analogies(locate_gensim_file("questions-words.txt")))[0]


def score_similarity(space):
    pairs = read_rated_pairs(locate_gensim_file("wordsim353.tsv"))
    rows = [
        (1 - cosine(space[first], space[second]), rating)
        for first, second, rating in pairs
        if first in space and second in space
    ]
    return spearmanr(rows).statistic


def measure_training(train, model_name, lr):
    seconds, space = train(model_name, lr, 5)
    return Timing(seconds, f"analogies {score_analogies(space):.1f}%, WordSim {score_similarity(space):.3f}")


CASES = [("skipgram", 0.025), ("skipgram", 0.05), ("cbow", 0.05)]  # the default lr is 0.025 in gensim, 0.05 in curlrun
ROWS = [
    Row(
        "word2vec: {}, rate {}, 5 epochs".format(*case),
        partial(measure_training, train_with_curlrun),
        {"gensim": partial(measure_training, train_with_gensim)},
        case,
        needs_gensim=True,
    )
    for case in CASES
]
