"""Detection of target leakage: features that determine the target almost exactly.

Such a feature is often recorded after the target, and so is unavailable at prediction time.
"""

import numpy as np
import pandas as pd

from botpot.data.dataset import Dataset

MAX_SAMPLE_ROWS = 2000
MIN_ROWS = 50
MAX_CHECKED_COLUMNS = 1000
MAX_SUM_TERMS = 100
MAX_UNEXPLAINED_FRACTION = 0.005
"""A leak is reported if less than this fraction of the target's variation is unexplained."""
_ADVICE = "if it is not known when predicting, drop it"


def find_leaks(dataset: Dataset, row_indices: np.ndarray) -> list[str]:
    """Return up to five notes on likely target leakage in a sample of `row_indices`.

    Each column is tested alone. If none determines a regression target, the target is tested for
    being a signed sum of numeric columns.
    """
    if len(row_indices) < MIN_ROWS:
        return []
    row_indices = np.random.default_rng(0).permutation(row_indices)[:MAX_SAMPLE_ROWS]
    X, y = dataset.X.iloc[row_indices, :MAX_CHECKED_COLUMNS], dataset.y[row_indices]
    notes = [
        f'column "{name}" alone determines the target; {_ADVICE}'
        for name, column in X.items()
        if _estimate_noise(column, y, dataset.task == "classification") < MAX_UNEXPLAINED_FRACTION
    ]
    X_numeric = X.select_dtypes("number")
    max_terms = min(MAX_SUM_TERMS, len(y) / 10)
    if not notes and dataset.task == "regression" and 2 <= X_numeric.shape[1] <= max_terms:
        notes += _find_sum_leak(X_numeric.fillna(X_numeric.median()).fillna(0), y)
    return notes[:5]


def _estimate_noise(column: pd.Series, y: np.ndarray, is_classification: bool) -> float:
    """Estimate the fraction of the variation in `y` that `column` does not explain.

    The rows are sorted by `column`. The estimate is the mean distance between the targets of
    adjacent rows, divided by that of random pairs. The distance is the squared difference for
    regression and the 0-1 loss for classification. If most adjacent rows are tied in `column`,
    only tied pairs are used. The result is 1 if `y` varies too little for an estimate.
    """
    ranks = column.factorize(sort=True)[0]
    order = np.argsort(ranks, kind="stable")
    y_previous, y_next, is_tied = y[order[:-1]], y[order[1:]], np.diff(ranks[order]) == 0
    if is_mostly_tied := is_tied.mean() > 0.5:
        y_previous, y_next = y_previous[is_tied], y_next[is_tied]
    if not is_classification:
        return np.mean((y_next - y_previous) ** 2) / (2 * y_next.var()) if y_next.var() else 1.0
    class_counts = np.unique(y_next, return_counts=True)[1]
    if len(y_next) - class_counts.max() < 10:
        return 1.0
    # Even a column that separates the classes perfectly has a change at each class boundary.
    boundary_count = 0 if is_mostly_tied else len(class_counts) - 1
    change_count = np.count_nonzero(y_next != y_previous) - boundary_count
    return change_count / (len(y_next) - (class_counts**2).sum() / len(y_next))


def _find_sum_leak(frame: pd.DataFrame, y: np.ndarray) -> list[str]:
    """Return a note if `y` is nearly a signed sum of the columns of `frame`, else an empty list.

    The signs are least-squares coefficients, rounded to -1, 0 or 1.
    """
    X, y = frame.to_numpy() - frame.to_numpy().mean(axis=0), y - y.mean()
    scales = np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    slopes = np.linalg.lstsq(X / scales, y)[0] / scales
    signs = np.clip(slopes.round(), -1, 1) * (np.abs(slopes) * scales > 0.01 * y.std())
    unexplained_fraction = np.var(y - X @ signs) / (y.var() or np.nan)
    # Large terms that cancel, such as a total minus its other components, indicate a leak even if
    # the fit is inexact, so they get a looser threshold.
    has_cancellation = (np.abs(signs) * scales).max() > 2 * y.std()
    threshold = 1 / 3 if has_cancellation else MAX_UNEXPLAINED_FRACTION
    if np.count_nonzero(signs) < 2 or not unexplained_fraction < threshold:
        return []
    terms = sorted(zip(signs, frame.columns, strict=True), key=lambda term: -term[0])
    formula = " ".join(f'{"+" if sign > 0 else "-"} "{name}"' for sign, name in terms if sign)
    formula = formula.removeprefix("+ ")
    return [f"the target is nearly {formula}; drop any not known when predicting"]
