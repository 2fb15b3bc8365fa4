import os
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
import toys
from nbclient import NotebookClient
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.metrics import r2_score
from sklearn.model_selection import (
    PredefinedSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import TESTS_DIRECTORY

from botpot import BOTPOTClassifier, BOTPOTRegressor
from botpot.exceptions import InputError, SearchError

X, Y = load_diabetes(return_X_y=True, as_frame=True)
MINIMAL_SEARCH_OPTIONS = {"max_evaluations": 2, "cv": 2, "random_state": 0}

USER_CODE = """
from sklearn.datasets import load_diabetes
from botpot import BOTPOTRegressor

def score_max_error(model, X, y):
    return -abs(model.predict(X) - y).max()

print("top of the script")
X, y = load_diabetes(return_X_y=True)
model = BOTPOTRegressor(max_evaluations=3, cv=2, n_jobs=2, scoring=score_max_error, random_state=0)
print(model.fit(X, y).predict(X).shape, len(model.trials_))
"""


@parametrize_with_checks(
    [
        BOTPOTRegressor(**MINIMAL_SEARCH_OPTIONS),
        BOTPOTClassifier(**MINIMAL_SEARCH_OPTIONS),
    ]
)
def test_estimator_passes_the_scikit_learn_checks(estimator, check, monkeypatch):
    # scikit-learn skips its array API check unless SCIPY_ARRAY_API is set.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


def test_pipeline_is_a_standard_estimator_that_reproduces_the_cv_loss():
    cv = TimeSeriesSplit(3)
    search = BOTPOTRegressor(
        max_evaluations=15,
        space=toys.FAST_SPACE,
        ensemble=0,
        cv=cv,
        scoring="neg_mean_absolute_error",
    )
    model = search.fit(X, Y).pipeline_
    scores = cross_val_score(clone(model), X, Y, cv=cv, scoring="neg_mean_absolute_error")
    assert -scores.mean() == search.cv_loss_ == search.trials_.loss.min()
    assert np.array_equal(search.predict(X), clone(model).fit(X, Y).predict(X))


@pytest.mark.parametrize(
    ("ensemble", "start_pipeline"),
    [(0, "Ridge(Relevant(Pairs(StandardScaler)))"), (1, "Ridge(Ramps(StandardScaler), Squash)")],
)
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_global_scikit_learn_config_does_not_change_the_model(ensemble, start_pipeline):
    weights = np.arange(len(Y)) % 2 + 0.5
    search = BOTPOTRegressor(max_evaluations=1, random_state=0, ensemble=ensemble)
    search.set_params(operators={"start": [start_pipeline], "include": ["Ridge"]})
    expected = clone(search).fit(X, Y, sample_weight=weights).predict(X)
    with config_context(transform_output="pandas", enable_metadata_routing=True):
        routing_pipeline = make_pipeline(search.set_fit_request(sample_weight=True))
        assert np.array_equal(
            routing_pipeline.fit(X, Y, sample_weight=weights).predict(X), expected
        )
        model = search.pipeline_
        if ensemble:
            model = clone(model).fit(X, Y, sample_weight=weights)
        assert model.predict(X) == pytest.approx(expected)
        assert model.score(X, Y) == pytest.approx(r2_score(Y, expected))


def test_validation_size_is_rejected_with_a_predefined_split():
    search = BOTPOTRegressor(cv=PredefinedSplit(np.arange(len(Y)) % 2), validation_size=0.2)
    with pytest.raises(InputError, match="the splitter failed"):
        search.fit(X, Y)


def test_brier_score_accepts_string_labels():
    labels = np.where(Y > 140, "high", "low")
    model = BOTPOTClassifier(**MINIMAL_SEARCH_OPTIONS, scoring="neg_brier_score", ensemble=0).fit(
        X, labels
    )
    folds = StratifiedKFold(2, shuffle=True, random_state=0)
    scores = cross_val_score(
        model.pipeline_, X, labels == "low", cv=folds, scoring="neg_brier_score"
    )
    assert model.cv_loss_ == pytest.approx(-scores.mean(), rel=0.02)


def test_classifier_accepts_categorical_columns_missing_values_and_string_labels():
    frame = load_iris(as_frame=True).frame
    labels = frame.pop("target").map(dict(enumerate(["setosa", "versicolor", "virginica"])))
    frame["long"] = pd.Categorical(np.where(frame.iloc[:, 2] > 4.8, "yes", "no"))
    frame.iloc[::7, 0] = np.nan
    model = BOTPOTClassifier(max_evaluations=6, cv=2, random_state=0).fit(frame, labels)
    assert model.score(frame, labels) > 0.9
    assert model.predict_proba(frame.assign(long="unseen")).sum(axis=1) == pytest.approx(1)
    assert model.classes_.tolist() == ["setosa", "versicolor", "virginica"]


def test_refitting_with_the_same_output_dir_resumes_the_search(tmp_path):
    model = BOTPOTRegressor(
        max_evaluations=10, method="tpot-base", space=toys.FAST_SPACE, output_dir=tmp_path
    )
    initial_trials = model.fit(X, Y).trials_
    resumed_trials = model.set_params(max_evaluations=20).fit(X, Y).trials_
    assert len(resumed_trials) == 20
    assert resumed_trials.finished_at[:10].equals(initial_trials.finished_at)
    with pytest.raises(InputError, match="has changed"):
        model.fit(X, Y + 1)


def test_search_resumes_with_an_equal_scorer_and_rejects_a_changed_one(tmp_path):
    def build_scorer(exponent):
        return lambda model, X, y: -(abs(model.predict(X) - y) ** exponent).mean()

    model = BOTPOTRegressor(method="tpot-base", space=toys.FAST_SPACE, cv=2, output_dir=tmp_path)
    model.set_params(max_evaluations=2, scoring=build_scorer(1)).fit(X, Y)
    assert len(model.set_params(max_evaluations=3, scoring=build_scorer(1)).fit(X, Y).trials_) == 3
    with pytest.raises(InputError, match="metric was 'custom:"):
        model.set_params(scoring=build_scorer(2)).fit(X, Y)


def test_scorer_in_main_may_use_lazy_imports_and_is_rejected_after_its_class_changes(tmp_path):
    script = """
lazy import statistics
import numpy, pytest, toys
from sklearn.datasets import load_diabetes
from botpot import BOTPOTRegressor

STRIDED, NAMES = numpy.arange(10.0)[::2], {"a", "b", "c"}

def compute_error(errors):
    return statistics.median(errors) + STRIDED[0] + ("d" in NAMES)

class Scorer:
    exponent = 1

    def __call__(self, model, X, y):
        return -compute_error(abs(model.predict(X) - y) ** self.exponent)

def run_search(budget):
    model = BOTPOTRegressor(method="tpot-base", space=toys.FAST_SPACE, cv=2, output_dir="out")
    model.set_params(max_evaluations=budget, scoring=Scorer())
    return model.fit(*load_diabetes(return_X_y=True))

assert [len(run_search(budget).trials_) for budget in (2, 3)] == [2, 3]
Scorer.exponent = 2
with pytest.raises(ValueError, match="metric was 'custom:"):
    run_search(3)
assert Scorer.exponent == 2
"""
    environment = os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_search_raises_search_error_when_all_trials_fail():
    with pytest.raises(SearchError, match=r"FailingRegressor\.fit always fails"):
        BOTPOTRegressor(max_evaluations=5, space=toys.FAILING_SPACE).fit(X, Y)


def test_script_runs_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(USER_CODE)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output == "top of the script\n(442,) 3\n"


def test_estimator_fits_in_a_notebook(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(USER_CODE)])
    NotebookClient(notebook, kernel_name="python3", timeout=200).execute(cwd=tmp_path)
    assert "".join(output.text for output in notebook.cells[0].outputs).endswith("(442,) 3\n")
