"""Inference of the decimal separator, date order and unit of each column of strings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from botpot.data import cells
from botpot.data.cells import Inconclusive
from botpot.data.columns import ColumnFormats, Form, describe_first_cell, infer_type_from_dtype
from botpot.data.options import ColumnType, FileOptions
from botpot.exceptions import InputError

MIN_UNIT_VALUES = 11
"""The number of distinct values that a column needs for its suffix to count as a unit."""
_NUMBER_WITH_UNIT = re.compile(r"\s*-?\d[\d.,]* ?((?:[^\W\d]|°)[\w°/]{0,7})\s*")


@dataclass(frozen=True)
class SourceFormat:
    """The properties of a source that affect how the formats of its columns are inferred."""

    options: FileOptions = field(default_factory=FileOptions)
    delimiter: str | None = None
    """The delimiter that the source was parsed with, or None if its columns have dtypes."""

    @property
    def is_text_source(self) -> bool:
        """Whether every cell was read as a string, as from a CSV file or a workbook.

        In other sources, such as DataFrames, integers stored as strings are treated as labels.
        """
        return self.delimiter is not None


def infer_column_formats(
    frame: pd.DataFrame,
    source_format: SourceFormat,
    column_types: Mapping[str, ColumnType],
    previous_formats: ColumnFormats | None = None,
) -> dict[str, Form]:
    """Return the format of each column of strings in `frame`.

    The decimal separator and date order come from the first of these that determines them: the
    column's cells, `source_format.options`, the other columns, and `previous_formats`.

    Parameters
    ----------
    column_types
        The column types that are already known.
    previous_formats
        The formats from training or from earlier blocks of the file. If they are supplied, units
        are copied from them instead of inferred.
    """
    texts = {name: cells.to_text(column) for name, column in frame.items() if _is_text(column)}
    defaults = {name: (previous_formats or {}).get(name, Form()) for name in texts}
    date_texts, number_texts, units = {}, {}, {}
    for name, text in texts.items():
        sample, column_type = cells.sample_cells(text), column_types.get(name)
        if column_type == "date" or (column_type is None and is_mostly_dates(sample)):
            date_texts[name] = text
        elif column_type in (None, "number"):
            units[name] = _detect_unit(sample) if previous_formats is None else defaults[name].unit
            if is_mostly_numbers(sample, units[name]):
                number_texts[name] = text
    decimals = _infer_decimals(number_texts, units, source_format, defaults)
    orders = _infer_date_orders(date_texts, source_format, defaults)
    return {
        name: Form(decimals.get(name), orders.get(name), default.lenient, units.get(name, ""))
        for name, default in defaults.items()
    }


def is_mostly_dates(sample: list[str]) -> bool:
    """Return whether more than half of a subsample of the cells look like dates."""
    return sum(map(cells.is_date, sample[::4])) > len(sample[::4]) / 2


def is_mostly_numbers(sample: list[str], unit: str = "") -> bool:
    """Return whether at least half of a subsample of the cells are numbers, ignoring `unit`."""
    subset = [cell.strip().removesuffix(unit) for cell in sample[:: len(sample) // 20 + 1]]
    return sum(bool(cells.find_decimal_separators(cell)) for cell in subset) >= len(subset) / 2


def _is_text(column: pd.Series) -> bool:
    if column.dtype == object:
        return infer_type_from_dtype(column) == "category"
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return not is_categorical and pd.api.types.is_string_dtype(column)


def _detect_unit(sample: list[str]) -> str:
    """Return the suffix, such as "kg", that follows the number in every cell, or "".

    A sample with few distinct values has no unit, since it may be categorical.
    """
    uniques = set(sample)
    if len(uniques) < MIN_UNIT_VALUES or not _NUMBER_WITH_UNIT.fullmatch(sample[0]):
        return ""
    units = {match[1] if (match := _NUMBER_WITH_UNIT.fullmatch(cell)) else "" for cell in uniques}
    return units.pop() if len(units) == 1 else ""


def _infer_decimals(
    texts: Mapping[str, pd.Series],
    units: Mapping[str, str],
    source_format: SourceFormat,
    defaults: ColumnFormats,
) -> dict[str, Any]:
    """Return the decimal separator of each numeric column, or None where it is undetermined."""
    comma_columns = {name for name, text in texts.items() if cells.contains_substring(text, ",")}
    hints = {source_format.options.decimal, *(defaults[name].decimal for name in texts)}
    if not (comma_columns or "," in hints or source_format.delimiter == ";"):
        return {name: defaults[name].decimal for name in texts}
    punctuated = {name: text[text.str.contains("[.,]")] for name, text in texts.items()}
    detected = {
        name: _detect_decimal(cells.sample_cells(text), units[name])
        for name, text in punctuated.items()
    }
    consensus, decimals = _find_consensus(detected.values()), {}
    for name in texts:
        # In a comma-delimited or typed source, a column without commas does not inherit a decimal
        # comma: "1,2" in another column must not turn 1.125 into 1125.
        assume_point = source_format.delimiter in (",", None) and name not in comma_columns
        inherited = None if assume_point and consensus == "," else consensus
        decimal = _find_consensus([detected[name]]) or source_format.options.decimal or inherited
        decimals[name] = decimal or (None if assume_point else defaults[name].decimal)
        is_ambiguous = detected[name] is Inconclusive.AMBIGUOUS and not decimals[name]
        may_use_comma = name in comma_columns or source_format.delimiter == ";"
        if is_ambiguous and may_use_comma and source_format.is_text_source:
            raise InputError(
                f'column "{name}" has an ambiguous decimal separator, as in'
                f' {describe_first_cell(punctuated[name])}; give decimal as "." or ","'
            )
    return decimals


def _detect_decimal(sample: list[str], unit: str) -> str | Inconclusive | None:
    """Return the decimal separator that the majority of the unambiguous cells require.

    The result is `AMBIGUOUS` if every number parses with both, like "1,234", and None if there is
    no number.
    """
    votes = [cells.find_decimal_separators(cell.strip().removesuffix(unit)) for cell in sample]
    if "." in votes or "," in votes:
        return max(".,", key=votes.count)
    return Inconclusive.AMBIGUOUS if ".," in votes else None


def _infer_date_orders(
    texts: Mapping[str, pd.Series], source_format: SourceFormat, defaults: ColumnFormats
) -> dict[str, Any]:
    """Return the date order of each date column, or None where it is undetermined."""
    detected = {name: cells.detect_date_order(text) for name, text in texts.items()}
    fallback = source_format.options.dates or _find_consensus(detected.values())
    return {
        name: _find_consensus([order]) or fallback or defaults[name].order
        for name, order in detected.items()
    }


def _find_consensus(results: Iterable[str | Inconclusive | None]) -> str | None:
    """Return the value that all conclusive `results` agree on, or None if there is none."""
    conclusive = {result for result in results if isinstance(result, str)}
    return conclusive.pop() if len(conclusive) == 1 else None
