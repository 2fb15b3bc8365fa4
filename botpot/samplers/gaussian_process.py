"""Gaussian process (GP) regression with maximum a posteriori (MAP) hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from botpot.samplers.kernels import Kernel

MAX_POINTS = 450
"""Maximum number of observations, and of pending points, to condition on. The cost is cubic."""
MAX_FIT_POINTS = 128
"""Maximum number of observations that the hyperparameters are fitted on."""
_LBFGS_OPTIONS = {"maxfun": 25, "ftol": 1e-4}
"""The stopping criteria of L-BFGS-B when fitting the hyperparameters."""
MAX_PRIOR_DEVIATIONS = 4
"""Hyperparameters are bounded at this many standard deviations from their prior means."""
MIN_NOISE_VARIANCE = 1e-6
"""Jitter that keeps covariance matrices positive definite."""
_VARIANCE_PRIOR = np.array([[0.0, 1.0], [-5.0, 2.5]])
"""Normal priors (mean, std) of the log signal and log noise variances, for a standardised `y`."""


@dataclass(frozen=True, kw_only=True)
class GaussianProcess:
    """A GP with a constant prior mean, conditioned on the features `X` and the targets `y`.

    The covariance of the targets is ``signal_variance * kernel(theta, X, X) + noise_variance * I``.
    L denotes its lower Cholesky factor.
    """

    kernel: Kernel
    theta: np.ndarray
    """The hyperparameters of `kernel`."""
    signal_variance: float
    noise_variance: float
    X: np.ndarray
    y: np.ndarray
    prior_mean: float = 0.0

    @classmethod
    def fit(cls, kernel: Kernel, X: np.ndarray, y: np.ndarray) -> Self:
        """Return a GP with MAP hyperparameters. The priors assume that ``y.std()`` is about 1.

        Above `MAX_POINTS` observations, it uses the lowest `y`, the latest observations and an
        evenly spaced sample, each a third of `MAX_POINTS`.
        """
        if len(y) > MAX_POINTS:
            size, indices = MAX_POINTS // 3, np.arange(len(y))
            best, latest = np.argsort(y)[:size], indices[-size:]
            subset = np.unique([best, latest, _sample_evenly(indices, size)])
            X, y = X[subset], y[subset]
        fit_indices = _sample_evenly(np.argsort(y, kind="stable"), MAX_FIT_POINTS)
        X_fit, y_fit = X[fit_indices], y[fit_indices] - y.mean()
        # The optimiser works on z = (parameters - loc) / scale, whose prior is standard normal.
        loc, scale = np.vstack([kernel.prior, _VARIANCE_PRIOR]).T

        def compute_objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the negative log posterior and its gradient."""
            value, gradient = compute_negative_log_likelihood(kernel, loc + scale * z, X_fit, y_fit)
            return value + z @ z / 2, gradient * scale + z

        bounds = [(-MAX_PRIOR_DEVIATIONS, MAX_PRIOR_DEVIATIONS)] * len(loc)
        z = minimize_bounded(compute_objective, np.zeros(len(loc)), bounds, _LBFGS_OPTIONS)
        parameters = loc + scale * z
        signal_variance, noise_variance = np.exp(parameters[-2:])
        return cls(
            kernel=kernel,
            theta=parameters[:-2],
            signal_variance=signal_variance,
            noise_variance=noise_variance + MIN_NOISE_VARIANCE,
            X=X,
            y=y,
            prior_mean=y.mean(),
        )

    def condition_on_pending(self, X: np.ndarray) -> Self:
        """Return the GP conditioned on its own predictions at `X` (the kriging believer).

        The posterior mean is unchanged, and the variance near `X` decreases.
        """
        if not len(X):
            return self
        X = X[-MAX_POINTS:]
        return replace(self, X=np.vstack([self.X, X]), y=np.append(self.y, self.predict(X)[0]))

    def predict(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation at `X`, excluding observation noise."""
        mean, V = self._compute_posterior(X)
        return mean, np.sqrt(np.maximum(self.signal_variance - (V**2).sum(axis=0), 1e-12))

    def sample_posterior(self, X: np.ndarray, rng: Generator) -> np.ndarray:
        """Return the values at `X` of one function sampled from the posterior."""
        mean, V = self._compute_posterior(X)
        covariance = self._compute_covariance(X, X) - V.T @ V
        L = _compute_cholesky(covariance, MIN_NOISE_VARIANCE * self.signal_variance)
        return mean + L @ rng.normal(size=len(X))

    def _compute_posterior(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean at `X`, and ``V = inv(L) @ cov(self.X, X)``.

        The posterior covariance is ``cov(X, X) - V.T @ V``.
        """
        V = self._inverse_cholesky @ self._compute_covariance(self.X, X)
        return self.prior_mean + self._whitened_y @ V, V

    def _compute_covariance(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return self.signal_variance * self.kernel(self.theta, A, B)[0]

    @cached_property
    def _inverse_cholesky(self) -> np.ndarray:
        L = _compute_cholesky(self._compute_covariance(self.X, self.X), self.noise_variance)
        return lapack.dtrtri(L, lower=1)[0]

    @cached_property
    def _whitened_y(self) -> np.ndarray:
        return self._inverse_cholesky @ (self.y - self.prior_mean)


def compute_negative_log_likelihood(
    kernel: Kernel, parameters: np.ndarray, X: np.ndarray, y: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the negative log marginal likelihood of a zero-mean GP, and its gradient.

    `parameters` is the kernel's `theta`, followed by the log signal and log noise variances.
    """
    K, pullback = kernel(parameters[:-2], X, X)
    signal_variance, noise_variance = np.exp(parameters[-2:])
    L = _compute_cholesky(signal_variance * K, noise_variance + MIN_NOISE_VARIANCE)
    L_inverse = lapack.dtrtri(L, lower=1)[0]
    precision = L_inverse.T @ L_inverse
    alpha = precision @ y
    # W is the gradient of the value with respect to the covariance matrix.
    W = (precision - np.outer(alpha, alpha)) / 2
    value = y @ alpha / 2 + np.log(L.diagonal()).sum() + len(y) * np.log(2 * np.pi) / 2
    variance_gradients = [signal_variance * np.vdot(W, K), noise_variance * W.trace()]
    return value, np.append(signal_variance * pullback(W), variance_gradients)


def minimize_bounded(func: Callable[..., Any], x0: np.ndarray, bounds: Any, options: Any) -> Any:
    """Minimise `func`, which returns a value and a gradient, by L-BFGS-B. Return the point."""
    return minimize(func, x0, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def _compute_cholesky(covariance: np.ndarray, jitter: float) -> np.ndarray:
    """Return the lower Cholesky factor of ``covariance + jitter * I``, overwriting `covariance`."""
    covariance[np.diag_indices_from(covariance)] += jitter
    return cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)


def _sample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    return indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)]
