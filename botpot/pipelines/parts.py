"""Meta-estimators and transformers that the built-in spaces need and scikit-learn lacks.

Saved models import this module.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, clone, is_classifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.utils.validation import validate_data

from botpot.pipelines.arrays import to_dense
from botpot.pipelines.sample_weights import fit_weighted


class Stacked(TransformerMixin, BaseEstimator):
    """A stacking transformer, which outputs a learner's predictions as features.

    A classifier outputs its class probabilities, if it has `predict_proba`. If it does not, or if
    `passthrough` is true, the first column is the index of the predicted class.

    Parameters
    ----------
    estimator
        The unfitted learner.
    passthrough
        Whether to append the input columns after the predictions.
    folds
        The number of folds with which `fit_transform` predicts out of fold. If 0, it returns
        in-sample predictions.
    """

    # Some saved models lack these attributes.
    passthrough, folds = True, 0

    def __init__(self, estimator: Any, passthrough: bool = True, folds: int = 0) -> None:
        self.estimator = estimator
        self.passthrough = passthrough
        self.folds = folds

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.estimator_ = clone(self.estimator).fit(to_dense(X), y)
        return self

    def fit_transform(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        self.fit(X := to_dense(X), y)
        if not self.folds:
            return self.transform(X)
        cv = KFold(self.folds, shuffle=True, random_state=0)
        return self._build_features(
            X, lambda method: cross_val_predict(self.estimator, X, y, cv=cv, method=method)
        )

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = to_dense(X)
        return self._build_features(X, lambda method: getattr(self.estimator_, method)(X))

    def _build_features(self, X: np.ndarray, call: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return the output matrix. `call` returns the predictions of the method that it names."""
        model = self.estimator_
        if is_classifier(model):
            predictions = [call("predict_proba")] if hasattr(model, "predict_proba") else []
            if self.passthrough or not predictions:
                predictions.insert(0, np.searchsorted(model.classes_, call("predict")))
        else:
            predictions = [call("predict")]
        # Stacking the transposed blocks gives a column-major result without a second copy.
        rows = [np.atleast_2d(block.T) for block in predictions + [X] * self.passthrough]
        return np.ascontiguousarray(np.vstack(rows, dtype=np.result_type(X.dtype, np.float32))).T


class AnyLabels(ClassifierMixin, BaseEstimator):
    """Encode arbitrary class labels for an `estimator` that requires the labels 0, 1, 2, ..."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Self:
        self.classes_, y_encoded = np.unique(y, return_inverse=True)
        self.estimator_ = fit_weighted(clone(self.estimator), X, y_encoded, sample_weight)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[self.estimator_.predict(X)]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        # The row sums of float32 probabilities differ from 1 by more than the metrics tolerate.
        probabilities = self.estimator_.predict_proba(X).astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)


class Smoothed(ClassifierMixin, BaseEstimator):
    """Mix the class prior into the probabilities of a forest `estimator`, so that none is zero.

    The prior has the weight of half a tree: ``0.5 / n_estimators``.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Self:
        self.estimator_ = fit_weighted(clone(self.estimator), X, y, sample_weight)
        self.classes_, counts = np.unique(y, return_counts=True)
        self.prior_ = counts / len(y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        prior_weight = 0.5 / self.estimator_.n_estimators
        return (1 - prior_weight) * self.estimator_.predict_proba(X) + prior_weight * self.prior_


class ZeroCount(TransformerMixin, BaseEstimator):
    """Prepend two columns: the number of zero values and of non-zero values in each row."""

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        validate_data(self, to_dense(X))
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = validate_data(self, to_dense(X), reset=False)
        nonzero_counts = np.count_nonzero(X, axis=1)
        return np.asfortranarray(np.column_stack([X.shape[1] - nonzero_counts, nonzero_counts, X]))


class OneHotFewValues(TransformerMixin, BaseEstimator):
    """One-hot encode the low-cardinality columns, and append the other columns unchanged.

    Parameters
    ----------
    minimum_fraction
        Values in less than this fraction of the rows are rare. If a column has any, they get one
        common indicator, which is also set for values that `fit` did not see.
    threshold
        The maximum number of distinct values in a column that is encoded.

    Attributes
    ----------
    levels_
        For the index of each encoded column, its frequent values and whether it has rare ones.
    """

    def __init__(self, minimum_fraction: float = 0.05, threshold: int = 10) -> None:
        self.minimum_fraction = minimum_fraction
        self.threshold = threshold

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        X = validate_data(self, to_dense(X))
        self.levels_ = {}
        for index, column in enumerate(X.T):
            categories, counts = np.unique(column, return_counts=True)
            if len(categories) <= self.threshold:
                is_frequent = counts >= self.minimum_fraction * len(X)
                self.levels_[index] = (categories[is_frequent], not is_frequent.all())
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        X = validate_data(self, to_dense(X), reset=False)
        blocks = []
        for index, (categories, has_rare) in self.levels_.items():
            indicators = X[:, [index]] == categories
            blocks += [indicators, ~indicators.any(axis=1)] if has_rare else [indicators]
        remainder = np.delete(X, list(self.levels_), axis=1)
        return np.asfortranarray(np.column_stack([*blocks, remainder]))
