"""Safe file output: atomic writes, protection of users' files, and spreadsheet formula escaping."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from botpot.exceptions import InputError

CHECKSUMS_FILE = ".botpot-files"
"""The JSON file with the name and digest of each file that `replace_generated_files` wrote."""


@contextmanager
def write_atomically(path: Path, mode: int = 0o666, *, durable: bool = True) -> Iterator[Any]:
    """Yield a temporary binary file that replaces `path` if the block succeeds.

    Parameters
    ----------
    mode
        The file's permission bits, before the umask is applied.
    durable
        Whether to call `os.fsync`. Without it, a power failure can leave a truncated file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with open(temp_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temp_path.unlink(missing_ok=True)


def replace_generated_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` to `directory` by relative name, and delete the previous call's other files.

    A file that no call wrote, or that was edited since, is never overwritten or deleted.

    Raises
    ------
    InputError
        If such a file has a name in `files`. Nothing is written in that case.
    """
    checksums_file = directory / CHECKSUMS_FILE
    entries = json.loads(checksums_file.read_bytes()) if checksums_file.is_file() else []
    # The pattern prevents an edited checksums file from naming a path outside `directory`.
    name_pattern = re.compile(r"(\w+/)?[\w-]+\.\w+")
    old_entries = {(name, digest) for name, digest in entries if name_pattern.fullmatch(name)}
    stale_paths = []
    for name in sorted({*files, *(name for name, _ in old_entries)}):
        if (path := directory / name).exists():
            is_generated = path.is_file() and (name, _hash_bytes(path.read_bytes())) in old_entries
            if name in files and not is_generated:
                hint = "move it, or choose another directory"
                raise InputError(f"{path} was edited or not written by botpot; {hint}")
            if is_generated and name not in files:
                stale_paths.append(path)
    new_entries = [(name, _hash_bytes(content)) for name, content in files.items()]
    # Both sets of entries are recorded until the old files are gone, so that an interrupted call
    # can be repeated.
    interim_checksums = json.dumps([*old_entries, *new_entries]).encode()
    for name, content in {CHECKSUMS_FILE: interim_checksums, **files}.items():
        with write_atomically(directory / name, durable=False) as file:
            file.write(content)
    for path in stale_paths:
        path.unlink()
    with write_atomically(checksums_file) as file:
        file.write(json.dumps(new_entries).encode())


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula.

    >>> [escape_formula(value) for value in ("=1+1", "-A1", "-1.5", "+", 7)]
    ["'=1+1", "'-A1", '-1.5', '+', 7]
    """
    is_formula = isinstance(value, str) and re.match(r"\s*(?![-+][\d.,]*$)[-+=@]", value)
    return f"'{value}" if is_formula else value


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
