"""The base class of the samplers, which converts a study to arrays and samples start-up trials."""

import math
import threading
import zlib
from abc import abstractmethod
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator, SeedSequence, default_rng
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from botpot.samplers import conditions
from botpot.samplers.observations import Observations
from botpot.samplers.search_space import NormalizedSearchSpace

WITHDRAWN_ATTRIBUTE = "withdrawn"
"""The user attribute of a trial that was never run. Samplers ignore it, even if it failed."""

# On matrices this small, multi-threaded BLAS is 5 to 15 times slower than one thread. The thread
# limit is process-wide, so a lock serialises the threads that set and restore it.
_get_threadpool_controller = cache(ThreadpoolController)
_BLAS_LIMIT_LOCK = threading.Lock()


class Sampler(BaseSampler):
    """Base class of stateless, single-objective Optuna samplers.

    A suggestion depends only on the seed and the study's trials, so a resumed study continues as if
    it had not stopped. Failed, pruned and infinite trials count as the worst. A subclass implements
    `_propose_point`.

    Parameters
    ----------
    seed
        The random seed. None draws one from the operating system.
    n_startup_trials
        Trials are sampled at random until this many have finished and one has a finite value.

    Raises
    ------
    ValueError
        If `n_startup_trials` is not an integer of at least 0.
    """

    def __init__(self, *, seed: int | None = None, n_startup_trials: int = 10) -> None:
        self._seed: Any = SeedSequence(seed).entropy
        self._n_startup_trials = validate_integer(minimum=0, n_startup_trials=n_startup_trials)

    @abstractmethod
    def _propose_point(self, observations: Observations, rng: Generator) -> np.ndarray:
        """Return the next point of `observations.space`.

        It is called only once `n_startup_trials` trials have finished and one has a finite loss.
        """

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return the union of the parameters of all trials.

        Parameters
        ----------
        study
            The study being optimised.
        trial
            The trial being sampled. It is not used.

        Returns
        -------
        dict
            The latest distribution of each parameter, sorted by name. Parameters with only one
            possible value are omitted.

        Raises
        ------
        ValueError
            If `study` has several objectives.
        """
        self._raise_error_if_multi_objective(study)
        distributions: dict[str, BaseDistribution] = {}
        for past_trial in _get_trials(study):
            distributions |= past_trial.distributions
        return {name: dist for name, dist in sorted(distributions.items()) if not dist.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Sample all parameters of `search_space` jointly.

        Parameters
        ----------
        study
            The study being optimised.
        trial
            The trial being sampled.
        search_space
            The result of `infer_relative_search_space`.

        Returns
        -------
        dict
            The suggested value of each parameter. During start-up the values are random.
        """
        if not search_space:
            return {}
        space = NormalizedSearchSpace(search_space)
        observations = _collect_observations(study, trial, space)
        rng = self._make_rng(observations.trial_index)
        losses = observations.losses
        if len(losses) < self._n_startup_trials or not np.isfinite(losses).any():
            return space.sample_params(rng)
        with _BLAS_LIMIT_LOCK, _get_threadpool_controller().limit(limits=1, user_api="blas"):
            return space.decode_point(self._propose_point(observations, rng))

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Sample one parameter at random.

        Optuna calls this for a new parameter, or if a changed range excludes the joint suggestion.

        Parameters
        ----------
        study
            The study being optimised.
        trial
            The trial being sampled.
        param_name
            The name of the parameter.
        param_distribution
            The distribution to sample from.

        Returns
        -------
        object
            The sampled value.

        Raises
        ------
        ValueError
            If `study` has several objectives.
        """
        self._raise_error_if_multi_objective(study)
        if param_distribution.single():
            return _get_single_value(param_distribution)
        space = NormalizedSearchSpace({param_name: param_distribution})
        rng = self._make_rng(trial.number, zlib.crc32(param_name.encode()))
        return space.sample_params(rng)[param_name]

    def _make_rng(self, *spawn_key: int) -> Generator:
        """Return a generator determined by the seed and `spawn_key`.

        Keys of different lengths give independent streams, so callers pad theirs to avoid overlap.
        """
        return default_rng(SeedSequence(self._seed, spawn_key=spawn_key))


def validate_integer(minimum: int, **argument: int) -> int:
    """Return the value of the single keyword `argument` if it is an integer of at least `minimum`.

    Otherwise raise a ValueError that names the keyword.
    """
    [(name, value)] = argument.items()
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return value


def _get_single_value(distribution: Any) -> Any:
    return distribution.to_external_repr(getattr(distribution, "low", 0))


def _get_trials(study: Study) -> list[FrozenTrial]:
    """Return the trials of `study` that were not withdrawn."""
    return [t for t in study.get_trials(deepcopy=False) if WITHDRAWN_ATTRIBUTE not in t.user_attrs]


def _collect_observations(
    study: Study, trial: FrozenTrial, space: NormalizedSearchSpace
) -> Observations:
    """Encode the trials of `study` other than `trial`, negating values that are maximised."""
    trials = _get_trials(study)
    other_trials = [t for t in trials if t.params and t.number != trial.number]
    finished_trials = [t for t in other_trials if t.state.is_finished()]
    pending_params = [t.params for t in other_trials if not t.state.is_finished()]
    sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
    is_complete = np.array([t.state == TrialState.COMPLETE for t in finished_trials], bool)
    points = space.encode_params([t.params for t in finished_trials])
    return Observations(
        space=space,
        # A failed or pruned trial may have ended before it requested all of its parameters.
        conditions=conditions.infer_conditions(space, points[is_complete]),
        points=points,
        losses=np.where(is_complete, [sign * (t.value or 0) for t in finished_trials], math.inf),
        pending_points=space.encode_params(pending_params),
        trial_index=sum(t.number < trial.number for t in trials),
    )
