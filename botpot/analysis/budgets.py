"""The losses of runs at a budget cutoff, and their convergence curves."""

import math
import re
from dataclasses import astuple, dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from botpot.analysis.results import LOSS_COLUMNS, RUN_COLUMNS, Results
from botpot.config.run_name import RunName
from botpot.exceptions import InputError, build_unknown_name_error
from botpot.execution.budget import TIME_BUDGET_REASON
from botpot.settings import parse_duration

Axis = Literal["evaluations", "cpu_seconds"]
"""The column of `Results.course` that measures the budget spent."""
CutoffSpec = int | str | None
"""A budget cutoff as the user writes it.

It is a number of evaluations (``8000``), a CPU time (``"30m"``), a percentage of each run's budget
(``"80%"``), or None for the end of the run.
"""

_INCUMBENT_COLUMNS = {"cv_loss": "loss", "test_loss": "test_loss"}
"""The column of `Results.incumbents` that corresponds to a loss column of `Results.runs`."""


@dataclass(frozen=True)
class BudgetCutoff:
    """A point in a run's budget: `amount` evaluations, CPU seconds, or a fraction of the budget."""

    unit: Axis | Literal["fraction"]
    amount: float

    @classmethod
    def parse(cls, at: int | str) -> Self:
        """Parse a `CutoffSpec`. Raise `InputError` if it is malformed or out of range."""
        text = str(at).strip()
        try:
            if re.fullmatch(r"\d+", text):
                cutoff = cls("evaluations", int(text))
            elif text.endswith("%"):
                cutoff = cls("fraction", float(text[:-1]) / 100)
            else:
                cutoff = cls("cpu_seconds", parse_duration(text) if text[-1:].isalpha() else 0)
        except ValueError:
            cutoff = cls("fraction", 0)  # An amount of 0 fails the range check below.
        if not 0 < cutoff.amount <= (1 if cutoff.unit == "fraction" else math.inf):
            raise InputError(
                "the budget cutoff (at) must be a positive number of evaluations like 8000, a CPU"
                f' time like 30m, or a percentage up to 100% like 80%; got "{at}"'
            )
        return cutoff

    def resolve_limit(self, results: Results, run_name: RunName) -> tuple[Axis, float]:
        """Return the cutoff for one run as an axis and an absolute limit on that axis.

        A fraction refers to the budget that ended the run. For a wall-time budget, it refers to the
        CPU time that the run used.
        """
        if self.unit != "fraction":
            return self.unit, self.amount
        budget, run = results.get_manifest(run_name).experiment.budget, results.summaries[run_name]
        is_finished = run["state"] == "finished"
        timed_out = is_finished and run["reason"] == TIME_BUDGET_REASON
        if budget.evaluations and not timed_out:
            return "evaluations", round(self.amount * budget.evaluations)
        used = run["cpu_seconds"] if is_finished else math.inf
        total = min(used, budget.cpu_time or math.inf) if timed_out else budget.cpu_time or used
        # The tolerance covers floating-point differences between sums of the same durations.
        return "cpu_seconds", self.amount * total + 1e-6

    def __str__(self) -> str:
        if self.unit == "fraction":
            return f"{100 * self.amount:g}% of the budget"
        return f"{self.amount:,.10g} {self.unit.replace('cpu_', 'CPU ')}"


def losses(
    results: Results,
    loss: str = "cv_loss",
    at: CutoffSpec = None,
    dataset: str | None = None,
    method: str | None = None,
) -> pd.DataFrame:
    """Return the loss of each run, at its end or at a budget cutoff.

    Without a cutoff, only finished runs have a loss. At a cutoff, the loss is that of the run's
    last incumbent, so it excludes any ensemble. A run then has a loss if it has finished, or has
    reached the cutoff and not failed.

    Parameters
    ----------
    results
        The loaded results.
    loss
        ``"cv_loss"`` or ``"test_loss"`` for the final model, or ``"single_cv_loss"`` or
        ``"single_test_loss"`` for the best single pipeline.
    at
        The budget cutoff: a number of evaluations (``8000``), a CPU time (``"30m"``) or a
        percentage of each run's budget (``"80%"``). By default it is the end of each run.
    dataset, method
        The dataset name and method label to select. None selects all.

    Returns
    -------
    pandas.DataFrame
        One row per run: its `dataset`, `method`, `seed`, `state` and `loss`, which is NaN if the
        run has none. The functions in `botpot.analysis.statistics` take this frame.

    Raises
    ------
    InputError
        If `loss`, `dataset` or `method` is unknown, or `at` is not a valid cutoff.
    """
    if loss not in LOSS_COLUMNS:
        raise build_unknown_name_error("loss", loss, LOSS_COLUMNS)
    cutoff = None if at is None else BudgetCutoff.parse(at)
    rows = []
    for name in results.find_runs(dataset, method):
        run = results.summaries[name]
        run_loss = run[loss] if run["state"] == "finished" else None
        if cutoff:
            axis, limit = cutoff.resolve_limit(results, name)
            incumbents = results.incumbents_of(name)
            all_losses = incumbents[_INCUMBENT_COLUMNS[loss.removeprefix("single_")]].to_numpy()
            early_losses = all_losses[incumbents[axis].to_numpy() <= limit]
            is_included = run["state"] == "finished" or (
                run["state"] != "failed" and results.course(name)[axis].max() >= limit
            )
            run_loss = early_losses[-1] if len(early_losses) and is_included else None
        rows.append((*astuple(name), run["state"], run_loss))
    return pd.DataFrame(rows, columns=[*RUN_COLUMNS, "state", "loss"]).astype({"loss": "float64"})


def read_trials_until(
    results: Results, run_name: RunName, at: CutoffSpec, columns: list[str]
) -> pd.DataFrame:
    """Return the rows of `Results.course` for a run, up to and including the cutoff `at`."""
    trajectory = results.course(run_name, columns)
    if at is None:
        return trajectory
    axis, limit = BudgetCutoff.parse(at).resolve_limit(results, run_name)
    return trajectory[trajectory[axis] <= limit]


def convergence(
    results: Results, dataset: str, axis: Axis = "evaluations", points: int = 400
) -> pd.DataFrame:
    """Return each method's convergence curve: the quartiles of its runs' best loss so far.

    A curve covers the method's finished runs, and starts where all of them have a loss. If no run
    has finished, it covers the runs that have a loss, up to the budget that all of them have spent.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    axis
        The measure of the budget spent: ``"evaluations"`` or ``"cpu_seconds"``.
    points
        The maximum number of evenly spaced points per curve.

    Returns
    -------
    pandas.DataFrame
        One row per point: the `method`, the number of `runs` covered, the budget `spent`, and the
        lower quartile (`low`), `median` and upper quartile (`high`) of the best CV loss.

    Raises
    ------
    InputError
        If `dataset` is not in the results.
    """
    curves = []
    for method in dict.fromkeys(name.method for name in results.find_runs(dataset)):
        names = results.find_runs(dataset, method)
        incumbents_by_seed = {name.seed: results.incumbents_of(name) for name in names}
        runs = [results.summaries[name] for name in names if len(incumbents_by_seed[name.seed])]
        finished_runs = [run for run in runs if run["state"] == "finished"]
        if not (runs := finished_runs or runs):
            continue
        run_totals = [run["trials" if axis == "evaluations" else axis] for run in runs]
        traces = [incumbents_by_seed[run["seed"]] for run in runs]
        start = max(trace[axis].iloc[0] for trace in traces)
        end = max(start, max(run_totals) + 1e-6 if finished_runs else min(run_totals))
        spent = np.linspace(start, end, points)
        spent = np.unique(spent.round() if axis == "evaluations" else spent)
        best = [t.loss.to_numpy()[np.searchsorted(t[axis], spent, "right") - 1] for t in traces]
        low, median, high = np.quantile(best, [0.25, 0.5, 0.75], axis=0)
        curve = {"spent": spent, "low": low, "median": median, "high": high}
        curves.append(pd.DataFrame({"method": method, "runs": len(runs), **curve}))
    empty = pd.DataFrame(columns=["method", "runs", "spent", "low", "median", "high"])
    return pd.concat(curves, ignore_index=True) if curves else empty
