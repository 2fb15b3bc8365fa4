"""Metric names and scorers. A loss is a negated scikit-learn score, so lower is always better."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from botpot.data.dataset import Dataset, Task
from botpot.exceptions import build_unknown_name_error
from botpot.settings import import_object

Scorer = Callable[..., float]
"""A scikit-learn scorer, ``scorer(model, X, y)``. Higher is better."""

DEFAULT_METRICS: dict[Task, str] = {
    "regression": "mean_squared_error",
    "classification": "log_loss",
}

_ALIASES = {
    "mse": "mean_squared_error",
    "rmse": "root_mean_squared_error",
    "mae": "mean_absolute_error",
    "auc": "roc_auc",
}
_SCORER_NAMES = {name.removeprefix("neg_"): name for name in metrics.get_scorer_names()}
"""scikit-learn's scorer name for each canonical metric name."""
_BINARY_RESPONSE_METHODS = {
    "f1": "predict",
    "precision": "predict",
    "recall": "predict",
    "jaccard": "predict",
    "average_precision": ("decision_function", "predict_proba"),
    "brier_score": "predict_proba",
    "d2_brier_score": "predict_proba",
}
"""The `response_method` of each metric that needs a `pos_label` for binary classification."""


def resolve_metric_name(name: str | None, task: Task, extra_names: Sequence[str] = ()) -> str:
    """Return the canonical name of a metric: scikit-learn's scorer name without ``neg_``.

    Parameters
    ----------
    name
        A scorer name, an alias such as "mse", or None for the default metric. An import path
        (``module:name``) is returned unchanged.
    task
        Selects the default metric.
    extra_names
        Other names that the caller accepts. They are only listed in the error message.

    Raises
    ------
    InputError
        If `name` is not a known metric.
    """
    if name is None:
        return DEFAULT_METRICS[task]
    if ":" in name:
        return name
    canonical_name = _ALIASES.get(name, name.removeprefix("neg_"))
    if canonical_name not in _SCORER_NAMES:
        raise build_unknown_name_error("metric", name, [*extra_names, *_ALIASES, *_SCORER_NAMES])
    return canonical_name


def is_higher_better(name: str) -> bool:
    """Return whether the metric `name` is reported as a score, which is the negated loss."""
    return not _SCORER_NAMES.get(name, name).startswith("neg_")


def find_scorer(name: str, dataset: Dataset) -> Scorer:
    """Return the scorer for a canonical metric name or an import path.

    If a binary metric needs a positive class and `dataset` has no label 1, the positive class is
    the label that sorts last.
    """
    if ":" in name:
        return import_object(name)
    if dataset.task == "classification":
        labels = np.unique(dataset.y)
        if name == "log_loss":
            return neg_log_loss
        if name in _BINARY_RESPONSE_METHODS and len(labels) == 2 and 1 not in labels.tolist():
            suffix = "_score" if is_higher_better(name) else "_score_loss"
            return metrics.make_scorer(
                getattr(metrics, name.removesuffix("_score") + suffix),
                greater_is_better=is_higher_better(name),
                response_method=_BINARY_RESPONSE_METHODS[name],
                pos_label=labels[-1].item(),
            )
    return metrics.get_scorer(_SCORER_NAMES[name])


def neg_log_loss(model: Any, X: Any, y: np.ndarray, sample_weight: Any = None) -> float:
    """Return the negated log loss. Unlike scikit-learn's scorer, allow `y` to lack a class."""
    labels = model.classes_
    return -metrics.log_loss(y, model.predict_proba(X), sample_weight=sample_weight, labels=labels)


def reads_only_predictions(scorer: Scorer) -> bool:
    """Return whether `scorer` is known to use nothing but the model's predictions.

    That holds for `neg_log_loss` and for scorers from `make_scorer`. Any other callable may inspect
    the model or `X`, so it must be given the complete model and the raw columns.
    """
    return scorer is neg_log_loss or type(scorer) is type(metrics.get_scorer("r2"))
