"""Choose a mutation or a crossover, and apply it until the offspring is valid and differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.random import Generator

from botpot.pipelines.graph import Pipeline
from botpot.pipelines.space import Nested, Space
from botpot.search.variation import graph_operators, tpot_adapter
from botpot.search.variation.graph_operators import choose_item, replace_node

type Rates = Mapping[Any, float]
"""Relative rates, keyed by the names in `GRAPH_VARIATIONS`."""
type Variation = Callable[..., Pipeline]
"""Takes one or two parents, then the space and the generator."""

GRAPH_VARIATIONS: Mapping[str, Variation] = frozendict(
    new_values=graph_operators.resample_values,
    new_operator=graph_operators.resample_operator,
    remove_node=graph_operators.remove_node,
    remove_edge=graph_operators.remove_edge,
    add_edge=graph_operators.add_edge,
    insert_leaf=graph_operators.insert_leaf,
    insert_bypass=graph_operators.insert_bypass,
    insert_inner=graph_operators.insert_inner,
    swap_branch=graph_operators.swap_branch,
    take_branch=graph_operators.take_branch,
)

MAX_GRAPH_ATTEMPTS = 4
"""Attempts with one graph variation before the next is tried."""
MAX_TREE_ATTEMPTS = 50
"""Attempts with one tree variation, as in TPOT. Most positions in a tree allow no insertion."""
NESTED_VARIATION_PROBABILITY = 0.5


def mutate_pipeline(
    parent: Pipeline, space: Space, rng: Generator, rates: Rates | None = None
) -> Pipeline:
    """Apply one mutation to `parent` or to a pipeline nested in it.

    With `rates`, it is a graph mutation. Without, it is TPOT's insertion, replacement or
    shrinking, with equal probability among those that apply.
    """
    if (index := _choose_nested_index(parent, space, rng)) is not None:
        return _vary_nested(mutate_pipeline, parent, index, (), space, rng, rates)
    if rates is not None:
        return _apply_graph_variation(rates, (parent,), space, rng)
    mutations = [tpot_adapter.replace_operator_or_value]
    if not space.steps:
        mutations.append(tpot_adapter.insert_operator)
        if len(parent) > 1 or len(parent.nodes[0].inputs) > 1:
            mutations.append(tpot_adapter.shrink_subtree)
    ordered = [mutations[index] for index in rng.permutation(len(mutations))]
    return _apply_first_valid(ordered, (parent,), space, rng)


def cross_pipelines(
    receiver: Pipeline, donor: Pipeline, space: Space, rng: Generator, rates: Rates | None = None
) -> Pipeline:
    """Apply one crossover to the parents, or to two nested pipelines of the same space.

    With `rates`, it is a graph crossover. Without, it is TPOT's one-point crossover.
    """
    if (index := _choose_nested_index(receiver, space, rng)) is not None:
        nested: Any = space[receiver.nodes[index].base_operator]
        if donor_nodes := [node for node in donor.nodes if node.base_operator == nested.name]:
            donors = (nested.unwrap_node(choose_item(donor_nodes, rng)),)
            return _vary_nested(cross_pipelines, receiver, index, donors, space, rng, rates)
    parents = (receiver, donor)
    if rates is not None:
        return _apply_graph_variation(rates, parents, space, rng)
    return _apply_first_valid([tpot_adapter.cross_one_point], parents, space, rng)


def _apply_graph_variation(
    rates: Rates, parents: Sequence[Pipeline], space: Space, rng: Generator
) -> Pipeline:
    names = sorted(name for name, rate in rates.items() if rate)
    # Sorting exponential variates samples without replacement, in proportion to the rates.
    order = (rng.exponential(size=len(names)) / [rates[name] for name in names]).argsort()
    variations = [GRAPH_VARIATIONS[names[index]] for index in order]
    return _apply_first_valid(variations, parents, space, rng, is_graph=True)


def _apply_first_valid(
    variations: Sequence[Variation],
    parents: Sequence[Pipeline],
    space: Space,
    rng: Generator,
    *,
    is_graph: bool = False,
) -> Pipeline:
    """Return the first valid offspring that differs from the first parent, or else that parent.

    With `is_graph`, repeated inputs of a node are merged. TPOT's tree variations keep them.
    """
    for variation in variations:
        for _ in range(MAX_GRAPH_ATTEMPTS if is_graph else MAX_TREE_ATTEMPTS):
            child = variation(*parents, space, rng)
            child = space.normalize_pipeline(_drop_repeated_inputs(child) if is_graph else child)
            if child != parents[0] and space.allows_pipeline(child):
                return child
    return parents[0]


def _choose_nested_index(pipeline: Pipeline, space: Space, rng: Generator) -> int | None:
    """Return the index of a nested pipeline to vary, or None to vary `pipeline` itself."""
    operators = [space[node.base_operator] for node in pipeline.nodes]
    indices = [index for index, operator in enumerate(operators) if isinstance(operator, Nested)]
    if indices and rng.random() < NESTED_VARIATION_PROBABILITY:
        return choose_item(indices, rng)
    return None


def _vary_nested(
    variation: Variation,
    parent: Pipeline,
    index: int,
    donors: Sequence[Pipeline],
    space: Space,
    rng: Generator,
    rates: Rates | None,
) -> Pipeline:
    node = parent.nodes[index]
    nested: Any = space[node.base_operator]
    child = variation(nested.unwrap_node(node), *donors, nested.space, rng, rates)
    new_node = nested.wrap_pipeline(child, node.inputs)
    return space.normalize_pipeline(replace_node(parent, index, new_node))


def _drop_repeated_inputs(pipeline: Pipeline) -> Pipeline:
    nodes = pipeline.nodes
    return Pipeline([replace(node, inputs=tuple(dict.fromkeys(node.inputs))) for node in nodes])
