"""Reading of a data file in any supported format, whole or in blocks of rows."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet
lazy import arff

from botpot.data import limits
from botpot.data.columns import deduplicate_names, to_frame
from botpot.data.formats import SourceFormat
from botpot.data.io.delimited import BLOCK_SIZE, DelimitedReader
from botpot.data.io.excel import read_sheet
from botpot.data.io.layout import Layout, LayoutHints
from botpot.data.options import FileOptions
from botpot.exceptions import InputError, describe_error

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"}
_DECOMPRESSION_ERRORS = (EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)
_READ_ERRORS = (OSError, ValueError, LookupError, csv.Error, *_DECOMPRESSION_ERRORS)


class DataFile:
    """A delimited text, workbook, Parquet or ARFF file, whose suffixes determine its format.

    `source_format`, `has_header` and `duplicate_names` are valid once the first block is read.
    """

    def __init__(self, path: Path, options: FileOptions, hints: LayoutHints) -> None:
        self.path, self._options, self._hints = path, options, hints
        self.source_format = SourceFormat(options)
        self.has_header = True
        self.duplicate_names: set[str] = set()
        """The column names that occur more than once in the header."""
        self.notes: list[str] = []
        """Messages for the user about how the file was read."""

    def read_frame(self) -> pd.DataFrame:
        """Read the whole file, raising `InputError` if it exceeds the dataset size limits."""
        blocks, row_count = [], 0
        with self._translate_errors():
            for block in self._iterate_blocks(read_all=True):
                blocks.append(block)
                limits.check_size(row_count := row_count + len(block), block.shape[1])
        frame = pd.concat(blocks) if len(blocks) > 1 else blocks[0]
        return frame if self.has_header else drop_trailing_empty_column(frame)

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield at least one block of rows. The index numbers the file's data rows from 1."""
        with self._translate_errors():
            yield from self._iterate_blocks(read_all=False)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise read errors, including `InputError`, as an `InputError` that names the file."""
        try:
            yield
        except UnicodeDecodeError as error:
            cause = f"not all of it is {error.encoding} text; give its encoding"
            raise InputError(f"cannot read {self.path}: {cause}") from error
        except _READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or describe_error(error).partition(": ")[2]
            raise InputError(f"cannot read {self.path}: {cause}") from error

    def _iterate_blocks(self, *, read_all: bool) -> Iterator[pd.DataFrame]:
        """Yield non-empty blocks. `read_all` means that the caller keeps them all in memory."""
        suffixes, row_count = {suffix.lower() for suffix in self.path.suffixes[-2:]}, 0
        with ExitStack() as stack:
            raw_file: Any = stack.enter_context(self.path.open("rb"))
            raw_file = file = raw_file if raw_file.seekable() else io.BytesIO(raw_file.read())
            if decompress := _DECOMPRESSORS.get(last_suffix := self.path.suffix.lower()):
                file = stack.enter_context(decompress(raw_file))
            if suffixes & {".parquet", ".pq"}:
                blocks = _read_parquet(file, read_all=read_all)
            elif ".arff" in suffixes:
                blocks = _read_arff(file, self._options)
            elif last_suffix in _WORKBOOK_SUFFIXES:
                layout, frame = read_sheet(file, self._options, self._hints, self.notes)
                # As in a comma-delimited file, numbers in a sheet have a decimal point by default.
                blocks = self._name_columns([frame], layout, ",")
            else:
                delimiter = self._options.delimiter or ("\t" if ".tsv" in suffixes else None)
                blocks = self._read_text(file, delimiter, raw_file if read_all else None)
            for block in filter(len, blocks):
                yield block.set_axis(range(row_count + 1, row_count + len(block) + 1))
                row_count += len(block)
        if not row_count:
            raise InputError("it has no rows")

    def _read_text(self, file: Any, delimiter: str | None, raw_file: Any) -> Iterator[pd.DataFrame]:
        """Return the blocks of delimited text. If `delimiter` is None, it is detected.

        `raw_file` is the stream before decompression, or None. If it is supplied, the total size is
        extrapolated from the first block, so that an oversized file is rejected early.
        """
        options = self._options.model_copy(update={"delimiter": delimiter})
        reader = DelimitedReader(file, options, self._hints, self.notes)
        if raw_file is not None and file.tell() == BLOCK_SIZE:
            text_bytes = BLOCK_SIZE * self.path.stat().st_size / max(1, raw_file.tell())
            row_count = text_bytes / reader.bytes_per_row
            limits.check_size(row_count, reader.layout.column_count, text_bytes)
        return self._name_columns(reader.read_blocks(), reader.layout, reader.delimiter)

    def _name_columns(
        self, blocks: Iterable[pd.DataFrame], layout: Layout, delimiter: str
    ) -> Iterator[pd.DataFrame]:
        """Yield `blocks` of strings with the column names in `layout`, and record the format."""
        header = layout.header
        self.source_format = SourceFormat(self._options, delimiter)
        self.has_header = bool(header)
        names = deduplicate_names(header or map(str, range(layout.column_count)))
        pairs = zip(header or names, names, strict=True)
        self.duplicate_names = {old for old, new in pairs if old != new}
        for block in blocks:
            yield (_drop_header_rows(block, header) if header else block).set_axis(names, axis=1)


def drop_trailing_empty_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove the last column if it is empty, which results from a delimiter at each row's end."""
    return frame.iloc[:, :-1] if frame.iloc[:, -1].isna().all() else frame


def _drop_header_rows(block: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Remove the rows that repeat `header`, which result from concatenating files."""
    matches = block.index
    for name, (_, column) in zip(header, block.items(), strict=True):
        if column.dtype != "str":
            return block
        if not name.startswith("Unnamed: "):
            matches = matches[column.loc[matches].str.strip().eq(name).to_numpy()]
        if not len(matches):
            return block
    return block.drop(index=matches) if len(matches) < len(block) and len(header) > 1 else block


def _open_zip_member(file: Any) -> Any:
    """Open the only file in a ZIP archive, ignoring directories and macOS metadata."""
    archive = zipfile.ZipFile(file)
    names = [
        name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
    ]
    if len(names) != 1:
        raise InputError(f"the archive must hold 1 file, not {len(names)}; extract the dataset")
    return archive.open(names[0])


_DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def _read_parquet(file: Any, *, read_all: bool) -> Iterator[pd.DataFrame]:
    """Yield blocks of a Parquet file, with named index levels restored as columns."""
    reader = pyarrow.parquet.ParquetFile(file)
    row_count, column_count = reader.metadata.num_rows, max(1, reader.metadata.num_columns)
    limits.check_size(row_count if read_all else 1, column_count)
    batch_size = BLOCK_SIZE // 8 // column_count + 1
    for batch in [reader.read()] if read_all else reader.iter_batches(batch_size):
        frame = batch.to_pandas()
        index_names = [name for name in frame.index.names if name and name not in frame]
        yield to_frame(frame.reset_index(index_names) if index_names else frame)


def _read_arff(file: Any, options: FileOptions) -> Iterator[pd.DataFrame]:
    """Yield a whole ARFF file as one block."""
    text = file.read().decode(options.encoding or "utf-8-sig").replace("\r\n", "\n")
    # The `arff` library does not support date attributes, so they are declared as strings, which
    # type inference later recognises as dates.
    text = re.sub(r"(?im)^(@attribute\s+(?:'[^']*'|\"[^\"]*\"|\S+)\s+)date\b.*$", r"\1string", text)
    limits.check_size(text.count("\n"), len(re.findall("(?im)^@attribute", text)))
    try:
        content = arff.loads(text)
    except arff.ArffException as error:
        raise InputError(str(error)) from error
    frame = pd.DataFrame(content["data"], columns=[name for name, _ in content["attributes"]])
    yield to_frame(frame.infer_objects())
