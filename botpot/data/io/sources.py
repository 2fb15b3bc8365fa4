"""Loading of a dataset from a file, OpenML or scikit-learn, according to its column roles."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets

from botpot.data import cells, columns, target
from botpot.data.columns import ColumnFormats, Form, convert_column, find_columns, to_frame
from botpot.data.dataset import ROW_METADATA_FIELDS, Dataset, normalize_weights
from botpot.data.formats import SourceFormat, infer_column_formats, is_mostly_dates
from botpot.data.io.layout import LayoutHints
from botpot.data.io.prediction_input import PredictionInputReader
from botpot.data.io.reader import DataFile
from botpot.data.options import ColumnRoles, ColumnType, FileOptions
from botpot.exceptions import InputError, build_unknown_name_error, describe_error

BUNDLED_DATASETS = ("breast_cancer", "diabetes", "digits", "iris", "wine")


@dataclass(frozen=True, eq=False)
class Source:
    """The raw columns of a dataset, before roles and types are applied."""

    name: str
    """The description of the source in error messages."""
    frame: pd.DataFrame
    source_format: SourceFormat = field(default_factory=SourceFormat)
    notes: tuple[str, ...] = ()
    target: str | None = None
    """The default target column, if the source defines one."""


def read_file(path: Path, options: FileOptions, target_name: str | None = None) -> Source:
    """Read a whole data file. `target_name` helps to locate the header, and must be unique."""
    file = DataFile(path, options, LayoutHints([target_name] if target_name else []))
    frame, notes = file.read_frame(), file.notes
    if target_name in file.duplicate_names:
        raise InputError(f'{path.name} has more than one column named "{target_name}"; rename one')
    notes += [
        f'several columns are named "{name}"; the second is "{name}.1"'
        for name in sorted(file.duplicate_names)
    ]
    description = path.name
    if not file.has_header:
        description += ", which has no header"
        notes.append(f"there is no header, so the columns are named 0 to {frame.shape[1] - 1}")
    return Source(description, frame, file.source_format, tuple(notes))


def read_bundled(name: str) -> Source:
    """Load one of the `BUNDLED_DATASETS` that are installed with scikit-learn."""
    if name not in BUNDLED_DATASETS:
        raise build_unknown_name_error("scikit-learn dataset", name, BUNDLED_DATASETS)
    return Source(name, getattr(datasets, f"load_{name}")(as_frame=True).frame, target="target")


def read_openml(data_id: int) -> Source:
    """Fetch an OpenML dataset. scikit-learn caches it, so only the first call needs the network."""
    try:
        bunch = datasets.fetch_openml(data_id=data_id, as_frame=True, parser="pandas")
    except (OSError, ValueError) as error:
        cause = describe_error(error)
        raise InputError(f"cannot fetch OpenML dataset {data_id}: {cause}") from error
    target_name = bunch.target_names[0] if len(bunch.target_names) == 1 else None
    return Source(f"OpenML dataset {data_id}", to_frame(bunch.frame), target=target_name)


def build_dataset(
    source: Source, roles: ColumnRoles, known_types: Mapping[str, ColumnType] | None = None
) -> tuple[Dataset, ColumnRoles]:
    """Return the dataset, and `roles` with each name resolved to the source's exact column name.

    The types in `known_types` are used instead of being inferred, unless `roles` overrides them.
    """
    roles = _resolve_roles(roles, source)
    target_name: Any = roles.target
    role_reasons = {roles.groups: "as the groups", roles.weights: "as the weights"}
    unused = dict.fromkeys(roles.drop, "as asked")
    unused |= {name: reason for name, reason in role_reasons.items() if name}
    column_types = {**(known_types or {}), **roles.types}
    dropped_names = [name for name in roles.drop if name not in (*role_reasons, roles.order_by)]
    frame = source.frame.drop(columns=dropped_names)
    try:
        types_with_groups: dict[str, ColumnType] = {roles.groups or "": "category", **column_types}
        formats = infer_column_formats(frame, source.source_format, types_with_groups)
        frame, y, notes = _extract_target(frame, target_name, formats, source.source_format)
        X = frame.drop(columns=[target_name, *unused], errors="ignore")
        is_text = source.source_format.is_text_source
        dataset = Dataset.from_arrays(
            X,
            y,
            roles.task,
            column_types=column_types,
            column_formats=formats,
            is_text_source=is_text,
        )
        if dataset.task == "regression" and np.ptp(dataset.y) == 0:
            raise InputError(f"the target is {dataset.y[0]:g} in every row")
        unused |= dataset.schema.unused
        schema = replace(dataset.schema, unused=unused, header=tuple(source.frame))
        notes = [*source.notes, *notes, *dataset.notes]
        row_metadata = _extract_row_metadata(frame, roles, formats)
    except InputError as error:
        raise InputError(f'{source.name}, target "{target_name}": {error}') from error
    return replace(dataset, schema=schema, notes=tuple(notes), **row_metadata), roles


def append_test_file(
    dataset: Dataset, path: Path, options: FileOptions, roles: ColumnRoles
) -> Dataset:
    """Return `dataset` with the rows of the file at `path` appended as its test set.

    The file is converted with the schema of `dataset`, and `roles` must be the resolved roles from
    `build_dataset`. The groups and time order of the appended rows are filled with zeros, since
    those rows are never split.
    """
    target_name: Any = roles.target
    extra_columns = [name for name in (target_name, roles.weights) if name]
    reader = PredictionInputReader(path, options, dataset.schema, target_name, extra_columns)
    blocks = list(reader.file.read_blocks())
    converted = zip(*reader.convert_blocks(blocks), strict=True)
    X, extra = (pd.concat(frames, ignore_index=True) for frames in converted)
    formats, source_format = reader.column_formats, reader.file.source_format
    has_text_labels = dataset.y.dtype.kind == "U"
    try:
        extra, raw_y, notes = _extract_target(
            extra, target_name, formats, source_format, as_labels=has_text_labels
        )
        y = target.to_array(raw_y)
        if dataset.task == "regression":
            y = target.validate_target(y, dataset.task, [])[0]
        else:
            y = y.astype(str) if has_text_labels else y
            if unseen := set(y.tolist()) - set(dataset.y.tolist()):
                raise InputError(f'the class "{min(unseen)}" does not occur in the training data')
        if len(y) < 2:
            raise InputError(f"too few rows have a target: {len(y)}, minimum 2")
        metadata = _extract_row_metadata(extra, ColumnRoles(weights=roles.weights), formats)
    except InputError as error:
        raise InputError(f'{path.name}, target "{target_name}": {error}') from error
    X = X.loc[extra.index]
    hashes = [pd.util.hash_pandas_object(frame, index=False) for frame in (X, dataset.X)]
    notes += _describe_overlap(dataset, reader, blocks, roles)
    # Shared rows indicate leakage only if the training rows are themselves nearly all distinct.
    if hashes[0].isin(hashes[1]).mean() > 0.5 and hashes[1].nunique() > 0.9 * len(dataset.X):
        notes.append("most of its rows are also training rows, so the held-out score is too good")
    combined_metadata: dict[str, Any] = {
        key: np.append(values, metadata.get(key, np.zeros(len(X), values.dtype)))
        for key in ROW_METADATA_FIELDS
        if (values := getattr(dataset, key)) is not None
    }
    return replace(
        dataset,
        X=pd.concat([dataset.X, X], ignore_index=True),
        y=np.append(dataset.y, y if has_text_labels else y.astype(dataset.y.dtype)),
        test_row_count=len(X),
        notes=(*dataset.notes, *(f"{path.name}: {note}" for note in (*reader.file.notes, *notes))),
        **combined_metadata,
    )


def _describe_overlap(
    dataset: Dataset, reader: PredictionInputReader, blocks: list[pd.DataFrame], roles: ColumnRoles
) -> list[str]:
    """Return a note if the test file's `blocks` overlap `dataset` in its groups or time range.

    The list is empty if the file has no valid group or time column, since a test file needs none.
    """
    if not (name := roles.groups or roles.order_by):
        return []
    split_roles = ColumnRoles(groups=roles.groups, order_by=roles.order_by)
    try:
        frame = pd.concat([reader.select_columns(block, [name]) for block in blocks])
        formats = infer_column_formats(
            frame, reader.file.source_format, dataset.schema.kinds, reader.column_formats
        )
        metadata = _extract_row_metadata(frame, split_roles, formats)
    except InputError:
        return []
    if dataset.groups is not None:
        count = np.isin(metadata["groups"], dataset.groups).sum()
    else:
        count = (metadata["order"] < np.asarray(dataset.order).max()).sum()
    cause = "are in training groups" if roles.groups else "precede the last training row"
    note = f"{count:,} of its rows {cause}, so the held-out score may be too good"
    return [note] if count else []


def _resolve_roles(roles: ColumnRoles, source: Source) -> ColumnRoles:
    """Return `roles` with the default target filled in and each name matched to a column."""
    header = source.frame.columns

    def resolve_name(name: str) -> str:
        if name not in header and re.fullmatch(r"-\d+", name) and -int(name) <= len(header):
            return header[int(name)]
        return find_columns([name], header, source.name)[name]

    if not (target_name := roles.target or source.target):
        raise InputError(f"{source.name} needs a target: the name of the column to predict")
    names = roles.model_dump(include={"groups", "weights", "order_by"}) | {"target": target_name}
    resolved: dict[str, Any] = {
        role: resolve_name(name) for role, name in names.items() if name is not None
    }
    target_name, dropped_names = resolved["target"], tuple(map(resolve_name, roles.drop))
    if [*resolved.values(), *dropped_names].count(target_name) > 1:
        raise InputError(f'column "{target_name}" is the target, so it can have no other role')
    resolved["drop"] = dropped_names
    resolved["types"] = {resolve_name(name): type_ for name, type_ in roles.types.items()}
    return roles.model_copy(update=resolved)


def _extract_target(
    frame: pd.DataFrame,
    name: str,
    column_formats: ColumnFormats,
    source_format: SourceFormat,
    *,
    as_labels: bool = False,
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """Return the rows of `frame` that have a target, the parsed target column `name`, and notes.

    If `as_labels` is true, a target from a text source stays text even if it looks numeric.
    """
    y = frame[name]
    if source_format.is_text_source:
        y = target.parse_labels(y) if as_labels else target.parse_target(y, column_formats[name])
    elif y.dtype == "str":
        y = y.mask(y.isin(cells.MISSING_VALUES))
    notes, is_valid = [], y.notna()
    if not is_valid.all():
        notes.append(f"left out {y.isna().sum():,} of {len(y):,} rows that have no target")
        frame, y = frame[is_valid], y[is_valid]
    # Text is parsed to float64, which represents integers exactly only below 2**53.
    is_parsed_number = source_format.is_text_source and y.dtype == float
    if is_parsed_number and target.is_discrete(y.to_numpy()) and y.abs().max() < 2**53:
        y = y.astype("int64")
    return frame, y, notes


def _extract_row_metadata(
    frame: pd.DataFrame, roles: ColumnRoles, formats: ColumnFormats
) -> dict[str, Any]:
    """Return the arrays `weights`, `groups` and `order` of a `Dataset`, for the roles in use."""
    metadata: dict[str, Any] = {}
    if name := roles.weights:
        values = convert_column(frame[name], "number", formats.get(name))
        metadata["weights"] = normalize_weights(values, f'the weights in column "{name}"')
    if name := roles.groups:
        labels = convert_column(frame[name], "category", Form())
        codes, uniques = pd.factorize(_require_complete(labels, labels == "", name))
        # A hash gives a group the same identifier in the training file and the test file.
        metadata["groups"] = pd.util.hash_array(np.asarray(uniques, dtype=object))[codes]
    if name := roles.order_by:
        column = frame[name]
        is_date = name in formats and is_mostly_dates(cells.sample_cells(cells.to_text(column)))
        is_date = is_date or pd.api.types.infer_dtype(column).startswith("date")
        values = convert_column(column, "date" if is_date else "number", formats.get(name))
        order = columns.to_epoch_days(pd.Series(values)) if is_date else values
        metadata["order"] = _require_complete(order, pd.isna(values), name)
    return metadata


def _require_complete(values: Any, missing_mask: Any, name: str) -> Any:
    """Return `values`, or raise `InputError` if the column `name` has a missing value."""
    if count := np.count_nonzero(np.asarray(missing_mask, dtype=bool)):
        raise InputError(f'column "{name}" defines the folds, but has {count:,} missing value(s)')
    return values
