"""The final model of a search with an ensemble. Saved models import this module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from botpot.data.columns import convert_features
from botpot.data.dataset import Task
from botpot.data.splits import Splitting
from botpot.pipelines.arrays import map_batches
from botpot.pipelines.base import SupervisedEstimator
from botpot.pipelines.sample_weights import fit_weighted, use_default_sklearn_config

MAX_BATCH_ELEMENTS = 1_000_000
"""Input cells to predict at once, which bounds memory use."""
MIN_BATCH_ROWS = 1000
"""The minimum batch size, which takes precedence over `MAX_BATCH_ELEMENTS`."""


@dataclass(frozen=True)
class Part:
    """The estimators of an `Ensemble` that were fitted on one subset of the rows.

    Attributes
    ----------
    preparation
        The fitted preprocessor.
    models
        The fitted members, by their index in `Ensemble.members`.
    """

    preparation: Any
    models: dict[int, Any]


class Ensemble(SupervisedEstimator):
    """A weighted mean of estimators, each averaged over its cross-validation folds.

    A member is fitted once on the training rows of each fold of `bagging`. A member in `refitted`
    is also fitted on all rows, and that model has as much weight as its fold models together.

    For classification, let ``scale(p, a) = p ** a / sum(p ** a)``. Each model's probabilities ``p``
    become ``scale(p, powers[member])``, and their weighted mean ``m`` becomes
    ``scale(m, sharpness)``. The predicted class maximises ``probability * leaning[label]``.

    Parameters
    ----------
    task
        ``"regression"`` or ``"classification"``.
    preparation
        The unfitted preprocessor, which converts the raw columns to the input of every member.
    members
        The unfitted estimators.
    weights
        The weight of each member. The weights should sum to 1.
    bagging
        How to split the rows into folds. If None, there are no fold models.
    refitted
        The indices of the members that are fitted on all rows.
    powers
        The inverse temperature that calibrates each member's probabilities. If empty, they are
        used unchanged.
    sharpness
        The inverse temperature that calibrates the mean probabilities.
    leaning
        Class weights by label, which move the decision threshold. They affect `predict` but not
        `predict_proba`. A label that is omitted has weight 1.

    Attributes
    ----------
    classes_
        The sorted class labels. A regressor does not have this attribute.
    copies_
        A fitted `Part` for each fold.
    whole_
        The `Part` that was fitted on all rows, or None.
    """

    leaning: Mapping[Any, float] | None = None  # Some saved models lack this attribute.

    def __init__(
        self,
        task: Task,
        preparation: Any,
        members: Sequence[Any],
        weights: Sequence[float],
        bagging: Splitting | None = None,
        refitted: Sequence[int] = (),
        powers: Sequence[float] = (),
        sharpness: float = 1.0,
        leaning: Mapping[Any, float] | None = None,
    ) -> None:
        self.task = task
        self.preparation = preparation
        self.members = members
        self.weights = weights
        self.bagging = bagging
        self.refitted = refitted
        self.powers = powers
        self.sharpness = sharpness
        self.leaning = leaning

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit every member on each fold, and the `refitted` members on all rows.

        Parameters
        ----------
        X
            The raw columns.
        y
            The target.
        sample_weight
            The weight of each row, for the members that accept weights.
        groups
            The group of each row. The rows of a group are not split between folds.

        Returns
        -------
        Ensemble
            This estimator, fitted.
        """
        X = convert_features(X, self.preparation.kinds, self.preparation.forms)
        y, all_members = np.asarray(y), range(len(self.members))

        def fit_part(rows: np.ndarray, member_indices: Sequence[int]) -> Part:
            preprocessor = clone(self.preparation)
            Xt = preprocessor.fit_transform(X.iloc[rows], y[rows])
            weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
            clones = {i: clone(self.members[i]) for i in member_indices}
            models = {i: fit_weighted(model, Xt, y[rows], weights) for i, model in clones.items()}
            return Part(preprocessor, models)

        folds = self.bagging.split_rows(y, self.task, groups).folds if self.bagging else ()
        refit = fit_part(np.arange(len(y)), self.refitted) if self.refitted else None
        return self.set_fitted_parts(y, [fit_part(rows, all_members) for rows, _ in folds], refit)

    def set_fitted_parts(
        self, y: np.ndarray, fold_parts: Sequence[Part], refit_part: Part | None = None
    ) -> Self:
        """Use models that are already fitted, such as those of cross-validation, in place of `fit`.

        Parameters
        ----------
        y
            The training target, from which `classes_` is taken.
        fold_parts
            The value for `copies_`.
        refit_part
            The value for `whole_`.

        Returns
        -------
        Ensemble
            This estimator, fitted.
        """
        if self._is_classifier:
            self.classes_ = np.unique(y)
        self.copies_, self.whole_ = list(fold_parts), refit_part
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted value or class label for each row of the raw columns `X`."""
        if self._is_classifier:
            return self.select_labels(self.predict_proba(X))
        return self._predict_mean(X)

    def select_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the labels that `predict` gives for rows with these class `probabilities`."""
        class_weights = [(self.leaning or {}).get(label, 1.0) for label in self.classes_.tolist()]
        return self.classes_[(probabilities * class_weights).argmax(axis=1)]

    @available_if(lambda self: self._is_classifier)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_` for each row of the raw columns `X`."""
        return apply_temperature(self._predict_mean(X), self.sharpness)

    def _predict_mean(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "copies_")
        X = convert_features(X, self.preparation.kinds, self.preparation.forms)
        batch_size = max(MIN_BATCH_ROWS, MAX_BATCH_ELEMENTS // X.shape[1])
        with use_default_sklearn_config():
            return map_batches(self._predict_batch, X, batch_size)

    def _predict_batch(self, X: Any) -> np.ndarray:
        refit, total = self.whole_, np.zeros(())
        for part in [*self.copies_, refit] if refit else self.copies_:
            Xt = part.preparation.transform(X)
            for index, model in part.models.items():
                # `fraction` is this model's part of the member's weight.
                fraction = 0.5 if refit and self.copies_ and index in refit.models else 1.0
                fraction /= 1 if part is refit else len(self.copies_)
                predictions = compute_predictions(model, Xt, getattr(self, "classes_", None))
                if self.powers:
                    predictions = apply_temperature(predictions, self.powers[index])
                total = total + self.weights[index] * fraction * predictions
        return total

    @property
    def _is_classifier(self) -> bool:
        return self.task == "classification"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def compute_predictions(model: Any, X: Any, classes: np.ndarray | None) -> np.ndarray:
    """Return regression predictions if `classes` is None, or else a probability for each class.

    A classifier without `predict_proba` gives probability 1 to the class that it predicts.
    """
    if classes is None:
        return np.asarray(model.predict(X), dtype=np.float64)
    if hasattr(model, "predict_proba"):
        return pad_missing_classes(model.predict_proba(X), model, classes)
    return (model.predict(X)[:, None] == classes).astype(np.float64)


def predict_labels(model: Any, X: Any, probabilities: np.ndarray) -> np.ndarray:
    """Return ``model.predict(X)``. An `Ensemble` derives it from its `probabilities` for `X`."""
    return model.select_labels(probabilities) if isinstance(model, Ensemble) else model.predict(X)


def pad_missing_classes(
    predictions: np.ndarray, model: Any, classes: np.ndarray | None
) -> np.ndarray:
    """Return `predictions` as float64, with a zero column for each class not in `model.classes_`.

    `classes` is all the sorted labels, or None for regression.
    """
    if classes is None or len(model.classes_) == len(classes):
        return np.asarray(predictions, dtype=np.float64)
    padded = np.zeros((len(predictions), len(classes)))
    padded[:, np.searchsorted(classes, model.classes_)] = predictions
    return padded


def apply_temperature(probabilities: np.ndarray, inverse_temperature: float) -> np.ndarray:
    """Return ``probabilities ** inverse_temperature``, with each row normalised to sum to 1."""
    unnormalized = probabilities**inverse_temperature
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)
