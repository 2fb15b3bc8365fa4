"""Inference of a dataset's schema: the column types, and which columns are unused."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from botpot.data import cells, columns
from botpot.data.columns import Form, convert_column, describe_first_cell, select_names
from botpot.data.formats import is_mostly_dates, is_mostly_numbers
from botpot.data.options import ColumnType
from botpot.exceptions import InputError

MIN_IDENTIFIER_ROWS = 20
"""With fewer rows, any column may have unique values by chance, so none is an identifier."""
MIN_IDENTIFIER_UNIQUE_FRACTION = 0.95
IDENTIFIER_REASON = "as identifiers"
"""The stored value of `Schema.unused` for an identifier column."""
MAX_LISTED_COLUMNS = 12
MAX_STORED_CATEGORIES = 100
_PLURALS = {"number": "numbers", "date": "dates", "category": "categories", "text": "free text"}

_ID_NAME = re.compile(
    r"(?i:^(unnamed: ?\d+|index|idx|rownames|row|no|nr|#|rowid)\.?$|(^|[ _.-])(id|key|uuid)$"
    r"|^(id|row)[ _.-]?(no|num|number)?$|^id[ _.-])|[a-z](Id|ID)$|^RowNumber$"
)


@dataclass(frozen=True)
class Schema:
    """The types and formats of a dataset's columns. The fields are keys of `schema.json`."""

    kinds: Mapping[str, ColumnType]
    """The type of each feature column, in input order."""
    forms: Mapping[str, Form] = field(default_factory=dict)
    """The format of each column that was parsed from strings."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """The reason that each unused column is excluded from the features."""
    header: Sequence[str] = ()
    """The names of all columns in the source, including the target."""
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The categories of each categorical column that has at most `MAX_STORED_CATEGORIES`."""

    @property
    def identifier_columns(self) -> list[str]:
        """The names of the columns that are excluded from the features as identifiers."""
        return [name for name, reason in self.unused.items() if reason == IDENTIFIER_REASON]

    def summarize_columns(self) -> dict[str, str]:
        """Return truncated lists of column names, keyed by headings such as "as numbers"."""
        names_by_heading: defaultdict[str, list[str]] = defaultdict(list)
        for name, column_type in self.kinds.items():
            if column_type != "unused":
                names_by_heading[f"as {_PLURALS[column_type]}"].append(name)
        for name, reason in self.unused.items():
            names_by_heading[f"left out, {reason}"].append(name)
        return {
            heading: ", ".join(names[:MAX_LISTED_COLUMNS])
            + f" and {len(names) - MAX_LISTED_COLUMNS:,} more" * (len(names) > MAX_LISTED_COLUMNS)
            for heading, names in names_by_heading.items()
        }


def infer_schema(
    frame: pd.DataFrame,
    column_formats: Mapping[str, Form],
    declared_types: Mapping[str, ColumnType],
    *,
    is_text_source: bool,
) -> tuple[pd.DataFrame, Schema, list[str]]:
    """Infer the column types and return the converted features, the schema and notes for the user.

    A column in `declared_types` keeps that type. Other columns are excluded if they are empty,
    constant or identifiers, unless no feature would remain.
    """
    column_types: dict[str, ColumnType] = {}
    used_formats, converted, unused, notes = {}, {}, {}, list[str]()
    for name, column in frame.items():
        column_type, column_format = declared_types.get(name), column_formats.get(name)
        if column_type == "unused":
            column_types[name], unused[name] = column_type, "as asked"
            continue
        if column_format and column_type not in ("category", "text"):
            column_type, column_format, column = _try_parse_column(
                column, column_type, column_format, is_text_source, notes
            )
        column_type = column_type or columns.infer_type_from_dtype(column)
        if column_format and (is_text_source or column_type in ("number", "date")):
            used_formats[name] = column_format
        values = converted[name] = convert_column(column, column_type, used_formats.get(name))
        if column_type == "number" and (inf_count := np.isnan(values).sum() - column.isna().sum()):
            notes.append(f'column "{name}" has {inf_count} infinite values, taken as missing')
        if name not in declared_types:
            column_type = "text" if column_type == "category" and _is_prose(values) else column_type
            if reason := _find_exclusion_reason(name, column_type, values):
                unused[name] = reason
            elif column_type == "category" and (pair := describe_similar_labels(values.unique())):
                notes.append(f'column "{name}" has both {pair}, taken as different')
        column_types[name] = column_type
    if len(unused) == len(column_types):
        unused = {name: reason for name, reason in unused.items() if name in declared_types}
    if len(unused) == len(column_types):
        raise InputError("the dataset has no feature column besides the target")
    column_types |= dict.fromkeys(unused, "unused")
    used = {name: values for name, values in converted.items() if name not in unused}
    features = pd.DataFrame(used, copy=False)
    categories = {}
    for name in select_names(column_types, "category"):
        if len(labels := features[name].unique()) <= MAX_STORED_CATEGORIES:
            categories[name] = labels.tolist()
    return features, Schema(column_types, used_formats, unused, levels=categories), notes


def describe_similar_labels(labels: Collection[str]) -> str | None:
    """Return text that quotes two labels differing only in case or a final full stop, or None.

    Such a pair may be two spellings of one label. Over 1,000 labels are not checked.
    """
    labels_by_key: dict[str, str] = {}
    for label in labels if len(labels) <= 1000 else ():
        if len(label) > 1 and (key := cells.fold_case(label)) in labels_by_key:
            return f'"{labels_by_key[key]}" and "{label}"'
        labels_by_key[cells.fold_case(label)] = label
    return None


def _try_parse_column(
    column: pd.Series,
    declared_type: ColumnType | None,
    column_format: Form,
    is_text_source: bool,
    notes: list[str],
) -> tuple[ColumnType, Form, pd.Series]:
    """Parse a column of strings as numbers or dates, and return its type, format and values.

    Without a `declared_type`, the column is returned unchanged as categorical if too many cells
    cannot be parsed: over 10%, or over 1% if it has at most 10 distinct parsed values.
    """
    text, name = cells.to_text(column), column.name
    fallback: tuple[ColumnType, Form, pd.Series] = "category", column_format, column
    decimal = column_format.decimal or "."
    numbers = None if declared_type == "date" else cells.parse_plain_numbers(text, decimal)
    if numbers is not None:
        # In a source with dtypes, integers stored as strings are labels, such as postcodes.
        if not (is_text_source or declared_type) and (numbers % 1 == 0).all():
            return fallback
        return "number", column_format, pd.Series(numbers, name=name)
    sample = cells.sample_cells(text)
    column_type = declared_type or ("date" if is_mostly_dates(sample) else "number")
    is_inferred_number = column_type == "number" and not declared_type
    if is_inferred_number and not is_mostly_numbers(sample, column_format.unit):
        return fallback
    try:
        values, unparsed = columns.parse_column(text, column_type, column_format)
    except InputError as error:
        if is_text_source or declared_type:
            raise
        notes.append(f"{error}. It is taken as categories; convert it with pandas.to_datetime")
        return fallback
    parsed = pd.Series(values, name=name)
    if not (declared_type or parsed.count()):
        return fallback
    if len(unparsed):
        unparsed_fraction = len(unparsed) / (parsed.count() + len(unparsed))
        example = describe_first_cell(unparsed)
        if not declared_type and unparsed_fraction > (0.1 if parsed.nunique() > 10 else 0.01):
            notes.append(f'column "{name}" is taken as categories, since it has {example}')
            return fallback
        notes.append(
            f'column "{name}" has {len(unparsed)} cell(s) that are not {column_type}s, such as'
            f" {example}; they are taken as missing"
        )
    if column_type == "date" and sample and not re.search(r"\d{4}", sample[0]):
        years = f"{parsed.min().year} to {parsed.max().year}"
        notes.append(
            f'column "{name}" has years of two digits, last in each date and taken as {years}'
        )
    return column_type, replace(column_format, lenient=bool(len(unparsed))), parsed


def _is_prose(values: Any) -> bool:
    """Return whether `values` has high cardinality and averages at least two words per cell."""
    sample = pd.Series(values[:: len(values) // 5000 + 1])
    sample = sample[sample != ""]
    return sample.nunique() > max(30, 0.3 * len(sample)) and sample.str.count(" ").mean() >= 1


def _find_exclusion_reason(name: str, column_type: ColumnType, values: Any) -> str | None:
    """Return the reason that a column is useless as a feature, or None if there is none."""
    missing = np.asarray(values == "" if column_type in ("category", "text") else pd.isna(values))
    if missing.all():
        return "empty"
    if not missing.any() and (values == values[0]).all():
        return "constant"
    # Unique integers can also be measurements, so `name` must look like an identifier's too.
    is_integer_id = column_type == "number" and _ID_NAME.search(name) and (values % 1 == 0).all()
    if len(values) >= MIN_IDENTIFIER_ROWS and (column_type == "category" or is_integer_id):
        min_unique = MIN_IDENTIFIER_UNIQUE_FRACTION * len(values)
        return IDENTIFIER_REASON if len(pd.unique(values)) >= min_unique else None
    return None
