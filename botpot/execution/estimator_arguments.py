"""Conversion of an estimator's arguments to the forms that an experiment accepts."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_array

from botpot.storage.fingerprint import ObjectNamer


def validate_features(X: Any, estimator: BaseEstimator) -> Any:
    """Return `X` as a DataFrame, a 2-D array or a CSR matrix, allowing text and missing values.

    `estimator` is used only to name it in error messages.
    """
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, list) and np.asarray(X).dtype.kind == "U":
        # Without the object dtype, NumPy would convert the numbers in mixed rows to strings.
        X = np.array(X, dtype=object)
    return check_array(X, "csr", dtype=None, ensure_all_finite=False, estimator=estimator)


def name_operators(
    operators: dict[str, Any], name_object: ObjectNamer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Replace each estimator in the `operators` parameter with a name from `name_object`.

    Return `(settings, objects)`. In `settings`, every value except "ranges" is a list or a tuple.
    `objects` maps each name to an estimator class or an unfitted estimator.
    """
    objects = {}

    def name_entry(entry: Any) -> Any:
        if isinstance(entry, dict):
            return entry | {key: name_entry(entry[key]) for key in entry.keys() & {"estimator"}}
        if isinstance(entry, str):
            return entry
        unfitted = entry if isinstance(entry, type) else clone(entry)
        objects[name := name_object(unfitted)] = unfitted
        return name

    entries = {
        k: v if isinstance(v, list | tuple) else [v] for k, v in operators.items() if k != "ranges"
    }
    named = {key: [*map(name_entry, entries[key])] for key in entries.keys() & {"add", "start"}}
    return operators | entries | named, objects


def name_objectives(objectives: Any, name_object: ObjectNamer) -> tuple[list[str], dict[str, Any]]:
    """Return the name of each objective, and a mapping from names to the callable objectives.

    `objectives` is None, a name, a callable, or an iterable of names and callables.
    """
    is_single = isinstance(objectives, str) or callable(objectives)
    entries = [objectives] if is_single else list(objectives or ())
    names = [name_object(entry) if callable(entry) else entry for entry in entries]
    pairs = zip(names, entries, strict=True)
    return names, {name: entry for name, entry in pairs if callable(entry)}
