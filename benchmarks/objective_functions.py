"""Test functions with known minima, as Optuna objectives."""

import numpy as np


def evaluate_bandit_bo_function(trial):
    """Evaluate the negated test function of Bandit-BO, whose minimum is -3.8410.

    It has six categories, each with a separate continuous parameter.
    """
    category = trial.suggest_categorical("c", range(6))
    x, shift = trial.suggest_float(f"x{category}", -2, 10), 0.05 * category
    peaks = (
        np.exp(-((x - shift - 2) ** 2))
        + np.exp(-((x - shift - 6) ** 2) / 10)
        + 1 / ((x + shift) ** 2 + 1)
    )
    return -(peaks + category / 2)


def evaluate_func2c(trial):
    """Evaluate CoCaBO's Func2C, whose minimum is -0.20633.

    Two categorical parameters each select one of three functions of `x` and `y`.
    """
    x, y = (2 * trial.suggest_float(name, -1, 1) for name in "xy")
    rosenbrock = (100 * (y - x**2) ** 2 + (x - 1) ** 2) / 300
    camel = ((4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2) / 10
    beale_constants = enumerate((1.5, 2.25, 2.625), 1)
    beale = sum((constant - x + x * y**power) ** 2 for power, constant in beale_constants) / 50
    terms = [[rosenbrock, camel, beale], [rosenbrock, camel, beale, beale, beale]]
    return sum(
        choices[trial.suggest_categorical(f"h{index}", range(len(choices)))]
        for index, choices in enumerate(terms)
    )


def evaluate_ackley(trial, binary_count=50, continuous_count=3):
    """Evaluate the Ackley function, whose minimum is 0.

    With the default 53 dimensions, one incorrect binary parameter gives 0.542.
    """
    x = np.array(
        [trial.suggest_categorical(f"h{index}", (0, 1)) for index in range(binary_count)]
        + [trial.suggest_float(f"x{index}", -1, 1) for index in range(continuous_count)]
    )
    cosine_term = np.exp(np.mean(np.cos(2 * np.pi * x)))
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - cosine_term


def evaluate_ackley200(trial):
    """Evaluate the Ackley function in 200 dimensions."""
    return evaluate_ackley(trial, binary_count=180, continuous_count=20)


def evaluate_quadratic(trial):
    """Evaluate a quadratic of four strongly coupled parameters, whose minimum is 0."""
    x = np.array([trial.suggest_float(f"x{index}", -5, 5) for index in range(4)])
    return float(20 * np.sum(np.diff(x) ** 2) + (x.mean() - 1) ** 2)
