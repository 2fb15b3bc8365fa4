"""Operators and their hyperparameters.

An operator is declared once. Its grid for evolution, its ranges for Bayesian optimisation and its
estimator all derive from that declaration.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator
from sklearn.base import ClassifierMixin, ClusterMixin, OutlierMixin, RegressorMixin

from botpot.pipelines.graph import Value, Values

MAX_SAMPLING_ATTEMPTS = 1000
"""The number of combinations that `Operator.sample_values` draws before it raises an error."""


@dataclass(frozen=True, eq=False)
class Choice:
    """A categorical hyperparameter.

    Attributes
    ----------
    grid
        The possible values, which are treated as unordered. The first is the default.
    """

    grid: tuple[Value, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.grid))


@dataclass(frozen=True, eq=False)
class Range:
    """A numeric hyperparameter.

    Attributes
    ----------
    grid
        The values to sample, in increasing order. The middle one is the default. Continuous
        Bayesian optimisation searches the whole interval from the first to the last. If every
        value is an `int`, the hyperparameter takes only integers.
    log
        Whether the interval is searched on a logarithmic scale. The values must then be positive.
    """

    grid: tuple[float, ...]
    log: bool = False

    @property
    def is_integer(self) -> bool:
        """Whether every value in `grid` is an `int`."""
        return all(isinstance(point, int) for point in self.grid)

    def __str__(self) -> str:
        return f"{self.grid[0]} to {self.grid[-1]}" + (", log" if self.log else "")


Parameter = Choice | Range
"""A hyperparameter to search."""
Parameters = dict[str, Parameter]
"""Hyperparameters by name."""


def integers(low: int, high: int) -> Range:
    """Return a `Range` of consecutive integers.

    Parameters
    ----------
    low
        The smallest value.
    high
        The largest value, which is included.
    """
    return Range(tuple(range(low, high + 1)))


def build_range(low: float, high: float, step: float) -> Range:
    """Return a `Range` of floats from `low` to `high` inclusive, at intervals of `step`."""
    count = round((high - low) / step) + 1
    return Range(tuple(round(float(low + i * step), 10) for i in range(count)))


def sample_value(parameter: Parameter, rng: Generator) -> Value:
    """Return a uniformly random value of `parameter.grid`."""
    return parameter.grid[rng.integers(len(parameter.grid))]


def get_default_value(parameter: Parameter) -> Value:
    """Return the first value of a `Choice`, or the middle grid value of a `Range`."""
    return parameter.grid[0 if isinstance(parameter, Choice) else len(parameter.grid) // 2]


def perturb_value(parameter: Parameter, value: Any, rng: Generator) -> Value:
    """Return a random number near `value` for a `Range`, or any value of a `Choice`.

    The step is Gaussian in grid indices, with a standard deviation of ``max(1, len(grid) / 6)``.
    The result is interpolated, so it need not be on the grid.
    """
    if isinstance(parameter, Choice):
        return sample_value(parameter, rng)
    points = np.log(parameter.grid) if parameter.log else np.asarray(parameter.grid)
    indices = np.arange(len(points))
    index = np.interp(np.log(value) if parameter.log else value, points, indices)
    perturbed = np.interp(index + rng.normal() * max(1, len(points) / 6), indices, points)
    return round_value(parameter, float(np.exp(perturbed) if parameter.log else perturbed))


def round_value(parameter: Parameter, value: Any) -> Value:
    """Round `value` to three significant digits and clip it to a `Range`. Keep a `Choice` value."""
    if isinstance(parameter, Choice):
        return value
    return _clip_number(parameter, float(f"{value:.3g}"))


def clip_value(parameter: Parameter, value: Any) -> Value:
    """Clip a number to a `Range`, or look `value` up in a `Choice`. Otherwise, use the default."""
    if isinstance(parameter, Choice) and value in parameter.grid:
        return parameter.grid[parameter.grid.index(value)]
    if isinstance(parameter, Range) and isinstance(value, int | float):
        return _clip_number(parameter, value)
    return get_default_value(parameter)


def clip_values(operator: Operator, requested: Mapping[str, Any]) -> dict[str, Value]:
    """Apply `clip_value` to every hyperparameter of `operator`. An omitted value counts as None."""
    return {name: clip_value(p, requested.get(name)) for name, p in operator.parameters.items()}


def _clip_number(parameter: Range, number: float) -> float:
    number = min(max(number, parameter.grid[0]), parameter.grid[-1])
    return round(number) if parameter.is_integer else float(number)


def can_predict(estimator: Any) -> bool:
    """Return whether `estimator` will have `predict`. Stacking has none until it is fitted."""
    return isinstance(estimator, ClassifierMixin | RegressorMixin) or hasattr(estimator, "predict")


@dataclass(frozen=True, eq=False)
class Operator:
    """A scikit-learn estimator and the hyperparameters to search for it.

    Attributes
    ----------
    make
        An estimator class, or a function that returns an unfitted estimator. It is called with the
        `fixed` arguments and a value for each of the `parameters`, all by keyword.
    parameters
        The hyperparameters to search, by argument name.
    fixed
        Further arguments for `make`, which are not searched.
    name
        The name that pipelines and stored trials use. The default is ``make.__name__``.
    allows
        A function of the hyperparameter values that returns whether their combination is valid.
        By default, every combination is.
    effective
        A function of the hyperparameter values and the number of input columns that returns the
        values on which the fit actually depends. Equal results must imply bit-identical models,
        because the node cache fits only one of them.
    rehearsal
        Arguments for `make` that make a fit on a few rows very cheap. They are used in the smoke
        test, a small fit that rejects invalid pipelines before they are evaluated. It runs in the
        planning process, so set this, even to ``{}``, only if a fit cannot hang or crash.
        If None, pipelines with this operator are not smoke-tested.
    most_uses
        The maximum number of occurrences in one pipeline. By default, there is no limit.
    """

    make: Callable[..., Any]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    allows: Callable[[Values], bool] | None = None
    effective: Callable[[Values, int], Values] | None = None
    rehearsal: Mapping[str, Any] | None = None
    most_uses: int | None = None

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", self.make.__name__)

    @property
    def default_values(self) -> dict[str, Value]:
        """The first value of each `Choice` and the middle grid value of each `Range`, by name."""
        return {name: get_default_value(parameter) for name, parameter in self.parameters.items()}

    @property
    def is_predictor(self) -> bool:
        """Whether the estimator predicts the target, so that it can be a pipeline's root."""
        estimator = self.build_estimator(self.default_values, 0)
        # Clusterers and outlier detectors have `predict`, but it does not estimate the target.
        is_unsupervised = isinstance(estimator, ClusterMixin | OutlierMixin)
        return can_predict(estimator) and not is_unsupervised

    def allows_values(self, values: Values) -> bool:
        """Return whether the hyperparameter `values` satisfy `allows`, if that is set."""
        return self.allows is None or self.allows(values)

    def sample_values(self, rng: Generator) -> Values:
        """Return a random combination of grid values that satisfies `allows`.

        Parameters
        ----------
        rng
            The random number generator.

        Raises
        ------
        ValueError
            If `allows` rejects 1,000 combinations in a row.
        """
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            values = {name: sample_value(p, rng) for name, p in self.parameters.items()}
            if self.allows_values(values):
                return values
        raise ValueError(f"{self.name} allows none of the values drawn from its grid")

    def build_estimator(self, values: Values, seed: int, *, smoke_test: bool = False) -> Any:
        """Return an unfitted estimator.

        Parameters
        ----------
        values
            The hyperparameter values, which take precedence over `fixed`.
        seed
            The value of every ``random_state`` parameter, including those of nested estimators.
        smoke_test
            Whether to apply the `rehearsal` arguments, which take precedence over `values`.
        """
        arguments = {**self.fixed, **values}
        if smoke_test:
            arguments.update(self.rehearsal or {})
        estimator = self.make(**arguments)
        seed_keys = [k for k in estimator.get_params() if k.rpartition("__")[2] == "random_state"]
        return estimator.set_params(**dict.fromkeys(seed_keys, seed))
