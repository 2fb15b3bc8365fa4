"""Conversion of rows that are already split into cells to a block of string columns."""

from collections.abc import Iterable, Sequence

import pandas as pd

from botpot.data import cells
from botpot.exceptions import InputError


def build_block(
    rows: Iterable[Sequence[str | None]], column_count: int, notes: list[str]
) -> pd.DataFrame:
    """Return `rows` as a DataFrame without the empty rows, which are reported in `notes`.

    A row is empty if it has only None and whitespace. "" is an explicit missing value, as is an
    empty cell in a dataset with one column.
    """
    data_rows, empty_count = [], 0
    for row in rows:
        is_single_cell = len(row) == column_count == 1
        if not is_single_cell and all(cell is None or cell.isspace() for cell in row):
            empty_count += len(row) > 1
        elif len(row) == column_count:
            data_rows.append(row)
        else:
            text = " ".join(filter(None, row))
            raise InputError(describe_invalid_row(text, len(row), column_count))
    notes += describe_empty_rows(empty_count)
    block = pd.DataFrame(data_rows, columns=list(map(str, range(column_count))), dtype="str")
    return block.mask(block.isin(cells.MISSING_VALUES))


def describe_empty_rows(row_count: int) -> list[str]:
    """Return a note that `row_count` empty rows were skipped, or an empty list if it is 0."""
    return [f"skipped {row_count} empty row(s)"] if row_count else []


def describe_invalid_row(text: str, cell_count: int, column_count: int) -> str:
    """Return the error message for the row `text`, whose `cell_count` is not `column_count`."""
    return f"a row has {cell_count} cell(s), expected {column_count}: {' '.join(text[:60].split())}"
