"""Transformers for symbolic regression, and formatting of a fitted model as a formula.

A *term* is the text of the expression that one column holds. Saved models import this module.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import StandardScaler

from botpot.data.aligned import Aligned
from botpot.pipelines.arrays import to_dense


@dataclass(frozen=True)
class _Function:
    apply: Callable[[np.ndarray], np.ndarray]
    template: str
    """The format string of an output term."""
    separator: str | None = None
    """The text between the input terms of a row-wise reduction. None if it is element-wise."""


def _skip_zeros(function: np.ufunc) -> Callable[[np.ndarray], np.ndarray]:
    """Return a version of `function` that maps 0 to 0."""
    return lambda X: function(X, out=np.zeros_like(X), where=X != 0)


FUNCTIONS = {
    "Add": _Function(lambda X: X.sum(axis=1), "({})", " + "),
    "Multiply": _Function(lambda X: X.prod(axis=1), "({})", " * "),
    "Minimum": _Function(lambda X: X.min(axis=1), "min({})", ", "),
    "Maximum": _Function(lambda X: X.max(axis=1), "max({})", ", "),
    "Negate": _Function(np.negative, "(-{})"),
    "Reciprocal": _Function(_skip_zeros(np.reciprocal), "(1 / {})"),
    "Square": _Function(np.square, "({} ** 2)"),
    "Root": _Function(lambda X: np.sqrt(np.abs(X)), "sqrt(abs({}))"),
    "Log": _Function(lambda X: _skip_zeros(np.log)(np.abs(X)), "log(abs({}))"),
    "Positive": _Function(lambda X: (X > 0).astype(X.dtype), "(1 * ({} > 0))"),
}


class _Stateless(TransformerMixin, BaseEstimator):
    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        self.n_features_in_ = X.shape[1]
        return self


class Take(_Stateless):
    """Select the columns whose indices are in `columns`."""

    def __init__(self, columns: Sequence[int] = ()) -> None:
        self.columns = columns

    def transform(self, X: np.ndarray) -> np.ndarray:
        return X[:, list(self.columns)]

    def format_terms(self, terms: list[str]) -> list[str]:
        """Return the terms of the output columns, given the `terms` of the input columns."""
        return [terms[index] for index in self.columns]


class Arithmetic(_Stateless):
    """Apply `function`, a key of `FUNCTIONS`. The reciprocal and the logarithm of 0 are 0."""

    def __init__(self, function: str = "Add") -> None:
        self.function = function

    def transform(self, X: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.function].apply(to_dense(X)).reshape(X.shape[0], -1)

    def format_terms(self, terms: list[str]) -> list[str]:
        """Return the terms of the output columns, given the `terms` of the input columns."""
        function = FUNCTIONS[self.function]
        if function.separator is None:
            return [function.template.format(term) for term in terms]
        return [function.template.format(function.separator.join(terms))] if terms[1:] else terms


def format_formula(model: Any) -> str | None:
    """Return a fitted model as a formula of the raw columns, or None if a step has no formula.

    For two classes, the formula is the log-odds of the second. For more, it has a line with the
    logit of each class.
    """
    if not (isinstance(model, Pipeline) and isinstance(model[0], Aligned)):
        return None
    if (terms := _transform_terms(model[1:-1], model[0].format_terms())) is None:
        return None
    root, means, scales = model[-1], np.zeros(len(terms)), np.ones(len(terms))
    if isinstance(root, Pipeline) and len(root) == 2 and isinstance(root[0], StandardScaler):
        root, means, scales = root[1], root[0].mean_, root[0].scale_
    if not isinstance(root, LinearRegression | LogisticRegression):
        return None
    # The scaler is absorbed into the coefficients and intercepts, so they apply to unscaled terms.
    coefficients = np.atleast_2d(root.coef_) / scales
    outputs = zip(coefficients, root.intercept_ - coefficients @ means, strict=True)
    sums = [_format_sum(terms, *output) for output in outputs]
    if isinstance(root, LinearRegression):
        return sums[0]
    link, labels = "logit" if sums[1:] else "log-odds", root.classes_[-len(sums) :].tolist()
    return "\n".join(f"{link}({c!r}) = {text}" for c, text in zip(labels, sums, strict=True))


def _transform_terms(step: Any, terms: list[str] | None) -> list[str] | None:
    """Return the output terms of `step` for the input `terms`, or None if it has no formula."""
    if terms is None:
        return None
    if isinstance(step, Pipeline):
        for _, substep in step.steps:
            terms = _transform_terms(substep, terms)
        return terms
    if isinstance(step, FeatureUnion):
        branches = [_transform_terms(substep, terms) for _, substep in step.transformer_list]
        return None if None in branches else [term for branch in branches for term in branch or ()]
    return step.format_terms(terms) if isinstance(step, Take | Arithmetic) else None


def _format_sum(terms: list[str], coefficients: np.ndarray, intercept: float) -> str:
    pairs = zip(coefficients, terms, strict=True)
    return f"{intercept:.5g}" + "".join(f" {'+-'[int(c < 0)]} {abs(c):.5g} * {t}" for c, t in pairs)
