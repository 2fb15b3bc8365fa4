"""The manifest of an experiment directory, ``experiment.json``. Field names are its JSON keys."""

from pathlib import Path

from pydantic import BaseModel

from botpot.config.experiment import Experiment
from botpot.settings import Settings

FORMAT_VERSION = 1
"""The version of the directory format that this botpot writes, and the highest that it reads."""


class DatasetSummary(BaseModel, frozen=True):
    """The properties of a dataset and its splits that are needed without loading the dataset."""

    rows: int
    """The number of rows, including the held-out rows."""
    columns: int
    """The number of feature columns."""
    test_rows: int
    """The number of held-out rows."""
    folds: int
    """The total number of folds over all repeats."""
    splitting: tuple[int, int] | None
    """The requested or default ``(folds, repeats)``, or None if the user supplied the folds."""
    fold_rows: int
    """The mean number of training rows in a fold."""
    higher_is_better: bool
    """Whether the metric is a score, and therefore the negative of the loss."""
    notes: tuple[str, ...]
    """Messages for the user about how the dataset was read and split."""
    kinds: dict[str, str] = {}
    """Column names for display, under a heading for each column type or reason for exclusion."""
    objectives: dict[str, bool] = {}
    """Whether higher is better for each additional objective, by name."""

    @property
    def sign(self) -> int:
        """The factor in ``metric = sign * loss`` and ``loss = sign * metric``."""
        return -1 if self.higher_is_better else 1


class Manifest(Settings):
    """The stored description of an experiment."""

    format: int = FORMAT_VERSION
    """The version of the directory format."""
    uid: str
    """The unique id that links the directory to the experiment's rows in the database."""
    database: str | None
    """The database address without its password, or None for the directory's SQLite file."""
    experiment: Experiment
    """The settings with defaults resolved, so that later versions interpret them identically."""
    tables: dict[str, DatasetSummary]
    """The summary of each dataset, by dataset name."""
    versions: dict[str, str]
    """The versions of Python and the libraries when the experiment was created."""
    import_root: Path | None
    """An additional directory to search for the modules that the experiment's settings name."""

    def is_bagged(self, dataset_name: str) -> bool:
        """Return whether the dataset's fold models may be averaged into the final model.

        They may not if the folds are user-defined or ordered by time.
        """
        is_ordered = self.experiment.get_dataset(dataset_name).order_by
        return bool(self.tables[dataset_name].splitting) and not is_ordered

    def get_stop_loss(self, dataset_name: str) -> float | None:
        """Return ``stop.score`` converted to a loss on the dataset, or None if it is not set."""
        score = self.experiment.stop.score
        return None if score is None else self.tables[dataset_name].sign * score
