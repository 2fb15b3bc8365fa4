"""Parsing and validation of the target column, and inference of the task."""

import numpy as np
import pandas as pd

from botpot.data import cells
from botpot.data.columns import Form, describe_first_cell, infer_type_from_dtype, parse_column
from botpot.data.limits import MAX_CLASSES
from botpot.data.options import Task
from botpot.data.schema import describe_similar_labels
from botpot.exceptions import InputError

MAX_LABEL_LENGTH = 1000
MAX_INFERRED_CLASSES = 10
"""An integer target with more distinct values than this is inferred to be a regression target."""


def parse_target(text: pd.Series, column_format: Form) -> pd.Series:
    """Parse a target of strings as numbers, booleans or labels, with NaN for missing values.

    Raises
    ------
    InputError
        If the target is continuous except for a few distinct non-numeric values.
    """
    numbers, unparsed = parse_column(text, "number", column_format)
    uniques = pd.unique(numbers[~np.isnan(numbers)])
    is_continuous = len(uniques) > MAX_INFERRED_CLASSES or not is_discrete(uniques)
    if is_continuous and unparsed.nunique() < len(uniques) / 10 + 1:
        if len(unparsed):
            raise InputError(
                f"the target is numeric except for text such as {describe_first_cell(unparsed)};"
                " correct those cells or leave them empty"
            )
        return pd.Series(numbers, text.index)
    labels = parse_labels(text)
    if labels.dropna().str.lower().isin(["true", "false"]).all():
        return labels.str.lower().map({"true": True, "false": False})
    # Among a few distinct integers, "-" or "unknown" is likely a class, not a missing value.
    has_text_labels = (labels.notna() & (labels != "None") & np.isnan(numbers)).any()
    return labels if has_text_labels else pd.Series(numbers, text.index)


def parse_labels(text: pd.Series) -> pd.Series:
    """Return normalized class labels, with NaN for missing values. "None" is a valid label."""
    labels = {cell: cells.normalize_label(cell) or None for cell in text.dropna().unique()}
    return text.map(labels).astype("str")


def to_array(target: pd.Series) -> np.ndarray:
    """Convert a target of any pandas dtype to numbers, booleans or fixed-width strings.

    Durations are converted to seconds.
    """
    if not (isinstance(target.dtype, np.dtype) and target.dtype.kind in "biuf"):
        target = target.astype(object).infer_objects()
    if target.dtype.kind in "biu":
        return target.to_numpy()
    if infer_type_from_dtype(target) == "number":
        is_duration = target.dtype.kind == "m"
        return (target.dt.total_seconds() if is_duration else target).to_numpy(dtype=np.float64)
    if (max_length := cells.to_text(target).str.len().max()) > MAX_LABEL_LENGTH:
        limit = f"at most {MAX_LABEL_LENGTH:,} characters"
        raise InputError(f"target labels must have {limit}, not {max_length:,}")
    return target.to_numpy().astype(str)


def validate_target(y: np.ndarray, task: Task | None, notes: list[str]) -> tuple[np.ndarray, Task]:
    """Validate `y` for `task`, which is inferred if it is None, and return both.

    A regression target is converted to floats. Messages for the user are appended to `notes`.
    """
    if task is None:
        unique_count = len(pd.unique(y))
        is_categorical = unique_count <= MAX_INFERRED_CLASSES and is_discrete(y)
        task = "classification" if is_categorical or y.dtype.kind == "U" else "regression"
        if y.dtype.kind in "iuf" and is_discrete(y) and unique_count > 2:
            interpretation = "classes" if is_categorical else "continuous"
            alternative_task = "regression" if is_categorical else "classification"
            notes.append(
                f"the target has {unique_count:,} whole-number values, taken as {interpretation};"
                f" set the task to {alternative_task} if they are not"
            )
    if task == "regression":
        return _to_finite_floats(y), task
    if not is_discrete(y):
        raise InputError(
            "the target is continuous, but classification needs labels; use regression"
        )
    labels = np.unique(y)
    if len(labels) == 1:
        raise InputError(f'the target has only one class, "{labels[0]}"')
    if len(labels) > MAX_CLASSES:
        raise InputError(f"the target has {len(labels):,} classes; the limit is {MAX_CLASSES:,}")
    if y.dtype.kind == "U" and (similar_labels := describe_similar_labels(labels.tolist())):
        notes.append(f"the target has both {similar_labels}, taken as different classes")
    return y, task


def is_discrete(values: np.ndarray) -> bool:
    """Return whether `values` has a non-float dtype or contains only finite integers."""
    return values.dtype.kind != "f" or bool(np.all(np.isfinite(values)) and np.all(values % 1 == 0))


def _to_finite_floats(y: np.ndarray) -> np.ndarray:
    try:
        values = y.astype(np.float64)
    except ValueError as error:
        raise InputError(f"regression needs a numeric target: {error}") from error
    if not np.isfinite(values).all():
        raise InputError("the target contains infinity; correct those cells or leave them empty")
    return values
