"""Access to one experiment's runs: from files if a run has ended, otherwise from the database."""

import io
import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd
import pyarrow.parquet
from threadpoolctl import threadpool_limits

from botpot.analysis.live_runs import LiveRuns
from botpot.config.run_name import RunName
from botpot.evaluation.result import FAILURE_STATUSES
from botpot.exceptions import BotpotError, InputError
from botpot.execution.status import make_unknown_summary, read_stored_summary
from botpot.pipelines.graph import Pipeline
from botpot.serialization import load_pickle
from botpot.settings import add_import_root
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.run_tables import build_run_frames
lazy from botpot.evaluation.problem import Problem
lazy from botpot.execution.finalization import build_interim_model, fit_pipeline, save_table
lazy from botpot.execution.holdout import score_pipelines
lazy from botpot.execution.problems import load_problem


class StoredExperiment:
    """A snapshot of the runs in one experiment directory.

    A run is open if it has no result file. If the database cannot be read, open runs get the state
    "unknown" with a warning, unless no run has ended, in which case the error propagates.
    """

    def __init__(self, directory: ExperimentDirectory) -> None:
        self.directory = directory
        self.manifest = manifest = directory.read_manifest()
        run_names = manifest.experiment.runs
        stored = {name: read_stored_summary(directory, name, manifest) for name in run_names}
        summaries = {name: summary for name, summary in stored.items() if summary}
        self._open_runs = set(run_names) - summaries.keys()
        self._live_runs: LiveRuns | None = None
        self._get_empty_frames = cache(
            lambda dataset: build_run_frames([], [], manifest.tables[dataset].objectives)
        )
        reason = "it is not in the database"
        try:
            if self._open_runs:
                self._live_runs = LiveRuns(directory, manifest)
                summaries = self._live_runs.summaries | summaries
        except BotpotError as error:
            if not summaries:
                raise
            reason = str(error)
            warnings.warn(f"{len(self._open_runs)} runs have not ended, and {reason}", stacklevel=2)
        self.summaries = {
            name: summaries.get(name) or make_unknown_summary(name, manifest, reason)
            for name in run_names
        }

    def read_table(
        self, run_name: RunName, table_name: str, columns: Sequence[str] | None = None
    ) -> pd.DataFrame | None:
        """Read one of a run's Parquet tables, or return None if the run does not have it."""
        source: Any = self.directory.get_run_table_file(run_name, table_name)
        if run_name in self._open_runs:
            # A run with no finished trial needs no database query.
            if not (self._live_runs and self.summaries[run_name]["trials"]):
                frame = self._get_empty_frames(run_name.dataset).get(table_name)
                return None if frame is None else frame[list(columns or frame)]
            if table_name not in (tables := self._live_runs.read_tables(run_name)):
                return None
            source = io.BytesIO(tables[table_name])
        elif not source.exists():
            return None
        with pyarrow.parquet.ParquetFile(source) as file:
            return file.read(columns, use_threads=False).to_pandas(use_threads=False)

    def load_problem(self, run_name: RunName) -> Problem:
        """Load a run's dataset, splits, scorer and search space."""
        return load_problem(self.directory, self.manifest, run_name.dataset, run_name.seed)

    def load_model(self, run_name: RunName) -> Any:
        """Unpickle a finished run's model, or build one from an open run's best trials so far."""
        if self.summaries[run_name]["state"] in ("failed", "unknown"):
            raise InputError(f"{run_name} has no model: {self.summaries[run_name]['reason']}")
        if self._live_runs and run_name in self._open_runs:
            run, (_, trials) = self._live_runs.runs[run_name], self._live_runs.read_run(run_name)
            return build_interim_model(self.directory, self.load_problem(run_name), run, trials)
        add_import_root(self.manifest.import_root)
        return load_pickle(self.directory.get_model_file(run_name))

    def fit_trial(self, run_name: RunName, number: int) -> Any:
        """Fit the pipeline of trial `number` on the same rows as the run's final model."""
        [pipeline] = self.read_pipelines(run_name, [number]).values()
        problem = self.load_problem(run_name)
        with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            return fit_pipeline(problem, pipeline, self.manifest.experiment.refit)

    def read_pipelines(self, run_name: RunName, numbers: Sequence[int]) -> dict[int, Pipeline]:
        """Return pipelines by trial number. Raise `InputError` for a failed or unfinished trial."""
        trials: Any = self.read_table(run_name, "trials", ["number", "graph", "status", "error"])
        trials = trials.set_index("number")
        for number in numbers:
            if number not in trials.index:
                raise InputError(f"{run_name} has no finished trial {number}")
            if trials.status[number] in FAILURE_STATUSES:
                raise InputError(f"trial {number} of {run_name} failed: {trials.error[number]}")
        return {number: Pipeline.from_json(trials.graph[number]) for number in numbers}

    def score_trials(self, run_name: RunName, numbers: Sequence[int]) -> None:
        """Measure the held-out losses of a finished run's trials, and store them."""
        pipelines = self.read_pipelines(run_name, numbers)
        problem = self.load_problem(run_name)
        test_losses = score_pipelines(problem, pipelines, self.read_test_losses(run_name))
        save_table(self.directory, run_name, "incumbents", test_losses)

    def read_min_loss(self, run_name: RunName) -> float:
        """Return the lowest loss among a run's trials, or NaN if none is complete."""
        if run_name in self._open_runs:
            return math.nan if (loss := self.summaries[run_name]["cv_loss"]) is None else loss
        trials = self.read_table(run_name, "trials", ["loss"])
        return math.nan if trials is None else trials.loss.min()

    def read_test_losses(self, run_name: RunName) -> dict[int, float]:
        """Return the stored held-out losses of a run's single pipelines, by trial number."""
        summary, scored = self.summaries[run_name], self.read_table(run_name, "incumbents")
        pairs = () if scored is None else zip(scored.number, scored.test_loss, strict=True)
        test_losses = {number: loss for number, loss in pairs if not math.isnan(loss)}
        if summary["single_test_loss"] is not None:
            test_losses.setdefault(summary["best_trial"], summary["single_test_loss"])
        return test_losses
