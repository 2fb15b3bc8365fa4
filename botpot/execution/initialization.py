"""Creating or extending an experiment, in four stages that run in one direction.

1. Parse: `botpot.config` validates the settings and each method's options.
2. Load: `dataset_loading` reads and splits the datasets.
3. Validate: `validation` checks the settings against the datasets and the stored experiment.
4. Write: this module stores the files and registers the runs in the database.

The stored manifest is read once for loading, and again under the directory's lock, because another
command may have changed it while the datasets were loading.
"""

import math
import os
import uuid
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from botpot.config.experiment import Experiment
from botpot.config.method_defaults import create_method, get_default_population, resolve_methods
from botpot.db import migrations, registry
from botpot.db.address import DB_URL_VARIABLE
from botpot.db.connection import Database
from botpot.db.queries import read_progress
from botpot.db.records import Limits
from botpot.exceptions import InputError
from botpot.execution import dataset_loading, validation
from botpot.execution.dataset_loading import EstimatorInputs, LoadedDataset, StoredDatasetSettings
from botpot.execution.refit_time import estimate_limits
from botpot.files import write_atomically
from botpot.search.method import Method
from botpot.search.records import UNLIMITED_CONCURRENCY
from botpot.serialization import dump_pickle
from botpot.settings import add_import_root
from botpot.storage import dataset_store
from botpot.storage.experiment_directory import LOCK_FILE, ExperimentDirectory
from botpot.storage.manifest import Manifest
from botpot.versions import get_installed_versions

MIN_EVAL_TIMEOUT_SECONDS = 10.0
MAX_EVAL_TIMEOUT_SECONDS = 300.0
"""Bounds on the default `eval_timeout`. The maximum does not apply with `Method.longest_share`."""
EVAL_TIMEOUT_MARGIN = 1.5
"""The default `eval_timeout` as a multiple of the longest evaluation that a method plans."""


def validate_experiment(
    experiment: Experiment,
    inputs: EstimatorInputs,
    import_root: Path | None,
    directory: ExperimentDirectory | None = None,
) -> list[LoadedDataset]:
    """Run the parse, load and validate stages, which write nothing. Return the datasets.

    If `directory` contains an experiment, its stored dataset settings are reused. Raise
    `InputError` if a dataset or a setting is invalid.
    """
    add_import_root(import_root)
    # Only the validation of method options is needed here, so any valid population size will do.
    resolve_methods(experiment, population=2)
    datasets = dataset_loading.load_datasets(experiment, inputs, directory)
    for loaded in datasets:
        validation.check_dataset(experiment, loaded, inputs.custom)
    return datasets


def read_stored_settings(
    directory: ExperimentDirectory, dataset_name: str
) -> StoredDatasetSettings | None:
    """Return a dataset's stored settings, for a caller that loads the dataset itself."""
    return dataset_loading.load_stored_settings(directory, directory.find_manifest(), dataset_name)


def initialize_experiment(
    experiment: Experiment,
    directory: ExperimentDirectory,
    *,
    inputs: EstimatorInputs | None = None,
    import_root: Path | None = None,
    address: str | None = None,
) -> Manifest:
    """Create or extend an experiment so that workers can run it, and return its manifest.

    Parameters
    ----------
    experiment
        The settings. They are validated before anything is written.
    directory
        A new or empty directory, or one that contains an experiment to extend.
    inputs
        The objects that an estimator passes in place of file names and import paths.
    import_root
        The directory to search first for the modules that `experiment` names.
    address
        The database for a new experiment. The default is BOTPOT_DB_URL if it is set, or else an
        SQLite file in `directory`.

    Raises
    ------
    InputError
        If the settings are invalid, or conflict with the contents of `directory`.
    """
    inputs = inputs or EstimatorInputs()
    datasets = validate_experiment(experiment, inputs, import_root, directory)
    _create_directory(directory)
    with directory.hold_lock():
        previous = directory.find_manifest()
        experiment = _resolve_defaults(experiment, datasets, previous)
        address = address or os.environ.get(DB_URL_VARIABLE) or directory.sqlite_address
        with directory.open_database(previous) if previous else Database(address) as database:
            if previous:
                validation.check_compatibility(directory, previous.experiment, experiment, datasets)
            is_external = database.address != directory.sqlite_address
            manifest = Manifest(
                uid=previous.uid if previous else uuid.uuid4().hex,
                database=database.display_address if is_external else None,
                experiment=experiment,
                tables={loaded.config.name: loaded.summary for loaded in datasets},
                versions=previous.versions if previous else get_installed_versions(),
                import_root=import_root,
            )
            write = database.execute_write
            write(migrations.upgrade_schema)
            write(lambda conn: registry.add_experiment(conn, manifest.uid, experiment.name))
            _write_files(directory, manifest, previous, datasets, inputs)
            stop_changed = bool(previous and previous.experiment.stop != experiment.stop)
            write(lambda conn: _register_runs(conn, directory, manifest, reopen_all=stop_changed))
    return manifest


def resume_experiment(directory: ExperimentDirectory) -> Manifest:
    """Prepare a stored experiment for workers, reopening its failed runs. Return its manifest."""
    manifest = directory.read_manifest()
    add_import_root(manifest.import_root)
    with directory.hold_lock(), directory.open_database(manifest) as database:
        database.execute_write(migrations.upgrade_schema)
        database.execute_write(lambda connection: _register_runs(connection, directory, manifest))
    return manifest


def _resolve_defaults(
    experiment: Experiment, datasets: list[LoadedDataset], previous: Manifest | None
) -> Experiment:
    """Return `experiment` with the explicit population, options and dataset settings to store."""
    stored_population = previous.experiment.population if previous else None
    population = (
        experiment.population or stored_population or get_default_population(experiment.budget)
    )
    methods = resolve_methods(experiment, population)
    configs = tuple(loaded.config for loaded in datasets)
    resolved = {"population": population, "methods": methods, "datasets": configs}
    return experiment.model_copy(update=resolved)


def _create_directory(directory: ExperimentDirectory) -> None:
    """Create the directory and its lock file. Raise `InputError` if it contains unrelated files."""
    lock_file = directory.path / LOCK_FILE
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        file_names = [path.name for path in directory.path.iterdir() if path.name[0] != "."]
        if file_names and not lock_file.exists() and not directory.manifest_file.exists():
            raise InputError(
                f"{directory.path} is not an experiment directory and contains other files, such"
                f' as "{min(file_names)}"; choose a new or empty output directory'
            )
        lock_file.touch()
    except OSError as error:
        raise InputError(f"cannot write to {directory.path}: {error}") from error


def _write_files(
    directory: ExperimentDirectory,
    manifest: Manifest,
    previous: Manifest | None,
    datasets: list[LoadedDataset],
    inputs: EstimatorInputs,
) -> None:
    """Write the datasets, splits and custom objects that are new, and then the manifest."""
    for loaded in datasets:
        name = loaded.config.name
        is_new = previous is None or name not in previous.tables
        if is_new:
            dataset_store.write_dataset(directory, name, loaded.dataset)
        for seed, splits in loaded.splits.items():
            if is_new or not directory.get_splits_file(name, seed).exists():
                dataset_store.write_splits(directory, name, seed, splits)
    if inputs.custom and previous is None:
        with write_atomically(directory.custom_file) as file:
            dump_pickle(dict(inputs.custom), file)
    with write_atomically(directory.manifest_file) as file:
        file.write(manifest.model_dump_json(indent=2).encode())


def _register_runs(
    conn: Connection, directory: ExperimentDirectory, manifest: Manifest, reopen_all: bool = False
) -> None:
    """Add the new runs to the database, and reopen those that failed or whose budget changed."""
    experiment, uid = manifest.experiment, manifest.uid
    methods = {config.label: create_method(config) for config in experiment.methods}
    wall_time_only = not (experiment.budget.evaluations or experiment.budget.cpu_time)
    runs = {progress.run.name: progress.run for progress in read_progress(conn, experiment=uid)}
    for run_name in experiment.runs:
        method, run = methods[run_name.method], runs.get(run_name)
        limits = _compute_limits(manifest, run_name.dataset, method)
        asynchronous = wall_time_only and method.asynchronous
        max_concurrency = UNLIMITED_CONCURRENCY if asynchronous else method.population
        if run is None:
            sign = "-" * manifest.tables[run_name.dataset].higher_is_better
            registry.add_run(
                conn,
                uid,
                run_name,
                limits,
                max_concurrency=max_concurrency,
                metric_name=f"{sign}{experiment.get_dataset(run_name.dataset).metric}",
                asynchronous=asynchronous,
            )
        elif reopen_all or run.state == "failed" or _get_budget(run.limits) != _get_budget(limits):
            directory.get_result_file(run_name).unlink(missing_ok=True)
            registry.reopen_run(conn, run.id, limits, max_concurrency)


def _get_budget(limits: Limits) -> Limits:
    """Return `limits` with every field but the three budgets reset to its default."""
    return Limits(evaluations=limits.evaluations, cpu_time=limits.cpu_time, time=limits.time)


def _compute_limits(manifest: Manifest, dataset_name: str, method: Method) -> Limits:
    """Return a run's budgets, its per-evaluation limits and its finalization time estimates."""
    config, budget = manifest.experiment.get_dataset(dataset_name), manifest.experiment.budget
    # The default timeout keeps one pipeline from using a large fraction of a time budget.
    seconds = min(limit or math.inf for limit in (budget.cpu_time, budget.time))
    timeout = min(MAX_EVAL_TIMEOUT_SECONDS, seconds / 10)
    if seconds < math.inf and (max_fraction := method.longest_share):
        timeout = EVAL_TIMEOUT_MARGIN * max_fraction * seconds
    return replace(
        estimate_limits(manifest, dataset_name, has_ensemble=bool(method.ensemble)),
        **budget.model_dump(),
        eval_timeout=config.eval_timeout or max(MIN_EVAL_TIMEOUT_SECONDS, timeout),
        memory_limit=config.memory_limit and int(config.memory_limit),
    )
