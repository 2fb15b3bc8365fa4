"""The validation stage of initialization: checking the settings against the loaded datasets."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from botpot.config.compatibility import find_conflicts
from botpot.config.experiment import Experiment
from botpot.config.method_defaults import create_method
from botpot.evaluation.problem import Problem
from botpot.evaluation.proxy_loss import EXACT_METRICS
from botpot.exceptions import InputError, describe_error
from botpot.execution.dataset_loading import LoadedDataset
from botpot.execution.problems import make_problem
from botpot.storage import dataset_store
from botpot.storage.experiment_directory import ExperimentDirectory


def check_dataset(experiment: Experiment, loaded: LoadedDataset, custom: Mapping[str, Any]) -> None:
    """Raise `InputError` if the space, a method, the metric or an objective does not suit `loaded`.

    See `make_problem` for `custom`.
    """
    metric = str(loaded.config.metric)
    splits = loaded.splits[experiment.validation.get_split_seed(experiment.seeds[0])]
    problem = make_problem(experiment, metric, loaded.dataset, splits, custom, seed=0)
    for method_config in experiment.methods:
        create_method(method_config).check(problem.space)
    scorers = [problem.scorer, *problem.objectives]
    for name, scorer in zip((metric, *loaded.summary.objectives), scorers, strict=True):
        if not isinstance(scorer, str):
            _check_metric(replace(problem, scorer=scorer), name)


def check_compatibility(
    directory: ExperimentDirectory, old: Experiment, new: Experiment, datasets: list[LoadedDataset]
) -> None:
    """Raise `InputError` if the new settings, data or folds conflict with the stored ones."""
    conflicts = find_conflicts(old, new)
    tasks = {config.name: config.task for config in old.datasets}
    for loaded in datasets:
        name = loaded.config.name
        if name not in tasks:
            continue
        if not loaded.dataset.is_close_to(dataset_store.read_dataset(directory, name, tasks[name])):
            conflicts.append(f'the data of "{name}" has changed')
        elif not conflicts and not all(
            splits.is_equal_to(dataset_store.read_splits(directory, name, seed))
            for seed, splits in loaded.splits.items()
            if directory.get_splits_file(name, seed).exists()
        ):
            conflicts.append(f'the folds of "{name}" have changed')
    if conflicts:
        raise InputError(
            f"{directory.path} holds an experiment that this one cannot continue: "
            f"{'; '.join(conflicts)}. Undo that, or choose another output directory."
        )


def _check_metric(problem: Problem, metric: str) -> None:
    """Raise `InputError` if `problem.scorer`, which is named `metric`, cannot score the dataset.

    Scoring the baseline model detects an unsuitable metric before the search starts.
    """
    dataset = problem.dataset
    if ":" in metric:
        parameters = inspect.signature(problem.scorer).parameters.values()
        accepts_weights = any(
            param.name == "sample_weight" or param.kind is param.VAR_KEYWORD for param in parameters
        )
        if dataset.weights is not None and not accepts_weights:
            raise InputError(
                f'scoring function "{metric}" needs a sample_weight argument, because the dataset'
                " has weights"
            )
        return  # A user's scorer is called only in a child process, which can be killed.
    folds = problem.splits.folds[: 1 if metric in EXACT_METRICS else None]
    try:
        losses = [problem.compute_baseline_loss(*fold) for fold in folds]
    except Exception as error:
        raise InputError(
            f'metric "{metric}" cannot score this {dataset.task} task: {describe_error(error)}'
        ) from error
    if dataset.task == "classification" and not np.isfinite(losses).all():
        labels, counts = np.unique(dataset.y[problem.splits.train], return_counts=True)
        raise InputError(
            f'metric "{metric}" needs every class in every fold, and class'
            f' "{labels[counts.argmin()]}" has {counts.min()} training rows;'
            " use fewer folds or another metric"
        )
