"""The copies of each dataset and its splits that workers read from the experiment directory."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from botpot.data.columns import Form, infer_type_from_dtype
from botpot.data.dataset import ROW_METADATA_FIELDS, Dataset
from botpot.data.schema import Schema
from botpot.data.splits import Splits
from botpot.files import write_atomically
from botpot.storage.experiment_directory import ExperimentDirectory

_COLUMNS = {name: f"(botpot {name})" for name in ROW_METADATA_FIELDS} | {"y": "(botpot target)"}
"""The Parquet column that stores each per-row field of `Dataset` other than the features."""


def write_dataset(directory: ExperimentDirectory, dataset_name: str, dataset: Dataset) -> None:
    """Write a dataset's rows as Parquet, and its schema as JSON."""
    arrays = {_COLUMNS[n]: array for n in _COLUMNS if (array := getattr(dataset, n)) is not None}
    with write_atomically(directory.get_dataset_file(dataset_name)) as file:
        frame = pd.concat([dataset.X, pd.DataFrame(arrays, dataset.X.index)], axis=1)
        frame.to_parquet(file, index=False)
    schema = asdict(dataset.schema) | {"test_rows": dataset.test_row_count}
    with write_atomically(directory.get_schema_file(dataset_name)) as file:
        file.write(json.dumps(schema).encode())
    pyarrow.default_memory_pool().release_unused()


def read_dataset(directory: ExperimentDirectory, dataset_name: str, task: Any) -> Dataset:
    """Read a stored dataset. The caller supplies its `task`, which is stored in the manifest.

    Without a schema file, the column types are inferred from the stored values.
    """
    frame = pd.read_parquet(directory.get_dataset_file(dataset_name), use_threads=False)
    pyarrow.default_memory_pool().release_unused()
    stored_columns = {name: column for name, column in _COLUMNS.items() if column in frame}
    arrays = {name: frame.pop(column).to_numpy() for name, column in stored_columns.items()}
    arrays["y"] = arrays["y"].astype(str) if arrays["y"].dtype == object else arrays["y"]
    stored = _read_schema_file(directory.get_schema_file(dataset_name))
    schema, test_row_count = stored or (_infer_schema(frame), 0)
    return Dataset(X=frame, task=task, schema=schema, test_row_count=test_row_count, **arrays)


def read_schema(directory: ExperimentDirectory, dataset_name: str) -> Schema:
    """Return a stored dataset's schema. Its rows are read only if it has no schema file."""
    stored = _read_schema_file(directory.get_schema_file(dataset_name))
    return stored[0] if stored else read_dataset(directory, dataset_name, None).schema


def _read_schema_file(file: Path) -> tuple[Schema, int] | None:
    """Return ``(schema, test_row_count)``, or None if `file` does not exist."""
    if not file.exists():
        return None
    stored = json.loads(file.read_bytes())
    stored["forms"] = {name: Form(**fields) for name, fields in stored["forms"].items()}
    test_row_count = stored.pop("test_rows")
    return Schema(**stored), test_row_count


def _infer_schema(frame: pd.DataFrame) -> Schema:
    return Schema({name: infer_type_from_dtype(column) for name, column in frame.items()})


def write_splits(
    directory: ExperimentDirectory, dataset_name: str, split_seed: int, splits: Splits
) -> None:
    """Write the row indices of a dataset's splits for `split_seed`."""
    arrays: dict[str, Any] = splits.to_arrays()
    with write_atomically(directory.get_splits_file(dataset_name, split_seed)) as file:
        np.savez(file, **arrays)


def read_splits(directory: ExperimentDirectory, dataset_name: str, split_seed: int) -> Splits:
    """Read the row indices of a dataset's splits for `split_seed`."""
    with np.load(directory.get_splits_file(dataset_name, split_seed)) as arrays:
        return Splits.from_arrays(arrays)
