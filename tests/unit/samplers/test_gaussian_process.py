"""Tests of the Gaussian process against scikit-learn, and of the bandits and PB2."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution
from scipy.optimize import approx_fprime
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sklearn_kernels

from botpot.samplers import pb2
from botpot.samplers.acquisition import make_log_ei
from botpot.samplers.bandit import Exp3, dep_round
from botpot.samplers.gaussian_process import (
    MIN_NOISE_VARIANCE,
    GaussianProcess,
    compute_negative_log_likelihood,
)
from botpot.samplers.kernels import (
    ExponentialOverlap,
    Matern,
    Mixed,
    Overlap,
    SquaredExponential,
    TimeDecay,
)

RNG = np.random.default_rng(0)
X, X_TEST = RNG.random((30, 3)), RNG.random((8, 3))
Y = np.sin(5 * X[:, 0]) + X[:, 1]
LENGTH_SCALES = np.array([0.3, 1.0, 2.0])


def make_fixed_gp(kernel_class=Matern):
    """Return a Gaussian process on `X` and `Y` with fixed hyperparameters."""
    return GaussianProcess(
        kernel=kernel_class(np.arange(3)),
        theta=np.log(LENGTH_SCALES),
        signal_variance=1.7,
        noise_variance=0.01,
        X=X,
        y=Y,
    )


@pytest.mark.parametrize(("kernel_class", "nu"), [(Matern, 2.5), (SquaredExponential, np.inf)])
def test_gaussian_process_matches_scikit_learn(kernel_class, nu):
    gp, kernel = make_fixed_gp(kernel_class), 1.7 * sklearn_kernels.Matern(LENGTH_SCALES, nu=nu)
    reference = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(X, Y)
    assert np.array(gp.predict(X_TEST)) == pytest.approx(np.array(reference.predict(X_TEST, True)))
    negative_log_likelihood, _ = compute_negative_log_likelihood(
        gp.kernel, np.log([*LENGTH_SCALES, 1.7, 0.01 - MIN_NOISE_VARIANCE]), X, Y
    )
    assert -negative_log_likelihood == pytest.approx(reference.log_marginal_likelihood())
    samples = np.array(
        [gp.sample_posterior(X_TEST, np.random.default_rng(seed)) for seed in range(1500)]
    )
    covariance = reference.predict(X_TEST, return_cov=True)[1]
    assert np.cov(samples.T) == pytest.approx(covariance, abs=0.12 * covariance.max())


def test_pending_point_reduces_variance_and_preserves_mean():
    mean, deviation = make_fixed_gp().predict(X_TEST)
    conditioned = make_fixed_gp().condition_on_pending(X_TEST[:1]).predict(X_TEST)
    assert conditioned[0] == pytest.approx(mean)
    assert conditioned[1][0] < min(0.1, deviation[0])


def test_fit_assigns_largest_length_scale_to_irrelevant_column():
    gp = GaussianProcess.fit(Matern(np.arange(3)), X, Y)
    assert gp.theta[0] < gp.theta[1] < gp.theta[2]
    assert gp.predict(X_TEST)[0] == pytest.approx(np.sin(5 * X_TEST[:, 0]) + X_TEST[:, 1], abs=0.1)


def test_log_expected_improvement_matches_closed_form():
    points = np.array([[1.0, 0.0, 0.5], [0.95, 0.1, 0.0], [1.0, 0.2, 1.0], [2.0, 2.0, 2.0]])
    mean, deviation = make_fixed_gp().predict(points)
    z = (Y.min() - mean) / deviation
    expected = deviation * (norm.pdf(z) + z * norm.cdf(z))
    assert make_log_ei(make_fixed_gp())(points) == pytest.approx(np.log(expected))


@pytest.mark.parametrize(
    "kernel",
    [
        Matern(np.array([0, 1, 2, 2, 2, 3, 3])),
        Mixed(Matern(np.arange(2)), Overlap(slice(2, 7), 2), mix=None),
        Mixed(Matern(np.arange(2)), ExponentialOverlap(slice(2, 7), 2)),
        Mixed(TimeDecay(SquaredExponential(np.zeros(2, int))), TimeDecay(Overlap(slice(2, 7), 2))),
    ],
)
def test_gradients_match_finite_differences(kernel):
    rng = np.random.default_rng(1)
    one_hot_blocks = [np.eye(n_choices)[rng.integers(n_choices, size=30)] for n_choices in (3, 2)]
    features = np.column_stack([X[:, :2], *one_hot_blocks, rng.integers(5, size=30)])
    parameters = rng.normal(size=len(kernel.prior) + 2) / 2 - 0.5
    numerical_gradient = approx_fprime(
        parameters, lambda point: compute_negative_log_likelihood(kernel, point, features, Y)[0]
    )
    assert compute_negative_log_likelihood(kernel, parameters, features, Y)[1] == pytest.approx(
        numerical_gradient, abs=1e-4
    )


def test_mixed_kernel_weights_product_term_by_mix():
    a, b = np.array([[0.0, 1, 0, 1, 0]]), np.array([[1.0, 1, 0, 0, 1]])
    kernel = Mixed(SquaredExponential(np.arange(1)), Overlap(slice(1, 5), 2), mix=0.8)
    numeric_covariance, categorical_covariance = math.exp(-0.5), 0.5
    assert kernel(np.zeros(1), a, b)[0] == pytest.approx(
        0.2 * (numeric_covariance + categorical_covariance) / 2
        + 0.8 * numeric_covariance * categorical_covariance
    )


def test_dep_round_preserves_arm_count_and_marginal_probabilities():
    probabilities, rng = [0.9, 0.1, 0.55, 1.0, 0.0, 0.25, 0.2], np.random.default_rng(0)
    samples = [dep_round(probabilities, rng) for _ in range(10_000)]
    assert {len(set(arms)) for arms in samples} == {3}
    assert np.bincount(np.ravel(samples)) / 10_000 == pytest.approx(probabilities, abs=0.015)


def test_tv_exp3_m_tracks_non_stationary_rewards():
    rewards = [[0.4, 0.5, 0.1, 0.7]] * 200 + [[0.8, 0.4, 0.3, 0.1]] * 200
    rewards += [[0.1, 0.9, 0.5, 0.2]] * 400

    def compute_total_reward(seed):
        bandit, rng = Exp3(4, 800, 2, time_varying=True), np.random.default_rng(seed)
        total_reward = 0
        for round_rewards in rewards:
            arms = bandit.sample_arms(rng)
            bandit.record_rewards(arms, [round_rewards[arm] for arm in arms])
            total_reward += sum(round_rewards[arm] for arm in arms)
        return total_reward

    # The total reward has a standard deviation of 11 per run. A uniform policy averages 670.
    assert np.mean([compute_total_reward(seed) for seed in range(12)]) == pytest.approx(820, abs=10)


def test_single_play_reduces_to_standard_exp3():
    bandit, gamma = Exp3(3, 100), math.sqrt(3 * math.log(3) / (math.e - 1) / 100)
    bandit.record_rewards([1], [0.5])
    weights = np.array([1, math.exp(gamma * 0.5), 1])
    assert bandit.probabilities == pytest.approx((1 - gamma) * weights / weights.sum() + gamma / 3)


@given(st.integers(0, 1000), st.integers(2, 7), st.integers(1, 8), st.booleans())
def test_probabilities_remain_valid_with_skewed_rewards(seed, n_arms, n_plays, time_varying):
    bandit, rng = Exp3(n_arms, 20, n_plays, time_varying=time_varying), np.random.default_rng(seed)
    arm_rewards = rng.random(n_arms) ** 4
    for _ in range(150):
        played_arms = bandit.sample_arms(rng)
        bandit.record_rewards(played_arms, arm_rewards[played_arms] / arm_rewards.max())
        assert len(set(played_arms)) == bandit.n_plays
    assert sum(bandit.probabilities) == pytest.approx(bandit.n_plays)
    assert max(bandit.probabilities) < 1 + 1e-9


def sample_pb2_suggestions(loss, interval_count, bandit_rounds):
    """Return 15 PB2 suggestions after `interval_count` intervals with random settings."""
    space = {"x": FloatDistribution(0, 1), "h": CategoricalDistribution("abc")}
    rng, past_intervals = np.random.default_rng(0), []
    for time in range(interval_count):
        settings = [{"x": rng.random(), "h": "abc"[rng.integers(3)]} for _ in range(4)]
        losses = {
            "losses_before": [0] * 4,
            "losses_after": [loss(time, **values) for values in settings],
        }
        past_intervals.append(
            pb2.Interval(time=time, settings=settings, was_suggested=[True] * 4, **losses)
        )
    next_interval = pb2.Interval(time=interval_count, settings=[], losses_before=[0])
    return [
        pb2.suggest_settings(
            space, past_intervals, next_interval, rng, bandit_rounds=bandit_rounds
        )[0]
        for _ in range(15)
    ]


@pytest.mark.parametrize("bandit_rounds", [None, 50])
@pytest.mark.parametrize(("interval_count", "optimum"), [(15, 0.2), (30, 0.8)])
def test_pb2_tracks_time_varying_optimum(interval_count, optimum, bandit_rounds):
    suggestions = sample_pb2_suggestions(
        lambda time, x, h: abs(x - (0.2 if time < 15 else 0.8)), interval_count, bandit_rounds
    )
    assert np.median([settings["x"] for settings in suggestions]) == pytest.approx(optimum, abs=0.2)


def test_only_pb2_mix_learns_optimal_category():
    def count_optimal_suggestions(bandit_rounds):
        suggestions = sample_pb2_suggestions(lambda _, x, h: float(h != "b"), 60, bandit_rounds)
        return sum(settings["h"] == "b" for settings in suggestions)

    assert count_optimal_suggestions(None) < 9 < count_optimal_suggestions(300)
