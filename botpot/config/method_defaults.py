"""Creation of search methods from their settings, and resolution of their default options."""

import math

from botpot.config.experiment import Budget, Experiment, MethodConfig
from botpot.exceptions import InputError
from botpot.search.method import Method
from botpot.search.methods.registry import find_method

MIN_DEFAULT_POPULATION = 5
MAX_DEFAULT_POPULATION = 100


def create_method(method_config: MethodConfig) -> Method:
    """Return the method that `method_config` names, with its options validated."""
    method_class = find_method(method_config.name)
    return method_class.parse(method_config.options, f'method "{method_config.label}"')


def get_default_population(budget: Budget) -> int:
    """Return the population size ``sqrt(evaluations)``, rounded and clipped to [5, 100].

    The population size is then about equal to the number of generations. Without an evaluation
    budget, each evaluation is assumed to take one second of the time budget.
    """
    evaluations = budget.evaluations or budget.cpu_time or budget.time or 0
    return min(MAX_DEFAULT_POPULATION, max(MIN_DEFAULT_POPULATION, round(math.sqrt(evaluations))))


def resolve_methods(experiment: Experiment, population: int) -> tuple[MethodConfig, ...]:
    """Return the experiment's methods with an explicit value for every option.

    `population` applies to each method that does not set one. With a validation set, ensembles are
    disabled.

    Raises
    ------
    InputError
        If a method or option is invalid, or a method requests an ensemble with a validation set.
    """
    resolved = []
    for config in experiment.methods:
        sized_config = MethodConfig.parse({"population": population, **config.model_dump()})
        options = create_method(sized_config).model_dump(mode="json")
        if experiment.validation.validation_size:
            if ensemble := config.options.get("ensemble"):
                raise InputError(
                    f'method "{config.label}": validation_size chooses one pipeline of the Pareto'
                    f" front, so there can be no ensemble; got ensemble={ensemble!r}"
                )
            options["ensemble"] = 0
        resolved.append(MethodConfig.parse({"name": config.name, "label": config.label, **options}))
    return tuple(resolved)
