"""Covariance functions on feature matrices. Each satisfies ``k(x, x) = 1``.

A kernel's hyperparameters, `theta`, are unconstrained: every real value is valid. With the kernel
matrix K it returns a *pullback* (a vector-Jacobian product), which converts a gradient W with
respect to K into the gradient with respect to `theta`. A pullback is valid only if both feature
matrices are the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from botpot.samplers.search_space import NormalizedSearchSpace

KernelResult = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]
"""A kernel matrix and its pullback."""
_DistanceResult = tuple[np.ndarray, Callable[[], np.ndarray]]


class Kernel(ABC):
    """A differentiable covariance function, with a prior on its hyperparameters."""

    @property
    @abstractmethod
    def prior(self) -> np.ndarray:
        """One row per element of `theta`: the mean and standard deviation of its normal prior."""

    @abstractmethod
    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        """Return the kernel matrix between the rows of `A` and of `B`, and its pullback."""


@dataclass(frozen=True, eq=False)
class Matern(Kernel):
    """The Matérn-5/2 kernel on the leading features. `theta` holds the log length scales."""

    scale_indices: np.ndarray
    """For each feature that the kernel uses, the index of its length scale in `theta`."""

    @cached_property
    def prior(self) -> np.ndarray:
        # Distances grow with the square root of the dimension, so the prior length scale does too.
        n_scales = self.scale_indices.max() + 1
        return np.tile([np.log(0.3 * np.sqrt(n_scales)), 1.0], (n_scales, 1))

    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        inverse_scales = np.exp(-theta[self.scale_indices])
        a, b = (X[:, : len(inverse_scales)] * inverse_scales for X in (A, B))
        squared_distances = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
        K, get_derivative = self._evaluate_distances(np.maximum(squared_distances, 0))

        def pullback(W: np.ndarray) -> np.ndarray:
            M = W * get_derivative()
            feature_gradients = 2 * (M.sum(axis=1) @ a**2 - (a * (M @ a)).sum(axis=0))
            return np.bincount(self.scale_indices, feature_gradients)

        return K, pullback

    def _evaluate_distances(self, squared_distances: np.ndarray) -> _DistanceResult:
        """Return the kernel matrix K, and a function for ``-2 * dK / d(squared_distances)``."""
        r = np.sqrt(5 * squared_distances)
        decay = np.exp(-r)
        return (1 + r + 5 / 3 * squared_distances) * decay, lambda: 5 / 3 * (1 + r) * decay


class SquaredExponential(Matern):
    """The kernel ``exp(-d**2 / 2)`` of the scaled distance d, with the `theta` of `Matern`."""

    def _evaluate_distances(self, squared_distances: np.ndarray) -> _DistanceResult:
        K = np.exp(-squared_distances / 2)
        return K, lambda: K


@dataclass(frozen=True)
class Overlap(Kernel):
    """The fraction of categorical parameters whose values are equal. `theta` is empty."""

    one_hot_slice: slice
    """The features that hold the one-hot encoded parameters."""
    n_parameters: int
    """The number of categorical parameters."""

    @property
    def prior(self) -> np.ndarray:
        return np.empty((0, 2))

    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        n_equal = A[:, self.one_hot_slice] @ B[:, self.one_hot_slice].T
        return n_equal / self.n_parameters, lambda _: np.empty(0)


class ExponentialOverlap(Overlap):
    """The kernel ``exp(l * (f - 1))``, where f is the `Overlap`. `theta` holds ``log(l)``."""

    @property
    def prior(self) -> np.ndarray:
        return np.array([[0.5, 1.0]])

    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        exponent = np.exp(theta[0]) * (super().__call__(theta, A, B)[0] - 1)
        K = np.exp(exponent)
        return K, lambda W: np.array([np.vdot(W, K * exponent)])


@dataclass(frozen=True)
class TimeDecay(Kernel):
    """The product ``kernel * (1 - epsilon) ** (|t - t'| / 2)``, where t is the last feature.

    `theta` is that of `kernel`, followed by ``logit(epsilon)``.
    """

    kernel: Kernel

    @property
    def prior(self) -> np.ndarray:
        return np.vstack([self.kernel.prior, [-1.5, 1.5]])

    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        K, pullback = self.kernel(theta[:-1], A, B)
        epsilon, half_lags = expit(theta[-1]), np.abs(A[:, -1:] - B[:, -1]) / 2
        decay = np.exp(half_lags * np.log1p(-epsilon))
        return K * decay, lambda W: np.append(
            pullback(W * decay), -epsilon * np.vdot(W * decay, K * half_lags)
        )


@dataclass(frozen=True)
class Mixed(Kernel):
    """CoCaBO's kernel, ``(1 - mix) * (Kx + Kh) / 2 + mix * Kx * Kh``.

    Kx is the `numeric` kernel and Kh the `categorical` one. `theta` is that of `numeric`, then that
    of `categorical`, then ``logit(mix)`` if `mix` is None.
    """

    numeric: Kernel
    categorical: Kernel
    mix: float | None = 0.5

    @property
    def prior(self) -> np.ndarray:
        mix_prior = [[0.0, 1.5]] * (self.mix is None)
        return np.vstack([self.numeric.prior, self.categorical.prior, *mix_prior])

    def __call__(self, theta: np.ndarray, A: np.ndarray, B: np.ndarray) -> KernelResult:
        offset = len(self.numeric.prior)
        Kx, pullback_x = self.numeric(theta[:offset], A, B)
        end = offset + len(self.categorical.prior)
        Kh, pullback_h = self.categorical(theta[offset:end], A, B)
        mix = expit(theta[-1]) if self.mix is None else self.mix
        mean, product = (Kx + Kh) / 2, Kx * Kh

        def pullback(W: np.ndarray) -> np.ndarray:
            Wx, Wh = (W * ((1 - mix) / 2 + mix * K) for K in (Kh, Kx))
            gradients = [pullback_x(Wx), pullback_h(Wh)]
            if self.mix is None:
                gradients.append(np.array([mix * (1 - mix) * np.vdot(W, product - mean)]))
            return np.concatenate(gradients)

        return (1 - mix) * mean + mix * product, pullback


def build_one_hot_kernel(space: NormalizedSearchSpace) -> Kernel:
    """Return a Matérn kernel on all features of `space`, with one length scale per parameter."""
    return Matern(space.column_by_feature)


def build_mixed_kernel(
    space: NormalizedSearchSpace, overlap_class: type[Overlap], mix: float | None
) -> Kernel:
    """Return a `Mixed` kernel of `Matern` and `overlap_class`.

    If `space` has only numeric or only categorical parameters, return the matching kernel alone.
    """
    n_numeric = len(space.numeric_columns)
    numeric = Matern(np.arange(n_numeric))
    if not space.categorical_columns:
        return numeric
    categorical = overlap_class(slice(n_numeric, None), len(space.categorical_columns))
    return Mixed(numeric, categorical, mix) if n_numeric else categorical


def validate_mix(mix: float | None) -> float | None:
    """Return `mix` if it is None or in [0, 1]. Otherwise raise ValueError."""
    if mix is not None and not 0 <= mix <= 1:
        raise ValueError(f"mix must be between 0 and 1, or None, not {mix!r}")
    return mix
