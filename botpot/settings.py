"""The base class of user settings, and helpers for durations, TOML files and import paths."""

import pkgutil
import re
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from botpot.exceptions import InputError, build_unknown_name_error, describe_error

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) *([smhd]) *")


def parse_duration(value: Any) -> Any:
    """Convert text like ``1h30m`` to seconds. A number, even as text, is returned unchanged.

    Any value that is not a string is also left for the caller to validate.
    """
    if not isinstance(value, str) or re.fullmatch(r"-?\d+(\.\d+)?", value):
        return value
    if not value or _DURATION_PART.sub("", value):
        raise ValueError(f'"{value}" is not a duration; write it like 90s, 10m, 1h30m or 2d')
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _DURATION_PART.findall(value))


Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_duration)]
"""A positive number of seconds, given as a number or as text such as ``1h30m``."""
Fraction = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1, inclusive."""


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_settings_keys(cls, values: Any) -> Any:
        """Suggest the closest valid keys, which pydantic's error for an extra key does not."""
        if isinstance(values, dict) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    raise build_unknown_name_error("key", key, cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: dict[str, Any], location: str = "") -> Self:
        """Validate `values` and return them as an instance of this class.

        Parameters
        ----------
        values
            The settings, by key.
        location
            The source of the settings, such as a file name. It prefixes each error.

        Returns
        -------
        Settings
            The validated settings.

        Raises
        ------
        InputError
            If any setting is invalid. The message has one line per error, which names the key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _convert_validation_error(error, location) from None


def validate_duration(text: str, name: str) -> float:
    """Return the seconds in the `Duration` `text`, or raise an `InputError` that names `name`."""
    try:
        return pydantic.TypeAdapter(Duration).validate_python(text)
    except ValidationError as error:
        raise _convert_validation_error(error, name) from None


def _convert_validation_error(error: ValidationError, location: str) -> InputError:
    """Return an `InputError` with a ``location: key: cause`` line for each of pydantic's errors."""
    lines = []
    for detail in error.errors():
        key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in detail["loc"])
        cause = detail["msg"].removeprefix("Value error, ")
        if detail["type"] not in ("value_error", "missing"):
            cause += f", not {detail['input']!r}"
        lines.append(": ".join(part for part in (location, key.lstrip("."), cause) if part))
    return InputError("\n".join(lines))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, which may have a byte-order mark. Raise `InputError` on failure."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def add_import_root(root: Path | None) -> None:
    """Append `root` to `sys.path`, so that import paths can name the modules in it."""
    if root is not None and str(root) not in sys.path:
        sys.path.append(str(root))


def import_object(path: str) -> Any:
    """Return the object at the import path ``module:name``. Raise `InputError` on failure."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f'cannot import "{path}": {describe_error(error)}') from error
