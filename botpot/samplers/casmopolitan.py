"""CASMOPOLITAN (Wan et al., ICML 2021), trust-region optimisation for high-dimensional spaces."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from botpot.samplers import acquisition, kernels
from botpot.samplers.base import Sampler, validate_integer
from botpot.samplers.observations import Observations
from botpot.samplers.search_space import NormalizedSearchSpace
from botpot.samplers.trust_region import SearchRegion

# These are side lengths of the trust region, on the scale where each numeric range is [0, 1].
INITIAL_SIDE_LENGTH, MIN_SIDE_LENGTH, MAX_SIDE_LENGTH = 0.8, 2**-7, 1.6
RESIZE_FACTOR = 1.5
"""The factor by which the side length is multiplied to expand, or divided to shrink."""
# These count consecutive trials that do, or do not, improve on the region's best loss.
SUCCESSES_TO_EXPAND, MAX_FAILURES_TO_SHRINK = 3, 40
RADIUS_FACTOR = 0.75
"""The Hamming radius is ``RADIUS_FACTOR * side_length * number of categorical parameters``."""
RESTART_KAPPA = 1.96
"""A restart is centred on the point that minimises ``mean - RESTART_KAPPA * std``."""


@dataclass
class TrustRegionState:
    """The size and restart history of the trust region, derived from the sequence of losses."""

    start_index: int = 0
    """The index of the first trial since the last restart."""
    side_length: float = INITIAL_SIDE_LENGTH
    best_indices: list[int] = field(default_factory=list)
    """The index of the best trial of each earlier region."""

    @classmethod
    def from_losses(
        cls, losses: np.ndarray, n_startup_trials: int, failures_to_shrink: int, min_side: float
    ) -> TrustRegionState:
        """Replay `losses` in trial order, and return the resulting state.

        Parameters
        ----------
        losses
            The losses of the finished trials.
        n_startup_trials
            The number of trials at the start of each region that do not affect its size.
        failures_to_shrink
            The number of consecutive trials without improvement after which the region shrinks.
        min_side
            The side length below which the search restarts.
        """
        # A positive streak counts consecutive successes, and a negative one consecutive failures.
        state, best_loss, streak = cls(), np.inf, 0
        for index, loss in enumerate(losses.tolist()):
            if index >= state.start_index + n_startup_trials:
                streak = max(streak, 0) + 1 if loss < best_loss else min(streak, 0) - 1
            best_loss = min(best_loss, loss)
            if streak in (SUCCESSES_TO_EXPAND, -failures_to_shrink):
                resized = state.side_length * RESIZE_FACTOR ** np.sign(streak)
                state.side_length = min(resized, MAX_SIDE_LENGTH)
                streak = 0
            if state.side_length < min_side:
                best_index = state.start_index + int(losses[state.start_index : index + 1].argmin())
                state = cls(index + 1, INITIAL_SIDE_LENGTH, [*state.best_indices, best_index])
                best_loss = np.inf
        return state

    def build_region(
        self, centre: np.ndarray, space: NormalizedSearchSpace, log_scales: np.ndarray
    ) -> SearchRegion:
        """Return the trust region around the point `centre`.

        `log_scales` holds the logarithm of each numeric parameter's length scale. The sides of the
        box are proportional to the length scales, and their geometric mean is `side_length`.
        """
        relative_scales = np.exp(log_scales - log_scales.sum() / max(1, len(log_scales)))
        half_sides = self.side_length / 2 * relative_scales
        low = np.clip(centre[space.numeric_columns] - half_sides, 0, 1)
        high = np.clip(centre[space.numeric_columns] + half_sides, 0, 1)
        radius = max(1, round(RADIUS_FACTOR * self.side_length * len(space.categorical_columns)))
        return SearchRegion(space, low=low, high=high, centre=centre, hamming_radius=radius)


class CasmopolitanSampler(Sampler):
    """CASMOPOLITAN: expected improvement within a trust region around the best point.

    Use it for spaces with many parameters. The region is a box for the numeric parameters and a
    Hamming ball for the categorical ones. With only numbers, it is a variant of TuRBO.

    The region expands by a factor of 1.5 after three consecutive improvements, and shrinks by that
    factor after several consecutive trials without one. Below a minimum size, the search restarts
    at the minimum of the lower confidence bound of a Gaussian process fitted to the best point of
    each earlier region.

    Parameters
    ----------
    seed
        The random seed. None draws one from the operating system.
    n_startup_trials
        The number of random trials at the start of the study, and in the region after a restart.
    n_trials
        The expected number of trials in the study. The region shrinks after ``n_trials // 10``
        consecutive trials without improvement, clipped to [2, 40]. It does not stop the study.
    mix
        The weight of the product term in the kernel ``(1 - mix) * (kx + kh) / 2 + mix * kx * kh``,
        or None to fit it. kx is a Matérn-5/2 kernel on the numeric parameters. kh is
        ``exp(l * (f - 1))``, where f is the fraction of equal categorical values and l is fitted.

    Raises
    ------
    ValueError
        If `n_startup_trials` is not an integer of at least 0, `n_trials` is not an integer of at
        least 1, or `mix` is outside [0, 1].

    References
    ----------
    Wan et al., ICML 2021.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        n_startup_trials: int = 10,
        n_trials: int = 100,
        mix: float | None = 0.5,
    ) -> None:
        super().__init__(seed=seed, n_startup_trials=n_startup_trials)
        validate_integer(minimum=1, n_trials=n_trials)
        self._failures_to_shrink = min(max(2, n_trials // 10), MAX_FAILURES_TO_SHRINK)
        self._mix = kernels.validate_mix(mix)

    def _propose_point(self, observations: Observations, rng: Generator) -> np.ndarray:
        space = observations.space
        kernel = kernels.build_mixed_kernel(space, kernels.ExponentialOverlap, self._mix)
        # Without numeric parameters, the search restarts when the Hamming radius would round to 0.
        n_numeric, n_categorical = len(space.numeric_columns), len(space.categorical_columns)
        min_side = MIN_SIDE_LENGTH if n_numeric else 0.5 / RADIUS_FACTOR / n_categorical
        # The cap lets a region shrink twice before it restarts.
        min_side = min(min_side, INITIAL_SIDE_LENGTH / 2)
        state = TrustRegionState.from_losses(
            observations.losses, self._n_startup_trials, self._failures_to_shrink, min_side
        )
        local_trials = observations.select_trials(slice(state.start_index, None))
        if len(local_trials.losses) < max(1, self._n_startup_trials):
            optima = observations.select_trials(state.best_indices)
            optima = replace(optima, pending_points=observations.pending_points[:0])
            negative_lcb = acquisition.make_negative_lcb(optima.fit_gp(kernel), RESTART_KAPPA)
            # The generator depends on start_index, so a restart's random trials share one centre.
            # The zeros only distinguish this key from the shorter ones that `Sampler` uses.
            start_rng = self._make_rng(state.start_index, 0, 0)
            full_region = SearchRegion(space)
            centre = acquisition.select_next_point(negative_lcb, optima, full_region, start_rng)
            return state.build_region(centre, space, np.zeros(n_numeric)).sample_point(rng)
        gp = local_trials.fit_gp(kernel)
        centre = local_trials.get_best_points(rng)[0]
        # The first n_numeric elements of theta are the log length scales.
        region = state.build_region(centre, space, gp.theta[:n_numeric])
        # The GP is fitted on local_trials only, but duplicates are checked against all trials.
        log_ei = acquisition.make_log_ei(gp)
        start_points = local_trials.get_best_points(rng)
        point = acquisition.select_next_point(log_ei, observations, region, rng, start_points)
        # If the trust region yields only duplicates, the whole space is searched.
        if acquisition.make_duplicate_check(observations)(observations.to_features(point[None]))[0]:
            return acquisition.select_next_point(log_ei, observations, SearchRegion(space), rng)
        return point
