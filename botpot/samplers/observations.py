"""The trials of a study, encoded as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from botpot.samplers.conditions import Condition
from botpot.samplers.gaussian_process import GaussianProcess
from botpot.samplers.kernels import Kernel
from botpot.samplers.search_space import NormalizedSearchSpace

N_START_POINTS = 4
"""Number of points from which the local search of an acquisition function starts."""


@dataclass(frozen=True, kw_only=True)
class Observations:
    """The finished and pending trials on which one suggestion is based."""

    space: NormalizedSearchSpace
    conditions: Sequence[Condition] = ()
    points: np.ndarray
    """One row per finished trial, in trial order. NaN marks a parameter that a trial lacks."""
    losses: np.ndarray
    """The loss of each of `points`. Lower is better, and a failed or pruned trial has infinity."""
    pending_points: np.ndarray
    """One row per unfinished trial that has parameters."""
    trial_index: int = 0
    """The number of trials that precede the one being sampled, except those that never ran."""

    def select_trials(self, rows: Any) -> Self:
        """Keep only the finished trials at `rows` (indices, a mask or a slice), in a copy."""
        return replace(self, points=self.points[rows], losses=self.losses[rows])

    def to_features(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` to GP features, masking the parameters that `conditions` deactivate.

        Points that differ only in inactive parameters therefore have equal features.
        """
        points = points.copy()
        for condition in self.conditions:
            points[~condition.is_active(points), condition.column] = np.nan
        return self.space.to_features(points)

    def fit_gp(self, kernel: Kernel, y: np.ndarray | None = None) -> GaussianProcess:
        """Fit a GP to `y` (default: the standardised losses), conditioned on `pending_points`."""
        y = standardise_losses(self.losses) if y is None else y
        gp = GaussianProcess.fit(kernel, self.to_features(self.points), y)
        return gp.condition_on_pending(self.to_features(self.pending_points))

    def get_best_points(self, rng: Generator) -> np.ndarray:
        """Return up to `N_START_POINTS` points, best first, with NaN replaced by random values."""
        points = self.points[np.argsort(self.losses, kind="stable")[:N_START_POINTS]]
        return np.where(np.isnan(points), self.space.sample_points(rng, len(points)), points)


def standardise_losses(losses: np.ndarray) -> np.ndarray:
    """Transform `losses` to zero mean and unit variance, limiting the effect of outliers.

    Losses above the median are first compressed logarithmically, so that a few huge values do not
    hide the differences among the rest. Positive infinity becomes the worst value.
    """
    finite_losses = losses[np.isfinite(losses)]
    if not len(finite_losses):
        return np.zeros(len(losses))
    low, median, high = np.quantile(finite_losses, [0, 0.5, 1])
    scale = (median - low) or (high - low) or 1.0
    y = (np.clip(losses, low, max(high, median + scale)) - median) / scale
    y = np.where(y > 0, np.log1p(np.abs(y)), y)
    return (y - y.mean()) / (y.std() or 1.0)
