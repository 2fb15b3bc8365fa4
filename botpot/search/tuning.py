"""One step of Bayesian optimisation (BO): new hyperparameter values for a fixed structure."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

from numpy.random import Generator

from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines.graph import Pipeline, Values
from botpot.search import grid, hyperband
from botpot.search.distributions import Dimension
from botpot.search.history import History
from botpot.search.records import Proposal, Step, Trial
from botpot.search.sampling import SAMPLERS, Sampling
from botpot.search.surrogate import Surrogate

MAX_REJECTED_SUGGESTIONS = 100
"""Consecutive duplicate or invalid suggestions after which a structure is considered exhausted."""

_DEFAULT_SAMPLING = Sampling()

type _Source = AbstractContextManager[Iterator[Values]]
"""A context that provides suggested hyperparameter values."""


def tune(
    history: History,
    rng: Generator,
    *,
    count: int,
    discrete: bool,
    sampling: Sampling = _DEFAULT_SAMPLING,
    like: Pipeline | None = None,
    rivals: int = 1,
    planned: Sequence[Pipeline] = (),
) -> Step | None:
    """Plan a step that proposes new hyperparameter values for one pipeline structure.

    The sampler is given the earlier trials of that structure, whichever step proposed them.

    Parameters
    ----------
    history
        The history passed to `Method.plan`.
    rng
        The random generator passed to `Method.plan`.
    count
        The maximum number of pipelines to propose. Limit it with `history.allowance.room`.
    discrete
        Whether to restrict numeric hyperparameters to their grid points. If False, any value
        between the ends of a grid can be proposed.
    sampling
        The sampler and its options. The default is multivariate TPE.
    like
        A pipeline whose structure is tuned. The default is that of `history.best`.
    rivals
        The number of structures that the caller tunes in alternation. The surrogates of that many
        most recently tuned structures are cached, which affects only speed and memory.
    planned
        Pipelines that the caller has already proposed in this step. The sampler treats those of
        the same structure as running trials.

    Returns
    -------
    Step or None
        A step of kind ``"bo_step"`` with 1 to `count` proposals. None if `count` is 0, no trial
        is complete, the structure has nothing to tune, or no new values are found. Hyperband also
        gives None if `planned` has a pipeline of the same structure.
    """
    if history.best is None or count == 0:
        return None
    tuner = _Tuner(history, like or history.best.pipeline, discrete, sampling, rivals, planned)
    if all(dimension.distribution.single() for dimension in tuner.dimensions.values()):
        return None
    if sampling.sampler == "grid":
        return tuner.plan_grid_step(count)
    if sampling.sampler == "hyperband":
        return tuner.plan_hyperband_step(rng, count)
    return tuner.build_step(tuner.open_sampler(rng, count), count)


@dataclass
class _Tuner:
    """The arguments of one call of `tune`, and the trials of the structure of `template`."""

    history: History
    template: Pipeline
    discrete: bool
    sampling: Sampling
    cache_size: int
    planned: Sequence[Pipeline]

    def __post_init__(self) -> None:
        self.parameters = self.history.space.get_parameters(self.template)
        self.dimensions = {name: Dimension(p, self.discrete) for name, p in self.parameters.items()}
        self.trials = self.history.get_structure_trials(self.template.structure)
        self.bo_trials = [trial for trial in self.trials if trial.source == "bo"]
        self.planned = [p for p in self.planned if p.structure == self.template.structure]

    def plan_grid_step(self, count: int) -> Step | None:
        """Propose the grid points that follow the one proposed last."""
        last_point = self.bo_trials[-1].pipeline.values if self.bo_trials else None
        return self.build_step(nullcontext(grid.iterate_grid(self.parameters, last_point)), count)

    def plan_hyperband_step(self, rng: Generator, count: int) -> Step | None:
        """Fill the current rung with the best trials of the previous one, then with suggestions."""
        if self.planned:
            return None  # The rung is derived from `bo_trials`, which does not include `planned`.
        rung = hyperband.get_current_rung(self.bo_trials)
        count = min(count, rung.remaining_count)
        min_trials = self.sampling.get_startup_count(len(self.dimensions))
        source = self.open_sampler(rng, count, _choose_model_fraction(self.trials, min_trials))
        promoted = [trial.pipeline.values for trial in rung.previous_trials]
        return self.build_step(source, count, rung.row_fraction, promoted)

    def open_sampler(self, rng: Generator, count: int, model_fraction: float = 1.0) -> _Source:
        """Return the suggestions of a sampler that models the trials at `model_fraction`."""
        history, structure = self.history, self.template.structure
        # A custom sampler may count withdrawn trials, so its surrogate is never cached.
        cache_size = self.cache_size if self.sampling.sampler in SAMPLERS else 0
        key = (structure, self.discrete, model_fraction)
        surrogate = _get_surrogate(history, key, self.dimensions, cache_size)
        surrogate.add_trials(history.finished[structure, model_fraction])
        sampler = self.sampling.make_sampler(
            seed=int(rng.integers(2**32)), dimension_count=len(self.dimensions), batch_size=count
        )
        running = [trial.pipeline for trial in self.trials if not trial.is_finished]
        return surrogate.open_suggestions(sampler, [*running, *self.planned])

    def build_step(
        self, source: _Source, count: int, row_fraction: float = 1, promoted: Sequence[Values] = ()
    ) -> Step | None:
        """Propose up to `count` new, valid pipelines from `promoted` and then from `source`."""
        # Model-based suggestions are too expensive to detect exhaustion by sampling duplicates.
        if not (count := min(count, self._count_untried(row_fraction))):
            return None
        space = self.history.space
        options = EvaluationOptions(rows=row_fraction) if row_fraction < 1 else None
        proposals: dict[str, Proposal] = {}
        with source as suggestions:
            rejected_count = 0
            for values in chain(promoted, suggestions):
                pipeline = space.normalize_pipeline(self.template.with_values(values))
                proposal = Proposal(pipeline, "bo", options)
                is_duplicate = proposal.key in self.history.by_key or proposal.key in proposals
                if is_duplicate or not space.allows_pipeline(pipeline):
                    rejected_count += 1
                else:
                    proposals[proposal.key], rejected_count = proposal, 0
                if len(proposals) == count or rejected_count == MAX_REJECTED_SUGGESTIONS:
                    break
        return Step(kind="bo_step", proposals=list(proposals.values())) if proposals else None

    def _count_untried(self, row_fraction: float) -> Any:
        """Return the number of untried points at `row_fraction`, or an upper bound if many."""
        point_count = math.prod(dimension.size for dimension in self.dimensions.values())
        if point_count > 2 * (len(self.trials) + len(self.planned)) + MAX_REJECTED_SUGGESTIONS:
            return point_count
        tried = {*(t.pipeline for t in self.trials if t.rows == row_fraction), *self.planned}
        return point_count - sum(
            all(self.dimensions[name].contains_value(value) for name, value in p.values.items())
            for p in tried
        )


def _choose_model_fraction(trials: Sequence[Trial], min_trials: int) -> float:
    """Return the row fraction whose trials the sampler's model is fitted to.

    As in BOHB, it is the largest fraction with at least `min_trials` finished trials. If there is
    none, it is the fraction with the most.
    """
    fractions = [trial.rows for trial in trials if trial.is_finished] or [1.0]
    return max(set(fractions), key=lambda f: (min(fractions.count(f), min_trials), f))


def _get_surrogate(
    history: History, key: object, dimensions: dict[str, Dimension], cache_size: int
) -> Surrogate:
    """Return the surrogate for `key` from an LRU cache of `cache_size` entries, or a new one."""
    surrogates: dict[object, Surrogate] = history.cache.setdefault("surrogates", {})
    surrogate = surrogates.pop(key, None)
    if surrogate is None or surrogate.needs_rebuild:
        surrogate = Surrogate(dimensions)
    surrogates[key] = surrogate
    while len(surrogates) > cache_size:
        del surrogates[next(iter(surrogates))]
    return surrogate
