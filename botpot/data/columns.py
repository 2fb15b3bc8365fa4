"""Conversion of raw columns to their column types, shared by training and prediction."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from pandas.api import types

from botpot.data import cells
from botpot.data.limits import check_size
from botpot.data.options import ColumnType, DateOrder, DecimalSeparator
from botpot.exceptions import InputError, build_unknown_name_error

FEATURE_TYPES: tuple[ColumnType, ...] = ("number", "date", "category", "text")
"""The types of the columns that are used as features."""
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("us")
# These are results of `pandas.api.types.infer_dtype`.
_NUMBER_DTYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DURATION_DTYPES = {"timedelta64", "timedelta"}
_DATE_DTYPES = {"datetime64", "datetime", "date"}


@dataclass(frozen=True)
class Form:
    """The format of a column that is parsed from strings. Saved models store this class."""

    decimal: DecimalSeparator | None = None
    """The decimal separator. If it is None, "." is assumed."""
    order: DateOrder | None = None
    """The order of the day and month in dates, or None if it is unknown."""
    lenient: bool = False
    """Whether a cell that cannot be parsed is a missing value instead of an error."""
    unit: str = ""
    """A suffix, such as "kg", to remove before parsing a number."""


ColumnFormats = Mapping[str, Form]


def to_frame(X: Any) -> pd.DataFrame:
    """Return `X` as a dense DataFrame with unique string column names.

    The columns of an array are named by position.
    """
    if scipy.sparse.issparse(X):
        check_size(*X.shape)
        X = X.toarray()
    frame = pd.DataFrame(X, copy=False)
    return frame.set_axis(deduplicate_names(map(str, frame.columns)), axis=1)


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Make `names` unique by adding a numeric suffix to duplicates, as pandas does.

    >>> deduplicate_names(["a", "a", "a.1", "a"])
    ['a', 'a.2', 'a.1', 'a.3']
    """
    names, counts = list(names), Counter[str]()
    reserved_names, unique_names = set(names), []
    for name in names:
        candidate = name
        while counts[name] and candidate in reserved_names:
            candidate = f"{name}.{counts[name]}"
            counts[name] += 1
        counts[name] = counts[name] or 1
        reserved_names.add(candidate)
        unique_names.append(candidate)
    return unique_names


def find_columns(
    requested: Iterable[str], available: Collection[str], location: str
) -> dict[str, str]:
    """Map each name in `requested` to a column name in `available`.

    A name without an exact match maps to the one column that differs only in case, spaces and
    punctuation. If there is not exactly one, the `InputError` names the source as `location`.
    """
    resolved = {name: name for name in requested}
    missing = [name for name in resolved if name not in available]
    similar: dict[str, list[str]] = {}
    for name in available if missing else ():
        if name not in resolved:
            similar.setdefault(cells.normalize_name(name), []).append(name)
    for name in missing:
        # Normalization removes the sign, so numeric names must match exactly: "-1" is not "1".
        key = cells.normalize_name(name)
        matches = [] if key.isdigit() else similar.pop(key, [])
        if len(matches) != 1:
            raise build_unknown_name_error("column", name, available, location)
        resolved[name] = matches[0]
    return resolved


def infer_type_from_dtype(column: pd.Series) -> ColumnType:
    """Return the column type implied by the data types of the values, without parsing strings."""
    dtype = types.infer_dtype(column, skipna=True)
    if dtype == "complex":
        # scikit-learn's estimator checks require this wording.
        raise InputError(f'Complex data not supported: column "{column.name}"')
    if dtype in _DATE_DTYPES:
        return "date"
    return "number" if dtype in _NUMBER_DTYPES | _DURATION_DTYPES else "category"


def select_names(column_types: Mapping[str, ColumnType], *selected_types: ColumnType) -> list[str]:
    """Return the names of the columns that have one of `selected_types`, in input order."""
    return [name for name, column_type in column_types.items() if column_type in selected_types]


def convert_columns(
    frame: pd.DataFrame,
    column_types: Mapping[str, ColumnType],
    column_formats: ColumnFormats | None = None,
) -> pd.DataFrame:
    """Return the used columns of `frame`, converted and in the order of `column_types`.

    The conversion is idempotent.
    """
    used_names = select_names(column_types, *FEATURE_TYPES)
    converted = {
        name: convert_column(frame[match], column_types[name], (column_formats or {}).get(name))
        for name, match in find_columns(used_names, frame.columns, "the data").items()
    }
    return pd.DataFrame(converted, copy=False)


def convert_column(column: pd.Series, column_type: ColumnType, column_format: Form | None) -> Any:
    """Convert `column` to an array of floats, UTC timestamps or strings, by its `column_type`.

    Durations become seconds. Labels are normalized only if there is a `column_format`.
    """
    if column_type in ("category", "text"):
        return _convert_labels(column, normalize=column_format is not None)
    actual_type = infer_type_from_dtype(column)
    if actual_type == "category":
        return _convert_strings(cells.to_text(column), column_type, column_format or Form())
    if actual_type != column_type and column.notna().any():
        raise InputError(f'column "{column.name}" should hold {column_type}s, not {actual_type}s')
    if column_type == "date":
        return pd.to_datetime(column, utc=True).dt.as_unit("us").array
    if types.infer_dtype(column) in _DURATION_DTYPES:
        column = pd.to_timedelta(column).dt.total_seconds()
    return _mask_overflow(column.to_numpy(dtype=np.float64, na_value=np.nan))


def convert_features(
    X: Any, column_types: Mapping[str, ColumnType], column_formats: ColumnFormats | None = None
) -> pd.DataFrame:
    """Apply `convert_columns` to a DataFrame by column name, or to an array by position."""
    frame = to_frame(X)
    if not hasattr(X, "columns"):
        if frame.shape[1] != len(column_types):
            raise InputError(f"X has {frame.shape[1]} columns, not {len(column_types)}")
        frame = frame.set_axis(list(column_types), axis=1)
    return convert_columns(frame, column_types, column_formats)


def convert_dates_to_days(
    frame: pd.DataFrame, column_types: Mapping[str, ColumnType]
) -> pd.DataFrame:
    """Return a shallow copy of `frame` with `to_epoch_days` applied to each date column."""
    frame = frame.copy(deep=False)
    for name in select_names(column_types, "date"):
        frame[name] = to_epoch_days(frame[name])
    return frame


def to_epoch_days(dates: pd.Series) -> np.ndarray:
    """Convert UTC timestamps to fractional days since 1970-01-01."""
    return ((dates - _EPOCH).dt.total_seconds() / 86400).to_numpy()


def parse_column(
    text: pd.Series, column_type: ColumnType, column_format: Form
) -> tuple[Any, pd.Series]:
    """Parse `text` as numbers or dates, and return the values and the invalid cells.

    Missing cells do not count as invalid.

    Raises
    ------
    InputError
        If the order of the day and month is inconsistent, or is ambiguous and not specified.
    """
    if column_type == "number":
        values = cells.parse_numbers(text, column_format.decimal or ".", column_format.unit)
    else:
        order = cells.detect_date_order(text)
        known_orders = {order, column_format.order} - {None, cells.Inconclusive.AMBIGUOUS}
        if order is cells.Inconclusive.CONFLICTING or len(known_orders) > 1:
            raise InputError(f'column "{text.name}" mixes day-first and month-first dates')
        if order is cells.Inconclusive.AMBIGUOUS and not column_format.order:
            raise InputError(
                f'column "{text.name}" has only ambiguous dates, such as'
                f' "{text.dropna().iloc[0]}"; give dates as day-first or month-first'
            )
        date_order: DateOrder | None = "day-first" if order == "day-first" else column_format.order
        values = cells.parse_dates(text, date_order)
    unparsed = text[pd.isna(values) & text.notna().to_numpy()]
    return values, unparsed[~cells.get_missing_mask(unparsed)] if len(unparsed) else unparsed


def describe_first_cell(text: pd.Series) -> str:
    """Return the first cell of `text`, quoted and truncated, and its row label, for a message."""
    return f'"{" ".join(text.iloc[0].split())[:40]}" in row {text.index[0]}'


def _convert_strings(text: pd.Series, column_type: ColumnType, column_format: Form) -> Any:
    """Parse `text`, raising `InputError` for an invalid cell unless the format is lenient."""
    values, unparsed = parse_column(text, column_type, column_format)
    if len(unparsed) and not column_format.lenient:
        raise InputError(
            f'column "{text.name}" should hold {column_type}s, but has'
            f" {describe_first_cell(unparsed)}; correct it or leave it empty"
        )
    return _mask_overflow(values) if column_type == "number" else values


def _mask_overflow(values: np.ndarray) -> np.ndarray:
    """Replace values outside the float32 range with NaN. Most learners treat them as infinite."""
    limit = float(np.finfo(np.float32).max)
    max_abs = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return values if max_abs <= limit else np.where(np.abs(values) > limit, np.nan, values)


def _convert_labels(column: pd.Series, *, normalize: bool) -> Any:
    """Convert `column` to a string array in which a missing value is ""."""
    try:
        codes, uniques = pd.factorize(column)
    except TypeError:  # The column holds unhashable values, such as lists.
        codes, uniques = pd.factorize(cells.to_text(column))
    values = uniques.tolist()
    # A missing value in a batch makes pandas cast 7 to 7.0, and both must give the same label.
    labels = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values]
    if normalize:
        labels = ["" if label == "None" else label for label in map(cells.normalize_label, labels)]
    if column.dtype == "string" and codes.min(initial=0) >= 0 and labels == values:
        return column.array.astype("string")
    return pd.array([*labels, ""], dtype="string").take(codes)
