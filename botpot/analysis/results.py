"""The results of one or more experiments as pandas DataFrames."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from botpot.analysis.merging import check_mergeable
from botpot.analysis.stored_experiment import StoredExperiment
from botpot.config.experiment import MethodConfig
from botpot.config.run_name import RunName
from botpot.exceptions import InputError, build_unknown_name_error
from botpot.execution.incumbents import mark_incumbents
from botpot.search.selection import find_pareto_front
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest
lazy from botpot.evaluation.problem import Problem

RUN_COLUMNS = ["dataset", "method", "seed"]
"""The columns that identify a run."""
LOSS_COLUMNS = ("cv_loss", "test_loss", "single_cv_loss", "single_test_loss")
"""The columns of `Results.runs` with the losses of the final model and the best single pipeline."""


class Results:
    """A snapshot of one or more experiments, taken at load time. Create it with `load`.

    A run is one search: one method on one dataset with one seed. Methods that read a single run
    take its `RunName`, which `find_runs`, `get_single_run` and `find_best_run` return. A loss is
    the negative of the scikit-learn score, so lower is always better.

    Parameters
    ----------
    directories
        The experiment directories to read and merge.

    Attributes
    ----------
    directories
        The experiment directories, in the order given.
    directory
        The first experiment directory.
    manifests
        The content of each directory's ``experiment.json``.
    summaries
        The rows of `runs` as dictionaries of JSON values, by run name.
    datasets
        The dataset names.
    methods
        The configuration of each method, with all of its options, by label.

    Raises
    ------
    InputError
        If a directory holds no experiment, or the experiments cannot be merged.
    """

    def __init__(self, directories: Sequence[ExperimentDirectory]) -> None:
        experiments = [StoredExperiment(directory) for directory in directories]
        for pair in combinations(experiments, 2):
            check_mergeable(*pair)
        self.directories = list(directories)
        self.directory = directories[0]
        self.manifests = [stored.manifest for stored in experiments]
        self._experiments = {name: stored for stored in experiments for name in stored.summaries}
        self.summaries = {run: stored.summaries[run] for run, stored in self._experiments.items()}
        self.datasets = list(dict.fromkeys(name.dataset for name in self.summaries))
        methods = [method for manifest in self.manifests for method in manifest.experiment.methods]
        self.methods: dict[str, MethodConfig] = {method.label: method for method in methods}
        self._incumbent_cache: dict[RunName, pd.DataFrame] = {}

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per run, in any state.

        The columns include `dataset`, `method`, `seed`, `state`, `trials` and `cpu_seconds`.
        `cv_loss` and `test_loss` are the cross-validated and held-out losses of the final model,
        `single_cv_loss` and `single_test_loss` are those of the best single pipeline, and
        `baseline_loss` is that of a model that ignores the features.
        """
        frame = pd.DataFrame(list(self.summaries.values()))
        loss_columns = (*LOSS_COLUMNS, "baseline_loss", "baseline_cv_loss")
        return frame.astype(dict.fromkeys(loss_columns, "float64"))

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row per finished trial: `trials_of` for every run.

        A trial takes about 1 kB. For millions of trials, call `trials_of` run by run instead.
        """
        return self.concat_runs(self.trials_of)

    @cached_property
    def populations(self) -> pd.DataFrame:
        """The parent population of each generation: `populations_of` for every run."""
        return self.concat_runs(self.populations_of)

    @cached_property
    def incumbents(self) -> pd.DataFrame:
        """The trials that improved on all earlier ones: `incumbents_of` for every run."""
        return self.concat_runs(self.incumbents_of)

    @cached_property
    def fronts(self) -> pd.DataFrame:
        """The Pareto fronts: `front_of` for every run."""
        return self.concat_runs(self.front_of)

    def find_runs(
        self, dataset: str | None = None, method: str | None = None, seed: int | None = None
    ) -> list[RunName]:
        """Return the names of the runs that match all the filters.

        Parameters
        ----------
        dataset, method
            The dataset name and method label to match. None matches any value.
        seed
            The seed to match. None matches any seed.

        Returns
        -------
        list of RunName
            The matching runs, possibly none.

        Raises
        ------
        InputError
            If `dataset` or `method` is not in the results.
        """
        if dataset is not None and dataset not in self.datasets:
            raise build_unknown_name_error("dataset", dataset, self.datasets)
        if method is not None and method not in self.methods:
            raise build_unknown_name_error("method", method, self.methods)
        return [
            name
            for name in self.summaries
            if dataset in (None, name.dataset)
            and method in (None, name.method)
            and seed in (None, name.seed)
        ]

    def get_single_run(
        self, dataset: str | None = None, method: str | None = None, seed: int | None = None
    ) -> RunName:
        """Return the name of the only run that matches the filters.

        Parameters
        ----------
        dataset, method
            The dataset name and method label to match. None matches any value.
        seed
            The seed to match. None matches any seed.

        Returns
        -------
        RunName
            The matching run.

        Raises
        ------
        InputError
            If the number of matching runs is not one.
        """
        if len(names := self.find_runs(dataset, method, seed)) != 1:
            raise InputError(f"{len(names)} runs match; name one by dataset, method and seed")
        return names[0]

    def find_best_run(
        self, dataset: str | None = None, method: str | None = None, seed: int | None = None
    ) -> RunName:
        """Return the name of the matching run with the lowest `cv_loss`.

        Parameters
        ----------
        dataset, method
            The dataset name and method label to match. None matches any value.
        seed
            The seed to match. None matches any seed.

        Returns
        -------
        RunName
            The best matching run.

        Raises
        ------
        InputError
            If the matching runs cover several datasets, or none has a complete trial.
        """
        names = self.find_runs(dataset, method, seed)
        if len(datasets := {name.dataset for name in names}) > 1:
            raise InputError(f"name one dataset of: {', '.join(sorted(datasets))}")
        scored_names = [name for name in names if self.summaries[name]["cv_loss"] is not None]
        if not scored_names:
            raise InputError(f"{len(names)} runs match, and none has a complete trial")
        return min(scored_names, key=lambda name: self.summaries[name]["cv_loss"])

    def sort_runs_by_loss(self, names: Iterable[RunName]) -> list[RunName]:
        """Sort runs by the lowest loss among their trials.

        Parameters
        ----------
        names
            The runs to sort.

        Returns
        -------
        list of RunName
            The runs that have a complete trial, the best first.
        """
        losses = {name: self._experiments[name].read_min_loss(name) for name in names}
        scored_names = [name for name, loss in losses.items() if not np.isnan(loss)]
        return sorted(scored_names, key=losses.__getitem__)

    def get_metric(self, dataset: str) -> tuple[str, int]:
        """Return the name and the sign of a dataset's metric.

        Parameters
        ----------
        dataset
            The dataset name.

        Returns
        -------
        metric : str
            The metric's name.
        sign : int
            -1 if higher is better and 1 otherwise, so that the metric's value is ``sign * loss``.
        """
        name = self.find_runs(dataset)[0]
        return self.summaries[name]["metric"], self.get_manifest(name).tables[dataset].sign

    def get_directory(self, name: RunName) -> ExperimentDirectory:
        """Return the directory of the experiment that contains the run `name`."""
        return self._experiments[name].directory

    def get_manifest(self, name: RunName) -> Manifest:
        """Return the manifest of the experiment that contains the run `name`."""
        return self._experiments[name].manifest

    def trials_of(self, name: RunName, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read the finished trials of one run.

        Parameters
        ----------
        name
            The run.
        columns
            The columns to read. By default all are read.

        Returns
        -------
        pandas.DataFrame
            One row per finished trial. The columns include `number`, `step`, `source`, `pipeline`,
            `structure`, `status` and `loss`, which is NaN unless the trial is complete. `seconds`
            is the CPU time used, and `cost` is the CPU time with an empty cache. Each additional
            objective has a column, in its own sign.

        Raises
        ------
        InputError
            If the run's ``trials.parquet`` is missing.
        """
        return self._read_required_table(name, "trials", columns)

    def populations_of(self, name: RunName) -> pd.DataFrame:
        """Read the parent population of each generation of one run.

        Parameters
        ----------
        name
            The run.

        Returns
        -------
        pandas.DataFrame
            One row per member: the `step` that proposed the generation, and the member's trial
            `number`.

        Raises
        ------
        InputError
            If the run's ``populations.parquet`` is missing.
        """
        return self._read_required_table(name, "populations")

    def incumbents_of(self, name: RunName) -> pd.DataFrame:
        """Return the incumbents of one run: the trials with a lower loss than all earlier ones.

        Parameters
        ----------
        name
            The run.

        Returns
        -------
        pandas.DataFrame
            One row per incumbent: its `number` and `loss`, the `evaluations` and `cpu_seconds`
            spent by its end, and its `test_loss`, which is NaN if it has not been measured.
        """
        if name not in self._incumbent_cache:
            self._incumbent_cache[name] = self._find_incumbents(name)
        return self._incumbent_cache[name]

    def get_objectives(self, name: RunName) -> dict[str, bool]:
        """Return the objectives that a run's Pareto front trades against the loss.

        Parameters
        ----------
        name
            The run.

        Returns
        -------
        dict of str to bool
            Whether higher is better, by column of `trials`. If the experiment sets no objectives,
            the only one is `size`.
        """
        return self.get_manifest(name).tables[name.dataset].objectives or {"size": False}

    def front_of(self, name: RunName) -> pd.DataFrame:
        """Return the Pareto front of one run over the loss and its objectives.

        Parameters
        ----------
        name
            The run.

        Returns
        -------
        pandas.DataFrame
            One row per non-dominated trial, the lowest loss first: its `number`, `loss`, objectives
            and `pipeline`, and whether it is a member of the final model (`delivered`). Trials that
            were fitted when the run was finalized also have a `validation_loss` or a `formula`.
        """
        objectives = self.get_objectives(name)
        trials = self.trials_of(name, ["number", "loss", *objectives, "pipeline"])
        trials = trials.dropna(subset="loss")
        signs = [1, *(-1 if higher_is_better else 1 for higher_is_better in objectives.values())]
        front = trials.iloc[find_pareto_front(trials[["loss", *objectives]].to_numpy() * signs)]
        member_numbers = [member["trial"] for member in self.summaries[name]["members"] or ()]
        front = front.assign(delivered=front.number.isin(member_numbers)).reset_index(drop=True)
        if (fitted := self._experiments[name].read_table(name, "front")) is None:
            return front
        return front.merge(fitted.dropna(axis=1, how="all"), "left") if len(fitted) else front

    def held_out_of(self, name: RunName) -> pd.DataFrame | None:
        """Read the final model's predictions for the held-out rows of one run.

        Parameters
        ----------
        name
            The run.

        Returns
        -------
        pandas.DataFrame or None
            One row per stored held-out row: its index (`row`), `target` and `prediction`, and the
            weighted squared `error` of the model and of the baseline (`baseline_error`). For
            classification, ``p(LABEL)`` is the probability of each class. None if the run has no
            held-out predictions.
        """
        return self._experiments[name].read_table(name, "held_out")

    def course(self, name: RunName, columns: Iterable[str] = ()) -> pd.DataFrame:
        """Return the trajectory of one run: its trials with the cumulative budget spent.

        Parameters
        ----------
        name
            The run.
        columns
            The columns of `trials` to include besides `number`, `loss` and `cost`.

        Returns
        -------
        pandas.DataFrame
            One row per trial, with the `evaluations` and `cpu_seconds` spent by its end. The
            planning time is divided equally among the trials. For a run that has not ended, the
            rows stop before its first unfinished trial.
        """
        summary = self.summaries[name]
        trials = self.trials_of(name, list(dict.fromkeys(["number", "loss", "cost", *columns])))
        planning_cost = compute_planning_seconds(summary, trials) / max(len(trials), 1)
        if summary["state"] not in ("finished", "failed"):
            # Unfinished trials have no row, so after the first gap `number` exceeds the index.
            trials = trials[trials.number == trials.index]
        evaluations = np.arange(1, len(trials) + 1)
        cpu_seconds = trials.cost.to_numpy().cumsum() + planning_cost * evaluations
        return trials.assign(evaluations=evaluations, cpu_seconds=cpu_seconds)

    def concat_runs(
        self, read: Callable[[RunName], pd.DataFrame], names: Iterable[RunName] | None = None
    ) -> pd.DataFrame:
        """Concatenate one DataFrame per run.

        Parameters
        ----------
        read
            A function that returns the DataFrame of a run.
        names
            The runs to include. If it is None or empty, all runs are included.

        Returns
        -------
        pandas.DataFrame
            The rows of all the DataFrames, with `dataset`, `method` and `seed` as the first
            columns.
        """
        frames = {astuple(name): read(name) for name in names or self.summaries}
        return pd.concat(frames, names=RUN_COLUMNS).reset_index(RUN_COLUMNS).reset_index(drop=True)

    def model(
        self,
        dataset: str | None = None,
        method: str | None = None,
        seed: int | None = None,
        trial: int | None = None,
    ) -> Any:
        """Return the fitted model of one run.

        A finished run's model is loaded from ``model.pkl``. For a run that has not ended, a model
        is built from its best trials so far. This unpickles files and runs the experiment's code,
        so call it only on directories that you trust.

        Parameters
        ----------
        dataset, method
            The dataset name and method label, if needed to identify one run.
        seed
            The seed, if needed to identify one run.
        trial
            A trial number. If given, that trial's pipeline is fitted on the same rows as the run's
            model, and returned instead.

        Returns
        -------
        estimator
            A fitted scikit-learn estimator that takes the raw columns.

        Raises
        ------
        InputError
            If the number of matching runs is not one, the run has no model, or `trial` is
            unfinished or failed.
        """
        name = self.get_single_run(dataset, method, seed)
        stored = self._experiments[name]
        return stored.load_model(name) if trial is None else stored.fit_trial(name, trial)

    def load_problem(self, name: RunName) -> Problem:
        """Load the dataset, splits, scorer and search space of the run `name`.

        This runs the experiment's code, so call it only on directories that you trust.
        """
        return self._experiments[name].load_problem(name)

    def build_estimators(self, name: RunName, trials: Sequence[int]) -> list[Any]:
        """Build the pipelines of some trials as unfitted estimators.

        This runs the experiment's code, so call it only on directories that you trust.

        Parameters
        ----------
        name
            The run.
        trials
            Distinct trial numbers.

        Returns
        -------
        list of estimator
            One scikit-learn estimator per trial. Each takes the raw columns.

        Raises
        ------
        InputError
            If a trial is unfinished or failed.
        """
        pipelines = self._experiments[name].read_pipelines(name, trials).values()
        return [*map(self.load_problem(name).build_model, pipelines)]

    def score_incumbents(self) -> None:
        """Measure and store the held-out losses that the incumbents of finished runs lack.

        Each such incumbent is fitted on the training rows, and its loss is written to the run's
        ``incumbents.parquet``. This runs the experiment's code, so call it only on directories that
        you trust.
        """
        unscored = self.incumbents[self.incumbents.test_loss.isna()]
        for key, numbers in unscored.groupby(RUN_COLUMNS).number:
            name = RunName(*key)
            if self.summaries[name]["test_loss"] is not None:
                self._experiments[name].score_trials(name, numbers.tolist())
        del self.incumbents
        self._incumbent_cache.clear()

    def _read_required_table(
        self, name: RunName, table_name: str, columns: Sequence[str] | None = None
    ) -> pd.DataFrame:
        stored = self._experiments[name]
        if (frame := stored.read_table(name, table_name, columns)) is None:
            raise InputError(f"{stored.directory.get_run_table_file(name, table_name)} is missing")
        return frame

    def _find_incumbents(self, name: RunName) -> pd.DataFrame:
        trajectory = self.course(name)
        is_incumbent = mark_incumbents(trajectory.loss)
        columns = ("number", "evaluations", "cpu_seconds", "loss")
        arrays = {column: trajectory[column].to_numpy()[is_incumbent] for column in columns}
        test_losses = self._experiments[name].read_test_losses(name)
        arrays["test_loss"] = np.array([test_losses.get(n, np.nan) for n in arrays["number"]])
        return pd.DataFrame(arrays)


def compute_planning_seconds(summary: dict[str, Any], trials: pd.DataFrame) -> float:
    """Return the part of a run's CPU time that is not in the `cost` of its `trials`."""
    return max(0.0, summary["cpu_seconds"] - trials.cost.sum())


def load(directory: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Results:
    """Load the results of an experiment, finished or not, or merge those of several.

    Runs that have ended are read from their files and need no database. The trials of other runs
    are read from the database when first needed, without those that finished after this call.

    Parameters
    ----------
    directory
        The experiment's output directory.
    *more
        Further experiment directories. No run may be in two of them, and a method label or dataset
        name that they have in common must refer to the same settings, data and splits.

    Returns
    -------
    Results
        A snapshot of all runs.

    Raises
    ------
    InputError
        If a directory holds no experiment, or the experiments cannot be merged.

    Warns
    -----
    UserWarning
        If only some runs have ended and the database cannot be read. The other runs then have the
        state ``"unknown"``.
    """
    return Results([ExperimentDirectory(path) for path in (directory, *more)])
