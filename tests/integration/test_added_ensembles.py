"""Every estimator of `sklearn.ensemble` can be added to a search."""

from pathlib import Path

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.base import BaseEstimator
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support import run_botpot

from botpot.analysis import load

REGRESSORS = [("linear", Ridge()), ("tree", DecisionTreeRegressor(max_depth=3))]
CLASSIFIERS = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=3))]
# These classes have a required argument, so they are added as instances.
StackingRegressor = ensemble.StackingRegressor(REGRESSORS)
StackingClassifier = ensemble.StackingClassifier(CLASSIFIERS)
VotingRegressor = ensemble.VotingRegressor(REGRESSORS)
VotingClassifier = ensemble.VotingClassifier(CLASSIFIERS, voting="soft")

ESTIMATOR_NAMES = [
    name
    for name in ensemble.__all__
    if issubclass(getattr(ensemble, name), BaseEstimator) and name != "BaseEnsemble"
]


@pytest.mark.parametrize(
    ("task", "suffix", "linear_learner"),
    [("regression", "Regressor", "Ridge"), ("classification", "Classifier", "Logistic")],
)
def test_every_ensemble_estimator_is_evaluated_when_added(task, suffix, linear_learner, tmp_path):
    X, y = make_classification(120, 5, random_state=0)
    np.savetxt(tmp_path / "rows.csv", np.c_[X, y], delimiter=",")
    learners = [name for name in ESTIMATOR_NAMES if name.endswith(suffix)]
    transformers = [
        name for name in ESTIMATOR_NAMES if not name.endswith(("Regressor", "Classifier"))
    ]
    assert (len(learners), transformers) == (8, ["IsolationForest", "RandomTreesEmbedding"])
    pipelines = [f"{name}(data)" for name in learners]
    pipelines += [f"{linear_learner}({name}(data))" for name in transformers]
    pipelines.append("LightGBM(RandomTreesEmbedding(data))")  # Its input is a sparse matrix.

    arguments = [f"--start={pipeline}" for pipeline in pipelines]
    for name in (*learners, *transformers):
        arguments.append(f"--add={__name__ if name in globals() else 'sklearn.ensemble'}:{name}")
    run_botpot(
        *("fit", tmp_path / "rows.csv", "--target=-1", f"--task={task}", "--folds=2"),
        *("--method=tpot-base", f"--population={len(pipelines)}", "--workers=1"),
        *(f"--evaluations={len(pipelines)}", f"--out={tmp_path / 'out'}", *arguments),
        cwd=Path(__file__).parent,
    )
    results = load(tmp_path / "out")
    assert results.trials.error.dropna().tolist() == []
    assert results.trials.structure.tolist() == pipelines
    assert (results.trials.status == "complete").all()
    assert results.runs.test_loss.item() < results.runs.baseline_loss.item()
