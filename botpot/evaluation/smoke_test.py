"""A fast fit on a small sample, which rejects invalid pipelines before they consume budget."""

import math
from typing import Any

import numpy as np

from botpot.evaluation.cache import FoldFeatures, NodeCache
from botpot.evaluation.folds import PreparedFold, prepare_fold
from botpot.evaluation.metrics import reads_only_predictions
from botpot.evaluation.nodes import NodeExecutor, count_columns
from botpot.evaluation.problem import Problem
from botpot.evaluation.result import EvaluationOptions
from botpot.evaluation.training import create_trainer, evaluate_fold, suppress_warnings
from botpot.pipelines.builder import build_node
from botpot.pipelines.graph import Pipeline

SAMPLE_ROWS = 120
"""Exceeds 100, the largest `n_neighbors` in the built-in search spaces."""
MAX_INPUT_COLUMNS = 200
"""Maximum number of input columns of a node that the smoke test fits."""


class _TooManyColumnsError(Exception):
    """A node has too many input columns for a fast fit, so the smoke test is inconclusive."""


class _SmokeTestExecutor(NodeExecutor):
    """Builds nodes with their smoke test arguments, and refuses inputs with many columns."""

    def _build_node(self, index: int) -> Any:
        problem = self.problem
        return build_node(self.pipeline, index, problem.space, problem.seed, smoke_test=True)

    def _fit_node(
        self, estimator: Any, inputs: list[FoldFeatures], fold: PreparedFold, is_root: bool
    ) -> Any:
        if count_columns(inputs) > MAX_INPUT_COLUMNS:
            raise _TooManyColumnsError
        return super()._fit_node(estimator, inputs, fold, is_root)


class SmokeTest:
    """Evaluates pipelines on one small fold, which is used for both training and validation."""

    def __init__(self, problem: Problem, node_cache: NodeCache) -> None:
        self.problem = problem
        self._cache = node_cache
        indices = _sample_indices(problem)
        self._fold = prepare_fold(problem, indices, indices)

    def accepts_pipeline(self, pipeline: Pipeline) -> bool:
        """Return False if fitting or scoring `pipeline` on the sample fails, and otherwise True.

        The test runs in the planner process, so it skips code that could hang or crash: a custom
        scoring function, and any operator whose `rehearsal` (its smoke test arguments) is None.
        """
        space, scorer = self.problem.space, self.problem.scorer
        is_unsafe = any(space[node.operator].rehearsal is None for node in pipeline.nodes)
        if is_unsafe or not reads_only_predictions(scorer):
            return True
        executor = _SmokeTestExecutor(self.problem, pipeline, self._cache)
        try:
            with suppress_warnings():
                trainer = create_trainer(executor, EvaluationOptions(), n_folds=1)
                return math.isfinite(evaluate_fold(trainer, 0, self._fold).loss)
        except _TooManyColumnsError:
            return True
        except Exception:
            return False


def _sample_indices(problem: Problem) -> np.ndarray:
    """Return evenly spaced training indices of the first fold, including each of its classes."""
    indices = problem.splits.folds[0][0]
    sample = np.linspace(0, len(indices) - 1, min(SAMPLE_ROWS, len(indices))).astype(int)
    if problem.dataset.task == "classification":
        sample = np.union1d(sample, np.unique(problem.dataset.y[indices], return_index=True)[1])
    return indices[sample]
