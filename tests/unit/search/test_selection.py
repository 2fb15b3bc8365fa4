"""Tests of non-dominated sorting, NSGA-II survival and tournament selection."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from botpot.search.selection import (
    compute_crowding_distance,
    compute_fronts,
    find_pareto_front,
    select_nsga2,
    select_tournament_parents,
)

POINTS = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), min_size=1, max_size=25)


def dominates(a, b):
    return a != b and a[0] <= b[0] and a[1] <= b[1]


@given(POINTS)
def test_each_front_is_non_dominated_subset_of_remaining_points(points):
    remaining_points = dict(enumerate(points))
    for front in compute_fronts(np.array(points, dtype=float)):
        expected = [
            index
            for index, point in remaining_points.items()
            if not any(dominates(other, point) for other in remaining_points.values())
        ]
        assert front.tolist() == expected
        remaining_points = {
            index: point for index, point in remaining_points.items() if index not in expected
        }
    assert not remaining_points


@given(POINTS, st.integers(1, 30))
def test_no_survivor_is_dominated_by_discarded_point(points, count):
    survivor_indices = select_nsga2(np.array(points, dtype=float), count)
    assert len(set(survivor_indices)) == min(count, len(points))
    discarded_points = [
        point for index, point in enumerate(points) if index not in survivor_indices
    ]
    assert not any(
        dominates(point, points[index]) for point in discarded_points for index in survivor_indices
    )


def test_most_crowded_point_is_discarded_first():
    front = np.array([[0, 10], [1, 9], [2, 8], [10, 0]], dtype=float)
    assert compute_crowding_distance(front).tolist() == [np.inf, 0.4, 1.8, np.inf]
    assert sorted(select_nsga2(front, 3)) == [0, 2, 3]


@given(POINTS)
def test_pareto_front_is_first_front_without_later_duplicates(points):
    first_front = compute_fronts(np.array(points, dtype=float))[0]
    expected = sorted(
        {points.index(points[index]) for index in first_front}, key=points.__getitem__
    )
    assert find_pareto_front(np.array(points, dtype=float)) == expected


def test_survival_preserves_spread_of_known_front():
    rng = np.random.default_rng(0)
    x = np.concatenate([np.linspace(0, 1, 11), rng.uniform(0.5, 0.52, 100)])
    points = np.column_stack([x, 1 - np.sqrt(x)])
    dominated_points = points + rng.uniform(0.01, 0.1, points.shape)
    survivor_indices = select_nsga2(np.vstack([points, dominated_points]), 12)
    assert max(survivor_indices) < len(points)
    assert (x[survivor_indices].min(), x[survivor_indices].max()) == (0, 1)
    assert np.diff(np.sort(x[survivor_indices])).max() < 0.11


def test_tournament_compares_dominance_then_crowding_distance():
    # Points 0 and 2 are the extremes of the front, point 1 is its crowded interior, and point 3
    # is dominated by all three.
    points = np.array([[0, 2], [1, 1], [2, 0], [3, 3]], dtype=float)
    winner_indices = list(
        islice(select_tournament_parents(points, np.random.default_rng(0)), 16_000)
    )
    assert np.bincount(winner_indices) / 1000 == pytest.approx([6, 3, 6, 1], abs=0.25)
