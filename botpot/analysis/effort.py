"""CPU time by search activity, and trial and failure counts by operator."""

import re
from collections import Counter
from functools import lru_cache

import numpy as np
import pandas as pd

from botpot.analysis.results import Results, compute_planning_seconds
from botpot.config.run_name import RunName
from botpot.evaluation.result import FAILURE_STATUSES

TUNING_SOURCES = ("bo", "nudge")
"""The `source` values of trials that change only hyperparameter values, not the structure."""
ACTIVITIES = ("exploring", "tuning", "pruned", "failed", "planning")

_OPERATOR_PATTERN = re.compile(r"([^\s(),=\[\]]+)[(\[]")
"""Matches each operator name in a structure string. The first match is the root operator."""


def time_spent(results: Results, dataset: str | None = None) -> pd.DataFrame:
    """Return the CPU time of each run, by activity.

    The activities are ``"tuning"`` (complete trials that change only hyperparameter values),
    ``"exploring"`` (all other complete trials), ``"pruned"``, ``"failed"`` and ``"planning"``.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name. By default all datasets are included.

    Returns
    -------
    pandas.DataFrame
        One row per run and activity: the `dataset`, `method`, `seed` and `activity`, the CPU
        `seconds` used, and the `cost`, which is the CPU time with an empty cache.

    Raises
    ------
    InputError
        If `dataset` is not in the results.
    """

    def sum_by_activity(run_name: RunName) -> pd.DataFrame:
        trials = results.trials_of(run_name, ["source", "status", "seconds", "cost"])
        masks = [
            trials.status.isin(FAILURE_STATUSES),
            trials.status == "pruned",
            trials.source.isin(TUNING_SOURCES),
        ]
        # A trial that matches no mask gets the default code 0, which is "exploring".
        codes = np.select(masks, [ACTIVITIES.index(a) for a in ("failed", "pruned", "tuning")])
        planning = compute_planning_seconds(results.summaries[run_name], trials)
        totals = {
            column: np.append(np.bincount(codes, trials[column], len(ACTIVITIES) - 1), planning)
            for column in ("seconds", "cost")
        }
        return pd.DataFrame({"activity": ACTIVITIES, **totals})

    return results.concat_runs(sum_by_activity, results.find_runs(dataset))


def operators(results: Results, dataset: str | None = None) -> pd.DataFrame:
    """Return the trial count, failure counts and CPU time of each operator.

    A failure is counted for every operator in the pipeline, whichever one caused it. An evaluation
    that several runs share is counted once per run.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name. By default all datasets are included.

    Returns
    -------
    pandas.DataFrame
        One row per `operator`: the number of `trials` that contain it, how many of those have each
        failure status (`failed`, `timeout`, `memory` and `crashed`), and the CPU `seconds` of the
        trials in which it is the final estimator.

    Raises
    ------
    InputError
        If `dataset` is not in the results.
    """
    return _compute_operator_totals(results, dataset).copy()


@lru_cache(maxsize=1)
def _compute_operator_totals(results: Results, dataset_name: str | None) -> pd.DataFrame:
    trial_counts, seconds = Counter[str](), dict[str, float]()
    failures = {status: Counter[str]() for status in FAILURE_STATUSES}
    for run_name in results.find_runs(dataset_name):
        trials = results.trials_of(run_name, ["structure", "status", "seconds"])
        codes, structures = pd.factorize(trials.structure)
        names_by_code = [_OPERATOR_PATTERN.findall(structure) for structure in structures.tolist()]
        counts = np.bincount(codes).tolist()
        durations = np.bincount(codes, trials.seconds).tolist()
        for names, count, structure_seconds in zip(names_by_code, counts, durations, strict=True):
            seconds[names[0]] = seconds.get(names[0], 0.0) + structure_seconds
            for name in set(names):
                trial_counts[name] += count
        is_failed = trials.status.isin(FAILURE_STATUSES).to_numpy()
        for code, status in zip(codes[is_failed], trials.status[is_failed].tolist(), strict=True):
            failures[status].update(set(names_by_code[code]))
    rows = [
        (name, count, *(failures[s][name] for s in FAILURE_STATUSES), seconds.get(name, 0.0))
        for name, count in sorted(trial_counts.items())
    ]
    count_dtypes = dict.fromkeys(("trials", *FAILURE_STATUSES), "int64")
    dtypes = {"operator": "str", **count_dtypes, "seconds": float}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
