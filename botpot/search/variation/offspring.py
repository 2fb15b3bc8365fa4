"""The variation options of a method, and the generation of one offspring from them."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from numpy.random import Generator
from pydantic import Field, model_validator

from botpot.pipelines.graph import Pipeline
from botpot.pipelines.space import Space
from botpot.search.records import Proposal
from botpot.settings import Fraction, Settings
lazy from botpot.search.variation.dispatch import cross_pipelines, mutate_pipeline

Mutation = Literal[
    "new_values",
    "new_operator",
    "remove_node",
    "remove_edge",
    "add_edge",
    "insert_leaf",
    "insert_bypass",
    "insert_inner",
]
Crossover = Literal["swap_branch", "take_branch"]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class VariationOptions(Settings):
    """The options that choose among mutations and crossovers."""

    crossover_rate: Fraction = 0.1
    """The probability that an offspring is made by crossover alone. The three crossover rates must
    sum to at most 1, and the remainder is the probability of mutation alone."""
    mutation_then_crossover_rate: Fraction = 0.0
    """The probability that an offspring is made by mutating both parents and crossing them."""
    crossover_then_mutation_rate: Fraction = 0.0
    """The probability that an offspring is made by crossing two parents and mutating the result."""
    mutations: dict[Mutation, Rate] | None = None
    """The relative rates of the graph mutations, such as ``{ new_values = 3, remove_node = 1 }``.
    One that is not listed is not used. By default, TPOT's tree mutations are used instead:
    insertion, replacement and shrinking."""
    crossovers: dict[Crossover, Rate] | None = None
    """The relative rates of the graph crossovers, ``swap_branch`` and ``take_branch``. One that is
    not listed is not used. By default, TPOT's one-point crossover is used instead."""
    remutations: int = Field(default=0, ge=0, le=1000)
    """The maximum number of further mutations of a duplicate offspring before it is discarded."""

    @model_validator(mode="after")
    def _validate_rates(self) -> Self:
        combined_rate = self.mutation_then_crossover_rate + self.crossover_then_mutation_rate
        if round(self.crossover_rate + combined_rate, 9) > 1:
            raise ValueError(
                "crossover_rate, mutation_then_crossover_rate and crossover_then_mutation_rate"
                f" must not sum to more than 1; got {self.crossover_rate + combined_rate:.10g}"
            )
        for name, rates in (("mutations", self.mutations), ("crossovers", self.crossovers)):
            if rates is not None and not any(rates.values()):
                raise ValueError(f"{name} needs a rate above 0; got {rates}")
        return self

    def make_offspring(
        self,
        parent: Pipeline,
        select_donor: Callable[[], Pipeline],
        space: Space,
        rng: Generator,
        is_new: Callable[[Pipeline], bool] = lambda _: True,
    ) -> Proposal:
        """Return one offspring of `parent`, which may be a duplicate or invalid in `space`.

        `select_donor` returns the second parent, and is called only for a crossover. The offspring
        is mutated again, at most `remutations` times, until `is_new` accepts it.
        """

        def apply_mutation(pipeline: Pipeline) -> Pipeline:
            # An invalid pipeline is returned unchanged, for the caller to reject and resample.
            is_valid = space.allows_pipeline(pipeline)
            return mutate_pipeline(pipeline, space, rng, self.mutations) if is_valid else pipeline

        def apply_crossover(receiver: Pipeline, donor: Pipeline) -> Pipeline:
            return cross_pipelines(receiver, donor, space, rng, self.crossovers)

        source, variate = "crossover", rng.random()
        if (variate := variate - self.crossover_rate) < 0:
            child = apply_crossover(parent, select_donor())
        elif (variate := variate - self.mutation_then_crossover_rate) < 0:
            child = apply_crossover(apply_mutation(parent), apply_mutation(select_donor()))
        elif variate < self.crossover_then_mutation_rate:
            child = apply_mutation(apply_crossover(parent, select_donor()))
        else:
            source, child = "mutation", apply_mutation(parent)
        for _ in range(self.remutations):
            if is_new(child):
                break
            child = apply_mutation(child)
        return Proposal(child, source)
