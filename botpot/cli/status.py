"""The implementation of the `status` and `logs` commands."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from botpot.cli import display
from botpot.exceptions import DatabaseUnavailableError, SlurmError
from botpot.execution.status import read_status
from botpot.slurm import workers
from botpot.storage.experiment_directory import ExperimentDirectory

WATCH_INTERVAL_SECONDS = 5
MAX_TABLE_ROWS = 8

Status = dict[str, Any]
"""The JSON object that ``botpot status --json`` prints, or some of its keys."""


def show_status(path: Path, *, as_json: bool, watch: bool) -> None:
    """Print the status. With `watch`, repeat until all runs end, even through database outages."""
    directory = ExperimentDirectory(path)
    while True:
        try:
            status = read_status_with_jobs(directory)
        except DatabaseUnavailableError as error:
            job_lines = _format_jobs(_read_jobs(directory))
            if not watch:
                raise DatabaseUnavailableError("\n".join([str(error), *job_lines])) from None
            display.print_message("\n".join([f"error: {error}", *job_lines]))
        else:
            status["stalled"] = diagnose_stall(status, directory)
            text = json.dumps(status, allow_nan=False) if as_json else _format_status(status)
            print(text, flush=True)
            if not watch or all(map(display.has_ended, status["runs"])):
                return
        time.sleep(WATCH_INTERVAL_SECONDS)


def show_logs(path: Path, line_count: int, *, follow: bool) -> None:
    """Replace this process with `tail` on the job and worker logs, if there are any."""
    directory = ExperimentDirectory(path)
    directory.read_manifest()  # This raises if `path` is not an experiment directory.
    logs = [*directory.slurm_directory.glob("*.out"), *directory.log_directory.glob("*.log")]
    files = sorted((log for log in logs if follow or log.stat().st_size), key=os.path.getmtime)
    if not files:
        print(f"Nothing has been logged in {directory.path} yet.")
        return
    os.execvp("tail", ["tail", "-v", "-n", str(line_count), *["-F"] * follow, *map(str, files)])


def read_status_with_jobs(directory: ExperimentDirectory) -> Status:
    """Return the status from the database, extended and corrected with the SLURM job states."""
    # Jobs are read first. A worker that registers between the two reads is then included, and one
    # whose job has ended has already recorded its exit reason.
    job_status = _read_jobs(directory)
    status = read_status(directory) | job_status
    ended_jobs = {job["id"]: job for job in job_status["jobs"] if job["ended"]}
    for worker in status["workers"]:
        # SLURM reports that a job has ended before its worker's lease expires.
        if (job := ended_jobs.get(worker["job"])) and worker["state"] in ("alive", "lost"):
            worker |= {"state": "lost", "reason": f"its job is {job['state']} ({job['reason']})"}
    if not any(worker["state"] == "alive" for worker in status["workers"]):
        status["evaluating"] = []
        for run in status["runs"]:
            run["state"] = run["state"].replace("running", "paused")
    return status


def diagnose_stall(status: Status, directory: ExperimentDirectory) -> str | None:
    """Explain why an unfinished experiment cannot progress, and how to resume it.

    Return None if all runs have ended, a worker is alive, or a job may still be queued.
    """
    has_live_worker = any(worker["state"] == "alive" for worker in status["workers"])
    may_have_jobs = status["slurm_error"] or not all(job["ended"] for job in status["jobs"])
    if has_live_worker or may_have_jobs or all(map(display.has_ended, status["runs"])):
        return None
    lines = ["No worker is alive."]
    logs = sorted(directory.slurm_directory.glob("*.out"), key=os.path.getmtime)
    if status["workers"]:
        last = min(status["workers"], key=lambda worker: worker["silent_seconds"])
        cause = last["reason"] or ("cancelled" if last["state"] == "cancelled" else "it vanished")
        lines.append(f"The last was worker {last['id']} on {last['host']}: {cause}.")
        job_logs = list(directory.slurm_directory.glob(f"{last['job']}_0_log.out"))
        logs = job_logs or logs or [Path(last["log"])]
    elif status["jobs"]:
        job = status["jobs"][-1]
        lines.append(f"Job {job['id']} is {job['state']} ({job['reason']}) and never joined.")
    if logs and logs[-1].exists():
        lines.append(f"Its log: {logs[-1]}")
    return "\n".join([*lines, f"Resume: {display.format_resume_command(directory)}"])


def _read_jobs(directory: ExperimentDirectory) -> Status:
    try:
        jobs = workers.list_worker_jobs(directory)
    except SlurmError as error:
        return {"jobs": [], "slurm_error": str(error)}
    return {"jobs": [asdict(job) | {"ended": job.has_ended} for job in jobs], "slurm_error": None}


def _format_jobs(status: Status) -> list[str]:
    """Return a line with the job counts by state or with SLURM's error, or no line without jobs."""
    if status["slurm_error"]:
        return [f"SLURM: {status['slurm_error']}"]
    counts = Counter(
        job["state"].lower() + (f" ({job['reason']})" if job["state"] == "PENDING" else "")
        for job in status["jobs"]
    )
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    return [f"SLURM jobs: {summary}"] if counts else []


def _format_rows(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> list[str]:
    """Return a list with one table of at most `MAX_TABLE_ROWS` rows, or an empty list."""
    footer = f"\nand {len(rows) - MAX_TABLE_ROWS} more" if len(rows) > MAX_TABLE_ROWS else ""
    return [display.format_table([header, *rows[:MAX_TABLE_ROWS]]) + footer] if rows else []


def _format_status(status: Status) -> str:
    runs = status["runs"]
    live_workers = [worker for worker in status["workers"] if worker["state"] == "alive"]
    # Overdue workers come first, so that truncating the table does not hide them.
    live_workers.sort(key=lambda worker: -worker["silent_seconds"] * _is_overdue(worker))
    worker_rows = [
        (w["id"], w["host"], w["pid"], w["job"] or "-", w["slots"], _format_heartbeat_age(w))
        for w in live_workers
    ]
    evaluation_rows = [
        (display.format_duration(row["seconds"]), row["worker"], row["dataset"], row["pipeline"])
        for row in status["evaluating"]
    ]
    failed_runs = [run for run in runs if run["state"] == "failed"]
    sections = [
        display.format_run_table(runs),
        *(f"{display.get_run_name(run)} failed: {run['reason']}" for run in failed_runs),
        *_format_jobs(status),
        *_format_rows(("worker", "host", "pid", "job", "slots", "seen"), worker_rows),
        *_format_rows(("running for", "worker", "dataset", "pipeline"), evaluation_rows),
        status["stalled"],
    ]
    return "\n\n".join(filter(None, sections))


def _is_overdue(worker: dict[str, Any]) -> bool:
    """Return whether more than half of the worker's lease has passed since its last heartbeat."""
    return worker["silent_seconds"] > worker["lease_seconds"] / 2


def _format_heartbeat_age(worker: dict[str, Any]) -> str:
    age = display.format_duration(worker["silent_seconds"])
    return f"{age} ago, overdue" if _is_overdue(worker) else f"{age} ago"
