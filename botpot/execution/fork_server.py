"""A process that imports the numeric libraries once and forks a worker's children on request.

A fork takes milliseconds, whereas a new interpreter takes seconds. Forking from this process is
also safe if the user's process has threads. Unlike the fork server of `multiprocessing`, it never
imports the user's ``__main__``, so notebooks and scripts with no ``__main__`` guard work.

`botpot.execution.child_process` runs it as ``python -m botpot.execution.fork_server FD``, where FD
is the file descriptor of its connection to the supervisor.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from botpot.execution.fork_requests import ForkRequest, KillRequest, ReadinessRequest
lazy from botpot.execution import task_handlers

_PR_SET_PDEATHSIG = 1
"""The Linux `prctl` option that sets the signal that a process receives when its parent exits."""


def main(connection: Connection) -> None:
    """Import the task handlers, then serve requests until the supervisor disconnects."""
    # SLURM signals every process of a job. Only the supervisor may act on that, or a valid pipeline
    # would be recorded as crashed. Child processes inherit these dispositions.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    gc.disable()  # Imports create little garbage, and collections slow them down.
    # This resolves the lazy import, so that forked children inherit the modules.
    serve_tasks = task_handlers.serve_tasks
    gc.freeze()  # A collection in a child would otherwise write to, and so copy, the shared pages.
    gc.enable()
    _serve_requests(connection, serve_tasks)


def _serve_requests(connection: Connection, serve_tasks: Callable[[Connection], None]) -> None:
    """Respond to the supervisor's requests until it disconnects; see `fork_requests`."""
    child_pids: set[int] = set()
    try:
        while True:
            match connection.recv():
                case ReadinessRequest():
                    connection.send(True)
                case ForkRequest():
                    pid = _fork_child(connection, serve_tasks)
                    child_pids.add(pid)
                    connection.send(pid)
                case KillRequest(pid=pid):
                    child_pids.remove(pid)
                    connection.send(_kill_child(pid))
    except EOFError, OSError:
        # The connection closes when the supervisor exits, even if it was killed.
        for pid in child_pids:
            _kill_child(pid)


def _fork_child(connection: Connection, serve_tasks: Callable[[Connection], None]) -> int:
    """Fork a child that serves the file descriptor received on `connection`. Return its PID."""
    server_pid = os.getpid()
    descriptor = recv_handle(connection)
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        connection.close()
        _initialize_child(server_pid)
        serve_tasks(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _initialize_child(server_pid: int) -> None:
    """Start a new process group and, on Linux, request SIGKILL when the fork server exits."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The fork server may have exited before the `prctl` call.
    if os.getppid() != server_pid:
        os._exit(1)


def _kill_child(pid: int) -> int:
    """Kill a child process and its process group, and return its exit code.

    A child that has already exited retains its original exit code.
    """
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)
