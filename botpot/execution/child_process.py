"""The supervisor's handles on the fork server and on child processes, which it can kill."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from botpot.db.address import DB_URL_VARIABLE
from botpot.exceptions import SearchError
from botpot.execution.fork_requests import ForkRequest, KillRequest, ReadinessRequest

MAX_FORK_ATTEMPTS = 3

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "BLIS_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "LOKY_MAX_CPU_COUNT",
    ),
    "1",
) | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


class _ForkServer:
    """A thread-safe client that starts `botpot.execution.fork_server` and sends it requests."""

    def __init__(self) -> None:
        self._parent_pid = os.getpid()
        self._lock = threading.Lock()
        self._connection, remote = Pipe()
        with remote:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "botpot.execution.fork_server", str(remote.fileno())],
                pass_fds=[remote.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Child processes run user code, and do not need the database password.
                env={name: value for name, value in os.environ.items() if name != DB_URL_VARIABLE}
                | _SINGLE_THREAD_ENVIRONMENT
                | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                # A new session keeps Ctrl-C from reaching any process but the supervisor.
                start_new_session=True,
            )
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        """Whether the fork server was started by this process and is still running."""
        return self._parent_pid == os.getpid() and self.process.poll() is None

    def fork_child(self, connection: Connection) -> int:
        """Fork a child process that reads its tasks from `connection`, and return its PID."""
        with self._lock:
            self._connection.send(ForkRequest())
            send_handle(self._connection, connection.fileno(), self.process.pid)
            return self._connection.recv()

    def wait_until_ready(self) -> None:
        """Block until the fork server has finished its imports, or has exited.

        Call this before taking a lease, which the imports can outlast on a cluster's file system.
        """
        with self._lock, contextlib.suppress(EOFError, OSError):
            self._connection.send(ReadinessRequest())
            self._connection.recv()

    def kill_child(self, pid: int) -> int:
        """Kill the child process `pid`, and return its exit code."""
        with self._lock:
            try:
                self._connection.send(KillRequest(pid))
                return self._connection.recv()
            except EOFError, OSError:
                return -signal.SIGKILL  # Child processes get SIGKILL when the fork server exits.

    def stop(self) -> None:
        """Kill the fork server, unless this handle was inherited from a parent process."""
        if self._parent_pid == os.getpid():
            self.process.kill()
            self.process.wait()


_server: _ForkServer | None = None
_server_lock = threading.Lock()


def start_fork_server() -> _ForkServer:
    """Return this process's fork server, starting it if it is not running.

    The server imports the numeric libraries in the background. It runs until this process exits, so
    only the first search waits for those imports.
    """
    global _server
    with _server_lock:
        if _server is None or not _server.is_usable:
            _server = _ForkServer()
        return _server


class ChildProcess:
    """A process that executes one task at a time.

    It is forked by the first `send`, and again by the first after each `kill`. A new process
    receives `config` as its first message.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self.connection: Connection | None = None

    def send(self, task: Any) -> None:
        """Send `task`, starting the process if necessary."""
        # If the process has exited, the next `receive` reports it.
        with contextlib.suppress(ConnectionError):
            if self.connection is None:
                self.connection = self._fork_process()
                self.connection.send(self._config)
            self.connection.send(task)

    def receive(self) -> Any:
        """Return the next message. Raise `EOFError` or `OSError` if the process has exited."""
        assert self.connection is not None
        return self.connection.recv()

    def get_memory_bytes(self) -> int:
        """Return the resident set size, or 0 if the process no longer exists."""
        try:
            return self._process.memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def kill(self) -> int:
        """Kill the process and return its exit code, which is -N if signal N terminated it."""
        if self.connection is None:
            return 0
        exit_code = self._fork_server.kill_child(self._process.pid)
        self.connection.close()
        self.connection = None
        return exit_code

    def _fork_process(self) -> Connection:
        """Fork the process, restarting the fork server after each failed attempt."""
        for _ in range(MAX_FORK_ATTEMPTS):
            self._fork_server = start_fork_server()
            parent_end, child_end = Pipe()
            try:
                with child_end:
                    self._process = psutil.Process(self._fork_server.fork_child(child_end))
                return parent_end
            except EOFError, OSError, psutil.NoSuchProcess:
                parent_end.close()
                self._fork_server.stop()
        raise SearchError("cannot start a child process; its error output is above")


def wait_for_children(children: list[ChildProcess], timeout: float) -> list[ChildProcess]:
    """Return the children that have sent a message or exited, waiting up to `timeout` seconds."""
    by_connection: dict[Any, ChildProcess] = {child.connection: child for child in children}
    return [by_connection[connection] for connection in wait(list(by_connection), timeout)]


def describe_exit(code: int) -> str:
    """Return a description of an exit code, such as "killed by SIGSEGV"."""
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
