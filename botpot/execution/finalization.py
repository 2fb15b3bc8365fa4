"""Finalizing a run: fitting its model, scoring it on the held-out rows and writing its files."""

import json
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from botpot.config.experiment import Experiment
from botpot.config.method_defaults import create_method
from botpot.config.run_name import RunName
from botpot.db.records import Run
from botpot.evaluation.problem import Problem
from botpot.evaluation.result import FAILURE_STATUSES
from botpot.exceptions import SearchError, describe_error
from botpot.execution import holdout, pareto_front
from botpot.execution.ensemble_builder import EnsembleSelection, select_ensemble
from botpot.execution.holdout import HoldoutResult, evaluate_on_holdout
from botpot.execution.problems import fit_on_rows
from botpot.execution.refit_time import WRITING_SECONDS, count_unbagged_ensemble_fits
from botpot.files import write_atomically
from botpot.pipelines.ensemble import Ensemble
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.symbolic import format_formula
from botpot.search.records import Step, Trial
from botpot.serialization import dump_pickle
from botpot.storage.artifact_store import ArtifactStore
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.run_tables import build_run_frames
from botpot.versions import VERSIONS_FILE, serialize_versions

MAX_REFIT_CANDIDATES = 5
"""Maximum number of pipelines to try, since one that passed every fold can still fail to refit."""
INCUMBENT_BUDGET_FRACTION = 0.01
"""Maximum fraction of a wall-time budget to spend on scoring incumbents on the held-out rows."""
MIN_INCUMBENT_SECONDS = 60.0
INCUMBENT_COST_DIVISOR = 20
"""Without a wall-time budget, incumbents get the search's cost divided by this, or the minimum."""

RunResult = dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class _FinalModel:
    """A run's model and its losses, with those of the best single pipeline for comparison."""

    model: Any
    cv_loss: float | None
    holdout_result: HoldoutResult
    best_trial: Trial
    best_cv_loss: float | None
    best_holdout_result: HoldoutResult
    members: Sequence[tuple[Trial, float]]
    """The `(trial, weight)` of each pipeline in `model`."""
    front: pd.DataFrame | None = None
    """The result of `pareto_front.evaluate_front`."""

    def to_result(self) -> RunResult:
        return {
            "best_trial": self.best_trial.number,
            "pipeline": str(self.best_trial.resolved_pipeline),
            "formula": format_formula(self.model),
            "cv_loss": self.cv_loss,
            "test_loss": self.holdout_result.loss,
            "seconds_per_row": self.holdout_result.seconds_per_row,
            "single_cv_loss": self.best_cv_loss,
            "single_test_loss": self.best_holdout_result.loss,
            "members": [
                {"trial": trial.number, "weight": weight, "pipeline": str(trial.resolved_pipeline)}
                for trial, weight in self.members
            ],
        }


def finalize_run(
    directory: ExperimentDirectory,
    problem: Problem,
    run: Run,
    steps: Sequence[Step],
    trials: Sequence[Trial],
    start_time: float,
) -> RunResult:
    """Write the run's model, Parquet tables and result file, and return the result.

    `start_time` is the `time.monotonic` value at which `run.wall_seconds` was current. If no model
    can be fitted, the result's state is "failed". Checkpoints, and the fold models of trials that
    are not in the final model, are deleted.
    """
    deadline = start_time + (run.limits.time or math.inf) - run.wall_seconds - WRITING_SECONDS
    statistics = run.published.with_trials(trials[run.published.finished :])
    result: RunResult = {"state": "finished", "reason": run.reason, "trials": len(trials)}
    result |= {"failures": statistics.failures, "cpu_seconds": statistics.cpu_seconds}
    manifest = directory.read_manifest()
    frames = build_run_frames(steps, trials, manifest.tables[run.name.dataset].objectives)
    artifacts = directory.get_artifact_store(run.id)
    try:
        with warnings.catch_warnings(action="ignore"):
            final = _fit_final_model(manifest.experiment, artifacts, problem, run, trials, deadline)
    except SearchError as error:
        result |= {"state": "failed", "reason": str(error)}
    else:
        save_model(directory, run.name, final.model)
        result |= final.to_result() | holdout.compute_baseline_losses(problem)
        result["starts"] = [
            {"pipeline": str(trial.resolved_pipeline), "loss": trial.loss, "error": trial.error}
            for trial in trials
            if trial.source == "start"
        ]
        result["model_bytes"] = directory.get_model_file(run.name).stat().st_size
        if final.front is not None:
            frames["front"] = final.front
        if final.holdout_result.predictions is not None:
            frames["held_out"] = final.holdout_result.predictions
            frames["incumbents"] = _score_incumbents(problem, run, trials, final)
    for table_name, frame in frames.items():
        save_table(directory, run.name, table_name, frame)
    result["wall_seconds"] = run.wall_seconds + time.monotonic() - start_time
    with write_atomically(directory.get_result_file(run.name)) as file:
        file.write(json.dumps(result, indent=2, allow_nan=False).encode())
    member_keys = {trials[member["trial"]].key for member in result.get("members", ())}
    artifacts.delete_models(keep=member_keys)
    artifacts.delete_checkpoints()
    return result


def build_interim_model(
    directory: ExperimentDirectory, problem: Problem, run: Run, trials: Sequence[Trial]
) -> Any:
    """Return a fitted model for a run that has not ended, with as little fitting as possible.

    The held-out rows are not scored. Raise `SearchError` if no model can be fitted.
    """
    experiment = directory.read_manifest().experiment
    artifacts = directory.get_artifact_store(run.id)
    now = time.monotonic()
    with warnings.catch_warnings(action="ignore"):
        final = _fit_final_model(experiment, artifacts, problem, run, trials, now, has_ended=False)
    return final.model


def save_model(directory: ExperimentDirectory, run_name: RunName, model: Any) -> None:
    """Write the run's model, and a file of the package versions that are needed to load it."""
    with write_atomically(directory.get_model_file(run_name)) as file:
        dump_pickle(model, file)
    with write_atomically(directory.get_model_file(run_name).with_name(VERSIONS_FILE)) as file:
        file.write(serialize_versions())


def save_table(
    directory: ExperimentDirectory, run_name: RunName, table_name: str, frame: pd.DataFrame
) -> None:
    """Write `frame` as the run's Parquet table `table_name`."""
    with write_atomically(directory.get_run_table_file(run_name, table_name)) as file:
        frame.to_parquet(file, index=False)


def _score_incumbents(
    problem: Problem, run: Run, trials: Sequence[Trial], final: _FinalModel
) -> pd.DataFrame:
    """Return the held-out losses of as many incumbents as there is time to fit, cheapest first."""
    search_cost = sum(trial.cost for trial in trials)
    seconds = max(MIN_INCUMBENT_SECONDS, search_cost / INCUMBENT_COST_DIVISOR)
    if run.limits.time:
        seconds = INCUMBENT_BUDGET_FRACTION * run.limits.time
    pipelines = {}
    for trial in sorted(holdout.find_incumbents(trials), key=lambda trial: trial.cumulative_cost):
        seconds -= problem.estimate_refit_seconds(trial.cumulative_cost)
        if seconds > 0:
            pipelines[trial.number] = trial.resolved_pipeline
    # With an ensemble, the best pipeline was scored as the mean of its fold models. That loss is
    # not comparable with the other incumbents, which are fitted once on the training rows.
    best_loss = {final.best_trial.number: final.best_holdout_result.loss}
    known_losses = {} if isinstance(final.model, Ensemble) else best_loss
    return holdout.score_pipelines(problem, pipelines, known_losses)


def _fit_final_model(
    experiment: Experiment,
    artifacts: ArtifactStore,
    problem: Problem,
    run: Run,
    trials: Sequence[Trial],
    deadline: float,
    *,
    has_ended: bool = True,
) -> _FinalModel:
    """Fit an ensemble if the method builds one and there are candidates, or else one pipeline.

    `deadline` is a `time.monotonic` value. The held-out rows are scored only if `has_ended`.
    """
    max_members = create_method(experiment.get_method(run.name.method)).ensemble
    score_holdout = has_ended and len(problem.splits.test) > 0
    selection = max_members and select_ensemble(
        problem, artifacts, trials, max_members, require_stored_models=deadline < math.inf
    )
    if selection:
        return _fit_ensemble(selection, trials, deadline, experiment.refit, score_holdout)
    # A run that has not ended skips the Pareto front, unless validation rows select the model.
    front = None
    if has_ended or len(problem.splits.validation):
        front = pareto_front.evaluate_front(problem, trials, deadline if has_ended else math.inf)
    return _fit_single_pipeline(problem, trials, front, experiment.refit, score_holdout)


def _includes_holdout(problem: Problem, refit: bool) -> bool:
    """Return whether the final model is fitted on the held-out rows, so that another is scored.

    A refit includes the held-out rows, unless they come from a test file.
    """
    return refit and not problem.dataset.test_row_count


def _fit_single_pipeline(
    problem: Problem,
    trials: Sequence[Trial],
    front: pd.DataFrame | None,
    refit: bool,
    score_holdout: bool,
) -> _FinalModel:
    """Fit the best pipeline by the validation losses in `front`, or else by cross-validation."""
    preferred_numbers = pareto_front.rank_by_validation_loss(front)
    fit = partial(_fit_and_score, problem, refit=refit, score_holdout=score_holdout)
    best_trial, (model, result) = _fit_with_fallback(trials, preferred_numbers, fit)
    if front is not None:
        front.loc[front.number == best_trial.number, "formula"] = format_formula(model)
    return _FinalModel(
        model=model,
        cv_loss=best_trial.loss,
        holdout_result=result,
        best_trial=best_trial,
        best_cv_loss=best_trial.loss,
        best_holdout_result=result,
        members=[(best_trial, 1.0)],
        front=front,
    )


def _fit_ensemble(
    selection: EnsembleSelection,
    trials: Sequence[Trial],
    deadline: float,
    refit: bool,
    score_holdout: bool,
) -> _FinalModel:
    """Build the ensemble of `selection`, and score it and the best pipeline if `score_holdout`."""
    problem = selection.problem
    includes_holdout = _includes_holdout(problem, refit)
    if not problem.splitting:
        # The fold models are not used, so each model that is built below needs its own fit.
        fit_count = count_unbagged_ensemble_fits(score_holdout, includes_holdout)
        selection = selection.limit_refit_time((deadline - time.monotonic()) / fit_count)
    best_trial = min(trials, key=lambda trial: trial.sort_key)
    single = selection.select_single(best_trial)
    result = single_result = HoldoutResult()
    if score_holdout:
        single_result = evaluate_on_holdout(problem, single.build_without_holdout())
        if includes_holdout:
            result = evaluate_on_holdout(problem, selection.build_without_holdout())
    if refit:
        model = selection.build_refitted(problem.dataset.trainable_indices, deadline)
    else:
        model = selection.build_without_holdout()
    if score_holdout and not includes_holdout:
        result = evaluate_on_holdout(problem, model)
    return _FinalModel(
        model=model,
        cv_loss=selection.cv_loss,
        holdout_result=result,
        best_trial=best_trial,
        best_cv_loss=single.cv_loss if score_holdout else best_trial.loss,
        best_holdout_result=single_result,
        members=list(zip(selection.members, selection.weights, strict=True)),
    )


def _fit_with_fallback[T](
    trials: Sequence[Trial], preferred_numbers: Sequence[int], fit: Callable[[Pipeline], T]
) -> tuple[Trial, T]:
    """Return the first trial for whose pipeline `fit` succeeds, and the result of that call.

    Completed trials are tried in the order of `preferred_numbers`, and then by increasing loss.
    Raise `SearchError` if there are none, or if the first `MAX_REFIT_CANDIDATES` all fail.
    """
    ranks = {number: rank for rank, number in enumerate(preferred_numbers)}
    completed_trials = [trial for trial in trials if trial.loss is not None]
    completed_trials.sort(key=lambda trial: (ranks.get(trial.number, math.inf), trial.sort_key))
    errors = []
    for trial in completed_trials[:MAX_REFIT_CANDIDATES]:
        try:
            return trial, fit(trial.resolved_pipeline)
        except Exception as error:
            errors.append(describe_error(error))
    if errors:
        raise SearchError(
            f"the best pipelines all failed when refitted, the first with {errors[0]}"
        )
    failures = Counter(trial.error for trial in trials if trial.status in FAILURE_STATUSES)
    if not failures:
        raise SearchError("no trial has finished on all rows")
    [(message, count)] = failures.most_common(1)
    raise SearchError(f"all {failures.total()} trials failed, {count} of them with: {message}")


def fit_pipeline(problem: Problem, pipeline: Pipeline, refit: bool) -> Any:
    """Return `pipeline` fitted on the training rows, or if `refit` on all but a test file's."""
    indices = problem.dataset.trainable_indices if refit else problem.splits.train
    return fit_on_rows(problem, pipeline, indices)


def _fit_and_score(
    problem: Problem, pipeline: Pipeline, refit: bool, score_holdout: bool
) -> tuple[Any, HoldoutResult]:
    """Return the fitted pipeline, and the held-out result of a fit that excludes those rows."""
    model = fit_pipeline(problem, pipeline, refit)
    if not score_holdout:
        return model, HoldoutResult()
    scored_model = model
    if _includes_holdout(problem, refit):
        scored_model = fit_on_rows(problem, pipeline, problem.splits.train)
    return model, evaluate_on_holdout(problem, scored_model)
