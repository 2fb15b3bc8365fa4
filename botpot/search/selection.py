"""Survivor and parent selection, based on NSGA-II (Deb et al., 2002).

Each function takes `objectives`, an array with one row per pipeline and one column per objective.
Column 0 is the loss, and every objective is minimised. The selectors return row indices.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.random import Generator

SurvivalSelector = Callable[[np.ndarray, int, Generator], Iterable[int]]
"""Takes ``(objectives, count, rng)``, and returns the indices of at most `count` survivors."""
ParentSelector = Callable[[np.ndarray, Generator], Iterable[int]]
"""Takes ``(objectives, rng)``, and yields parent indices. A finite result is cycled."""


def compute_fronts(objectives: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each non-dominated front, starting with the best front."""
    weakly_dominates = np.asarray((objectives[:, None] <= objectives[None]).all(axis=2))
    dominates = weakly_dominates & ~weakly_dominates.T
    domination_counts = dominates.sum(axis=0)
    fronts = []
    while (front := np.flatnonzero(domination_counts == 0)).size:
        fronts.append(front)
        domination_counts -= dominates[front].sum(axis=0)
        domination_counts[front] = -1
    return fronts


def find_pareto_front(objectives: np.ndarray) -> list[int]:
    """Return the non-dominated row indices in order of loss, keeping the first of equal rows.

    Unlike `compute_fronts`, it needs only linear memory, so it can take all trials of a run.
    """
    remaining, front = np.lexsort(objectives.T[::-1]), []
    while remaining.size:
        front.append(int(remaining[0]))
        remaining = remaining[(objectives[remaining] < objectives[remaining[0]]).any(axis=1)]
    return front


def compute_crowding_distance(objectives: np.ndarray) -> np.ndarray:
    """Return the crowding distance of each point of one front. It is infinite at the extremes."""
    distances = np.zeros(len(objectives))
    for column in objectives.T:
        order = np.argsort(column, kind="stable")
        sorted_values = column[order]
        if value_range := sorted_values[-1] - sorted_values[0]:
            distances[order[1:-1]] += (sorted_values[2:] - sorted_values[:-2]) / value_range
            distances[order[[0, -1]]] = np.inf
    return distances


def select_nsga2(objectives: np.ndarray, count: int, _rng: Generator | None = None) -> list[int]:
    """Select `count` rows by front, then by decreasing crowding distance, then by index."""
    selected: list[int] = []
    for front in compute_fronts(objectives):
        order = np.argsort(-compute_crowding_distance(objectives[front]), kind="stable")
        selected += front[order][: count - len(selected)].tolist()
        if len(selected) == count:
            break
    return selected


def select_lowest_losses(objectives: np.ndarray, count: int, _rng: Generator) -> list[int]:
    """Select the `count` rows with the lowest loss, ignoring the other objectives."""
    return np.argsort(objectives[:, 0], kind="stable")[:count].tolist()


def select_random_parents(objectives: np.ndarray, rng: Generator) -> Iterator[int]:
    """Yield uniformly random row indices indefinitely."""
    while True:
        yield int(rng.integers(len(objectives)))


def select_tournament_parents(objectives: np.ndarray, rng: Generator) -> Iterator[int]:
    """Yield the winners of binary tournaments indefinitely.

    If neither row dominates the other, the one with the larger crowding distance wins.
    """
    distances = np.empty(len(objectives))
    for front in compute_fronts(objectives):
        distances[front] = compute_crowding_distance(objectives[front])
    while True:
        i, j = rng.integers(len(objectives), size=2).tolist()
        any_better = (objectives[i] < objectives[j]).any()
        any_worse = (objectives[i] > objectives[j]).any()
        yield i if (any_better if any_better != any_worse else distances[i] >= distances[j]) else j


SURVIVAL_SELECTORS: dict[str, SurvivalSelector] = {
    "nsga2": select_nsga2,
    "best": select_lowest_losses,
}
PARENT_SELECTORS: dict[str, ParentSelector] = {
    "random": select_random_parents,
    "tournament": select_tournament_parents,
}
