"""Estimates of the time to refit and finalize a run's model, which its search must leave unspent.

- A *cost* is the CPU seconds of cross-validating a pipeline.
- A run's *refit ratio* converts a cost to the wall time of finalization.
- A run's *ensemble fraction* is the part of its wall-time budget that refitting an ensemble may
  take. It is stored as `Limits.ensemble_share`, and is 0 without an ensemble.

The ratio and the fraction are computed when the run is registered, so the supervisor can reserve
time without loading the dataset. During finalization, `Problem.estimate_refit_seconds` estimates
each fit from the loaded dataset. This module imports no numeric library until it is needed.
"""

import math
from collections.abc import Iterable

from botpot.db.records import Limits, Progress
from botpot.storage.manifest import Manifest
lazy from botpot.evaluation.proxy_loss import EXACT_METRICS
lazy from botpot.search.history import History
lazy from botpot.storage.artifact_store import ArtifactStore

FIT_TIME_EXPONENT = 1.3
"""Fitting time is modelled as proportional to ``n_rows ** FIT_TIME_EXPONENT``."""
SCORING_RATIO = 0.1
"""Time to predict the held-out rows, as a fraction of the cost."""
ENSEMBLE_OVERHEAD_RATIO = 0.01
"""Time to build an ensemble apart from refitting and scoring it, as a fraction of its cost."""
PARETO_FRONT_FIT_COUNT = 3
"""Time to fit the members of a Pareto front, in fits of the best pipeline."""
SELECTED_PIPELINE_FIT_COUNT = 2
"""Maximum fits of the selected pipeline: one as the final model, and one for the held-out loss."""
BEST_PIPELINE_TIME_FRACTION = 0.5
"""Time to fit the best pipeline, as a fraction of the time to fit the ensemble."""
BAGGED_ENSEMBLE_FRACTION = 0.2
"""The ensemble fraction if the fold models are in the ensemble, so that refitting is optional."""
UNBAGGED_ENSEMBLE_FRACTION = 0.5
"""The ensemble fraction if every member must be refitted."""
SAFETY_FACTOR = 1.5
"""Margin on the time to refit a single pipeline, which cannot be skipped."""
LOADING_SECONDS_PER_CELL = 5e-8
"""Time for a child process to load one cell of a stored dataset."""
OVERHEAD_SECONDS = 0.7
"""Time to start a child process, write a run's files and load its model."""
WRITING_SECONDS = 0.5
"""Time to write a run's files, which finalization reserves after its last fit."""


def estimate_limits(manifest: Manifest, dataset_name: str, *, has_ensemble: bool) -> Limits:
    """Return limits in which only the refit ratio, ensemble fraction and loading time are set."""
    experiment, summary = manifest.experiment, manifest.tables[dataset_name]
    is_bagged = manifest.is_bagged(dataset_name)
    # `fit_sizes` is the row count of each fit that finalization performs.
    if has_ensemble and is_bagged:
        fit_sizes = [summary.rows] * experiment.refit
    else:
        n_train = summary.rows - summary.test_rows
        fit_sizes = [n_train, summary.rows] if experiment.refit and summary.test_rows else [n_train]
    fold_fit_count = sum((n_rows / summary.fold_rows) ** FIT_TIME_EXPONENT for n_rows in fit_sizes)
    fit_ratio = fold_fit_count / summary.folds
    fit_ratio *= 1 + PARETO_FRONT_FIT_COUNT * bool(experiment.validation.validation_size)
    # Unless the proxy loss equals the metric, an ensemble's `cv_loss` needs new predictions.
    metric = experiment.get_dataset(dataset_name).metric
    rescores_folds = has_ensemble and metric not in EXACT_METRICS
    ensemble_fraction = BAGGED_ENSEMBLE_FRACTION if is_bagged else UNBAGGED_ENSEMBLE_FRACTION
    return Limits(
        refit_ratio=fit_ratio + SCORING_RATIO * (bool(summary.test_rows) + rescores_folds),
        loading_seconds=LOADING_SECONDS_PER_CELL * summary.rows * summary.columns,
        ensemble_share=ensemble_fraction * has_ensemble,
    )


def estimate_ensemble_cost(
    history: History, artifacts: ArtifactStore, limits: Limits, *, is_bagged: bool
) -> float:
    """Return the cost of finalizing the current ensemble, which is stored with each step."""
    weights = history.get_ensemble_weights(history.archive.candidates)
    members = [history.trials[number] for number in sorted(weights, key=lambda n: -weights[n])]
    costs = [trial.cumulative_cost for trial in members]
    # Without bagging there are no fold models to fall back on, so every member must be refitted.
    refit_cost = sum_affordable_costs(limits, costs) if is_bagged else sum(costs)
    io_seconds = artifacts.estimate_io_seconds(trial.key for trial in members)
    return refit_cost + io_seconds / (limits.refit_ratio or 1)


def sum_affordable_costs(limits: Limits, costs: Iterable[float]) -> float:
    """Return the total cost of the ensemble members that can be refitted in time.

    `costs` are in order of priority. A member is skipped if it would raise ``refit_ratio * total``
    above ``ensemble_share * time``.
    """
    total, max_seconds = 0.0, _get_max_ensemble_seconds(limits)
    for cost in costs:
        total += cost * (limits.refit_ratio * (total + cost) <= max_seconds)
    return total


def estimate_finalization_seconds(progress: Progress, running_seconds: float = 0.0) -> float:
    """Return the wall time to reserve for finalizing the run.

    `running_seconds` is the elapsed time of the run's longest-running evaluation. It counts because
    that pipeline may become the best one, and would then have to be refitted.
    """
    run, limits = progress.run, progress.run.limits
    overhead = OVERHEAD_SECONDS + limits.loading_seconds
    if limits.ensemble_share:
        seconds = (limits.refit_ratio + ENSEMBLE_OVERHEAD_RATIO) * run.ensemble_cost
        # The estimate is capped because an ensemble refits only the members it has time for.
        return overhead + min(_get_max_ensemble_seconds(limits), seconds)
    cost = max(progress.statistics.best_cost, run.ensemble_cost, running_seconds)
    return overhead + SAFETY_FACTOR * limits.refit_ratio * cost


def count_unbagged_ensemble_fits(score_holdout: bool, includes_holdout: bool) -> float:
    """Return the time to finalize an ensemble that has no fold models, in fits of that ensemble.

    Scoring adds a fit of the best pipeline and, if the final model includes the held-out rows, a
    fit of the ensemble without them.
    """
    return 1 + score_holdout * (BEST_PIPELINE_TIME_FRACTION + includes_holdout)


def _get_max_ensemble_seconds(limits: Limits) -> float:
    return limits.ensemble_share * (limits.time or math.inf)
