"""A fast, continuous loss on predictions, for early stopping and ensemble selection.

For mean squared error, mean absolute error and log loss it equals the metric. Any other metric is
approximated by the most similar of those three.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from botpot.data.dataset import Dataset

_ABSOLUTE_METRICS = (
    "mean_absolute_error",
    "median_absolute_error",
    "mean_absolute_percentage_error",
)
EXACT_METRICS = ("mean_squared_error", "mean_absolute_error", "log_loss")
"""The metrics that the proxy loss computes exactly."""


@dataclass(frozen=True, eq=False)
class ProxyLoss:
    """Squared error, absolute error or log loss, averaged over a fixed set of rows.

    The loss is computed from one *loss input* per row: the residual for regression, and the
    predicted probability of the true class for classification. The loss inputs of a weighted mean
    of predictions are the same weighted mean of their loss inputs, so an ensemble can be scored
    without the predictions themselves.
    """

    loss_type: Literal["squared", "absolute", "log"]
    is_metric: bool
    """Whether this loss equals the problem's metric."""
    classes: np.ndarray | None = None
    """The sorted class labels, or None for regression."""
    sample_weight: np.ndarray | None = None
    """The weight of each row that the loss applies to, or None for equal weights."""

    @classmethod
    def from_metric(cls, metric: str, dataset: Dataset) -> Self:
        """Return the proxy for the canonical metric name `metric`, on all rows of `dataset`."""
        if dataset.task == "classification":
            return cls("log", metric == "log_loss", np.unique(dataset.y), dataset.weights)
        loss_type: Any = "absolute" if metric in _ABSOLUTE_METRICS else "squared"
        return cls(loss_type, metric in EXACT_METRICS, None, dataset.weights)

    def select_rows(self, rows: Any) -> Self:
        """Return the loss restricted to `rows`: an index array, a boolean mask or a slice."""
        if self.sample_weight is None:
            return self
        return replace(self, sample_weight=self.sample_weight[rows])

    def compute_inputs(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each row's loss input: its residual or its true-class probability."""
        if self.classes is None:
            return predictions - y
        return predictions[np.arange(len(y)), np.searchsorted(self.classes, y)]

    def compute_row_losses(self, loss_inputs: np.ndarray) -> np.ndarray:
        """Return the unweighted loss for each element of `loss_inputs`."""
        if self.loss_type == "log":
            return -np.log(np.maximum(loss_inputs, np.finfo(np.float64).eps))
        return np.abs(loss_inputs) if self.loss_type == "absolute" else loss_inputs**2

    def average_rows(self, values: np.ndarray) -> Any:
        """Return the weighted mean of `values` over the last axis, which indexes the rows."""
        if self.sample_weight is None:
            return values.mean(axis=-1)
        return values @ self.sample_weight / self.sample_weight.sum()

    def compute_loss(self, loss_inputs: np.ndarray) -> Any:
        """Return the weighted mean loss over the last axis of `loss_inputs`."""
        return self.average_rows(self.compute_row_losses(loss_inputs))

    def evaluate_predictions(self, predictions: np.ndarray, y: np.ndarray) -> float:
        """Return the weighted mean loss of one model's `predictions` for the targets `y`."""
        return float(self.compute_loss(self.compute_inputs(predictions, y)))
