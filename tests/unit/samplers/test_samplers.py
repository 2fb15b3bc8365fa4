"""Contract tests for all samplers, and tests of each on an objective that it is designed for."""

import math
from functools import partial

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler
from optuna.testing import pytest_samplers
from threadpoolctl import threadpool_info, threadpool_limits

from botpot.db.address import resolve_url
from botpot.samplers import BanditBOSampler, CasmopolitanSampler, CoCaBOSampler, GPSampler
from botpot.samplers.casmopolitan import INITIAL_SIDE_LENGTH, MIN_SIDE_LENGTH, TrustRegionState
from botpot.samplers.conditions import infer_conditions
from botpot.samplers.search_space import NormalizedSearchSpace
from botpot.samplers.trust_region import SearchRegion

SAMPLERS = {
    "gp": GPSampler,
    "bandit-bo": BanditBOSampler,
    "bandit-bo-exp3": partial(BanditBOSampler, policy="exp3"),
    "cocabo": CoCaBOSampler,
    "cocabo-batch": partial(CoCaBOSampler, batch_size=2, mix=None),
    "casmopolitan": partial(CasmopolitanSampler, n_trials=30),
}
SPACE = {
    "rate": FloatDistribution(1e-5, 1, log=True),
    "shift": FloatDistribution(-1, 1, step=0.25),
    "size": IntDistribution(1, 1000, log=True),
    "even": IntDistribution(-4, 10, step=2),
    "kind": CategoricalDistribution(["a", None, 2.5]),
}


@pytest.fixture(autouse=True, scope="module")
def _single_thread_limit():
    with threadpool_limits(1):
        yield


@pytest.fixture(params=SAMPLERS)
def sampler_factory(request):
    return partial(SAMPLERS[request.param], seed=0, n_startup_trials=5)


def compute_mixed_loss(trial):
    loss = (math.log10(trial.suggest_float("rate", 1e-5, 1, log=True)) + 3) ** 2
    loss += (trial.suggest_int("depth", 1, 9) - 3) ** 2 / 4
    if trial.suggest_categorical("kind", ["plain", "rich"]) == "rich":
        return loss + (trial.suggest_float("extra", -1, 1) - 0.5) ** 2
    return loss + 0.5


def run_study(sampler, objective, n_trials, **options):
    study = optuna.create_study(sampler=sampler, **options)
    study.optimize(objective, n_trials=n_trials, catch=[ArithmeticError])
    return study


def list_trial_params(study):
    return [trial.params for trial in study.trials]


class TestOptunaSamplerContract(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.SingleOnlySamplerTestCase,
):
    @pytest.fixture(params=["gp", "bandit-bo", "cocabo", "casmopolitan"])
    def sampler(self, request):
        return partial(SAMPLERS[request.param], seed=0, n_startup_trials=4)


class TestEverySampler:
    @pytest.mark.slow
    def test_outperforms_random_search_on_log_integer_and_conditional_space(self, sampler_factory):
        random_losses = [
            run_study(RandomSampler(seed), compute_mixed_loss, 40).best_value for seed in range(9)
        ]
        study = run_study(sampler_factory(), compute_mixed_loss, 40)
        assert study.best_value < np.median(random_losses)

    def test_maximising_negated_objective_equals_minimising(self, sampler_factory):
        negated_study = run_study(
            sampler_factory(), lambda trial: -compute_mixed_loss(trial), 12, direction="maximize"
        )
        study = run_study(sampler_factory(), compute_mixed_loss, 12)
        assert list_trial_params(negated_study) == list_trial_params(study)

    def test_suggestions_depend_on_seed(self, sampler_factory):
        study = run_study(sampler_factory(), compute_mixed_loss, 3)
        reseeded_study = run_study(sampler_factory(seed=1), compute_mixed_loss, 3)
        assert list_trial_params(study) != list_trial_params(reseeded_study)

    @pytest.mark.slow
    def test_new_sampler_resumes_stored_study_deterministically(self, sampler_factory, tmp_path):
        storage_options = {
            "storage": f"sqlite:///{tmp_path}/db",
            "study_name": "x",
            "load_if_exists": True,
        }
        for _ in range(2):
            study = run_study(sampler_factory(), compute_mixed_loss, 7, **storage_options)
        uninterrupted_study = run_study(sampler_factory(), compute_mixed_loss, 14)
        assert list_trial_params(study) == list_trial_params(uninterrupted_study)

    def test_suggestions_conform_to_distributions(self, sampler_factory):
        study = optuna.create_study(sampler=sampler_factory())
        for _ in range(12):
            trial = study.ask(SPACE)
            study.tell(trial, trial.params["size"] - trial.params["even"] + trial.params["shift"])
            assert trial.relative_params in ({}, trial.params)
        for params in list_trial_params(study):
            assert type(params["size"]) is type(params["even"]) is int
            assert params["shift"] % 0.25 == params["even"] % 2 == 0

    @pytest.mark.parametrize("failure_mode", ["raises", "infinite", "pruned"])
    def test_avoids_region_of_failed_trials(self, sampler_factory, failure_mode):
        def objective(trial):
            if (x := trial.suggest_float("x", 0, 1)) < 0.5:
                return (x - 0.3) ** 2
            if failure_mode == "infinite":
                return math.inf
            raise ArithmeticError if failure_mode == "raises" else optuna.TrialPruned

        study = run_study(sampler_factory(), objective, 45)
        assert sum(params["x"] >= 0.5 for params in list_trial_params(study)[15:]) <= 9

    def test_explores_when_all_trials_fail_or_have_equal_loss(self, sampler_factory):
        for get_loss in (lambda: 1 / 0, lambda: 7.0):
            study = run_study(
                sampler_factory(),
                lambda trial, get_loss=get_loss: compute_mixed_loss(trial) * 0 + get_loss(),
                9,
            )
            assert len({params["rate"] for params in list_trial_params(study)}) > 4

    def test_supports_conditional_high_cardinality_categories(self, sampler_factory):
        def objective(trial):
            if trial.suggest_categorical("a", range(3)) == 0:
                return 10.0
            return sum(trial.suggest_categorical(name, range(20)) for name in "bcd")

        assert run_study(sampler_factory(), objective, 40).best_value <= 10

    def test_does_not_duplicate_pending_trials(self, sampler_factory):
        space = {"x": IntDistribution(0, 9), "y": IntDistribution(0, 9)}
        study = optuna.create_study(sampler=sampler_factory())
        for _ in range(10):
            trial = study.ask(space)
            study.tell(trial, (trial.params["x"] - 4) ** 2 + (trial.params["y"] - 5) ** 2)
        assert len({tuple(study.ask(space).params.values()) for _ in range(5)}) == 5


@pytest.mark.slow
def test_postgresql_study_matches_in_memory_study(postgresql):
    url = resolve_url(str(postgresql.directory)).render_as_string(hide_password=False)
    storage = optuna.storages.RDBStorage(url)
    for name, sampler_class in SAMPLERS.items():
        sampler_factory = partial(sampler_class, seed=0, n_startup_trials=3)
        study = run_study(
            sampler_factory(), compute_mixed_loss, 7, storage=storage, study_name=name
        )
        in_memory_study = run_study(sampler_factory(), compute_mixed_loss, 7)
        assert list_trial_params(study) == list_trial_params(in_memory_study)
        optuna.delete_study(study_name=name, storage=storage)
    storage.remove_session()
    storage.engine.dispose()


def test_bandit_bo_finds_best_arm_and_its_optimum():
    def objective(trial):
        c = trial.suggest_categorical("c", range(6))
        x, shift = trial.suggest_float(f"x{c}", -2, 10), 0.05 * c
        peaks = math.exp(-((x - shift - 2) ** 2)) + math.exp(-((x - shift - 6) ** 2) / 10)
        return peaks + 1 / ((x + shift) ** 2 + 1) + c / 2

    study = run_study(BanditBOSampler(seed=0), objective, 52, direction="maximize")
    initial_arms = sorted(params["c"] for params in list_trial_params(study)[:12])
    assert initial_arms == sorted([*range(6)] * 2)
    assert study.best_value > 3.83


def test_casmopolitan_optimises_twenty_binary_parameters():
    def objective(trial):
        mismatch_count = sum(
            trial.suggest_categorical(f"h{index}", (0, 1)) != index % 2 for index in range(20)
        )
        return mismatch_count + trial.suggest_float("x", -1, 1) ** 2

    assert run_study(CasmopolitanSampler(seed=0), objective, 50).best_value < 1


def test_trust_region_grows_shrinks_and_restarts():
    def replay_losses(*losses):
        return TrustRegionState.from_losses(np.array([9.0, 8.0, *losses]), 2, 4, MIN_SIDE_LENGTH)

    assert replay_losses(7, 6, 7, 5).side_length == INITIAL_SIDE_LENGTH
    assert replay_losses(7, 6, 5).side_length == pytest.approx(1.5 * INITIAL_SIDE_LENGTH)
    assert replay_losses(*range(7, -20, -1)).side_length == 1.6
    assert replay_losses(8, 8, 8, 8).side_length == pytest.approx(INITIAL_SIDE_LENGTH / 1.5)
    assert replay_losses(*[8] * 47).start_index == 0
    assert replay_losses(*[8] * 48) == TrustRegionState(
        start_index=50, side_length=INITIAL_SIDE_LENGTH, best_indices=[1]
    )


def test_restart_leaves_converged_trust_region():
    sampler = CasmopolitanSampler(seed=0, n_startup_trials=3, n_trials=10)
    study = run_study(
        sampler, lambda trial: round(abs(trial.suggest_float("x", 0, 1) - 0.1), 1), 45
    )
    losses = np.array([trial.value for trial in study.trials])
    restart_index = TrustRegionState.from_losses(losses, 3, 2, MIN_SIDE_LENGTH).start_index
    x_before, x_after = (
        study.trials[index].params["x"] for index in (restart_index - 1, restart_index)
    )
    assert restart_index > 0
    assert abs(x_before - 0.1) < 0.06 < abs(x_after - x_before)


@given(st.integers(0, 1000), st.integers(1, 3))
def test_perturbed_points_remain_in_search_region(seed, radius):
    rng = np.random.default_rng(seed)
    space = NormalizedSearchSpace(
        {f"h{index}": SPACE["kind"] for index in range(6)} | {"x": SPACE["rate"]}
    )
    [centre] = space.sample_points(rng, 1)
    region = SearchRegion(space, {0: centre[0]}, 0.2, 0.6, centre, radius)
    start_points = region.sample_points(rng, 20)
    points = region.perturb_numeric(region.perturb_categorical(start_points, rng), rng)
    assert (points[:, :6] != centre[:6]).sum(axis=1).max() <= radius
    assert (points[:, 0] == centre[0]).all()
    assert 0.2 <= points[:, 6].min() <= points[:, 6].max() <= 0.6


@given(st.integers(0, 1000))
def test_decoding_then_encoding_preserves_points(seed):
    space = NormalizedSearchSpace(SPACE)
    points = space.sample_points(np.random.default_rng(seed), 5)
    decoded_params = [space.decode_point(point) for point in points]
    assert space.encode_params(decoded_params) == pytest.approx(points)


def test_categorical_threshold_and_nested_conditions_are_inferred():
    def objective(trial):
        noise = trial.suggest_float("noise", 0, 1)
        if trial.suggest_categorical("a", "xyz") != "y" and trial.suggest_float("b", 0, 1) > 0.5:
            trial.suggest_int("c", 0, 5)
        return noise

    study = run_study(RandomSampler(0), objective, 60)
    space = NormalizedSearchSpace(GPSampler().infer_relative_search_space(study, study.trials[0]))
    conditions = infer_conditions(space, space.encode_params(list_trial_params(study)))
    edges = [
        (space.names[condition.parent], space.names[condition.column]) for condition in conditions
    ]
    assert edges == [("a", "b"), ("b", "c")]


@pytest.mark.parametrize(
    ("sampler_factory", "message"),
    [
        (partial(GPSampler, n_startup_trials=-1), "n_startup_trials must be an integer"),
        (partial(CoCaBOSampler, mix=2), "mix must be between 0 and 1"),
        (partial(BanditBOSampler, policy="ucb"), 'policy must be "thompson" or "exp3"'),
        (
            partial(BanditBOSampler, arms=["rate"]),
            "arms must name categorical parameters .* not 'rate'",
        ),
    ],
)
def test_invalid_argument_error_names_parameter(sampler_factory, message):
    with pytest.raises(ValueError, match=message):
        run_study(sampler_factory(), compute_mixed_loss, 3)


def test_proposal_uses_one_blas_thread_and_restores_limit():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    class ThreadRecordingSampler(GPSampler):
        def _propose_point(self, observations, rng):
            proposal_thread_counts.update(get_blas_thread_counts())
            return super()._propose_point(observations, rng)

    study = optuna.create_study(sampler=ThreadRecordingSampler(seed=0, n_startup_trials=2))
    proposal_thread_counts = set()
    with threadpool_limits(2):
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=4)
        assert (proposal_thread_counts, get_blas_thread_counts()) == ({1}, {2})
