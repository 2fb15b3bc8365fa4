"""Bandit-BO (Nguyen et al., AAAI 2020), for numeric parameters that are specific to a category."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np
from numpy.random import Generator

from botpot.samplers import acquisition, kernels
from botpot.samplers.bandit import Exp3, replay_trials
from botpot.samplers.base import Sampler, validate_integer
from botpot.samplers.gaussian_process import GaussianProcess
from botpot.samplers.observations import Observations, standardise_losses
from botpot.samplers.trust_region import SearchRegion

RANDOM_POINTS_PER_ARM = 2
"""Number of random trials that every arm gets before any GP is used."""
MAX_DEFAULT_ARMS = 8
"""Maximum number of arms from combining categorical parameters when `arms` is None."""


class BanditBOSampler(Sampler):
    """Bandit-BO: one Gaussian process (GP) per combination of categorical values.

    Use it when the numeric parameters, or their best values, depend on a categorical parameter.
    An *arm* is one combination of values of the parameters named in `arms`. Each arm starts with
    two random trials. Other categorical parameters are one-hot encoded in each arm's GP.

    Parameters
    ----------
    seed
        The random seed. None draws one from the operating system.
    n_startup_trials
        Trials are sampled at random from the whole space until this many have finished.
    arms
        The names of the categorical parameters that define the arms. Every complete trial must have
        them. By default, parameters are added while there are at most eight arms, starting with
        those that other parameters are conditional on. The first is added whatever its size.
    policy
        "thompson" samples a function from each arm's GP, and suggests the best point of all
        samples. "exp3" selects the arm with an EXP3 bandit, and the point by expected improvement.
    n_trials
        The expected number of trials in the study, which sets the exploration rate of the "exp3"
        policy. It does not stop the study.

    Raises
    ------
    ValueError
        If `n_startup_trials` is not an integer of at least 0, `n_trials` is not an integer of at
        least 1, or `policy` is unknown. An invalid name in `arms` raises it during sampling.

    References
    ----------
    Nguyen et al., AAAI 2020.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        n_startup_trials: int = 0,
        arms: Sequence[str] | None = None,
        policy: Literal["thompson", "exp3"] = "thompson",
        n_trials: int = 100,
    ) -> None:
        super().__init__(seed=seed, n_startup_trials=n_startup_trials)
        if policy not in ("thompson", "exp3"):
            raise ValueError(f'policy must be "thompson" or "exp3", not {policy!r}')
        self._arm_names = [arms] if isinstance(arms, str) else arms
        self._policy = policy
        self._n_trials = validate_integer(minimum=1, n_trials=n_trials)

    def _propose_point(self, observations: Observations, rng: Generator) -> np.ndarray:
        space, y = observations.space, standardise_losses(observations.losses)
        columns = self._select_arm_columns(observations)
        arms = list(product(*(range(space.n_choices[column]) for column in columns)))
        regions = [SearchRegion(space, dict(zip(columns, arm, strict=True))) for arm in arms]
        # Each mask has the shape (n_arms, n_trials), and marks the trials that belong to each arm.
        finished_mask, pending_mask = (
            np.array([(points[:, columns] == arm).all(axis=1) for arm in arms])
            for points in (observations.points, observations.pending_points)
        )
        counts = finished_mask.sum(axis=1) + pending_mask.sum(axis=1)
        if counts.min() < RANDOM_POINTS_PER_ARM:
            return regions[rng.choice(np.flatnonzero(counts == counts.min()))].sample_point(rng)

        def fit_arm(arm: int) -> tuple[Observations, GaussianProcess]:
            mask, pending = finished_mask[arm], observations.pending_points[pending_mask[arm]]
            arm_trials = replace(observations.select_trials(mask), pending_points=pending)
            return arm_trials, arm_trials.fit_gp(kernels.build_one_hot_kernel(space), y[mask])

        observed_arms = np.flatnonzero(finished_mask.any(axis=1)).tolist()
        if not observed_arms:
            return SearchRegion(space).sample_point(rng)
        if self._policy == "exp3":
            played_arms = np.where(finished_mask.any(axis=0), finished_mask.argmax(axis=0), np.nan)
            bandit = Exp3(len(arms), self._n_trials)
            replay_trials(played_arms, y, RANDOM_POINTS_PER_ARM * len(arms), bandit)
            [arm] = bandit.sample_arms(rng) if len(arms) > 1 else [0]
            if arm not in observed_arms:
                return regions[arm].sample_point(rng)
            arm_trials, gp = fit_arm(arm)
            log_ei = acquisition.make_log_ei(gp)
            return acquisition.select_next_point(log_ei, arm_trials, regions[arm], rng)

        def sample_optimum(arm: int) -> tuple[float, np.ndarray]:
            """Return the best negated loss of one posterior sample of `arm`, and its point."""
            trials, gp = fit_arm(arm)
            points = acquisition.sample_candidates(regions[arm], trials.get_best_points(rng), rng)
            score = acquisition.penalise_duplicates(lambda X: -gp.sample_posterior(X, rng), trials)
            values = score(points)
            return values.max(), points[values.argmax()]

        return max(map(sample_optimum, observed_arms), key=lambda optimum: optimum[0])[1]

    def _select_arm_columns(self, observations: Observations) -> list[int]:
        """Return the columns of the categorical parameters that define the arms."""
        space = observations.space
        always_active = ~np.isnan(observations.points[np.isfinite(observations.losses)]).any(axis=0)
        column_by_name = {space.names[i]: i for i in space.categorical_columns if always_active[i]}
        if self._arm_names is not None:
            if invalid_names := [name for name in self._arm_names if name not in column_by_name]:
                raise ValueError(
                    "arms must name categorical parameters that every complete trial has,"
                    f" not {invalid_names[0]!r}; valid names: {list(column_by_name)}"
                )
            return [column_by_name[name] for name in self._arm_names]
        parents = {condition.parent for condition in observations.conditions}
        columns = sorted(column_by_name.values(), key=lambda column: column not in parents)
        n_columns = (np.cumprod(space.n_choices[columns], dtype=float) <= MAX_DEFAULT_ARMS).sum()
        return columns[: max(1, n_columns)]
