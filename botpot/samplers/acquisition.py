"""Acquisition functions for a Gaussian process (GP) of losses, and their maximisation."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import erfcx

from botpot.samplers.gaussian_process import GaussianProcess, minimize_bounded
from botpot.samplers.observations import N_START_POINTS, Observations
from botpot.samplers.trust_region import SearchRegion

Acquisition = Callable[[np.ndarray], np.ndarray]
"""Maps a matrix of points or of features to one value per row. Higher is better."""

N_RANDOM_POINTS = 192
"""Number of uniformly sampled candidates."""
N_NEIGHBOURS = 24
"""Number of perturbations generated from each point."""
MIN_ITERATIONS = 5
MAX_ITERATIONS = 16
"""Limits on local search iterations. Each changes one categorical parameter, so many need more."""
_LBFGS_OPTIONS = {"maxfun": 15, "ftol": 1e-5, "maxls": 5}
"""The stopping criteria of L-BFGS-B when refining the best point."""
_DIFFERENCE_STEP = 1e-6
"""The step of the forward differences that approximate the gradient."""


def make_log_ei(gp: GaussianProcess) -> Acquisition:
    """Return the logarithm of the expected improvement (EI), as a function of features.

    ``EI = std * h(z)``, where ``z = (best_loss - mean) / std`` and ``h(z) = pdf(z) + z * cdf(z)``
    for the standard normal distribution. The logarithm has a gradient even where EI underflows.
    """
    best_loss = gp.y.min()

    def compute_log_ei(X: np.ndarray) -> np.ndarray:
        mean, std = gp.predict(X)
        z = np.maximum((best_loss - mean) / std, -1e4)
        # Capping z keeps erfcx from overflowing. Above 8, h(z) = z, which the last term restores.
        capped = np.minimum(z, 8)
        log_h = np.log((2 * np.pi) ** -0.5 + capped * erfcx(-capped / 2**0.5) / 2) - capped**2 / 2
        return np.log(std) + log_h + np.log(np.maximum(z / 8, 1))

    return compute_log_ei


def make_negative_lcb(gp: GaussianProcess, kappa: float) -> Acquisition:
    """Return the negated lower confidence bound (LCB), ``kappa * std - mean``, of features."""

    def compute_negative_lcb(X: np.ndarray) -> np.ndarray:
        mean, std = gp.predict(X)
        return kappa * std - mean

    return compute_negative_lcb


def make_duplicate_check(observations: Observations) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that flags each row of features equal to a finished or pending trial's."""
    # Projecting onto a fixed pseudo-random direction reduces row comparison to a binary search.
    direction = np.sin(np.arange(1, len(observations.space.column_by_feature) + 1) ** 2.0)
    points = np.vstack([observations.points, observations.pending_points])
    projections = np.sort(observations.to_features(points) @ direction)

    def is_duplicate(X: np.ndarray) -> np.ndarray:
        left, right = (np.searchsorted(projections, X @ direction + eps) for eps in (-1e-11, 1e-11))
        return right > left

    return is_duplicate


def penalise_duplicates(acquisition: Acquisition, observations: Observations) -> Acquisition:
    """Convert an `acquisition` of features to one of points that ranks duplicate trials last."""
    is_duplicate = make_duplicate_check(observations)

    def score_points(points: np.ndarray) -> np.ndarray:
        X = observations.to_features(points)
        return acquisition(X) - 1e9 * is_duplicate(X)

    return score_points


def sample_candidates(region: SearchRegion, start_points: np.ndarray, rng: Generator) -> np.ndarray:
    """Return random points of `region`, followed by numeric perturbations of `start_points`."""
    neighbours = region.perturb_numeric(start_points.repeat(N_NEIGHBOURS, axis=0), rng)
    return np.vstack([region.sample_points(rng, N_RANDOM_POINTS), neighbours])


def maximise_acquisition(
    acquisition: Acquisition, region: SearchRegion, start_points: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return the point of `region` that approximately maximises an `acquisition` of points.

    Local search starts from the best `N_START_POINTS` candidates and alternates categorical and
    numeric perturbations. L-BFGS-B then refines the best result.
    """
    points = sample_candidates(region, start_points, rng)
    values = acquisition(points)
    best = np.argsort(-values, kind="stable")[:N_START_POINTS]
    points, values, point_indices = points[best], values[best], np.arange(len(best))
    perturbations = [region.perturb_categorical] * bool(region.free_categorical_columns)
    perturbations += [region.perturb_numeric] * bool(len(region.space.numeric_columns))
    for _ in range(np.clip(len(region.free_categorical_columns), MIN_ITERATIONS, MAX_ITERATIONS)):
        for perturb in perturbations:
            neighbours = perturb(points.repeat(N_NEIGHBOURS, axis=0), rng)
            new_values = acquisition(neighbours)
            best = point_indices * N_NEIGHBOURS + new_values.reshape(len(points), -1).argmax(axis=1)
            improved = new_values[best] > values
            points[improved] = neighbours[best[improved]]
            values[improved] = new_values[best[improved]]
    return _refine_point(acquisition, region, points[values.argmax()])


def _refine_point(acquisition: Acquisition, region: SearchRegion, point: np.ndarray) -> np.ndarray:
    """Optimise the free continuous parameters of `point` by L-BFGS-B, if that improves it."""
    space = region.space
    columns = np.setdiff1d(space.continuous_columns, list(region.fixed_values)).astype(int)
    if not len(columns):
        return point
    box = np.zeros((2, len(space)))
    box[0, space.numeric_columns], box[1, space.numeric_columns] = region.low, region.high

    def compute_loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        # One call of acquisition covers x (row 0) and all of its forward differences.
        points = np.tile(point, (len(columns) + 1, 1))
        points[:, columns] = x + _DIFFERENCE_STEP * np.eye(len(columns) + 1, len(columns), -1)
        losses = -acquisition(points)
        return losses[0], (losses[1:] - losses[0]) / _DIFFERENCE_STEP

    refined_point = point.copy()
    bounds = box[:, columns].T
    refined_point[columns] = minimize_bounded(
        compute_loss_and_gradient, point[columns], bounds, _LBFGS_OPTIONS
    )
    candidates = np.array([point, refined_point])
    return candidates[acquisition(candidates).argmax()]


def select_next_point(
    acquisition: Acquisition,
    observations: Observations,
    region: SearchRegion,
    rng: Generator,
    start_points: np.ndarray | None = None,
) -> np.ndarray:
    """Return the point of `region` that maximises an `acquisition` of features.

    The result duplicates a trial only if the search finds no new point. `start_points` defaults to
    the best points of `observations`.
    """
    start_points = observations.get_best_points(rng) if start_points is None else start_points
    score_points = penalise_duplicates(acquisition, observations)
    return maximise_acquisition(score_points, region, start_points, rng)
