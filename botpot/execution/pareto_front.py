"""Fitting the members of a run's Pareto front, to obtain their validation losses and formulas."""

import time
from collections.abc import Sequence

import numpy as np
import pandas as pd

from botpot.evaluation.problem import Problem
from botpot.exceptions import describe_error
from botpot.execution.problems import fit_on_rows
from botpot.execution.refit_time import SELECTED_PIPELINE_FIT_COUNT
from botpot.pipelines.symbolic import format_formula
from botpot.search.records import Trial
from botpot.search.selection import find_pareto_front, select_nsga2

MAX_FITTED_MEMBERS = 30
"""Maximum number of members to fit. A larger front is subsampled by crowding distance."""

_DTYPES = {"number": "int64", "validation_loss": "float64", "formula": "string"}


def evaluate_front(
    problem: Problem, trials: Sequence[Trial], deadline: float
) -> pd.DataFrame | None:
    """Fit the members of the Pareto front of `trials`, in order of increasing loss.

    A member is skipped if it fails, or if there is no time for it before `deadline`, which is a
    `time.monotonic` value. Return the `number`, `validation_loss` and `formula` of each fitted
    member. Return None if no trial has completed, or if there are no validation rows and the search
    space produces no formulas.
    """
    splits = problem.splits
    has_validation = len(splits.validation) > 0
    completed_trials = [trial for trial in trials if trial.loss is not None]
    if not (completed_trials and (has_validation or problem.space.widths)):
        return None
    points = np.array([trial.objective_vector for trial in completed_trials])
    front = find_pareto_front(points)
    selected = sorted(select_nsga2(points[front], MAX_FITTED_MEMBERS))
    members = [completed_trials[front[i]] for i in selected]
    fit_seconds = [problem.estimate_refit_seconds(trial.cumulative_cost) for trial in members]
    reserved_seconds = SELECTED_PIPELINE_FIT_COUNT * max(fit_seconds)
    train_indices = splits.train[~np.isin(splits.train, splits.validation)]
    records = []
    for trial, seconds in zip(members, fit_seconds, strict=True):
        if time.monotonic() + seconds + reserved_seconds > deadline:
            continue
        try:
            model = fit_on_rows(problem, trial.resolved_pipeline, train_indices)
            loss = problem.compute_loss(model, splits.validation) if has_validation else None
            records.append((trial.number, loss, format_formula(model)))
        except Exception as error:
            print(f"could not evaluate trial {trial.number}: {describe_error(error)}")
    return pd.DataFrame(records, columns=list(_DTYPES)).astype(_DTYPES)


def rank_by_validation_loss(front: pd.DataFrame | None) -> list[int]:
    """Return the trial numbers in `front` that have a finite validation loss, lowest loss first."""
    if front is None:
        return []
    scored = front[np.isfinite(front.validation_loss)]
    return scored.sort_values("validation_loss", kind="stable").number.tolist()
