"""Delimiter detection, on cells that contain the other delimiters."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from botpot.data.io.delimiter_detection import DELIMITERS, detect_delimiter

CELLS = ["7", "-1,25", "$1,200.50", "red", "Doe, Jo", "a|b", "a;b", 'say "hi"', "two\nlines", ""]
CELLS += [separator.join("123456789") for separator in (",", ", ", ";", "|")]


@settings(max_examples=300)
@given(
    delimiter=st.sampled_from(DELIMITERS),
    columns=st.lists(st.lists(st.sampled_from(CELLS), min_size=1), min_size=1, max_size=6),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "Sales, by region; 2024\n\n"]),
)
def test_delimiter_is_detected_in_file_with_header(delimiter, columns, quoting, title):
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerow([*(f"column {index}" for index in range(len(columns))), "target"])
    writer.writerows([*(cells[n % len(cells)] for cells in columns), n] for n in range(20))
    assert detect_delimiter((title + buffer.getvalue()).splitlines(keepends=True)) == delimiter


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5;2,25;3,0\n4,5;5,75;6,5\n", ";"),
        ("1,5\t2,25\n4,5\t5,75\n", "\t"),
        ("1,a|b,2\n3,c|d,4\n", ","),
        ('"Doe, Jo";5\n"Roe, Al";6\n', ";"),
        ("Sales, north\nPrices, net\n" + "a;b\n" + "1,5;x\n" * 9, ";"),
        ("one column\n1\n2\n", ","),
    ],
)
def test_delimiter_is_detected_in_ambiguous_file(text, expected):
    assert detect_delimiter(text.splitlines(keepends=True)) == expected
