"""Operator overrides, decision thresholds and termination criteria."""

import numpy as np
import pytest
from graphs import pipelines
from hypothesis import given
from simulation import TUNABLE_SPACE, simulate_search
from sklearn.metrics import f1_score, get_scorer

from botpot.ensemble.thresholds import needs_threshold, tune_class_weights
from botpot.exceptions import InputError
from botpot.pipelines.parser import parse_pipeline
from botpot.search.methods.paper import RandomSearch
from botpot.search.termination import check_termination
from botpot.spaces.override_settings import OperatorOverrides
from botpot.spaces.overrides import apply_overrides
from botpot.spaces.registry import build_example_space, build_paper_space, get_operator_names

SPACE = build_example_space("default", "regression")
HUBER_IMPORT_PATH = "sklearn.linear_model:HuberRegressor"


def override_space(**settings):
    return apply_overrides(
        SPACE, OperatorOverrides.parse(settings), "regression", get_operator_names("default")
    )


def get_names(operators):
    return [operator.name for operator in operators]


def test_including_learners_keeps_transformers_and_filters_portfolio():
    space, _ = override_space(include=["Ridge", "LightGBM", "Logistic"], exclude=["Pairs"])
    assert get_names(space.learners) == ["LightGBM", "Ridge"]
    assert set(get_names(SPACE.transformers)) - set(get_names(space.transformers)) == {"Pairs"}
    assert {pipeline.nodes[-1].operator for pipeline in space.portfolio} == {"LightGBM", "Ridge"}
    assert get_names(override_space(include=["Squash"])[0].operators) == [
        *get_names(SPACE.learners),
        "Squash",
    ]


def test_range_override_also_clips_portfolio():
    space, _ = override_space(ranges={"LightGBM.num_leaves": [3, 7], "Network.depth": [1]})
    portfolio_values = [pipeline.values for pipeline in space.portfolio]
    assert {values.get("LightGBM.num_leaves") for values in portfolio_values} == {None, 5, 7}
    assert {values.get("Network.depth") for values in portfolio_values} == {None, 1}
    assert space["LightGBM"].parameters["num_leaves"].grid == (3, 4, 5, 6, 7)


def test_added_learner_is_second_in_portfolio_and_uses_its_ranges():
    space, _ = override_space(
        add=[{"estimator": HUBER_IMPORT_PATH, "ranges": {"alpha": [1e-4, 1]}}]
    )
    assert str(space.portfolio[1]) == "HuberRegressor(data, alpha=0.01)"
    assert space["HuberRegressor"].build_estimator({"alpha": 0.5}, 0).alpha == 0.5


def test_start_pipeline_gets_default_values_or_is_imported():
    _, start_pipelines = override_space(start=["Forest(Squash, extra=True)", HUBER_IMPORT_PATH])
    assert list(map(str, start_pipelines)) == [
        "Forest(Squash(data), extra=True, max_features=0.35, min_samples_leaf=4)",
        "HuberRegressor(data)",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["LightGMB"]}, 'did you mean "LightGBM"'),
        ({"include": ["Logistic"]}, "no learner is left"),
        ({"ranges": {"LightGBM.leaves": [2, 8]}}, "LightGBM cannot have leaves"),
        ({"ranges": {"LightGBM.num_leaves": [8, 2]}}, "must be finite and increasing"),
        ({"ranges": {"LightGBM.num_leaves": ["many"]}}, "takes numbers"),
        (
            {"add": [{"estimator": HUBER_IMPORT_PATH, "ranges": {"alpha": [-1, 1]}}]},
            "cannot have alpha = -1",
        ),
        ({"add": ["sklearn.svm:SVC"]}, "SVC is not for regression"),
        ({"add": ["math:pi"]}, "not a scikit-learn estimator"),
        ({"start": ["Squash(data)"]}, "must end in a learner"),
        ({"start": ["Forest(data, max_features=7)"]}, "outside its range"),
        ({"start": ["Ridge(data) + 1"]}, "is not a pipeline"),
        ({"start": ["Ridge(data, alpha=print(1))"]}, "is not a pipeline"),
    ],
)
def test_invalid_override_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        override_space(**settings)


@given(pipelines(build_paper_space("regression")))
def test_pipeline_string_round_trips_through_parser(pipeline):
    assert parse_pipeline(str(pipeline)) == pipeline


def test_f1_threshold_is_near_half_of_maximum_f1():
    rng = np.random.default_rng(0)
    positive_probability = rng.beta(0.4, 8, 20_000)
    y = rng.random(len(positive_probability)) < positive_probability
    probabilities = np.column_stack([1 - positive_probability, positive_probability])
    threshold, _ = tune_class_weights(probabilities, lambda labels: f1_score(y, labels))
    # The optimal threshold is max(F1) / 2 (Lipton, Elkan and Naryanaswamy, ECML 2014).
    assert threshold == pytest.approx(f1_score(y, positive_probability > threshold) / 2, rel=0.25)


def test_threshold_is_tuned_only_for_label_metrics_with_trade_off():
    metrics = ("f1", "balanced_accuracy", "accuracy", "recall", "roc_auc", "neg_brier_score")
    tuned_metrics = [
        metric for metric in metrics if needs_threshold(metric, get_scorer(metric), np.arange(2))
    ]
    assert tuned_metrics == ["f1", "balanced_accuracy"]


def test_stagnation_is_counted_from_last_significant_improvement():
    losses = iter([9, 5, 7, 4.99999, 8, 6])
    history = simulate_search(RandomSearch(population=2), 6, TUNABLE_SPACE, lambda *_: next(losses))
    assert check_termination(history, max_trials_without_improvement=4, target_loss=None)
    assert not check_termination(history, max_trials_without_improvement=5, target_loss=4)
    assert check_termination(history, max_trials_without_improvement=None, target_loss=5)
