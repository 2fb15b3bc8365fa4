"""Tests of TPOT2's eight graph mutations and two crossovers, in each type of search space."""

from collections import Counter
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import default_rng

from botpot.data.dataset import DatasetMetadata
from botpot.pipelines.graph import DATA
from botpot.pipelines.parser import parse_pipeline
from botpot.pipelines.space import Nested
from botpot.search.methods.paper import TPOT2
from botpot.search.variation import dispatch, graph_operators
from botpot.search.variation.offspring import Crossover, Mutation, VariationOptions
from botpot.spaces.definition import SpaceDefinition
from botpot.spaces.registry import resolve_space

METADATA = DatasetMetadata(np.arange(100.0), "regression", 4, lambda: dict.fromkeys("abcd", 1))
TEMPLATE_DEFINITION = {"template": ["selectors", "transformers", "learners"]}
SPACE_DEFINITIONS = {
    "graph": {"inner": ["selectors", "transformers"], "max_size": 6},
    "stacked": {"root": "Linear", "inner": "learners", "max_size": 4},
    "linear": {"inner": "transformers", "linear": True, "max_size": 4},
    "leaves": {"inner": "transformers", "leaves": "selectors", "max_size": 6},
    "symbolic": {"base": "symbolic", "max_size": 7},
    "features": {"base": "features"},
    "template": TEMPLATE_DEFINITION,
    "recursive": {
        "inner": ["PCA", "Outer"],
        "max_size": 3,
        "nested": {
            "Outer": {"leaves": "Branch", "max_size": 3, "nested": {"Branch": TEMPLATE_DEFINITION}}
        },
    },
}
SPACES = {
    name: resolve_space(SpaceDefinition.parse(definition), METADATA)
    for name, definition in SPACE_DEFINITIONS.items()
}
SEEDS = st.integers(0, 2**32 - 1)


def sample_mutated_pipeline(space, rng):
    pipeline = space.normalize_pipeline(space.sample_chain(rng, space.min_size))
    for _ in range(rng.integers(8)):
        pipeline = dispatch.mutate_pipeline(pipeline, space, rng, TPOT2().mutations)
    return pipeline


def assert_in_space(pipeline, space):
    edges = [(index, source) for index, node in enumerate(pipeline.nodes) for source in node.inputs]
    assert all(source < consumer for consumer, source in edges)
    assert {source for _, source in edges} == {DATA, *range(len(pipeline) - 1)}
    assert len(pipeline) <= space.max_size
    assert len(pipeline) == len(space.steps) + 1 or not space.steps
    for node_index, node in enumerate(pipeline.nodes):
        assert len(node.inputs) == 1 or (space.branches and not space.steps)
        if node_index == len(pipeline) - 1:
            pool = space.learners
            assert not (space.leaves and DATA in node.inputs)
        elif space.steps:
            pool = space.steps[node_index]
        elif space.leaves and DATA in node.inputs:
            pool = space.leaves
            assert node.inputs == (DATA,)
        else:
            pool = space.transformers
        [operator] = [candidate for candidate in pool if candidate.name == node.base_operator]
        if isinstance(operator, Nested):
            assert_in_space(operator.unwrap_node(node), operator.space)
        else:
            assert {
                name: value
                for name, value in node.values.items()
                if value in operator.parameters[name].grid
            } == node.values
            assert node.values.keys() == operator.parameters.keys()


@pytest.mark.parametrize("name", [*get_args(Mutation), *get_args(Crossover)])
@settings(max_examples=80)
@given(st.sampled_from(sorted(SPACES)), SEEDS, SEEDS)
def test_graph_variation_is_valid_and_deterministic(name, space_name, parent_seed, seed):
    space, rng = SPACES[space_name], default_rng(parent_seed)
    parent, donor = sample_mutated_pipeline(space, rng), sample_mutated_pipeline(space, rng)

    def apply_variation():
        if name in get_args(Mutation):
            return dispatch.mutate_pipeline(parent, space, default_rng(seed), {name: 1})
        return dispatch.cross_pipelines(parent, donor, space, default_rng(seed), {name: 1})

    assert_in_space(child := apply_variation(), space)
    assert child == apply_variation()
    assert parse_pipeline(str(child)) == child


@settings(max_examples=300)
@given(st.sampled_from(sorted(SPACES)), SEEDS, SEEDS, st.booleans())
def test_tree_variation_is_valid_and_deterministic(space_name, parent_seed, seed, is_crossover):
    space, rng = SPACES[space_name], default_rng(parent_seed)
    parents = [sample_mutated_pipeline(space, rng) for _ in range(1 + is_crossover)]
    apply_variation = dispatch.cross_pipelines if is_crossover else dispatch.mutate_pipeline
    assert_in_space(child := apply_variation(*parents, space, default_rng(seed)), space)
    assert child == apply_variation(*parents, space, default_rng(seed))


@pytest.mark.parametrize("space_name", sorted(SPACES))
@pytest.mark.slow
def test_tree_mutations_reach_every_operator(space_name):
    space, rng = SPACES[space_name], default_rng(0)
    parents = [space.normalize_pipeline(space.sample_chain(rng, space.min_size))]
    unused_names = {operator.name for operator in space.operators}
    while unused_names and len(parents) < 5000:
        parents.append(dispatch.mutate_pipeline(parents[-1], space, rng))
        unused_names -= {node.base_operator for node in parents[-1].nodes}
    assert not unused_names


ARITHMETIC_SPACE = resolve_space(
    SpaceDefinition.parse({"root": ["Linear", "RidgeCV"], "inner": ["Add", "Log", "Root"]}),
    METADATA,
)
SQUARE_SPACE = resolve_space(SpaceDefinition.parse({"root": "Linear", "inner": "Square"}), METADATA)


def collect_child_structures(variation_name, *texts, space=SQUARE_SPACE):
    parents = [parse_pipeline(text) for text in texts]
    children = (
        dispatch.GRAPH_VARIATIONS[variation_name](*parents, space, default_rng(seed))
        for seed in range(200)
    )
    return {child.structure.replace("(data)", "") for child in children}


def test_new_values_resamples_one_node_and_preserves_structure():
    space = SPACES["graph"]
    text = "KNeighborsRegressor(Binarizer(data, threshold=0.123), n_neighbors=0, p=0, weights=0)"
    parent = parse_pipeline(text)
    children = [
        graph_operators.resample_values(parent, space, default_rng(seed)) for seed in range(20)
    ]
    assert {child.structure for child in children} == {parent.structure}
    unchanged_counts = {
        sum(child.values[name] == value for name, value in parent.values.items())
        for child in children
    }
    assert unchanged_counts == {1, 3}


def test_new_operator_samples_from_pool_of_node():
    expected = {"Linear(Add)", "RidgeCV(Add)", "Linear(Log)", "Linear(Root)"}
    structures = collect_child_structures("new_operator", "Linear(Add)", space=ARITHMETIC_SPACE)
    assert structures == expected


def test_remove_node_connects_its_inputs_to_its_consumers():
    structures = collect_child_structures("remove_node", "Linear(Log(@1=Add(Root, Square)), @1)")
    assert "Linear(Log(@1=Root, @2=Square), @1, @2)" in structures
    assert "Linear(Log(@1=Add(Root)), @1)" in structures
    assert len(structures) == 4


def test_remove_edge_applies_only_to_nodes_with_multiple_inputs():
    assert collect_child_structures("remove_edge", "Linear(Add(Log, data))") == {
        "Linear(Add(Log))",
        "Linear(Add)",
    }
    assert collect_child_structures("remove_edge", "Linear(Log)") == {"Linear(Log)"}


def test_add_edge_connects_existing_nodes():
    structures = collect_child_structures("add_edge", "Linear(Add(Log))")
    assert structures == {
        "Linear(Add(@1=Log), @1)",
        "Linear(Add(Log), data)",
        "Linear(Add(Log, data))",
    }


def test_insert_leaf_adds_input_that_reads_dataset():
    expected = {"Linear(Log, Square)", "Linear(Log(data, Square))"}
    assert collect_child_structures("insert_leaf", "Linear(Log)") == expected
    structures = collect_child_structures(
        "insert_leaf", "Linear(Add(Column))", space=SPACES["symbolic"]
    )
    assert structures == {"Linear(Add(Column), Column)", "Linear(Add(Column, Column))"}


def test_insert_bypass_adds_parallel_path_and_preserves_edge():
    assert collect_child_structures("insert_bypass", "Linear(Log)") == {
        "Linear(@1=Log, Square(@1))",
        "Linear(Log, Square)",
        "Linear(Log(data, Square))",
    }


def test_insert_inner_splits_edge():
    assert collect_child_structures("insert_inner", "Linear(Log)") == {
        "Linear(Square(Log))",
        "Linear(Log(Square))",
    }


def test_swap_branch_replaces_input_and_take_branch_adds_input():
    parents = "Linear(Log)", "RidgeCV(Add(Root))"
    swap_structures = collect_child_structures("swap_branch", *parents)
    take_structures = collect_child_structures("take_branch", *parents)
    assert {"Linear(Add(Root))", "Linear(Root)", "Linear"} < swap_structures
    assert {"Linear(Log, Add(Root))", "Linear(Log(data, Root))"} < take_structures
    assert all(structure.startswith("Linear(Log") for structure in take_structures)
    assert not any("RidgeCV" in structure for structure in swap_structures | take_structures)


def test_mutation_frequencies_match_rates():
    parent, rng = parse_pipeline("Linear(Square(Square))"), default_rng(0)
    rates = {"insert_inner": 3, "remove_node": 1, "add_edge": 0}
    size_counts = Counter(
        len(dispatch.mutate_pipeline(parent, SQUARE_SPACE, rng, rates)) for _ in range(800)
    )
    assert size_counts.keys() == {2, 4}
    assert 560 < size_counts[4] < 640


def test_mutation_changes_structure_of_nested_pipeline():
    space, rng = SPACES["recursive"], default_rng(0)
    parent = next(
        chain
        for chain in iter(lambda: space.sample_chain(rng, 2), None)
        if chain.nodes[0].base_operator == "Outer"
    )
    children = [dispatch.mutate_pipeline(parent, space, rng, {"insert_leaf": 1}) for _ in range(20)]
    assert any(len(child) == 2 and child.size == parent.size + 3 for child in children)


@pytest.mark.parametrize(
    ("rate_option", "expected_sizes"),
    [
        ("crossover_rate", {2, 3}),
        ("crossover_then_mutation_rate", {3, 4}),
        ("mutation_then_crossover_rate", {3, 4, 5}),
    ],
)
def test_mutation_and_crossover_combine_in_either_order(rate_option, expected_sizes):
    rates = {"mutations": {"insert_inner": 1}, "crossovers": {"take_branch": 1}}
    options = VariationOptions.parse({"crossover_rate": 0, rate_option: 1, **rates})
    parent, donor = parse_pipeline("Linear(Square)"), parse_pipeline("Linear(Square)")
    proposals = (
        options.make_offspring(parent, lambda: donor, SQUARE_SPACE, default_rng(seed))
        for seed in range(40)
    )
    assert {len(proposal.pipeline) for proposal in proposals} == expected_sizes


def test_duplicate_is_mutated_until_new_or_remutation_limit():
    def measure_offspring_size(remutations):
        options = VariationOptions(
            crossover_rate=0, mutations={"insert_inner": 1}, remutations=remutations
        )
        parent, rng = parse_pipeline("Linear"), default_rng(0)
        proposal = options.make_offspring(
            parent, None, SQUARE_SPACE, rng, lambda child: len(child) > 4
        )
        return len(proposal.pipeline)

    sizes = [measure_offspring_size(0), measure_offspring_size(2), measure_offspring_size(20)]
    assert sizes == [2, 4, 5]
