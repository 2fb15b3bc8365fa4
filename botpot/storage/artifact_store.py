"""A run's intermediate files: fold models, out-of-fold predictions and training checkpoints.

The ensemble is built from the fold models and predictions. Population-based training continues
from the checkpoints.
"""

import pickle
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from botpot.evaluation.evaluator import FoldArtifacts
from botpot.exceptions import PythonVersionError
from botpot.files import write_atomically
from botpot.serialization import load_pickle

MODEL_IO_SECONDS_PER_BYTE = 7e-9
"""The time per byte to load fold models, save them as the run's model, and load that model."""


class ArtifactStore:
    """The artifacts of one run, stored in `directory` under the key of their trial.

    Fold models and checkpoints are only a cache, since fitting again reproduces them. They are
    therefore written without a flush to disk, and a missing or corrupt file loads as None.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._checkpoint_directory = directory / "checkpoints"

    def save_artifacts(self, key: str, artifacts: FoldArtifacts) -> None:
        """Save a trial's fold models and out-of-fold predictions."""
        with write_atomically(self._directory / f"{key}.pkl", durable=False) as file:
            file.write(artifacts.models)
        with write_atomically(self._directory / f"{key}.npy") as file:
            np.save(file, artifacts.predictions)

    def load_predictions(self, key: str) -> np.ndarray | None:
        """Return a trial's out-of-fold predictions, or None if they are not stored."""
        file = self._directory / f"{key}.npy"
        return np.load(file) if file.exists() else None

    def list_keys(self) -> set[str]:
        """Return the keys of the trials whose predictions are stored."""
        return {file.stem for file in self._directory.glob("*.npy")}

    def has_models(self, key: str) -> bool:
        """Return whether a trial's fold models are stored."""
        return (self._directory / f"{key}.pkl").exists()

    def estimate_io_seconds(self, keys: Iterable[str]) -> float:
        """Estimate the time to load and save these trials' fold models during finalization.

        For forests on many classes, this can exceed the time to refit them.
        """
        total_bytes = 0
        for key in keys:
            with suppress(FileNotFoundError):
                total_bytes += (self._directory / f"{key}.pkl").stat().st_size
        return MODEL_IO_SECONDS_PER_BYTE * total_bytes

    def load_models(self, key: str) -> list[tuple[Any, Any]] | None:
        """Return a trial's fitted ``(preprocessor, estimator)`` of each fold, or None."""
        return _load_cached_pickle(self._directory / f"{key}.pkl")

    def save_checkpoint(self, key: str, folds: list[Any]) -> None:
        """Save a trial's training state, which has one item for each fold."""
        with write_atomically(self._checkpoint_directory / f"{key}.pkl", durable=False) as file:
            pickle.dump(folds, file)

    def load_checkpoint(self, key: str) -> list[Any] | None:
        """Return a trial's training state for each fold, or None."""
        return _load_cached_pickle(self._checkpoint_directory / f"{key}.pkl")

    def delete_artifacts(self, keys: Collection[str]) -> None:
        """Delete the fold models and predictions of these trials."""
        for key in keys:
            for suffix in ("pkl", "npy"):
                (self._directory / f"{key}.{suffix}").unlink(missing_ok=True)

    def delete_models(self, *, keep: Collection[str]) -> None:
        """Delete all fold models except those whose key is in `keep`."""
        _delete_pickles(self._directory, keep)

    def delete_checkpoints(self, *, keep: Collection[str] = ()) -> None:
        """Delete all checkpoints except those whose key is in `keep`."""
        _delete_pickles(self._checkpoint_directory, keep)


def _load_cached_pickle(file: Path) -> Any:
    """Unpickle `file`, or return None if it is missing, corrupt or from another Python version."""
    try:
        return load_pickle(file)
    except FileNotFoundError, EOFError, pickle.UnpicklingError, PythonVersionError:
        return None


def _delete_pickles(directory: Path, keep: Collection[str]) -> None:
    for file in directory.glob("*.pkl"):
        if file.stem not in keep:
            file.unlink(missing_ok=True)
