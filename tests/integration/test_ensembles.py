"""End-to-end tests of the default method and space, from a dataset to the final ensemble."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import support
from sklearn import datasets
from sklearn.base import clone
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import TimeSeriesSplit
from support import DETERMINISTIC_COLUMNS, count_finished_trials, start_botpot, wait_until
from threadpoolctl import threadpool_limits

from botpot import BOTPOTClassifier, BOTPOTRegressor
from botpot.analysis import load
from botpot.data.dataset import Dataset
from botpot.exceptions import InputError
from botpot.spaces.registry import build_default_space

X, Y = datasets.load_diabetes(return_X_y=True, as_frame=True)


def run_bo_race(path, evaluations=10, **settings):
    settings = {"methods": ["tpot-bo-race"], "budget": {"evaluations": evaluations}} | settings
    return support.run_experiment(path, "default", **settings)


def fit_clone_single_threaded(model, X, y):
    """Fit a clone of `model` on one thread, as a worker slot does.

    The thread count affects the order of floating-point summation, and therefore rounding.
    """
    with threadpool_limits(1):
        return clone(model).fit(X, y)


def load_splits(path, dataset_name="diabetes"):
    with np.load(path / "data" / dataset_name / "splits-0.npz") as arrays:
        return dict(arrays)


def test_default_search_is_deterministic_across_slot_counts_and_budget_extension(tmp_path):
    run_bo_race(tmp_path / "a", 30)
    extended = run_bo_race(tmp_path / "a", 45)
    direct = run_bo_race(tmp_path / "b", 45, slots=3)
    assert extended.trials[DETERMINISTIC_COLUMNS].equals(direct.trials[DETERMINISTIC_COLUMNS])
    assert {"portfolio", "nudge"} <= set(direct.trials.source)
    assert "pruned" in set(direct.trials.status)
    assert direct.runs.failures[0] == 0
    assert np.array_equal(extended.model().predict(X), direct.model().predict(X))
    support.assert_optuna_has_every_trial_once(tmp_path / "a")


@pytest.mark.parametrize("dataset_name", ["diabetes", "wine"])
def test_reported_losses_match_final_model_and_its_refitted_clone(tmp_path, dataset_name):
    results = run_bo_race(tmp_path, datasets=[{"sklearn": dataset_name}])
    [summary] = results.summaries.values()
    model, splits = results.model(), load_splits(tmp_path, dataset_name)
    X, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True, as_frame=True)
    predict_method = "predict" if dataset_name == "diabetes" else "predict_proba"
    metric = mean_squared_error if dataset_name == "diabetes" else log_loss
    predictions = getattr(model, predict_method)(X.iloc[splits["test"]])
    assert metric(y.iloc[splits["test"]], predictions) == pytest.approx(summary["test_loss"])
    refitted = fit_clone_single_threaded(model, X.iloc[splits["train"]], y.iloc[splits["train"]])
    assert getattr(refitted, predict_method)(X.iloc[splits["test"]]) == pytest.approx(predictions)

    def compute_fold_loss(fold_index):
        validation_indices = splits[f"score_{fold_index}"]
        fold_model = clone(model).set_fitted_parts(y, [model.copies_[fold_index]])
        fold_predictions = getattr(fold_model, predict_method)(X.iloc[validation_indices])
        return metric(y.iloc[validation_indices], fold_predictions)

    fold_losses = [compute_fold_loss(fold_index) for fold_index in range(2)]
    assert np.mean(fold_losses) == pytest.approx(summary["cv_loss"])
    assert sum(member["weight"] for member in summary["members"]) == pytest.approx(1)
    assert summary["single_cv_loss"] == results.trials.loss.min()


def test_refit_trains_on_holdout_rows_without_changing_test_loss(tmp_path):
    without_refit = run_bo_race(tmp_path / "a")
    with_refit = run_bo_race(tmp_path / "b", refit=True)
    assert with_refit.runs.test_loss[0] == without_refit.runs.test_loss[0]
    model, test_indices = with_refit.model(), load_splits(tmp_path / "b")["test"]
    refitted_loss = mean_squared_error(Y[test_indices], model.predict(X.iloc[test_indices]))
    assert refitted_loss < with_refit.runs.test_loss[0]
    assert clone(model).fit(X, Y).predict(X) == pytest.approx(model.predict(X))


@pytest.mark.parametrize("max_members", [0, 1, 2])
def test_ensemble_size_can_be_limited_or_ensembling_disabled(max_members):
    model = BOTPOTRegressor(max_evaluations=8, cv=2, ensemble=max_members, random_state=0).fit(X, Y)
    assert len(model.members_) == max(1, max_members)
    assert hasattr(model.pipeline_, "members") == (max_members > 0)


def test_paper_methods_support_racing_and_ensembles(tmp_path):
    methods = ["tpot-base", {"name": "tpot-base", "label": "raced", "racing": True, "ensemble": 5}]
    results = support.run_experiment(
        tmp_path, methods=methods, population=12, budget={"evaluations": 60}
    )
    base_summary, racing_summary = results.summaries.values()
    assert results.trials.groupby("method").status.agg(set).to_dict() == {
        "tpot-base": {"complete"},
        "raced": {"complete", "pruned"},
    }
    assert len(base_summary["members"]) == 1 < len(racing_summary["members"])
    assert racing_summary["cv_loss"] < racing_summary["single_cv_loss"]


def test_time_series_split_fits_members_on_all_rows():
    model = BOTPOTRegressor(max_evaluations=6, cv=TimeSeriesSplit(3), random_state=0).fit(X, Y)
    assert model.pipeline_.copies_ == []
    refitted = fit_clone_single_threaded(model.pipeline_, X, Y)
    assert refitted.predict(X) == pytest.approx(model.predict(X))


def test_ensemble_is_no_worse_than_best_pipeline_with_f1_scoring():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    model = BOTPOTClassifier(max_evaluations=8, cv=2, scoring="f1", random_state=0).fit(X, y)
    assert -1 <= model.cv_loss_ <= model.trials_.loss.min() < -0.9


def test_killed_run_model_predicts_consistently_without_search_dependencies(tmp_path):
    directory = support.prepare_experiment(
        tmp_path, "default", methods=["tpot-bo-race"], budget={"time": 300}
    )
    with start_botpot("worker", tmp_path, "--workers", 1):
        wait_until(lambda: count_finished_trials(tmp_path) >= 8)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(load(directory.path).model()))
    script = """
import pickle, sys
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score
model, (X, y) = pickle.load(open("model.pkl", "rb")), load_diabetes(return_X_y=True)
assert r2_score(y, model.predict(X)) > 0.4
assert np.allclose(model.predict(X[5:6]), model.predict(X)[5], rtol=1e-6)
assert not {"tpot", "optuna", "sqlalchemy", "psycopg2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_metric_undefined_for_rare_class_raises_error_naming_the_class():
    labels = np.where(np.arange(len(X)) < 4, "rare", "usual")
    with pytest.raises(InputError, match='class "rare" has 4 training rows'):
        BOTPOTClassifier(max_evaluations=2, scoring="roc_auc").fit(X, labels)


def test_cloned_pairs_transformer_is_identical_for_integer_and_float_targets():
    dataset = Dataset.from_arrays(X, Y, "regression")
    pairs = build_default_space(dataset.get_metadata())["Pairs"].build_estimator(
        {"columns": 4, "kind": "product"}, 0
    )
    outputs = [clone(pairs).fit_transform(X.to_numpy(), Y.astype(dtype)) for dtype in (int, float)]
    assert np.array_equal(*outputs)
