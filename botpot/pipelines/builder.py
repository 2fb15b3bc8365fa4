"""Conversion of a pipeline graph to a scikit-learn pipeline."""

from collections.abc import Callable
from typing import Any

from sklearn.pipeline import FeatureUnion
from sklearn.pipeline import Pipeline as SklearnPipeline
from sklearn.preprocessing import FunctionTransformer

from botpot.pipelines.graph import DATA, Pipeline
from botpot.pipelines.operator import can_predict
from botpot.pipelines.parts import Stacked
from botpot.pipelines.space import Nested, Space


def build_node(
    pipeline: Pipeline, index: int, space: Space, seed: int, *, smoke_test: bool = False
) -> Any:
    """Return the unfitted estimator of `pipeline.nodes[index]`.

    A learner that is not the root is wrapped in `Stacked`, which makes it a transformer. `seed` and
    `smoke_test` are passed to `Operator.build_estimator`.
    """
    node = pipeline.nodes[index]
    operator = space[node.operator]
    if isinstance(operator, Nested):
        subpipeline, subspace = operator.unwrap_node(node), operator.space
        estimator = assemble_pipeline(
            subpipeline, lambda i: build_node(subpipeline, i, subspace, seed, smoke_test=smoke_test)
        )
    else:
        estimator = operator.build_estimator(node.values, seed, smoke_test=smoke_test)
    is_learner = operator in space.learners or not hasattr(estimator, "transform")
    if is_learner and can_predict(estimator) and index < len(pipeline) - 1:
        return Stacked(estimator, space.passthrough, space.stacking_folds)
    return estimator


def assemble_pipeline(pipeline: Pipeline, get_estimator: Callable[[int], Any]) -> SklearnPipeline:
    """Connect the nodes' estimators into a scikit-learn pipeline that takes preprocessed data.

    `get_estimator` returns the estimator for a node index. A node with several consumers is
    repeated for each of them. The copies have the same seed, so their outputs are equal.
    """

    def build_steps(index: int) -> list[tuple[str, Any]]:
        if index == DATA:
            return []
        branches = [build_steps(source) for source in pipeline.nodes[index].inputs]
        label = pipeline.labels[index]
        steps = branches[0] if len(branches) == 1 else [(f"{label}-inputs", _build_union(branches))]
        return [*steps, (label, get_estimator(index))]

    return SklearnPipeline(build_steps(len(pipeline) - 1))


def prepend_preprocessor(preprocessor: Any, model: SklearnPipeline) -> SklearnPipeline:
    """Return `model` with `preprocessor` as its first step, so that it takes the raw columns."""
    return SklearnPipeline([("preparation", preprocessor), *model.steps])


def _build_union(branches: list[list[tuple[str, Any]]]) -> FeatureUnion:
    inputs = [SklearnPipeline(steps) if steps else FunctionTransformer() for steps in branches]
    return FeatureUnion([(f"input{number}", branch) for number, branch in enumerate(inputs, 1)])
