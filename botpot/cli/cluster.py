"""The implementation of the SLURM commands: `submit`, `prepare` and `cancel`."""

import json
import os
import shlex
import signal
import time
from functools import partial
from pathlib import Path
from typing import Any

from botpot.cli import display, experiments
from botpot.cli.display import print_message
from botpot.cli.experiments import ExperimentSource, initialize_or_resume, read_source
from botpot.cli.progress import display_progress
from botpot.cli.status import diagnose_stall, read_status_with_jobs
from botpot.db.address import (
    DB_URL_VARIABLE,
    get_default_server_directory,
    is_private,
    read_endpoint,
)
from botpot.db.heartbeat import cancel_workers
from botpot.db.queries import read_progress
from botpot.db.records import OPEN_STATES
from botpot.db.server import PrivateServer
from botpot.exceptions import DatabaseUnavailableError, InputError, SearchError
from botpot.execution.status import read_status
from botpot.files import write_atomically
from botpot.slurm import commands, database, workers
from botpot.slurm.profile import Profile, merge_profile
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest
lazy from botpot.execution.dataset_loading import EstimatorInputs
lazy from botpot.execution.initialization import validate_experiment
lazy from botpot.execution.launcher import DATABASE_TIMEOUT_SECONDS

DATABASE_POLL_SECONDS = 2
SQUEUE_POLL_SECONDS = 10


def find_shared_address() -> str | None:
    """Return BOTPOT_DB_URL, or else the default private server's directory if it is running."""
    directory = get_default_server_directory()
    return os.environ.get(DB_URL_VARIABLE) or (str(directory) if read_endpoint(directory) else None)


def submit_experiment(
    path: Path, out: Path | None, profile_file: Path | None, *, wait: bool, dry_run: bool
) -> int:
    """Run `botpot submit` and return its exit code."""
    source = read_source(path, out)
    if dry_run:
        return _print_dry_run(source, profile_file)
    launch_jobs(source, profile_file)
    if not wait:
        return 0
    stop_signal = wait_for_runs(source.directory)
    return experiments.report_exit_code(experiments.print_results(source.directory), stop_signal)


def prepare_experiment(path: Path, out: Path | None) -> int:
    """Run `botpot prepare` and return its exit code."""
    source = read_source(path, out)
    manifest = initialize_or_resume(source, _require_postgresql(source.directory))
    workers.prepare_directory(source.directory)
    print_message(f"{len(manifest.experiment.runs)} runs are ready for workers.")
    print(source.directory.path)
    return 0


def launch_jobs(source: ExperimentSource, profile_file: Path | None) -> Manifest:
    """Validate the settings, SLURM, the data and the database, then submit the missing jobs."""
    directory, settings = source.directory, _read_slurm_settings(source, profile_file)
    profile = Profile.parse(settings)
    workers.check_log_path(directory)
    address = _require_postgresql(directory)
    # This raises if SLURM is unreachable, before anything is written.
    commands.list_jobs(workers.get_job_name(directory))
    manifest = initialize_or_resume(source, address)
    with write_atomically(directory.profile_file) as file:
        file.write(json.dumps(settings, indent=2).encode())
    status = read_status(directory)
    open_run_count = sum(not display.has_ended(run) for run in status["runs"])
    _warn_if_server_ends_first(status["database"], profile)

    submission = workers.submit_jobs(directory, profile, open_run_count)
    if error := submission.error:
        print_message(f"SLURM took no more jobs; those that it took can do all the runs. {error}")
    if submission.submitted_count:
        cost = _format_cost(profile, submission.submitted_count)
        print_message(f"Submitted job {', '.join(submission.array_ids)}: {cost}")
    else:
        queued = f"{submission.existing_count} workers are queued"
        print_message(f"Nothing to submit: {open_run_count} runs are open and {queued}.")
    return manifest


def wait_for_runs(directory: ExperimentDirectory) -> signal.Signals | None:
    """Show progress until every run has ended.

    Ctrl-C returns SIGINT and leaves the jobs running. Raises `SearchError` if runs are unfinished
    and no worker or job is left.
    """
    manifest, next_check_time = directory.read_manifest(), time.monotonic() + SQUEUE_POLL_SECONDS
    try:
        with directory.open_database(manifest) as db, display_progress(manifest) as on_progress:
            db.retry_timeout_seconds = DATABASE_TIMEOUT_SECONDS
            while True:
                runs = db.execute_read(partial(read_progress, experiment=manifest.uid))
                on_progress(runs)
                if all(progress.run.state not in OPEN_STATES for progress in runs):
                    return None
                if time.monotonic() >= next_check_time:
                    next_check_time = time.monotonic() + SQUEUE_POLL_SECONDS
                    _raise_if_stalled(directory)
                time.sleep(DATABASE_POLL_SECONDS)
    except KeyboardInterrupt:
        quoted_path = shlex.quote(str(directory.path))
        print_message(f"The jobs go on. To stop them: botpot cancel {quoted_path}")
        return signal.SIGINT


def cancel_experiment(path: Path) -> int:
    """Run `botpot cancel` and return its exit code."""
    directory = ExperimentDirectory(path)
    manifest = directory.read_manifest()
    try:
        job_count = workers.cancel_jobs(directory)
    finally:
        # Cancelling in the database stops workers that run outside these jobs, and releases the
        # leases of workers that were killed.
        try:
            with directory.open_database(manifest) as db:
                db.execute_write(lambda connection: cancel_workers(connection, manifest.uid))
        except DatabaseUnavailableError as error:
            print_message(f"Workers outside SLURM could not be told to stop: {error}")
    resume_command = display.format_resume_command(directory)
    print(f"Cancelled {job_count} jobs and told all workers to stop. Resume: {resume_command}")
    return 0


def _raise_if_stalled(directory: ExperimentDirectory) -> None:
    try:
        reason = diagnose_stall(read_status_with_jobs(directory), directory)
    except DatabaseUnavailableError:
        return
    if reason:
        raise SearchError(reason)


def _read_slurm_settings(source: ExperimentSource, profile_file: Path | None) -> dict[str, Any]:
    """Return the SLURM settings. Resuming a directory without `profile_file` reuses the last."""
    stored_file = source.directory.profile_file
    if source.import_root is None and profile_file is None and stored_file.exists():
        return json.loads(stored_file.read_bytes())
    return merge_profile(source.experiment.slurm, profile_file)


def _require_postgresql(directory: ExperimentDirectory) -> str:
    """Return the address of the experiment's database. Raise unless it is PostgreSQL."""
    manifest = directory.find_manifest()
    address = directory.get_database(manifest).address if manifest else find_shared_address()
    if address is None or address.startswith("sqlite"):
        hint = ", and choose another output directory" if manifest else ""
        raise InputError(
            "workers on several nodes need PostgreSQL, as SQLite is safe on one machine only."
            f" Run `botpot db start` or set {DB_URL_VARIABLE} to a PostgreSQL URL{hint}"
        )
    return address


def _warn_if_server_ends_first(address: str, profile: Profile) -> None:
    job = database.find_server_job(PrivateServer(Path(address))) if is_private(address) else None
    if job and commands.parse_slurm_time(job.time_left) < profile.time:
        print_message(
            f"The database's job has {job.time_left} left, less than a worker's time. If it ends"
            " first, start it again; workers wait half an hour for it, and nothing is lost."
        )


def _print_dry_run(source: ExperimentSource, profile_file: Path | None) -> int:
    profile, config = Profile.parse(_read_slurm_settings(source, profile_file)), source.experiment
    workers.check_log_path(source.directory)
    if source.import_root:
        for loaded in validate_experiment(config, EstimatorInputs(), source.import_root):
            print_message(display.format_dataset_summary(loaded.config, loaded.summary))
    run_count = len(config.runs)
    job_count = workers.count_required_jobs(profile, run_count)
    print(workers.build_batch_script(source.directory, profile, job_count))
    print(f"\n# {run_count} runs of {config.budget}: {_format_cost(profile, job_count)}")
    return 0


def _format_cost(profile: Profile, job_count: int) -> str:
    core_hours = job_count * profile.cpus_per_task * profile.time_minutes / 60
    duration = display.format_duration(profile.time)
    resources = f"{job_count} workers of {profile.cpus_per_task} CPUs for {duration}"
    return f"{resources}, at most {round(core_hours, 2):,} core-hours before any requeue."
