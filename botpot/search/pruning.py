"""Pruning thresholds, which stop the cross-validation of a poor pipeline after any fold."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest

import numpy as np
from pydantic import field_validator

from botpot.pipelines.graph import Pipeline
from botpot.search.history import History
from botpot.search.records import Trial
from botpot.settings import Fraction, Settings

MIN_HISTORY_TRIALS = 20
"""Number of trials that a run needs before `threshold_stopping` applies."""

Thresholds = Sequence[float]
"""For each fold, the running mean loss above which a pipeline is pruned. No pipeline is pruned at
folds past the end of the sequence."""


class PruningOptions(Settings):
    """The options that stop cross-validation early. If several are set, the strictest applies."""

    racing: bool = False
    """Whether to prune a pipeline once its mean loss on the folds so far exceeds that of each of
    the ten best trials."""
    threshold_stopping: tuple[Fraction, Fraction] | None = None
    """Prune a pipeline unless its mean loss so far is within this best fraction of all earlier
    trials, once there are 20. A pair such as ``[0.5, 0.1]`` is interpolated linearly from the first
    fold to the last but one; a single number applies to all of those folds."""
    selection_stopping: tuple[Fraction, Fraction] | None = None
    """Like `threshold_stopping`, but relative to the last generation and its parents, which a new
    pipeline competes with for survival. A method without generations uses the latest trials."""

    @field_validator("threshold_stopping", "selection_stopping", mode="before")
    @classmethod
    def _expand_scalar(cls, value: object) -> object:
        return (value, value) if type(value) in (int, float) else value

    def build_pruner(self, history: History, population: int) -> Callable[[Pipeline], Thresholds]:
        """Compute the pruning thresholds of `threshold_stopping` and `selection_stopping`.

        Parameters
        ----------
        history
            The history of the run.
        population
            The population size. If fewer than half as many trials of the last generation have
            fold losses, `selection_stopping` uses the latest ``2 * population`` trials.

        Returns
        -------
        callable
            A function that returns the thresholds for a pipeline of the next step.
        """
        criteria = []
        if self.threshold_stopping and len(history.trials) >= MIN_HISTORY_TRIALS:
            criteria.append((_collect_running_means(history.trials), self.threshold_stopping))
        if self.selection_stopping:
            # A method that plans a few trials per step has no full generation to compare with.
            recent_means = _collect_running_means(history.get_last_generation())
            if len(recent_means) < population / 2:
                recent_means = _collect_running_means(history.trials[-2 * population :])
            criteria.append((recent_means, self.selection_stopping))
        if not criteria or history.best is None:
            return lambda _: ()
        fold_count = len(history.best.fold_losses) - 1
        quantiles = [_compute_quantiles(means, levels, fold_count) for means, levels in criteria]
        thresholds = combine_thresholds(*quantiles)
        # The best trial of each size is last, so it replaces the others.
        worst_first = reversed(history.archive.list_best_trials())
        means_by_size = {trial.size: trial.running_means[:fold_count] for trial in worst_first}

        @cache
        def get_size_thresholds(max_size: int) -> Thresholds:
            # A pipeline with a lower loss than all of at most its size is on the Pareto front, so
            # the thresholds are relaxed to keep it.
            best_means = [means for size, means in means_by_size.items() if size <= max_size]
            if not best_means:
                return ()
            return np.maximum(thresholds, np.min(best_means, axis=0)[: len(thresholds)]).tolist()

        return lambda pipeline: get_size_thresholds(pipeline.size)


def compute_racing_thresholds(history: History) -> Thresholds:
    """Return the highest running mean of `history.top_trials` per fold, once that list is full."""
    if len(history.top_trials) < history.MAX_TOP_TRIALS:
        return ()
    return np.max([trial.running_means for trial in history.top_trials], axis=0).tolist()


def combine_thresholds(*thresholds: Thresholds) -> Thresholds:
    """Return the lowest threshold at each fold. The sequences may differ in length."""
    return [min(fold_values) for fold_values in zip_longest(*thresholds, fillvalue=math.inf)]


def _collect_running_means(trials: Sequence[Trial]) -> list[list[float]]:
    return [trial.running_means for trial in trials if trial.fold_losses and trial.rows == 1]


def _compute_quantiles(
    running_means: list[list[float]], fractions: tuple[float, float], fold_count: int
) -> Thresholds:
    """Return a quantile of `running_means` per fold, at levels interpolated between `fractions`.

    A trial that was pruned before a fold ranks below all trials that reached that fold.
    """
    quantiles = []
    for fold, fraction in enumerate(np.linspace(*fractions, fold_count)):
        if not (losses := sorted(means[fold] for means in running_means if len(means) > fold)):
            break
        rank = max(1, math.ceil(fraction * len(running_means)))
        quantiles.append(losses[min(rank, len(losses)) - 1])
    return quantiles
