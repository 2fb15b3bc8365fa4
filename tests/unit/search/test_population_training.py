"""Tests of population-based training on synthetic losses, and of learners with schedules."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from simulation import simulate_search
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from botpot.data.dataset import Dataset
from botpot.data.splits import Splitting
from botpot.evaluation.cache import NodeCache
from botpot.evaluation.evaluator import Evaluator
from botpot.evaluation.metrics import DEFAULT_METRICS, find_scorer
from botpot.evaluation.problem import Problem
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.exceptions import InputError
from botpot.pipelines import schedules
from botpot.pipelines.graph import Node, Pipeline
from botpot.pipelines.learners.boosting import LightGBM
from botpot.pipelines.learners.network import Network
from botpot.search.method import plan_next_step
from botpot.search.methods.population_training import PB2, PBT, PB2Mix
from botpot.spaces.override_settings import OperatorOverrides
from botpot.spaces.overrides import apply_overrides
from botpot.spaces.registry import build_example_space, build_paper_space
from botpot.storage.artifact_store import ArtifactStore

SPACE = build_example_space("default", "regression")
X = np.random.default_rng(0).normal(size=(200, 4))
TARGETS = {
    "plain": X[:, 0] * X[:, 1],
    "poisson": np.exp(X[:, 0]),
    "classes": np.digitize(X[:, 0], [-0.5, 0.5]),
}
LEARNERS = [
    LightGBM(min_data_in_leaf=3, bagging_fraction=0.7, feature_fraction=0.5, rounds=30),
    Network(width=8, dropout=0.2, rounds=30),
]


def compute_schedule_loss(pipeline, _source):
    """Return a loss whose optimal learning rate decays by a factor of 0.75 per interval."""
    loss = 0.0
    while pipeline:
        optimal_rate = 0.2 * 0.75 ** (len(schedules.get_phases(pipeline)) - 1)
        loss -= 3 - abs(math.log(schedules.get_settings(pipeline)["learning_rate"] / optimal_rate))
        pipeline = schedules.get_parent(pipeline)
    return loss


@pytest.mark.parametrize("method_class", [PBT, PB2, PB2Mix])
class TestEveryMethod:
    def test_worst_quartile_copies_best_quartile_and_others_continue(self, method_class):
        method = method_class(population=8)
        trials = simulate_search(method, 32, SPACE, compute_schedule_loss).trials
        for start in (0, 8, 16):
            parent_trials = sorted(trials[start : start + 8], key=lambda trial: trial.sort_key)
            ranked = [trial.pipeline for trial in parent_trials]
            children = [trial.pipeline for trial in trials[start + 8 : start + 16]]
            assert [schedules.get_parent(child) for child in children[:6]] == ranked[:6]
            assert {schedules.get_parent(child) for child in children[6:]} <= set(ranked[:2])
            has_changes = [bool(schedules.get_phases(child)[-1][1]) for child in children]
            assert has_changes == [False] * 6 + [True] * 2

    def test_schedule_has_lower_loss_than_fixed_hyperparameters(self, method_class):
        def compute_best_loss(seed, **options):
            method = method_class(population=8, **options)
            return simulate_search(method, 80, SPACE, compute_schedule_loss, seed=seed).best.loss

        differences = [
            compute_best_loss(seed) - compute_best_loss(seed, replaced=0) for seed in range(3)
        ]
        assert sum(differences) < 0

    def test_plan_is_unchanged_when_history_is_rebuilt(self, method_class):
        incremental, rebuilt = (
            simulate_search(
                method_class(population=4),
                22,
                SPACE,
                compute_schedule_loss,
                rebuild_history=rebuild,
            )
            for rebuild in (0, 1)
        )
        assert incremental.trials == rebuilt.trials
        assert len(incremental.trials) == 22

    def test_failed_member_is_replaced(self, method_class):
        def compute_loss(pipeline, source):
            return (
                None
                if schedules.get_settings(pipeline)["extra_trees"]
                else compute_schedule_loss(pipeline, source)
            )

        history = simulate_search(method_class(population=6), 36, SPACE, compute_loss)
        assert any(trial.loss is None for trial in history.trials[:12])
        assert all(history.by_key[key].loss for step in history.steps for key in step.population)
        assert len(schedules.get_phases(history.best.pipeline)) >= 5

    def test_stagnant_population_is_restarted(self, method_class):
        method = method_class(population=2, early_stop=2)
        trials = simulate_search(method, 12, SPACE, lambda *_: 1.0).trials
        assert [schedules.get_rounds(trial.pipeline) for trial in trials[::2]] == [20, 40, 60] * 2


def test_population_truncated_by_budget_resumes_with_all_members():
    history = simulate_search(PBT(population=8), 17, SPACE, compute_schedule_loss)
    history.allowance = replace(history.allowance, total=100, spent=17)
    assert len(plan_next_step(PBT(population=8), history, 0).population) == 6


def test_pruning_and_range_for_rounds_are_rejected():
    with pytest.raises(InputError, match="would prune every new population"):
        PB2.parse({"racing": True})
    overrides = OperatorOverrides(ranges={"LightGBM.rounds": (100,)})
    space_with_rounds = apply_overrides(SPACE, overrides, "regression")[0]
    with pytest.raises(InputError, match="rounds has a range"):
        PBT().check(space_with_rounds)


def test_space_without_schedulable_learner_is_rejected():
    with pytest.raises(
        InputError, match=r'no learner "Ridge" .* set learner to LightGBM or Network'
    ):
        PBT(learner="Ridge").check(SPACE)
    with pytest.raises(InputError, match='in the "default" space'):
        PBT().check(build_paper_space("regression"))


@pytest.mark.parametrize("learner", LEARNERS, ids=lambda learner: type(learner).__name__)
class TestEveryScheduledLearner:
    @pytest.mark.parametrize("target", TARGETS)
    def test_training_from_checkpoint_equals_uninterrupted_training(self, learner, target):
        schedule = '[[10, {"learning_rate": 0.03}], [20, {}]]'
        uninterrupted = clone(learner).set_params(target=target, schedule=schedule)
        checkpoint = None
        for rounds in (10, 20, 30):
            resumed = clone(uninterrupted)
            resumed.start_training(X, TARGETS[target], X[:50])
            if checkpoint:
                resumed.restore_checkpoint(pickle.loads(checkpoint))
            resumed.train_until(rounds)
            validation_predictions = resumed.predict_validation(rounds)
            model = resumed.get_snapshot(rounds)
            checkpoint = pickle.dumps(resumed.create_checkpoint())
        method_name = "predict_proba" if target == "classes" else "predict"
        expected = getattr(uninterrupted.fit(X, TARGETS[target]), method_name)(X[:50])
        assert np.array_equal(getattr(model, method_name)(X[:50]), expected)
        assert validation_predictions == pytest.approx(expected)

    def test_hyperparameters_change_at_scheduled_round(self, learner):
        def fit_and_predict(**settings):
            return clone(learner).set_params(**settings).fit(X, TARGETS["plain"]).predict(X)

        after_400_rounds = fit_and_predict(schedule='[[10, {"learning_rate": 1e-12}]]', rounds=400)
        after_200_rounds = fit_and_predict(schedule='[[10, {"learning_rate": 1e-12}]]', rounds=200)
        assert after_400_rounds == pytest.approx(after_200_rounds, abs=1e-4)
        assert after_400_rounds != pytest.approx(
            fit_and_predict(schedule="[[10, {}]]", rounds=400), abs=0.1
        )
        assert np.array_equal(
            fit_and_predict(schedule='[[30, {"learning_rate": 1}]]'), fit_and_predict()
        )

    def test_unschedulable_parameter_is_rejected(self, learner):
        with pytest.raises(ValueError, match="not target"):
            clone(learner).set_params(schedule='[[5, {"target": "log"}]]').fit(X, X[:, 0])


def make_regression_problem():
    """Return a three-fold problem with missing values and a categorical column."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.uniform(0, 2, size=(170, 3)), columns=["a", "b", "c"])
    features["category"] = rng.choice(["x", "y", "z"], len(features))
    y = features.a * features.b + (features.category == "x") + rng.normal(0, 0.1, len(features))
    features.loc[::9, "a"] = np.nan
    dataset = Dataset.from_arrays(features, y, "regression")
    metric = DEFAULT_METRICS["regression"]
    return Problem(
        dataset=dataset,
        splits=Splitting(folds=3).split_rows(dataset.y, "regression"),
        proxy_loss=ProxyLoss.from_metric(metric, dataset),
        scorer=find_scorer(metric, dataset),
        space=SPACE,
        seed=3,
    )


@pytest.mark.parametrize("name", ["LightGBM", "Network"])
def test_resumed_and_replayed_evaluations_match_cross_val_score(name, tmp_path, monkeypatch):
    problem, store = make_regression_problem(), ArtifactStore(tmp_path)
    evaluator = Evaluator(problem, NodeCache(0))
    values = SPACE[name].sample_values(np.random.default_rng(0))
    pipeline = schedules.start_schedule(Pipeline([Node(name, values)]), 10)
    for rate in (0.01, 0.02):
        evaluator.evaluate(pipeline, checkpoint_store=store)
        pipeline = schedules.extend_schedule(pipeline, {"learning_rate": rate}, 10)
    replayed = evaluator.evaluate(pipeline)
    dataset, model = problem.dataset, problem.build_model(pipeline)
    scores = cross_val_score(
        model, dataset.X, dataset.y, cv=problem.splits.folds, scoring=problem.scorer
    )
    assert replayed.loss == pytest.approx(-scores.mean())
    assert 0 < replayed.cost < replayed.seconds

    round_counts, train_phase = [], SPACE[name].make._train_phase

    def record_and_train_phase(self, rounds):
        round_counts.append(rounds - self._training.rounds)
        train_phase(self, rounds)

    monkeypatch.setattr(SPACE[name].make, "_train_phase", record_and_train_phase)
    assert evaluator.evaluate(pipeline, checkpoint_store=store).fold_losses == replayed.fold_losses
    assert sum(round_counts) == 10 * len(scores)
