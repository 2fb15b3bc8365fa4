"""Pickles that may contain bytecode, which only the Python version that compiled it can run.

cloudpickle stores a class or function *by value*, as bytecode, if it has no import path. Saved
models reference `load_code` by import path, so that `pickle.load` checks the version too. It must
not be moved or renamed.
"""

import io
import marshal
import operator
import pickle
import re
import sys
from collections import ChainMap
from pathlib import Path
from types import CodeType, LazyImportType
from typing import IO, Any, ClassVar

import cloudpickle

from botpot.exceptions import PythonVersionError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# botpot 0.5.0 stored bytecode without a version. The RESUME instruction that starts a function
# identifies the versions that it ran on: its opcode differs, and 3.15 adds a cache entry.
# 3.15 must precede 3.14, whose instruction is a prefix of its own.
_RESUME_INSTRUCTIONS = frozendict(
    {
        b"\x97\x00": "3.11 or 3.12",
        b"\x95\x00": "3.13",
        b"\x80\x00\x00\x00": "3.15",
        b"\x80\x00": "3.14",
    }
)
_FIRST_RESUME_PATTERN = re.compile(b"(?s)(?:..)*?(%b)" % b"|".join(_RESUME_INSTRUCTIONS))


def dump_pickle(value: Any, file: IO[bytes]) -> None:
    """Pickle `value` with cloudpickle, recording the Python version with any bytecode."""
    _VersionedPickler(file).dump(value)


def serialize_object(value: Any) -> bytes:
    """Return what `dump_pickle` writes."""
    dump_pickle(value, buffer := io.BytesIO())
    return buffer.getvalue()


def load_pickle(path: Path, *, copy_classes: bool = False) -> Any:
    """Unpickle a file.

    If this process pickled a class by value, cloudpickle loads it by overwriting the attributes of
    the original class. With `copy_classes`, it creates a separate class instead, which can then
    be compared with the original.

    Raises
    ------
    PythonVersionError
        If the file contains bytecode of another Python version.
    """
    with path.open("rb") as file:
        try:
            return _VersionCheckingUnpickler(file, copy_classes).load()
        except PythonVersionError as error:
            raise PythonVersionError(f"cannot load {path}: {error}") from None


def load_code(python_version: str, qualified_name: str, marshalled_code: bytes) -> CodeType:
    """Rebuild a pickled code object, if this Python version compiled it."""
    _check_python_version(python_version, qualified_name)
    return marshal.loads(marshalled_code)


def _check_python_version(python_version: str, qualified_name: str) -> None:
    if python_version != PYTHON_VERSION:
        raise PythonVersionError(
            f"{qualified_name} was pickled as bytecode under Python {python_version}, which Python"
            f" {PYTHON_VERSION} cannot run; use Python {python_version}, or fit the model again"
        )


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    return load_code, (PYTHON_VERSION, code.co_qualname, marshal.dumps(code))


def _reduce_lazy_import(lazy_import: LazyImportType) -> tuple[Any, ...]:
    """Store the imported object. cloudpickle fails on a global that is not resolved yet."""
    return operator.getitem, ([lazy_import.resolve()], 0)  # This unpickles as the list's item.


class _VersionedPickler(cloudpickle.Pickler):
    dispatch_table: ClassVar = ChainMap(
        {CodeType: _reduce_code, LazyImportType: _reduce_lazy_import},
        cloudpickle.Pickler.dispatch_table,
    )


def _load_unversioned_code(*arguments: Any) -> CodeType:
    """Rebuild a code object that plain cloudpickle stored as the arguments of `CodeType`."""
    bytecode, qualified_name = arguments[6], arguments[12]
    if match := _FIRST_RESUME_PATTERN.match(bytecode):
        _check_python_version(_RESUME_INSTRUCTIONS[match[1]], qualified_name)
    return CodeType(*arguments)


class _VersionCheckingUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], copy_classes: bool) -> None:
        super().__init__(file)
        self._copy_classes = copy_classes

    def find_class(self, module_name: str, name: str) -> Any:
        attribute = super().find_class(module_name, name)
        match module_name, name:
            case "cloudpickle.cloudpickle", "_builtin_type":
                return lambda type_name: (
                    _load_unversioned_code if type_name == "CodeType" else attribute(type_name)
                )
            case "cloudpickle.cloudpickle", "_make_skeleton_class" if self._copy_classes:
                # The fifth argument is the identifier by which the original class is looked up.
                return lambda *arguments: attribute(*arguments[:4], None, *arguments[5:])
        return attribute
