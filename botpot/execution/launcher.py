"""Running a worker in the current process, for a CLI command, an estimator or a SLURM job."""

import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from botpot.db.queries import read_progress
from botpot.db.records import Progress
from botpot.execution.child_process import start_fork_server
from botpot.execution.worker import ExitReason, StopError, Worker, WorkerConfig
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest
from botpot.versions import get_installed_versions

DATABASE_TIMEOUT_SECONDS = 1800
"""How long a worker retries a database that is unreachable or has no free connection."""


@dataclass(frozen=True)
class WorkerExit:
    """The reason why a worker exited, and the amount of work that it did."""

    reason: str
    """The value of an `ExitReason`, or a message that names the stop signal."""
    signal: signal.Signals | None
    """The signal that stopped the worker, if any. Cancellation is reported as SIGTERM."""
    task_count: int
    """The number of tasks that ended, including those that failed."""


def run_worker(
    directory: ExperimentDirectory,
    config: WorkerConfig,
    *,
    start_time: float,
    on_progress: Callable[[list[Progress]], None] | None = None,
) -> WorkerExit:
    """Run a worker until it has no work left, is cancelled or receives a stop signal.

    Parameters
    ----------
    directory
        The directory of an initialized experiment.
    config
        The worker's slot count, run assignment and lease duration.
    start_time
        The `time.monotonic` value from which the wall time of the first runs is counted, or 0 to
        count from the first heartbeat.
    on_progress
        Called after each heartbeat with the progress of the worker's own runs if
        `config.workers_per_run` is set, or else of all runs.
    """
    manifest = directory.read_manifest()
    _warn_if_versions_changed(manifest)
    with directory.get_database(manifest) as database, _catch_stop_signals() as signals:

        def check_stop() -> None:
            if signals:
                raise StopError(f"stopped by {signals[0].name}")

        def sleep_unless_stopped(seconds: float) -> None:
            check_stop()
            time.sleep(seconds)

        def report_progress(owned_runs: list[Progress]) -> None:
            if on_progress and config.workers_per_run:
                on_progress(owned_runs)
            elif on_progress:
                on_progress(database.execute_read(partial(read_progress, experiment=manifest.uid)))

        database.retry_timeout_seconds = DATABASE_TIMEOUT_SECONDS
        database.sleep = sleep_unless_stopped
        try:
            directory.verify_database(database, manifest)
            start_fork_server().wait_until_ready()
            worker = Worker(directory, database, config, check_stop)
        except StopError as stop:
            return WorkerExit(str(stop), signals[0], task_count=0)
        reason = worker.run(start_time=start_time, on_heartbeat=report_progress)
        if not signals:
            with suppress(StopError):
                report_progress([])
    cancel_signal = signal.SIGTERM if reason == ExitReason.CANCELLED else None
    return WorkerExit(reason, signals[0] if signals else cancel_signal, worker.task_count)


def _warn_if_versions_changed(manifest: Manifest) -> None:
    changes = [
        f"{name} {manifest.versions[name]} is now {version}"
        for name, version in get_installed_versions().items()
        if manifest.versions.get(name, version) != version
    ]
    if changes:
        message = f"since the experiment began, {', '.join(changes)}"
        warnings.warn(f"{message}; new trials may not be repeatable", stacklevel=3)


@contextmanager
def _catch_stop_signals() -> Iterator[list[signal.Signals]]:
    """Yield a list that collects SIGINT, SIGTERM and SIGUSR2 (SLURM's time-limit warning).

    Deferring them lets the worker stop between transactions. Only the main thread can install
    signal handlers, so in any other thread the list stays empty.
    """
    signals: list[signal.Signals] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signum: signal.signal(signum, lambda received, _: signals.append(signal.Signals(received)))
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
        if is_main_thread
    }
    try:
        yield signals
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
