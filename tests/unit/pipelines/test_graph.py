"""Serialization and identity of pipeline graphs."""

import pytest
from graphs import pipelines
from hypothesis import given
from hypothesis import strategies as st

from botpot.pipelines.graph import DATA, Node, Pipeline
from botpot.spaces.registry import build_paper_space

SPACE = build_paper_space("regression")


@given(pipelines(SPACE, 6))
def test_json_round_trip_preserves_pipeline(pipeline):
    restored = Pipeline.from_json(pipeline.json)
    assert (restored.nodes, restored.key) == (pipeline.nodes, pipeline.key)


@given(pipelines(SPACE, 6), st.randoms(use_true_random=False))
def test_json_is_independent_of_node_and_parameter_order(pipeline, random):
    order = [*random.sample(range(len(pipeline) - 1), len(pipeline) - 1), len(pipeline) - 1]
    new_index_by_old = {DATA: DATA} | {old: new for new, old in enumerate(order)}
    nodes = [
        Node(
            node.operator,
            dict(reversed(node.values.items())),
            tuple(new_index_by_old[index] for index in node.inputs),
        )
        for node in (pipeline.nodes[old] for old in order)
    ]
    assert Pipeline(nodes).json == pipeline.json


def test_input_order_changes_key_and_structure():
    left, right = (
        Pipeline([Node("A"), Node("B", inputs=inputs)]) for inputs in ((0, DATA), (DATA, 0))
    )
    assert left.key != right.key
    assert left.structure != right.structure


def test_repeated_operator_has_independent_parameter_values():
    pipeline = Pipeline([Node("A", {"x": 1}), Node("A", {"x": 2}, (0,))])
    updated = pipeline.with_values({"A#2.x": 5})
    assert updated.values == {"A.x": 1, "A#2.x": 5}
    assert updated.structure == pipeline.structure == "A(A(data))"


def test_shared_node_differs_from_duplicated_node():
    shared = Pipeline([Node("A"), Node("B", inputs=(0,)), Node("C", inputs=(0, 1))])
    copied = Pipeline([Node("A"), Node("A"), Node("B", inputs=(1,)), Node("C", inputs=(0, 2))])
    assert (str(shared), str(copied)) == ("C(@1=A(data), B(@1))", "C(A(data), B(A(data)))")


def test_cycle_is_rejected():
    with pytest.raises(ValueError, match="its own input"):
        Pipeline([Node("A", inputs=(1,)), Node("B", inputs=(0,))])
