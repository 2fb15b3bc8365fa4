"""A read-only optuna-dashboard server for one experiment, on loopback with token authentication."""

import re
import secrets
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import parse_qs
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard
from optuna.storages import RDBStorage
from sqlalchemy import NullPool

from botpot.db.queries import read_study_ids
from botpot.exceptions import InputError
from botpot.storage.experiment_directory import ExperimentDirectory

HOST = "127.0.0.1"

_STUDY_PATH_PATTERN = re.compile(r"/(?:api/studies|csv)/(-?\d+)")


class _ExperimentStorage(RDBStorage):
    """An Optuna storage that uses read-only connections and lists one experiment's studies."""

    def __init__(self, directory: ExperimentDirectory) -> None:
        self._directory, self._manifest = directory, directory.read_manifest()
        self.read_study_ids()  # This raises early if the database cannot be opened.
        database = directory.get_database(self._manifest)
        # The URL selects only the SQL dialect, because `creator` opens the connections.
        super().__init__(
            "sqlite://" if database.is_sqlite else "postgresql+psycopg2://",
            engine_kwargs={"creator": database.connect_read_only, "poolclass": NullPool},
            skip_compatibility_check=True,
            skip_table_creation=True,
        )

    def read_study_ids(self) -> set[int]:
        with self._directory.open_database(self._manifest) as database:
            uid = self._manifest.uid
            return database.execute_read(lambda connection: read_study_ids(connection, uid))

    def get_all_studies(self) -> list[Any]:
        study_ids = self.read_study_ids()
        return [study for study in super().get_all_studies() if study._study_id in study_ids]


class Dashboard:
    """An HTTP server for the Optuna dashboard of one experiment.

    The socket listens from construction. Call ``server.serve_forever()`` to handle requests.

    Parameters
    ----------
    directory
        The experiment directory.
    port
        The TCP port on `HOST`. With 0, the operating system chooses a free one.

    Attributes
    ----------
    server
        The WSGI server.
    port
        The port that the server listens on.
    url
        The address to open in a browser. It contains the access token.

    Raises
    ------
    InputError
        If the server cannot listen on `port`.
    """

    def __init__(self, directory: ExperimentDirectory, port: int = 0) -> None:
        self._storage = _ExperimentStorage(directory)
        self._app = optuna_dashboard.wsgi(self._storage)
        self._token = secrets.token_hex(24)
        try:
            self.server = make_server(HOST, port, self._handle_request, _Server, _QuietHandler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error}") from error
        self.port = self.server.server_port
        self.url = f"http://{HOST}:{self.port}/?token={self._token}"

    def _handle_request(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        """Check a WSGI request's token, method and study, then pass it to optuna-dashboard."""

        def send_text(status: str, text: str, *headers: tuple[str, str]) -> list[bytes]:
            start_response(status, [("Content-Type", "text/plain; charset=utf-8"), *headers])
            return [text.encode()]

        # Browsers do not separate cookies by port, so the cookie's name includes the port.
        cookie = f"botpot-{self.port}={self._token}"
        if _has_secret(self._token, parse_qs(environ.get("QUERY_STRING", "")).get("token", [])):
            if environ["PATH_INFO"] == "/":
                set_cookie = ("Set-Cookie", f"{cookie}; Path=/; HttpOnly; SameSite=Lax")
                return send_text("303 See Other", "", set_cookie, ("Location", "/dashboard"))
        elif not _has_secret(cookie, environ.get("HTTP_COOKIE", "").split("; ")):
            return send_text("403 Forbidden", "Open the link that botpot dashboard printed.")
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            allow = ("Allow", "GET")
            return send_text("405 Method Not Allowed", "This dashboard is read-only.", allow)
        study_match = _STUDY_PATH_PATTERN.match(environ["PATH_INFO"])
        if study_match and int(study_match[1]) not in self._storage.read_study_ids():
            return send_text("404 Not Found", "No such study in this experiment.")
        return self._app(environ, start_response)


def _has_secret(secret: str, values: list[str]) -> bool:
    """Return whether `values` contains `secret`, using constant-time comparisons."""
    return any(secrets.compare_digest(secret.encode(), value.encode()) for value in values)


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        """Log nothing, because a request line can contain the token."""
