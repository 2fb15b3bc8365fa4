"""The explore step of PB2 and PB2-Mix (Parker-Holder et al., NeurIPS 2020 and 2021).

A time-varying Gaussian process (GP) models the change in a population member's loss over one
training interval, given the interval's index, the member's previous loss and its settings.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator
from optuna.distributions import BaseDistribution, FloatDistribution
from scipy.stats import rankdata

from botpot.samplers.acquisition import Acquisition, make_negative_lcb, maximise_acquisition
from botpot.samplers.bandit import Exp3, compute_rewards
from botpot.samplers.gaussian_process import GaussianProcess
from botpot.samplers.kernels import Kernel, Mixed, Overlap, SquaredExponential, TimeDecay
from botpot.samplers.observations import standardise_losses
from botpot.samplers.search_space import NormalizedSearchSpace
from botpot.samplers.trust_region import SearchRegion

_LOSS_RANK_NAME = " loss before"
"""The name of column 0, the rank of the previous loss. No setting's name contains a space."""


@dataclass(frozen=True, kw_only=True)
class Interval:
    """One past or upcoming training interval. Each sequence is ordered by population member."""

    time: int
    """The index of the interval."""
    settings: Sequence[Mapping[str, Any]]
    """The hyperparameters used. An upcoming interval omits those of its last members."""
    losses_before: Sequence[float]
    """The losses at the start of the interval."""
    losses_after: Sequence[float] = ()
    """The losses at the end of the interval. Empty for an upcoming interval."""
    was_suggested: Sequence[bool] = ()
    """Whether the settings were newly suggested for this interval, rather than carried over."""

    @cached_property
    def loss_changes(self) -> np.ndarray:
        """The changes in loss, standardised per interval because early ones improve far more."""
        return standardise_losses(np.subtract(self.losses_after, self.losses_before))


def suggest_settings(
    space: Mapping[str, BaseDistribution],
    past_intervals: Sequence[Interval],
    next_interval: Interval,
    rng: Generator,
    *,
    bandit_rounds: int | None,
) -> list[dict[str, Any]]:
    """Return settings for the last members of `next_interval`, which have a loss but no settings.

    Numeric settings minimise the GP's lower confidence bound ``mean - kappa * std``, where
    ``kappa**2 = max(0, 0.2 * ln(0.4 * n))`` for n observations. Each suggestion treats the members
    before it as pending points.

    Parameters
    ----------
    space
        The distribution of each setting.
    past_intervals
        The finished intervals. If there are none, the settings are random.
    next_interval
        The upcoming interval.
    rng
        The random number generator.
    bandit_rounds
        The expected number of intervals, for selecting categorical settings by TV.EXP3.M (PB2-Mix).
        With None they are sampled uniformly (PB2).
    """
    unit_space = NormalizedSearchSpace({_LOSS_RANK_NAME: FloatDistribution(0, 1), **space})
    n_known = len(next_interval.settings)
    points = unit_space.sample_points(rng, len(next_interval.losses_before))
    points[:n_known] = unit_space.encode_params(next_interval.settings)
    points[:, 0] = _compute_scaled_ranks(next_interval.losses_before)
    if bandit_rounds:
        n_plays = len(points) - n_known
        for column in unit_space.categorical_columns:
            bandit = Exp3(unit_space.n_choices[column], bandit_rounds, n_plays, time_varying=True)
            _replay_intervals(bandit, unit_space, column, past_intervals)
            points[n_known:, column] = bandit.sample_arms(rng, n_plays)

    def to_features(rows: np.ndarray, time: int = next_interval.time) -> np.ndarray:
        return np.column_stack([unit_space.to_features(rows), np.full(len(rows), time)])

    def encode_interval(interval: Interval) -> np.ndarray:
        rows = unit_space.encode_params(interval.settings)
        rows[:, 0] = _compute_scaled_ranks(interval.losses_before)
        return to_features(rows, interval.time)

    def adapt_to_points(acquisition: Acquisition) -> Acquisition:
        return lambda rows: acquisition(to_features(rows))

    if past_intervals:
        X = np.vstack([*map(encode_interval, past_intervals)])
        y = np.concatenate([interval.loss_changes for interval in past_intervals])
        gp = GaussianProcess.fit(_build_kernel(unit_space, mixed=bool(bandit_rounds)), X, y)
        kappa = math.sqrt(max(0, 0.2 * math.log(0.4 * len(y))))
        for member in range(n_known, len(points)):
            conditioned_gp = gp.condition_on_pending(to_features(points[:member]))
            acquisition = adapt_to_points(make_negative_lcb(conditioned_gp, kappa))
            # The loss rank (column 0) and the categorical settings are fixed.
            fixed_values = {i: points[member, i] for i in (0, *unit_space.categorical_columns)}
            region = SearchRegion(unit_space, fixed_values)
            points[member] = maximise_acquisition(acquisition, region, points[[member]], rng)
    suggestions = map(unit_space.decode_point, points[n_known:])
    return [{name: params[name] for name in space} for params in suggestions]


def _build_kernel(space: NormalizedSearchSpace, *, mixed: bool) -> Kernel:
    """Return PB2-Mix's kernel if `mixed`, else PB2's, which ignores the categorical settings."""
    n_numeric = len(space.numeric_columns)
    numeric = TimeDecay(SquaredExponential(np.zeros(n_numeric, int)))
    categorical = TimeDecay(Overlap(slice(n_numeric, -1), len(space.categorical_columns)))
    return Mixed(numeric, categorical) if mixed and space.categorical_columns else numeric


def _replay_intervals(
    bandit: Exp3, space: NormalizedSearchSpace, column: int, intervals: Sequence[Interval]
) -> None:
    """Update `bandit` with the rewards of the values that were suggested for `column`."""
    for interval in intervals:
        mask = np.array(interval.was_suggested)
        arms = space.encode_params(interval.settings)[mask, column].astype(int)
        bandit.record_rewards(arms.tolist(), compute_rewards(interval.loss_changes)[mask].tolist())


def _compute_scaled_ranks(losses: Sequence[float]) -> np.ndarray:
    return (rankdata(losses) - 0.5) / len(losses)
