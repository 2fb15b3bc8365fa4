"""Transformers of the `default` space, each of which bounds the number of columns that it adds.

Saved models import this module.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from botpot.pipelines.arrays import to_dense

MAX_SAMPLE_ROWS = 20_000
"""The maximum number of rows from which quantiles and correlations are estimated."""


def _sample_rows(array: np.ndarray) -> np.ndarray:
    """Return at most `MAX_SAMPLE_ROWS` evenly spaced rows of `array`."""
    return array[:: array.shape[0] // MAX_SAMPLE_ROWS + 1]


def _sample_features(X: np.ndarray) -> np.ndarray:
    """Return `_sample_rows` of `X`, as dense float64."""
    return np.asarray(to_dense(_sample_rows(X)), dtype=np.float64)


def _score_columns(X: np.ndarray, y: np.ndarray, task: str) -> np.ndarray:
    """Return each column's squared correlation with `y`, summed over class indicators if any."""
    X, y = _sample_features(X), _sample_rows(np.asarray(y))[:, None]
    Y = (y if task == "regression" else y == np.unique(y)).astype(np.float64)
    X, Y = ((matrix - matrix.mean(axis=0)) / (matrix.std(axis=0) + 1e-300) for matrix in (X, Y))
    return ((X.T @ Y / len(X)) ** 2).sum(axis=1)


class Squash(TransformerMixin, BaseEstimator):
    """Scale each column robustly, and soft-clip the result to the interval (-3, 3).

    With ``z = (x - median) / scale``, the output is ``z / sqrt(1 + (z / 3) ** 2)``. The scale is
    half the distance between the 10th and 90th percentiles. A constant column becomes 0.
    """

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        sample = _sample_features(X)
        low, q10, self.centre_, q90, high = np.quantile(sample, [0, 0.1, 0.5, 0.9, 1], axis=0)
        # If q10 equals q90, as for the indicator of a rare category, half the range is used.
        scale = np.where(q90 > q10, (q90 - q10) / 2, (high - low) / 2)
        self.factor_ = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        scaled = (to_dense(X) - self.centre_) * self.factor_
        return scaled / np.hypot(1, scaled / 3)


class Ramps(TransformerMixin, BaseEstimator):
    """Append a piecewise-linear encoding of each column that has more than two distinct values.

    Each quantile bin of a column adds the feature ``clip((x - start) / width, 0, 1) - 0.5``. A
    linear model of these features is a piecewise-linear function of each column.

    Parameters
    ----------
    bins
        The number of bins per column. It is reduced so that about `MAX_ADDED_COLUMNS` at most are
        added in total, and none is added if it is below 2. A column with at most ``1.5 * bins``
        distinct values uses those as its bin edges.

    Attributes
    ----------
    columns_, starts_, widths_
        The input column index, the lower edge and the width of each bin.
    """

    MAX_ADDED_COLUMNS = 600

    def __init__(self, bins: int = 8) -> None:
        self.bins = bins

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        X_sorted = np.sort(_sample_features(X), axis=0)
        columns = []
        intervals: list[tuple[float, float]] = []
        non_binary_columns = np.flatnonzero((np.diff(X_sorted, axis=0) > 0).sum(axis=0) > 1)
        bins = min(self.bins, self.MAX_ADDED_COLUMNS // max(1, len(non_binary_columns)))
        for column in non_binary_columns if bins > 1 else ():
            edges = np.unique(X_sorted[:, column])
            if len(edges) > 1.5 * bins:
                quantile_rows = np.linspace(0, len(X_sorted) - 1, bins + 1, dtype=int)
                edges = np.unique(X_sorted[quantile_rows, column])
            columns += [column] * (len(edges) - 1)
            intervals += zip(edges[:-1], np.diff(edges), strict=True)
        self.columns_ = np.array(columns, dtype=int)
        self.starts_, self.widths_ = np.reshape(intervals, (-1, 2)).T
        return self

    def encode_bins(self, X: np.ndarray) -> np.ndarray:
        """Return only the added columns for the dense matrix `X`."""
        return np.clip((X[:, self.columns_] - self.starts_) / self.widths_, 0, 1) - 0.5

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = to_dense(X)
        return np.hstack([X, self.encode_bins(X)])


class Pairs(TransformerMixin, BaseEstimator):
    """Append an interaction for each pair of the columns most correlated with the target.

    Parameters
    ----------
    columns
        The number of columns to pair.
    kind
        ``"product"`` for ``a * b``, including squares, or ``"ratio"`` for ``arctan2(a, b)``.
    task
        ``"regression"`` or ``"classification"``.
    """

    def __init__(self, columns: int = 8, kind: str = "product", task: str = "regression") -> None:
        self.columns = columns
        self.kind = kind
        self.task = task

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        selected = np.argsort(-_score_columns(X, y, self.task), kind="stable")[: self.columns]
        first, second = np.triu_indices(len(selected), k=int(self.kind == "ratio"))
        self.first_, self.second_ = selected[first], selected[second]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = to_dense(X)
        a, b = X[:, self.first_], X[:, self.second_]
        # For positive b, arctan2(a, b) is monotonic in a / b. Unlike a / b, it is finite at b = 0.
        return np.hstack([X, a * b if self.kind == "product" else np.arctan2(a, b)])


class Relevant(TransformerMixin, BaseEstimator):
    """Select the columns that are most correlated with the target.

    Parameters
    ----------
    share
        The fraction of columns to keep. At least two are kept, if there are two.
    task
        ``"regression"`` or ``"classification"``.
    """

    def __init__(self, share: float = 0.5, task: str = "regression") -> None:
        self.share = share
        self.task = task

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        count = max(2, round(self.share * X.shape[1]))
        self.columns_ = np.sort(np.argsort(-_score_columns(X, y, self.task), kind="stable")[:count])
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return to_dense(X)[:, self.columns_]
