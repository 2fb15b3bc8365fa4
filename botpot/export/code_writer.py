"""Generation of the Python source code that constructs an unfitted estimator."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from botpot.exceptions import InputError

MAX_LINE_LENGTH = 100
RESERVED_KEY_LENGTH = 20
"""The characters of a line that are reserved for a keyword or a dictionary key."""
INDENT = "    "


class CodeWriter:
    """Formats values as Python expressions, and collects the imports that those need.

    Every string is written with `repr`, so a column name or label cannot inject code. An import
    whose name is already imported or is in `reserved_names` gets trailing underscores.
    """

    def __init__(self, reserved_names: set[str]) -> None:
        self._reserved_names = reserved_names
        self.aliases: dict[tuple[str, str], str] = {}
        """The name in the script of each imported object, by ``(module, name)``."""

    def format_imports(self) -> str:
        """Return the import statements for all values formatted so far."""
        return "\n".join(
            f"from {module} import {name}" + ("" if alias == name else f" as {alias}")
            for (module, name), alias in sorted(self.aliases.items())
        )

    def format_value(self, value: Any, depth: int = 0) -> str:
        """Return an expression that constructs `value`, for a line indented by `depth` levels.

        Raises
        ------
        InputError
            If `value` contains an unsupported type, or a class or function without an import path.
        """
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or isinstance(value, bool | int | float | str | bytes | slice):
            return repr(value)
        if isinstance(value, np.ndarray):
            return self._format_call(np.array, [value.tolist()], {"dtype": value.dtype.str}, depth)
        if isinstance(value, Mapping):
            items = [
                f"{self.format_value(key)}: {self.format_value(item, depth + 1)}"
                for key, item in value.items()
            ]
            return _join_items("{", items, "}", depth)
        if isinstance(value, list | tuple):
            items = [self.format_value(item, depth + 1) for item in value]
            if isinstance(value, list):
                return _join_items("[", items, "]", depth)
            return f"({items[0]},)" if len(items) == 1 else _join_items("(", items, ")", depth)
        if isinstance(value, partial):
            return self._format_call(partial, [value.func, *value.args], value.keywords, depth)
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            return self._add_import(value)
        if hasattr(value, "get_params"):
            arguments = value.get_params(deep=False)
        elif dataclasses.is_dataclass(value) or hasattr(value, "get_n_splits"):
            names = inspect.signature(type(value)).parameters
            arguments = {name: getattr(value, name) for name in names}
        else:
            type_name = type(value).__name__
            raise InputError(f"the model holds a {type_name}, which cannot be written as code")
        return self._format_call(type(value), [], _omit_defaults(value, arguments), depth)

    def _format_call(
        self, function: Any, args: list[Any], kwargs: Mapping[str, Any], depth: int
    ) -> str:
        items = [self.format_value(value, depth + 1) for value in args]
        items += [f"{name}={self.format_value(value, depth + 1)}" for name, value in kwargs.items()]
        return _join_items(f"{self._add_import(function)}(", items, ")", depth)

    def _add_import(self, obj: Any) -> str:
        """Import a class or function from the shortest module path, and return its alias."""
        # A NumPy ufunc may have no `__module__`.
        name, parts = obj.__name__, (getattr(obj, "__module__", None) or "numpy").split(".")
        paths = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        # For a module that is not loaded, `sys` serves as a namespace that lacks `obj`.
        module = next((p for p in paths if vars(sys.modules.get(p, sys)).get(name) is obj), None)
        if module in (None, "__main__"):
            raise InputError(f"{name} has no import path; define it in a module")
        key, alias = (str(module), name), name
        while key not in self.aliases and alias in {*self.aliases.values(), *self._reserved_names}:
            alias += "_"
        return self.aliases.setdefault(key, alias)


def _omit_defaults(instance: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor `arguments` that differ from the defaults of `instance`'s class."""
    params = inspect.signature(type(instance)).parameters
    defaults = {name: params[name].default if name in params else None for name in arguments}
    return {
        name: value
        for name, value in arguments.items()
        if type(value) is not type(defaults[name]) or repr(value) != repr(defaults[name])
    }


def _join_items(opening: str, items: list[str], closing: str, depth: int) -> str:
    """Join `items` between brackets: on one line if they fit, and otherwise one per line."""
    line = opening + ", ".join(items) + closing
    if "\n" not in line and len(INDENT * depth + line) <= MAX_LINE_LENGTH - RESERVED_KEY_LENGTH:
        return line
    lines = "".join(f"{INDENT * (depth + 1)}{item},\n" for item in items)
    return f"{opening}\n{lines}{INDENT * depth}{closing}"
