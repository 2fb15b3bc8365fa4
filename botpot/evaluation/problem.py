"""The dataset, splits, metric, search space and seed that determine a pipeline's loss."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor

from botpot.data.aligned import Aligned
from botpot.data.dataset import Dataset
from botpot.data.encoding import Encoding
from botpot.data.preparation import Preparation
from botpot.data.splits import Splits, Splitting
from botpot.evaluation.metrics import Scorer
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.pipelines.builder import assemble_pipeline, build_node, prepend_preprocessor
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.sample_weights import fit_weighted
from botpot.pipelines.space import Space

REFIT_TIME_MARGIN = 1.2
"""The factor by which the estimated time of a refit is increased, as a safety margin."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """Everything needed to build, fit and score pipelines for one dataset and seed."""

    dataset: Dataset
    splits: Splits
    splitting: Splitting | None = None
    """The settings that reproduce `splits`. None if there are none, as for a user's splitter."""
    metric: str = ""
    """The canonical name of the metric that `scorer` computes."""
    scorer: Scorer
    objectives: Sequence[str | Scorer] = ()
    """The secondary objectives: scorers, and names from `BUILT_IN_OBJECTIVES`."""
    proxy_loss: ProxyLoss
    space: Space
    initial_pipelines: Sequence[Pipeline] = ()
    """Pipelines supplied by the user, which every method evaluates first."""
    seed: int

    def build_preprocessor(self) -> Any:
        """Return an unfitted transformer from raw columns to the features that `space` expects."""
        column_types, formats = self.dataset.schema.kinds, self.dataset.schema.forms or None
        if self.space.widths:
            return Aligned(column_types, self.space.widths, formats)
        if self.space.encodes:
            return Encoding(column_types, self.dataset.task, formats)
        return Preparation(column_types, forms=formats)

    def build_estimator(self, pipeline: Pipeline) -> Any:
        """Return an unfitted scikit-learn pipeline that takes preprocessed features."""
        return assemble_pipeline(pipeline, lambda i: build_node(pipeline, i, self.space, self.seed))

    def build_model(self, pipeline: Pipeline) -> Any:
        """Return an unfitted scikit-learn pipeline that takes raw columns."""
        return prepend_preprocessor(self.build_preprocessor(), self.build_estimator(pipeline))

    def fit_model(self, model: Any, indices: np.ndarray) -> Any:
        """Fit `model` on the raw rows at `indices`, with their sample weights, and return it."""
        dataset = self.dataset
        X, y = dataset.X.iloc[indices], dataset.y[indices]
        return fit_weighted(model, X, y, dataset.get_weights(indices))

    def compute_loss(self, model: Any, indices: np.ndarray, X: Any = None) -> float:
        """Return the loss of the fitted `model` on the rows at `indices`.

        `X` is the model's input for those rows. It defaults to their raw columns.
        """
        X = self.dataset.X.iloc[indices] if X is None else X
        score = self.scorer(model, X, self.dataset.y[indices], **self.get_scorer_kwargs(indices))
        return -float(score)

    def get_scorer_kwargs(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the `sample_weight` argument for the rows at `indices`, if they have weights."""
        weights = self.dataset.weights
        return {} if weights is None else {"sample_weight": weights[indices]}

    def estimate_refit_seconds(self, cost: float) -> float:
        """Estimate the time of one fit on all rows from `cost`, the cross-validation CPU seconds.

        The estimate is linear in the number of training rows, times `REFIT_TIME_MARGIN`.
        """
        n_train_rows = sum(len(train) for train, _ in self.splits.folds)
        return REFIT_TIME_MARGIN * cost * len(self.dataset.y) / n_train_rows

    def compute_baseline_loss(self, train_indices: np.ndarray, test_indices: np.ndarray) -> float:
        """Return the loss of predicting the training rows' mean target or class frequencies."""
        dummy = DummyRegressor() if self.dataset.task == "regression" else DummyClassifier()
        with warnings.catch_warnings(action="ignore"):
            return self.compute_loss(self.fit_model(dummy, train_indices), test_indices)
