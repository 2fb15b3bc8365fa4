"""Successive halving: the population shrinks while the fraction of training rows grows."""

from pydantic import Field

from botpot.search.history import History
from botpot.search.records import BudgetState, Trial
from botpot.settings import Settings

MAX_COST_GROWTH_FACTOR = 50
"""Maximum factor by which a trial's cost is extrapolated to all rows. On very few rows, most of
the cost is fixed overhead."""
ROW_FRACTION_DECIMALS = 4
"""Row fractions are rounded, because they are part of trial keys."""


class HalvingOptions(Settings):
    """The options of successive halving. With the defaults, it is disabled."""

    first_population: int | None = Field(default=None, ge=2, le=10_000)
    """The number of pipelines in the first generations. The default is `population`."""
    first_rows: float = Field(default=1.0, ge=0.001, le=1)
    """The fraction of each fold's training rows that the first generations are fitted on. They
    are scored on all validation rows."""
    halvings: int = Field(default=2, ge=1, le=20)
    """The number of geometric steps from `first_population` to `population`, and from
    `first_rows` to 1."""
    halving_generations: int = Field(default=2, ge=1)
    """The number of generations before each of those steps."""

    def get_halving_stage(self, history: History, population: int) -> tuple[int, float]:
        """Return ``(population_size, row_fraction)`` for the next generation."""
        first_size = self.first_population or population
        if first_size == population and self.first_rows == 1:
            return population, 1.0
        generation_count = sum(step.kind == "generation" for step in history.steps)
        exponent = max(0.0, 1 - generation_count // self.halving_generations / self.halvings)
        size = round(population * (first_size / population) ** exponent)
        return size, round(self.first_rows**exponent, ROW_FRACTION_DECIMALS)


def is_within_timeout(trial: Trial, budget: BudgetState) -> bool:
    """Return whether the cost of `trial`, extrapolated to all rows, is within `eval_timeout`.

    Without a time budget it is always True, because timings would make the run irreproducible.
    """
    if trial.rows == 1 or budget.time_limit_seconds is None:
        return True
    return trial.cost * min(1 / trial.rows, MAX_COST_GROWTH_FACTOR) <= budget.eval_timeout
