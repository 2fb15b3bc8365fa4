"""The EXP3.M multi-play bandit (Uchiya et al., 2010) and its time-varying form, TV.EXP3.M."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.random import Generator


class Exp3:
    """An adversarial bandit with rewards in [0, 1]. With one play per round it is plain EXP3.

    With C arms, B plays and T rounds, the exploration rate is
    ``gamma = min(1, sqrt(C * ln(C / B) / ((e - 1) * B * T)))``. An arm with the capped weight w is
    played with the probability ``B * ((1 - gamma) * w / sum(w) + gamma / C)``.

    Samplers replay a whole study through one bandit per categorical parameter, so the class uses
    lists, which for a few arms are several times faster than NumPy arrays.

    Parameters
    ----------
    n_arms
        C, the number of arms.
    n_rounds
        T, the expected number of rounds.
    n_plays
        B, the number of arms played per round. It is clipped to ``[1, n_arms - 1]``, because
        playing every arm leaves no choice to learn.
    time_varying
        Whether to use TV.EXP3.M, which adds ``e / (T * C)`` of the total weight to every arm in
        each round, so that the bandit can follow changing rewards.
    """

    def __init__(
        self, n_arms: int, n_rounds: float, n_plays: int = 1, *, time_varying: bool = False
    ) -> None:
        self.n_plays = n_plays = max(1, min(n_plays, n_arms - 1))
        self._weights = [1 / n_arms] * n_arms
        gamma_squared = n_arms * math.log(n_arms / n_plays) / ((math.e - 1) * n_plays * n_rounds)
        self._gamma = min(1.0, math.sqrt(gamma_squared))
        self._added_weight = math.e / n_rounds / n_arms if time_varying else 0.0

    @property
    def probabilities(self) -> list[float]:
        """The probability that each arm is played in a round. They sum to `n_plays`."""
        weights, cap = self._weights, self._compute_weight_cap()
        total = sum(min(weight, cap) for weight in weights)
        uniform = self._gamma / len(weights)
        return [self.n_plays * ((1 - self._gamma) * min(w, cap) / total + uniform) for w in weights]

    def sample_arms(self, rng: Generator, count: int | None = None) -> list[int]:
        """Return `count` arms, by default `n_plays`. Arms are distinct within each round."""
        arms: list[int] = []
        while len(arms) < (count or self.n_plays):
            arms += rng.permutation(dep_round(self.probabilities, rng)).tolist()
        return arms[:count]

    def record_rewards(self, arms: Sequence[int], rewards: Sequence[float]) -> None:
        """Update the weights, treating every `n_plays` consecutive `arms` as one round."""
        for i in range(0, len(arms), self.n_plays):
            self._update_weights(arms[i : i + self.n_plays], rewards[i : i + self.n_plays])

    def _update_weights(self, arms: Sequence[int], rewards: Sequence[float]) -> None:
        previous, probabilities, cap = self._weights, self.probabilities, self._compute_weight_cap()
        weights, learning_rate = previous.copy(), self.n_plays * self._gamma / len(previous)
        for arm, reward in zip(arms, rewards, strict=True):
            if previous[arm] < cap:
                weights[arm] *= math.exp(learning_rate * reward / probabilities[arm])
        # Normalising the weights to sum to 1 after every round prevents overflow.
        total = sum(weights) + self._added_weight * len(previous)
        self._weights = [max((weight + self._added_weight) / total, 1e-200) for weight in weights]

    def _compute_weight_cap(self) -> float:
        """Return the weight at which an arm's probability is 1, or infinity if no arm reaches it.

        With the k largest weights capped, ``cap = eta * sum(uncapped weights) / (1 - k * eta)``.
        The smallest k whose cap exceeds the largest uncapped weight applies.
        """
        if self.n_plays == 1 or self._gamma == 1:
            return math.inf
        eta = (1 / self.n_plays - self._gamma / len(self._weights)) / (1 - self._gamma)
        ascending = sorted(self._weights)
        uncapped_sums = [*accumulate(ascending)][::-1]
        for n_capped, weight in enumerate(reversed(ascending)):
            if (cap := eta * uncapped_sums[n_capped] / (1 - n_capped * eta)) > weight:
                return cap if n_capped else math.inf
        return ascending[0]


def dep_round(probabilities: Sequence[float], rng: Generator) -> list[int]:
    """Sample distinct arms with the given marginal `probabilities`, by the DepRound algorithm.

    The sum of `probabilities` must be an integer, and is the number of arms returned.

    >>> dep_round([1, 0, 0.5, 0.5], np.random.default_rng(0))
    [0, 2]
    """
    p, i = list(probabilities), 0
    for j in range(1, len(p)):
        increase, decrease = min(1 - p[i], p[j]), min(p[i], 1 - p[j])
        delta = increase if rng.random() * (increase + decrease) < decrease else -decrease
        p[i], p[j] = p[i] + delta, p[j] - delta
        # One of p[i] and p[j] is 0 or 1 at this point. The other is paired with the next arm.
        i = max(i, j, key=lambda arm: min(p[arm], 1 - p[arm]))
    return [arm for arm, probability in enumerate(p) if probability > 0.5]


def compute_rewards(losses: np.ndarray) -> np.ndarray:
    """Scale `losses` linearly to rewards: 1 for the lowest loss and 0 for the highest."""
    return (losses.max() - losses) / (np.ptp(losses) or 1.0)


def replay_trials(arms: np.ndarray, losses: np.ndarray, n_skipped: int, bandit: Exp3) -> Exp3:
    """Update `bandit` in place with a sequence of trials, and return it.

    `arms` has each trial's arm, or NaN if it played none. A trial's reward is the highest that its
    arm has had so far, according to `compute_rewards`. The first `n_skipped` trials count toward
    those maxima, but do not update the bandit.
    """
    rewards = compute_rewards(losses)
    best_rewards: dict[float, float] = {}
    plays = []
    for index, (arm, reward) in enumerate(zip(arms.tolist(), rewards.tolist(), strict=True)):
        if not math.isnan(arm):
            best_rewards[arm] = max(best_rewards.get(arm, 0.0), reward)
            plays += [(int(arm), best_rewards[arm])] * (index >= n_skipped)
    bandit.record_rewards([arm for arm, _ in plays], [reward for _, reward in plays])
    return bandit
