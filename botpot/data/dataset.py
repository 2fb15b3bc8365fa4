"""The in-memory dataset: typed features, the target, the task and per-row metadata."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from botpot.data import target
from botpot.data.columns import ColumnFormats, select_names, to_frame
from botpot.data.formats import SourceFormat, infer_column_formats
from botpot.data.limits import check_size
from botpot.data.options import ColumnType, Task
from botpot.data.schema import Schema, infer_schema
from botpot.exceptions import InputError

__all__ = ["ROW_METADATA_FIELDS", "Dataset", "DatasetMetadata", "Task", "normalize_weights"]

ROW_METADATA_FIELDS = ("weights", "groups", "order")
"""The optional fields of `Dataset` that have one value per row."""
_ROW_FIELDS = ("y", *ROW_METADATA_FIELDS)
MAX_INDICATOR_COLUMNS = 32
"""The maximum number of indicator columns that `Aligned` produces for one input column."""


@dataclass(frozen=True, eq=False)
class DatasetMetadata:
    """The properties of a dataset that a search space may depend on."""

    y: np.ndarray
    """The targets of the training rows."""
    task: Task
    column_count: int
    """The number of feature columns before encoding."""
    get_column_widths: Callable[[], dict[str, int]] = dict
    """A function that returns the number of encoded columns by column name, 0 for an unused one."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """A validated dataset whose features have been converted to the types in `schema`."""

    X: pd.DataFrame
    y: np.ndarray
    task: Task
    schema: Schema
    weights: np.ndarray | None = None
    """Sample weights, scaled to a mean of 1."""
    groups: np.ndarray | None = None
    """An integer group identifier for each row."""
    order: np.ndarray | None = None
    """A number for each row that increases with time."""
    test_row_count: int = 0
    """The number of trailing rows that come from a test file. They are never used for fitting."""
    notes: tuple[str, ...] = ()
    """Messages for the user about the decisions made while loading the dataset."""

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        task: Task | None = None,
        *,
        column_types: Mapping[str, ColumnType] | None = None,
        column_formats: ColumnFormats | None = None,
        is_text_source: bool = False,
    ) -> Self:
        """Validate and convert raw features and targets.

        Parameters
        ----------
        X
            The features, as a DataFrame, an array or a sparse matrix.
        y
            The target of each row.
        task
            The task. It is inferred from `y` by default.
        column_types
            Types by column name. The types of other columns are inferred.
        column_formats
            The format of each string column. The formats are inferred by default.
        is_text_source
            Whether every cell was read as a string; see `SourceFormat.is_text_source`.

        Raises
        ------
        InputError
            If the size is out of range, `y` is invalid for the task, or no feature is usable.
        """
        check_size(*np.shape(X))
        frame, notes, column_types = to_frame(X), list[str](), column_types or {}
        if len(frame) < 2:
            raise InputError(f"too few rows with a target: n_samples={len(frame)}, minimum 2")
        targets, task = target.validate_target(target.to_array(pd.Series(y)), task, notes)
        if column_formats is None:
            column_formats = infer_column_formats(frame, SourceFormat(), column_types)
        features, schema, column_notes = infer_schema(
            frame, column_formats, column_types, is_text_source=is_text_source
        )
        return cls(X=features, y=targets, task=task, schema=schema, notes=(*notes, *column_notes))

    @property
    def trainable_indices(self) -> np.ndarray:
        """The indices of the rows that a final model may be fitted on: all but the test file's."""
        return np.arange(len(self.y) - self.test_row_count)

    def get_weights(self, indices: Any) -> np.ndarray | None:
        """Return the sample weights at `indices`, or None if the dataset is unweighted."""
        return None if self.weights is None else self.weights[indices]

    def get_metadata(self, indices: Any = slice(None)) -> DatasetMetadata:
        """Return the metadata of the rows at `indices`. Column widths are computed on demand."""
        get_widths = partial(self._compute_widths, indices)
        return DatasetMetadata(self.y[indices], self.task, self.X.shape[1], get_widths)

    def _compute_widths(self, indices: Any) -> dict[str, int]:
        widths = dict.fromkeys(self.schema.kinds, 1) | dict.fromkeys(self.schema.unused, 0)
        for name in select_names(self.schema.kinds, "category", "text"):
            if (category_count := self.X[name].iloc[indices].nunique()) > 2:
                widths[name] = min(MAX_INDICATOR_COLUMNS, category_count)
        return widths

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return a dataset of the rows at `indices`, none of which counts as a test-file row."""
        fields = {name: getattr(self, name) for name in _ROW_FIELDS}
        arrays = {name: array[indices] for name, array in fields.items() if array is not None}
        return replace(self, X=self.X.iloc[indices], test_row_count=0, **arrays)

    def is_close_to(self, other: Dataset) -> bool:
        """Return whether both datasets have the same columns and values.

        Numbers are compared with a relative tolerance of 1e-14, because text parsers differ in the
        last digit.
        """
        if list(self.X) != list(other.X) or self.test_row_count != other.test_row_count:
            return False
        if not all(_are_close(getattr(self, name), getattr(other, name)) for name in _ROW_FIELDS):
            return False
        return all(_are_close(self.X[name].to_numpy(), other.X[name].to_numpy()) for name in self.X)


def normalize_weights(weights: Any, description: str) -> np.ndarray:
    """Validate sample weights and scale them to a mean of 1. Errors call them `description`."""
    values = np.asarray(weights, dtype=np.float64)
    if values.ndim != 1 or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise InputError(
            f"{description} must be one finite, non-negative number per row, and not all zero"
        )
    return values / values.mean()


def _are_close(left: np.ndarray | None, right: np.ndarray | None) -> bool:
    if left is None or right is None or left.shape != right.shape:
        return left is right
    if left.dtype.kind in "iuf" and right.dtype.kind in "iuf":
        return np.allclose(left, right, rtol=1e-14, atol=0, equal_nan=True)
    return pd.Series(left).equals(pd.Series(right))
