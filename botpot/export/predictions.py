"""Predictions for the rows of a file, computed and written in blocks to bound memory use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from botpot.analysis.results import Results
from botpot.config.run_name import RunName
from botpot.data.io.prediction_input import PredictionInputReader
from botpot.data.options import FileOptions
from botpot.data.schema import Schema
from botpot.exceptions import InputError
from botpot.files import escape_formula, write_atomically
from botpot.pipelines.ensemble import predict_labels
from botpot.storage.dataset_store import read_schema

PREDICTION_COLUMN = "prediction"


def predict_file(
    results: Results,
    run_name: RunName,
    path: Path,
    options: FileOptions,
    *,
    trial: int | None = None,
    proba: bool = False,
    keep: Sequence[str] = (),
    on_note: Callable[[str], None] = lambda _: None,
) -> Iterator[pd.DataFrame]:
    """Yield the predictions of a run's model for each block of rows in the file at `path`.

    A block has the columns in `keep`, then ``prediction``, then any probabilities.

    Parameters
    ----------
    trial
        The number of a trial to fit and use instead of the run's final model.
    proba
        Whether to add a column ``p(label)`` with the probability of each class.
    keep
        The input columns to copy to the output.
    on_note
        Called after the last block with each note about the input, such as an unseen category.
    """
    config = results.get_manifest(run_name).experiment.get_dataset(run_name.dataset)
    schema = read_schema(results.get_directory(run_name), run_name.dataset)
    model = results.model(run_name.dataset, run_name.method, run_name.seed, trial)
    if proba and not hasattr(model, "predict_proba"):
        cause = "is for regression" if config.task == "regression" else "gives only labels"
        raise InputError(f"there are no probabilities, as the model {cause}")
    if PREDICTION_COLUMN in keep:
        raise InputError(
            f'a column named "{PREDICTION_COLUMN}" cannot be kept beside the predictions'
        )
    reader = PredictionInputReader(path, options, schema, str(config.target), keep)
    unseen_categories: dict[str, str] = {}
    for X, copied in reader.read_blocks():
        unseen_categories = _find_unseen_categories(X, schema) | unseen_categories
        if proba:
            y_proba = model.predict_proba(X)
            columns = {PREDICTION_COLUMN: predict_labels(model, X, y_proba)}
            for label, probabilities in zip(model.classes_, y_proba.T, strict=True):
                columns[f"p({label})"] = probabilities
        else:
            columns = {PREDICTION_COLUMN: model.predict(X)}
        copied = copied.astype(dict.fromkeys(copied.columns[copied.dtypes == "object"], "str"))
        yield pd.concat([copied.reset_index(drop=True), pd.DataFrame(columns)], axis=1)
    if not reader.file.has_header:
        on_note("there is no header, so the columns are taken in the order of the training data")
    for note in reader.file.notes:
        on_note(note)
    for column, category in unseen_categories.items():
        on_note(f'column "{column}" has values that were not learnt from, such as "{category}"')


def write_csv(blocks: Iterator[pd.DataFrame], file: IO[bytes]) -> bool:
    """Write `blocks` as CSV. Return whether any cell was escaped for looking like a formula."""
    has_escaped = False
    for index, block in enumerate(blocks):
        for name in block.select_dtypes(["object", "str", "bool", "category"]):
            codes, unique_values = block[name].factorize()
            texts = [str(value) for value in unique_values]
            escaped_texts = [escape_formula(text) for text in texts]
            block[name] = pd.array(escaped_texts, dtype="str").take(codes, allow_fill=True)
            has_escaped |= escaped_texts != texts
        table = pa.Table.from_pandas(block.rename(columns=escape_formula), preserve_index=False)
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=index == 0))
        file.write(buffer.getvalue())
    return has_escaped


def write_predictions(blocks: Iterator[pd.DataFrame], path: Path) -> bool:
    """Write `blocks` atomically, as Parquet if `path` has that suffix and otherwise as CSV.

    An existing file is replaced only if it contains predictions or is empty. Return whether any CSV
    cell was escaped because it looks like a formula.
    """
    is_parquet = path.suffix.lower() == ".parquet"
    if path.exists() and not _is_prediction_file(path, is_parquet=is_parquet):
        raise InputError(f"{path} exists and holds no predictions; choose another name")
    with write_atomically(path) as file, ExitStack() as stack:
        if not is_parquet:
            return write_csv(blocks, file)
        writer: Any = None
        for block in blocks:
            table = pa.Table.from_pandas(block, writer and writer.schema, preserve_index=False)
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)
    return False


def _is_prediction_file(path: Path, *, is_parquet: bool) -> bool:
    """Return whether the file is empty, or ends with the columns that `predict_file` adds."""
    try:
        names = pq.read_schema(path).names if is_parquet else list(pd.read_csv(path, nrows=0))
    except OSError, ValueError:
        return path.is_file() and path.stat().st_size == 0
    return [name for name in names if not name.startswith("p(")][-1:] == [PREDICTION_COLUMN]


def _find_unseen_categories(X: pd.DataFrame, schema: Schema) -> dict[str, str]:
    """Return, by column name, one example of a category that is not in the training data."""
    unseen = {name: set(X[name].unique()) - {"", *known} for name, known in schema.levels.items()}
    return {name: min(categories) for name, categories in unseen.items() if categories}
