"""Block-wise reading of delimited text. Cells stay strings unless their column is known numeric."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

import chardet
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from botpot.data import cells
from botpot.data.io import layout
from botpot.data.io.delimiter_detection import detect_delimiter
from botpot.data.io.rows import build_block, describe_empty_rows, describe_invalid_row
from botpot.data.limits import check_size
from botpot.data.options import FileOptions
from botpot.exceptions import InputError

BLOCK_SIZE = 16 * 2**20
"""The number of characters that are read at a time, which is also the maximum length of a row."""
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""The detectable encodings. With more candidates, short Windows-1252 files are misidentified."""
_MAX_QUOTED_LINES = 1000
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")

csv.field_size_limit(max(csv.field_size_limit(), BLOCK_SIZE))


class DelimitedReader:
    """A reader of delimited text that detects the encoding, delimiter and layout when created.

    `file` must be seekable. Messages for the user are appended to `notes`.
    """

    def __init__(
        self, file: IO[bytes], options: FileOptions, hints: layout.LayoutHints, notes: list[str]
    ) -> None:
        self._file, self._hints, self._notes = file, hints, notes
        if not (head := file.read(BLOCK_SIZE)):
            raise InputError("it is empty")
        self.encoding = options.encoding or _detect_encoding(head, options.delimiter)
        # An incremental decoder accepts a block that ends inside a multibyte character.
        text = codecs.getincrementaldecoder(self.encoding)().decode(head).removeprefix("\ufeff")
        lines = [match[0] for match in islice(_LINE.finditer(text), layout.LAYOUT_SAMPLE_ROWS)]
        # If the block ends within the sample, its last line may be truncated and is discarded.
        is_truncated = len(head) == BLOCK_SIZE and len(lines) < layout.LAYOUT_SAMPLE_ROWS
        if is_truncated and not (lines := lines[:-1]):
            raise InputError(f"its first line exceeds the limit of {BLOCK_SIZE:,} characters")
        self.bytes_per_row = len(head) / max(1, text.count("\n"), text.count("\r"))

        # A single column has no delimiter to detect, and its decimal commas must not become one.
        first_name = "".join(text[:200].splitlines()[:1]).strip('" ')
        is_single_column = hints.allow_single_column and first_name in hints.column_names
        delimiter = options.delimiter or ("\t" if is_single_column else detect_delimiter(lines))
        self.delimiter = delimiter
        check_size(1, max((line.count(delimiter) for line in lines if '"' not in line), default=0))
        self._has_space_before_quote = any(f'{self.delimiter} "' in line for line in lines)
        # A quoted cell can span lines, so `line_offsets[i]` is the number of lines before row `i`.
        reader, rows, line_offsets = self._make_csv_reader(lines), [], [0]
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
        self.layout = layout.detect_layout(rows, hints, options.header)
        self._skipped_line_count = line_offsets[self.layout.data_start]
        # If "." may be a thousands separator, as in 1.250, numbers must stay strings until the
        # column's format has been inferred.
        assume_point = self.delimiter != ";" and options.decimal != ","
        indexed_names = enumerate(self.layout.header or ())
        self._float_columns = [
            str(i) for i, name in indexed_names if assume_point and name in hints.numeric_columns
        ]
        notes += self.layout.describe_skipped_rows(rows)
        if not self.encoding.lower().startswith("utf"):
            notes.append(f"read as {self.encoding} text")

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the data rows in blocks, with columns named by position."""
        self._file.seek(0)
        with io.TextIOWrapper(self._file, self.encoding) as stream:
            for _ in range(self._skipped_line_count):
                stream.readline()
            block = _read_complete_rows(stream).removeprefix("\ufeff")
            while block:
                next_block = _read_complete_rows(stream)
                # A short final block is merged into this one, so that the footer is not split.
                if len(next_block) < BLOCK_SIZE // 100:
                    block, next_block = self._strip_footer(block + next_block), ""
                if block.strip():
                    yield self._parse_block(block)
                block = next_block

    def _make_csv_reader(self, lines: Iterable[str], **options: Any) -> Any:
        skip = self.delimiter != " "
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=skip, **options)

    def _strip_footer(self, block: str) -> str:
        """Remove trailing comment and total rows from the file's last block."""
        lines = block.rstrip("\n").rsplit("\n", layout.MAX_FOOTER_ROWS)
        tail = lines[-layout.MAX_FOOTER_ROWS :]
        # An odd number of quotes means that the line is part of a multiline cell.
        if any(line.count('"') % 2 for line in tail[-2:]):
            return block
        rows: list[list[str]] = [next(self._make_csv_reader([line]), []) for line in tail]
        footer_count = layout.count_footer_rows(rows, self.layout.column_count, self._hints)
        data_end = len(lines) - footer_count
        self._notes += layout.describe_footer(lines[data_end:], self.delimiter)
        return "\n".join([*lines[:data_end], ""])

    def _parse_block(self, block: str) -> pd.DataFrame:
        """Parse `block`, checking for unclosed quotes and removing empty rows."""
        column_count = self.layout.column_count
        if self._has_space_before_quote:
            # Arrow is much faster, but recognises an opening quote only directly after a delimiter.
            rows = self._make_csv_reader(io.StringIO(block), quoting=csv.QUOTE_NOTNULL)
            frame = build_block(rows, column_count, self._notes)
        else:
            frame = self._parse_with_arrow(block)
            if column_count > 1 and len(_find_blank_rows(frame)):
                # A row of "NA" or quoted empty cells is data, but a row of only delimiters is not.
                # They differ only if the former are not converted to missing values.
                empty_rows = _find_blank_rows(self._parse_with_arrow(block, verbatim=True))
                self._notes += describe_empty_rows(len(empty_rows))
                frame = frame.drop(index=empty_rows)
        if '"' in block and len(frame) < block.count("\n"):
            self._check_quotes(block)
        return frame

    def _parse_with_arrow(self, block: str, *, verbatim: bool = False) -> pd.DataFrame:
        """Split `block` into cells, retrying with all columns as strings if a float is invalid.

        If `verbatim` is true, all columns are strings and only unquoted empty cells are missing.
        """
        data = block.encode()
        errors: list[str] = []

        def handle_invalid_row(row: Any) -> str:
            if not row.text.strip(f"{self.delimiter} \t"):
                return "skip"
            errors.append(describe_invalid_row(row.text, row.actual_columns, row.expected_columns))
            return "error"

        types = {str(i): pa.large_string() for i in range(self.layout.column_count)}
        types |= {} if verbatim else dict.fromkeys(self._float_columns, pa.float64())
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(types)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=[""] if verbatim else cells.MISSING_VALUES,
                strings_can_be_null=True,
                quoted_strings_can_be_null=not verbatim,
            ),
        )
        try:
            return pyarrow.csv.read_csv(pa.BufferReader(data), *options).to_pandas()
        except pa.ArrowInvalid as error:
            if errors or not self._float_columns:
                raise InputError(errors[0] if errors else str(error)) from None
        self._float_columns = []
        return self._parse_with_arrow(block, verbatim=verbatim)

    def _check_quotes(self, block: str) -> None:
        """Raise `InputError` if an unclosed quote merges the following rows into one cell."""
        lines = block.split("\n")
        reader = self._make_csv_reader(lines, strict=True)
        while (start := reader.line_num) < len(lines):
            try:
                next(reader)
            except csv.Error as error:
                if reader.line_num > start + 1:
                    raise InputError(f"a quote is never closed: {lines[start][:60]}") from error


def _read_complete_rows(stream: IO[str]) -> str:
    """Read `BLOCK_SIZE` characters, and continue to the next line end that is outside quotes.

    The search ends after about `_MAX_QUOTED_LINES` lines, since a quote may never be closed.
    """
    chunks = [stream.read(BLOCK_SIZE), stream.readline(BLOCK_SIZE)]
    quote_count = sum(chunk.count('"') for chunk in chunks)
    while quote_count % 2 and chunks[-1] and len(chunks) < _MAX_QUOTED_LINES:
        chunks.append(stream.readline(BLOCK_SIZE))
        quote_count += chunks[-1].count('"')
    return "".join(chunks)


def _find_blank_rows(frame: pd.DataFrame) -> pd.Index:
    """Return the index of the rows that contain only missing values and whitespace."""
    candidate_rows: Any = slice(None)
    for _, column in frame.items():
        values = column.loc[candidate_rows]
        is_empty = values.isna() | (values.dtype == "str" and values.str.isspace())
        if not len(candidate_rows := values.index[is_empty.to_numpy()]):
            break
    return candidate_rows


def _detect_encoding(head: bytes, delimiter: str | None) -> str:
    """Return the encoding of a file whose first block is `head`."""
    if delimiter and delimiter < " ":  # chardet classifies control characters as binary data.
        head = head.replace(delimiter.encode(), b"\t")
    result = chardet.detect(
        head, max_bytes=len(head), include_encodings=_ENCODINGS, no_match_encoding=None
    )
    if not result["encoding"]:
        raise InputError("it is not text in a detectable encoding; give its encoding")
    # UTF-8 is a superset of ASCII, and later blocks may need it.
    return result["encoding"].lower().replace("ascii", "utf-8")
