"""Detection of the preamble, header, units row and footer of a delimited file or a sheet.

The preamble is the titles and comments above the table, and the footer is the comments and totals
below it. A "value" in this module is a cell that is a number or a date.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from botpot.data import cells
from botpot.exceptions import InputError

MAX_PREAMBLE_ROWS = 30
MAX_FOOTER_ROWS = 10
LAYOUT_SAMPLE_ROWS = MAX_PREAMBLE_ROWS + 70
"""The number of leading rows from which the layout is detected."""
TOTAL_PATTERN = re.compile(r"(grand |sub)?(totals?|sum(me)?|gesamt):?", re.IGNORECASE)
_SAMPLE_SIZE = 50
"""The maximum number of columns, and of rows, that the header and units heuristics inspect."""

Row = Sequence[str]


@dataclass(frozen=True)
class LayoutHints:
    """Prior knowledge about a file that guides layout detection and parsing."""

    column_names: Collection[str] = ()
    """Some of the names that the header is expected to contain."""
    expect_header: bool = True
    """Whether to assume a header if the content is inconclusive."""
    allow_total_row: bool = True
    """Whether a last row with a label such as "Total" may be skipped as a footer."""
    allow_single_column: bool = False
    """Whether the file may consist of one column, and so have no delimiter."""
    numeric_columns: Collection[str] = ()
    """The columns to parse directly as floats, until a cell is not a float literal."""


@dataclass(frozen=True)
class Layout:
    """The structure of the first rows of a file."""

    preamble_row_count: int
    """The number of rows before the header, or before the data if there is no header."""
    header: list[str] | None
    column_count: int
    has_units: bool = False
    """Whether the row after the header contains units instead of data."""

    @property
    def data_start(self) -> int:
        """The index of the first data row."""
        return self.preamble_row_count + bool(self.header) + self.has_units

    def describe_skipped_rows(self, rows: Sequence[Row]) -> list[str]:
        """Return notes on the preamble and units row of a file whose first rows are `rows`."""
        notes = []
        if any(map(any, rows[: self.preamble_row_count])):
            notes.append(f"skipped {self.preamble_row_count} line(s) above the table")
        if self.has_units:
            notes.append("skipped the row under the header, taken as units")
        return notes


def detect_layout(rows: Sequence[Row], hints: LayoutHints, has_header: bool | None) -> Layout:
    """Return the layout of a file whose first rows are `rows`.

    Unless `has_header` is False, an early row that contains one of `hints.column_names` is the
    header. Otherwise the first row after the preamble is the header if `has_header` is True, or if
    it is None and the row's content looks like column names.
    """
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    nonempty_rows = [row for row in rows if any(row)]
    if not nonempty_rows:
        raise InputError("it is empty")
    widths = [len(row) for row in nonempty_rows if len(row) > 1] or [1]
    # Only the second half of `widths` is counted, since the first may belong to the preamble.
    [(width, _)] = Counter(widths[len(widths) // 2 :]).most_common(1)
    max_filled = max(sum(map(bool, row)) for row in nonempty_rows)
    first_cells = Counter(row[0] for row in nonempty_rows)
    is_preamble = (_is_preamble(row, width, max_filled, first_cells) for row in rows)
    start = next((i for i, is_skipped in enumerate(is_preamble) if not is_skipped), 0)
    # A small integer name is a column position, which any data cell may equal by chance.
    names = set(map(cells.normalize_name, hints.column_names)) - set(map(str, range(width + 2)))
    header_indices = [
        i
        for i, row in enumerate(rows[: min(start + 2, MAX_PREAMBLE_ROWS)])
        if sum(map(bool, row)) > max_filled / 2 and names & set(map(cells.normalize_name, row))
    ]
    if has_header is not False and header_indices:
        start = header_indices[0]
    elif has_header is False or not (has_header or _is_header(rows[start:], width, hints)):
        return Layout(start, None, width)
    header = list(rows[start])
    if len(header) == width - 1:
        # Either each data row ends in a delimiter, or each begins with a row name, as R writes it.
        has_last_cell = any(row[-1] for row in nonempty_rows if len(row) == width)
        header = ["", *header] if has_last_cell else [*header, ""]
    while len(header) > width and not header[-1]:
        header.pop()
    header = [name or f"Unnamed: {i}" for i, name in enumerate(header)]
    body = rows[start + 1 :]
    return Layout(start, header, len(header), len(body) > 5 and _is_units(body[0], body[1:], width))


def count_footer_rows(rows: Sequence[Row], width: int, hints: LayoutHints) -> int:
    """Count the trailing `rows` that are empty, comments or a total, in a table `width` wide."""
    filled_rows = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    for count, (row, filled) in enumerate(zip(rows[::-1], filled_rows[::-1], strict=True)):
        is_comment = (
            len(filled) == 1 and width > 1 and (len(row) == 1 or re.match(r"[#*(]|\D+: ", row[0]))
        )
        if filled and not is_comment:
            # A label that also starts another row is a category, not a total.
            is_unique = sum(other_row[:1] == filled[:1] for other_row in filled_rows) == 1
            is_total = is_unique and len(rows) > count + 1 and TOTAL_PATTERN.fullmatch(filled[0])
            return count + bool(hints.allow_total_row and is_total)
    return len(rows) if not any(filled_rows) else 0


def describe_footer(lines: Sequence[str], delimiter: str) -> list[str]:
    """Return a note on the skipped footer `lines`, or an empty list if they are all empty."""
    if footer := [line for line in lines if line.strip(f"{delimiter} \t")]:
        return [f'skipped {len(footer)} line(s) under the table, from "{footer[0][:40]}"']
    return []


def _is_preamble(row: Row, width: int, max_filled: int, first_cells: Counter[str]) -> bool:
    """Return whether `row` is empty, a title or a comment.

    `max_filled` is the largest number of non-empty cells in any row, and `first_cells` counts the
    strings in the first column.
    """
    filled = [cell for cell in row if cell]
    if not filled or (len(row) != width and (len(row) == 1 or row[0].startswith(("#", "sep=")))):
        return True
    has_title_start = first_cells[row[0]] == 1 if row[0] else width > 2
    is_sparse = len(filled) <= max_filled / 2 and has_title_start
    return is_sparse and not any(map(_is_value, [filled[0], *row[2:]]))


def _is_header(rows: Sequence[Row], width: int, hints: LayoutHints) -> bool:
    """Return whether the first of `rows` looks like the column names of the others."""
    row, *body = rows
    if len(row) != width or (width > 2 and list(row) == [str(i) for i in range(width)]):
        return True
    columns = _sample_columns(body, width)
    pairs = list(zip(row, columns, strict=False))
    above_values = [cell for cell, column in pairs if _is_value_column(column)]
    if above_values:
        return sum(map(_is_word, above_values)) >= max(1, sum(map(_is_value, above_values)))
    # A category recurs in a column of repeated labels, but a column name does not.
    recurs = any(cell in column and len(set(column)) <= len(column) / 2 for cell, column in pairs)
    return hints.expect_header and not recurs and not any(map(_is_value, row))


def _is_units(row: Row, body: Sequence[Row], width: int) -> bool:
    """Return whether `row` has no values, and has words or symbols above many value columns."""
    if len(row) != width or any(map(_is_value, row)):
        return False
    pairs = list(zip(row, map(_is_value_column, _sample_columns(body, width)), strict=False))
    above_values = [cell for cell, has_values in pairs if has_values]
    # "-" means dimensionless, rather than missing, only if the row is empty in all other columns.
    has_other_cells = any(cell for cell, has_values in pairs if not has_values)
    dash_count = 0 if has_other_cells else above_values.count("-")
    return sum(map(_is_word, above_values)) + dash_count > max(1, len(above_values) / 3)


def _sample_columns(rows: Sequence[Row], width: int) -> list[Row]:
    """Return the first columns of the first non-empty `rows` that have exactly `width` cells."""
    complete_rows = [row[:_SAMPLE_SIZE] for row in rows if len(row) == width and any(row)]
    return list(zip(*complete_rows[:_SAMPLE_SIZE], strict=True))


def _is_value_column(column: Row) -> bool:
    return sum(map(_is_value, column)) > sum(map(_is_word, column))


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a number or a date."""
    return bool(cells.find_decimal_separators(cell)) or cells.is_date(cell)


def _is_word(cell: str) -> bool:
    return not (cells.is_missing(cell) or _is_value(cell))
