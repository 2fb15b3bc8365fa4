"""Access to runs that have not ended, whose trials are only in the database."""

import weakref
from dataclasses import replace
from functools import partial

from sqlalchemy import select

from botpot.config.run_name import RunName
from botpot.db.connection import Now
from botpot.db.heartbeat import is_alive
from botpot.db.queries import read_progress, read_steps_and_trials, read_workers
from botpot.execution.status import summarise_runs
from botpot.search.records import Step, Trial
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest
from botpot.storage.run_tables import build_run_frames

RECONNECT_TIMEOUT_SECONDS = 2


class LiveRuns:
    """A snapshot of an experiment's runs in the database.

    `runs` and `summaries` are read at construction. A run's trials are read when first needed.
    """

    def __init__(self, directory: ExperimentDirectory, manifest: Manifest) -> None:
        self._manifest, uid = manifest, manifest.uid
        with directory.open_database(manifest) as self._database:
            run_progress, workers, self._snapshot_time = self._database.execute_read(
                lambda connection: (
                    read_progress(connection, experiment=uid),
                    read_workers(connection, uid),
                    connection.execute(select(Now())).scalar_one(),
                )
            )
        self._database.retry_timeout_seconds = RECONNECT_TIMEOUT_SECONDS
        weakref.finalize(self, self._database.close)
        self.runs = {progress.run.name: progress.run for progress in run_progress}
        live_worker_ids = {worker.id for worker in workers if is_alive(worker)}
        summaries = summarise_runs(run_progress, live_worker_ids, manifest)
        self.summaries = dict(zip(self.runs, summaries, strict=True))
        self._tables: dict[RunName, dict[str, bytes]] = {}

    def read_run(self, run_name: RunName) -> tuple[list[Step], list[Trial]]:
        """Read a run's current steps and trials, including any added since the snapshot."""
        run_id = self.runs[run_name].id
        records = self._database.execute_read(partial(read_steps_and_trials, run_id=run_id))
        # A PostgreSQL connection stays open, because connecting takes longer than reading a run.
        # An open SQLite file would be unsafe once another machine began to write to it.
        if self._database.is_sqlite:
            self._database.close()
        return records

    def read_tables(self, run_name: RunName) -> dict[str, bytes]:
        """Return a run's tables as Parquet bytes, by table name.

        Trials that finished after the snapshot are excluded, so the tables agree with `summaries`.
        The cache holds Parquet because DataFrames take several times as much memory.
        """
        if run_name not in self._tables:
            run = self.runs[run_name]
            steps, trials = self.read_run(run_name)
            trials = trials[: run.trials]
            for index, trial in enumerate(trials):
                if (trial.finished_at or 0) > self._snapshot_time:
                    trials[index] = replace(trial, status="running")
            objectives = self._manifest.tables[run_name.dataset].objectives
            frames = build_run_frames(steps[: run.steps], trials, objectives)
            self._tables[run_name] = {
                name: frame.to_parquet(index=False) for name, frame in frames.items()
            }
        return self._tables[run_name]
