"""Reading of a prediction or test file according to the schema of the training data."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd

from botpot.data import columns
from botpot.data.formats import infer_column_formats
from botpot.data.io.layout import TOTAL_PATTERN, LayoutHints
from botpot.data.io.reader import DataFile, drop_trailing_empty_column
from botpot.data.options import FileOptions
from botpot.data.schema import Schema
from botpot.exceptions import InputError

_ConvertedBlock = tuple[pd.DataFrame, pd.DataFrame]


class PredictionInputReader:
    """A block-wise reader that converts a file's columns to the types in a training `schema`.

    Columns are matched by name or, if the file has no header, by their position in the training
    source, with or without the column `target_name`. Column formats are inferred again, since the
    file may use another locale. `extra_columns` are read in addition to the features.
    """

    def __init__(
        self,
        path: Path,
        options: FileOptions,
        schema: Schema,
        target_name: str,
        extra_columns: Collection[str],
    ) -> None:
        self._schema, self._target_name, self._extra_columns = schema, target_name, extra_columns
        self._feature_names = columns.select_names(schema.kinds, *columns.FEATURE_TYPES)
        labels = chain.from_iterable(schema.levels.values())
        comma_columns = {name for name, form in schema.forms.items() if form.decimal == ","}
        numeric_columns = set(columns.select_names(schema.kinds, "number"))
        hints = LayoutHints(
            self._feature_names,
            expect_header=list(schema.header[:2]) != ["0", "1"],
            allow_total_row=not any(map(TOTAL_PATTERN.fullmatch, labels)),
            allow_single_column=len(self._feature_names) == 1,
            numeric_columns=numeric_columns.difference(extra_columns, comma_columns),
        )
        self.file = DataFile(path, options, hints)
        self.column_formats: columns.ColumnFormats = schema.forms
        """The training formats, updated from the blocks that have been read."""

    def read_blocks(self) -> Iterator[_ConvertedBlock]:
        """Yield the converted features and the unconverted `extra_columns` of each block."""
        return self.convert_blocks(self.file.read_blocks())

    def convert_blocks(self, blocks: Iterable[pd.DataFrame]) -> Iterator[_ConvertedBlock]:
        """Convert `blocks` that have been read from `file`, as `read_blocks` does."""
        for index, block in enumerate(blocks):
            frame = self.select_columns(block, self._extra_columns)
            try:
                self._update_formats(frame, is_first_block=index == 0)
                yield self._convert_block(frame), frame[list(self._extra_columns)]
            except InputError as error:
                raise InputError(f"{self.file.path.name}: {error}") from error

    def select_columns(self, block: pd.DataFrame, extra_columns: Collection[str]) -> pd.DataFrame:
        """Return the features and `extra_columns` of `block`, under their requested names."""
        schema, file_name = self._schema, self.file.path.name
        if not self.file.has_header:
            if block.shape[1] == len(schema.header) + 1:
                block = drop_trailing_empty_column(block)
            block = block.set_axis(self._infer_header(block.shape[1]), axis=1)
        names = [*self._feature_names, *extra_columns]
        matches = columns.find_columns(names, block.columns, file_name)
        for name in self.file.duplicate_names & set(matches.values()):
            # A duplicate is valid only if the training data had the same one.
            if f"{name}.1" not in schema.kinds:
                raise InputError(f'{file_name} has more than one column named "{name}"')
        return block[list(matches.values())].set_axis(list(matches), axis=1)

    def _update_formats(self, frame: pd.DataFrame, *, is_first_block: bool) -> None:
        """Update `column_formats` from `frame`. Only the first block may change a date order."""
        formats = infer_column_formats(
            frame, self.file.source_format, self._schema.kinds, self.column_formats
        )
        for name, current in formats.items():
            previous = self.column_formats.get(name)
            if previous and previous.order and current.order and previous.order != current.order:
                if is_first_block:
                    self._add_note(
                        f'column "{name}" is {current.order}, and was {previous.order} in training'
                    )
                else:
                    # Keeping the previous order makes `parse_column` reject the inconsistent dates.
                    formats[name] = replace(current, order=previous.order)
        self.column_formats = {**self.column_formats, **formats}

    def _convert_block(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Convert the features, using this file's formats for numbers and dates only."""
        types = self._schema.kinds
        formats = {
            name: column_format
            for name, column_format in self.column_formats.items()
            if types.get(name) in ("number", "date")
        }
        for name, column_format in formats.items():
            if not column_format.lenient or frame[name].dtype != "str":
                continue
            _, unparsed = columns.parse_column(frame[name], types[name], column_format)
            if len(unparsed):
                note = f'column "{name}" has cells that are not {types[name]}s, taken as missing'
                self._add_note(note)
        return columns.convert_columns(frame, types, {**self._schema.forms, **formats})

    def _add_note(self, note: str) -> None:
        if note not in self.file.notes:
            self.file.notes.append(note)

    def _infer_header(self, column_count: int) -> Sequence[str]:
        """Return the names for a headerless file, by matching `column_count` to the schema."""
        header, features = self._schema.header, list(self._schema.kinds)
        for names in (header, [name for name in header if name != self._target_name], features):
            if len(names) == column_count:
                return names
        raise InputError(
            f"{self.file.path.name} has no header and {column_count} columns; it needs the"
            f" {len(header or features)} columns of the training data, with or without the target"
        )
