"""The base class of iterative learners whose hyperparameters can change during training."""

import json
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from botpot.pipelines.learners.iterative import IterativeEstimator


class ScheduledEstimator(IterativeEstimator):
    """An iterative learner that trains in phases, each with its own hyperparameter values.

    Training that is restored from a checkpoint at the start of a phase gives exactly the same model
    as uninterrupted training. A checkpoint holds attributes of `_training` by name, so those names
    are part of the stored format.

    Attributes
    ----------
    schedule
        A JSON list of the phases after the first, such as ``[[20, {"learning_rate": 0.05}]]``.
        Each is the number of rounds before the phase, and the values that change at its start.
    """

    SCHEDULABLE_PARAMETERS: ClassVar[tuple[str, ...]]
    """The names of the hyperparameters that a schedule may change."""
    INTERVAL_ROUNDS: ClassVar[int]
    """The default length of a phase: about enough rounds to distinguish hyperparameter values."""

    schedule: str = "[]"  # Some saved models lack this attribute.

    @abstractmethod
    def _train_phase(self, rounds: int) -> None:
        """Train with `_training.settings` until `_training.rounds` equals `rounds`."""

    @abstractmethod
    def _begin_phase(self) -> None:
        """Prepare to train with `_training.settings`, which may have changed."""

    @abstractmethod
    def _collect_checkpoint_state(self) -> dict[str, Any]:
        """Return the attributes of `_training` to store, other than `rounds` and `settings`."""

    def start_training(
        self, X: np.ndarray, y: np.ndarray, X_validation: Any = None, sample_weight: Any = None
    ) -> None:
        super().start_training(X, y, X_validation, sample_weight)
        self._training.rounds = 0
        self._training.settings = {key: getattr(self, key) for key in self.SCHEDULABLE_PARAMETERS}
        self._begin_phase()

    def train_until(self, rounds: int) -> None:
        training = self._training
        for start, changes in json.loads(self.schedule):
            if invalid := changes.keys() - self.SCHEDULABLE_PARAMETERS:
                raise ValueError(
                    f"a schedule can change {self.SCHEDULABLE_PARAMETERS}, not {min(invalid)}"
                )
            if training.rounds <= start < rounds:
                self._train_phase(start)
                training.settings |= changes
                self._begin_phase()
        self._train_phase(rounds)

    def create_checkpoint(self) -> dict[str, Any]:
        """End the current phase, and return the state from which training can be restored.

        The result refers to mutable training state, so pickle it before training continues.
        """
        state = self._collect_checkpoint_state()
        return state | {"rounds": self._training.rounds, "settings": self._training.settings}

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the training state. Call `start_training` first, with the same data as before."""
        vars(self._training).update(checkpoint)
