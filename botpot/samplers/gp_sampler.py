"""Standard Bayesian optimisation with a Gaussian process."""

import numpy as np
from numpy.random import Generator

from botpot.samplers import kernels
from botpot.samplers.acquisition import make_log_ei, select_next_point
from botpot.samplers.base import Sampler
from botpot.samplers.observations import Observations
from botpot.samplers.trust_region import SearchRegion


class GPSampler(Sampler):
    """Expected improvement under one Gaussian process with a Matérn-5/2 kernel.

    Use it for spaces with few parameters. Categorical parameters are one-hot encoded, and each
    parameter has its own length scale.

    Parameters
    ----------
    seed
        The random seed. None draws one from the operating system.
    n_startup_trials
        Trials are sampled at random until this many have finished.

    Raises
    ------
    ValueError
        If `n_startup_trials` is not an integer of at least 0.
    """

    def _propose_point(self, observations: Observations, rng: Generator) -> np.ndarray:
        gp = observations.fit_gp(kernels.build_one_hot_kernel(observations.space))
        region = SearchRegion(observations.space)
        return select_next_point(make_log_ei(gp), observations, region, rng)
