"""Ensemble selection from out-of-fold predictions (Caruana et al., ICML 2004), and calibration.

`loss_inputs` has the shape ``(n_candidates, n_predictions)``: for each candidate pipeline, the
result of `ProxyLoss.compute_inputs` on its out-of-fold predictions.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar

from botpot.evaluation.proxy_loss import ProxyLoss

GREEDY_STEPS = 20
"""Number of steps of greedy selection. Selection on a bag uses half as many."""
MAX_BAGS = 60
"""Maximum number of bags, which are the random samples of rows that weights are averaged over."""
MIN_BAGS = 4
"""If `MAX_BAGGED_ROWS` allows fewer bags than this, bagging is skipped."""
BAG_FRACTION = 0.25
"""Fraction of the rows in a bag. Small bags vary more, which spreads weight over more members."""
MAX_BAGGED_ROWS = 100_000
"""Maximum total size of the bags. Large datasets overfit less, so they need fewer bags."""
MAX_CALIBRATION_ELEMENTS = 100_000
"""Approximate maximum number of probabilities that the inverse temperature is fitted on."""
MIN_MEMBER_WEIGHT = 0.015
"""A candidate with a lower weight is dropped, unless its weight is the highest."""
MAX_SHRINKAGE_ROWS = 5000
"""Up to this many rows, part of a search's improvement is overfitting, so shrinkage applies."""
SHRINKAGE_STANDARD_ERRORS = 2.0
"""An improvement over the portfolio of this many standard errors gives a shrinkage of 0.5."""
MAX_SHRINKAGE_LOSS_FRACTION = 0.1
"""Maximum relative loss increase from shrinkage, so that one outlier cannot undo an exact fit."""


def select_greedy_weights(
    loss_inputs: np.ndarray, proxy_loss: ProxyLoss, n_steps: int = GREEDY_STEPS
) -> np.ndarray:
    """Return one weight per candidate, by greedy forward selection with replacement.

    Each of `n_steps` steps adds the candidate that minimises the loss of the mean prediction. The
    weights sum to 1, and are those of the step with the lowest loss.
    """
    counts, input_sum = np.zeros(len(loss_inputs)), np.zeros_like(loss_inputs[0])
    best_loss, weights = np.inf, counts
    for size in range(1, n_steps + 1):
        losses = proxy_loss.compute_loss((loss_inputs + input_sum) / size)
        best_index = int(losses.argmin())
        counts[best_index] += 1
        input_sum += loss_inputs[best_index]
        if losses[best_index] <= best_loss:
            best_loss, weights = losses[best_index], counts / size
    return weights


def select_weights(
    loss_inputs: np.ndarray,
    row_indices: np.ndarray,
    proxy_loss: ProxyLoss,
    max_members: int,
    portfolio_indices: Sequence[int] = (),
) -> np.ndarray:
    """Return ensemble weights from bagged greedy selection, shrunk toward the portfolio's.

    Parameters
    ----------
    loss_inputs
        The loss inputs of each candidate.
    row_indices
        The dataset row of each column of `loss_inputs`. With repeated cross-validation, a row
        occurs several times.
    proxy_loss
        The loss to minimise, restricted to `row_indices`.
    max_members
        The maximum number of non-zero weights.
    portfolio_indices
        The candidates that were not chosen for their losses, and so have no selection bias. On
        small datasets, the weights are shrunk toward an ensemble of only these candidates. The less
        significant the improvement over that ensemble, the stronger the shrinkage.

    Returns
    -------
    numpy.ndarray
        One weight per candidate. The weights sum to 1.
    """
    if max_members == 1:
        return select_greedy_weights(loss_inputs, proxy_loss, 1)
    row_ids = np.unique(row_indices, return_inverse=True)[1]
    weights = _select_bagged_weights(loss_inputs, row_ids, proxy_loss)
    if 0 < len(portfolio_indices) < len(loss_inputs) and row_ids.max() < MAX_SHRINKAGE_ROWS:
        indices = list(portfolio_indices)
        target_weights = np.zeros(len(loss_inputs))
        target_weights[indices] = _select_bagged_weights(loss_inputs[indices], row_ids, proxy_loss)
        ensemble_inputs = np.array([target_weights @ loss_inputs, weights @ loss_inputs])
        shrinkage = _compute_shrinkage(ensemble_inputs, row_ids, proxy_loss)
        weights += (target_weights - weights) * shrinkage
    order = np.argsort(-weights, kind="stable")
    dropped = np.union1d(order[max_members:], order[1:][weights[order[1:]] < MIN_MEMBER_WEIGHT])
    weights[dropped] = 0
    return weights / weights.sum()


def _compute_shrinkage(inputs: np.ndarray, row_ids: np.ndarray, proxy_loss: ProxyLoss) -> float:
    """Return the shrinkage in [0, 1] from the search's ensemble (0) toward the portfolio's (1).

    The two rows of `inputs` are the loss inputs of the portfolio's and of the search's ensemble.

    The shrinkage is ``1 - g**2 / (g**2 + (k * se)**2)``, limited by `MAX_SHRINKAGE_LOSS_FRACTION`.
    Here g is the mean loss improvement per row, se is its standard error and k is
    `SHRINKAGE_STANDARD_ERRORS`. Without an improvement it is 1.
    """
    losses = proxy_loss.compute_row_losses(inputs)
    losses *= 1 if proxy_loss.sample_weight is None else proxy_loss.sample_weight
    # Repeated predictions of a row are not independent, so their losses are summed.
    portfolio_losses, search_losses = (np.bincount(row_ids, values) for values in losses)
    if (gain := np.mean(portfolio_losses - search_losses)) <= 0:
        return 1.0
    standard_error = np.std(portfolio_losses - search_losses) / np.sqrt(len(search_losses))
    # A shrinkage of s increases the loss by approximately s**2 * gain.
    max_shrinkage = np.sqrt(MAX_SHRINKAGE_LOSS_FRACTION * max(0, search_losses.mean()) / gain)
    noise = SHRINKAGE_STANDARD_ERRORS * standard_error
    return min(max_shrinkage, 1 - gain**2 / (gain**2 + noise**2))


def _select_bagged_weights(
    loss_inputs: np.ndarray, row_ids: np.ndarray, proxy_loss: ProxyLoss
) -> np.ndarray:
    """Return greedy weights averaged over bags, each with all or none of a row's predictions.

    `row_ids` numbers the distinct rows consecutively from 0. If `MAX_BAGGED_ROWS` allows fewer than
    `MIN_BAGS` bags, the weights are selected once, on an evenly spaced sample.
    """
    n_bags = min(MAX_BAGS, int(MAX_BAGGED_ROWS / BAG_FRACTION / len(row_ids)))
    if n_bags < MIN_BAGS:
        sample = slice(None, None, len(row_ids) // MAX_BAGGED_ROWS + 1)
        return select_greedy_weights(loss_inputs[:, sample], proxy_loss.select_rows(sample))
    rng = np.random.default_rng(0)
    n_rows = row_ids.max() + 1
    weights = []
    for _ in range(n_bags):
        mask = (rng.permutation(n_rows) < BAG_FRACTION * n_rows)[row_ids]
        bag_loss = proxy_loss.select_rows(mask)
        weights.append(select_greedy_weights(loss_inputs[:, mask], bag_loss, GREEDY_STEPS // 2))
    return np.mean(weights, axis=0)


def fit_inverse_temperature(
    probabilities: np.ndarray, y: np.ndarray, proxy_loss: ProxyLoss
) -> float:
    """Return the exponent in [0.6, 2] that best calibrates `probabilities` (temperature scaling).

    The exponent beta minimises the penalised log loss of ``p**beta / sum(p**beta)``. A value below
    1 corrects overconfidence. A value above 1 corrects underconfidence, which averaging causes.
    """
    stride = probabilities.size // MAX_CALIBRATION_ELEMENTS + 1
    logits = np.log(np.maximum(probabilities[::stride], 1e-15))
    proxy_loss = proxy_loss.select_rows(slice(None, None, stride))
    mean_true_logit = proxy_loss.average_rows(proxy_loss.compute_inputs(logits, y[::stride]))
    logits = np.ascontiguousarray(logits.T)

    def compute_loss(beta: float) -> float:
        # The penalty keeps beta close to 1 when there are only a few hundred rows.
        penalty = 4 * np.log(beta) ** 2 / logits.shape[1]
        mean_log_sum = proxy_loss.average_rows(np.log(np.exp(beta * logits).sum(axis=0)))
        return mean_log_sum - beta * mean_true_logit + penalty

    optimum = minimize_scalar(compute_loss, bounds=(0.6, 2.0), options={"xatol": 0.01})
    return round(float(optimum.x), 2)
