"""Measure the CPU time that halving and early stopping need to reach the loss of plain `tpot2`.

    python benchmarks/stopping.py DATA --datasets phoneme socmob --methods threshold selection
    python benchmarks/stopping.py DATA --datasets house_16h elevators --methods halving --folds 2

Every run gets the same CPU time. The target loss is the median final CV loss of plain `tpot2`.
A method's time is the first at which the median of its runs' best losses reaches the target.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from experiments import run_experiment

OPTIONS_BY_METHOD = {
    "plain": {},
    "halving": {
        "first_population": 24,
        "first_rows": 0.06,
        "halvings": 1,
        "halving_generations": 3,
    },
    "threshold": {"threshold_stopping": 0.15},
    "selection": {"selection_stopping": 0.2},
}


def compute_median_trajectory(results, method, cpu_times):
    """Return the median over the method's runs of the best loss at each of `cpu_times`."""
    trajectories = []
    for run_name in results.find_runs(method=method):
        incumbents = results.incumbents_of(run_name)
        indices = np.searchsorted(incumbents.cpu_seconds, cpu_times, "right")
        trajectories.append(np.append(np.inf, incumbents.loss)[indices])
    return np.median(trajectories, axis=0)


def print_comparison(dataset_name, results, methods, budget_seconds):
    cpu_times = np.linspace(0, budget_seconds, 2001)
    trajectories = {
        method: compute_median_trajectory(results, method, cpu_times) for method in methods
    }
    target_loss = trajectories["plain"][-1]
    seconds_to_target = {
        method: cpu_times[losses <= target_loss].min(initial=np.inf)
        for method, losses in trajectories.items()
    }
    for method, seconds in seconds_to_target.items():
        trial_count = results.runs[results.runs.method == method].trials.median()
        print(
            f"{dataset_name:12} {method:10} final loss {trajectories[method][-1]:.5g};"
            f" target reached after {seconds:.1f} s,"
            f" ratio to plain {seconds / seconds_to_target['plain']:.2f}; {trial_count:.0f} trials",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--datasets", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", default=list(OPTIONS_BY_METHOD)[1:])
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a directory in which to store or resume the runs")
    arguments = parser.parse_args()

    methods = ["plain", *arguments.methods]
    settings = {
        "seeds": arguments.seeds,
        "space": "tpot2",
        "population": 8,
        "methods": [
            {"name": "tpot2", "label": name, **OPTIONS_BY_METHOD[name]} for name in methods
        ],
        "budget": {"cpu_time": arguments.seconds},
        "validation": {"folds": arguments.folds, "test_size": 0},
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.out or Path(temporary_directory)
        for name in arguments.datasets:
            results = run_experiment(name, arguments.data_directory, output_directory, settings)
            print_comparison(name, results, methods, arguments.seconds)


if __name__ == "__main__":
    main()
