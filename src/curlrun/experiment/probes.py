"""Measurement of the theory's losses on fixed samples, during and after training."""

import numpy as np
import torch

from curlrun.data.dataset import Dataset
from curlrun.data.items import replace_padding_indices
from curlrun.encoders.embedding import Embedder
from curlrun.groups import NO_ITEM, Groups
from curlrun.losses import Loss
from curlrun.objectives.base import Objective
from curlrun.objectives.block import BlockLoss
from curlrun.samplers.base import Batches
from curlrun.samplers.blocks import create_redrawn_batches
from curlrun.theory.guarantees import compute_collision_bound
from curlrun.theory.margins import Population, compute_block_margins, compute_mean_margins

CURVE_ITEM_COUNT = 1500
ROUND_COUNT = 16
PERMUTATION_COUNT = 8


def get_certified_loss(objective: Objective) -> Loss:
    """Return the loss that certifies an encoder trained with `objective`."""
    return objective.loss if isinstance(objective, BlockLoss) else "logistic"


class LossProbe:
    """Losses with 1 negative, on fixed samples of approximately `item_count` items.

    The bounds, and the losses that they relate, share one sample of held-out classes. The generalisation gap compares
    a sample of held-out blocks with one of the training blocks in `batches`, if that is given.
    """

    def __init__(self, dataset: Dataset, objective: Objective, batches: Batches | None, item_count: int) -> None:
        self.loss = get_certified_loss(objective)
        self.block_size = objective.block_size if isinstance(objective, BlockLoss) else 1
        self.blocks: dict[str, np.ndarray] = {}
        self.classes: Groups | None = None
        held_out = dataset.held_out.select_groups(dataset.held_out.sizes >= 2)
        if len(held_out) < 2:
            return
        items_per_block = self.block_size + 1
        self.blocks["l_un_held_out"] = create_redrawn_batches(held_out, items_per_block, item_count, 0)(0).index
        if batches:
            step_count = max(1, min(item_count // items_per_block, batches.count) // batches.rows)
            training_blocks = np.concatenate([batches(step).index for step in range(step_count)])
            self.blocks["l_un_train"] = training_blocks[: max(2, item_count // items_per_block)]
        rng = np.random.default_rng(0)
        items_per_class = max(2 * items_per_block, item_count // len(held_out))
        class_indices = rng.permutation(len(held_out))[: max(2, item_count // items_per_class)]
        self.classes = held_out.select_groups(class_indices).shuffle_items(rng).truncate_groups(items_per_class)

    def __call__(self, embedder: Embedder) -> dict[str, float]:
        """Return one point of the probe curves.

        It is empty if fewer than 2 held-out groups have 2 items, or if the embeddings have no finite squared norm.
        """
        if self.classes is None:
            return {}
        x = embedder(self.classes.index)
        if not x.square().sum().isfinite():  # the eigenvalue solver raises for a matrix that is not finite
            return {}
        population = Population(x, self.classes.renumber_items())
        block_margins = compute_block_margins(population, self.block_size, 0, max_term_count=0, round_count=ROUND_COUNT)
        mean_margins = compute_mean_margins(population, 0)
        l_neq = block_margins.different_class.estimate_loss(self.loss)
        l_un = block_margins.combine_losses(l_neq, block_margins.same_class.estimate_loss(self.loss))
        intraclass_deviation = population.compute_intraclass_deviation(population.compute_max_stds())
        return self.compute_block_losses(embedder) | {
            "tau": population.tau,
            "l_un": l_un.value,
            "l_neq": l_neq.value,
            "s": intraclass_deviation,
            "bound": block_margins.compute_bound(l_un).value,
            "bound_collisions": compute_collision_bound(l_neq.value, population.tau, intraclass_deviation),
            "l_sup_mu": mean_margins.estimate_loss(self.loss).value,
            "accuracy": 100 * mean_margins.estimate_mean(lambda margins: (1 + margins.sign()) / 2).value,
        }

    def compute_block_losses(self, embedder: Embedder) -> dict[str, float]:
        """Return L_un of each sample of blocks, averaged over random permutations of the blocks."""
        block_loss = BlockLoss(1, self.loss)
        block_loss.averages_tuples = False  # the cost of all tuples is quadratic in the number of blocks
        losses = {}
        for name, indices in self.blocks.items():
            z = embedder(replace_padding_indices(indices.ravel())).unflatten(0, indices.shape)
            mask = torch.from_numpy(indices != NO_ITEM)
            rng = np.random.default_rng(0)
            orders: list[np.ndarray] = [rng.permutation(len(z)) for _ in range(PERMUTATION_COUNT)]
            losses[name] = float(np.mean([float(block_loss(z[order], mask[order])) for order in orders]))
        return losses
