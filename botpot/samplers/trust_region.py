"""The subset of a search space in which an acquisition function is maximised."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from botpot.samplers.search_space import NormalizedSearchSpace


@dataclass(frozen=True, eq=False)
class SearchRegion:
    """The points of `space` within a box and a Hamming ball, with some columns fixed.

    By default the region is the whole space.
    """

    space: NormalizedSearchSpace
    fixed_values: Mapping[int, float] = field(default_factory=dict)
    """The value of each fixed column, by column index."""
    low: np.ndarray | float = 0.0
    """The lower bounds of the numeric columns."""
    high: np.ndarray | float = 1.0
    """The upper bounds of the numeric columns."""
    centre: np.ndarray | None = None
    """The centre of the Hamming ball, or None for no limit on the categorical columns."""
    hamming_radius: int = 0
    """The maximum number of categorical columns in which a point may differ from `centre`."""

    @property
    def free_categorical_columns(self) -> list[int]:
        return [i for i in self.space.categorical_columns if i not in self.fixed_values]

    def sample_points(self, rng: Generator, count: int) -> np.ndarray:
        """Return `count` random points of the region."""
        points, columns = self.space.sample_points(rng, count), self.space.numeric_columns
        points[:, columns] = self.low + points[:, columns] * (self.high - self.low)
        return self.project_points(points, rng)

    def sample_point(self, rng: Generator) -> np.ndarray:
        """Return one random point of the region."""
        return self.sample_points(rng, 1)[0]

    def perturb_numeric(self, points: np.ndarray, rng: Generator) -> np.ndarray:
        """Return a copy of `points` with Gaussian noise added to random numeric columns.

        Each point draws two log-uniform values: the standard deviation, from 1/60 to 1/2 of the
        box's side, and the probability that a column changes, from ``1 / n_columns`` to 1.
        """
        points, columns = points.copy(), self.space.numeric_columns
        shape = len(points), len(columns)
        std = 0.5 * 30 ** -rng.random((len(points), 1)) * (self.high - self.low)
        mask = rng.random(shape) * len(columns) ** rng.random((len(points), 1)) < 1
        points[:, columns] += mask * std * rng.normal(size=shape)
        return self.project_points(points, rng)

    def perturb_categorical(self, points: np.ndarray, rng: Generator) -> np.ndarray:
        """Return a copy of `points` with one random free categorical column changed in each."""
        points, rows = points.copy(), np.arange(len(points))
        columns = rng.choice(self.free_categorical_columns, len(points))
        n_choices = self.space.n_choices[columns]
        points[rows, columns] = (points[rows, columns] + rng.integers(1, n_choices)) % n_choices
        return self.project_points(points, rng)

    def project_points(self, points: np.ndarray, rng: Generator) -> np.ndarray:
        """Move `points` into the region in place, and return them.

        If a point differs from `centre` in more than `hamming_radius` categorical columns, a random
        subset of that size keeps its values and the others are reset to those of `centre`.
        """
        numeric, categorical = self.space.numeric_columns, self.space.categorical_columns
        points[:, numeric] = np.clip(points[:, numeric], self.low, self.high)
        if self.centre is not None:
            choices, centre = points[:, categorical], self.centre[categorical]
            # The columns that differ from the centre get the lowest ranks, in random order.
            sort_keys = rng.random(choices.shape) + (choices == centre)
            ranks = sort_keys.argsort(axis=1).argsort(axis=1)
            points[:, categorical] = np.where(ranks < self.hamming_radius, choices, centre)
        points[:, list(self.fixed_values)] = list(self.fixed_values.values())
        return self.space.round_to_steps(points)
