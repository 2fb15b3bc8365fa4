"""The eight mutations and two crossovers of the TPOT2 chapter, which treat a pipeline as a graph.

Each function returns the parent unchanged if it has no position where the variation applies.
"""

from collections.abc import Sequence
from dataclasses import replace

from numpy.random import Generator

from botpot.pipelines.graph import DATA, Node, Pipeline
from botpot.pipelines.space import Space, sample_node


def resample_values(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Resample all hyperparameter values of one node."""
    if not (tunable_indices := [index for index, node in enumerate(parent.nodes) if node.values]):
        return parent
    node = parent.nodes[index := choose_item(tunable_indices, rng)]
    values = space[node.operator].sample_values(rng)
    return replace_node(parent, index, replace(node, values=values))


def resample_operator(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Replace one node by a random operator from the pool of its position."""
    index = int(rng.integers(len(parent)))
    pool = space.get_pool(parent, index) or space.learners
    return replace_node(parent, index, sample_node(pool, rng, parent.nodes[index].inputs))


def remove_node(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Remove an inner node, and connect all of its inputs to all of its consumers.

    A node that reads only the data leaves no input behind if its consumer has another one.
    """
    if len(parent) == 1:
        return parent
    removed_index = int(rng.integers(len(parent) - 1))

    def reconnect_inputs(node: Node) -> Node:
        inherited = parent.nodes[removed_index].inputs
        inherited = () if inherited == (DATA,) and len(node.inputs) > 1 else inherited
        inputs = [*(inherited if index == removed_index else [index]) for index in node.inputs]
        return replace(node, inputs=tuple(inputs) or (DATA,))

    return Pipeline([reconnect_inputs(node) for node in parent.nodes])


def remove_edge(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Remove one input of a node that has several."""
    if not (indices := [index for index, node in enumerate(parent.nodes) if len(node.inputs) > 1]):
        return parent
    inputs = list(parent.nodes[index := choose_item(indices, rng)].inputs)
    del inputs[rng.integers(len(inputs))]
    return _set_inputs(parent, index, inputs)


def add_edge(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Give a node one more input: the output of an existing node, or the data."""
    edges = [
        (consumer, source)
        for consumer in _list_consumers(parent, space)
        for source in _list_sources(parent, consumer, space)
        if source not in parent.nodes[consumer].inputs
    ]
    if not edges:
        return parent
    consumer, source = choose_item(edges, rng)
    return _set_inputs(parent, consumer, [*parent.nodes[consumer].inputs, source])


def insert_leaf(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Give a node one more input: a new operator that reads the data."""
    if not (pool := space.leaves or space.inner_operators):
        return parent
    consumer = choose_item(_list_consumers(parent, space), rng)
    return _append_input(parent, consumer, [sample_node(pool, rng)])


def insert_bypass(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Connect two nodes through a new operator, keeping every existing edge."""
    if not space.inner_operators:
        return parent
    consumer = choose_item(_list_consumers(parent, space), rng)
    source = choose_item(_list_sources(parent, consumer, space), rng)
    return _append_input(parent, consumer, [sample_node(space.inner_operators, rng, (source,))])


def insert_inner(parent: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Insert a new operator on an edge."""
    if not space.inner_operators:
        return parent
    consumer, source = choose_item(_list_edges(parent, space), rng)
    node = sample_node(space.inner_operators, rng, (source,))
    return _replace_input(parent, consumer, source, [node])


def swap_branch(receiver: Pipeline, donor: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Replace one input of a node of `receiver` by a branch of `donor`."""
    consumer, source = choose_item(_list_edges(receiver, space), rng)
    return _replace_input(receiver, consumer, source, _copy_branch(donor, receiver, space, rng))


def take_branch(receiver: Pipeline, donor: Pipeline, space: Space, rng: Generator) -> Pipeline:
    """Give a node of `receiver` a branch of `donor` as one more input."""
    consumer = choose_item(_list_consumers(receiver, space), rng)
    return _append_input(receiver, consumer, _copy_branch(donor, receiver, space, rng))


def choose_item[T](items: Sequence[T], rng: Generator) -> T:
    """Return a uniformly random item. `rng.choice` would convert the items to NumPy types."""
    return items[int(rng.integers(len(items)))]


def replace_node(pipeline: Pipeline, index: int, node: Node) -> Pipeline:
    """Return `pipeline` with `node` at `index`."""
    return Pipeline([*pipeline.nodes[:index], node, *pipeline.nodes[index + 1 :]])


def _list_consumers(pipeline: Pipeline, space: Space) -> list[int]:
    """Return the indices of the nodes whose inputs may change: all but the space's leaves."""
    nodes = pipeline.nodes
    return [i for i, node in enumerate(nodes) if not (space.leaves and DATA in node.inputs)]


def _list_edges(pipeline: Pipeline, space: Space) -> list[tuple[int, int]]:
    """Return the `(consumer, source)` index pairs of the edges that may change."""
    consumers = _list_consumers(pipeline, space)
    return [(index, source) for index in consumers for source in pipeline.nodes[index].inputs]


def _list_sources(pipeline: Pipeline, consumer: int, space: Space) -> list[int]:
    """Return the indices that `consumer` can read without forming a cycle."""
    dependents = {consumer}
    for index, node in enumerate(pipeline.nodes):  # Inputs precede their consumers.
        if not dependents.isdisjoint(node.inputs):
            dependents.add(index)
    first_index = 0 if space.leaves else DATA
    return [index for index in range(first_index, len(pipeline)) if index not in dependents]


def _copy_branch(donor: Pipeline, receiver: Pipeline, space: Space, rng: Generator) -> list[Node]:
    """Return a random branch of `donor`, renumbered to follow the nodes of `receiver`.

    The last node gives the branch's output. An empty list stands for the data.
    """
    output_index = choose_item(_list_sources(donor, len(donor) - 1, space), rng)
    return [
        replace(node, inputs=tuple(i if i == DATA else i + len(receiver) for i in node.inputs))
        for node in donor.nodes[: output_index + 1]
    ]


def _append_input(pipeline: Pipeline, consumer: int, branch: Sequence[Node]) -> Pipeline:
    inputs = [*pipeline.nodes[consumer].inputs, _get_output_index(pipeline, branch)]
    return _set_inputs(pipeline, consumer, inputs, branch)


def _replace_input(
    pipeline: Pipeline, consumer: int, source: int, branch: Sequence[Node]
) -> Pipeline:
    inputs = list(pipeline.nodes[consumer].inputs)
    inputs[inputs.index(source)] = _get_output_index(pipeline, branch)
    return _set_inputs(pipeline, consumer, inputs, branch)


def _get_output_index(pipeline: Pipeline, branch: Sequence[Node]) -> int:
    return len(pipeline) + len(branch) - 1 if branch else DATA


def _set_inputs(
    pipeline: Pipeline, consumer: int, inputs: Sequence[int], new_nodes: Sequence[Node] = ()
) -> Pipeline:
    """Return `pipeline` with new `inputs` for `consumer`. `new_nodes` follow its own nodes."""
    nodes = [*pipeline.nodes, *new_nodes]
    nodes[consumer] = replace(nodes[consumer], inputs=tuple(inputs))
    # Pipeline takes the last node as the root, and drops the nodes that do not lead to it.
    return Pipeline([*nodes, nodes[len(pipeline) - 1]])
