"""Parsing of numbers, dates and labels from strings in common human-readable formats."""

import math
import re
import unicodedata
import warnings
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from botpot.data.options import DateOrder, DecimalSeparator

MISSING_VALUES = (
    "", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#NA", "NaT"
)  # fmt: skip
"""The strings that denote a missing value in a column of any type."""
SAMPLE_SIZE = 100

# These lower-case tokens denote a missing value in a numeric or date column.
_NA_TOKENS = {"-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "none", "missing", "unknown", "nil"}
_NA_TOKENS |= {"n.a.", "\\n", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
_NA_TOKENS |= {token.lower() for token in MISSING_VALUES}
_NAMED_NUMBERS = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_NAMED_NUMBERS |= {"infinity": math.inf, "+infinity": math.inf, "-infinity": -math.inf}

# The groups `a` and `b` are the day and the month, in either order.
_YEAR_LAST_DATE = r"^(?P<a>\d{1,2})[-/.](?P<b>\d{1,2})[-/.](?:\d{4}|\d{2})(?:$|[ ,T])"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[.]?"
# In order, the alternatives match 2024-01-31, 31/1/24, 31.1.2024, 31 Jan 2024 and Jan 31, 2024.
_DATE = "|".join(
    [
        r"^\d{4}(?:-\d\d$|[-/.]\d{1,2}[-/.]\d{1,2}(?:$|[ T]))",
        r"^\d{1,2}[-/]\d{1,2}[-/](?:\d{4}|\d\d)(?:$|[ ,T])",
        r"^(?:\d{1,2}[.]\d{1,2}[.]\d{4}|\d\d[.]\d\d[.]\d\d)(?:$|[ ,T])",
        rf"(?i:^(?:[a-z]+,? )?\d{{1,2}}[a-z.]*[- /]?{_MONTH},?[- /]?\d\d)",
        rf"(?i:^(?:[a-z]+,? )?{_MONTH} \d{{1,2}}[a-z]*,? \d\d)",
    ]
)


class Inconclusive(Enum):
    """The reason that a column's cells do not determine its date order or decimal separator."""

    AMBIGUOUS = auto()
    """Every cell is valid in both formats, like "01/02/2024" or "1,234"."""
    CONFLICTING = auto()
    """Some cells require one format, and some the other."""


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Compile the pattern of a number with the given decimal and thousands separators.

    The groups are the leading sign or parenthesis, a minus sign after the currency symbol, the
    integer part, the fraction, the exponent and the percent sign.
    """
    group, currency = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}]", r"(?:r\$|us\$|[$€£¥₹])?"
    integer = rf"[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}|\d+|(?=[{decimal}]\d)"
    return re.compile(
        rf"([-+(]?){currency} *(-?)({integer})(?:[{decimal}](\d*))?(e[+-]?\d+)? *{currency}(%?)\)?",
        re.ASCII,
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def is_missing(cell: str) -> bool:
    """Return whether `cell` denotes a missing value in a numeric or date column."""
    return cell.strip().lower() in _NA_TOKENS


def is_date(cell: str) -> bool:
    """Return whether `cell` starts with a recognised date pattern. The date may be invalid."""
    return re.match(_DATE, cell.strip()) is not None


def parse_number(cell: str, decimal: DecimalSeparator = ".") -> float:
    """Return the value of `cell`, or NaN if it is not a number.

    >>> [parse_number(cell) for cell in ("$1,200.50", "5%", "(3)", "true", "1,2")]
    [1200.5, 0.05, -3.0, 1.0, nan]
    """
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    match = _NUMBER_PATTERNS[decimal].fullmatch(text)
    if not match or (match[1] == "(") != text.endswith(")"):
        return _NAMED_NUMBERS.get(text, math.nan)
    prefix, inner_minus, integer, fraction, exponent, percent = match.groups("")
    value = float(f"0{''.join(filter(str.isdigit, integer))}.{fraction}{exponent}")
    return (-value if inner_minus or prefix in ("-", "(") else value) / (100 if percent else 1)


def find_decimal_separators(cell: str) -> str:
    """Return the decimal separators under which `cell` is a number: "", ".", "," or ".,"."""
    decimals: tuple[DecimalSeparator, ...] = (".", ",")
    return "".join(decimal for decimal in decimals if not math.isnan(parse_number(cell, decimal)))


def to_text(column: pd.Series) -> pd.Series:
    """Convert `column` to the `str` dtype, preserving missing values."""
    if column.dtype == "str":
        return column
    return column.astype(object).map(str, na_action="ignore").astype("str")


def sample_cells(text: pd.Series) -> list[str]:
    """Return up to `SAMPLE_SIZE` evenly spaced cells of `text` that are not missing."""
    non_null = text.iloc[:: len(text) // (10 * SAMPLE_SIZE) + 1].dropna()
    if len(non_null) < SAMPLE_SIZE < len(text):
        non_null = text.dropna()
    sample = non_null.iloc[:: len(non_null) // SAMPLE_SIZE + 1].tolist()
    return [cell for cell in sample if not is_missing(cell)]


def get_missing_mask(text: pd.Series) -> np.ndarray:
    """Return a boolean mask of the missing values in a numeric or date column."""
    return (text.isna() | text.str.strip().str.lower().isin(_NA_TOKENS)).to_numpy()


def contains_substring(text: pd.Series, substring: str) -> bool:
    """Return whether any cell of `text` contains `substring`."""
    return bool(pc.any(pc.match_substring(pa.array(text), substring)).as_py())


def parse_plain_numbers(text: pd.Series, decimal: DecimalSeparator = ".") -> np.ndarray | None:
    """Parse `text` with Arrow's fast cast, or return None if any cell is not a float literal."""
    cells = pa.array(text)
    if decimal == ",":
        if contains_substring(text, "."):
            return None
        cells = pc.replace_substring(cells, ",", ".")
    values = _try_cast(cells, pa.float64())
    return None if values is None else values.to_numpy(zero_copy_only=False)


def parse_numbers(text: pd.Series, decimal: DecimalSeparator = ".", unit: str = "") -> np.ndarray:
    """Parse `text` as floats, ignoring the suffix `unit`. Missing and invalid cells become NaN."""
    if (values := parse_plain_numbers(text, decimal)) is not None:
        return values
    text = text.mask(get_missing_mask(text)).str.strip()
    text = text.str.removesuffix(unit).str.strip() if unit else text
    if (values := parse_plain_numbers(text, decimal)) is not None:
        return values
    codes, uniques = text.factorize()
    # A missing cell has the code -1, which selects the trailing NaN.
    return np.array([*(parse_number(cell, decimal) for cell in uniques.tolist()), np.nan])[codes]


def detect_date_order(text: pd.Series) -> DateOrder | Inconclusive | None:
    """Return the order of the day and month in the numeric dates of `text` that end in the year.

    The result is None if there are no such dates.
    """
    if _try_cast(pa.array(text), pa.timestamp("us")) is not None:
        return None
    cells = pa.array(text.str.strip(), pa.string())
    matches = pc.extract_regex(cells, _YEAR_LAST_DATE).drop_null()
    if not len(matches):
        return None
    first, second = (pc.struct_field(matches, name).cast(pa.int8()).to_numpy() for name in "ab")
    day_first, month_first = (
        ((day > 12) & (day <= 31) & (month <= 12)).any()
        for day, month in ((first, second), (second, first))
    )
    if month_first:
        return Inconclusive.CONFLICTING if day_first else "month-first"
    # Dates separated by dots are day-first by convention.
    if day_first or pc.any(pc.match_substring_regex(cells, r"^\d+\.")).as_py():
        return "day-first"
    return Inconclusive.AMBIGUOUS


def parse_dates(text: pd.Series, order: DateOrder | None) -> Any:
    """Parse `text` as an array of UTC timestamps. Missing and invalid cells become NaT.

    A time without a zone is interpreted as UTC. `order` does not apply to year-first dates.
    """
    if (iso_dates := _try_cast(pa.array(text), pa.timestamp("us"))) is not None:
        return iso_dates.to_pandas().dt.tz_localize("UTC").array
    codes, uniques = text.factorize()
    cells = pd.Series(uniques).str.normalize("NFKC").str.strip().str.removesuffix(" UTC")
    cells = cells.where(cells.str.contains(_DATE))
    dates, year_first = _parse_utc(cells, format="ISO8601"), cells.str.contains(r"^\d{4}")
    with warnings.catch_warnings(action="ignore"):
        for mask, day_first in ((year_first, False), (~year_first, order == "day-first")):
            # None infers one format from the first cell, which is fast. "mixed" infers a format
            # for each cell, which is slow, so it is applied only to the cells that remain.
            for format_ in (None, "mixed"):
                if (unparsed := cells[mask & dates.isna()].dropna()).size:
                    dates = dates.fillna(_parse_utc(unparsed, format=format_, dayfirst=day_first))
    return dates.array.take(codes, allow_fill=True)


def normalize_label(cell: str) -> str:
    """Return `cell` in NFC with whitespace collapsed, "7.0" as "7", and a missing value as ""."""
    label = " ".join(unicodedata.normalize("NFC", cell).replace("\0", " ").split())
    if label in MISSING_VALUES:
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label) if "." in label else label


def fold_case(text: str) -> str:
    """Return `text` in NFKC, case-folded and without trailing full stops."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def normalize_name(name: str) -> str:
    """Return a key for matching column names regardless of case, spaces and punctuation."""
    return "".join(filter(str.isalnum, fold_case(name))) or name


def _try_cast(cells: Any, arrow_type: Any) -> Any:
    """Cast the Arrow array `cells` to `arrow_type`, or return None if any cell is invalid."""
    with suppress(pa.ArrowInvalid):
        # A failing cast is far slower than a successful one, so a short prefix is tried first.
        pc.cast(cells[:20], arrow_type)
        return pc.cast(cells, arrow_type)
    return None


def _parse_utc(values: pd.Series, **options: Any) -> pd.Series:
    return pd.to_datetime(values, utc=True, errors="coerce", **options).dt.as_unit("us")
