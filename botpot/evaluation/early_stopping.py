"""Early stopping of an iterative learner on its mean validation loss over the folds.

The learner is fitted once per fold, and its validation loss is computed at geometrically spaced
numbers of rounds. Each of these is a *check*, identified by its index.
"""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from botpot.evaluation.folds import PreparedFold
from botpot.pipelines.learners.iterative import IterativeEstimator

ROUND_GROWTH_FACTOR = 1.17
"""Ratio between the numbers of rounds of consecutive checks."""
MAX_PREDICTION_ELEMENTS = 2_000_000
"""Maximum number of predicted values that a fold retains. At least two checks are retained."""
MIN_RELATIVE_IMPROVEMENT = 5e-4
"""A decrease by a smaller fraction of the loss does not justify training more rounds."""


@dataclass
class LearningCurve:
    """One fold's learner, with its validation results at the checks that it has reached."""

    learner: IterativeEstimator
    fold: PreparedFold
    predictions: dict[int, np.ndarray] = field(default_factory=dict)
    """Validation predictions by check index. Old ones are evicted at `MAX_PREDICTION_ELEMENTS`."""
    losses: list[float] = field(default_factory=list)
    """The `ProxyLoss` (squared, absolute or log loss) at every check."""


class EarlyStopping:
    """Trains all folds to the same checks, and selects the check with the lowest mean loss.

    Folds are added one at a time, so that the pipeline can be pruned after any of them.

    Attributes
    ----------
    curves
        The learning curves of the folds added so far.
    is_truncated
        Whether the last call of `train_folds` was ended by its time limit.
    """

    def __init__(self, n_folds: int) -> None:
        self._n_folds = n_folds
        self._start_time = time.process_time()
        self.curves: list[LearningCurve] = []
        self._check_rounds: list[int] = []
        self._best_check = 0
        self.is_truncated = False

    @property
    def best_rounds(self) -> int:
        """The number of rounds with the lowest mean loss over the folds added so far."""
        return self._check_rounds[self._best_check]

    @property
    def best_predictions(self) -> list[np.ndarray]:
        """Each fold's validation predictions at `best_rounds`, recomputed if they were evicted."""
        rounds = self.best_rounds
        for curve in self.curves:
            if self._best_check not in curve.predictions:
                predictions = curve.fold.predict_validation(curve.learner, rounds, recompute=True)
                curve.predictions[self._best_check] = predictions
        return [curve.predictions[self._best_check] for curve in self.curves]

    def add_curve(self, curve: LearningCurve) -> None:
        """Add a fold on whose learner `start_training` has been called."""
        self.curves.append(curve)
        self._check_rounds = self._check_rounds or [curve.learner.INITIAL_ROUNDS]

    def train_folds(self, max_seconds: float | None) -> None:
        """Train the folds added so far until their mean loss stops improving.

        Training also stops at the learner's `MAX_ROUNDS`, or if training all `n_folds` folds to
        the next check is projected to exceed `max_seconds` of CPU time since this object was
        created. None means no time limit.
        """
        learner = self.curves[0].learner
        self.is_truncated = False
        # A rise in the mean of several folds is seldom noise, so half as many checks confirm it.
        max_stalled_checks = learner.MAX_CHECKS_WITHOUT_IMPROVEMENT
        if len(self.curves) > 1:
            max_stalled_checks = max(1, max_stalled_checks // 2)
        n_checks = min(self._best_check + max_stalled_checks + 1, len(self._check_rounds))
        while True:
            for curve in self.curves:
                self._extend_curve(curve, n_checks)
            losses = np.mean([curve.losses[:n_checks] for curve in self.curves], axis=0)
            losses[~np.isfinite(losses)] = np.inf
            self._best_check = int(losses.argmin())
            # The plateau starts at the first check within MIN_RELATIVE_IMPROVEMENT of the best.
            plateau_loss = losses[self._best_check] * (1 + MIN_RELATIVE_IMPROVEMENT)
            plateau_start = int(np.argmax(losses <= plateau_loss))
            last_rounds = self._check_rounds[n_checks - 1]
            next_rounds = max(last_rounds + 1, int(last_rounds * ROUND_GROWTH_FACTOR))
            is_warmed_up = last_rounds >= learner.WARM_UP_ROUNDS or len(self.curves) > 1
            is_stalled = is_warmed_up and n_checks > plateau_start + max_stalled_checks
            if is_stalled or next_rounds > learner.MAX_ROUNDS:
                return
            fold_seconds = (time.process_time() - self._start_time) / len(self.curves)
            if fold_seconds * self._n_folds * next_rounds / last_rounds > (max_seconds or math.inf):
                self.is_truncated = True
                return
            if n_checks == len(self._check_rounds):
                self._check_rounds.append(next_rounds)
            n_checks += 1

    def _extend_curve(self, curve: LearningCurve, n_checks: int) -> None:
        """Train the learner of `curve` until the curve has at least `n_checks` losses."""
        fold = curve.fold
        for rounds in self._check_rounds[len(curve.losses) : n_checks]:
            curve.learner.train_until(rounds)
            predictions = fold.predict_validation(curve.learner, rounds)
            curve.predictions[len(curve.losses)] = predictions
            while len(curve.predictions) > max(2, MAX_PREDICTION_ELEMENTS // predictions.size):
                del curve.predictions[min(curve.predictions.keys() - {self._best_check})]
            curve.losses.append(
                fold.proxy_loss.evaluate_predictions(predictions, fold.y_validation)
            )
