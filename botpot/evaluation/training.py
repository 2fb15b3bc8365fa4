"""Evaluation of a pipeline on one fold, with three strategies for training its root node."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from sklearn import config_context

from botpot.evaluation.cache import FoldFeatures
from botpot.evaluation.early_stopping import EarlyStopping, LearningCurve
from botpot.evaluation.folds import PreparedFold
from botpot.evaluation.metrics import reads_only_predictions
from botpot.evaluation.nodes import InnerNodes, NodeExecutor, stack_inputs
from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines import schedules
from botpot.pipelines.builder import prepend_preprocessor
from botpot.pipelines.ensemble import compute_predictions
from botpot.pipelines.learners.iterative import IterativeEstimator
from botpot.pipelines.sample_weights import fit_weighted


class CheckpointStore(Protocol):
    """Storage for the training state of scheduled pipelines, from which their children resume."""

    def save_checkpoint(self, key: str, folds: list[Any]) -> None:
        """Store `folds`, one training state per fold, under the pipeline key `key`."""

    def load_checkpoint(self, key: str) -> list[Any] | None:
        """Return the training states stored under `key`, or None if they are unavailable."""


@dataclass(frozen=True, eq=False)
class FoldResult:
    """The result of fitting and scoring a pipeline on one fold."""

    loss: float
    predictions: Any = None
    """The validation predictions. They are None only if the options do not keep them."""
    build_estimator: Callable[[], Any] = lambda: None
    """Returns the fitted scikit-learn pipeline. Call it only if the executor keeps models."""
    checkpoint: Any = None
    """The training state, if the pipeline has a schedule."""


@dataclass(eq=False)
class RootTrainer:
    """Trains the root node of one evaluation with a single call of `fit` per fold.

    Subclasses implement the other strategies. `create_trainer` selects one.
    """

    executor: NodeExecutor
    options: EvaluationOptions
    rounds: int | None = None
    """The number of rounds selected by early stopping."""
    warning: str | None = None
    """Stored as the `error` of an evaluation that did not fail."""

    def train_root(
        self, fold_index: int, fold: PreparedFold, nodes: InnerNodes, inputs: list[FoldFeatures]
    ) -> FoldResult:
        """Train and score the root on `inputs`, which the inner `nodes` output for `fold`."""
        executor = self.executor
        if not executor.keep_models:
            return FoldResult(executor.fit_cached(executor.root_index, inputs, fold).result)
        X_train, X_validation = stack_inputs(inputs)
        root = fit_weighted(executor.create_root(), X_train, fold.y_train, fold.train_weights)
        classes = fold.proxy_loss.classes
        predictions = (
            compute_predictions(root, X_validation, classes) if self.options.keep else None
        )
        return self._score_root(fold, nodes, X_validation, lambda: root, predictions)

    def revise_results(self, results: list[FoldResult]) -> list[FoldResult]:
        """Return the `results` of the folds so far, updated for the effect of later folds."""
        return results

    def _start_training(self, fold: PreparedFold, inputs: list[FoldFeatures]) -> tuple[Any, Any]:
        """Return a new iterative root that is ready to train on `fold`, and its `X_validation`."""
        X_train, X_validation = stack_inputs(inputs)
        learner = self.executor.create_root()
        learner.start_training(X_train, fold.y_train, X_validation, fold.train_weights)
        return learner, X_validation

    def _score_root(
        self,
        fold: PreparedFold,
        nodes: InnerNodes,
        X_validation: Any,
        get_root: Callable[[], Any],
        predictions: np.ndarray | None,
    ) -> FoldResult:
        """Compute the validation loss by the cheapest method that the scorer allows.

        That is from `predictions`, from the root estimator and its input `X_validation`, or from
        the complete model and the raw columns. `get_root` is called only for the last two.
        """
        problem = self.executor.problem
        if problem.proxy_loss.is_metric and predictions is not None:
            loss = fold.proxy_loss.evaluate_predictions(predictions, fold.y_validation)
        elif reads_only_predictions(problem.scorer):
            loss = problem.compute_loss(get_root(), fold.validation_indices, X_validation)
        else:
            model = prepend_preprocessor(fold.preprocessor, nodes.assemble_estimator(get_root()))
            loss = problem.compute_loss(model, fold.validation_indices)
        return FoldResult(loss, predictions, lambda: nodes.assemble_estimator(get_root()))


class EarlyStoppingTrainer(RootTrainer):
    """Selects one number of rounds on all folds so far, so each fold revises the earlier results.

    Unlike with the other strategies, the folds must be evaluated in order by the same trainer.
    """

    def __init__(self, executor: NodeExecutor, options: EvaluationOptions, n_folds: int) -> None:
        super().__init__(executor, options)
        self._stopping = EarlyStopping(n_folds)
        self._fold_inputs: list[tuple[PreparedFold, InnerNodes, Any]] = []
        self._results_by_rounds: dict[int, list[FoldResult]] = {}
        self._results: list[FoldResult] = []

    def train_root(
        self, fold_index: int, fold: PreparedFold, nodes: InnerNodes, inputs: list[FoldFeatures]
    ) -> FoldResult:
        stopping, options = self._stopping, self.options
        learner, X_validation = self._start_training(fold, inputs)
        stopping.add_curve(LearningCurve(learner, fold))
        self._fold_inputs.append((fold, nodes, X_validation))
        # Train within trailing_seconds first. Only a pipeline that reaches that limit and is not
        # trailing continues to the full time limit.
        time_limits = options.trailing_seconds or options.seconds, options.seconds
        for max_seconds in dict.fromkeys(time_limits):
            stopping.train_folds(max_seconds)
            self._results = self._score_best_rounds()
            losses = [result.loss for result in self._results]
            if not stopping.is_truncated or options.is_trailing(losses):
                break
        self.rounds = stopping.best_rounds
        self.warning = "rounds reduced to meet the time limit" if stopping.is_truncated else None
        return self._results[-1]

    def revise_results(self, results: list[FoldResult]) -> list[FoldResult]:
        return self._results

    def _score_best_rounds(self) -> list[FoldResult]:
        """Return every fold's result at the best number of rounds, scoring each at most once."""
        rounds, predictions = self._stopping.best_rounds, self._stopping.best_predictions
        results = self._results_by_rounds.setdefault(rounds, [])
        for i in range(len(results), len(predictions)):
            get_root = cache(partial(self._stopping.curves[i].learner.get_snapshot, rounds))
            result = self._score_root(*self._fold_inputs[i], get_root, predictions[i])
            # Only the learning curves retain predictions, because they limit the memory used.
            results.append(replace(result, predictions=None))
        return [replace(result, predictions=predictions[i]) for i, result in enumerate(results)]


class ScheduleTrainer(RootTrainer):
    """Trains the last phase of a schedule, resuming from the parent pipeline's checkpoint.

    Without that checkpoint, the earlier phases are retrained. In both cases the evaluation's cost
    includes only the last phase.
    """

    def __init__(
        self, executor: NodeExecutor, options: EvaluationOptions, store: CheckpointStore | None
    ) -> None:
        super().__init__(executor, options)
        self._parent = parent = schedules.get_parent(executor.pipeline)
        self._checkpoints = store.load_checkpoint(parent.key) if parent and store else None

    def train_root(
        self, fold_index: int, fold: PreparedFold, nodes: InnerNodes, inputs: list[FoldFeatures]
    ) -> FoldResult:
        learner, X_validation = self._start_training(fold, inputs)
        if self._checkpoints is not None:
            learner.restore_checkpoint(self._checkpoints[fold_index])
        elif self._parent:
            start_time = time.process_time()
            learner.train_until(schedules.get_rounds(self._parent))
            self.executor.cost_adjustment -= time.process_time() - start_time
        rounds = schedules.get_rounds(self.executor.pipeline)
        learner.train_until(rounds)
        root = learner.get_snapshot(rounds)
        predictions = fold.predict_validation(learner, rounds)
        result = self._score_root(fold, nodes, X_validation, lambda: root, predictions)
        return replace(result, checkpoint=learner.create_checkpoint())


def create_trainer(
    executor: NodeExecutor,
    options: EvaluationOptions,
    n_folds: int,
    checkpoint_store: CheckpointStore | None = None,
) -> RootTrainer:
    """Return the trainer for the root node of the pipeline of `executor`."""
    if isinstance(executor.get_template(executor.root_index), IterativeEstimator):
        if "rounds" not in executor.pipeline.nodes[-1].values:
            return EarlyStoppingTrainer(executor, options, n_folds)
        if schedules.has_schedule(executor.pipeline) and options.rows == 1:
            return ScheduleTrainer(executor, options, checkpoint_store)
    return RootTrainer(executor, options)


def evaluate_fold(trainer: RootTrainer, fold_index: int, fold: PreparedFold) -> FoldResult:
    """Fit the pipeline of `trainer` on the training rows of `fold`, and score it on the others."""
    # Hyperparameters that were valid on the first fold are valid on the others.
    with config_context(skip_parameter_validation=fold_index > 0):
        nodes, inputs = trainer.executor.fit_inner_nodes(fold)
        return trainer.train_root(fold_index, fold, nodes, inputs)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore Python warnings and NumPy floating-point errors while pipelines are fitted."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        # scikit-learn reinstalls every filter for each tree of a forest, so keep only one.
        warnings.resetwarnings()
        warnings.simplefilter("ignore")
        yield
