"""Random pipeline graphs, with shared nodes and multiple inputs, for property tests."""

from hypothesis import strategies as st
from numpy.random import default_rng

from botpot.pipelines.graph import DATA, Pipeline
from botpot.pipelines.space import sample_node


@st.composite
def pipelines(draw, space, max_nodes=4):
    """Return a strategy for pipelines of 1 to `max_nodes` nodes from `space`."""
    rng = default_rng(draw(st.integers(0, 2**32 - 1)))
    node_count = draw(st.integers(1, max_nodes))
    nodes = []
    for index in range(node_count):
        extra_inputs = draw(st.lists(st.integers(DATA, index - 1), max_size=2))
        inputs = draw(st.permutations(list(dict.fromkeys([index - 1, *extra_inputs]))))
        nodes.append(
            sample_node(
                space.learners if index == node_count - 1 else space.inner_operators,
                rng,
                tuple(inputs),
            )
        )
    return Pipeline(nodes)
