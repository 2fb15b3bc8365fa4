"""Evaluation on the held-out rows after a search. The results are never used to select a model."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from botpot.evaluation.problem import Problem
from botpot.exceptions import describe_error
from botpot.execution.incumbents import mark_incumbents
from botpot.execution.problems import fit_on_rows
from botpot.pipelines.ensemble import compute_predictions, predict_labels
from botpot.pipelines.graph import Pipeline
from botpot.search.records import Trial

MAX_STORED_ROWS = 50_000
"""Maximum number of held-out rows whose predictions are stored. The loss covers all rows."""


@dataclass(frozen=True, eq=False)
class HoldoutResult:
    """A model's performance on the held-out rows. A field is None if it was not measured."""

    loss: float | None = None
    seconds_per_row: float | None = None
    """CPU time to predict one row."""
    predictions: pd.DataFrame | None = None
    """The target, prediction and error of each row; see `_build_prediction_frame`."""


def evaluate_on_holdout(problem: Problem, model: Any) -> HoldoutResult:
    """Predict and score the held-out rows with the fitted `model`.

    Errors are printed and not raised, because a failure on these rows must neither discard the
    model nor cause another to be selected.
    """
    indices = problem.splits.test
    proxy_loss = problem.proxy_loss.select_rows(indices)
    start_time = time.process_time()
    X = problem.dataset.X.iloc[indices]
    try:
        predictions = compute_predictions(model, X, proxy_loss.classes)
        seconds = time.process_time() - start_time
        stored_rows = slice(MAX_STORED_ROWS)
        frame = _build_prediction_frame(problem, model, X[stored_rows], predictions[stored_rows])
    except Exception as error:
        print(f"could not predict: {describe_error(error)}")
        return HoldoutResult()
    if proxy_loss.is_metric:
        y = problem.dataset.y[indices]
        loss = _try_loss(lambda: proxy_loss.evaluate_predictions(predictions, y))
    else:
        loss = _try_loss(lambda: problem.compute_loss(model, indices))
    return HoldoutResult(loss, seconds / len(indices), frame)


def compute_baseline_losses(problem: Problem) -> dict[str, float | None]:
    """Return the losses of a model that ignores the features.

    "baseline_cv_loss" is the mean over the folds. "baseline_loss" is the loss on the held-out rows,
    or equals "baseline_cv_loss" if there are none.
    """
    splits, compute_loss = problem.splits, problem.compute_baseline_loss
    test_loss = cv_loss = _try_loss(lambda: np.mean([compute_loss(*fold) for fold in splits.folds]))
    if len(splits.test):
        test_loss = _try_loss(partial(compute_loss, splits.train, splits.test))
    return {"baseline_loss": test_loss, "baseline_cv_loss": cv_loss}


def find_incumbents(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials whose loss is lower than that of every earlier trial."""
    losses = [math.nan if trial.loss is None else trial.loss for trial in trials]
    return list(compress(trials, mark_incumbents(losses)))


def score_pipelines(
    problem: Problem, pipelines: Mapping[int, Pipeline], known_losses: Mapping[int, float | None]
) -> pd.DataFrame:
    """Fit each pipeline on the training rows, and score it on the held-out rows.

    `pipelines` and `known_losses` are keyed by trial number, and a trial in `known_losses` is not
    fitted again. Return the columns `number` and `test_loss` for the trials in either mapping.
    """

    def compute_test_loss(pipeline: Pipeline) -> float:
        with warnings.catch_warnings(action="ignore"):
            model = fit_on_rows(problem, pipeline, problem.splits.train)
            return problem.compute_loss(model, problem.splits.test)

    losses = dict(known_losses)
    for number in pipelines.keys() - known_losses.keys():
        losses[number] = _try_loss(partial(compute_test_loss, pipelines[number]))
    frame = pd.DataFrame(sorted(losses.items()), columns=["number", "test_loss"])
    return frame.astype({"number": "int64", "test_loss": "float64"})


def _build_prediction_frame(
    problem: Problem, model: Any, X: pd.DataFrame, predictions: np.ndarray
) -> pd.DataFrame:
    """Return the target, prediction and errors of the first `len(predictions)` held-out rows.

    The column `error` is ``weight / mean(weight) * sum((prediction - target) ** 2)``. For
    classification, the sum is over the class probabilities and the one-hot target. `baseline_error`
    is the same for a model that predicts the training mean or the training class frequencies.
    """
    dataset, splits, classes = problem.dataset, problem.splits, problem.proxy_loss.classes
    indices = splits.test[: len(predictions)]
    y, y_train = dataset.y[indices], dataset.y[splits.train]
    weights, train_weights = dataset.get_weights(indices), dataset.get_weights(splits.train)
    if classes is None:
        columns = {"prediction": predictions}
        targets, predictions = y[:, None], predictions[:, None]
        baseline = np.average(y_train, weights=train_weights)
    else:
        columns = {"prediction": predict_labels(model, X, predictions)}
        columns |= {f"p({label})": p for label, p in zip(classes, predictions.T, strict=True)}
        targets = y[:, None] == classes
        counts = np.bincount(np.searchsorted(classes, y_train), train_weights, len(classes))
        # A model with no probabilities is compared with predicting the most frequent class.
        is_one_hot = np.isin(predictions, (0, 1)).all()
        baseline = np.eye(len(classes))[counts.argmax()] if is_one_hot else counts / counts.sum()
    scale = 1 if weights is None else weights / weights.mean()
    errors = {"error": scale * ((predictions - targets) ** 2).sum(axis=1)}
    errors["baseline_error"] = scale * ((baseline - targets) ** 2).sum(axis=1)
    return pd.DataFrame({"row": indices, "target": y, **errors, **columns})


def _try_loss(compute_loss: Callable[[], Any]) -> float | None:
    """Return `compute_loss()`, or None if it raises an exception or is not finite."""
    try:
        loss = float(compute_loss())
    except Exception as error:
        print(f"could not score: {describe_error(error)}")
        return None
    return loss if math.isfinite(loss) else None
