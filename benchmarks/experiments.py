"""Shared code for the benchmarks that run an experiment through the task queue."""

import time

from benchmark_data import get_task, load_split

from botpot.analysis import load
from botpot.config.experiment import Experiment
from botpot.execution.initialization import initialize_experiment
from botpot.execution.launcher import run_worker
from botpot.execution.worker import WorkerConfig
from botpot.storage.experiment_directory import ExperimentDirectory


def run_experiment(dataset_name, data_directory, output_directory, settings):
    """Run an experiment on a benchmark dataset's training rows with one slot; return `Results`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    train, _ = load_split(dataset_name, data_directory)
    train_file = output_directory / f"{dataset_name}.parquet"
    train.to_parquet(train_file, index=False)
    dataset_config = {"path": train_file, "target": "target", "task": get_task(dataset_name)}
    experiment = Experiment.parse({"name": dataset_name, "datasets": [dataset_config], **settings})
    directory = ExperimentDirectory(output_directory / dataset_name)
    initialize_experiment(experiment, directory)
    run_worker(directory, WorkerConfig(slots=1), start_time=time.monotonic())
    return load(directory.path)
