"""Reading of a workbook sheet, with the same layout rules as delimited text."""

import re
import zipfile
from typing import Any

import pandas as pd
import python_calamine

from botpot.data import limits
from botpot.data.io import layout
from botpot.data.io.rows import build_block
from botpot.data.options import FileOptions
from botpot.exceptions import InputError, build_unknown_name_error


def read_sheet(
    file: Any, options: FileOptions, hints: layout.LayoutHints, notes: list[str]
) -> tuple[layout.Layout, pd.DataFrame]:
    """Return a sheet's layout and its data rows as strings, appending any message to `notes`."""
    sheet = _select_sheet(file, options.sheet, notes)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python()]
    sheet_layout = layout.detect_layout(rows[: layout.LAYOUT_SAMPLE_ROWS], hints, options.header)
    notes += sheet_layout.describe_skipped_rows(rows)
    rows, width = rows[sheet_layout.data_start :], sheet_layout.column_count
    data_end = len(rows) - layout.count_footer_rows(rows[-layout.MAX_FOOTER_ROWS :], width, hints)
    notes += layout.describe_footer([",".join(row) for row in rows[data_end:]], ",")
    data_rows = ([cell or None for cell in row] for row in rows[:data_end])
    return sheet_layout, build_block(data_rows, width, notes)


def _select_sheet(file: Any, sheet_name: str | None, notes: list[str]) -> Any:
    """Return a sheet of the workbook `file`, appending any message to `notes`.

    If `sheet_name` is None, the first sheet with several rows and columns is used, or else the
    first with several rows.
    """
    try:
        workbook = python_calamine.CalamineWorkbook.from_filelike(file)
        _check_sheet_sizes(file)
        names = workbook.sheet_names
        if sheet_name is not None and sheet_name not in names:
            raise build_unknown_name_error("sheet", sheet_name, names)
        selected = None
        for name in [sheet_name] if sheet_name else names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            if sheet.height > 1 and (selected is None or sheet.width > 1):
                selected = sheet
                if sheet.width > 1:
                    break
    except python_calamine.CalamineError as error:
        raise InputError(str(error)) from error
    if selected is None:
        raise InputError("the sheet to read must have at least 2 rows")
    if len(names) > 1 and not sheet_name:
        notes.append(f'read the sheet "{selected.name}", of {len(names)}')
    return selected


def _check_sheet_sizes(file: Any) -> None:
    """Raise `InputError` if a sheet of an XLSX file declares more than `MAX_SHEET_CELLS` cells.

    Calamine allocates the whole bounding rectangle of a sheet, even if few cells are filled.
    """
    if not zipfile.is_zipfile(file):
        return
    archive = zipfile.ZipFile(file)
    for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
        with archive.open(name) as sheet:
            corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096))
        if corner:
            # The column letters are a base-26 number in which "A", byte 65, is 1.
            column_count = sum((letter - 64) * 26**i for i, letter in enumerate(corner[1][::-1]))
            if column_count * int(corner[2]) > limits.MAX_SHEET_CELLS:
                raise InputError(
                    f"a sheet reaches to cell {(corner[1] + corner[2]).decode()}, and the limit is"
                    f" {limits.MAX_SHEET_CELLS:,} cells; save the sheet as CSV"
                )


def _format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell).lstrip(" ")
    # 1.125 is written as 1.1250, so that its "." cannot be mistaken for a thousands separator.
    text = repr(cell).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." and text[-3:].isdigit() else text
