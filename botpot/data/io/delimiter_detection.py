"""Detect the delimiter of a text file from its first lines.

`csv.Sniffer` often fails on files with titles or with punctuation inside cells, and CleverCSV needs
a C compiler to install.
"""

import re
from collections import Counter
from collections.abc import Sequence

DELIMITERS = "\t;,|"
"""In order of preference, for those that score equally."""
MAX_SAMPLE_CHARACTERS = 100_000

_DELIMITER = re.compile(f"[{DELIMITERS}]")
_QUOTED_CELL = re.compile(rf'(?<![^{DELIMITERS}\r\n ])"(?:[^"]|"")*+"(?![^{DELIMITERS}\r\n ])')
_NUMBER_WITH_COMMAS = re.compile(
    rf"[^\w{DELIMITERS}]*\d[\d. ]*(,\d{{3}})*(,\d+|\.\d+)?([eE][-+]?\d+)?[^\d{DELIMITERS}]{{0,5}}"
)


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits `lines` best, or a comma if none of them occurs."""
    sample: list[str] = []
    character_count = 0
    for row in re.split(r"[\r\n]+", _QUOTED_CELL.sub("x", "".join(lines))):
        if _DELIMITER.search(row) and character_count < MAX_SAMPLE_CHARACTERS:
            sample.append(row)
            character_count += len(row)
    if not sample:
        return ","
    return max(DELIMITERS, key=lambda delimiter: _score_delimiter(sample, delimiter))


def _score_delimiter(rows: Sequence[str], delimiter: str) -> float:
    """Count the rows that have the most common width above 1.

    Each row counts 1 plus the fraction of its cells that are plausible. The score is tripled if
    one of the rows contains no other delimiter, as a header usually does.
    """
    split_rows = [row.split(delimiter) for row in rows if delimiter in row]
    if not split_rows:
        return 0
    # Of equally common widths, the last row's is chosen, since the first rows may be titles.
    [(width, row_count)] = Counter(map(len, reversed(split_rows))).most_common(1)
    full_rows = [cells for cells in split_rows if len(cells) == width]
    has_unambiguous_row = any(not _DELIMITER.search("".join(cells)) for cells in full_rows)
    plausible_count = sum(_is_plausible(cell) for cells in full_rows for cell in cells)
    return (row_count + plausible_count / width) * (3 if has_unambiguous_row else 1)


def _is_plausible(cell: str) -> bool:
    """Return whether `cell` is a number or contains none of the other delimiters."""
    return not _DELIMITER.search(cell) or bool(_NUMBER_WITH_COMMAS.fullmatch(cell))
