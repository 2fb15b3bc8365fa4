"""Conversion of hyperparameters to Optuna distributions."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)

from botpot.pipelines.graph import Pipeline, Value
from botpot.pipelines.operator import Choice, Parameter, Range
from botpot.pipelines.space import Space

MAX_STORED_CHOICES = 200
"""A larger `Choice` is stored as an index, because Optuna stores all choices with every value."""


@cache
def get_distribution(parameter: Parameter) -> BaseDistribution:
    """Return the distribution of all values of `parameter`, including those between grid points."""
    if isinstance(parameter, Choice):
        return CategoricalDistribution(parameter.grid)
    low, high = min(parameter.grid), max(parameter.grid)
    if parameter.is_integer:
        return IntDistribution(int(low), int(high), log=parameter.log)
    return FloatDistribution(low, high, log=parameter.log)


def serialize_parameters(pipeline: Pipeline, space: Space) -> list[tuple[str, float, str]]:
    """Return ``(name, internal_value, distribution_json)`` tuples for Optuna's database.

    Optuna rejects a parameter whose distribution changes within a study, so values are always
    stored under `get_distribution`, even if the method searches only the grid.
    """
    values, serialized = pipeline.values, []
    for name, parameter in space.get_parameters(pipeline).items():
        internal_value = get_distribution(parameter).to_internal_repr(values[name])
        serialized.append((name, float(internal_value), _serialize_distribution(parameter)))
    return serialized


@cache
def _serialize_distribution(parameter: Parameter) -> str:
    if isinstance(parameter, Choice) and len(parameter.grid) > MAX_STORED_CHOICES:
        return distribution_to_json(IntDistribution(0, len(parameter.grid) - 1))
    return distribution_to_json(get_distribution(parameter))


@dataclass(frozen=True)
class Dimension:
    """One hyperparameter in the search space of a sampler.

    If `discrete` is true, a `Range` is searched by grid index, which preserves its order.
    """

    parameter: Parameter
    discrete: bool

    @property
    def _is_indexed(self) -> bool:
        return self.discrete and isinstance(self.parameter, Range)

    @property
    def distribution(self) -> BaseDistribution:
        """The distribution of the encoded values."""
        if self._is_indexed:
            return IntDistribution(0, len(self.parameter.grid) - 1)
        return get_distribution(self.parameter)

    @property
    def size(self) -> float:
        """The number of distinct values, which is infinite for a continuous range."""
        distribution = self.distribution
        if isinstance(distribution, IntDistribution):
            return distribution.high - distribution.low + 1
        is_continuous = isinstance(distribution, FloatDistribution) and not distribution.single()
        return math.inf if is_continuous else len(self.parameter.grid)

    def contains_value(self, value: Value) -> bool:
        """Return False if the dimension is searched by grid index and `value` is off the grid."""
        return not self._is_indexed or value in self.parameter.grid

    def encode_value(self, value: Any) -> Any:
        """Return `value` as the sampler represents it: unchanged, or as the nearest grid index."""
        if not self._is_indexed:
            return value
        distances = [abs(value - point) for point in self.parameter.grid]
        return distances.index(min(distances))

    def decode_value(self, encoded: Any) -> Value:
        """Return the hyperparameter value for a sample of `distribution`."""
        return self.parameter.grid[encoded] if self._is_indexed else encoded
