"""The loading stage of initialization: reading, splitting and summarizing the datasets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from botpot.config.experiment import DatasetConfig, Experiment
from botpot.data.dataset import Dataset
from botpot.data.io import sources
from botpot.data.leakage import find_leaks
from botpot.data.options import ColumnRoles, ColumnType, FileOptions
from botpot.data.splits import Splits, find_rare_classes, split_with_cv
from botpot.evaluation.metrics import is_higher_better, resolve_metric_name
from botpot.exceptions import InputError
from botpot.execution.problems import get_objective_directions, make_splitting
from botpot.settings import import_object
from botpot.storage import dataset_store
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import DatasetSummary, Manifest

DEFAULT_FOLD_COUNT = 5
WORKLOAD_COLUMNS = 20
"""The number of columns above which a dataset's workload grows in proportion to its width."""
SINGLE_FOLD_MIN_ROWS = 10_000
SINGLE_FOLD_WORKLOAD_PER_SECOND = 900
"""Workload per second of budget above which `SINGLE_FOLD_MIN_ROWS` rows get a single fold."""
MAX_REPEATS = 3
REPEAT_ROW_LIMIT = 3000
REPEAT_WORKLOAD_PER_SECOND = 40
"""Workload per second of budget that all repeats may reach, below `REPEAT_ROW_LIMIT` rows."""
MAX_CLASS_NOTES = 10
"""Maximum number of notes of each type about small classes."""


@dataclass(frozen=True, kw_only=True)
class EstimatorInputs:
    """Inputs that an estimator passes as Python objects, where an experiment file gives names."""

    dataset: Dataset | None = None
    cv: Any = None
    """A scikit-learn splitter, or an iterable of `(train_indices, validation_indices)`."""
    custom: Mapping[str, Any] = field(default_factory=dict)
    """The custom scorer, search space and objects; see `make_problem`."""


@dataclass(frozen=True)
class StoredDatasetSettings:
    """Settings that were inferred when an experiment was created, and are reused on resuming."""

    splitting: tuple[int, int] | None
    """`(n_folds, n_repeats)`, or None if the user supplied the folds."""
    column_types: Mapping[str, ColumnType]
    """The stored types of a dataset with no schema file, which type inference may not reproduce.

    Empty for any other dataset.
    """


@dataclass(frozen=True, kw_only=True)
class LoadedDataset:
    """A dataset that has been read and split."""

    config: DatasetConfig
    """The settings, with the task, the metric and the column names resolved."""
    dataset: Dataset
    splits: dict[int, Splits]
    """The splits for each split seed."""
    summary: DatasetSummary


def choose_fold_counts(experiment: Experiment, dataset: Dataset) -> tuple[int, int]:
    """Return `(n_folds, n_repeats)` for cross-validation.

    If the experiment uses the default search space and sets neither count, they depend on the
    budget. A large dataset gets a single fold. A small one gets up to 3 repeats, which keep a long
    search from overfitting its cross-validation loss.
    """
    validation, budget = experiment.validation, experiment.budget
    if validation.folds or validation.repeats or experiment.space != "default":
        return validation.folds or DEFAULT_FOLD_COUNT, validation.repeats or 1
    # An evaluation counts as one second.
    seconds = budget.cpu_time or budget.time or budget.evaluations or 0
    n_rows, n_columns = dataset.X.shape
    n_classes = len(np.unique(dataset.y)) if dataset.task == "classification" else 1
    workload = n_rows * (n_classes if n_classes > 2 else 1) * max(1, n_columns / WORKLOAD_COLUMNS)
    if n_rows >= SINGLE_FOLD_MIN_ROWS and workload > SINGLE_FOLD_WORKLOAD_PER_SECOND * seconds:
        return 1, 1
    max_repeats = MAX_REPEATS if n_rows < REPEAT_ROW_LIMIT else 1
    n_repeats = int(np.clip(REPEAT_WORKLOAD_PER_SECOND * seconds / workload, 1, max_repeats))
    return DEFAULT_FOLD_COUNT, n_repeats


def load_stored_settings(
    directory: ExperimentDirectory, manifest: Manifest | None, dataset_name: str
) -> StoredDatasetSettings | None:
    """Return the settings that `directory` stores for a dataset, or None if the dataset is new."""
    if manifest is None or dataset_name not in manifest.tables:
        return None
    has_schema = directory.get_schema_file(dataset_name).exists()
    column_types = {} if has_schema else dataset_store.read_schema(directory, dataset_name).kinds
    return StoredDatasetSettings(manifest.tables[dataset_name].splitting, column_types)


def load_datasets(
    experiment: Experiment, inputs: EstimatorInputs, directory: ExperimentDirectory | None
) -> list[LoadedDataset]:
    """Read and split each dataset, reusing any settings that `directory` stores for it.

    No data file is read if `inputs` contains the dataset. Raise `InputError` if a dataset or one of
    its settings is invalid.
    """
    manifest = directory.find_manifest() if directory else None
    datasets = []
    for config in experiment.datasets:
        stored = load_stored_settings(directory, manifest, config.name) if directory else None
        datasets.append(_load_dataset(experiment, config, inputs, stored))
    return datasets


def _load_dataset(
    experiment: Experiment,
    config: DatasetConfig,
    inputs: EstimatorInputs,
    stored: StoredDatasetSettings | None,
) -> LoadedDataset:
    dataset, config = (inputs.dataset, config) if inputs.dataset else _read_dataset(config, stored)
    validation, cv = experiment.validation, inputs.cv
    fold_counts = (stored and stored.splitting) or choose_fold_counts(experiment, dataset)
    splitter = _import_splitter(validation.splitter) if validation.splitter else None
    if cv is not None and (validation_size := validation.validation_size):
        if not hasattr(cv, "get_n_splits"):
            raise InputError(
                f"cv must be a splitter, not fixed folds, when validation_size={validation_size}"
            )
        splitter, cv = cv, None
    splits = {
        seed: make_splitting(experiment, dataset, fold_counts, seed).split_with_validation(
            dataset, validation.validation_size, splitter
        )
        if cv is None
        else split_with_cv(dataset, cv)
        for seed in {validation.get_split_seed(seed) for seed in experiment.seeds}
    }
    first_splits = splits[validation.get_split_seed(experiment.seeds[0])]
    has_scorer = "scorer" in inputs.custom
    metric = str(config.metric) if has_scorer else _resolve_metric(experiment, config, dataset)
    requested_counts = fold_counts if cv is None and splitter is None else None
    notes = [*dataset.notes, *find_leaks(dataset, first_splits.train)]
    notes += _build_split_notes(dataset, first_splits, requested_counts, report_rare=cv is None)
    summary = DatasetSummary(
        rows=len(dataset.y),
        columns=dataset.X.shape[1],
        test_rows=len(first_splits.test),
        folds=len(first_splits.folds),
        splitting=requested_counts,
        fold_rows=int(np.mean([len(train_indices) for train_indices, _ in first_splits.folds])),
        higher_is_better=is_higher_better(metric),
        notes=tuple(notes),
        kinds=dataset.schema.summarize_columns(),
        objectives=get_objective_directions(experiment, dataset),
    )
    resolved_config = config.model_copy(update={"task": dataset.task, "metric": metric})
    return LoadedDataset(config=resolved_config, dataset=dataset, splits=splits, summary=summary)


def _build_split_notes(
    dataset: Dataset, splits: Splits, fold_counts: tuple[int, int] | None, *, report_rare: bool
) -> list[str]:
    """Return notes for the user about small classes, missing folds and unscored held-out rows.

    `fold_counts` is the requested `(n_folds, n_repeats)`, or None if the user supplied the folds.
    `report_rare` adds a note for each class that is too rare to be scored reliably.
    """
    rare_classes = find_rare_classes(dataset.y[splits.train], dataset.task)
    notes = [
        f'class "{label}" has only {count} training row(s), too few to score it reliably'
        for label, count in rare_classes.items()
        if report_rare
    ][:MAX_CLASS_NOTES]
    if fold_counts and dataset.task == "classification":
        labels, class_sizes = np.unique(dataset.y[splits.train], return_counts=True)
        notes += [
            f'class "{label}" has {size} rows to learn from, so some of {fold_counts[0]} folds'
            " lack it"
            for label, size in zip(labels.tolist(), class_sizes.tolist(), strict=True)
            if size < fold_counts[0] and label not in rare_classes
        ][:MAX_CLASS_NOTES]
    if fold_counts:
        n_folds = len(splits.folds) // (fold_counts[1] if dataset.order is None else 1)
        if n_folds < fold_counts[0]:
            notes.append(f"there are rows and classes for only {n_folds} folds")
    if unscored_count := len(dataset.y) - len(splits.train) - len(splits.test):
        notes.append(f"{unscored_count} held-out rows are not scored, as their class is unseen")
    return notes


def _resolve_metric(experiment: Experiment, config: DatasetConfig, dataset: Dataset) -> str:
    """Return the canonical name of the configured metric, or of the default metric."""
    is_binary = dataset.task == "classification" and len(np.unique(dataset.y)) == 2
    use_roc_auc = experiment.validation.protocol == "tpot2" and is_binary
    return resolve_metric_name(config.metric or ("roc_auc" if use_roc_auc else None), dataset.task)


def _read_dataset(
    config: DatasetConfig, stored: StoredDatasetSettings | None
) -> tuple[Dataset, DatasetConfig]:
    """Return the dataset, and a copy of `config` whose column names match the dataset's."""
    if config.path:
        source = sources.read_file(config.path, config, config.target)
    elif config.sklearn:
        source = sources.read_bundled(config.sklearn)
    elif config.openml:
        source = sources.read_openml(config.openml)
    else:
        raise InputError(f'dataset "{config.name}" needs a path, or a sklearn or openml key')
    dataset, roles = sources.build_dataset(source, config, stored.column_types if stored else None)
    if config.test:
        options = config.model_dump(include=set(FileOptions.model_fields) - {"sheet"})
        dataset = sources.append_test_file(dataset, config.test, FileOptions(**options), roles)
    column_names = roles.model_dump(include=set(ColumnRoles.model_fields))
    return dataset, config.model_copy(update=column_names)


def _import_splitter(path: str) -> Any:
    """Return the splitter at the import path `path`, instantiating it if it is a class."""
    imported = import_object(path)
    try:
        splitter = imported() if isinstance(imported, type) else imported
    except TypeError as error:
        raise InputError(
            f'splitter "{path}" needs constructor arguments; name an instance of it instead'
        ) from error
    if not hasattr(splitter, "get_n_splits"):
        raise InputError(
            f'splitter must be a scikit-learn splitter; "{path}" has no get_n_splits method'
        )
    return splitter
