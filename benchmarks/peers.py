"""Run botpot and other AutoML systems on the same splits, and record their held-out losses.

    python benchmarks/peers.py DATA --systems autogluon flaml --seconds 60
    python benchmarks/peers.py DATA --systems botpot --seconds 30 60 --seeds 0 1 2

The subdirectories of DATA contain the CSV files that `benchmark_data.py` names. Each system gets
one core. A peer is installed in its own virtual environment on first use. Runs that are already in
the results file are skipped.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from benchmark_data import DEVELOPMENT_DATASETS, RESERVED_DATASETS, get_task, load_split
from sklearn.metrics import log_loss, mean_squared_error

BENCHMARK_DIRECTORY = Path(__file__).parent
RESULT_COLUMNS = ["table", "system", "seconds", "seed", "loss", "took"]
"""`table` is the dataset, `seconds` the time budget and `took` the duration of the fit."""
REQUIREMENTS = {
    "autogluon": ["autogluon.tabular[lightgbm,catboost,xgboost]==1.6.3", "torch"],
    "flaml": ["flaml[automl]==2.8.*", "catboost"],
    "tpot": ["tpot==1.1.0", "setuptools<81", "scikit-learn<1.10"],
}


def ensure_environment(system, environments_directory, base_python):
    """Return the Python interpreter for `system`, creating its environment if necessary."""
    name = system.partition("-")[0]
    if name not in REQUIREMENTS:
        return sys.executable
    python = environments_directory / name / "bin" / "python"
    if not python.exists():
        subprocess.run([base_python, "-m", "venv", environments_directory / name], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "pyarrow", *REQUIREMENTS[name]], check=True
        )
    return python


def evaluate_system(python, system, dataset_name, data_directory, seconds, seed, options_json):
    """Return the held-out loss and the duration of the fit. Both are NaN if the system fails."""
    train, test = load_split(dataset_name, data_directory)
    task = get_task(dataset_name)
    with tempfile.TemporaryDirectory() as directory:
        train.to_parquet(f"{directory}/train.parquet", index=False)
        test.drop(columns="target").to_parquet(f"{directory}/test.parquet", index=False)
        command = [python, BENCHMARK_DIRECTORY / "fit_system.py", system, task]
        command += [str(seconds), str(seed), directory, options_json]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if process.returncode:
            print(process.stderr[-1500:], file=sys.stderr)
            return np.nan, np.nan
        with np.load(f"{directory}/result.npz") as result:
            predictions, fit_seconds = result["predictions"], float(result["fit_seconds"])
    if task == "regression":
        return mean_squared_error(test.target, predictions), fit_seconds
    predictions /= predictions.sum(axis=1, keepdims=True)
    return log_loss(test.target, predictions, labels=np.unique(train.target)), fit_seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--systems", nargs="+", default=["botpot"])
    parser.add_argument("--datasets", nargs="+", default=DEVELOPMENT_DATASETS + RESERVED_DATASETS)
    parser.add_argument("--seconds", nargs="+", type=int, default=[60])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--options", default="{}", help="extra estimator arguments, as JSON")
    parser.add_argument("--label", help="the system name to record for runs with --options")
    parser.add_argument("--results", type=Path, default=BENCHMARK_DIRECTORY / "results.csv")
    parser.add_argument("--environments", type=Path, default=Path("botpot-out/peers"))
    parser.add_argument("--peer-python", default="python3.13", help="TPOT 1.1 needs 3.13 or older")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"

    if not arguments.results.exists():
        arguments.results.write_text(",".join(RESULT_COLUMNS) + "\n")
    for seed, seconds, dataset_name, system in product(
        arguments.seeds, arguments.seconds, arguments.datasets, arguments.systems
    ):
        key = [dataset_name, arguments.label or system, str(seconds), str(seed)]
        if any(row[:4] == key for row in csv.reader(arguments.results.read_text().splitlines())):
            continue
        python = ensure_environment(
            system, arguments.environments.absolute(), arguments.peer_python
        )
        loss, fit_seconds = evaluate_system(
            python, system, dataset_name, arguments.data_directory, seconds, seed, arguments.options
        )
        with arguments.results.open("a") as results_file:
            print(*key, f"{loss:.6g}", f"{fit_seconds:.1f}", sep=",", file=results_file)


if __name__ == "__main__":
    main()
