"""Parameter ranges and equivalent parameter values of the operators in the `paper` space."""

import warnings

import numpy as np
import pytest
from numpy.random import default_rng

from botpot.pipelines.operator import Choice
from botpot.spaces.registry import build_paper_space

X = default_rng(0).uniform(0, 3, size=(110, 4))
CONTINUOUS_TARGET = 3 * X[:, 0] + X[:, 1]
TARGETS = {
    "regression": CONTINUOUS_TARGET,
    "classification": np.array(list("abc"))[(CONTINUOUS_TARGET // 4).astype(int)],
}
OPERATORS = [
    pytest.param(operator, y, id=f"{task}-{operator.name}")
    for task, y in TARGETS.items()
    for operator in build_paper_space(task).operators
]


def get_test_values(parameter):
    """Return every value of a `Choice`, or both bounds and an interior value of a `Range`."""
    if isinstance(parameter, Choice):
        return parameter.grid
    low, high = parameter.grid[0], parameter.grid[-1]
    return low, high, (low + high) // 2 if parameter.is_integer else low + 0.37 * (high - low)


def compute_output(operator, values, y):
    estimator = operator.build_estimator(values, 0, smoke_test=True).fit(X, y)
    return estimator.predict(X) if hasattr(estimator, "predict") else estimator.transform(X)


@pytest.mark.parametrize(("operator", "y"), OPERATORS)
def test_operator_fits_across_parameter_ranges_without_deprecation_warnings(operator, y):
    rng = default_rng(0)
    configurations = [operator.sample_values(rng)]
    for name, parameter in operator.parameters.items():
        for value in get_test_values(parameter):
            candidates = ({**operator.sample_values(rng), name: value} for _ in range(100))
            configurations.append(next(filter(operator.allows_values, candidates)))
    for values in configurations:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", FutureWarning)
            warnings.simplefilter("error", DeprecationWarning)
            assert len(compute_output(operator, values, y)) == len(X), values


@pytest.mark.parametrize(
    ("operator", "y"), [case for case in OPERATORS if case.values[0].effective]
)
def test_equivalent_parameter_values_give_identical_output(operator, y):
    rng, comparison_count = default_rng(1), 0
    with warnings.catch_warnings(action="ignore"):
        while comparison_count < 10:
            values, other_values = operator.sample_values(rng), operator.sample_values(rng)
            name = rng.choice(list(values))
            changed_values = {**values, name: other_values[name]}
            is_equivalent = operator.effective(values, 4) == operator.effective(changed_values, 4)
            if changed_values != values and is_equivalent:
                comparison_count += 1
                assert np.array_equal(
                    compute_output(operator, values, y), compute_output(operator, changed_values, y)
                )
