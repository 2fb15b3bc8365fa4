"""Running a private PostgreSQL server as a separate SLURM job."""

import hashlib
import os
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from botpot.db.address import Endpoint, read_endpoint
from botpot.db.server import PrivateServer
from botpot.exceptions import SlurmError
from botpot.slurm import commands
from botpot.slurm.profile import Profile

SERVER_CPU_COUNT = 2
MAX_DEFAULT_SECONDS = 7 * 86400
MAX_LOG_CHARACTERS = 1000
"""How much of the end of a failed job's log is quoted in the error."""


def read_live_endpoint(server: PrivateServer) -> Endpoint | None:
    """Return the endpoint of `server` if it is running. A killed server leaves a stale one."""
    return read_endpoint(server.directory) if server.is_running() else None


def find_server_job(server: PrivateServer) -> commands.Job | None:
    """Return the pending or running job of `server`, if there is one."""
    if endpoint := read_live_endpoint(server):
        jobs = [j for j in commands.list_jobs() if j.id == endpoint.job] if endpoint.job else []
    else:
        # The log file is created on submission, so SLURM need not be asked if it is missing.
        jobs = commands.list_jobs(_get_job_name(server)) if _get_log_file(server).exists() else []
    return next((job for job in jobs if job.is_active), None)


def start_server_job(
    server: PrivateServer,
    profile: Profile,
    arguments: list[str],
    time_seconds: float | None,
    on_message: Callable[[str], None],
) -> None:
    """Submit the server's job unless one is active, and wait until the server accepts connections.

    Parameters
    ----------
    arguments
        Extra options for ``botpot db start`` inside the job.
    time_seconds
        The job's time limit. The default is the partition's maximum, up to a week, so that the
        server outlives the workers.
    on_message
        Called with a message whenever the job is pending for a new reason.

    Raises
    ------
    SlurmError
        If the job ends before the server starts, or its time limit exceeds what the site allows.
    """
    active_job = find_server_job(server)
    job_id = active_job.id if active_job else _submit_job(server, profile, arguments, time_seconds)
    last_reason = None
    while not read_live_endpoint(server):
        job = next((j for j in commands.list_jobs(_get_job_name(server)) if j.id == job_id), None)
        if job is None or job.has_ended:
            output = _get_log_file(server).read_text(errors="replace").strip()[-MAX_LOG_CHARACTERS:]
            raise SlurmError(f"job {job_id} ended before the server was up:\n{output}")
        if job.state == "PENDING" and re.search("PartitionTimeLimit|MaxWall", job.reason):
            commands.run_command("scancel", job_id)
            raise SlurmError(
                f"job {job_id} could never start ({job.reason}); give a shorter --time"
            )
        if job.state == "PENDING" and job.reason not in (last_reason, "None"):
            last_reason = job.reason
            on_message(f"Job {job_id} is pending ({job.reason}). Ctrl-C leaves it in the queue.")
        time.sleep(1)


def stop_server(server: PrivateServer) -> None:
    """Cancel the server's job if it has one, and otherwise stop its process on this machine."""
    if job := find_server_job(server):
        commands.run_command("scancel", job.id)
        server.wait_until_stopped()
    else:
        server.stop()


def _get_job_name(server: PrivateServer) -> str:
    return f"botpot-db-{hashlib.sha256(os.fsencode(server.directory.resolve())).hexdigest()[:8]}"


def _get_log_file(server: PrivateServer) -> Path:
    return server.directory / "job.log"


def _submit_job(
    server: PrivateServer, profile: Profile, arguments: list[str], time_seconds: float | None
) -> str:
    """Submit the server's job and return its ID."""
    time_seconds = time_seconds or min(MAX_DEFAULT_SECONDS, _read_time_limit(profile.partition))
    options = profile.build_sbatch_options() | {
        "job-name": _get_job_name(server),
        "cpus-per-task": SERVER_CPU_COUNT,
        "time": max(1, int(time_seconds // 60)),
        "chdir": server.directory,
        "output": _get_log_file(server).name,
        "signal": "B:USR2@30",
        # A requeued job could start while the first server still runs on an unreachable node.
        "no-requeue": True,
    }
    server.create_directory()
    _get_log_file(server).touch()
    argv = ["-m", "botpot", "db", "start", "--foreground", f"--dir={server.directory}", *arguments]
    command = f"exec {profile.python_command} {shlex.join(argv)}"
    script = "\n".join(["#!/bin/bash", *profile.setup_commands, command]) + "\n"
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    with commands.isolate_environment():
        output = commands.run_command("sbatch", "--parsable", *flags, script=script)
    return output.strip().partition(";")[0]


def _read_time_limit(partition: str | None) -> float:
    """Return the longest time limit, in seconds, of the comma-separated or default partitions."""
    output = commands.run_command("sinfo", "--all", "--noheader", "--format=%P|%l")
    rows = [line.split("|") for line in output.splitlines() if "|" in line]
    # sinfo marks the default partition with a trailing asterisk.
    default_names = [name[:-1] for name, _ in rows if name.endswith("*")]
    names = partition.split(",") if partition else default_names
    limits = [commands.parse_slurm_time(limit) for name, limit in rows if name.rstrip("*") in names]
    return max(limits, default=MAX_DEFAULT_SECONDS)
