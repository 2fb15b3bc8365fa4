"""Decision threshold tuning, for classification metrics that score predicted labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

N_THRESHOLDS = 41
"""Number of candidate thresholds for two classes. More classes use a third as many candidates."""
MAX_TUNING_ROWS = 100_000
"""Maximum number of out-of-fold predictions that thresholds are tuned on."""
_UNTUNED_METRICS = ("accuracy", "precision", "recall", "precision_macro", "precision_weighted")
"""The most probable class already maximises accuracy, and the others have degenerate optima."""


class _IdentityClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that returns its input, so that a scorer can be applied to given labels."""

    classes_: np.ndarray

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


def make_label_scorer(scorer: Any, classes: np.ndarray) -> Callable[..., float]:
    """Convert a scikit-learn scorer to a function ``score(y_pred, y_true, **kwargs)``."""
    classifier = _IdentityClassifier()
    classifier.classes_ = classes
    return lambda y_pred, y_true, **kwargs: float(scorer(classifier, y_pred, y_true, **kwargs))


def needs_threshold(metric: str, scorer: Any, classes: np.ndarray) -> bool:
    """Return whether `metric` scores labels and can benefit from a tuned decision threshold."""
    if metric in _UNTUNED_METRICS or metric.endswith(("_micro", "likelihood_ratio")):
        return False
    try:
        make_label_scorer(scorer, classes)(classes, classes)
    except Exception:  # The scorer requires probabilities or decision values.
        return False
    return True


def tune_class_weights(
    probabilities: np.ndarray, score_labels: Callable[[np.ndarray], float]
) -> list[float]:
    """Return class weights that improve the score of ``argmax(probabilities * weights)``.

    For two classes, the weights ``(t, 1 - t)`` are equivalent to the decision threshold t. For more
    classes, the weights are ``frequency ** -a``, with the exponent a between 0 and 1.2.

    Parameters
    ----------
    probabilities
        Out-of-fold probabilities, with the shape ``(n_rows, n_classes)``.
    score_labels
        Takes the predicted class index of each row, and returns a score. Higher is better.

    Returns
    -------
    list of float
        One weight per class, or an empty list if no candidate outscores equal weights.
    """
    frequencies = probabilities.mean(axis=0)
    if len(frequencies) == 2:
        # The candidates are centred on the threshold that predicts each class at its frequency.
        odds = frequencies[0] / frequencies[1] * np.geomspace(1 / 30, 30, N_THRESHOLDS)
        thresholds = np.quantile(probabilities[:, 1], odds / (1 + odds)).clip(1e-9, 1 - 1e-9)
        candidates = np.column_stack([thresholds, 1 - thresholds])
    else:
        exponents = np.linspace(0, 1.2, N_THRESHOLDS // 3)
        candidates = np.maximum(frequencies, 1e-9) ** -exponents[:, None]
    labels = ((probabilities * weights).argmax(axis=1) for weights in candidates)
    scores = np.array([*map(score_labels, labels)])
    if not np.nanmax(scores) > score_labels(probabilities.argmax(axis=1)):
        return []
    # The centre of a range of high scores generalises better than an isolated maximum.
    smoothed_scores = np.convolve(np.pad(scores, 2, "edge"), [1, 2, 4, 2, 1], "valid")
    return candidates[np.nanargmax(smoothed_scores)].tolist()
