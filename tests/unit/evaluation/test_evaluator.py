"""Pipeline evaluation, compared with scikit-learn, and its caching, pruning and smoke tests."""

import pickle
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import toys
from graphs import pipelines
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import cross_val_score

from botpot.data.dataset import Dataset
from botpot.data.splits import Splitting
from botpot.evaluation.cache import ENTRY_OVERHEAD_BYTES, CacheEntry, NodeCache
from botpot.evaluation.evaluator import Evaluator
from botpot.evaluation.metrics import DEFAULT_METRICS, find_scorer
from botpot.evaluation.problem import Problem
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.evaluation.result import EvaluationOptions
from botpot.evaluation.smoke_test import SmokeTest
from botpot.pipelines.ensemble import compute_predictions
from botpot.pipelines.graph import Node, Pipeline
from botpot.pipelines.operator import Operator
from botpot.pipelines.space import Space
from botpot.spaces.registry import build_default_space, build_paper_space


def reduce_estimator_count(operator):
    if "n_estimators" not in operator.fixed:
        return operator
    return replace(operator, fixed={"n_estimators": 4})


@cache
def get_problem(task):
    """Return a problem with missing values, a categorical column and a faster `paper` space."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(0, 2, size=(170, 3)), columns=["a", "b", "c"])
    X["kind"] = rng.choice(["x", "y", "z"], len(X))
    y = X.a * X.b + (X.kind == "x") + rng.normal(0, 0.1, len(X))
    X.loc[::9, "a"] = np.nan
    labels = pd.qcut(y, 3, labels=["low", "mid", "high"])
    dataset = Dataset.from_arrays(X, y if task == "regression" else labels, task)
    space = build_paper_space(task)
    return Problem(
        dataset=dataset,
        splits=Splitting(folds=3).split_rows(dataset.y, task),
        proxy_loss=ProxyLoss.from_metric(DEFAULT_METRICS[task], dataset),
        scorer=find_scorer(DEFAULT_METRICS[task], dataset),
        space=Space(
            [*map(reduce_estimator_count, space.learners)],
            [*map(reduce_estimator_count, space.transformers)],
        ),
        seed=3,
    )


@cache
def get_shared_evaluator(task):
    return Evaluator(get_problem(task), NodeCache(2**28))


def compute_sklearn_loss(problem, pipeline):
    """Return the loss from `cross_val_score`, or None if it raises or is not finite."""
    dataset, model = problem.dataset, problem.build_model(pipeline)
    options = {"cv": problem.splits.folds, "scoring": problem.scorer, "error_score": "raise"}
    with warnings.catch_warnings(action="ignore"):
        try:
            loss = -cross_val_score(model, dataset.X, dataset.y, **options).mean()
        except Exception:
            return None
    return loss if np.isfinite(loss) else None


@pytest.mark.parametrize("task", ["regression", "classification"])
@settings(max_examples=50)
@given(data=st.data())
@pytest.mark.slow
def test_loss_matches_cross_val_score_with_and_without_cache(task, data):
    problem = get_problem(task)
    pipeline = data.draw(pipelines(problem.space).filter(problem.space.allows_pipeline))
    expected = compute_sklearn_loss(problem, pipeline)
    assert Evaluator(problem, NodeCache(0)).evaluate(pipeline).loss == expected
    assert [get_shared_evaluator(task).evaluate(pipeline).loss for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("task", ["regression", "classification"])
@settings(max_examples=25)
@given(data=st.data(), keep=st.booleans())
@pytest.mark.slow
def test_early_stopped_loss_matches_pipeline_with_selected_rounds(task, data, keep):
    space = build_default_space(get_problem(task).dataset.get_metadata())
    problem = replace(get_problem(task), space=space)
    pipeline = data.draw(pipelines(problem.space, 3).filter(problem.space.allows_pipeline))
    result = Evaluator(problem, NodeCache(0)).evaluate(
        pipeline, EvaluationOptions(keep=keep, seconds=1.0)
    )
    assume(result.status != "timeout")
    expected = compute_sklearn_loss(problem, pipeline.with_rounds(result.rounds))
    assert result.loss == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.slow
def test_portfolio_pipelines_beat_baseline_and_saved_models_reproduce_predictions(task):
    space = build_default_space(get_problem(task).dataset.get_metadata())
    problem = replace(get_problem(task), space=space)
    evaluator, X = Evaluator(problem, NodeCache(2**26)), problem.dataset.X
    baseline_loss = problem.compute_baseline_loss(*problem.splits.folds[0])
    for pipeline in problem.space.portfolio:
        artifacts = []
        result = evaluator.evaluate(
            pipeline, EvaluationOptions(keep=True, seconds=2.0), artifacts.append
        )
        assert result.loss < baseline_loss, pipeline
        fold_predictions = [
            compute_predictions(
                model,
                preprocessor.transform(X.iloc[validation_indices]),
                problem.proxy_loss.classes,
            )
            for (preprocessor, model), (_, validation_indices) in zip(
                pickle.loads(artifacts[0].models), problem.splits.folds, strict=True
            )
        ]
        assert artifacts[0].predictions == pytest.approx(np.concatenate(fold_predictions)), pipeline


def test_selected_round_count_beats_much_lower_and_much_higher_counts():
    space = build_default_space(get_problem("classification").dataset.get_metadata())
    problem = replace(get_problem("classification"), space=space)
    evaluator, pipeline = Evaluator(problem, NodeCache(0)), problem.space.portfolio[1]
    early_stopped = evaluator.evaluate(pipeline)
    for rounds in (early_stopped.rounds // 4, early_stopped.rounds * 8):
        assert early_stopped.loss < evaluator.evaluate(pipeline.with_rounds(rounds)).loss


def test_trailing_timeout_applies_only_to_trailing_pipeline():
    problem = get_problem("regression")
    problem = replace(problem, space=build_default_space(problem.dataset.get_metadata()))
    evaluator, pipeline_by_learner = Evaluator(problem, NodeCache(0)), {}
    for pipeline in problem.space.portfolio:
        pipeline_by_learner.setdefault(pipeline.nodes[-1].operator, pipeline)

    def evaluate_learner(learner, trailing_threshold):
        options = EvaluationOptions(pace=[trailing_threshold] * 9, trailing_seconds=1e-9)
        return evaluator.evaluate(pipeline_by_learner[learner], options)

    lightgbm = pipeline_by_learner["LightGBM"]
    assert evaluate_learner("LightGBM", 0).rounds == 8 < evaluator.evaluate(lightgbm).rounds
    assert evaluate_learner("LightGBM", 1e99).loss == evaluator.evaluate(lightgbm).loss
    assert evaluate_learner("Forest", 0).status == "pruned"
    assert evaluate_learner("Forest", 1e99).status == "complete"


def test_pipeline_is_pruned_at_first_fold_where_mean_loss_exceeds_threshold():
    evaluator, artifacts = make_evaluator(), []
    complete = evaluator.evaluate(build_tree_pipeline())
    first_mean, second_mean = complete.fold_losses[0], np.mean(complete.fold_losses[:2])
    strict_options = EvaluationOptions(bar=[first_mean * 1.01, second_mean * 0.99], keep=True)
    pruned = evaluator.evaluate(build_tree_pipeline(), strict_options, artifacts.append)
    assert (pruned.status, pruned.loss, artifacts) == ("pruned", None, [])
    assert pruned.fold_losses == pytest.approx(complete.fold_losses[:2])
    lenient_options = EvaluationOptions(bar=[first_mean * 1.01, second_mean * 1.01, 0])
    assert evaluator.evaluate(build_tree_pipeline(), lenient_options).loss == complete.loss


class CountingTransformer(TransformerMixin, BaseEstimator):
    fit_count = 0

    def __init__(self, unused=0):
        self.unused = unused

    def fit(self, X, y):
        CountingTransformer.fit_count += 1
        return self

    def transform(self, X):
        return X * 2


class MutatingTransformer(CountingTransformer):
    def transform(self, X):
        X[:] = 0
        return X


def make_evaluator(*transformers):
    space = Space(toys.FAST_SPACE.learners, transformers)
    return Evaluator(replace(get_problem("regression"), space=space), NodeCache(2**24))


def build_tree_pipeline(*nodes, depth=2):
    """Return a linear pipeline of `nodes`, followed by a decision tree."""
    chain = [replace(node, inputs=(index - 1,)) for index, node in enumerate(nodes)]
    root = Node("DecisionTreeRegressor", {"max_depth": depth}, (len(nodes) - 1,))
    return Pipeline([*chain, root])


def test_shared_prefix_is_fitted_once_per_fold_but_included_in_cost():
    evaluator = make_evaluator(Operator(CountingTransformer))
    CountingTransformer.fit_count = 0
    first, second = (
        evaluator.evaluate(build_tree_pipeline(Node("CountingTransformer"), depth=depth))
        for depth in (2, 3)
    )
    assert CountingTransformer.fit_count == 3
    assert first.cost == first.seconds
    assert second.cost > second.seconds


def test_unchanged_node_output_does_not_refit_downstream_nodes():
    evaluator = make_evaluator(
        Operator(CountingTransformer, {"unused": toys.OFFSET_PARAMETERS["offset"]})
    )
    CountingTransformer.fit_count = 0
    for unused in (1, 2):
        first_node = Node("CountingTransformer", {"unused": unused})
        evaluator.evaluate(
            build_tree_pipeline(first_node, Node("CountingTransformer", {"unused": 0}))
        )
    assert CountingTransformer.fit_count == 3 + 3 + 3


def test_operator_cannot_mutate_cached_arrays():
    evaluator = make_evaluator(Operator(MutatingTransformer))
    assert "read-only" in evaluator.evaluate(build_tree_pipeline(Node("MutatingTransformer"))).error
    loss = evaluator.evaluate(build_tree_pipeline()).loss
    assert loss == compute_sklearn_loss(evaluator.problem, build_tree_pipeline())


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_non_finite_score_fails_evaluation(score):
    problem = replace(make_evaluator().problem, scorer=lambda *_: score)
    result = Evaluator(problem, NodeCache(0)).evaluate(build_tree_pipeline())
    assert (result.status, result.loss) == ("failed", None)
    assert f"the scorer returned {score}" in result.error


def test_custom_scorer_receives_full_model_and_raw_columns():
    def score_subset(model, X, y):
        return -np.abs(model.predict(X) - y)[(X["kind"] == "x").to_numpy()].mean()

    problem = replace(make_evaluator().problem, scorer=score_subset)
    loss = Evaluator(problem, NodeCache(2**24)).evaluate(build_tree_pipeline()).loss
    assert loss == compute_sklearn_loss(problem, build_tree_pipeline()) > 0


def test_smoke_test_rejects_only_failing_pipeline():
    smoke_test = SmokeTest(get_problem("classification"), NodeCache(0))
    naive_bayes = Node("MultinomialNB", {"alpha": 1.0, "fit_prior": True}, (0,))
    assert not smoke_test.accepts_pipeline(Pipeline([Node("StandardScaler"), naive_bayes]))
    assert smoke_test.accepts_pipeline(Pipeline([Node("MinMaxScaler"), naive_bayes]))


def test_smoke_test_accepts_failing_pipeline_with_too_many_columns_to_test(monkeypatch):
    monkeypatch.setattr("botpot.evaluation.smoke_test.MAX_INPUT_COLUMNS", 1)
    smoke_test = SmokeTest(get_problem("classification"), NodeCache(0))
    naive_bayes = Node("MultinomialNB", {"alpha": 1.0, "fit_prior": True}, (0,))
    assert smoke_test.accepts_pipeline(Pipeline([Node("StandardScaler"), naive_bayes]))


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=80))
def test_cache_evicts_least_recently_used_entries_at_byte_limit(operations):
    node_cache, recent_keys = NodeCache(8 * ENTRY_OVERHEAD_BYTES), []
    for is_write, key in operations:
        is_hit = node_cache.get(key) is not None
        assert is_hit == (key in recent_keys)
        if is_write and not is_hit:
            node_cache.put(key, CacheEntry(0.0, 0.0))
        if is_write or is_hit:
            other_keys = [recent_key for recent_key in recent_keys if recent_key != key]
            recent_keys = [*other_keys, key][-8:]
        assert node_cache.currsize == len(recent_keys) * ENTRY_OVERHEAD_BYTES
