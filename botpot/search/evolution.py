"""One generation of evolutionary search: survivor selection, then the generation of offspring."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count as count_from
from itertools import cycle
from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field, ValidationInfo, field_validator

from botpot.evaluation.result import EvaluationOptions
from botpot.exceptions import build_unknown_name_error
from botpot.pipelines.graph import Pipeline
from botpot.search import selection
from botpot.search.deduplication import ProposalSampler, build_generation, fill_proposals
from botpot.search.halving import HalvingOptions, is_within_timeout
from botpot.search.history import History
from botpot.search.records import Finished, Proposal, Step, Trial, make_trial_key
from botpot.search.selection import SurvivalSelector, select_nsga2
from botpot.search.termination import has_stagnated
from botpot.search.variation.offspring import VariationOptions
from botpot.settings import import_object

MAX_VARIATION_ATTEMPTS = 100
"""Consecutive rejected offspring after which random pipelines are sampled instead."""
MAX_INITIAL_OPERATORS = 2
"""Maximum number of operators in a pipeline of the initial population, as in TPOT 0.11.7."""
MAX_RANDOM_OPERATORS = 4
"""Maximum number of operators in any other random pipeline."""
ATTEMPTS_PER_ROOT = 5
"""With ``first="each_root"``, consecutive rejected pipelines after which the next root is used."""

_SELECTORS: dict[str, Mapping[str, Any]] = {
    "survival": selection.SURVIVAL_SELECTORS,
    "parents": selection.PARENT_SELECTORS,
}


class EvolutionOptions(VariationOptions, HalvingOptions):
    """The options of a method that evolves a population."""

    first: Literal["random", "each_root"] = "random"
    """How the initial population is sampled. ``"random"`` samples chains of one or two operators.
    ``"each_root"`` cycles through the root estimators, and each cycle allows one more operator
    before the root, up to three."""
    survival: str = "nsga2"
    """How survivors are selected: ``"nsga2"`` by non-dominated front and crowding distance, or
    ``"best"`` by loss alone. It can also be the ``module:name`` of a function
    ``(objectives, count, rng)`` that returns the row indices of the survivors."""
    parents: str = "random"
    """How parents are selected from the survivors: ``"random"`` uniformly, or ``"tournament"`` as
    the dominating, or else less crowded, of two. It can also be the ``module:name`` of a function
    ``(objectives, rng)`` that returns or yields the row indices of the parents."""
    early_stop: int | None = Field(default=None, ge=1)
    """End the run after this many consecutive generations that improve no objective. By default,
    the run continues until its budget is spent."""

    @field_validator("survival", "parents")
    @classmethod
    def _validate_selector(cls, name: str, info: ValidationInfo) -> str:
        _find_selector(str(info.field_name), name)
        return name

    def plan_generation(
        self, history: History, rng: Generator, population: int, until: float | None = None
    ) -> Step | Finished:
        """Plan the offspring of the survivors, or random pipelines if there are no survivors.

        If successive halving has raised the row fraction, the generation re-evaluates the
        survivors instead. `until` is the budget cutoff for offspring, as in `BudgetState.room`.
        """
        size, row_fraction = self.get_halving_stage(history, population)
        if self.early_stop and row_fraction == 1 and has_stagnated(history, self.early_stop):
            return Finished(f"{self.early_stop} generations brought no gain")
        survivors = select_survivors(history, size, rng, _find_selector("survival", self.survival))
        if survivors and survivors[0].rows != row_fraction:
            promotion = _plan_promotion(history, survivors, row_fraction)
            if promotion.proposals:
                return promotion
            survivors = [history.by_key[key] for key in promotion.population]
        proposals = _propose_best_on_all_rows(history, survivors) if row_fraction < 1 else {}
        sample = self._make_proposal_sampler(history, rng, survivors, row_fraction, proposals)
        fill_proposals(history, sample, history.allowance.room(size, until), proposals)
        return build_generation(proposals, population=[trial.key for trial in survivors])

    def _make_proposal_sampler(
        self,
        history: History,
        rng: Generator,
        survivors: list[Trial],
        row_fraction: float,
        proposals: dict[str, Proposal],
    ) -> ProposalSampler:
        """Return the sampler for `fill_proposals`, which adds to `proposals` between calls."""
        space, parents = history.space, [trial.pipeline for trial in survivors]
        objectives = np.array([trial.objective_vector for trial in survivors])
        selector = _find_selector("parents", self.parents)
        parent_indices = cycle(selector(objectives, rng) if survivors else ())
        root_counter, root_number = count_from(), 0

        def select_parent() -> Pipeline:
            return parents[next(parent_indices)]

        def is_new(pipeline: Pipeline) -> bool:
            key = make_trial_key(pipeline, row_fraction)
            return key not in history.by_key and key not in proposals

        def make_proposal(attempt: int) -> Proposal:
            nonlocal root_number
            if attempt >= MAX_VARIATION_ATTEMPTS:
                return Proposal(space.sample_pipeline(rng, MAX_RANDOM_OPERATORS), "random")
            if parents:
                return self.make_offspring(select_parent(), select_parent, space, rng, is_new)
            if self.first == "random":
                return Proposal(space.sample_pipeline(rng, MAX_INITIAL_OPERATORS), "random")
            root_number = next(root_counter) if attempt % ATTEMPTS_PER_ROOT == 0 else root_number
            return Proposal(_sample_with_root(history, rng, root_number), "random")

        def sample_proposal(attempt: int) -> Proposal:
            # Until a trial is complete, the first proposal uses all rows, to give the run a model.
            use_all_rows = history.best is None and not proposals
            return _set_row_fraction(make_proposal(attempt), 1 if use_all_rows else row_fraction)

        return sample_proposal


def _find_selector(option: str, name: str) -> Any:
    """Return the built-in or imported selector `name` for ``"survival"`` or ``"parents"``."""
    if name not in _SELECTORS[option] and ":" not in name:
        raise build_unknown_name_error("selection", name, [*_SELECTORS[option], "module:name"])
    return _SELECTORS[option].get(name) or import_object(name)


def _sample_with_root(history: History, rng: Generator, root_number: int) -> Pipeline:
    """Sample a chain whose root is the learner at `root_number`, modulo the number of learners.

    After n complete cycles through the learners, the chain has up to n extra operators.
    """
    space = history.space
    cycles, root_index = divmod(root_number, len(space.learners))
    size_headroom = space.max_size - space.min_size if space.max_size else cycles
    max_extra = min(cycles, MAX_RANDOM_OPERATORS - 1, size_headroom)
    extra_count = int(rng.integers(max_extra + 1)) if space.can_grow else 0
    return space.sample_chain(rng, space.min_size + extra_count, space.learners[root_index])


def _set_row_fraction(proposal: Proposal, rows: float) -> Proposal:
    return proposal if rows == 1 else replace(proposal, options=EvaluationOptions(rows=rows))


def _plan_promotion(history: History, survivors: list[Trial], row_fraction: float) -> Step:
    """Plan the re-evaluation of `survivors` at a larger `row_fraction`.

    Survivors that were already evaluated at that fraction form the population of the step. At a
    fraction of 1, so do `history.top_trials`.
    """
    promoted = [_set_row_fraction(Proposal(t.pipeline, "halving"), row_fraction) for t in survivors]
    evaluated = [history.by_key[p.key] for p in promoted if p.key in history.by_key]
    evaluated += history.top_trials if row_fraction == 1 else []
    keys = dict.fromkeys(trial.key for trial in evaluated if trial.observed_loss is not None)
    proposals = [proposal for proposal in promoted if proposal.key not in history.by_key]
    del proposals[history.allowance.room(len(proposals)) :]
    return Step(kind="generation", proposals=proposals, population=list(keys))


def _propose_best_on_all_rows(history: History, survivors: list[Trial]) -> dict[str, Proposal]:
    """Propose the best survivor on all rows, so that a run that ends early can use it."""
    proposals = [Proposal(trial.pipeline, "halving") for trial in survivors[:1]]
    return {proposal.key: proposal for proposal in proposals if proposal.key not in history.by_key}


def random_batch(history: History, rng: Generator, count: int) -> Step | Finished:
    """Plan a step of random pipelines that are new to the run.

    Each is a chain of up to four operators, or the minimum that the search space requires, with
    hyperparameter values from their grids.

    Parameters
    ----------
    history
        The history passed to `Method.plan`.
    rng
        The random generator passed to `Method.plan`.
    count
        The number of pipelines to propose. Limit it with `history.allowance.room`.

    Returns
    -------
    Step or Finished
        A step with `count` proposals, or fewer if no more new pipelines are found. `Finished` if
        none is found.
    """

    def sample_proposal(_attempt: int) -> Proposal:
        return Proposal(history.space.sample_pipeline(rng, MAX_RANDOM_OPERATORS), "random")

    return build_generation(fill_proposals(history, sample_proposal, count, {}))


def select_survivors(
    history: History, size: int, rng: Any = None, selector: SurvivalSelector = select_nsga2
) -> list[Trial]:
    """Return up to `size` survivors of the last generation and its parents, in order of loss.

    If a later BO step produced the best trial of the run, that trial replaces the best survivor.
    """
    generation = history.get_last_generation()
    # Losses at different row fractions are not comparable, so only one fraction is considered.
    row_fraction = min((trial.rows for trial in generation), default=1)
    candidates = [t for t in generation if t.observed_loss is not None and t.rows == row_fraction]
    if not candidates:
        return []
    candidates = [t for t in candidates if is_within_timeout(t, history.allowance)] or candidates
    candidates.sort(key=lambda trial: (trial.observed_loss, trial.number))
    objectives = np.array([trial.objective_vector for trial in candidates])
    survivors = [candidates[index] for index in sorted(set(selector(objectives, size, rng)))]
    best = history.best
    if row_fraction == 1 and best is not None and best.step > max(t.step for t in generation):
        survivors[:1] = [best]
    return survivors
