"""Fit one AutoML system on one dataset. `peers.py` runs this in that system's own environment.

    python fit_system.py SYSTEM TASK SECONDS SEED DIRECTORY [OPTIONS_JSON]

It reads train.parquet and test.parquet from DIRECTORY, and writes the predictions and the duration
of the fit to result.npz there. It must run on the peers' Python version, which may be 3.13.

Each `prepare_*` function imports and configures a system, and returns `(fit, predict)`. Only `fit`
is timed.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd


def prepare_autogluon(train, task, seconds, seed, directory, **options):
    from autogluon.tabular import TabularPredictor

    is_regression = task == "regression"
    classification_type = "binary" if train.target.nunique() == 2 else "multiclass"
    predictor = TabularPredictor(
        "target",
        problem_type="regression" if is_regression else classification_type,
        eval_metric="mean_squared_error" if is_regression else "log_loss",
        path=str(directory / "models"),
        verbosity=0,
        learner_kwargs={"label_count_threshold": 2},
    )
    fit = partial(
        predictor.fit,
        train,
        time_limit=seconds,
        num_cpus=1,
        ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
        **(options or {"num_bag_folds": 5, "num_stack_levels": 0}),
    )
    return fit, predictor.predict if is_regression else predictor.predict_proba


def prepare_flaml(train, task, seconds, seed, directory):
    from flaml import AutoML

    model = AutoML()
    fit = partial(
        model.fit,
        dataframe=train,
        label="target",
        task=task,
        metric="mse" if task == "regression" else "log_loss",
        time_budget=seconds,
        n_jobs=1,
        seed=seed,
        verbose=0,
    )
    return fit, partial(predict_task, model, task)


def prepare_tpot(train, task, seconds, seed, directory):
    from sklearn.impute import SimpleImputer
    from tpot import TPOTClassifier, TPOTRegressor

    X = pd.get_dummies(train.drop(columns="target"), dtype=float)
    imputer = SimpleImputer().fit(X)
    is_regression = task == "regression"
    model = (TPOTRegressor if is_regression else TPOTClassifier)(
        scorers=["neg_mean_squared_error" if is_regression else "neg_log_loss"],
        cv=5,
        max_time_mins=seconds / 60,
        max_eval_time_mins=seconds / 600,
        random_state=seed,
    )

    def predict(X_test):
        encoded = pd.get_dummies(X_test, dtype=float).reindex(columns=X.columns, fill_value=0)
        return predict_task(model, task, imputer.transform(encoded))

    return lambda: model.fit(imputer.transform(X), train.target.to_numpy()), predict


def prepare_botpot(train, task, seconds, seed, directory, **options):
    from botpot import BOTPOTClassifier, BOTPOTRegressor

    estimator_class = BOTPOTRegressor if task == "regression" else BOTPOTClassifier
    model = estimator_class(
        max_time=seconds, random_state=seed, output_dir=directory / "run", **options
    )
    fit = partial(model.fit, train.drop(columns="target"), train.target)
    return fit, partial(predict_task, model, task)


def predict_task(model, task, X):
    """Return predicted values for regression, and class probabilities for classification."""
    return model.predict(X) if task == "regression" else model.predict_proba(X)


SYSTEMS = {
    "autogluon": prepare_autogluon,
    "autogluon-best": partial(
        prepare_autogluon, presets="best_quality", ds_args={"memory_safe_fits": False}
    ),
    "flaml": prepare_flaml,
    "tpot": prepare_tpot,
    "botpot": prepare_botpot,
}


def main(system, task, seconds, seed, directory, options_json="{}"):
    directory = Path(directory)
    train, test = (pd.read_parquet(directory / f"{name}.parquet") for name in ("train", "test"))
    fit, predict = SYSTEMS[system](
        train, task, int(seconds), int(seed), directory, **json.loads(options_json)
    )
    start_time = time.monotonic()
    fit()
    fit_seconds = time.monotonic() - start_time
    predictions = np.asarray(predict(test), dtype=float)
    np.savez(directory / "result.npz", predictions=predictions, fit_seconds=fit_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
