"""The status of an experiment as JSON values. To load quickly, it imports no numeric library."""

import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from botpot.config.run_name import RunName
from botpot.db.heartbeat import is_alive
from botpot.db.queries import read_progress, read_running_evaluations, read_workers
from botpot.db.records import Progress
from botpot.exceptions import DatabaseUnavailableError
from botpot.execution.budget import get_spent_fraction
from botpot.pipelines.graph import Pipeline
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest

_RESULT_KEYS = (
    "best_trial",
    "pipeline",
    "formula",
    "members",
    "starts",
    "test_loss",
    "baseline_loss",
    "baseline_cv_loss",
    "single_cv_loss",
    "single_test_loss",
    "model_bytes",
    "seconds_per_row",
)
_WORKER_KEYS = ("id", "host", "pid", "job", "slots", "reason", "silent_seconds", "lease_seconds")


def summarise_run(progress: Progress, manifest: Manifest) -> dict[str, Any]:
    """Return a run's summary from its progress in the database.

    The state "searching" is reported as "running" if the run has an owner, or else as "paused" if
    it has steps, or else as "pending". "seconds_left" is extrapolated from the budget spent.
    """
    run, statistics = progress.run, progress.statistics
    state: str = run.state
    if state == "searching":
        state = "running" if run.keeper_id else "paused" if run.steps else "pending"
    is_searching = run.state == "searching"
    time_limit = run.limits.time if is_searching else None
    values = {
        "state": state,
        "reason": run.reason,
        "trials": statistics.finished,
        "failures": statistics.failures,
        "cv_loss": statistics.best_loss,
        "cpu_seconds": statistics.cpu_seconds,
        "wall_seconds": run.wall_seconds,
    }
    spent = get_spent_fraction(progress) if is_searching else 1.0
    seconds_left = run.wall_seconds * (1 - spent) / spent if is_searching and spent else time_limit
    summary = _build_summary(run.name, manifest, values | dict(run.result or {}))
    return summary | {"budget_spent": spent, "seconds_left": seconds_left}


def read_stored_summary(
    directory: ExperimentDirectory, run_name: RunName, manifest: Manifest
) -> dict[str, Any] | None:
    """Return a run's summary from its result file, or None if it has no result file."""
    result_file = directory.get_result_file(run_name)
    if not result_file.exists():
        return None
    summary = _build_summary(run_name, manifest, json.loads(result_file.read_bytes()))
    return summary | {"budget_spent": 1.0, "seconds_left": None}


def make_unknown_summary(run_name: RunName, manifest: Manifest, reason: str) -> dict[str, Any]:
    """Return a placeholder summary for a run that has not ended, if its database is unreadable."""
    counters = ("trials", "failures", "cpu_seconds", "wall_seconds", "budget_spent")
    unknown_state = {"state": "unknown", "reason": reason, "seconds_left": None}
    return _build_summary(run_name, manifest, dict.fromkeys(counters, 0) | unknown_state)


def summarise_runs(
    runs: list[Progress], live_worker_ids: Collection[int], manifest: Manifest
) -> list[dict[str, Any]]:
    """Return the summary of each run. One whose owner is not in `live_worker_ids` is "paused"."""
    summaries = [summarise_run(progress, manifest) for progress in runs]
    for summary, progress in zip(summaries, runs, strict=True):
        if summary["state"] == "running" and progress.run.keeper_id not in live_worker_ids:
            summary["state"] = "paused"
    return summaries


def read_status(directory: ExperimentDirectory) -> dict[str, Any]:
    """Return the status of the experiment's runs, workers and running evaluations.

    If the database is unavailable, the runs' result files are read instead. Raise
    `DatabaseUnavailableError` if some run has none.
    """
    manifest = directory.read_manifest()
    uid = manifest.uid
    database = directory.get_database(manifest)
    status: dict[str, Any] = {"name": manifest.experiment.name, "directory": str(directory.path)}
    status["database"] = database.display_address
    try:
        with database:
            directory.verify_database(database, manifest)
            runs, workers, evaluations = database.execute_read(
                lambda connection: (
                    read_progress(connection, experiment=uid),
                    read_workers(connection, uid),
                    read_running_evaluations(connection, uid),
                )
            )
    except DatabaseUnavailableError:
        run_names = manifest.experiment.runs
        summaries = [read_stored_summary(directory, name, manifest) for name in run_names]
        if not all(summaries):
            raise
        return status | {"runs": summaries, "workers": [], "evaluating": []}
    live_ids = {worker.id for worker in workers if is_alive(worker)}
    return status | {
        "runs": summarise_runs(runs, live_ids, manifest),
        "workers": [
            {key: getattr(worker, key) for key in _WORKER_KEYS}
            | {"state": "alive" if worker.id in live_ids else worker.state.replace("alive", "lost")}
            | {"log": str(directory.get_worker_log_file(worker.id, worker.host))}
            for worker in workers
        ],
        "evaluating": [
            {"dataset": evaluation.dataset, "seed": evaluation.seed, "worker": evaluation.worker_id}
            | {"pipeline": str(Pipeline.from_json(evaluation.graph)), "seconds": evaluation.age}
            for evaluation in evaluations
            if evaluation.worker_id in live_ids
        ],
    }


def _build_summary(run_name: RunName, manifest: Manifest, values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with the run's name and metric, and None for each missing result key."""
    config = manifest.experiment.get_dataset(run_name.dataset)
    defaults = dict.fromkeys(("state", "cv_loss", *_RESULT_KEYS))
    higher_is_better = manifest.tables[run_name.dataset].higher_is_better
    metric = {"task": config.task, "metric": config.metric, "higher_is_better": higher_is_better}
    return asdict(run_name) | metric | defaults | values
