"""Run under torchrun by test_distributed.py: each rank compares the averaged gradient with one process's."""

import os
from copy import deepcopy
from dataclasses import replace

import torch

from curlrun.cli.config import compose_config
from curlrun.experiment.components import load_dataset
from curlrun.pipeline import build_experiment
from curlrun.training.distributed import ProcessGroup, join_process_group
from scripts.trainers import create_trainer

IMAGES = "dataset=cifar100 encoder=mlp encoder.dropout=0"
TEXT = "+experiment=imdb encoder.hidden=4 encoder.dropout=0"
CASES = [
    *(
        f"{IMAGES} objective={name} objective.k={k}"
        for name in ("logistic", "hinge", "augmentation")
        for k in (4, "all")
    ),
    *(f"{TEXT} objective={name} objective.k={k}" for name in ("logistic", "quickthoughts") for k in (4, "all")),
    *(f"{IMAGES} objective={name} train.projection=6" for name in ("moco", "byol", "vicreg", "barlow_twins")),
    f"{IMAGES} objective=supervised",
    f"{IMAGES} objective=rotation",
    f"+experiment=word2vec dataset.path='{os.environ['CURLRUN_WIKI']}'",
]

with join_process_group(torch.device("cpu")) as (all_ranks, device):
    for case in CASES:
        config = compose_config(*case.split(), "train.batch_size=70", "train.precision=float32")
        experiment = build_experiment(config, load_dataset(config), all_ranks.size)
        gradients = []
        for parameter in experiment.objective.parameters():
            torch.nn.init.normal_(parameter)
        for group in (all_ranks, ProcessGroup()):
            trainer = create_trainer(replace(experiment, objective=deepcopy(experiment.objective)), device, group)
            trainer.model.zero_grad()
            trainer.backward(*trainer.fetch_batch(experiment.sampling.batches(0)))
            gradients.append([weight.grad.to_dense() for weight in trainer.model.parameters() if weight.requires_grad])
            gradients[-1] += trainer.objective.buffers()  # such as MoCo's queue
        assert gradients[1][0].any()
        atol = 1e-5 * max(1, float(gradients[1][0].abs().max()))  # rounding errors scale with the gradient
        torch.testing.assert_close(*gradients, msg=lambda text, case=case: f"{case}: {text}", atol=atol, rtol=1e-4)
    print(f"rank {all_ranks.rank} of {all_ranks.size} agrees in {len(CASES)} cases")
