"""The requests that a supervisor sends to its fork server.

They are separate from `messages`, whose imports would delay the start of the fork server.
"""

from dataclasses import dataclass


class ReadinessRequest:
    """A request that the server answers with True, once it has finished its imports."""


class ForkRequest:
    """A request to fork a child process, which the server answers with the child's PID.

    The file descriptor of the child's connection follows it.
    """


@dataclass(frozen=True)
class KillRequest:
    """A request to kill a child process, which the server answers with the child's exit code."""

    pid: int
