"""Fitting the nodes of a pipeline on one fold, through the node cache."""

import pickle
import time
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from botpot.evaluation.cache import CacheEntry, FoldFeatures, NodeCache
from botpot.evaluation.folds import PreparedFold
from botpot.evaluation.problem import Problem
from botpot.pipelines.builder import assemble_pipeline, build_node
from botpot.pipelines.graph import DATA, Pipeline
from botpot.pipelines.sample_weights import fit_weighted
from botpot.serialization import serialize_object


@dataclass(frozen=True, eq=False)
class InnerNodes:
    """The nodes of a pipeline other than its root, fitted on one fold."""

    pipeline: Pipeline
    pickles: list[bytes]
    """The pickled estimator of each node. They are empty unless the executor keeps models."""

    def assemble_estimator(self, root: Any) -> Any:
        """Return these nodes and the fitted `root` as one scikit-learn pipeline."""
        estimators = [*map(pickle.loads, self.pickles), root]
        return assemble_pipeline(self.pipeline, estimators.__getitem__)


@dataclass(eq=False)
class NodeExecutor:
    """Builds and fits the nodes of `pipeline`, reusing the results in `node_cache`.

    A node's cache key consists of its operator, its effective hyperparameters and a hash of the
    *content* of its inputs. An upstream change that leaves the features identical, such as a
    selector that keeps the same columns, therefore causes no downstream refit.
    """

    problem: Problem
    pipeline: Pipeline
    node_cache: NodeCache
    keep_models: bool = False
    """Whether the fitted estimators are needed in addition to their outputs."""
    cost_adjustment: float = field(init=False, default=0.0)
    """CPU seconds saved by cache hits, minus those spent retraining earlier schedule phases."""
    _templates: dict[int, Any] = field(init=False, default_factory=dict)

    @property
    def root_index(self) -> int:
        return len(self.pipeline) - 1

    def get_template(self, index: int) -> Any:
        """Return the unfitted estimator of the node at `index`. It is shared, so fit a copy."""
        if index not in self._templates:
            self._templates[index] = self._build_node(index)
        return self._templates[index]

    def create_root(self) -> Any:
        """Return a new unfitted estimator for the root node."""
        return deepcopy(self.get_template(self.root_index))

    def fit_inner_nodes(self, fold: PreparedFold) -> tuple[InnerNodes, list[FoldFeatures]]:
        """Fit every node except the root on `fold`. Return them, and the root's inputs."""
        *inner_nodes, root = self.pipeline.nodes
        outputs: dict[int, FoldFeatures] = {DATA: fold.features}
        pickles = []
        for index, node in enumerate(inner_nodes):
            entry = self.fit_cached(index, [outputs[i] for i in node.inputs], fold)
            outputs[index] = entry.result
            pickles.append(entry.pickled_estimator)
        return InnerNodes(self.pipeline, pickles), [outputs[i] for i in root.inputs]

    def fit_cached(self, index: int, inputs: list[FoldFeatures], fold: PreparedFold) -> CacheEntry:
        """Return the cache entry of the node at `index`, fitting the node on a cache miss."""
        is_root = index == self.root_index
        key = fold.cache_token, is_root, self.keep_models, self._make_node_key(index, inputs)
        if entry := self.node_cache.get(key):
            self.cost_adjustment += entry.cpu_seconds
            return entry
        start_time = time.process_time()
        estimator = deepcopy(self.get_template(index))
        result = self._fit_node(estimator, inputs, fold, is_root)
        pickled = serialize_object(estimator) if self.keep_models else b""
        entry = CacheEntry(result, time.process_time() - start_time, pickled)
        self.node_cache.put(key, entry)
        return entry

    def _build_node(self, index: int) -> Any:
        return build_node(self.pipeline, index, self.problem.space, self.problem.seed)

    def _make_node_key(self, index: int, inputs: list[FoldFeatures]) -> Hashable:
        node = self.pipeline.nodes[index]
        values = node.values
        if get_effective := self.problem.space[node.operator].effective:
            values = get_effective(values, count_columns(inputs))
        # The key uses repr because 1, 1.0 and True compare equal but differ as hyperparameters.
        return node.operator, repr(values), *(features.digest for features in inputs)

    def _fit_node(
        self, estimator: Any, inputs: list[FoldFeatures], fold: PreparedFold, is_root: bool
    ) -> Any:
        """Fit `estimator`. Return its validation loss if `is_root`, else its output features."""
        X_train, X_validation = stack_inputs(inputs)
        if is_root:
            fit_weighted(estimator, X_train, fold.y_train, fold.train_weights)
            return self.problem.compute_loss(estimator, fold.validation_indices, X_validation)
        train_output = estimator.fit_transform(X_train, fold.y_train)
        return FoldFeatures.from_matrices(train_output, estimator.transform(X_validation))


def count_columns(inputs: list[FoldFeatures]) -> int:
    """Return the number of input columns of a node with these `inputs`."""
    return sum(features.train.shape[1] for features in inputs)


def stack_inputs(inputs: list[FoldFeatures]) -> tuple[Any, Any]:
    """Return ``(X_train, X_validation)`` for a node with these `inputs`."""
    X_train = _stack_columns([features.train for features in inputs])
    return X_train, _stack_columns([features.validation for features in inputs])


def _stack_columns(matrices: list[Any]) -> Any:
    """Concatenate `matrices` horizontally, as `FeatureUnion` does."""
    if len(matrices) == 1:
        return matrices[0]
    if any(scipy.sparse.issparse(matrix) for matrix in matrices):
        return scipy.sparse.hstack(matrices).tocsr()
    return np.hstack(matrices)
