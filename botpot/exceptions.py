"""The exceptions that are reported to users, and helpers for building error messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_NAMES = 30


class BotpotError(Exception):
    """The base class of errors whose message states the cause. The CLI shows no traceback."""


class InputError(BotpotError, ValueError):
    """A dataset, setting or directory is invalid."""


class PythonVersionError(InputError):
    """A pickle contains bytecode of another Python version."""


class SearchError(BotpotError, RuntimeError):
    """A search could not produce a model, or cannot continue."""


class DatabaseUnavailableError(BotpotError):
    """The database is unreachable, or temporarily cannot execute a transaction."""


class SlurmError(BotpotError):
    """A SLURM command or job failed. The message is SLURM's, if it printed one."""


def build_unknown_name_error(
    noun: str, name: str, valid_names: Iterable[str], location: str = ""
) -> InputError:
    """Return an error for a `name` that is not in `valid_names`, suggesting close matches.

    `noun` says what was looked up, and `location` says where.

    >>> print(build_unknown_name_error("column", "prise", ["price", "rooms"], "houses.csv"))
    no column "prise" in houses.csv; did you mean "price"? Valid: price, rooms
    """
    names = list(valid_names)
    by_lowercase = {valid_name.lower(): valid_name for valid_name in names}
    matches = [f'"{by_lowercase[key]}"' for key in get_close_matches(name.lower(), by_lowercase)]
    context = f" in {location}" if location else ""
    suggestion = f"; did you mean {' or '.join(matches)}?" if matches else "."
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    name_list = ", ".join(names[:MAX_LISTED_NAMES])
    return InputError(f'no {noun} "{name}"{context}{suggestion} Valid: {name_list}{suffix}')


def describe_error(error: BaseException) -> str:
    """Return the error's type and first line, truncated and sanitised for storing and grouping."""
    first_line = str(error).strip().partition("\n")[0]
    return sanitize_text(f"{type(error).__name__}: {first_line}"[:400])


def sanitize_text(text: str) -> str:
    """Remove NULs and escape surrogates, as in undecodable file names. Databases reject both."""
    return text.replace("\0", "").encode(errors="backslashreplace").decode()
