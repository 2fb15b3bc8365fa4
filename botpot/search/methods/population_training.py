"""Population-based training (PBT), which learns a schedule of one learner's hyperparameters.

The members of a population train in parallel. After each interval, the worst are replaced by
copies of the best, which continue with other settings. A member's trained state is identified by
its pipeline and schedule, so copying a member means extending that schedule.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, Self

from numpy.random import Generator
from pydantic import Field, model_validator

from botpot.evaluation.result import EvaluationOptions
from botpot.exceptions import InputError
from botpot.pipelines import schedules
from botpot.pipelines.graph import Pipeline, Values
from botpot.pipelines.learners.scheduled import ScheduledEstimator
from botpot.pipelines.operator import Choice, Operator, Parameter, round_value, sample_value
from botpot.pipelines.space import Space
from botpot.samplers import pb2
from botpot.search.deduplication import build_generation, fill_proposals
from botpot.search.distributions import get_distribution
from botpot.search.history import History
from botpot.search.method import Method
from botpot.search.records import Finished, Proposal, Step, Trial
from botpot.search.termination import is_improvement

RESAMPLE_PROBABILITY = 0.25
"""Probability that PBT resamples a hyperparameter instead of scaling it."""
PERTURBATION_FACTORS = (0.8, 1.2)
MAX_PB2_TRIALS = 400
"""Number of latest trials to which PB2 fits its Gaussian process."""


class PBT(Method):
    """PBT (Jaderberg et al., 2017), which perturbs the settings of each copy at random."""

    SOURCE: ClassVar[str] = "nudge"
    """The `Proposal.source` of a copy."""

    learner: str = "LightGBM"
    """The learner to train: ``"LightGBM"`` or ``"Network"``. The search space must contain it."""
    interval: int | None = Field(default=None, ge=1)
    """The number of training rounds between comparisons of the members. The default is 20 for
    LightGBM and 100 for Network."""
    intervals: int = Field(default=50, ge=1, le=500)
    """The maximum number of intervals of one population. A new random population then starts."""
    early_stop: int = Field(default=3, ge=1)
    """Start a new random population after this many consecutive intervals without improvement."""
    replaced: float = Field(default=0.25, ge=0, le=0.5)
    """The fraction of the population that is replaced after each interval. Each of these worst
    members becomes a copy of one in the equally large best fraction. With 0, no settings change."""

    @model_validator(mode="after")
    def _reject_pruning(self) -> Self:
        if self.racing or self.threshold_stopping or self.selection_stopping:
            raise ValueError(
                "racing, threshold_stopping and selection_stopping must be unset, because they"
                " would prune every new population"
            )
        return self

    def check(self, space: Space) -> None:
        """Raise `InputError` unless `space` has `learner` and leaves its schedule to PBT."""
        if conflicts := self._get_operator(space).parameters.keys() & {"rounds", "schedule"}:
            raise InputError(
                f"{self.learner}.{min(conflicts)} has a range, but must be left unset because"
                " population-based training sets it"
            )

    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Plan the next interval of every member, or start a new population."""
        members = _list_members(history)
        if not members:
            return self._start_population(history, rng)
        # `stale` counts the consecutive intervals in which the population's `best` did not improve.
        best_loss, stale = history.state.get("best", math.inf), history.state.get("stale", 0) + 1
        if is_improvement(loss := members[0].loss_or_inf, best_loss):
            best_loss, stale = loss, 0
        interval_count = len(schedules.get_phases(members[0].pipeline))
        if stale >= self.early_stop or interval_count >= self.intervals:
            return self._start_population(history, rng)

        replaced_count = math.ceil(self.replaced * self.population)
        survivors = members[: self.population - replaced_count]
        top_count = min(max(1, replaced_count), len(members))
        copies = [members[rng.integers(top_count)] for _ in range(self.population - len(survivors))]
        new_settings: list[Values] = [{} for _ in survivors]
        new_settings += self._propose_settings(history, rng, survivors, copies)
        sources = ["continued"] * len(survivors) + [self.SOURCE] * len(copies)
        rounds = self._get_interval(history.space)
        proposals: dict[str, Proposal] = {}
        for member, settings, source in zip(survivors + copies, new_settings, sources, strict=True):
            pipeline = schedules.extend_schedule(member.pipeline, settings, rounds)
            proposals.setdefault(pipeline.key, _make_proposal(history, pipeline, source))
        return Step(
            kind="generation",
            proposals=list(proposals.values())[: history.allowance.room(len(proposals))],
            state={"best": best_loss, "stale": stale},
            population=list(dict.fromkeys(member.key for member in survivors + copies)),
        )

    def _propose_settings(
        self, history: History, rng: Generator, survivors: list[Trial], copies: list[Trial]
    ) -> list[Values]:
        """Return the settings of each of `copies` for the next interval: PBT's explore step."""
        parameters = self._get_schedulable_parameters(history.space)
        return [
            {name: _perturb_setting(p, settings[name], rng) for name, p in parameters.items()}
            for settings in (schedules.get_settings(member.pipeline) for member in copies)
        ]

    def _start_population(self, history: History, rng: Generator) -> Step | Finished:
        space = history.space

        def sample_member(_attempt: int) -> Proposal:
            pipeline = space.sample_chain(rng, space.min_size, self._get_operator(space))
            pipeline = schedules.start_schedule(pipeline, self._get_interval(space))
            return _make_proposal(history, pipeline, "random")

        count = history.allowance.room(self.population)
        return build_generation(fill_proposals(history, sample_member, count, {}))

    def _get_operator(self, space: Space) -> Operator:
        """Return the operator named `learner`. Raise `InputError` unless it supports schedules."""
        schedulable = {
            operator.name: operator
            for operator in space.learners
            if isinstance(operator.make, type) and issubclass(operator.make, ScheduledEstimator)
        }
        if self.learner not in schedulable:
            valid_names = " or ".join(schedulable) or 'LightGBM or Network, in the "default" space'
            raise InputError(
                f'this space has no learner "{self.learner}" that can follow a schedule;'
                f" set learner to {valid_names}"
            )
        return schedulable[self.learner]

    def _get_interval(self, space: Space) -> int:
        estimator_class: Any = self._get_operator(space).make
        return self.interval or estimator_class.INTERVAL_ROUNDS

    def _get_schedulable_parameters(self, space: Space) -> Mapping[str, Parameter]:
        """Return the hyperparameters that can change during training and have several values."""
        operator: Any = self._get_operator(space)
        return {
            name: parameter
            for name, parameter in operator.parameters.items()
            if name in operator.make.SCHEDULABLE_PARAMETERS and len(parameter.grid) > 1
        }


class PB2(PBT):
    """PB2 (Parker-Holder et al., 2020), which chooses the settings of each copy by BO.

    Numeric settings maximise the upper confidence bound of a time-varying Gaussian process of the
    improvement in loss. Categorical settings are random.
    """

    SOURCE = "bo"
    USES_BANDITS: ClassVar[bool] = False
    """Whether bandits choose the categorical settings."""

    def _propose_settings(
        self, history: History, rng: Generator, survivors: list[Trial], copies: list[Trial]
    ) -> list[Values]:
        parameters = self._get_schedulable_parameters(history.space)
        next_interval = pb2.Interval(
            time=len(schedules.get_phases(survivors[0].pipeline)),
            settings=[schedules.get_settings(member.pipeline) for member in survivors],
            losses_before=[member.loss_or_inf for member in survivors + copies],
        )
        suggestions = pb2.suggest_settings(
            {name: get_distribution(parameter) for name, parameter in parameters.items()},
            _build_intervals(history, history.trials[-MAX_PB2_TRIALS:]),
            next_interval,
            rng,
            bandit_rounds=self.intervals if self.USES_BANDITS else None,
        )
        return [
            {name: round_value(parameters[name], value) for name, value in settings.items()}
            for settings in suggestions
        ]


class PB2Mix(PB2):
    """PB2-Mix (Parker-Holder et al., 2021), which extends PB2 to categorical settings.

    The TV.EXP3.M bandit chooses them, and they are inputs of the Gaussian process.
    """

    USES_BANDITS = True


def _make_proposal(history: History, pipeline: Pipeline, source: str) -> Proposal:
    # An evaluation with options is not shared with other runs, so its checkpoint is saved in this
    # run's directory, from which the next interval loads it.
    return Proposal(pipeline, source, EvaluationOptions(seconds=history.allowance.eval_timeout))


def _list_members(history: History) -> list[Trial]:
    """Return the complete trials of the current population, in order of increasing loss.

    If the end of a budget truncated the last step, the parents that it did not continue are
    included. The user's start pipelines are excluded, because they have no schedule.
    """
    generation = history.get_last_generation()
    parents = (schedules.get_parent(trial.pipeline) for trial in generation)
    continued_keys = {parent.key for parent in parents if parent}
    members = [trial for trial in generation if trial.key not in continued_keys]
    complete = [trial for trial in members if trial.loss is not None and trial.source != "start"]
    return sorted(complete, key=lambda trial: trial.sort_key)


def _build_intervals(history: History, trials: Sequence[Trial]) -> list[pb2.Interval]:
    """Return PB2's observations: one interval for each step of `trials` that continued members."""
    intervals = []
    for _, step_trials in groupby(trials, lambda trial: trial.step):
        pairs = [
            (history.by_key[parent.key], trial)
            for trial in step_trials
            if trial.source != "start" and (parent := schedules.get_parent(trial.pipeline))
        ]
        if pairs:
            intervals.append(
                pb2.Interval(
                    time=len(schedules.get_phases(pairs[0][0].pipeline)),
                    settings=[schedules.get_settings(child.pipeline) for _, child in pairs],
                    losses_before=[parent.loss_or_inf for parent, _ in pairs],
                    losses_after=[child.loss_or_inf for _, child in pairs],
                    was_suggested=[child.source != "continued" for _, child in pairs],
                )
            )
    return intervals


def _perturb_setting(parameter: Parameter, value: Any, rng: Generator) -> Any:
    """Resample `value` with `RESAMPLE_PROBABILITY`. Otherwise scale it, or keep a category."""
    if rng.random() < RESAMPLE_PROBABILITY:
        return sample_value(parameter, rng)
    if isinstance(parameter, Choice):
        return value
    factor = PERTURBATION_FACTORS[rng.integers(len(PERTURBATION_FACTORS))]
    return round_value(parameter, value * factor)
