"""Tests of the adapter for TPOT's and DEAP's tree operators, which the paper's methods use."""

import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from graphs import pipelines
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from botpot.pipelines.graph import DATA, Node, Pipeline
from botpot.pipelines.parser import parse_pipeline
from botpot.search.variation import tpot_adapter
from botpot.search.variation.dispatch import cross_pipelines, mutate_pipeline
from botpot.spaces.registry import build_paper_space

SPACE = build_paper_space("regression")
GENERATORS = st.integers(0, 2**32 - 1).map(default_rng)
# Neither value is on its grid, as after a continuous BO step.
TUNED_PIPELINE = parse_pipeline("ElasticNetCV(StandardScaler(data), l1_ratio=0.4321, tol=0.00123)")


def collect_nodes(pipeline):
    return {(node.operator, repr(node.values)) for node in pipeline.nodes}


def count_edges(pipeline):
    return sum(len(node.inputs) for node in pipeline.nodes)


@given(pipelines(SPACE), GENERATORS)
def test_insertion_keeps_every_node_and_adds_at_most_one(parent, rng):
    child = tpot_adapter.insert_operator(parent, SPACE, rng)
    assert collect_nodes(parent) <= collect_nodes(child)
    assert len(collect_nodes(child) - collect_nodes(parent)) <= 1
    assert child.nodes[-1].values == parent.nodes[-1].values


@given(pipelines(SPACE), GENERATORS)
def test_shrinking_adds_no_node_and_keeps_the_root(parent, rng):
    child = tpot_adapter.shrink_subtree(parent, SPACE, rng)
    assert collect_nodes(child) <= collect_nodes(parent)
    assert all(node.inputs for node in child.nodes)
    assert child.nodes[-1].operator == parent.nodes[-1].operator


@given(pipelines(SPACE), GENERATORS)
def test_replacement_samples_at_most_one_node_and_keeps_a_learner_as_root(parent, rng):
    child = tpot_adapter.replace_operator_or_value(parent, SPACE, rng)
    assert len(collect_nodes(child) - collect_nodes(parent)) <= 1
    assert SPACE[child.nodes[-1].operator] in SPACE.learners


@given(pipelines(SPACE), pipelines(SPACE), GENERATORS)
def test_crossover_uses_only_the_operators_and_values_of_the_parents(receiver, donor, rng):
    def collect_values(*graphs):
        nodes = [node for graph in graphs for node in graph.nodes]
        return {(node.operator, *item) for node in nodes for item in [(), *node.values.items()]}

    child = tpot_adapter.cross_one_point(receiver, donor, SPACE, rng)
    assert collect_values(child) <= collect_values(receiver, donor)
    assert child.nodes[-1].operator == receiver.nodes[-1].operator


def list_offspring(variation, text):
    parent = parse_pipeline(text)
    return {variation(parent, SPACE, default_rng(seed)) for seed in range(300)} - {parent}


def test_shrinking_removes_an_operator_or_a_branch():
    offspring = list_offspring(tpot_adapter.shrink_subtree, "RidgeCV(ZeroCount, MinMaxScaler)")
    expected = ["ZeroCount", "MinMaxScaler", "data, MinMaxScaler", "ZeroCount, data"]
    assert offspring == {parse_pipeline(f"RidgeCV({inputs})") for inputs in expected}


def test_insertion_adds_any_operator_or_a_branch():
    offspring = list_offspring(tpot_adapter.insert_operator, "RidgeCV(data)")
    assert parse_pipeline("RidgeCV(data, data)") in offspring
    assert {count_edges(child) for child in offspring} == {2}
    assert len({child.structure for child in offspring}) > 0.9 * len(SPACE.inner_operators)


def test_new_value_of_shared_node_applies_to_all_consumers():
    text = "RidgeCV(@1=Binarizer(data, threshold=0.123), ZeroCount(@1))"
    offspring = list_offspring(tpot_adapter.replace_operator_or_value, text)
    structures = Counter(child.structure for child in offspring)
    assert structures[parse_pipeline(text).structure] > 10


def test_pipeline_with_many_shared_nodes_is_not_expanded_to_tree():
    nodes = [Node("ZeroCount", inputs=(index - 1, max(index - 2, DATA))) for index in range(60)]
    parent = Pipeline([*nodes, Node("RidgeCV", inputs=(59,))])
    children = [mutate_pipeline(parent, SPACE, default_rng(seed)) for seed in range(20)]
    assert max(map(len, children)) <= 2 * len(parent)


def test_insertion_replacement_and_shrinking_are_equally_frequent():
    rng = default_rng(0)
    children = [mutate_pipeline(TUNED_PIPELINE, SPACE, rng) for _ in range(900)]
    edge_change_counts = Counter(
        count_edges(child) - count_edges(TUNED_PIPELINE) for child in children
    )
    assert all(250 < edge_change_counts[change] < 350 for change in (-1, 0, 1)), edge_change_counts


def test_mutation_that_keeps_operator_changes_at_most_one_tuned_value():
    rng = default_rng(0)
    roots = [mutate_pipeline(TUNED_PIPELINE, SPACE, rng).nodes[-1] for _ in range(900)]
    tuned_values = TUNED_PIPELINE.nodes[-1].values.items()
    unchanged_counts = Counter(
        len(root.values.items() & tuned_values) for root in roots if root.operator == "ElasticNetCV"
    )
    assert unchanged_counts[2] > 600
    assert unchanged_counts[1] > 100
    # Both are lost only if the root is replaced by the same operator: 1 in 12 root replacements.
    assert unchanged_counts[0] < 20


def test_crossover_passes_tuned_values_to_another_pipeline():
    receiver, rng = parse_pipeline("ElasticNetCV(data, l1_ratio=0.5, tol=0.1)"), default_rng(0)
    roots = [cross_pipelines(receiver, TUNED_PIPELINE, SPACE, rng).nodes[-1] for _ in range(50)]
    expected = {(0.5, 0.1), (0.4321, 0.1), (0.5, 0.00123)}
    assert {tuple(root.values.values()) for root in roots} == expected


@pytest.mark.parametrize("global_seed", [1, 2])
def test_variation_neither_depends_on_nor_changes_the_global_generators(global_seed):
    expected = [mutate_pipeline(TUNED_PIPELINE, SPACE, default_rng(seed)) for seed in range(20)]
    random.seed(global_seed)
    np.random.seed(global_seed)
    assert [
        mutate_pipeline(TUNED_PIPELINE, SPACE, default_rng(seed)) for seed in range(20)
    ] == expected
    assert random.random() == random.Random(global_seed).random()
    assert np.random.random() == np.random.RandomState(global_seed).random()


@pytest.mark.slow
def test_variation_is_independent_of_the_hash_seed_and_uses_no_network():
    script = """
import sys
network_events = []
def block_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        network_events.append(event)
        raise OSError(event)
sys.addaudithook(block_network_access)
from numpy.random import default_rng
from botpot.spaces.registry import build_paper_space
from botpot.search.variation.dispatch import cross_pipelines, mutate_pipeline
space, rng = build_paper_space("regression"), default_rng(0)
pipeline = space.sample_pipeline(rng, 4)
for _ in range(100):
    pipeline = mutate_pipeline(pipeline, space, rng)
    pipeline = cross_pipelines(pipeline, space.sample_pipeline(rng, 4), space, rng)
    print(pipeline.key)
assert not network_events
assert not {"matplotlib", "dask"} & sys.modules.keys()
"""
    first, second = (
        subprocess.run(
            [sys.executable, "-c", script],
            env={"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        )
        for hash_seed in "12"
    )
    assert first.stdout == second.stdout
    assert len(set(first.stdout.split())) > 50
    assert first.stderr == b""
