"""Iterative learners, ensemble weight selection, calibration and parameter perturbation."""

import pickle

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.base import clone
from sklearn.metrics import log_loss, r2_score

from botpot.ensemble.selection import fit_inverse_temperature, select_greedy_weights, select_weights
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.pipelines.ensemble import apply_temperature
from botpot.pipelines.learners.boosting import LightGBM
from botpot.pipelines.learners.kernel import KernelMachine
from botpot.pipelines.learners.network import Network
from botpot.pipelines.operator import Range, perturb_value

RNG = np.random.default_rng(0)
X, X_TEST = RNG.normal(size=(2, 600, 5))
LEARNERS = [
    LightGBM(rounds=150, min_data_in_leaf=5, bagging_fraction=0.8),
    Network(rounds=500, width=32, bins=4, dropout=0.1, learning_rate=0.01),
    KernelMachine(rounds=3, rotate=True),
]
SQUARED_LOSS = ProxyLoss("squared", True)


def compute_target(rows):
    return 1e6 * (3 + np.sin(2 * rows[:, 0]) + np.abs(rows[:, 1]))


def compute_labels(rows):
    return np.array(["low", "mid", "high"])[np.digitize(compute_target(rows), [3.4e6, 4.2e6])]


@pytest.mark.parametrize("learner", LEARNERS, ids=lambda learner: type(learner).__name__)
class TestIterativeEstimator:
    @pytest.mark.parametrize("target", ["plain", "sqrt", "log"])
    def test_fits_nonlinear_target(self, learner, target):
        model = clone(learner).set_params(target=target).fit(X, compute_target(X))
        assert r2_score(compute_target(X_TEST), model.predict(X_TEST)) > 0.85

    @pytest.mark.parametrize("target", ["plain", "classes"])
    def test_respects_sample_weights(self, learner, target):
        y, weights = np.arange(len(X)) % 2, np.where(np.arange(len(X)) % 2, 9.0, 1.0)
        model = clone(learner).set_params(target=target, rounds=learner.INITIAL_ROUNDS * 3)
        model.fit(X, y, sample_weight=weights)
        predictions = (
            model.predict_proba(X_TEST)[:, 1] if target == "classes" else model.predict(X_TEST)
        )
        assert predictions.mean() > 0.65

    def test_fits_multiclass_target(self, learner):
        model = clone(learner).set_params(target="classes").fit(X, compute_labels(X))
        assert (model.predict(X_TEST) == compute_labels(X_TEST)).mean() > 0.8
        assert log_loss(compute_labels(X_TEST), model.predict_proba(X_TEST)) < 0.5

    def test_snapshot_equals_model_fitted_with_fewer_rounds(self, learner):
        model, earlier_rounds = clone(learner), learner.rounds * 2 // 3
        model.start_training(X, compute_target(X), X_TEST)
        model.train_until(earlier_rounds)
        validation_predictions = model.predict_validation(earlier_rounds)
        model.train_until(learner.rounds)
        expected = (
            clone(learner)
            .set_params(rounds=earlier_rounds)
            .fit(X, compute_target(X))
            .predict(X_TEST)
        )
        snapshot = pickle.loads(pickle.dumps(model.get_snapshot(earlier_rounds)))
        assert np.array_equal(snapshot.predict(X_TEST), expected)
        assert validation_predictions == pytest.approx(expected)

    def test_handles_constant_features_constant_target_and_extreme_inputs(self, learner):
        constant_model = clone(learner).fit(np.ones((30, 2)), np.full(30, 7.0))
        assert constant_model.predict(np.zeros((1, 2))) == pytest.approx(7, abs=1e-3)
        model = clone(learner).set_params(target="log").fit(X, compute_target(X))
        assert np.isfinite(model.predict(X_TEST * 1e200)).all()


@pytest.mark.parametrize("learner", LEARNERS[:2], ids=lambda learner: type(learner).__name__)
def test_poisson_target_fits_mean_of_counts(learner):
    counts = np.random.default_rng(1).poisson(20 * np.exp(X[:, 0] / 2))
    model = clone(learner).set_params(target="poisson").fit(X, counts)
    assert r2_score(20 * np.exp(X_TEST[:, 0] / 2), model.predict(X_TEST)) > 0.85


def test_lightgbm_wrapper_matches_lgbm_classifier():
    model = LightGBM(target="classes", rounds=20).fit(X, X[:, 0] > X[:, 1])
    reference = lightgbm.LGBMClassifier(n_estimators=20, min_data_in_bin=1, n_jobs=1, verbosity=-1)
    assert model.predict_proba(X_TEST) == pytest.approx(
        reference.fit(X, X[:, 0] > X[:, 1]).predict_proba(X_TEST)
    )


def test_network_gradient_matches_finite_differences():
    network = Network(width=4, bins=3, learning_rate=0.05)
    network.start_training(X[:40], compute_target(X[:40]))
    network.train_until(30)
    training = network._training
    network._compute_gradient(training.X_encoded, np.arange(40))

    def compute_loss(shift):
        state = type(training.states[30])(training.now.flat + shift)
        return np.mean((network._run_forward_pass(state, training.X_encoded) - training.y) ** 2) / 2

    numeric_gradient = [
        (compute_loss(step) - compute_loss(-step)) / 2e-5
        for step in 1e-5 * np.eye(len(training.now.flat))
    ]
    assert training.gradient.flat == pytest.approx(numeric_gradient, abs=1e-5)


def test_kernel_machine_improves_over_rounds_with_noise_columns():
    one_round, three_rounds = (
        KernelMachine(rounds=rounds).fit(X, compute_target(X)).predict(X_TEST) for rounds in (1, 3)
    )
    y_test = compute_target(X_TEST)
    assert np.mean((three_rounds - y_test) ** 2) < 0.2 * np.mean((one_round - y_test) ** 2)


@given(st.integers(0, 1000), st.integers(1, 8))
def test_weights_respect_max_members_and_nearly_match_or_beat_best_candidate(seed, max_members):
    rng = np.random.default_rng(seed)
    residuals = rng.normal(size=(8, 300)) * rng.uniform(0.5, 2, size=(8, 1)) + rng.normal(size=300)
    weights = select_weights(residuals, np.arange(300), SQUARED_LOSS, max_members)
    assert weights.sum() == pytest.approx(1)
    assert 0 < np.count_nonzero(weights) <= max_members
    best_loss = SQUARED_LOSS.compute_loss(residuals).min()
    assert SQUARED_LOSS.compute_loss(weights @ residuals) <= 1.02 * best_loss


@pytest.mark.parametrize(
    ("scale", "min_weight", "max_weight"), [(0.985, 0.05, 0.45), (0.3, 0.85, 1)]
)
def test_shrinkage_toward_portfolio_decreases_with_candidate_gain(scale, min_weight, max_weight):
    residuals = np.random.default_rng(0).normal(size=300) + np.zeros((2, 1))
    residuals[1] = scale * residuals[1] + np.random.default_rng(1).normal(size=300) * scale / 6
    shrunk, unshrunk = (
        select_weights(residuals, np.arange(300), SQUARED_LOSS, 2, portfolio_indices)
        for portfolio_indices in ([0], [])
    )
    assert min_weight < shrunk[1] < min(max_weight, unshrunk[1])


def test_single_outlier_does_not_cause_shrinkage_of_exact_fit():
    residuals = np.array([np.append(np.full(299, 0.1), 50), np.zeros(300)])
    assert select_weights(residuals, np.arange(300), SQUARED_LOSS, 2, [0]).tolist() == [0, 1]


def test_repeated_rows_do_not_change_weights():
    residuals, row_indices = np.random.default_rng(0).normal(size=(8, 200)), np.arange(200)
    repeated_weights = select_weights(
        np.tile(residuals, 3), np.tile(row_indices, 3), SQUARED_LOSS, 8
    )
    assert repeated_weights == pytest.approx(
        select_weights(residuals, row_indices, SQUARED_LOSS, 8)
    )


def test_greedy_weights_approximate_nnls_optimum():
    residuals = np.random.default_rng(0).normal(size=(5, 2000)) * [[1], [1.2], [1.5], [2], [9]]
    optimal_weights = nnls(
        np.vstack([residuals.T, np.full(5, 1e4)]), np.append(np.zeros(2000), 1e4)
    )[0]
    assert select_greedy_weights(residuals, SQUARED_LOSS) == pytest.approx(
        optimal_weights, abs=0.05
    )


def test_fitted_inverse_temperature_recovers_known_value():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.5] * 3, size=20_000)
    y = (probabilities.cumsum(axis=1) > rng.random((20_000, 1))).argmax(axis=1)
    inverse_temperature = fit_inverse_temperature(
        apply_temperature(probabilities, 1 / 1.5), y, ProxyLoss("log", True, np.arange(3))
    )
    assert inverse_temperature == pytest.approx(1.5, abs=0.07)


@given(
    st.integers(0, 1000), st.sampled_from([(1, 2, 50), (0.001, 0.0123456, 0.987654)]), st.booleans()
)
def test_perturbed_value_keeps_range_and_type(seed, grid, log):
    rng, value = np.random.default_rng(seed), grid[1]
    for _ in range(10):
        value = perturb_value(Range(grid, log), value, rng)
        assert grid[0] <= value <= grid[-1]
        assert type(value) is type(grid[0])
