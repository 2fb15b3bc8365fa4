"""Conversion between Optuna parameters, points and GP features.

A *point* has one column per parameter. A numeric value is scaled to [0, 1], on a logarithmic scale
if its distribution has one. A categorical value is the index of its choice. A parameter that the
trial did not use is NaN. *Features* are the numeric columns, then the categorical ones one-hot.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution


class NormalizedSearchSpace:
    """An Optuna search space in which parameter values are represented as points.

    Attributes
    ----------
    names
        The parameter name of each column.
    n_choices
        The number of choices of each column. It is 0 for a numeric parameter.
    categorical_columns
        The columns of the categorical parameters.
    numeric_columns
        The columns of the float and integer parameters.
    continuous_columns
        The columns of the numeric parameters that have no step.
    column_by_feature
        For each feature, the column that it is derived from.
    """

    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self.names = list(distributions)
        self._distributions: list[Any] = list(distributions.values())
        choices = [getattr(dist, "choices", ()) for dist in self._distributions]
        self.n_choices = np.array([*map(len, choices)], int)
        self.categorical_columns: list[int] = np.flatnonzero(self.n_choices).tolist()
        self.numeric_columns = np.flatnonzero(self.n_choices == 0)
        numeric_distributions = [self._distributions[column] for column in self.numeric_columns]
        self._is_log = np.array([dist.log for dist in numeric_distributions], bool)
        self._low, self._high, self._step = (
            np.array([getattr(dist, name) or 0 for dist in numeric_distributions], float)
            for name in ("low", "high", "step")
        )
        self.continuous_columns = self.numeric_columns[self._step == 0]
        # Extending each range by half a step gives its end values a full rounding interval.
        self._offset = self._apply_log(self._low - self._step / 2)
        self._span = self._apply_log(self._high + self._step / 2) - self._offset
        # A categorical parameter has one feature per choice, and one more for being inactive.
        n_indicators = self.n_choices + (self.n_choices > 0)
        indicator_columns = np.repeat(np.arange(len(self)), n_indicators)
        self.column_by_feature = np.concatenate([self.numeric_columns, indicator_columns])

    def __len__(self) -> int:
        return len(self.names)

    def encode_params(self, trial_params: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Return one point for each mapping of parameter names to values in `trial_params`."""
        points = np.empty((len(trial_params), len(self)))
        for column, (name, dist) in enumerate(zip(self.names, self._distributions, strict=True)):
            points[:, column] = [
                _to_internal(dist, params[name]) if name in params else np.nan
                for params in trial_params
            ]
        points[:, self.numeric_columns] = self._to_unit(points[:, self.numeric_columns])
        return points

    def decode_point(self, point: np.ndarray) -> dict[str, Any]:
        """Return the parameter values of `point`, which must not contain NaN."""
        values = point.copy()
        values[self.numeric_columns] = self._from_unit(point[self.numeric_columns])
        params = {}
        for name, dist, value in zip(self.names, self._distributions, values.tolist(), strict=True):
            is_integer = isinstance(dist, IntDistribution)
            params[name] = dist.to_external_repr(round(value) if is_integer else value)
        return params

    def round_to_steps(self, points: np.ndarray) -> np.ndarray:
        """Round integer and stepped parameters to valid values in place, and return `points`."""
        columns = self.numeric_columns
        if len(self.continuous_columns) < len(columns):
            points[:, columns] = self._to_unit(self._from_unit(points[:, columns]))
        return points

    def sample_points(self, rng: Generator, count: int) -> np.ndarray:
        """Return `count` uniformly distributed points."""
        points = rng.random((count, len(self)))
        points = np.where(self.n_choices, np.floor(points * self.n_choices), points)
        return self.round_to_steps(points)

    def sample_params(self, rng: Generator) -> dict[str, Any]:
        """Return the parameter values of one uniformly distributed point."""
        return self.decode_point(self.sample_points(rng, 1)[0])

    def to_features(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` to features. NaN becomes 0.5 if numeric, else an extra category."""
        imputed = np.where(np.isnan(points), np.where(self.n_choices, self.n_choices, 0.5), points)
        columns = self.column_by_feature[len(self.numeric_columns) :]
        choices = np.arange(len(columns)) - np.searchsorted(columns, columns)
        return np.hstack([imputed[:, self.numeric_columns], imputed[:, columns] == choices])

    def _apply_log(self, values: np.ndarray) -> np.ndarray:
        """Take the logarithm of the log-scaled parameters. Values <= 0 of those become NaN."""
        return np.log(np.where(values > 0, values, np.nan), out=values.copy(), where=self._is_log)

    def _to_unit(self, values: np.ndarray) -> np.ndarray:
        return (self._apply_log(values) - self._offset) / self._span

    def _from_unit(self, unit_values: np.ndarray) -> np.ndarray:
        values = self._offset + unit_values * self._span
        np.exp(values, out=values, where=self._is_log)
        n_steps = np.round((values - self._low) / np.where(self._step, self._step, 1))
        rounded = np.where(self._step, self._low + n_steps * self._step, values)
        return np.clip(rounded, self._low, self._high)


def _to_internal(distribution: BaseDistribution, value: Any) -> float:
    """Return Optuna's internal representation of `value`, or NaN if `distribution` has none.

    That occurs if a parameter's choices or type changed after the trial that has `value`.
    """
    if not isinstance(distribution, CategoricalDistribution):
        return float(value) if isinstance(value, int | float | np.number) else np.nan
    try:
        return distribution.to_internal_repr(value)
    except ValueError:
        return np.nan
