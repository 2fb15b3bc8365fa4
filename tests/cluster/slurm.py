"""Helpers that query and control the test cluster independently of botpot."""

import os
import subprocess
from contextlib import suppress

import psutil
import support


def run_slurm_command(*command, **options):
    environment = os.environ | support.EXTRA_ENVIRONMENT
    return subprocess.check_output(
        [*map(str, command)], text=True, env=environment, **options
    ).strip()


def list_queued_jobs(*options, fields="%i"):
    return run_slurm_command(
        "squeue", "--noheader", "--array", f"--format={fields}", *options
    ).splitlines()


def list_job_processes():
    """Return the running processes that belong to jobs of the test cluster."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            environment = process.environ()
            if (
                "SLURM_JOB_ID" in environment
                and environment.get("SLURM_CONF") == os.environ["SLURM_CONF"]
            ):
                processes.append(process)
    return processes


def write_profile(directory, **settings):
    """Write a SLURM profile with `settings` in `directory`, and return its path."""
    profile_file = directory / "site.toml"
    lines = [f"{key} = {value!r}" for key, value in ({"cpus_per_task": 2} | settings).items()]
    profile_file.write_text("\n".join(lines))
    return profile_file


def list_alive_workers(path):
    return [
        worker
        for worker in support.read_database_status(path)["workers"]
        if worker["state"] == "alive"
    ]
