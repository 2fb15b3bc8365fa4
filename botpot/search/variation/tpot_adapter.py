"""TPOT's and DEAP's tree variations, applied to pipelines. No other module imports either library.

A pipeline is encoded as a strongly typed tree, as in TPOT 0.11. An operator is a primitive whose
arguments are its input and one terminal for each hyperparameter. Several inputs are joined by
binary concatenation primitives. The libraries choose the position of a change and any new
operator. New hyperparameter values are sampled from the space when the tree is decoded, so the
values that a variation does not touch are kept exactly, including those outside the grid.
"""

import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from deap import gp
from numpy.random import Generator

from botpot.pipelines.graph import DATA, Node, Pipeline, Value
from botpot.pipelines.operator import Operator, sample_value
from botpot.pipelines.space import Space, sample_node

# TPOT warns on import that torch is not installed and that pkg_resources is deprecated.
with warnings.catch_warnings(action="ignore"):
    from tpot.gp_deap import cxOnePoint, mutNodeReplacement

# The variations only hash and compare types, so strings can serve as types.
_FEATURES_TYPE = "features"
_PREDICTIONS_TYPE = "predictions"

_CONCATENATION = gp.Primitive("concatenate", [_FEATURES_TYPE, _FEATURES_TYPE], _FEATURES_TYPE)
_DATA_TERMINAL = gp.Terminal("data", True, _FEATURES_TYPE)
_UNSAMPLED_TERMINAL = gp.Terminal("unsampled", True, None)
"""Stands for a new input or hyperparameter value until the tree is decoded."""


class _ExistingOperator(gp.Primitive):
    """The node at `index` of a parent pipeline."""

    def __init__(self, parent: Pipeline, index: int, input_type: str, output_type: str) -> None:
        node = parent.nodes[index]
        value_types = [f"{node.operator}.{name}" for name in node.values]
        super().__init__(node.base_operator, [input_type, *value_types], output_type)
        self.parent = parent
        self.index = index


class _NodeReference(gp.Terminal):
    """A further use of the node at `index` of a parent pipeline, which several nodes read."""

    def __init__(self, parent: Pipeline, index: int) -> None:
        super().__init__(index, False, _FEATURES_TYPE)
        self.parent = parent
        self.index = index


class _NewOperator(gp.Primitive):
    """An operator that a mutation can add. A leaf reads the data, whatever its argument is."""

    def __init__(
        self, operator: Operator, input_type: str, output_type: str, *, is_leaf: bool = False
    ) -> None:
        super().__init__(operator.name, [input_type], output_type)
        self.operator = operator
        self.is_leaf = is_leaf


@dataclass(frozen=True)
class _PrimitiveSet:
    """The two attributes of `deap.gp.PrimitiveSetTyped` that the mutations read, keyed by type."""

    primitives: defaultdict[str, list[gp.Primitive]]
    terminals: defaultdict[str, list[gp.Terminal]]


def insert_operator(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Insert an operator or a concatenation above a random subtree, with DEAP's `mutInsert`."""
    with _seed_global_generators(rng):
        (tree,) = gp.mutInsert(_encode_tree(parent, space), _build_primitive_set(space, False))
    return _decode_tree(tree, space, rng)


def replace_operator_or_value(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Replace one operator or one hyperparameter value, with TPOT's `mutNodeReplacement`.

    TPOT gives a new operator the next subtree in prefix order as its input. If the old operator
    read the data and has a branch to its right, that input is a copy of the branch.
    """
    with _seed_global_generators(rng):
        (tree,) = mutNodeReplacement(_encode_tree(parent, space), _build_primitive_set(space, True))
    return _decode_tree(tree, space, rng)


def shrink_subtree(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Replace an inner operator or a concatenation by one of its inputs, with `mutShrink`."""
    with _seed_global_generators(rng):
        (tree,) = gp.mutShrink(_encode_tree(parent, space))
    return _decode_tree(tree, space, rng)


def cross_one_point(receiver: Pipeline, donor: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Take a subtree or a hyperparameter value from `donor`, with TPOT's `cxOnePoint`."""
    with _seed_global_generators(rng):
        tree, _ = cxOnePoint(_encode_tree(receiver, space), _encode_tree(donor, space))
    return _decode_tree(tree, space, rng)


@contextmanager
def _seed_global_generators(rng: Generator) -> Iterator[None]:
    """Seed the global generators that TPOT and DEAP draw from, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed = int(rng.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _get_signature(space: Space, index: int, *, is_root: bool) -> tuple[str, str]:
    """Return the input and output types of a node. Each step of a template has its own type."""
    input_type = f"step {index - 1}" if space.steps and index > 0 else _FEATURES_TYPE
    if is_root:
        return input_type, _PREDICTIONS_TYPE
    return input_type, f"step {index}" if space.steps else _FEATURES_TYPE


@lru_cache(maxsize=64)
def _build_primitive_set(space: Space, include_leaves: bool) -> _PrimitiveSet:
    root_signature = _get_signature(space, len(space.steps), is_root=True)
    primitives = [_NewOperator(operator, *root_signature) for operator in space.learners]
    for index, pool in enumerate(space.steps or [space.inner_operators]):
        signature = _get_signature(space, index, is_root=False)
        primitives += [_NewOperator(operator, *signature) for operator in pool]
    if include_leaves:
        signature = (_FEATURES_TYPE, _FEATURES_TYPE)
        primitives += [_NewOperator(leaf, *signature, is_leaf=True) for leaf in space.leaves]
    if space.branches and not space.steps:
        # Concatenation is the only way to add a leaf, so it then makes up half of the insertions.
        adds_leaves = space.leaves and not include_leaves
        primitives += [_CONCATENATION] * (max(1, len(space.inner_operators)) if adds_leaves else 1)
    primitives_by_type = defaultdict(list)
    for primitive in primitives:
        primitives_by_type[primitive.ret].append(primitive)
    return _PrimitiveSet(primitives_by_type, defaultdict(lambda: [_UNSAMPLED_TERMINAL]))


def _encode_tree(pipeline: Pipeline, space: Space) -> gp.PrimitiveTree:
    """Return the tree in prefix order. Only the first use of a node is expanded."""
    tree = gp.PrimitiveTree([])
    expanded_indices: set[int] = set()

    def append_subtree(indices: Sequence[int]) -> None:
        if len(indices) > 1:
            tree.append(_CONCATENATION)
            append_subtree(indices[: len(indices) // 2])
            append_subtree(indices[len(indices) // 2 :])
        elif (index := indices[0]) == DATA:
            tree.append(_DATA_TERMINAL)
        elif index in expanded_indices:
            tree.append(_NodeReference(pipeline, index))
        else:
            expanded_indices.add(index)
            signature = _get_signature(space, index, is_root=index == len(pipeline) - 1)
            tree.append(primitive := _ExistingOperator(pipeline, index, *signature))
            append_subtree((node := pipeline.nodes[index]).inputs)
            for value, value_type in zip(node.values.values(), primitive.args[1:], strict=True):
                tree.append(gp.Terminal(value, False, value_type))

    append_subtree([len(pipeline) - 1])
    return tree


def _decode_tree(tree: gp.PrimitiveTree, space: Space, rng: Generator) -> Pipeline:
    """Return the pipeline, sampling the values and leaves that the variation left open."""
    elements = iter(tree)
    nodes: list[Node] = []
    decoded_indices: dict[tuple[Pipeline, int], int] = {}

    def add_node(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def resolve_reference(parent: Pipeline, index: int) -> int:
        """Return the node's new index. It is copied if the variation removed its first use."""
        if index != DATA and (parent, index) not in decoded_indices:
            node = parent.nodes[index]
            inputs = tuple(resolve_reference(parent, source) for source in node.inputs)
            decoded_indices[parent, index] = add_node(replace(node, inputs=inputs))
        return decoded_indices.get((parent, index), DATA)

    def read_value(node: Node, name: str) -> Value:
        if (terminal := next(elements)) is _UNSAMPLED_TERMINAL:
            return sample_value(space[node.operator].parameters[name], rng)
        return terminal.value

    def read_subtree() -> tuple[int, ...]:
        """Consume one subtree, and return the indices of the nodes that give its output."""
        element = next(elements)
        if element is _CONCATENATION:
            return read_subtree() + read_subtree()
        if isinstance(element, _NewOperator):
            inputs = read_subtree()
            inputs = (DATA,) if element.is_leaf else inputs
            return (add_node(sample_node([element.operator], rng, inputs)),)
        if isinstance(element, _ExistingOperator):
            node, inputs = element.parent.nodes[element.index], read_subtree()
            values = {name: read_value(node, name) for name in node.values}
            index = add_node(replace(node, values=values, inputs=inputs))
            decoded_indices[element.parent, element.index] = index
            return (index,)
        if isinstance(element, _NodeReference):
            return (resolve_reference(element.parent, element.index),)
        if element is _UNSAMPLED_TERMINAL and space.leaves:
            return (add_node(sample_node(space.leaves, rng)),)
        return (DATA,)

    read_subtree()
    return Pipeline(nodes)
