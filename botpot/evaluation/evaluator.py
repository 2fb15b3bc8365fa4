"""Node-by-node cross-validation, whose losses equal scikit-learn's for the built pipeline."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from botpot.evaluation import training
from botpot.evaluation.cache import NodeCache
from botpot.evaluation.folds import PreparedFold, prepare_fold, subsample_fold
from botpot.evaluation.metrics import reads_only_predictions
from botpot.evaluation.nodes import NodeExecutor
from botpot.evaluation.objectives import FoldModel, compute_objectives, needs_models
from botpot.evaluation.problem import Problem
from botpot.evaluation.result import EvaluationOptions, EvaluationResult
from botpot.evaluation.training import CheckpointStore, FoldResult, RootTrainer
from botpot.exceptions import describe_error
from botpot.pipelines.graph import Pipeline
from botpot.serialization import serialize_object

MAX_OVERRUN_FACTOR = 1.5
"""Without early stopping, a projected time above this multiple of the time limit is a timeout."""


@dataclass(frozen=True)
class FoldArtifacts:
    """The outputs of cross-validating a pipeline that are needed to build an ensemble."""

    predictions: np.ndarray
    """The out-of-fold predictions, concatenated in fold order."""
    models: bytes
    """A pickled list with one fitted ``(preprocessor, estimator)`` pair per fold."""


class Evaluator:
    """Cross-validates pipelines on one problem. Several evaluators can share a `node_cache`."""

    def __init__(self, problem: Problem, node_cache: NodeCache) -> None:
        self.problem = problem
        self._cache = node_cache
        self._folds = [prepare_fold(problem, *indices) for indices in problem.splits.folds]
        self._subsample_folds = lru_cache(maxsize=1)(
            lambda fraction: [subsample_fold(problem, fold, fraction) for fold in self._folds]
        )

    def evaluate(
        self,
        pipeline: Pipeline,
        options: EvaluationOptions | None = None,
        save_artifacts: Callable[[FoldArtifacts], None] | None = None,
        checkpoint_store: CheckpointStore | None = None,
    ) -> EvaluationResult:
        """Cross-validate `pipeline`.

        Parameters
        ----------
        pipeline
            The pipeline to evaluate.
        options
            Pruning thresholds, time limits and subsampling. None means plain cross-validation.
        save_artifacts
            Called with the fold models and predictions if `options.keep` is true and the
            evaluation completes.
        checkpoint_store
            For a pipeline with a schedule, supplies the parent's checkpoint and receives its own.

        Returns
        -------
        EvaluationResult
            An exception raised while fitting or scoring is returned as a failed result.
        """
        start_time = time.process_time()
        options = options or EvaluationOptions()
        problem = self.problem
        needs_full_model = needs_models(problem) or not reads_only_predictions(problem.scorer)
        executor = NodeExecutor(problem, pipeline, self._cache, options.keep or needs_full_model)
        folds = self._folds if options.rows == 1 else self._subsample_folds(options.rows)
        try:
            with training.suppress_warnings():
                trainer = training.create_trainer(executor, options, len(folds), checkpoint_store)
                fields, results = _cross_validate(trainer, folds, start_time)
                is_complete = fields["status"] == "complete"
                artifacts = is_complete and options.keep and _build_artifacts(folds, results)
        except Exception as error:
            fields = build_failure_fields(error)
        else:
            # Saving is outside the try block so that a full disk is not a failure of the pipeline.
            if save_artifacts and artifacts:
                save_artifacts(artifacts)
            checkpoints = [result.checkpoint for result in results if result.checkpoint]
            if checkpoint_store and checkpoints and is_complete:
                checkpoint_store.save_checkpoint(pipeline.key, checkpoints)
        seconds = time.process_time() - start_time
        return EvaluationResult(seconds=seconds, cost=seconds + executor.cost_adjustment, **fields)


def _cross_validate(
    trainer: RootTrainer, folds: list[PreparedFold], start_time: float
) -> tuple[dict[str, Any], list[FoldResult]]:
    """Evaluate all `folds`, unless pruned or timed out.

    Return the fields of the `EvaluationResult`, and the result of each evaluated fold.
    """
    executor, options = trainer.executor, trainer.options
    results: list[FoldResult] = []
    for index, fold in enumerate(folds):
        results = trainer.revise_results([*results, training.evaluate_fold(trainer, index, fold)])
        losses = tuple(result.loss for result in results)
        if not math.isfinite(sum(losses)):
            raise ValueError(f"the scorer returned {-sum(losses)}")
        fields = {"fold_losses": losses, "rounds": trainer.rounds, "error": trainer.warning}
        if len(losses) == len(folds):
            break
        if options.should_prune(losses):
            return {"status": "pruned", **fields}, results
        if isinstance(trainer, training.EarlyStoppingTrainer):
            continue  # It meets the time limits by reducing its rounds.
        # A negative cost_adjustment is retraining time, which the time limits exclude.
        elapsed = time.process_time() - start_time + min(0, executor.cost_adjustment)
        projected = elapsed * len(folds) / len(losses)
        if options.is_trailing(losses) and projected > (options.trailing_seconds or 0):
            return {"status": "pruned", **fields}, results
        if options.seconds and projected > MAX_OVERRUN_FACTOR * options.seconds:
            return {"status": "timeout", "error": "projected to exceed its time limit"}, results

    @cache
    def get_models() -> list[FoldModel]:
        pairs = zip(folds, results, strict=True)
        return [
            FoldModel(executor.problem, fold, result.build_estimator()) for fold, result in pairs
        ]

    objectives = compute_objectives(executor.problem.objectives, executor.pipeline, get_models)
    fields["objectives"] = objectives
    if options.rows < 1:
        return {"status": "pruned", **fields}, results
    return {"status": "complete", "loss": float(np.mean(losses)), **fields}, results


def _build_artifacts(folds: list[PreparedFold], results: list[FoldResult]) -> FoldArtifacts:
    pairs = zip(folds, results, strict=True)
    models = [(fold.preprocessor, result.build_estimator()) for fold, result in pairs]
    predictions = np.concatenate([result.predictions for result in results])
    return FoldArtifacts(predictions, serialize_object(models))


def build_failure_fields(error: Exception) -> dict[str, Any]:
    """Return the `status` and `error` fields of an `EvaluationResult` for an exception."""
    status = "memory" if isinstance(error, MemoryError) else "failed"
    return {"status": status, "error": describe_error(error)}
