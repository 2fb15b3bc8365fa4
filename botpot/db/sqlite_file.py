"""Safety checks and connection settings for a SQLite database file."""

import socket
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from botpot.exceptions import InputError

MIN_SQLITE_VERSION = (3, 35)
"""The first version that supports ``RETURNING``."""
STALE_WAL_SECONDS = 60
"""The age at which a write-ahead log counts as left by a crash. Workers write every few seconds."""


def check_access(file: str) -> None:
    """Check that this machine can safely open `file`, and record it as the file's user.

    The index of the write-ahead log is in shared memory, so while one machine writes the database,
    even reading it from another is unsafe. ``<file>-machine`` names the last machine to open it.

    Raises
    ------
    InputError
        If the SQLite library is too old, or another machine is writing `file`.
    """
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        raise InputError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and botpot needs 3.35; use a Python"
            " from conda-forge, or PostgreSQL (botpot db start)"
        )
    # The boot id identifies the machine, because containers on one kernel share memory although
    # their host names differ.
    boot_file = Path("/proc/sys/kernel/random/boot_id")
    host = socket.gethostname()
    machine_id = boot_file.read_text().strip() if boot_file.exists() else host
    marker_file = Path(f"{file}-machine")
    with suppress(OSError):
        last_machine_id, _, last_host = marker_file.read_text().partition(" ")
        if last_machine_id == machine_id:
            return
        if last_host and time.time() - Path(f"{file}-wal").stat().st_mtime < STALE_WAL_SECONDS:
            raise build_in_use_error(last_host)
    with suppress(OSError):
        marker_file.write_text(f"{machine_id} {host}")


def build_in_use_error(host: str) -> InputError:
    """Return the error for a SQLite database that the machine `host` is using."""
    return InputError(
        f"{host} is using this SQLite database, which is safe on one machine only; run the command"
        " on that host, or use PostgreSQL for several machines (botpot db start)"
    )


def configure_connection(connection: Any, _record: Any) -> None:
    """Configure a new `sqlite3` connection. This is a listener for SQLAlchemy's "connect" event."""
    # `Database` issues BEGIN itself. The driver would defer it until the first write, and omit it
    # for SELECT and CREATE.
    connection.isolation_level = None
    # In WAL mode, readers never block, and a commit survives a killed process without an fsync.
    pragmas = ("busy_timeout=60000", "journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON")
    for pragma in pragmas:
        connection.execute(f"PRAGMA {pragma}")
