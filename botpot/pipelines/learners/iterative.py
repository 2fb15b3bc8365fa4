"""The base class of learners that train in rounds, so one fit can be scored at many lengths."""

import zlib
from abc import ABC, abstractmethod
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn.utils.metaestimators import available_if

from botpot.pipelines.arrays import to_dense
from botpot.pipelines.base import SupervisedEstimator


class IterativeEstimator(SupervisedEstimator, ABC):
    """A regressor or classifier that trains in rounds.

    Besides `fit`, it has an incremental interface for early stopping. After `start_training` and
    ``train_until(n)``, ``get_snapshot(n)`` is identical to the result of `fit` with ``rounds=n``.

    Attributes
    ----------
    target
        ``"classes"`` for classification. For regression, it is the transformation of the target:
        none (``"plain"``), ``"sqrt"`` or ``"log"``. With ``"poisson"``, the mean is modelled
        through a log link.
    rounds
        The number of rounds that `fit` trains for.
    random_state
        The seed, which is combined with a checksum of the training target.
    state_
        The fitted parameters, in a type that the subclass defines.
    offset_, centre_, scale_
        The constant that is added to a regression target before its logarithm is taken, and the
        centre and scale by which the transformed target is normalised.
    ceiling_
        The upper bound on the raw output, for any regression `target` except ``"plain"``.
    """

    INITIAL_ROUNDS: ClassVar[int]
    """The number of rounds at which early stopping first checks the validation loss."""
    MAX_ROUNDS: ClassVar[int]
    """The maximum number of rounds that early stopping may select."""
    WARM_UP_ROUNDS: ClassVar[int] = 0
    """The number of rounds before which a lack of improvement on the first fold is ignored."""
    MAX_CHECKS_WITHOUT_IMPROVEMENT: ClassVar[int] = 3
    """The number of consecutive checks without improvement after which training stops.

    From the second fold on it is halved, to at least 1.
    """

    target: str
    rounds: int
    random_state: int | None

    @abstractmethod
    def _init_training(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        """Set `_training` to the state that only training needs, which fitted models omit.

        `y` holds class indices, or the transformed regression target. `weights` has a mean of 1.
        """

    @abstractmethod
    def train_until(self, rounds: int) -> None:
        """Continue training until the total number of rounds is `rounds`."""

    @abstractmethod
    def _get_state(self, rounds: int) -> Any:
        """Return the value of `state_` for a number of `rounds` that `train_until` was given."""

    @abstractmethod
    def _predict_raw(self, state: Any, X: np.ndarray) -> np.ndarray:
        """Return the raw output: one column for regression, or a column of logits per class."""

    @abstractmethod
    def get_complexity(self) -> int:
        """Return the number of coefficients or tree nodes in the fitted model."""

    def _predict_validation_raw(self, rounds: int) -> np.ndarray:
        """Return the raw output for `_X_validation`. A subclass may compute it incrementally."""
        return self._predict_raw(self._get_state(rounds), self._X_validation)

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Self:
        self.start_training(X, y, sample_weight=sample_weight)
        self.train_until(self.rounds)
        self.state_ = self._get_state(self.rounds)
        del self._training, self._X_validation
        return self

    def start_training(
        self, X: np.ndarray, y: np.ndarray, X_validation: Any = None, sample_weight: Any = None
    ) -> None:
        """Prepare to train on `X` and `y`, with `X_validation` for `predict_validation`."""
        self._training: Any = None
        self._X_validation: Any = None if X_validation is None else to_dense(X_validation)
        if self._is_classifier:
            self.classes_, y = np.unique(y, return_inverse=True)
        else:
            y = self._transform_target(np.asarray(y, dtype=np.float64))
        # The checksum of `y` gives the models of different folds different random numbers.
        self._seed = zlib.crc32(y[:1000].tobytes(), self.random_state or 0) >> 1
        if sample_weight is not None:
            sample_weight = np.asarray(sample_weight / np.mean(sample_weight), dtype=np.float32)
        self._init_training(to_dense(X), y, sample_weight)

    def predict_validation(self, rounds: int) -> np.ndarray:
        """Return the predicted values or probabilities for `X_validation` after `rounds` rounds.

        `rounds` must not decrease between calls, since the result may be computed incrementally.
        """
        return self._convert_output(self._predict_validation_raw(rounds))

    def repredict_validation(self, rounds: int) -> np.ndarray:
        """Compute `predict_validation` from scratch, for any earlier argument of `train_until`."""
        return self._convert_output(self._predict_raw(self._get_state(rounds), self._X_validation))

    def get_snapshot(self, rounds: int) -> Self:
        """Return a fitted copy of the model as it was after ``train_until(rounds)``."""
        model = copy(self)
        model.rounds, model.state_ = rounds, self._get_state(rounds)
        del model._training, model._X_validation
        return model

    def predict(self, X: np.ndarray) -> np.ndarray:
        predictions = self._convert_output(self._predict_raw(self.state_, to_dense(X)))
        return self.classes_[predictions.argmax(axis=1)] if self._is_classifier else predictions

    @available_if(lambda self: self._is_classifier)
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self._convert_output(self._predict_raw(self.state_, to_dense(X)))

    def _transform_target(self, y: np.ndarray) -> np.ndarray:
        """Transform and normalise a regression target, and store the constants that invert this."""
        y = y if self.target == "plain" else np.maximum(y, 0)
        self.offset_ = 0.0 if y.min() > 0 else 0.1 * y.mean() or 1.0
        if self.target == "sqrt":
            y = np.sqrt(y)
        elif self.target == "log":
            y = np.log(y + self.offset_)
        is_poisson = self.target == "poisson"
        self.centre_: float = 0.0 if is_poisson else y.mean()
        self.scale_: float = (y.mean() if is_poisson else y.std()) or 1.0
        y = (y - self.centre_) / self.scale_
        # Without a bound, the exponential could explode for a row far from the training data.
        self.ceiling_ = (np.log(y.max() + 1) if is_poisson else y.max()) + 1
        return y

    def _convert_output(self, raw: np.ndarray) -> np.ndarray:
        """Convert the `raw` output to class probabilities, or to the target's original scale."""
        raw = raw.astype(np.float64)
        if self._is_classifier:
            return softmax(raw, axis=1)
        if self.target == "plain":
            return self.centre_ + self.scale_ * raw[:, 0]
        values = np.minimum(raw[:, 0], self.ceiling_)
        if self.target == "poisson":
            return self.scale_ * np.exp(values)
        values = self.centre_ + self.scale_ * values
        return np.exp(values) - self.offset_ if self.target == "log" else np.maximum(values, 0) ** 2

    @property
    def _is_classifier(self) -> bool:
        return self.target == "classes"
