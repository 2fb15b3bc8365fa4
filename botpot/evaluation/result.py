"""The options and the result of an evaluation. A failure is a result, not an exception."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal[
    "pending", "running", "complete", "pruned", "failed", "timeout", "memory", "crashed"
]

UNFINISHED_STATUSES = ("pending", "running")
FAILURE_STATUSES = ("failed", "timeout", "memory", "crashed")


@dataclass(frozen=True, slots=True, kw_only=True)
class EvaluationOptions:
    """Run-specific settings for one evaluation. The defaults give plain cross-validation.

    An evaluation with options belongs to one run and is not shared with others. The field names
    are stored as JSON keys in the database.

    Attributes
    ----------
    bar
        The pruning thresholds. The pipeline is pruned if its mean loss over the first k folds
        exceeds ``bar[k - 1]``, unless k is the last fold.
    seconds
        The CPU time limit, or None for no limit. A learner with early stopping reduces its rounds
        to meet it. Any other times out once it is projected to take 1.5 times as long.
    pace
        The trailing thresholds. The pipeline is *trailing* if its mean loss over the first k folds
        exceeds ``pace[k - 1]``.
    trailing_seconds
        The CPU time limit of a trailing pipeline. A learner with early stopping reduces its rounds
        to meet it. Any other is pruned once it is projected to exceed it.
    keep
        Whether to store the fold models and out-of-fold predictions for an ensemble.
    rows
        The fraction of each fold's training rows to fit on. Below 1, a successful evaluation has
        the status "pruned".
    """

    bar: Sequence[float] = ()
    seconds: float | None = None
    pace: Sequence[float] = ()
    trailing_seconds: float | None = None
    keep: bool = False
    rows: float = 1.0

    def should_prune(self, losses: Sequence[float]) -> bool:
        """Return whether the mean of the fold `losses` so far exceeds its threshold in `bar`."""
        return _exceeds_threshold(losses, self.bar)

    def is_trailing(self, losses: Sequence[float]) -> bool:
        """Return whether the mean of the fold `losses` so far exceeds its threshold in `pace`."""
        return _exceeds_threshold(losses, self.pace)


def _exceeds_threshold(losses: Sequence[float], thresholds: Sequence[float]) -> bool:
    n_folds = len(losses)
    return n_folds <= len(thresholds) and sum(losses) / n_folds > thresholds[n_folds - 1]


@dataclass(frozen=True, slots=True, kw_only=True)
class EvaluationResult:
    """The result of cross-validating one pipeline. The field names are database columns.

    Attributes
    ----------
    status
        "pending" or "running" until it ends, then "complete", "pruned" or a failure: "failed" (an
        exception), "timeout", "memory" (out of memory) or "crashed" (the process died).
    loss
        The mean loss over the folds. It is finite if `status` is "complete", and otherwise None.
    fold_losses
        The loss on each fold. For a pruned pipeline, only the evaluated folds are included.
    objectives
        The values of the secondary objectives, with scores negated so that lower is better. Empty
        unless every fold was evaluated.
    rounds
        The number of rounds selected by early stopping, or None if it was not used.
    seconds
        The CPU seconds actually spent.
    cost
        The CPU seconds that the evaluation would have taken with an empty node cache. For a
        pipeline with a schedule, only the last phase counts.
    error
        The reason for a failure, or a warning that the time limit reduced `rounds`.
    """

    status: Status
    loss: float | None = None
    fold_losses: tuple[float, ...] = ()
    objectives: tuple[float, ...] = ()
    rounds: int | None = None
    seconds: float = 0.0
    cost: float = 0.0
    error: str | None = None
