"""The operators of AutoQTL (Freda et al., 2023), for genotypes coded as 0, 1 and 2.

Saved models import this module.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from botpot.pipelines.arrays import to_dense

ENCODINGS = {
    "Dominant": (1, 1, 0),
    "Recessive": (0, 1, 1),
    "Heterosis": (0, 1, 0),
    "UnderDominance": (2, 0, 1),
    "OverDominance": (1, 2, 0),
}
"""The new codes of genotypes 0, 1 and 2, by inheritance model."""


class GeneticEncoder(TransformerMixin, BaseEstimator):
    """Recode genotypes so that a linear model can fit a non-additive inheritance model.

    Values other than 0, 1 and 2 are unchanged.

    Parameters
    ----------
    inheritance
        A key of `ENCODINGS`.
    """

    def __init__(self, inheritance: str = "Dominant") -> None:
        self.inheritance = inheritance

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = to_dense(X)
        codes = np.array(ENCODINGS[self.inheritance], dtype=X.dtype)
        return np.select([genotype == X for genotype in range(3)], list(codes), X)


class EncodingFrequency(TransformerMixin, BaseEstimator):
    """Select the columns that have no rare value. `fit` raises `ValueError` if there are none.

    Parameters
    ----------
    threshold
        A column is kept if each of its values occurs in more than this fraction of the rows.
    """

    def __init__(self, threshold: float = 0.05) -> None:
        self.threshold = threshold

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        X = to_dense(X)
        min_counts = np.array([np.unique(column, return_counts=True)[1].min() for column in X.T])
        self.columns_ = np.flatnonzero(min_counts / len(X) > self.threshold)
        if not len(self.columns_):
            raise ValueError(f"every column has a value in at most {self.threshold:.0%} of rows")
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return to_dense(X)[:, self.columns_]
