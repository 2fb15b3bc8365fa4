"""The base class of estimators whose task is a parameter."""

from abc import abstractmethod
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import ClassifierTags, RegressorTags, Tags


class SupervisedEstimator(BaseEstimator):
    """An estimator that is a classifier or a regressor, depending on its parameters."""

    @property
    @abstractmethod
    def _is_classifier(self) -> bool: ...

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X
            The samples to predict.
        y
            Their true targets.
        sample_weight
            The weight of each sample. By default, all weights are equal.
        """
        mixin = ClassifierMixin if self._is_classifier else RegressorMixin
        return mixin.score(self, X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self._is_classifier:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags
