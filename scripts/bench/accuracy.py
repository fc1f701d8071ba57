"""Training time to a target validation accuracy.

curlrun and its peers have the same supervision, dtype and grid size. The benchmark `few_shot` has the row for SetFit.
"""

from functools import partial

import torch
from torch import nn

import curlrun
from curlrun.cli.config import compose_config
from curlrun.devices import select_fastest_dtype
from curlrun.experiment.components import load_dataset
from curlrun.pipeline import build_experiment
from curlrun.training.optimizers import build_optimizers, build_schedulers
from scripts.bench import pretrained, words
from scripts.bench.harness import (
    DATA_LOADER_OPTIONS,
    HAS_CUDA,
    Row,
    enable_mixed_precision,
    get_device,
    read_clock,
    run_experiment,
)
from scripts.bench.images import PIXEL_MEAN, PIXEL_STD, AugmentedImages
from scripts.bench.search import measure_time_to_accuracy

CIFAR_TARGET = 40
TEMPERATURES = (0.05, 0.07, 0.1)
CBOW_RATES = (0.05, 0.1, 0.2)
EVAL_OVERRIDES = ("eval.split=val", "eval.trained=false", "eval.draws=20")


def train_image_encoder(temperature, step_count):
    overrides = f"objective.temperature={temperature}", f"train.steps={round(step_count)}"
    results = run_experiment("+experiment=cifar100_cpu", *EVAL_OVERRIDES, *overrides)
    return results["seconds"]["training"], results["metrics"]["top-1"]["mu-5"]


def train_with_metric_learning(recipe, temperature, step_count):
    """Train with SupConLoss on curlrun's blocks, each as one class, with torchvision's transforms in a DataLoader.

    The overrides in `recipe` select the network, the optimisers and the schedule.
    """
    from pytorch_metric_learning.losses import SupConLoss

    config = compose_config(*recipe, *EVAL_OVERRIDES)
    step_count = round(step_count)
    device = get_device()
    experiment = build_experiment(config, load_dataset(config))
    encoder = experiment.encoder.to(device)
    batches = experiment.sampling.batches
    pixels = experiment.dataset.items.array
    optimizers = build_optimizers(encoder, experiment.objective, config.train, select_fastest_dtype(device))
    schedulers = build_schedulers(optimizers, 0, step_count, config.train)
    loss = SupConLoss(temperature)
    block_ids = torch.arange(batches.rows, device=device).repeat_interleave(batches.width)
    loader = torch.utils.data.DataLoader(
        AugmentedImages(pixels, range(len(pixels)), padding=2),
        batch_sampler=[batches(step).index.ravel().tolist() for step in range(step_count)],
        pin_memory=HAS_CUDA,
        **DATA_LOADER_OPTIONS,
    )

    start_time = read_clock()
    for x, _ in loader:
        with enable_mixed_precision():
            z = encoder((x.to(device, non_blocking=True).permute(0, 2, 3, 1) * PIXEL_STD + PIXEL_MEAN).contiguous())
        loss(z.float(), block_ids).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return read_clock() - start_time, compute_mu_5(encoder.eval(), pixels, experiment.dataset.task)


@torch.no_grad()
def compute_mu_5(encoder, pixels, task):
    def embed_examples(examples):
        with enable_mixed_precision():
            chunks = [encoder(x.to(get_device())) for x in torch.from_numpy(pixels[examples.members.index]).split(256)]
        return nn.functional.normalize(torch.cat(chunks).float()), examples.labels

    metrics = curlrun.evaluate(*embed_examples(task.fit), *embed_examples(task.test), trained=False, draws=20)
    return metrics["top-1"]["mu-5"]


def train_and_score_cbow(train, lr, epoch_count):
    seconds, vectors = train("cbow", lr, epoch_count)
    return seconds, words.score_analogies(vectors)


def measure_images(train, initial_length, max_length=8000):
    return measure_time_to_accuracy(CIFAR_TARGET, train, TEMPERATURES, 100, initial_length, max_length)


def measure_texts(train):
    """The learning rate is fixed, because short tuning runs select one that harms longer runs."""
    return measure_time_to_accuracy(72.5, train, [3e-5], tuning_length=4, initial_length=17, max_length=48)


def measure_cbow(train):
    train_and_score = partial(train_and_score_cbow, train)
    return measure_time_to_accuracy(30, train_and_score, CBOW_RATES, tuning_length=1, initial_length=2, max_length=20)


BASELINE_RECIPE = ["+experiment=cifar100_plain", "train.optimizer=adamw"]
IMAGE_PEERS = {
    "pytorch-metric-learning": partial(
        measure_images, partial(train_with_metric_learning, BASELINE_RECIPE), 2000, 2000
    ),
    "the same, with our network and optimiser": partial(
        measure_images, partial(train_with_metric_learning, ["+experiment=cifar100_cpu"]), 1100
    ),
}
ROWS = [
    Row(f"CIFAR-100 to μ-5 of {CIFAR_TARGET}", partial(measure_images, train_image_encoder, 850), IMAGE_PEERS),
    Row(
        "MiniLM to μ-5-unseen of 72.5",
        partial(measure_texts, pretrained.fine_tune_with_curlrun),
        {"sentence-transformers": partial(measure_texts, pretrained.fine_tune_with_sentence_transformers)},
    ),
    Row(
        "CBOW to 30% of the analogies",
        partial(measure_cbow, words.train_with_curlrun),
        {"gensim": partial(measure_cbow, words.train_with_gensim)},
        needs_gensim=True,
    ),
]
