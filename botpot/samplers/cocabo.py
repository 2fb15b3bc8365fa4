"""CoCaBO (Ru et al., ICML 2020), for numeric parameters that all categories share."""

import numpy as np
from numpy.random import Generator

from botpot.samplers import kernels
from botpot.samplers.acquisition import make_negative_lcb, select_next_point
from botpot.samplers.bandit import Exp3, replay_trials
from botpot.samplers.base import Sampler, validate_integer
from botpot.samplers.observations import Observations, standardise_losses
from botpot.samplers.trust_region import SearchRegion

KAPPA = 2.0
"""The numeric parameters minimise the lower confidence bound ``mean - KAPPA * std``."""
HORIZON_FRACTION = 2 / 3
"""The fraction of `n_trials` that the bandits' exploration rate is tuned for."""


class CoCaBOSampler(Sampler):
    """CoCaBO: bandits for the categorical parameters and a Gaussian process for the numeric ones.

    Use it when all categories share the same numeric parameters. One EXP3 bandit per categorical
    parameter selects its value. Given those values, the numeric parameters minimise the lower
    confidence bound ``mean - 2 * std`` of a Gaussian process fitted to all parameters.

    Parameters
    ----------
    seed
        The random seed. None draws one from the operating system.
    n_startup_trials
        Trials are sampled at random until this many have finished.
    n_trials
        The expected number of trials in the study, which sets the bandits' exploration rate. It
        does not stop the study.
    batch_size
        The number of consecutive trials whose categorical values are drawn together by EXP3.M, the
        multi-play form of EXP3.
    mix
        The weight of the product term in the kernel ``(1 - mix) * (kx + kh) / 2 + mix * kx * kh``,
        or None to fit it. kx is a Matérn-5/2 kernel on the numeric parameters, and kh is the
        fraction of equal categorical values.

    Raises
    ------
    ValueError
        If `n_startup_trials` is not an integer of at least 0, `n_trials` or `batch_size` is not an
        integer of at least 1, or `mix` is outside [0, 1].

    References
    ----------
    Ru et al., ICML 2020.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        n_startup_trials: int = 10,
        n_trials: int = 100,
        batch_size: int = 1,
        mix: float | None = 0.5,
    ) -> None:
        super().__init__(seed=seed, n_startup_trials=n_startup_trials)
        self._n_trials = validate_integer(minimum=1, n_trials=n_trials)
        self._batch_size = validate_integer(minimum=1, batch_size=batch_size)
        self._mix = kernels.validate_mix(mix)

    def _propose_point(self, observations: Observations, rng: Generator) -> np.ndarray:
        space, y = observations.space, standardise_losses(observations.losses)
        batch_index, offset = divmod(observations.trial_index, self._batch_size)
        # The trials of a batch replay only earlier batches and use the same generator, so they draw
        # the same list of arms. Each trial takes the arm at its offset.
        earlier = slice(max(1, batch_index * self._batch_size))
        n_rounds = HORIZON_FRACTION * self._n_trials / self._batch_size
        choices = {}
        for column in space.categorical_columns:
            bandit = Exp3(space.n_choices[column], n_rounds, self._batch_size)
            played_arms = observations.points[earlier, column]
            replay_trials(played_arms, y[earlier], self._n_startup_trials, bandit)
            # The 0 only distinguishes this key from the shorter ones that `Sampler` uses.
            batch_rng = self._make_rng(batch_index, column, 0)
            choices[column] = bandit.sample_arms(batch_rng, self._batch_size)[offset]
        gp = observations.fit_gp(kernels.build_mixed_kernel(space, kernels.Overlap, self._mix), y)
        region = SearchRegion(space, choices)
        return select_next_point(make_negative_lcb(gp, KAPPA), observations, region, rng)
