"""Building the `Problem` on which pipelines are scored from an experiment and a dataset."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from botpot.config.experiment import Experiment
from botpot.data.dataset import Dataset
from botpot.data.splits import Splits, Splitting
from botpot.evaluation.metrics import find_scorer, is_higher_better, resolve_metric_name
from botpot.evaluation.objectives import BUILT_IN_OBJECTIVES
from botpot.evaluation.problem import Problem
from botpot.evaluation.proxy_loss import ProxyLoss
from botpot.exceptions import InputError
from botpot.pipelines.graph import Pipeline
from botpot.serialization import load_pickle
from botpot.settings import add_import_root
from botpot.spaces.override_settings import OperatorOverrides
from botpot.spaces.overrides import apply_overrides
from botpot.spaces.registry import get_operator_names, resolve_space
from botpot.storage.dataset_store import read_dataset, read_splits
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest


def make_splitting(
    experiment: Experiment, dataset: Dataset, fold_counts: tuple[int, int], seed: int
) -> Splitting:
    """Return the split settings for the run seed `seed`.

    `fold_counts` is `(n_folds, n_repeats)`. If `dataset` has a test file, no other row is held out.
    """
    validation = experiment.validation
    return Splitting(
        folds=fold_counts[0],
        repeats=fold_counts[1],
        test_size=0.0 if dataset.test_row_count else validation.test_size,
        shuffle=validation.shuffle,
        seed=validation.get_split_seed(seed),
    )


def get_objective_directions(experiment: Experiment, dataset: Dataset) -> dict[str, bool]:
    """Map the canonical name of each additional objective to whether higher values are better."""
    resolve_name = partial(resolve_metric_name, task=dataset.task, extra_names=BUILT_IN_OBJECTIVES)
    names = [n if n in BUILT_IN_OBJECTIVES else resolve_name(n) for n in experiment.objectives]
    if len(set(names)) < len(names):
        raise InputError(f"objectives must be distinct, but one occurs twice in {', '.join(names)}")
    return {name: name not in BUILT_IN_OBJECTIVES and is_higher_better(name) for name in names}


def make_problem(
    experiment: Experiment,
    metric: str,
    dataset: Dataset,
    splits: Splits,
    custom: Mapping[str, Any],
    seed: int,
    splitting: Splitting | None = None,
) -> Problem:
    """Resolve the experiment's search space, scorer and objectives for `dataset`.

    `custom` contains the Python objects that an estimator was given, under three optional keys:
    "scorer", "space" and "objects" (operators and objectives by name). `splitting` is given only if
    the fold models can be bagged into the final model.
    """
    space = custom.get("space") or resolve_space(
        experiment.space, dataset.get_metadata(splits.train)
    )
    initial_pipelines: list[Pipeline] = []
    objects = custom.get("objects", {})
    if experiment.operators != OperatorOverrides():
        known_names = get_operator_names(experiment.space)
        space, initial_pipelines = apply_overrides(
            space, experiment.operators, dataset.task, known_names, objects
        )
    return Problem(
        dataset=dataset,
        splits=splits,
        splitting=splitting,
        metric=metric,
        scorer=custom.get("scorer") or find_scorer(metric, dataset),
        objectives=[
            name if name in BUILT_IN_OBJECTIVES else objects.get(name) or find_scorer(name, dataset)
            for name in get_objective_directions(experiment, dataset)
        ],
        proxy_loss=ProxyLoss.from_metric(metric, dataset),
        space=space,
        initial_pipelines=initial_pipelines,
        seed=seed,
    )


def load_problem(
    directory: ExperimentDirectory, manifest: Manifest, dataset_name: str, seed: int
) -> Problem:
    """Build a run's problem from the dataset, splits and custom objects stored in `directory`."""
    add_import_root(manifest.import_root)
    experiment = manifest.experiment
    config = experiment.get_dataset(dataset_name)
    dataset = read_dataset(directory, dataset_name, config.task)
    custom = load_pickle(directory.custom_file) if directory.custom_file.exists() else {}
    splits = read_splits(directory, dataset_name, experiment.validation.get_split_seed(seed))
    splitting: Splitting | None = None
    if (counts := manifest.tables[dataset_name].splitting) and manifest.is_bagged(dataset_name):
        splitting = make_splitting(experiment, dataset, counts, seed)
    return make_problem(experiment, str(config.metric), dataset, splits, custom, seed, splitting)


def fit_on_rows(problem: Problem, pipeline: Pipeline, indices: np.ndarray) -> Any:
    """Return a new model of `pipeline`, fitted on the raw rows at `indices`."""
    return problem.fit_model(problem.build_model(pipeline), indices)
