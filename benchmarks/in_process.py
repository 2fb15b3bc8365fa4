"""Shared code for the benchmarks that search in one process, without the task queue."""

import argparse
from dataclasses import asdict
from pathlib import Path

import optuna
from benchmark_data import load_split
from threadpoolctl import threadpool_limits

from botpot.config.experiment import Experiment
from botpot.data.dataset import Dataset
from botpot.data.splits import Splitting
from botpot.evaluation.metrics import DEFAULT_METRICS
from botpot.execution.problems import make_problem
from botpot.search.records import Trial


def load_problem(dataset_name, data_directory, fold_count):
    """Return a `Problem` on the training rows with the default space, and the test frame."""
    train, test = load_split(dataset_name, data_directory)
    task = "regression" if train.target.dtype == float else "classification"
    dataset = Dataset.from_arrays(train.drop(columns="target"), train.target, task)
    experiment = Experiment.parse(
        {"name": "benchmark", "budget": {"time": 1}, "datasets": [{"target": "y"}]}
    )
    splitting = Splitting(folds=fold_count)
    splits = splitting.split_dataset(dataset)
    return make_problem(experiment, DEFAULT_METRICS[task], dataset, splits, {}, 0, splitting), test


def record_trial(history, proposal, result):
    """Add the evaluated `proposal` to `history` as the only trial of a new step."""
    number = len(history.trials)
    trial = Trial(
        number=number,
        step=number,
        source=proposal.source,
        key=proposal.key,
        graph=proposal.pipeline.json,
        **asdict(result),
    )
    history.add_trials([trial])


def build_parser(description):
    """Return a parser for the commands `run`, which appends to a CSV file, and `show`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["run", "show"])
    parser.add_argument("data_directory", type=Path, nargs="?")
    parser.add_argument("--results", type=Path, required=True)
    return parser


def dispatch_command(arguments, run_benchmark, show_results):
    """Call `run_benchmark` or `show_results` with one numeric thread, as in a worker slot."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with threadpool_limits(1):
        (run_benchmark if arguments.command == "run" else show_results)(arguments)
