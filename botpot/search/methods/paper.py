"""Algorithms 1 to 4 of Kenny et al. (GECCO 2023), TPOT2 and random search.

The hybrid methods combine evolution, which searches over pipeline structures, with Bayesian
optimisation (BO), which tunes the hyperparameters of a fixed structure. The keyword arguments of
`_attach_state` are stored in the database, so renaming one would break resuming.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

from numpy.random import Generator
from pydantic import Field

from botpot.search.evolution import EvolutionOptions, random_batch
from botpot.search.history import History
from botpot.search.method import Method
from botpot.search.records import Finished, Proposal, Step
from botpot.search.sampling import Sampling
from botpot.search.tuning import tune
from botpot.search.variation.offspring import Crossover, Mutation, Rate


class RandomSearch(Method):
    """Random search: each step evaluates `population` random chains of operators."""

    asynchronous = True

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Plan a batch of random pipelines."""
        return random_batch(history, rng, history.allowance.room(self.population))


class Evolution(EvolutionOptions, Method):
    """TPOT-BASE: evolution for the whole budget."""

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Plan the next generation."""
        return self.plan_evolution(history, rng)

    def plan_evolution(
        self, history: History, rng: Generator, until: float | None = None
    ) -> Step | Finished:
        """Plan a generation of `population` pipelines, truncated at the budget cutoff `until`."""
        return self.plan_generation(history, rng, self.population, until)


class TPOT2(Evolution):
    """Evolution with the defaults of Ribeiro et al., Genetic Programming Theory and Practice XX."""

    first: Literal["random", "each_root"] = "each_root"
    """How the initial population is sampled, as in ``tpot-base``. The default cycles through the
    root estimators."""
    parents: str = "tournament"
    """How parents are selected, as in ``tpot-base``. The default is a binary tournament."""
    mutations: dict[Mutation, Rate] | None = dict.fromkeys(get_args(Mutation), 1.0)
    """The relative rates of the graph mutations. By default, all eight are equally likely."""
    crossovers: dict[Crossover, Rate] | None = dict.fromkeys(get_args(Crossover), 1.0)
    """The relative rates of the graph crossovers. By default, both are equally likely."""
    remutations: int = Field(default=20, ge=0, le=1000)
    """The maximum number of further mutations of a duplicate offspring before it is discarded."""


class HybridMethod(Sampling, Evolution):
    """The base class of the methods that switch between generations and BO steps."""

    bo_space: Literal["continuous", "discrete"] = "continuous"
    """Whether BO may propose any value between the ends of a numeric grid (``"continuous"``), or
    only the grid points (``"discrete"``)."""
    bo_batch: int | None = Field(default=None, ge=1)
    """The number of pipelines that the sampler suggests at once. The default is 1, or the number
    of slots under a wall-time budget. In ``tpot-bo-top`` it is per structure, and defaults to 1."""

    def plan_tuning(
        self,
        history: History,
        rng: Generator,
        until: float | None = None,
        max_count: int | None = None,
    ) -> Step | None:
        """Plan a BO step on the best structure, or return None if no proposal is possible.

        The step is truncated at the budget cutoff `until` and at `max_count` proposals.
        """
        batch_size = self.bo_batch or history.allowance.slot_count
        batch_size = batch_size if max_count is None else min(batch_size, max_count)
        count = history.allowance.room(batch_size, until)
        return tune(history, rng, count=count, discrete=self.bo_space == "discrete", sampling=self)


class SingleBO(HybridMethod):
    """TPOT-BO-S: evolution, then BO on the best structure for the rest of the budget."""

    open_ended = False
    evolution_share: float = Field(default=0.8, gt=0, lt=1)
    """The fraction of the budget that is spent on evolution before BO starts. In ``tpot-bo-alt``
    it is the fraction of each iteration."""

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Plan a generation until `evolution_share` of the budget is spent, and then BO steps."""
        cutoff = history.allowance.get_cutoff(self.evolution_share)
        if history.allowance.spent < cutoff:
            return self.plan_evolution(history, rng, until=cutoff)
        return self._plan_after_cutoff(history, rng)

    def _plan_after_cutoff(self, history: History, rng: Generator) -> Step | Finished:
        if not history.state.get("used_up") and (step := self.plan_tuning(history, rng)):
            return replace(step, max_concurrency=len(step.proposals))
        # Once BO has exhausted the best structure, `used_up` gives evolution the remaining budget.
        return _attach_state(self.plan_evolution(history, rng), used_up=history.best is not None)


class TopBO(SingleBO):
    """TPOT-BO-TOP, for the paper's Figure 4: evolution, then BO on each of the best structures."""

    structures: int = Field(default=20, ge=1)
    """The number of best structures among which the rest of the budget is divided."""

    def _plan_after_cutoff(self, history: History, rng: Generator) -> Step | Finished:
        """Plan one BO batch for each selected structure, or a generation if all are exhausted."""
        if history.best is None:
            return self.plan_evolution(history, rng)
        # `tuned` holds one trial number for each selected structure that is not yet exhausted.
        if (numbers := history.state.get("tuned")) is None:
            numbers = [t.number for t in history.archive.list_best_trials()[: self.structures]]
        discrete = self.bo_space == "discrete"
        tune_structure = partial(tune, discrete=discrete, sampling=self, rivals=len(numbers))
        proposals: list[Proposal] = []
        active_numbers = []
        for number in numbers:
            count = history.allowance.room(len(proposals) + (self.bo_batch or 1)) - len(proposals)
            template = history.trials[number].pipeline
            if step := tune_structure(history, rng, count=count, like=template):
                proposals += step.proposals
                active_numbers.append(number)
        if not proposals:
            return _attach_state(self.plan_evolution(history, rng), tuned=[])
        step = Step(kind="bo_step", proposals=proposals, max_concurrency=len(proposals))
        return _attach_state(step, tuned=active_numbers)


class AlternatingBO(SingleBO):
    """TPOT-BO-ALT: equal iterations of the budget, each with evolution followed by BO."""

    iterations: int = Field(default=10, ge=1)
    """The number of iterations. It is reduced if an evaluation budget is too small for one full
    generation in each."""

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Plan a BO step during the BO phase of an iteration, and otherwise a generation."""
        budget, iterations = history.allowance, self.iterations
        if budget.unit == "evaluations":
            # A small budget gets fewer iterations, so that each has at least one full generation.
            generation_count = int(budget.get_cutoff(self.evolution_share) // self.population)
            iterations = max(1, min(iterations, generation_count))

        def get_bo_start(iteration: int) -> float:
            return budget.get_cutoff((iteration + self.evolution_share) / iterations)

        iteration, bo_end = history.state.get("iteration", 0), history.state.get("until", 0)
        # Under a time budget, one generation can overrun the start of several BO phases. The next
        # BO phase then gets the sum of their budgets.
        while budget.spent >= get_bo_start(iteration):
            bo_budget = budget.get_cutoff((iteration + 1) / iterations) - get_bo_start(iteration)
            iteration, bo_end = iteration + 1, max(bo_end, budget.spent) + bo_budget
        if step := self.plan_tuning(history, rng, until=bo_end):
            return _attach_state(step, iteration=iteration, until=bo_end)
        generation = self.plan_evolution(history, rng, until=get_bo_start(iteration))
        return _attach_state(generation, iteration=iteration)


class AdaptiveBO(HybridMethod):
    """TPOT-BO-AUTO: phases of `population` evaluations, each of either evolution or BO.

    The next phase is of the kind whose most recent phase reduced the best loss more.
    """

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Continue the current BO phase, or record the gain of the last phase and start another."""
        if history.best is None:
            return self.plan_evolution(history, rng)
        loss: Any = history.best.loss
        # In `state`, `gains` maps each step kind to the loss reduction of its latest phase,
        # `loss_before` is the best loss when the current phase began, and `until` is the trial
        # count at which a BO phase ends.
        state, last_kind = dict(history.state), history.steps[-1].kind
        gains = dict(state.get("gains", {}))

        is_exhausted = False
        if last_kind == "bo_step":
            remaining_count = state["until"] - len(history.trials)
            if step := self.plan_tuning(history, rng, max_count=remaining_count):
                return _attach_state(step, **state)
            is_exhausted = remaining_count > 0
        if state:
            gains[last_kind] = state["loss_before"] - loss

        if not is_exhausted and _is_bo_next(gains, last_kind=last_kind):
            if step := self.plan_tuning(history, rng, max_count=self.population):
                phase_end = len(history.trials) + self.population
                return _attach_state(step, gains=gains, loss_before=loss, until=phase_end)
            gains["bo_step"] = 0.0
        return _attach_state(self.plan_evolution(history, rng), gains=gains, loss_before=loss)


def _is_bo_next(gains: dict[str, float], last_kind: str) -> bool:
    """Return whether the next phase of `AdaptiveBO` is BO.

    Evolution and then BO each run once. After that, the kind with the larger gain runs, or on a
    tie the kind other than `last_kind`.
    """
    if len(gains) < 2:
        return "generation" in gains
    if gains["bo_step"] == gains["generation"]:
        return last_kind == "generation"
    return gains["bo_step"] > gains["generation"]


def _attach_state(step: Step | Finished, /, **state: Any) -> Step | Finished:
    return replace(step, state=state) if isinstance(step, Step) else step
