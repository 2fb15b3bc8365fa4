"""Dataset size limits, which are checked before the whole dataset is in memory."""

from botpot.exceptions import InputError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 1_000_000_000
MAX_TEXT_BYTES = 20_000_000_000
MAX_SHEET_CELLS = 100_000_000
MAX_CLASSES = 1000
MAX_FOLDS = 1000


def check_size(row_count: float, column_count: int, text_bytes: float = 0) -> None:
    """Raise `InputError` if a size exceeds its limit. The sizes may be estimates."""
    for size, limit, unit in (
        (column_count, MAX_COLUMNS, "columns"),
        (row_count, MAX_ROWS, "rows"),
        (row_count * column_count, MAX_CELLS, "cells"),
        (text_bytes, MAX_TEXT_BYTES, "bytes of text"),
    ):
        if size > limit:
            raise InputError(
                f"the dataset has about {size:,.0f} {unit}, and the limit is {limit:,}"
            )
