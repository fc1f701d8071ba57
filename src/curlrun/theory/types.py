"""The result types of the certificates. Their keys are stored in results.json. docs/theory.md explains every key."""

from typing import NotRequired, TypedDict

from curlrun.losses import Loss

FEW_SHOT_WAYS = 2, 5, 10


class Guarantee(TypedDict):
    bound: float
    bound_ci95: float
    guaranteed: float
    vacuous: bool


class ScaledGuarantee(Guarantee):
    loss: Loss
    scale: float


class LabelFreeGuarantee(TypedDict):
    guaranteed: float
    vacuous: bool
    confidence: float
    bound: float
    loss: Loss
    scale: float
    radius: float
    clipped: float
    tuples: int
    block_size: NotRequired[int]


class FewShotGuarantee(TypedDict):
    estimate: float | None  # the rate of matches with the item's own block; None if there are fewer blocks than ways
    guaranteed: float
    vacuous: bool
    tuples: int
    more_blocks: int | None  # additional blocks for a useful bound; None if the accuracy is at chance level


class FewShotPoint(TypedDict):
    shots: int
    blocks: int
    ways: dict[str, FewShotGuarantee]


class FewShotCurves(FewShotPoint):
    groups: int
    by_shots: list[FewShotPoint]
    by_blocks: list[FewShotPoint]


class DistinctGroupGuarantee(TypedDict):
    measured: float
    guaranteed: float
    vacuous: bool
    tasks: int
    effective_tasks: float  # the number of independent tasks that the overlapping ones count as


class DistinctGroupCertificate(TypedDict):
    shots: int
    groups: int
    groups_left_out: int
    ways: dict[str, DistinctGroupGuarantee]


class SubGaussianDiagnostics(TypedDict):
    sigma: float
    radius: float
    hinge_at_margin: dict[str, float]


class Certificate(Guarantee):
    loss: Loss
    block_size: int
    rows: int
    classes: int
    classes_left_out: int
    exact: bool
    tau: float
    l_neq: float
    l_eq: float
    l_sup_mu: float
    l_un: float
    bound_pairs: float
    l_neq_ci95: float
    l_eq_ci95: float
    l_sup_mu_ci95: float
    l_un_ci95: float
    bound_pairs_ci95: float
    s: float
    l_eq_bound: float
    bound_collisions: NotRequired[float]  # absent from the results of release 0.2.0
    measured: float
    slack: dict[str, float]
    largest_slack: str
    ways: dict[str, Guarantee]
    sub_gaussian: SubGaussianDiagnostics
    best_scale: NotRequired[dict[str, ScaledGuarantee]]
    l_sup_tr: NotRequired[float]
    on_task: NotRequired[bool]  # only a run's certificate has this key and the following ones
    few_shot: NotRequired[dict[str, FewShotCurves]]  # under "new_groups" and "new_items"
    distinct_groups: NotRequired[dict[str, DistinctGroupCertificate]]  # under the same keys
    label_free: NotRequired[LabelFreeGuarantee]
    generalisation: NotRequired[dict[str, float]]
