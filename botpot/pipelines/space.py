"""Search spaces: the available operators, and the rules for combining them into pipelines."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from numpy.random import Generator

from botpot.exceptions import InputError, build_unknown_name_error
from botpot.pipelines.graph import DATA, Node, Pipeline, encode_operator_name
from botpot.pipelines.operator import Operator, Parameters
from botpot.pipelines.parser import decode_operator_name

Pool = Sequence[Operator]
"""The operators that one node may have."""

MAX_NESTED_CHAIN_NODES = 3
"""The `max_length` with which a nested pipeline is sampled."""


@dataclass(frozen=True, eq=False)
class Space:
    """A search space: pools of operators, and constraints on the pipelines made of them.

    A pipeline's *root* is the node that makes the predictions. A learner at any other node is
    *stacked*: its predictions become features. ``space[name]`` returns an operator by name.

    Attributes
    ----------
    learners
        The pool for the root.
    transformers
        The pool for the other nodes. An operator that predicts but cannot transform is stacked.
    max_size
        The maximum number of nodes in a pipeline. By default, there is no limit.
    branches
        Whether a node may take several inputs, whose columns are concatenated.
    stacking
        Whether the `learners` may also be inner nodes.
    encodes
        Whether the dataset is preprocessed by `Encoding`, as in the ``default`` space. Otherwise,
        missing values are imputed and categories are one-hot encoded.
    portfolio
        The pipelines to evaluate first, in order, for a method that starts from a portfolio.
    leaves
        If not empty, only these operators may read the dataset, and they take no other input.
    steps
        If not empty, every pipeline is a chain of one operator from each of these pools, in order,
        followed by a learner.
    passthrough
        Whether a stacked learner outputs its input columns as well as its predictions.
    stacking_folds
        If 2 or more, a stacked learner predicts the training rows out of fold, with this many
        folds. If 0, it predicts them in sample.
    unordered
        Whether pipelines that differ only in the order or repetition of a node's inputs are equal.
    widths
        The number of preprocessed columns for each raw column, by name. If set, the dataset is
        preprocessed by `Aligned`, so that operators can select raw columns.

    Raises
    ------
    InputError
        If `learners` is empty, two operators have the same name, or `max_size` is below `min_size`.
    """

    learners: Pool
    transformers: Pool = ()
    max_size: int | None = None
    branches: bool = True
    stacking: bool = True
    encodes: bool = False
    portfolio: Sequence[Pipeline] = ()
    leaves: Pool = ()
    steps: Sequence[Pool] = ()
    passthrough: bool = True
    stacking_folds: int = 0
    unordered: bool = False
    widths: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if not self.learners:
            raise InputError("a space needs at least one learner")
        for name, count in Counter(operator.name for operator in self.operators).items():
            if count > 1:
                raise InputError(f'{count} operators are named "{name}"; give each its own name')
        if self.max_size and self.max_size < self.min_size:
            raise InputError(
                f"max_size must be at least {self.min_size} in this space, not {self.max_size}"
            )

    @cached_property
    def operators(self) -> tuple[Operator, ...]:
        """The distinct operators of all pools, without the contents of nested spaces."""
        return tuple(dict.fromkeys(op for pool in self.get_pools().values() for op in pool))

    def get_pools(self) -> dict[str, Pool]:
        """Return the non-empty pools by display name, such as "Learners" or "Step 1"."""
        pools = {"Learners": self.learners, "Transformers": self.transformers}
        pools["Leaves"] = self.leaves
        pools |= {f"Step {number}": pool for number, pool in enumerate(self.steps, 1)}
        return {heading: pool for heading, pool in pools.items() if pool}

    @property
    def inner_operators(self) -> Pool:
        """The pool for nodes other than the root and the `leaves`. It is empty with `steps`."""
        if self.steps:
            return ()
        return (*self.learners, *self.transformers) if self.stacking else self.transformers

    @property
    def can_grow(self) -> bool:
        """Whether the pools permit more than `min_size` nodes. `max_size` is not considered."""
        return bool(self.inner_operators or (self.leaves and self.branches))

    @property
    def min_size(self) -> int:
        """The minimum number of nodes: the root, and either all `steps` or one of any `leaves`."""
        return 1 + (len(self.steps) or bool(self.leaves))

    def iter_operators(self) -> Iterator[Operator]:
        """Yield the `operators`, and recursively those of nested spaces."""
        for operator in self.operators:
            yield operator
            if isinstance(operator, Nested):
                yield from operator.space.iter_operators()

    @cached_property
    def _by_name(self) -> dict[str, Operator]:
        return {operator.name: operator for operator in self.operators}

    def __getitem__(self, name: str) -> Operator:
        """Return the operator for a `Node.operator`, which may include a nested structure."""
        base_name, graph = decode_operator_name(name)
        if base_name not in self._by_name:
            raise build_unknown_name_error("operator", base_name, self._by_name, "this space")
        operator = self._by_name[base_name]
        return _bind_structure(operator, graph) if graph else operator

    def get_pool(self, pipeline: Pipeline, index: int) -> Pool:
        """Return the operators that may replace that of `pipeline.nodes[index]`."""
        if index == len(pipeline) - 1:
            return self.learners
        if self.steps:
            return self.steps[index]
        is_leaf = self.leaves and DATA in pipeline.nodes[index].inputs
        return self.leaves if is_leaf else self.inner_operators

    def allows_pipeline(self, pipeline: Pipeline) -> bool:
        """Return whether `pipeline` satisfies the constraints of this space and of its operators.

        Hyperparameter values are checked against `Operator.allows`, but not against their ranges.
        """
        nodes, counts = pipeline.nodes, Counter(node.base_operator for node in pipeline.nodes)
        max_size = self.min_size if self.steps else self.max_size or len(nodes)
        can_branch = self.branches and not self.steps
        return (
            self.min_size <= len(nodes) <= max_size
            and all(count <= (self[name].most_uses or count) for name, count in counts.items())
            and all(can_branch or len(node.inputs) == 1 for node in nodes)
            and all(self._allows_node(pipeline, index) for index in range(len(nodes)))
            and all(self[node.operator].allows_values(node.values) for node in nodes)
        )

    def _allows_node(self, pipeline: Pipeline, index: int) -> bool:
        node, is_root = pipeline.nodes[index], index == len(pipeline) - 1
        if self.leaves and DATA in node.inputs and (is_root or len(node.inputs) > 1):
            return False
        # A pipeline that the user supplies may stack learners even if `stacking` is false.
        is_unrestricted = not (is_root or self.leaves or self.steps)
        return is_unrestricted or self[node.base_operator] in self.get_pool(pipeline, index)

    def normalize_pipeline(self, pipeline: Pipeline) -> Pipeline:
        """Return the canonical form of `pipeline` if the space is `unordered`, or else `pipeline`.

        In that form, identical subgraphs are merged, and each node's inputs are sorted and unique.
        """
        if not self.unordered:
            return pipeline
        keys, new_indices, nodes = {DATA: ""}, {"": DATA}, list[Node]()
        for index, node in enumerate(pipeline.nodes):
            input_keys = sorted({keys[source] for source in node.inputs})
            keys[index] = key = f"{node.operator}{node.values}({','.join(input_keys)})"
            if key not in new_indices:
                new_indices[key] = len(nodes)
                nodes.append(replace(node, inputs=tuple(new_indices[k] for k in input_keys)))
        return Pipeline(nodes)

    def get_parameters(self, pipeline: Pipeline) -> Parameters:
        """Return the hyperparameters of `pipeline`, with keys of the form ``label.parameter``."""
        return {
            pipeline.get_parameter_key(index, name): parameter
            for index, node in enumerate(pipeline.nodes)
            for name, parameter in self[node.operator].parameters.items()
        }

    def sample_pipeline(self, rng: Generator, max_length: int) -> Pipeline:
        """Return a `sample_chain` whose requested size is uniform from 1 to `max_length`.

        Parameters
        ----------
        rng
            The random number generator.
        max_length
            The largest size to request. It is reduced to `max_size` if that is smaller.
        """
        max_length = min(max_length, self.max_size or max_length) if self.can_grow else 1
        return self.sample_chain(rng, int(rng.integers(max_length)) + 1)

    def sample_chain(self, rng: Generator, size: int, root: Operator | None = None) -> Pipeline:
        """Return a linear pipeline of random operators with random grid values.

        If the space can grow only by adding `leaves`, they are parallel inputs of the root instead.

        Parameters
        ----------
        rng
            The random number generator.
        size
            The number of nodes. It is raised to `min_size`, and ignored if the space has `steps`.
            It must not exceed `min_size` in any other space that cannot grow.
        root
            The root's operator. By default, it is one of the `learners` at random.
        """
        if self.can_grow and not self.inner_operators:
            leaves = [sample_node(self.leaves, rng) for _ in range(max(1, size - 1))]
            last = sample_node([root] if root else self.learners, rng, tuple(range(len(leaves))))
            return Pipeline([*leaves, last])
        leaf_pools = [self.leaves] if self.leaves else []
        pools = [*(self.steps or leaf_pools + [self.inner_operators] * (size - self.min_size))]
        pools.append([root] if root else self.learners)
        return Pipeline([sample_node(pool, rng, (i - 1,)) for i, pool in enumerate(pools)])


def sample_node(pool: Pool, rng: Generator, inputs: tuple[int, ...] = (DATA,)) -> Node:
    """Return a node with the given `inputs`, a random operator of `pool` and random grid values."""
    operator = pool[int(rng.integers(len(pool)))]
    if isinstance(operator, Nested):
        pipeline = operator.space.sample_pipeline(rng, MAX_NESTED_CHAIN_NODES)
        return operator.wrap_pipeline(pipeline, inputs)
    return Node(operator.name, operator.sample_values(rng), inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Nested(Operator):
    """An operator whose node is a whole pipeline of another space.

    The nested pipeline's structure is part of `Node.operator`, as in ``Branch[Ridge(PCA(data))]``,
    and its hyperparameter values are the node's, as in ``PCA__iterated_power``. Bayesian
    optimisation and the node cache therefore treat the node like any other.

    Attributes
    ----------
    name
        The name that pipelines use before the brackets.
    space
        The space of the nested pipeline. Its `learners` may be transformers, unless this operator
        is used as a root.
    """

    space: Space
    make: Callable[..., Any] = Pipeline

    @property
    def is_predictor(self) -> bool:
        """Whether every possible root of the nested pipeline predicts the target."""
        return all(learner.is_predictor for learner in self.space.learners)

    def wrap_pipeline(self, pipeline: Pipeline, inputs: tuple[int, ...]) -> Node:
        """Return a node with the given `inputs` that contains `pipeline`."""
        values = {_flatten_name(name): value for name, value in pipeline.values.items()}
        return Node(encode_operator_name(self.name, pipeline), values, inputs)

    def unwrap_node(self, node: Node) -> Pipeline:
        """Return the pipeline that `node` contains. This is the inverse of `wrap_pipeline`."""
        _, graph = decode_operator_name(node.operator)
        if graph is None:
            raise InputError(f"{node.operator} is a nested space, so it must contain a pipeline")
        return self._build_pipeline(graph, node.values)

    def _build_pipeline(self, graph: Pipeline, values: Mapping[str, Any]) -> Pipeline:
        nodes = []
        for index, node in enumerate(graph.nodes):
            names = self.space[node.operator].parameters
            keys = {name: _flatten_name(graph.get_parameter_key(index, name)) for name in names}
            nodes.append(replace(node, values={name: values[key] for name, key in keys.items()}))
        return Pipeline(nodes)


def _flatten_name(name: str) -> str:
    """Convert ``label.parameter`` to an identifier: ``PCA#2.whiten`` to ``PCA_2__whiten``."""
    return name.replace(".", "__").replace("#", "_")


@lru_cache(maxsize=1024)
def _bind_structure(operator: Operator, graph: Pipeline) -> Operator:
    """Return a copy of a `Nested` operator with the hyperparameters of one nested `graph`."""
    if not isinstance(operator, Nested):
        raise InputError(f"{operator.name} is not a nested space, so it cannot hold {graph}")
    space = operator.space
    can_smoke_test = all(space[node.operator].rehearsal is not None for node in graph.nodes)
    return replace(
        operator,
        parameters={_flatten_name(name): p for name, p in space.get_parameters(graph).items()},
        allows=lambda values: space.allows_pipeline(operator._build_pipeline(graph, values)),
        rehearsal={} if can_smoke_test else None,
    )
