"""The ``complexity`` objective: the number of fitted parameters of a model."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from botpot.pipelines.learners.boosting import count_tree_nodes
from botpot.pipelines.learners.iterative import IterativeEstimator
from botpot.pipelines.parts import Stacked
from botpot.pipelines.symbolic import Take

_SUBESTIMATOR_ATTRIBUTES = ("estimators_", "best_estimator_", "estimator_", "regressor_")
"""Attributes in which meta-estimators store their fitted estimators, in order of precedence."""
_PARAMETER_ATTRIBUTES = ("support_vectors_", "coef_", "coefs_", "theta_", "feature_log_prob_")
"""Attributes in which learners store their fitted parameters, in order of precedence."""


def compute_complexity(model: Any) -> int:
    """Return the total complexity of the steps of the fitted `model`.

    A learner counts its non-zero coefficients, tree nodes or stored training values. For an
    unrecognised learner, the non-zero floats and array elements in all fitted attributes are
    counted. `Take`, identity transformers and selectors with ``get_support`` count 0. Other
    transformers count 1.
    """
    if isinstance(model, Pipeline):
        return sum(compute_complexity(step) for _, step in model.steps)
    if isinstance(model, FeatureUnion):
        return sum(compute_complexity(branch) for _, branch in model.transformer_list)
    if isinstance(model, Stacked) or is_classifier(model) or is_regressor(model):
        return _compute_learner_complexity(model)
    is_identity = isinstance(model, FunctionTransformer) and model.func is None
    return int(not (is_identity or isinstance(model, Take) or hasattr(model, "get_support")))


def _compute_learner_complexity(model: Any) -> int:
    attributes = vars(model)
    if isinstance(model, IterativeEstimator):
        return model.get_complexity()
    if "tree_" in attributes:
        return model.tree_.node_count
    if hasattr(model, "get_booster"):  # XGBoost's text dump has one line per tree node.
        return sum(tree.count("\n") for tree in model.get_booster().get_dump())
    if hasattr(model, "booster_"):
        return count_tree_nodes(model.booster_)
    if "_predictors" in attributes:  # HistGradientBoosting has no public attribute for its trees.
        return sum(len(tree.nodes) for trees in attributes["_predictors"] for tree in trees)
    if "calibrated_classifiers_" in attributes:
        return sum(compute_complexity(fold.estimator) for fold in model.calibrated_classifiers_)
    if "n_samples_fit_" in attributes:  # Nearest-neighbour models store their training matrix.
        return model.n_samples_fit_ * model.n_features_in_
    for name in _SUBESTIMATOR_ATTRIBUTES:
        if name in attributes:
            nested = attributes[name]
            estimators = nested.flat if isinstance(nested, np.ndarray) else nested
            return sum(map(compute_complexity, estimators if name == "estimators_" else [nested]))
    arrays = [attributes[name] for name in _PARAMETER_ATTRIBUTES if name in attributes][:1]
    fitted_values = [value for name, value in attributes.items() if name.endswith("_")]
    return _count_nonzero(arrays or fitted_values)


def _count_nonzero(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count_nonzero, value))
    return int(np.count_nonzero(value)) if isinstance(value, np.ndarray | float) else 0
