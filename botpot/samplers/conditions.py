"""Inference of conditional parameters from trials, since Optuna objectives do not declare them.

A parameter is *active* in a trial if the objective function requested a value for it.
"""

from dataclasses import dataclass

import numpy as np

from botpot.samplers.search_space import NormalizedSearchSpace

_INACTIVE = -1e9
"""Replaces NaN in a parent's column, so that being inactive sorts and compares as one value."""


@dataclass(frozen=True)
class Condition:
    """The rule by which the value in the column `parent` determines whether `column` is active."""

    column: int
    parent: int
    parent_values: np.ndarray
    """The distinct observed values of the parent, in ascending order."""
    active_by_value: np.ndarray
    """For each of `parent_values`, whether `column` was active."""

    def is_active(self, points: np.ndarray) -> np.ndarray:
        """Return whether `column` is active at each point, by the nearest of `parent_values`."""
        midpoints = (self.parent_values[1:] + self.parent_values[:-1]) / 2
        values = _fill_inactive(points[:, self.parent])
        return self.active_by_value[np.searchsorted(midpoints, values)]


def infer_conditions(space: NormalizedSearchSpace, points: np.ndarray) -> list[Condition]:
    """Return a condition for each column whose activity in `points` one other column determines.

    A parent must be active whenever its child is, and in at least one more trial. Of several
    possible parents, the one with the fewest distinct values is selected. Parents precede their
    children in the result. A column without a condition is treated as always active.
    """
    active_mask = ~np.isnan(points)
    counts, conditions = active_mask.sum(axis=0), []
    for column in np.argsort(-counts, kind="stable"):
        active, candidates = active_mask[:, column], []
        can_be_parent = (counts > counts[column]) & active_mask[active].all(axis=0)
        for parent in np.flatnonzero(can_be_parent).tolist():
            filled = _fill_inactive(points[:, parent])
            values, first_rows, inverse = np.unique(filled, return_index=True, return_inverse=True)
            active_by_value = active[first_rows]
            # A numeric column with all-distinct values would trivially determine any other, so a
            # numeric parent must also act as a single threshold.
            is_threshold = np.diff(active_by_value[values > _INACTIVE]).sum() <= 1
            is_determined = (active_by_value[inverse] == active).all()
            if is_determined and (space.n_choices[parent] or is_threshold):
                candidates.append(Condition(column, parent, values, active_by_value))
        if candidates:
            conditions.append(min(candidates, key=lambda candidate: len(candidate.parent_values)))
    return conditions


def _fill_inactive(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), _INACTIVE, values)
