"""The implementation of the commands that search on this machine: `fit`, `run` and `worker`.

Results go to standard output, and all other messages to standard error.
"""

import hashlib
import json
import signal
import time
from pathlib import Path

from botpot.cli import cluster, display, experiments
from botpot.cli.display import print_message
from botpot.cli.experiments import DEFAULT_OUTPUT_ROOT, ExperimentSource, report_exit_code
from botpot.cli.options import START_TIME
from botpot.cli.progress import display_progress
from botpot.config.experiment import Experiment
from botpot.db.heartbeat import DEFAULT_LEASE_SECONDS
from botpot.exceptions import SearchError
from botpot.execution.launcher import WorkerExit, run_worker
from botpot.execution.resources import get_usable_cpu_count
from botpot.execution.worker import ExitReason, WorkerConfig
from botpot.settings import validate_duration
from botpot.slurm.workers import REQUEUE_EXIT_CODE
from botpot.storage.experiment_directory import ExperimentDirectory
lazy from botpot.analysis import load
lazy from botpot.analysis.assessment import assess_model
lazy from botpot.execution.finalization import save_model
lazy from botpot.search.methods.registry import find_method


def run_fit(
    experiment: Experiment,
    out: Path | None,
    slot_count: int | None,
    profile_file: Path | None,
    *,
    as_json: bool,
) -> int:
    """Run `botpot fit` and return its exit code.

    With `profile_file`, the search runs on SLURM. Otherwise its wall-time budget is measured from
    the start of the command.
    """
    directory = ExperimentDirectory(out or DEFAULT_OUTPUT_ROOT / _make_directory_name(experiment))
    source, saved_files = ExperimentSource(experiment, directory, Path.cwd()), []
    if profile_file:
        manifest = cluster.launch_jobs(source, profile_file)
        stop_signal = cluster.wait_for_runs(directory)
    else:
        manifest = experiments.initialize_or_resume(source)
        stop_signal = _run_with_progress(directory, slot_count, START_TIME).signal
        saved_files = _save_interim_models(directory) if stop_signal else []

    results = load(directory.path)
    [(run_name, run)] = results.summaries.items()
    if run["state"] == "failed":
        raise SearchError(run["reason"])
    summary, model_file = manifest.tables[run_name.dataset], directory.get_model_file(run_name)
    if run["state"] == "finished" and not as_json:
        for caution in assess_model(results, run_name).cautions:
            display.print_note(caution)
    run |= {
        "rows": summary.rows,
        "columns": summary.columns,
        "test_rows": summary.test_rows,
        "notes": summary.notes,
        "directory": str(directory.path),
        "model": str(model_file) if saved_files or run["state"] == "finished" else None,
    }
    print(json.dumps(run, allow_nan=False) if as_json else display.format_fit_summary(run))
    return report_exit_code([run], stop_signal)


def run_experiment(path: Path, out: Path | None, slot_count: int | None) -> int:
    """Run `botpot run` and return its exit code."""
    source = experiments.read_source(path, out)
    experiments.initialize_or_resume(source)
    stop_signal = _run_with_progress(source.directory, slot_count, time.monotonic()).signal
    if stop_signal:
        _save_interim_models(source.directory)
    return report_exit_code(experiments.print_results(source.directory), stop_signal)


def join_experiment(path: Path, slot_count: int | None, workers_per_run: int, lease: str) -> int:
    """Run `botpot worker` and return its exit code."""
    lease_seconds = validate_duration(lease, "lease")
    directory = ExperimentDirectory(path)
    worker_exit = _run_with_progress(directory, slot_count, 0.0, workers_per_run, lease_seconds)
    if worker_exit.reason == ExitReason.ALL_RUNS_ENDED and directory.job_name_file.exists():
        # The batch script cancels the pending jobs if this file exists.
        directory.ended_file.touch()
    print_message(f"Leaving after {worker_exit.task_count} tasks: {worker_exit.reason}.")
    if worker_exit.signal != signal.SIGUSR2:
        return report_exit_code([], worker_exit.signal)
    # SIGUSR2 is SLURM's wall-time warning. A job that completed no task would requeue forever.
    if worker_exit.task_count:
        return REQUEUE_EXIT_CODE
    raise SearchError("no task ended within the job's wall time; raise it, or lower eval_timeout")


def _make_directory_name(experiment: Experiment) -> str:
    """Return the experiment's name with a hash of its settings, so that a repeated `fit` resumes.

    The hash omits what may change on resuming: `stop`, and an open-ended method's budget amounts.
    """
    settings = experiment.model_dump(mode="json", exclude={"stop"}, exclude_defaults=True)
    [dataset] = settings["datasets"]
    for key in dataset.keys() & {"path", "test"}:
        dataset[key] = str(Path(dataset[key]).resolve())
    if find_method(experiment.methods[0].name).open_ended:
        settings["budget"] = [unit for unit, amount in experiment.budget if amount]
    return f"{experiment.name}-{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]}"


def _run_with_progress(
    directory: ExperimentDirectory,
    slot_count: int | None,
    start_time: float,
    workers_per_run: int | None = None,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> WorkerExit:
    """Run a worker while showing its progress. By default it has a slot for each usable CPU."""
    slots = slot_count or get_usable_cpu_count()
    config = WorkerConfig(slots=slots, workers_per_run=workers_per_run, lease_seconds=lease_seconds)
    with display_progress(directory.read_manifest()) as on_progress:
        worker_exit = run_worker(directory, config, start_time=start_time, on_progress=on_progress)
    if worker_exit.signal and workers_per_run is None:
        print_message(f"The search was {worker_exit.reason}. The same command resumes.")
    return worker_exit


def _save_interim_models(directory: ExperimentDirectory) -> list[Path]:
    """Fit and save the best model so far of each interrupted run, and return the model files."""
    results, files = load(directory.path), []
    for name, run in results.summaries.items():
        if run["state"] in ("paused", "finishing") and run["cv_loss"] is not None:
            files.append(directory.get_model_file(name))
            print_message(f"Saving the best model so far as {files[-1]} (Ctrl-C skips this)")
            save_model(directory, name, results.model(name.dataset, name.method, name.seed))
    return files
