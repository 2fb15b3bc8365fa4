"""A recursive feature machine (Radhakrishnan et al.): kernel ridge with a learnt metric."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, cholesky
from scipy.linalg.lapack import strtri
from scipy.optimize import minimize
from scipy.special import log_softmax

from botpot.pipelines.arrays import map_batches
from botpot.pipelines.features import Squash
from botpot.pipelines.learners.iterative import IterativeEstimator

MAX_TRAINING_ROWS = 4000
"""A larger training set is subsampled, since the time is cubic in the number of rows."""
MAX_ROTATED_COLUMNS = 200
"""With more columns than this, the metric is diagonal even if `rotate` is true."""
_MAX_BANDWIDTH_ROWS = 300
_MAX_GRADIENT_ROWS = 1000
_BATCH_ROWS = 2048


@dataclass(frozen=True)
class _Fit:
    """The solution of one round."""

    metric: np.ndarray
    """The linear map of the inputs, divided by the bandwidth: a matrix, or only its diagonal."""
    coefficients: np.ndarray
    """The dual coefficients, with a row for each of `KernelMachine.centres_`."""
    intercept: np.ndarray


class KernelMachine(IterativeEstimator):
    """Kernel ridge regression with the kernel ``exp(-distance ** shape)`` and a learnt metric.

    The first round uses the Euclidean metric. Each further round fits again, with a metric that
    scales up the directions in which the previous round's predictions have the largest gradients.
    A classifier regresses on one-hot labels, and calibrates its leave-one-out scores to logits.

    Parameters
    ----------
    target, rounds, random_state
        See `IterativeEstimator`. ``target="poisson"`` is not supported.
    bandwidth
        The kernel's length scale, as a multiple of the root-mean-square distance between rows.
    ridge
        The L2 penalty, which is added to the diagonal of the kernel matrix.
    shape
        The exponent of the distance: 1 gives the Laplace kernel, and 2 the Gaussian kernel.
    rotate
        Whether the metric is a full matrix. Otherwise, it only scales each column.

    Attributes
    ----------
    squash_
        The fitted input scaler.
    centres_
        The scaled training rows, of which there are at most `MAX_TRAINING_ROWS`.
    """

    INITIAL_ROUNDS, MAX_ROUNDS = 1, 6
    MAX_CHECKS_WITHOUT_IMPROVEMENT = 2

    def __init__(
        self,
        *,
        target: str = "plain",
        rounds: int = 1,
        bandwidth: float = 2.0,
        ridge: float = 0.03,
        shape: float = 1.0,
        rotate: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.target = target
        self.rounds = rounds
        self.bandwidth = bandwidth
        self.ridge = ridge
        self.shape = shape
        self.rotate = rotate
        self.random_state = random_state

    def _init_training(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        rows = np.random.default_rng(self._seed).permutation(len(X))[:MAX_TRAINING_ROWS]
        self.squash_ = Squash().fit(X)
        self.centres_ = self.squash_.transform(X[rows]).astype(np.float32)
        Y = np.eye(len(self.classes_))[y[rows]] if self.target == "classes" else y[rows, None]
        weights = None if weights is None else np.maximum(weights[rows], 1e-6)
        self._training = SimpleNamespace(Y=Y, weights=weights, fits=[], dual_coef=None)

    def train_until(self, rounds: int) -> None:
        fits = self._training.fits
        while len(fits) < rounds:
            euclidean = np.ones(self.centres_.shape[1], np.float32)
            metric = self._estimate_metric() if fits else euclidean
            sample = _apply_metric(metric, self.centres_[:_MAX_BANDWIDTH_ROWS])
            rms_distance = np.sqrt(2 * sample.var(axis=0).sum()) or 1.0
            fits.append(self._solve_ridge(metric / np.float32(self.bandwidth * rms_distance)))

    def _solve_ridge(self, metric: np.ndarray) -> _Fit:
        Y, points = self._training.Y, _apply_metric(metric, self.centres_)
        gram = self._apply_kernel(_compute_distances(points, points))
        weights = self._training.weights
        ridge = self.ridge if weights is None else self.ridge / weights
        # The float32 rounding errors grow with the row count. The last term offsets them, so that
        # `gram` stays positive definite.
        np.fill_diagonal(gram, 1 + ridge + 2e-7 * len(gram))
        factor = cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
        mean = np.average(Y, axis=0, weights=weights)
        dual_coef = cho_solve((factor, True), (Y - mean).astype(np.float32), check_finite=False)
        self._training.dual_coef = dual_coef
        if self.target != "classes":
            return _Fit(metric, dual_coef, mean)
        inverse = strtri(factor, lower=True, overwrite_c=True)[0]
        # The leave-one-out residual of row i is dual_coef[i] / inv(gram)[i, i].
        loo_scores = Y - mean - dual_coef / np.einsum("ij,ij->j", inverse, inverse)[:, None]
        scale, intercept = _calibrate_scores(loo_scores, Y, weights)
        return _Fit(metric, dual_coef * np.float32(scale), intercept)

    def _estimate_metric(self) -> np.ndarray:
        """Return a square root of the last fit's average gradient outer product, up to scale."""
        metric, dual_coef = self._training.fits[-1].metric, self._training.dual_coef
        points = _apply_metric(metric, self.centres_)
        sample = points[:_MAX_GRADIENT_ROWS]
        distances = _compute_distances(sample, points)
        # The Laplace kernel is not differentiable at distance 0, so such pairs are excluded.
        is_coincident = distances < 1e-2 / self.bandwidth
        distances[is_coincident] = 1
        # The gradient of k(x, z) in x is proportional to w * (x - z), where
        # w = k(x, z) * distance ** (shape - 2).
        W = self._apply_kernel(distances.copy()) * distances ** np.float32(self.shape - 2)
        W[is_coincident] = 0
        # The outputs for two classes differ only in sign, so the first is sufficient.
        outputs = dual_coef.T[:1] if dual_coef.shape[1] == 2 else dual_coef.T
        blocks = [sample * (W @ coef)[:, None] - W @ (points * coef[:, None]) for coef in outputs]
        gradients = _apply_metric(metric.T, np.vstack(blocks)).astype(np.float64)
        if not (self.rotate and gradients.shape[1] <= MAX_ROTATED_COLUMNS):
            scales = np.sqrt((gradients**2).mean(axis=0))
            return (scales / (scales.max() or 1) + 1e-6).astype(np.float32)
        eigenvalues, eigenvectors = np.linalg.eigh(gradients.T @ gradients)
        scales = np.sqrt(np.maximum(eigenvalues, 0) / (eigenvalues.max() or 1)) + 1e-6
        return (eigenvectors * scales).astype(np.float32)

    def _apply_kernel(self, distances: np.ndarray) -> np.ndarray:
        """Overwrite `distances` with ``exp(-distances ** shape)``, and return it."""
        if self.shape != 1:
            distances **= np.float32(self.shape)
        # Clipping the exponent at 30 avoids subnormal numbers, on which arithmetic is slow.
        np.negative(np.minimum(distances, 30, out=distances), out=distances)
        return np.exp(distances, out=distances)

    def _get_state(self, rounds: int) -> _Fit:
        return self._training.fits[rounds - 1]

    def get_complexity(self) -> int:
        return self.centres_.size + self.state_.coefficients.size

    def _predict_raw(self, state: _Fit, X: np.ndarray) -> np.ndarray:
        # In float32, rounding would make a row's prediction depend on the other rows in its batch.
        centres = _apply_metric(state.metric, self.centres_.astype(np.float64))

        def predict_batch(batch: np.ndarray) -> np.ndarray:
            points = _apply_metric(state.metric, self.squash_.transform(batch))
            return self._apply_kernel(_compute_distances(points, centres)) @ state.coefficients

        return map_batches(predict_batch, X, _BATCH_ROWS) + state.intercept


def _apply_metric(metric: np.ndarray, X: np.ndarray) -> np.ndarray:
    return X * metric if metric.ndim == 1 else X @ metric


def _compute_distances(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each row of `A` to each row of `B`."""
    squares = (-2 * A) @ B.T
    squares += (A * A).sum(axis=1)[:, None]
    squares += (B * B).sum(axis=1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _calibrate_scores(scores: np.ndarray, Y: np.ndarray, weights: Any) -> tuple[float, np.ndarray]:
    """Return `(scale, intercept)` such that ``scale * scores + intercept`` are the best logits.

    They minimise the log loss for the one-hot labels `Y`, with the sample `weights` if any.
    """
    # Label smoothing keeps the scale finite when the classes are separable.
    Y = (Y * len(Y) + 1 / Y.shape[1]) / (len(Y) + 1)
    row_weights = 1 if weights is None else weights[:, None]

    def compute_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log loss and its gradient at ``x = [scale / 5, *intercept]``."""
        log_proba = log_softmax(5 * x[0] * scores + x[1:], axis=1)
        error = row_weights * (np.exp(log_proba) - Y) / len(Y)
        gradient = np.concatenate([[5 * (error * scores).sum()], error.sum(axis=0)])
        return -(row_weights * Y * log_proba).sum() / len(Y), gradient

    x0 = np.concatenate([[1.0], np.log(Y.mean(axis=0))])
    bounds = [(0, None)] + [(None, None)] * Y.shape[1]
    x = minimize(compute_loss, x0, jac=True, bounds=bounds, options={"maxiter": 20, "ftol": 1e-5}).x
    return 5 * x[0], x[1:]
