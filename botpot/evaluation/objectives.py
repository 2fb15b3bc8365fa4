"""Secondary objectives of a pipeline. Each is minimised, and averaged over folds if it varies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from botpot.evaluation.complexity import compute_complexity
from botpot.evaluation.folds import PreparedFold
from botpot.evaluation.metrics import Scorer, reads_only_predictions
from botpot.evaluation.problem import Problem
from botpot.pipelines.builder import prepend_preprocessor
from botpot.pipelines.graph import DATA, Pipeline


@dataclass(frozen=True, eq=False)
class FoldModel:
    """A pipeline fitted on the training rows of one fold."""

    problem: Problem
    fold: PreparedFold
    estimator: Any
    """The fitted scikit-learn pipeline, which takes preprocessed features."""

    def compute_loss(self, scorer: Scorer, *, on_train: bool = False) -> float:
        """Return the loss of `scorer` on the validation rows, or training rows if `on_train`."""
        problem, fold = replace(self.problem, scorer=scorer), self.fold
        indices = fold.train_indices if on_train else fold.validation_indices
        X = fold.features.train if on_train else fold.features.validation
        if reads_only_predictions(scorer):
            return problem.compute_loss(self.estimator, indices, X)
        model = prepend_preprocessor(fold.preprocessor, self.estimator)
        return problem.compute_loss(model, indices)


def _compute_generalisation_gap(model: FoldModel) -> float:
    scorer = model.problem.scorer
    return abs(model.compute_loss(scorer) - model.compute_loss(scorer, on_train=True))


def _count_root_features(model: FoldModel) -> float:
    row = model.fold.features.validation[:1]
    return (model.estimator[:-1].transform(row) if len(model.estimator) > 1 else row).shape[1]


_GRAPH_OBJECTIVES: dict[str, Callable[[Pipeline], float]] = {
    "nodes": lambda pipeline: pipeline.size,
    "leaves": lambda pipeline: sum(DATA in node.inputs for node in pipeline.nodes),
}
_MODEL_OBJECTIVES: dict[str, Callable[[FoldModel], float]] = {
    "complexity": lambda model: compute_complexity(model.estimator),
    "features": _count_root_features,
    "gap": _compute_generalisation_gap,
}
BUILT_IN_OBJECTIVES = (*_GRAPH_OBJECTIVES, *_MODEL_OBJECTIVES)


def needs_models(problem: Problem) -> bool:
    """Return whether any objective of `problem` is computed from fitted models."""
    return any(
        not isinstance(name, str) or name in _MODEL_OBJECTIVES for name in problem.objectives
    )


def compute_objectives(
    objectives: Sequence[str | Scorer],
    pipeline: Pipeline,
    get_models: Callable[[], list[FoldModel]],
) -> tuple[float, ...]:
    """Return the value of each of `objectives` for `pipeline`, with scores negated.

    `get_models` returns one model per fold, and is called only for objectives that need models.
    A value that is not finite raises ValueError.
    """

    def compute_value(objective: str | Scorer) -> float:
        if not isinstance(objective, str):
            return float(np.mean([model.compute_loss(objective) for model in get_models()]))
        if objective in _MODEL_OBJECTIVES:
            return float(np.mean([*map(_MODEL_OBJECTIVES[objective], get_models())]))
        return float(_GRAPH_OBJECTIVES[objective](pipeline))

    values = tuple(map(compute_value, objectives))
    for index in np.flatnonzero(~np.isfinite(values)):
        raise ValueError(f"objective {index + 1} is {values[index]}")
    return values
