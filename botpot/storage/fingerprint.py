"""Content hashes that name Python objects without an import path.

A resumed search compares these names to detect that an object has changed.
"""

import hashlib
import inspect
import io
import types
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import cloudpickle
import numpy as np

from botpot.pipelines.space import Space
from botpot.serialization import load_pickle
from botpot.storage.experiment_directory import ExperimentDirectory

type ObjectNamer = Callable[[Any], str]

_MODULE_ATTRIBUTES = frozenset({"__file__", "__name__", "__package__", "__path__"})


def _describe_value(value: Any) -> str:
    """Return a `repr` that does not depend on set order or on the location of code."""
    if isinstance(value, types.CodeType):
        return repr((value.co_code, value.co_names, [*map(_describe_value, value.co_consts)]))
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)


def _describe_class(value: type) -> list[Any]:
    """Return the class's name, the code of its methods and its constant attributes."""
    description: list[Any] = [value.__qualname__]
    for name, member in sorted(vars(value).items()):
        if inspect.isfunction(member):
            description += [name, member.__code__]
        elif isinstance(member, int | float | str) and not name.startswith("__"):
            description += [name, member]
    return description


class _ContentPickler(cloudpickle.Pickler):
    """A pickler that omits whatever differs between two processes that run the same code."""

    def persistent_id(self, value: Any) -> Any:
        is_string_set = isinstance(value, set | frozenset) and all(type(v) is str for v in value)
        if is_string_set or isinstance(value, str | np.dtype | types.CodeType):
            # Pickle memoizes objects by identity, and whether equal values of these types are
            # identical is arbitrary. A new bytes object is always serialized in full.
            return _describe_value(value).encode(errors="backslashreplace")
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.dtype, list(value.shape), value.tobytes()  # Independent of the strides.
        if isinstance(value, type) and value.__module__ == "__main__":
            return _describe_class(value)
        if isinstance(value, Space):
            # Its instance dictionary also holds cached properties, which depend on prior calls.
            return type(value), [getattr(value, field.name) for field in fields(value)]
        if type(value) is dict and "__name__" in value and value.keys() <= _MODULE_ATTRIBUTES:
            return value["__name__"]  # cloudpickle's record of a function's module, with its path.
        if type(value) is dict:
            # Resolve lazy imports, so that a function's globals hash equally before and after use.
            value |= {k: v.resolve() for k, v in value.items() if type(v) is types.LazyImportType}
        return None


def compute_fingerprint(value: Any) -> str:
    """Return a name like ``custom:1a2b3c4d``: a hash of the data and the code of `value`."""
    buffer = io.BytesIO()
    _ContentPickler(buffer).dump(value)
    return f"custom:{hashlib.sha256(buffer.getvalue()).hexdigest()[:8]}"


def create_object_namer(directory: ExperimentDirectory) -> ObjectNamer:
    """Return a function that names an object for the experiment in `directory`.

    Fingerprints change with library versions, so an object that equals a stored one keeps the name
    that it was stored under. Any other object is named by its fingerprint.
    """
    if not directory.custom_file.exists() or (manifest := directory.find_manifest()) is None:
        return compute_fingerprint
    try:
        stored = load_pickle(directory.custom_file, copy_classes=True)
    except ImportError, AttributeError:
        return compute_fingerprint  # A stored object cannot be imported, so it has changed.
    experiment = manifest.experiment
    objects_by_name = {
        **stored.get("objects", {}),
        str(experiment.space): stored.get("space"),
        str(experiment.datasets[0].metric): stored.get("scorer"),
    }
    stored_names = {compute_fingerprint(value): name for name, value in objects_by_name.items()}
    return lambda value: stored_names.get(fingerprint := compute_fingerprint(value), fingerprint)
