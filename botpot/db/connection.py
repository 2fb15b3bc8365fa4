"""Connections and retried transactions on SQLite or PostgreSQL.

This module hides the differences between the two dialects, so that other modules use the same
queries on both.
"""

import logging
import random
import re
import time
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, Concatenate, Protocol, Self

from sqlalchemy import Column, Connection, Double, Insert, NullPool, Table, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import URL, Engine, create_engine
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
lazy import tenacity

from botpot.db import sqlite_file
from botpot.db.address import remove_password, resolve_url
from botpot.exceptions import DatabaseUnavailableError

BUSY_TIMEOUT_SECONDS = 30
"""The minimum retry timeout if the server has no free connection, is starting, or deadlocks."""
MIN_RETRY_DELAY_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 5.0
"""The delay between retries, before jitter, grows from the minimum to this maximum."""

_BUSY_PATTERN = re.compile(
    "too many|connection slots|no more connections|deadlock"
    "|starting up|not yet accepting|recovery mode"
)
_LOGIN_FAILURE_PATTERN = re.compile("authentication failed|no password|does not exist|pg_hba")
# Without these libpq options, a connection to a failed node hangs for about 15 minutes.
_TIMEOUT_OPTIONS = {"connect_timeout": 10, "keepalives_idle": 20, "tcp_user_timeout": 30_000}

logger = logging.getLogger(__name__)


class Now(FunctionElement[float]):
    """The current Unix time on the database's clock, the only clock common to all workers."""

    type = Double()
    inherit_cache = True


class ServerStartTime(Now):
    """The Unix time at which the PostgreSQL server started, or 0 on SQLite."""

    inherit_cache = True


def _register_sql(element: type[Now], dialect: str, sql: str) -> None:
    compiles(element, dialect)(lambda *_, **__: sql)


_register_sql(Now, "sqlite", "((julianday('now') - 2440587.5) * 86400.0)")
_register_sql(Now, "postgresql", "date_part('epoch', clock_timestamp())")
_register_sql(ServerStartTime, "sqlite", "0")
_register_sql(ServerStartTime, "postgresql", "date_part('epoch', pg_postmaster_start_time())")


class Database:
    """A single connection that is opened on first use and reopened after it is lost.

    A transaction is given as a function of the connection. It must be idempotent, because it may
    be retried even after a commit whose acknowledgement was lost. No session state outlives a
    transaction, as a connection pooler such as PgBouncer requires.

    Parameters
    ----------
    address
        A SQLite or PostgreSQL URL, or the absolute path of a private server's directory.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self.is_sqlite = address.startswith("sqlite")
        self.display_address = remove_password(address)
        """The address without its password, which is safe to print and to store."""
        self.retry_timeout_seconds = 0.0
        """How long a transaction is retried while the database is unavailable."""
        self.sleep: Callable[[float], None] = time.sleep
        """The function that waits between retries. It receives the delay in seconds."""
        self.idle_timeout_seconds: float | None = None
        """How long a transaction may be idle before PostgreSQL aborts it and frees its locks."""
        self.recovered_at: float | None = None
        """The `time.monotonic` value at the end of the last outage, if there was one."""
        self._connection: Connection | None = None
        self._has_connected = False

    def execute_read[T](self, operation: Callable[[Connection], T]) -> T:
        """Call `operation` in a read transaction, with retries, and return its result."""
        return self._execute_with_retries(operation, "BEGIN")

    def execute_write[T](self, operation: Callable[[Connection], T]) -> T:
        """Call `operation` in a write transaction, with retries, and return its result.

        SQLite locks the whole file for the transaction. On PostgreSQL, statements lock rows.
        """
        return self._execute_with_retries(operation, "BEGIN IMMEDIATE")

    def _execute_with_retries[T](self, operation: Callable[[Connection], T], begin_sql: str) -> T:
        # tenacity is slow to import and adds overhead to each call, so it starts after a failure.
        try:
            return self._execute_once(operation, begin_sql)
        except DatabaseUnavailableError as error:
            first_error = error
        for attempt in self._build_retry_policy():
            with attempt:
                if attempt.retry_state.attempt_number == 1:
                    raise first_error
                # This attempt may be the first to succeed, and `operation` must then be able to
                # read from `recovered_at` that an outage has just ended.
                self.recovered_at = time.monotonic()
                result = self._execute_once(operation, begin_sql)
        self.recovered_at = time.monotonic()
        return result

    def _build_retry_policy(self) -> tenacity.Retrying:
        """Return a policy with jittered delays that grow with the duration of the outage."""

        def is_timed_out(state: Any) -> bool:
            timeout_seconds = self._get_retry_timeout(str(state.outcome.exception()))
            return state.seconds_since_start >= timeout_seconds

        def compute_delay(state: Any) -> float:
            delay = MIN_RETRY_DELAY_SECONDS + state.seconds_since_start / 2
            return min(MAX_RETRY_DELAY_SECONDS, delay) * random.uniform(0.5, 1)

        def log_first_failure(state: Any) -> None:
            if state.attempt_number == 1:
                logger.warning("%s; trying again", state.outcome.exception())

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(DatabaseUnavailableError),
            after=lambda _: self.close(),
            stop=is_timed_out,
            wait=compute_delay,
            before_sleep=log_first_failure,
            sleep=self.sleep,
            reraise=True,
        )

    def _get_retry_timeout(self, message: str) -> float:
        """Return how many seconds to retry after an error with `message`, or 0 not to retry."""
        if self.is_sqlite:
            return self.retry_timeout_seconds if "locked" in message else 0
        if _LOGIN_FAILURE_PATTERN.search(message) and not self._has_connected:
            return 0
        min_timeout_seconds = BUSY_TIMEOUT_SECONDS if _BUSY_PATTERN.search(message) else 0
        return max(self.retry_timeout_seconds, min_timeout_seconds)

    def _execute_once[T](self, operation: Callable[[Connection], T], begin_sql: str) -> T:
        try:
            connection = self._connection = self._connection or self._open_connection()
            with connection.begin():
                if self.is_sqlite:
                    connection.exec_driver_sql(begin_sql)
                elif self.idle_timeout_seconds:
                    milliseconds = self.idle_timeout_seconds * 1000
                    setting = f"idle_in_transaction_session_timeout = {milliseconds:.0f}"
                    connection.exec_driver_sql(f"SET LOCAL {setting}")
                return operation(connection)
        except DBAPIError as error:
            is_disconnected = self._connection is None or error.connection_invalidated
            if not (is_disconnected or isinstance(error, OperationalError)):
                raise
            cause = " ".join(str(error.orig).split())
            raise DatabaseUnavailableError(f"cannot use {self.display_address}: {cause}") from None

    def _open_connection(self) -> Connection:
        # Resolve the address every time, because a private server's host and port can change.
        url = resolve_url(self.address)
        if self.is_sqlite:
            sqlite_file.check_access(url.database or "")
        connection = _get_engine(url).connect()
        self._has_connected = True
        return connection

    def connect_read_only(self) -> Any:
        """Return a new DB-API connection that rejects writes, for use by another library."""
        url = resolve_url(self.address)
        dialect = _get_engine(url).dialect
        args, kwargs = dialect.create_connect_args(url)
        connection: Any = dialect.connect(*args, **kwargs)
        if self.is_sqlite:
            connection.execute("PRAGMA query_only=ON")
        else:
            connection.readonly = True
        return connection

    def close(self) -> None:
        """Close the connection. The next transaction opens a new one."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _HasDatabase(Protocol):
    database: Database


def write_transaction[S: _HasDatabase, **P, T](
    method: Callable[Concatenate[S, Connection, P], T],
) -> Callable[Concatenate[S, P], T]:
    """Decorate a method to run in a write transaction of ``self.database``.

    The method receives the connection after `self`. Callers omit that argument.
    """

    @wraps(method)
    def call_in_transaction(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.database.execute_write(lambda conn: method(self, conn, *args, **kwargs))

    return call_in_transaction


def acquire_lock(connection: Connection, *name_parts: object) -> None:
    """Wait for the advisory lock named by `name_parts`, and hold it until the transaction ends.

    SQLite needs no such lock, because it allows only one write transaction at a time.
    """
    if connection.dialect.name == "postgresql":
        lock_id = int.from_bytes(b"bot") << 32 | zlib.crc32(repr(name_parts).encode())
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({lock_id})")


@cache
def build_insert_or_ignore(dialect: str, table: Table, *returning: Column[Any]) -> Insert:
    """Return an ``INSERT ... ON CONFLICT DO NOTHING`` that yields `returning` for new rows."""
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    statement = insert.on_conflict_do_nothing()
    return statement.returning(*returning) if returning else statement


@lru_cache(maxsize=8)
def _get_engine(url: URL) -> Engine:
    """Return the engine for `url`. It caches server details and compiled SQL, not connections."""
    if url.drivername == "sqlite":
        engine = create_engine(url, poolclass=NullPool)
        event.listen(engine, "connect", sqlite_file.configure_connection)
        return engine
    defaults = {name: value for name, value in _TIMEOUT_OPTIONS.items() if name not in url.query}
    return create_engine(url, poolclass=NullPool, connect_args=defaults, use_native_hstore=False)
