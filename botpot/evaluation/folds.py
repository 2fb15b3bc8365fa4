"""Cross-validation folds, preprocessed once and reused by every pipeline."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from botpot.evaluation.cache import FoldFeatures
from botpot.evaluation.problem import Problem
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.pipelines.ensemble import pad_missing_classes

MIN_REGRESSION_ROWS = 20
"""Minimum number of training rows that subsampling keeps in a regression fold."""
MIN_ROWS_PER_CLASS = 2
"""Minimum number of training rows of each class that subsampling keeps."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedFold:
    """The preprocessed features, targets and sample weights of one fold."""

    train_indices: np.ndarray
    validation_indices: np.ndarray
    preprocessor: Any
    """The transformer, fitted on the fold's training rows, that produced `features`."""
    features: FoldFeatures
    y_train: np.ndarray
    y_validation: np.ndarray
    train_weights: np.ndarray | None
    proxy_loss: ProxyLoss
    """The problem's proxy loss, restricted to the validation rows."""
    cache_token: object = field(init=False, default_factory=object)
    """Identifies the fold in cache keys without holding a reference to its arrays."""

    def predict_validation(
        self, learner: Any, rounds: int, *, recompute: bool = False
    ) -> np.ndarray:
        """Return an iterative `learner`'s validation predictions, with a column for every class.

        `recompute` allows `rounds` to be lower than in an earlier call.
        """
        predict = learner.repredict_validation if recompute else learner.predict_validation
        return pad_missing_classes(predict(rounds), learner, self.proxy_loss.classes)


def prepare_fold(
    problem: Problem, train_indices: np.ndarray, validation_indices: np.ndarray
) -> PreparedFold:
    """Fit a preprocessor on the rows at `train_indices`, and transform both sets of rows."""
    X, y, preprocessor = problem.dataset.X, problem.dataset.y, problem.build_preprocessor()
    with warnings.catch_warnings(action="ignore"):
        X_train = preprocessor.fit_transform(X.iloc[train_indices], y[train_indices])
        X_validation = preprocessor.transform(X.iloc[validation_indices])
        features = FoldFeatures.from_matrices(X_train, X_validation)
    return PreparedFold(
        train_indices=train_indices,
        validation_indices=validation_indices,
        preprocessor=preprocessor,
        features=features,
        y_train=y[train_indices],
        y_validation=y[validation_indices],
        train_weights=problem.dataset.get_weights(train_indices),
        proxy_loss=problem.proxy_loss.select_rows(validation_indices),
    )


def subsample_fold(problem: Problem, fold: PreparedFold, fraction: float) -> PreparedFold:
    """Return `fold` with a random `fraction` of its training rows, stratified by class.

    Samples are nested: a larger `fraction` includes all rows of a smaller one. The validation rows
    and the fitted preprocessor are unchanged.
    """
    order = np.random.default_rng(problem.seed).permutation(len(fold.y_train))
    if problem.dataset.task == "regression":
        strata = [order]
        min_rows = MIN_REGRESSION_ROWS
    else:
        labels = fold.y_train[order]
        strata = [order[labels == label] for label in np.unique(labels)]
        min_rows = MIN_ROWS_PER_CLASS
    samples = [rows[: max(min_rows, round(fraction * len(rows)))] for rows in strata]
    sample = np.sort(np.concatenate(samples))
    X_train = np.asfortranarray(fold.features.train[sample])
    return replace(
        fold,
        train_indices=fold.train_indices[sample],
        features=FoldFeatures.from_matrices(X_train, fold.features.validation),
        y_train=fold.y_train[sample],
        train_weights=problem.dataset.get_weights(fold.train_indices[sample]),
    )
