"""Database addresses.

An address is either a URL or the absolute path of a private server's directory. In the second case,
a file in that directory gives the server's current host and port.
"""

import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from botpot.exceptions import DatabaseUnavailableError, InputError

DB_URL_VARIABLE = "BOTPOT_DB_URL"
"""The environment variable that holds the address of the database."""
ENDPOINT_FILE = "endpoint.json"


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """The location of a private server, which is written to `ENDPOINT_FILE` at every start."""

    host: str
    """The host name or IP address that the server listens on."""
    port: int
    machine: str
    """The host name of the machine that runs the server."""
    job: str | None
    """The id of the SLURM job that is dedicated to the server, if any."""


def get_default_server_directory() -> Path:
    """Return the directory of the private server that ``botpot db`` uses by default."""
    if os.geteuid() == 0:
        # Under root, PostgreSQL runs as another user, who cannot access root's home directory.
        return Path("/var/lib/botpot/db")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "botpot/db"


def is_private(address: str) -> bool:
    """Return whether `address` is the directory of a private server rather than a URL."""
    return address.startswith("/")


def get_password_file(server_directory: Path, role: str) -> Path:
    """Return the path of the file that holds a private server's password for `role`."""
    return server_directory / f"{role}.password"


def read_endpoint(server_directory: Path) -> Endpoint | None:
    """Return a private server's endpoint, or None if the server was stopped or never started.

    A server that was killed leaves a stale endpoint.
    """
    try:
        return Endpoint(**json.loads((server_directory / ENDPOINT_FILE).read_bytes()))
    except FileNotFoundError:
        return None


def resolve_url(address: str) -> URL:
    """Return the SQLAlchemy URL for `address`, including any password.

    Raises
    ------
    InputError
        If `address` is malformed, has an unsupported driver, or is an unreadable directory.
    DatabaseUnavailableError
        If `address` is the directory of a private server that has no endpoint.
    """
    if is_private(address):
        return _resolve_private_url(Path(address))
    try:
        # The text after an unescaped @ in a password would be parsed as the host name, and would
        # then appear in error messages. For the same reason, the error below omits `address`.
        url = None if re.search("[@?].*@", address) else make_url(address)
    except ArgumentError, ValueError:
        url = None
    if url is None:
        raise InputError(
            f"{DB_URL_VARIABLE} must be a URL like postgresql://user:password@host/name, with any @"
            " or ? in the password written as %40 or %3F, or the absolute path of a private server"
        )
    if url.drivername in ("postgres", "postgresql"):
        # SQLAlchemy's default PostgreSQL driver is psycopg 3, but botpot depends on psycopg2.
        return url.set(drivername="postgresql+psycopg2")
    if url.drivername not in ("sqlite", "postgresql+psycopg2"):
        raise InputError(f"the database must be postgresql or sqlite, not {url.drivername}")
    return url


def remove_password(address: str) -> str:
    """Return `address` without its password, so that it is safe to print and to store."""
    if is_private(address):
        return address
    url = resolve_url(address)
    query = {key: value for key, value in url.query.items() if "password" not in key}
    parts = (url.username, None, url.host, url.port, url.database, query)
    return str(URL.create(url.get_backend_name(), *parts))


def _resolve_private_url(directory: Path) -> URL:
    try:
        endpoint = read_endpoint(directory)
        if endpoint is None:
            command = f"botpot db start --dir {shlex.quote(str(directory))}"
            raise DatabaseUnavailableError(f"no server is running; start it: {command}")
        password = get_password_file(directory, "botpot").read_text()
    except OSError as error:
        raise InputError(f"cannot use the private server in {directory}: {error}") from error
    # Require SCRAM, so that another process at a stale endpoint cannot request the password in
    # cleartext.
    query = {"require_auth": "scram-sha-256"}
    location = (endpoint.host, endpoint.port, "botpot")
    return URL.create("postgresql+psycopg2", "botpot", password, *location, query)
