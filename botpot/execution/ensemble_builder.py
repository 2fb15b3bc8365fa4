"""Selecting and building a run's ensemble from stored out-of-fold predictions and fold models."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from botpot.data.splits import Splitting
from botpot.ensemble import thresholds
from botpot.ensemble.selection import fit_inverse_temperature, select_greedy_weights, select_weights
from botpot.evaluation.metrics import reads_only_predictions
from botpot.evaluation.problem import Problem
from botpot.execution.problems import fit_on_rows
from botpot.pipelines.ensemble import Ensemble, Part, apply_temperature
from botpot.pipelines.sample_weights import fit_weighted
from botpot.search.archive import select_candidates
from botpot.search.records import Trial
from botpot.storage.artifact_store import ArtifactStore

MAX_WEIGHT_ESTIMATION_ROWS = 5000
"""The maximum number of out-of-fold predictions per trial that `EnsembleWeightEstimator` uses."""


@dataclass(frozen=True, eq=False)
class EnsembleSelection:
    """The trials that are selected for an ensemble, in order of decreasing weight."""

    problem: Problem
    artifacts: ArtifactStore
    members: Sequence[Trial]
    weights: Sequence[float]
    inverse_temperatures: Sequence[float] = ()
    """The exponent that calibrates each member's class probabilities. Empty for no calibration."""
    _fold_models: dict[str, list[tuple[Any, Any]]] = field(default_factory=dict)
    """Each fold's `(preprocessor, estimator)` by trial key. Derived selections share this cache."""

    def select_single(self, trial: Trial) -> EnsembleSelection:
        """Return a selection whose only member is `trial`, with no calibration."""
        return replace(self, members=[trial], weights=[1.0], inverse_temperatures=())

    @cached_property
    def _predictions(self) -> np.ndarray:
        """The weighted mean of the members' calibrated out-of-fold predictions."""
        load_predictions = self.artifacts.load_predictions
        predictions = [np.asarray(load_predictions(trial.key)) for trial in self.members]
        if exponents := self.inverse_temperatures:
            predictions = list(map(apply_temperature, predictions, exponents, strict=True))
        return np.tensordot(self.weights, predictions, axes=1)

    @cached_property
    def _inverse_temperature(self) -> float:
        """The exponent that calibrates the weighted mean of the class probabilities."""
        problem = self.problem
        if problem.proxy_loss.classes is None or len(self.members) == 1:
            return 1.0
        indices = problem.splits.scored_indices
        y, proxy_loss = problem.dataset.y[indices], problem.proxy_loss.select_rows(indices)
        return fit_inverse_temperature(self._predictions, y, proxy_loss)

    @cached_property
    def _class_weights(self) -> dict[Any, float] | None:
        """Probability multipliers by class that move the decision threshold, or None."""
        problem, classes = self.problem, self.problem.proxy_loss.classes
        if classes is None or not reads_only_predictions(problem.scorer):
            return None
        if not thresholds.needs_threshold(problem.metric, problem.scorer, classes):
            return None
        indices = problem.splits.scored_indices[: thresholds.MAX_TUNING_ROWS]
        scorer = thresholds.make_label_scorer(problem.scorer, classes)
        y = problem.dataset.y[indices]
        class_weights = thresholds.tune_class_weights(
            apply_temperature(self._predictions[: len(indices)], self._inverse_temperature),
            lambda y_encoded: scorer(classes[y_encoded], y, **problem.get_scorer_kwargs(indices)),
        )
        return dict(zip(classes.tolist(), class_weights, strict=False)) or None

    @cached_property
    def _fold_parts(self) -> list[Part]:
        """Each fold's fitted preprocessor and member estimators. Missing ones are fitted again."""
        for trial in self.members:
            if trial.key not in self._fold_models:
                stored_models = self.artifacts.load_models(trial.key)
                self._fold_models[trial.key] = stored_models or self._fit_fold_models(trial)
        by_member = [self._fold_models[trial.key] for trial in self.members]
        # All members use the same preprocessor on a fold, so the first member's is taken.
        return [
            Part(by_member[0][fold][0], {i: models[fold][1] for i, models in enumerate(by_member)})
            for fold in range(len(self.problem.splits.folds))
        ]

    def _fit_fold_models(self, trial: Trial) -> list[tuple[object, object]]:
        problem, pipeline = self.problem, trial.resolved_pipeline
        models = [fit_on_rows(problem, pipeline, indices) for indices, _ in problem.splits.folds]
        return [(model[0], model[1:]) for model in models]

    def _build_unfitted(self, bagging: Splitting | None = None) -> Ensemble:
        problem = self.problem
        members = [problem.build_estimator(trial.resolved_pipeline) for trial in self.members]
        return Ensemble(
            problem.dataset.task,
            problem.build_preprocessor(),
            members,
            list(self.weights),
            bagging,
            (),
            list(self.inverse_temperatures),
            self._inverse_temperature,
            self._class_weights,
        )

    @cached_property
    def cv_loss(self) -> float:
        """The ensemble's mean loss over the run's folds, by the run's metric.

        It is optimistic, because the weights were selected on the same folds.
        """
        problem, proxy_loss = self.problem, self.problem.proxy_loss
        fold_indices = [validation_indices for _, validation_indices in problem.splits.folds]
        if len(self.members) == 1 and not (self.inverse_temperatures or self._class_weights):
            return self.members[0].loss_or_inf
        y = problem.dataset.y
        if not proxy_loss.is_metric:
            models = (self._build_unfitted().set_fitted_parts(y, [p]) for p in self._fold_parts)
            losses = list(map(problem.compute_loss, models, fold_indices, strict=True))
            return float(np.mean(losses))
        predictions = self._predictions
        if proxy_loss.classes is not None:
            predictions = apply_temperature(predictions, self._inverse_temperature)
        loss_inputs = proxy_loss.compute_inputs(predictions, y[problem.splits.scored_indices])
        fold_ends = np.cumsum([len(indices) for indices in fold_indices[:-1]], dtype=int)
        folds = zip(fold_indices, np.split(loss_inputs, fold_ends), strict=True)
        losses = [proxy_loss.select_rows(indices).compute_loss(inputs) for indices, inputs in folds]
        return float(np.mean(losses))

    def build_without_holdout(self) -> Ensemble:
        """Return a fitted ensemble that was not trained on the held-out rows.

        It consists of the fold models if the run is bagged, which means that `problem.splitting` is
        set. Otherwise, the members are refitted on the training rows.
        """
        problem = self.problem
        if not problem.splitting:
            return self.build_refitted(problem.splits.train)
        bagging = replace(problem.splitting, test_size=0.0)
        y = problem.dataset.y[problem.splits.train]
        return self._build_unfitted(bagging).set_fitted_parts(y, self._fold_parts)

    def _estimate_refit_seconds(self) -> list[float]:
        """Estimate the time to refit each member."""
        costs = [trial.cumulative_cost for trial in self.members]
        return [self.problem.estimate_refit_seconds(cost) for cost in costs]

    def limit_refit_time(self, seconds: float) -> EnsembleSelection:
        """Return a selection of the highest-weighted members that can be refitted in `seconds`.

        At least one member is retained, and the weights are normalized to sum to 1.
        """
        count = max(1, int((np.cumsum(self._estimate_refit_seconds()) < seconds).sum()))
        members, exponents = self.members[:count], self.inverse_temperatures[:count]
        weights = [weight / sum(self.weights[:count]) for weight in self.weights[:count]]
        return replace(self, members=members, weights=weights, inverse_temperatures=exponents)

    def build_refitted(self, indices: np.ndarray, deadline: float = math.inf) -> Ensemble:
        """Return a fitted ensemble whose members are refitted on the rows at `indices`.

        A bagged ensemble also contains the fold models, so a member is refitted only if that is
        expected to end before `deadline`, a `time.monotonic` value. Folds that are time-ordered, or
        are user-supplied and so may be, are not bagged. Every member is then refitted.
        """
        problem, dataset = self.problem, self.problem.dataset
        y, sample_weight = dataset.y[indices], dataset.get_weights(indices)
        ensemble = self._build_unfitted(problem.splitting)
        fold_parts = self._fold_parts if problem.splitting else []
        deadline -= self.artifacts.estimate_io_seconds(trial.key for trial in self.members)
        refit_part, features = Part(clone(ensemble.preparation), {}), None
        for index, seconds in enumerate(self._estimate_refit_seconds()):
            if not fold_parts or time.monotonic() + seconds < deadline:
                if features is None:
                    features = refit_part.preparation.fit_transform(dataset.X.iloc[indices], y)
                member = clone(ensemble.members[index])
                refit_part.models[index] = fit_weighted(member, features, y, sample_weight)
        ensemble.refitted = list(refit_part.models)
        return ensemble.set_fitted_parts(y, fold_parts, refit_part if refit_part.models else None)


def select_ensemble(
    problem: Problem,
    artifacts: ArtifactStore,
    trials: Sequence[Trial],
    max_members: int,
    *,
    require_stored_models: bool,
) -> EnsembleSelection | None:
    """Select between 1 and `max_members` of `trials`, and their weights.

    Only trials with stored out-of-fold predictions are candidates. `require_stored_models` also
    excludes those whose fold models are missing and would take time to fit again. Return None if
    there is no candidate, or if the best choice is a single classifier with no `predict_proba`.
    """
    indices = problem.splits.scored_indices
    y, proxy_loss = problem.dataset.y[indices], problem.proxy_loss.select_rows(indices)
    candidates, loss_inputs, exponents = [], [], []
    stored_keys = artifacts.list_keys()
    for trial in select_candidates(trial for trial in trials if trial.key in stored_keys):
        predictions = artifacts.load_predictions(trial.key)
        if predictions is None or (require_stored_models and not artifacts.has_models(trial.key)):
            continue
        candidates.append(trial)
        if proxy_loss.classes is not None:
            exponents.append(fit_inverse_temperature(predictions, y, proxy_loss))
            predictions = apply_temperature(predictions, exponents[-1])
        loss_inputs.append(proxy_loss.compute_inputs(predictions, y))
    if not candidates:
        return None
    portfolio_indices = [i for i, trial in enumerate(candidates) if trial.source == "portfolio"]
    matrix = np.array(loss_inputs)
    weights = select_weights(matrix, indices, proxy_loss, max_members, portfolio_indices)
    order = [i for i in np.argsort(-weights, kind="stable") if weights[i]]
    members = [candidates[i] for i in order]
    exponents = [exponents[i] for i in order if exponents]
    selection = EnsembleSelection(problem, artifacts, members, weights[order].tolist(), exponents)
    # The weights minimise the proxy loss, so by another metric the best pipeline may be better.
    single = selection.select_single(candidates[0])
    if proxy_loss.is_metric or (len(members) > 1 and selection.cv_loss <= single.cv_loss):
        return selection
    # If a classifier has no `predict_proba`, an `Ensemble` exposes only its labels, and so would
    # lose the decision scores that ranking metrics use.
    preserves_scores = proxy_loss.classes is None or hasattr(
        problem.build_estimator(candidates[0].resolved_pipeline), "predict_proba"
    )
    return single if preserves_scores else None


class EnsembleWeightEstimator:
    """A fast estimate of the current ensemble's weights, for use during planning.

    It runs greedy ensemble selection on an evenly spaced sample of the out-of-fold predictions.
    """

    def __init__(self, artifact_store: ArtifactStore, problem: Problem) -> None:
        indices = problem.splits.scored_indices
        self._sample = slice(None, None, len(indices) // MAX_WEIGHT_ESTIMATION_ROWS + 1)
        self._store = artifact_store
        self._proxy_loss = problem.proxy_loss.select_rows(indices[self._sample])
        self._y = problem.dataset.y[indices[self._sample]]
        self._loss_inputs: dict[int, np.ndarray] = {}
        """The sampled inputs of the proxy loss for the last candidates, by trial number."""
        self._weights: dict[int, float] = {}

    def estimate_weights(self, candidates: Sequence[Trial]) -> dict[int, float]:
        """Return the non-zero ensemble weights of `candidates`, by trial number.

        A candidate without stored predictions is skipped. The result is cached until the candidates
        change.
        """
        if [trial.number for trial in candidates] != list(self._loss_inputs):
            loaded = {trial.number: self._get_loss_inputs(trial) for trial in candidates}
            self._loss_inputs = {n: inputs for n, inputs in loaded.items() if inputs is not None}
            matrix = np.array(list(self._loss_inputs.values()))
            weights = select_greedy_weights(matrix, self._proxy_loss) if len(matrix) else matrix
            self._weights = {n: w for n, w in zip(self._loss_inputs, weights, strict=True) if w}
        return self._weights

    def _get_loss_inputs(self, trial: Trial) -> np.ndarray | None:
        if trial.number in self._loss_inputs:
            return self._loss_inputs[trial.number]
        if (predictions := self._store.load_predictions(trial.key)) is None:
            return None
        return self._proxy_loss.compute_inputs(predictions[self._sample], self._y)
