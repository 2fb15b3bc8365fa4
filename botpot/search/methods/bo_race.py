"""TPOT-BO-RACE: a portfolio, then evolution and BO with time allocated among the structures."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from pydantic import Field

from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.operator import perturb_value
from botpot.search.archive import StructureRecord
from botpot.search.deduplication import build_generation, fill_proposals
from botpot.search.evolution import MAX_RANDOM_OPERATORS, MAX_VARIATION_ATTEMPTS
from botpot.search.history import History
from botpot.search.method import Method
from botpot.search.records import UNLIMITED_CONCURRENCY, Finished, Proposal, Step, Trial
from botpot.search.sampling import Sampling
from botpot.search.tuning import tune
from botpot.search.variation.offspring import VariationOptions

MIN_TRIALS_BEFORE_PRUNING = 3
"""Number of trials before a learner can be dropped from the portfolio, and before a structure's
own best trials set its pruning thresholds."""
MAX_SUGGESTIONS_PER_STEP = 4
"""Limits the sampler's time per step, so that planning is not a bottleneck with many slots."""
OVERHEAD_SECONDS = 0.05
"""Fixed cost added to each trial when time is allocated among structures."""
MAX_PARENT_COST_RATIO = 4
"""Time limit of a pipeline, as a multiple of the cost of its parent."""
MAX_TRAILING_TIME_FRACTION = 0.08
"""Maximum fraction of a time budget for a pipeline that exceeds `TRAILING_MARGIN`."""
TRAILING_MARGIN = 0.04
"""Gap from the best trial's running mean, as a fraction of the loss scale, above which a pipeline
is trailing. `_compute_margins` defines the loss scale."""
PRUNING_MARGIN = 0.2
"""The corresponding gap above which a pipeline is pruned, before the allowance for noise."""
PRUNING_NOISE_FACTOR = 6
"""Multiple of the noise that is added to `PRUNING_MARGIN`."""
STRUCTURE_NOISE_FACTOR = 0.25
"""Multiple of the noise by which a pipeline may exceed the best trials of its own structure."""

EVAL_TIMEOUT_FRACTION = 0.7
"""Maximum time limit of a pipeline as a fraction of `eval_timeout`, so that a learner with early
stopping can return a result before the timeout."""
REMAINING_TIME_FRACTION = 0.9
"""Maximum time limit of a pipeline as a fraction of the remaining time budget."""
MIN_OFFSPRING_TIME_FRACTION = 0.03
"""Fraction of a time budget below which `MAX_PARENT_COST_RATIO` does not reduce a time limit."""
MIN_TIME_LIMIT_SECONDS = 0.1

TOP_RANK_UTILITY = 0.15
"""Utility of the structure with the lowest loss, in addition to its ensemble weight."""
RANK_EXPONENT = 1.5
"""Exponent of the power law by which that utility decays with the structure's rank."""
TOO_SLOW_PENALTY = 1000
"""Divisor of the selection weight of a structure whose best trial exceeds the remaining time."""
BEST_PARENT_PROBABILITY = 0.6
"""Probability that a structure's best trial is the parent. The ranks are geometric variates."""
MEAN_PERTURBED_COUNT = 3
"""Expected number of hyperparameter values that a perturbation changes."""
ATTEMPTS_PER_CHAIN_LENGTH = 3
"""Number of failed attempts after which a random chain may have one more operator."""
SLOTS_PER_PREFETCHED_TRIAL = 4
"""Number of slots for each trial that is queued before a slot becomes free."""
CACHED_SURROGATE_COUNT = 8
"""Number of most recently tuned structures whose surrogates are cached."""

_DEFAULT_VARIATION = VariationOptions()
_tune_once = partial(tune, count=1, discrete=False, rivals=CACHED_SURROGATE_COUNT)


class Race(Sampling, Method):
    """TPOT-BO-RACE, the default method.

    It first evaluates the portfolio of the search space. Each later proposal selects a structure
    by its utility per unit of cost, and applies a mutation or crossover, a suggestion of the
    sampler, or a random perturbation of hyperparameter values. Poor pipelines are pruned after any
    fold, and the final model is an ensemble.
    """

    asynchronous = True
    longest_share = 0.3

    racing: bool = True
    """Whether to prune a pipeline whose mean loss so far is well above the best trial's, or above
    those of its structure's three best trials. It also shortens the time limit of a pipeline that
    is more than 4% worse than the best."""
    sampler: str = "casmopolitan"
    """The sampler that suggests hyperparameter values, with the same choices as in the other
    methods. Until a structure has `startup_trials` trials, its values are perturbed instead."""
    ensemble: int = Field(default=20, ge=0)
    """The maximum number of pipelines in the final ensemble. With 0, the final model is the best
    pipeline alone, refitted."""
    portfolio: bool = True
    """Whether to start with the portfolio of the search space, a fixed list of pipelines that
    often do well. If false, the search starts with random pipelines."""
    evolution_rate: float = Field(default=0.2, ge=0, le=1)
    """The probability that a proposal is a mutation or crossover, which can change the structure.
    The other proposals change only hyperparameter values."""
    bo_rate: float = Field(default=0.5, ge=0, le=1)
    """The probability that a change of hyperparameter values is suggested by `sampler`. Otherwise
    it is a small random perturbation of about three values."""
    by_return: bool = True
    """Whether to select structures by their ensemble weight and rank, relative to their cost. If
    false, structures are selected uniformly."""

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Propose the untried portfolio pipelines, then fill the step by searching."""
        budget = history.allowance
        prefetch_count = budget.slot_count // SLOTS_PER_PREFETCHED_TRIAL
        count = budget.room(max(1, prefetch_count) if budget.unit == "time" else self.population)
        proposals: dict[str, Proposal] = {}
        for pipeline in self._list_untried_portfolio(history)[:count]:
            options = self._build_options(history, pipeline)
            proposals[pipeline.key] = Proposal(pipeline, "portfolio", options)
        if len(proposals) < count:
            self._add_search_proposals(history, rng, count, proposals)
        limit = UNLIMITED_CONCURRENCY if budget.unit == "time" else None
        return build_generation(proposals, prefetch_count=prefetch_count, max_concurrency=limit)

    def _list_untried_portfolio(self, history: History) -> list[Pipeline]:
        """Return the untried portfolio, without learners that repeatedly failed or were pruned.

        A learner with at least one complete trial is never excluded.
        """
        if not self.portfolio:
            return []
        records = history.archive.by_structure.values()
        counts = Counter[str]()
        for record in records:
            counts[record.learner] += record.trial_count
        excluded = {name for name, count in counts.items() if count >= MIN_TRIALS_BEFORE_PRUNING}
        excluded -= {record.learner for record in records if record.best_trials}
        untried = [p for p in history.space.portfolio if p.key not in history.by_key]
        return [pipeline for pipeline in untried if pipeline.nodes[-1].operator not in excluded]

    def _add_search_proposals(
        self, history: History, rng: Generator, count: int, proposals: dict[str, Proposal]
    ) -> None:
        """Add variations of archived trials to `proposals` until it has `count` entries."""
        utilities = self._compute_utilities(history)
        tunable = [pair for pair in utilities if pair[0].best_trials[0].pipeline.values]
        evolution_probabilities = self._compute_probabilities(utilities, history, tuning=False)
        tuning_probabilities = self._compute_probabilities(tunable, history, tuning=True)
        suggestion_count = 0

        def select_donor() -> Pipeline:
            return utilities[rng.integers(len(utilities))][0].best_trials[0].pipeline

        def sample_proposal(attempt: int) -> Proposal:
            nonlocal suggestion_count
            use_evolution = rng.random() < self.evolution_rate
            candidates = utilities if use_evolution else tunable
            probabilities = evolution_probabilities if use_evolution else tuning_probabilities
            if not candidates or attempt >= MAX_VARIATION_ATTEMPTS:
                return self._sample_random_proposal(history, rng, attempt)
            record = candidates[rng.choice(len(candidates), p=probabilities)][0]
            rank = min(rng.geometric(BEST_PARENT_PROBABILITY), len(record.best_trials))
            parent = record.best_trials[rank - 1]
            planned = [proposal.pipeline for proposal in proposals.values()]
            if use_evolution:
                proposal = _DEFAULT_VARIATION.make_offspring(
                    parent.pipeline, select_donor, history.space, rng
                )
            elif suggestion_count < MAX_SUGGESTIONS_PER_STEP and (
                step := self._suggest_values(history, rng, record, planned)
            ):
                [proposal], suggestion_count = step.proposals, suggestion_count + 1
            else:
                proposal = Proposal(_perturb_pipeline(parent.pipeline, history, rng), "nudge")
            options = self._build_options(history, proposal.pipeline, parent)
            # The pruning thresholds come from trials on all rows, so a Hyperband proposal on a
            # fraction of the rows takes only the time limit.
            subset_options = proposal.options and replace(proposal.options, seconds=options.seconds)
            return replace(proposal, options=subset_options or options)

        fill_proposals(history, sample_proposal, count, proposals)

    def _suggest_values(
        self, history: History, rng: Generator, record: StructureRecord, planned: list[Pipeline]
    ) -> Step | None:
        """Return a step with one suggestion with probability `bo_rate`, and otherwise None.

        During the start-up trials of a structure it is always None, because the sampler would
        suggest random values, and a perturbation does better than those.
        """
        template = record.best_trials[0].pipeline
        startup_count = self.get_startup_count(len(template.values))
        if record.trial_count < startup_count or rng.random() >= self.bo_rate:
            return None
        return _tune_once(history, rng, sampling=self, like=template, planned=planned)

    def _sample_random_proposal(self, history: History, rng: Generator, attempt: int) -> Proposal:
        """Propose a perturbed portfolio pipeline, or a random chain that grows with `attempt`.

        This is the fallback while there is no parent, as when there are more slots than portfolio
        pipelines or the space has no portfolio, and when variation finds nothing new.
        """
        space = history.space
        if self.portfolio and space.portfolio and attempt < MAX_VARIATION_ATTEMPTS:
            parent = space.portfolio[int(rng.integers(len(space.portfolio)))]
            pipeline = _perturb_pipeline(parent, history, rng)
        else:
            max_length = min(1 + attempt // ATTEMPTS_PER_CHAIN_LENGTH, MAX_RANDOM_OPERATORS)
            pipeline = space.sample_pipeline(rng, max_length)
        return Proposal(pipeline, "random", self._build_options(history, pipeline))

    def _compute_utilities(self, history: History) -> list[tuple[StructureRecord, float]]:
        """Return ``(record, utility)`` for each structure among the ensemble candidates.

        ``utility = ensemble_weight + TOP_RANK_UTILITY / rank**RANK_EXPONENT``, where the weight is
        summed over the structure's trials, and the structure with the lowest loss has rank 1.
        """
        candidates = history.archive.candidates
        weights = history.get_ensemble_weights(candidates) if self.ensemble and candidates else {}
        utilities: dict[str, float] = {}
        for trial in candidates:
            structure = trial.pipeline.structure
            rank = len(utilities) + 1
            utilities.setdefault(structure, TOP_RANK_UTILITY / rank**RANK_EXPONENT)
            utilities[structure] += weights.get(trial.number, 0.0)
        return [(history.archive.by_structure[key], utility) for key, utility in utilities.items()]

    def _compute_probabilities(
        self, utilities: list[tuple[StructureRecord, float]], history: History, *, tuning: bool
    ) -> np.ndarray | None:
        """Return the selection probability of each structure, or None for a uniform choice.

        For `tuning`, it is proportional to ``utility / cost``, where `cost` estimates that of the
        next improvement: the total of the best trial and of all trials since. For evolution, it is
        proportional to ``utility / sqrt(cost)`` with the best trial's cost alone, because the cost
        of a parent predicts that of its offspring less well. Without a time budget, `cost` counts
        trials. A structure whose best trial would not fit in the remaining time is rarely chosen.
        """
        if not (utilities and self.by_return):
            return None
        budget, weights = history.allowance, []
        for record, utility in utilities:
            later_costs = record.costs_since_improvement if tuning else []
            costs = [record.best_trials[0].cost, *later_costs]
            total_seconds = sum(costs) + len(costs) * OVERHEAD_SECONDS
            cost = len(costs) if budget.time_limit_seconds is None else total_seconds
            penalty = TOO_SLOW_PENALTY if costs[0] > budget.remaining_seconds else 1
            weights.append(utility / (cost if tuning else cost**0.5) / penalty)
        return np.array(weights) / sum(weights)

    def _build_options(
        self, history: History, pipeline: Pipeline, parent: Trial | None = None
    ) -> EvaluationOptions:
        """Return the time limits and, with `racing`, the pruning thresholds for `pipeline`."""
        budget = history.allowance
        budget_seconds = budget.time_limit_seconds
        max_seconds = EVAL_TIMEOUT_FRACTION * budget.eval_timeout
        if budget_seconds is not None and history.best is not None:
            available_seconds = REMAINING_TIME_FRACTION * budget.remaining_seconds
            max_seconds = min(max_seconds, self.longest_share * budget_seconds, available_seconds)
            if parent:
                min_seconds = MIN_OFFSPRING_TIME_FRACTION * budget_seconds
                offspring_seconds = max(MAX_PARENT_COST_RATIO * parent.cost, min_seconds)
                max_seconds = min(max_seconds, offspring_seconds)
        options = EvaluationOptions(seconds=max(max_seconds, MIN_TIME_LIMIT_SECONDS))
        if not (self.racing and history.best):
            return options
        best_means, scale, noise = _compute_margins(history)
        base = best_means + PRUNING_MARGIN * scale
        options = replace(options, bar=_compute_thresholds(history, pipeline, base, noise))
        if budget_seconds is None or MAX_TRAILING_TIME_FRACTION * budget_seconds > max_seconds:
            return options
        trailing_seconds = MAX_TRAILING_TIME_FRACTION * budget_seconds
        trailing_thresholds = (best_means + TRAILING_MARGIN * scale).tolist()
        return replace(options, pace=trailing_thresholds, trailing_seconds=trailing_seconds)


def _compute_thresholds(
    history: History, pipeline: Pipeline, base: np.ndarray, noise: np.ndarray
) -> list[float]:
    """Return the pruning thresholds of `pipeline`: ``base + PRUNING_NOISE_FACTOR * noise``.

    Once its structure has `MIN_TRIALS_BEFORE_PRUNING` trials, the threshold is at most
    ``worst_means + STRUCTURE_NOISE_FACTOR * noise``, where `worst_means` are the highest running
    means of the structure's best trials. `noise` decreases as more rows are scored. `base` is above
    the best trial's running means, because a slightly worse model can still improve an ensemble.
    """
    thresholds = base + PRUNING_NOISE_FACTOR * noise
    record = history.archive.by_structure.get(pipeline.structure)
    if record and record.trial_count >= MIN_TRIALS_BEFORE_PRUNING and record.best_trials:
        worst_means = np.max([trial.running_means for trial in record.best_trials], axis=0)
        thresholds = np.minimum(thresholds, worst_means + STRUCTURE_NOISE_FACTOR * noise)
    return thresholds.tolist()


def _compute_margins(history: History) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the best trial's running means, the loss scale, and the noise of each mean.

    The scale is the distance from the best loss to a perfect one. The noise after k folds is
    ``scale / sqrt(k * history.validation_row_count)``.
    """
    means = np.array(history.top_trials[0].running_means)
    # A loss in (-1, 0) is a negated score such as accuracy, whose perfect value is 1.
    scale = 1 + means[-1] if -1 < means[-1] < 0 else abs(means[-1])
    row_counts = history.validation_row_count * np.arange(1, len(means) + 1)
    return means, scale, scale / np.sqrt(row_counts)


def _perturb_pipeline(parent: Pipeline, history: History, rng: Generator) -> Pipeline:
    """Return `parent` with about `MEAN_PERTURBED_COUNT` random hyperparameter values perturbed."""
    parameters, values = history.space.get_parameters(parent), parent.values
    # The probability stays below 1, so that a pipeline with few values can keep some of them.
    probability = MEAN_PERTURBED_COUNT / max(len(parameters), MEAN_PERTURBED_COUNT + 1)
    names = [name for name in parameters if rng.random() < probability]
    return parent.with_values({n: perturb_value(parameters[n], values[n], rng) for n in names})
