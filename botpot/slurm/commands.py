"""Running SLURM's commands. Job states come from `squeue`, since many sites have no `sacct`."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

lazy from submitit.helpers import clean_env

from botpot.exceptions import SlurmError

TIMEOUT_SECONDS = 60

# These select the cluster. Without them, sbatch could use a different cluster from squeue.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_TERMINAL_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_TERMINAL_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


@dataclass(frozen=True)
class Job:
    """A job or array element as `squeue` prints it. The fields are keys of ``status --json``."""

    id: str
    state: str
    reason: str
    node: str
    time_left: str

    @property
    def has_ended(self) -> bool:
        """Whether the job is in a terminal state."""
        return self.state in _TERMINAL_STATES

    @property
    def is_active(self) -> bool:
        """Whether the job is pending or running. A completing job only runs the site's epilog."""
        return not self.has_ended and self.state != "COMPLETING"


@contextmanager
def isolate_environment() -> Iterator[None]:
    """Hide from sbatch the variables of an enclosing job, and those that override its options."""
    preserved = {name: os.environ[name] for name in _CLUSTER_VARIABLES if name in os.environ}
    # Many sites give each job a TMPDIR that is removed when the job ends.
    with clean_env(extra_names=["TMPDIR"] if "SLURM_JOB_ID" in os.environ else []):
        os.environ.update(preserved)
        yield


def run_command(*command: str, script: str = "") -> str:
    """Run a SLURM command with `script` as its standard input, and return its standard output.

    Raises
    ------
    SlurmError
        If the command is not installed, times out or fails.
    """
    # Variables with these prefixes would filter the jobs or change the output format.
    prefixes = ("SQUEUE_", "SCANCEL_", "SINFO_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    try:
        result = subprocess.run(
            command, input=script, capture_output=True, text=True, env=env, timeout=TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        hint = "use a login node, or botpot run"
        raise SlurmError(f"there is no {command[0]} on this machine; {hint}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out after {TIMEOUT_SECONDS} s") from None
    if result.returncode:
        raise SlurmError(result.stderr.strip() or f"{command[0]} exited with {result.returncode}")
    return result.stdout


def list_jobs(job_name: str | None = None) -> list[Job]:
    """Return this user's jobs, one per array element. SLURM lists ended jobs for a few minutes."""
    flags = ["--me", "--all", "--states=all", "--array", "--noheader", "--format=%i|%T|%r|%N|%L"]
    output = run_command("squeue", *flags, *([f"--name={job_name}"] if job_name else []))
    # If a cluster is named, squeue prints a heading despite --noheader.
    return [Job(*line.split("|", 4)) for line in output.splitlines() if "|" in line]


def parse_slurm_time(text: str) -> float:
    """Return the seconds in a duration that SLURM printed, or infinity if it is not a number.

    >>> parse_slurm_time("1-00:10:00"), parse_slurm_time("4:05"), parse_slurm_time("UNLIMITED")
    (87000, 245, inf)
    """
    days, _, clock = text.rpartition("-")
    if not clock[:1].isdigit():
        return float("inf")
    parts = reversed(clock.split(":"))
    return 86400 * int(days or 0) + sum(int(part) * 60**n for n, part in enumerate(parts))
