"""Routing of sample weights to the part of a composite estimator that learns the target."""

from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter


def get_weight_arguments(estimator: Any, sample_weight: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the keyword arguments with which `estimator.fit` passes weights to its learner.

    The result is empty if `sample_weight` is None or the learner does not accept weights.
    """
    if sample_weight is None:
        return {}
    if isinstance(estimator, Pipeline):
        name, learner = estimator.steps[-1]
        return {f"{name}__{k}": v for k, v in get_weight_arguments(learner, sample_weight).items()}
    if isinstance(estimator, TransformedTargetRegressor):
        return get_weight_arguments(estimator.regressor, sample_weight)
    class_name = type(estimator).__name__
    if class_name.startswith(("GridSearch", "RandomizedSearch")):
        return get_weight_arguments(estimator.estimator, sample_weight)
    if class_name.startswith(("Voting", "Stacking")):
        parts = [*dict(estimator.estimators).values(), getattr(estimator, "final_estimator", None)]
        accepts_weights = all(
            "sample_weight" in get_weight_arguments(part, sample_weight)
            for part in parts
            if hasattr(part, "fit")
        )
    else:
        accepts_weights = has_fit_parameter(estimator, "sample_weight")
    return {"sample_weight": sample_weight} if accepts_weights else {}


def fit_weighted(estimator: Any, X: Any, y: np.ndarray, sample_weight: np.ndarray | None) -> Any:
    """Fit and return `estimator`, with `sample_weight` if its learner accepts weights."""
    with use_default_sklearn_config():
        return estimator.fit(X, y, **get_weight_arguments(estimator, sample_weight))


def use_default_sklearn_config() -> Any:
    """Return a context manager that disables DataFrame output and metadata routing.

    A user's process may enable these globally. The processes that evaluate pipelines do not, and a
    model must behave as it did there.
    """
    return config_context(transform_output="default", enable_metadata_routing=False)
