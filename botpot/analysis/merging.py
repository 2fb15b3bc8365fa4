"""The check that two experiments can be merged into one `Results` object."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from botpot.analysis.stored_experiment import StoredExperiment
from botpot.exceptions import InputError
lazy from botpot.config.compatibility import list_changed_fields
lazy from botpot.storage.dataset_store import read_splits


def check_mergeable(left: StoredExperiment, right: StoredExperiment) -> None:
    """Raise `InputError` unless the two experiments can be merged.

    No run may be in both. A method label or dataset name that is in both must refer to the same
    settings, data and splits.
    """
    if conflict := next(_iter_conflicts(left, right), None):
        paths = f"{left.directory.path} and {right.directory.path}"
        raise InputError(f"cannot merge {paths}: {conflict}")


def _iter_conflicts(left: StoredExperiment, right: StoredExperiment) -> Iterator[str]:
    for run_name in left.summaries:
        if run_name in right.summaries:
            yield f"both have the run {run_name}; use different seeds or method labels"
    configs = left.manifest.experiment, right.manifest.experiment
    left_labels, right_labels = ({method.label for method in config.methods} for config in configs)
    for label in sorted(left_labels & right_labels):
        settings = [
            config.get_method(label).model_dump()
            | {"space": config.space, "objectives": config.objectives, "budget": str(config.budget)}
            for config in configs
        ]
        yield from _describe_changes(f'method "{label}"', *settings)
    for dataset_name in sorted(left.manifest.tables.keys() & right.manifest.tables.keys()):
        settings = [
            config.get_dataset(dataset_name).model_dump(include={"task", "metric"})
            | {"split_per_seed": config.validation.split_per_seed}
            for config in configs
        ]
        yield from _describe_changes(f'dataset "{dataset_name}"', *settings)
        files = [side.directory.get_dataset_file(dataset_name) for side in (left, right)]
        if not pd.read_parquet(files[0]).equals(pd.read_parquet(files[1])):
            yield f'they have different data under the name "{dataset_name}"'
        if not _has_equal_splits(left, right, dataset_name):
            yield f'they split "{dataset_name}" differently, so their losses cannot be compared'


def _describe_changes(subject: str, left: dict[str, Any], right: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each key that is in both dictionaries with different values."""
    # A method option that only one experiment has, because it is newer, is not a difference.
    for key, left_value, right_value in list_changed_fields(left, left | right):
        yield f"{subject} has {key} {left_value!r} in one and {right_value!r} in the other"


def _has_equal_splits(left: StoredExperiment, right: StoredExperiment, dataset_name: str) -> bool:
    """Compare the split sizes, and the row indices for each split seed that both have stored."""
    first, second = (side.manifest.tables[dataset_name] for side in (left, right))
    if (first.test_rows, first.folds) != (second.test_rows, second.folds):
        return False
    validation = left.manifest.experiment.validation
    split_seeds = {validation.get_split_seed(seed) for seed in left.manifest.experiment.seeds}
    for seed in split_seeds:
        if right.directory.get_splits_file(dataset_name, seed).exists():
            splits = [read_splits(side.directory, dataset_name, seed) for side in (left, right)]
            if not splits[0].is_equal_to(splits[1]):
                return False
    return True
