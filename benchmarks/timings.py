"""Measure the wall time and peak memory of the main commands and calls, on small and large inputs.

    python benchmarks/timings.py                   all rows; needs PostgreSQL and SLURM
    python benchmarks/timings.py status report     the rows whose names contain one of these words

Memory is the summed resident set size of all processes, sampled every 50 ms. A Python call is timed
in a forked process that already has its inputs.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import psutil
from memory import get_tree_memory_bytes
from synthetic_experiments import (
    build_experiment,
    create_finished_experiment,
    create_running_experiment,
)
from threadpoolctl import threadpool_limits

from botpot import BOTPOTClassifier, BOTPOTRegressor
from botpot.analysis import load
from botpot.analysis.importance import importance
from botpot.db.server import PrivateServer

CLUSTER_SCRIPT = Path(__file__).parents[1] / "slurm/test-cluster.sh"
BOTPOT_COMMAND = [sys.executable, "-m", "botpot"]
FIT_SECONDS = 20
SAMPLE_INTERVAL_SECONDS = 0.05
RIDGE_EXPERIMENT = """
seeds = {seed_count}
methods = ["random"]
budget.evaluations = 3
operators.include = ["Ridge"]
datasets = [{{ sklearn = "diabetes" }}]
"""


@dataclass(frozen=True, kw_only=True)
class InputSize:
    row_count: int
    experiment_shape: tuple[int, int, int, int]
    """The numbers of datasets, methods, seeds and trials per run."""
    ridge_run_count: int


INPUT_SIZES = {
    "small": InputSize(row_count=500, experiment_shape=(1, 2, 3, 300), ridge_run_count=3),
    "large": InputSize(row_count=100_000, experiment_shape=(6, 7, 21, 1000), ridge_run_count=200),
}


def generate_orders(row_count):
    """Return 16 numeric columns with missing values, two categorical, a date, text and a target."""
    rng = np.random.default_rng(row_count)
    X = pd.DataFrame(rng.lognormal(size=(row_count, 16)).round(3)).add_prefix("x")
    shop_ids, word_ids = rng.zipf(1.4, row_count) % 150, rng.integers(400, size=(row_count, 5))
    y = np.log1p(X.x0 * X.x1) + np.sin(X.x2) + np.cos(shop_ids) + (word_ids < 20).any(axis=1)
    return X.mask(rng.random(X.shape) < 0.02).assign(
        shop=[f"shop {shop_id}" for shop_id in shop_ids],
        paid=rng.choice(["card", "cash", "voucher"], row_count),
        day=pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
        remark=[" ".join(f"w{word_id}" for word_id in row) for row in word_ids],
        y=(y + rng.normal(size=row_count) / 2).round(3),
    )


class Services(ExitStack):
    """PostgreSQL and a SLURM test cluster, which start on first use and stop on exit."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    @cached_property
    def database_address(self):
        server = PrivateServer(self._directory / "db")
        server.start(host="127.0.0.1")
        self.callback(server.stop)
        return str(server.directory)

    def start_slurm(self):
        if "CLUSTER_DIR" not in os.environ:
            cluster_directory = self._directory / "slurm"
            os.environ.update(
                CLUSTER_DIR=str(cluster_directory),
                CLUSTER_PORT="16717",
                SLURM_CONF=str(cluster_directory / "slurm.conf"),
            )
            subprocess.run([CLUSTER_SCRIPT, "start"], check=True, capture_output=True)
            self.callback(subprocess.run, [CLUSTER_SCRIPT, "stop"], check=True)


class Inputs:
    """The inputs of one size, each created on first use."""

    def __init__(self, directory, services, size):
        self.directory, self._services, self._size = directory, services, size
        directory.mkdir()

    @cached_property
    def frame(self):
        return generate_orders(self._size.row_count)

    @cached_property
    def csv_file(self):
        path = self.directory / "orders.csv"
        self.frame.to_csv(path, index=False)
        return path

    def build_fit_arguments(self, output_name, *budget):
        output_directory = self.directory / output_name
        return ["fit", self.csv_file, "--target", "y", *budget, "--out", output_directory]

    @property
    def timed_fit_arguments(self):
        return self.build_fit_arguments("fit", "--time", f"{FIT_SECONDS}s")

    @cached_property
    def fit_directory(self):
        subprocess.run(
            [*BOTPOT_COMMAND, *self.timed_fit_arguments], check=True, capture_output=True
        )
        return self.directory / "fit"

    @cached_property
    def ridge_experiment_file(self):
        path = self.directory / "ridge.toml"
        path.write_text(RIDGE_EXPERIMENT.format(seed_count=self._size.ridge_run_count))
        return path

    @cached_property
    def finished_directory(self):
        experiment = build_experiment(*self._size.experiment_shape)
        return create_finished_experiment(self.directory / "finished", experiment).path

    @cached_property
    def running_directory(self):
        experiment = build_experiment(*self._size.experiment_shape)
        address = self._services.database_address
        return create_running_experiment(self.directory / "running", experiment, address).path

    @cached_property
    def hold_profile_file(self):
        """A SLURM profile whose jobs are held, and so never start."""
        self._services.start_slurm()
        path = self.directory / "hold.toml"
        path.write_text("options.hold = true")
        return path


# Each value maps the inputs to the arguments of a botpot command.
COMMANDS = {
    "`botpot --help`": lambda inputs: ["--help"],
    "`botpot fit --evaluations 10`": lambda inputs: inputs.build_fit_arguments(
        "ten-trials", "--evaluations", 10
    ),
    f"`botpot fit --time {FIT_SECONDS}s`": lambda inputs: inputs.timed_fit_arguments,
    "`botpot predict`": lambda inputs: [
        *("predict", inputs.fit_directory, inputs.csv_file),
        *("--out", inputs.directory / "predictions.csv"),
    ],
    "`botpot export`": lambda inputs: ["export", inputs.fit_directory],
    "`botpot report` of a fit": lambda inputs: ["report", inputs.fit_directory],
    "`botpot run`": lambda inputs: [
        *("run", inputs.ridge_experiment_file),
        *("--out", inputs.directory / "ridge"),
    ],
    "`botpot submit`": lambda inputs: [
        *("submit", inputs.running_directory),
        *("--profile", inputs.hold_profile_file),
    ],
    "`botpot status`": lambda inputs: ["status", inputs.running_directory],
    "`botpot leaderboard`": lambda inputs: ["leaderboard", inputs.finished_directory],
    "`botpot report` of an experiment": lambda inputs: ["report", inputs.finished_directory],
}


def prepare_fit(estimator_class, inputs):
    X, y = inputs.frame.drop(columns="y"), inputs.frame.y
    if estimator_class is BOTPOTClassifier:
        y = y > y.median()
    return partial(estimator_class(max_time=FIT_SECONDS, random_state=0).fit, X, y)


def prepare_predict(inputs):
    return partial(load(inputs.fit_directory).model().predict, inputs.frame)


def prepare_importance(inputs):
    results = load(inputs.fit_directory)
    return partial(importance, results, results.get_single_run())


# Each value maps the inputs to the call that is timed.
CALLS = {
    f"`BOTPOTRegressor(max_time={FIT_SECONDS}).fit`": partial(prepare_fit, BOTPOTRegressor),
    f"`BOTPOTClassifier(max_time={FIT_SECONDS}).fit`": partial(prepare_fit, BOTPOTClassifier),
    "`model.predict`": prepare_predict,
    "`importance`": prepare_importance,
    "`load`": lambda inputs: partial(load, inputs.finished_directory),
    "`results.trials`": lambda inputs: partial(getattr, load(inputs.finished_directory), "trials"),
    "`results.trials` of a running experiment": lambda inputs: partial(
        getattr, load(inputs.running_directory), "trials"
    ),
}


def measure_peak_memory(pid, wait_for_exit):
    """Return the peak memory of a process tree in MB.

    `wait_for_exit(timeout)` must return whether the process exited within `timeout` seconds.
    """
    process = psutil.Process(pid)
    peak_bytes = get_tree_memory_bytes(process)
    while not wait_for_exit(SAMPLE_INTERVAL_SECONDS):
        peak_bytes = max(peak_bytes, get_tree_memory_bytes(process))
    return peak_bytes / 1e6


def measure_command(arguments):
    """Return the wall time in seconds and the peak memory in MB of a botpot command."""

    def wait_for_exit(timeout):
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        return process.returncode is not None

    command = [*BOTPOT_COMMAND, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        peak_mb = measure_peak_memory(process.pid, wait_for_exit)
        elapsed_seconds = time.monotonic() - start_time
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} exited with code {process.returncode}: {output.read()}")
    return elapsed_seconds, peak_mb


def measure_call(call):
    """Return the wall time in seconds and the peak memory in MB of `call` in a forked process."""
    context = multiprocessing.get_context("fork")
    elapsed_seconds = context.Value("d")

    def run_call():
        start_time = time.monotonic()
        call()
        elapsed_seconds.value = time.monotonic() - start_time

    def wait_for_exit(timeout):
        process.join(timeout)
        return not process.is_alive()

    process = context.Process(target=run_call)
    process.start()
    peak_mb = measure_peak_memory(process.pid, wait_for_exit)
    assert process.exitcode == 0
    return elapsed_seconds.value, peak_mb


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--exclude", nargs="+", default=[], help="skip rows with these words")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    threadpool_limits(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore")

    cases = [(name, prepare, measure_command) for name, prepare in COMMANDS.items()]
    cases += [(name, prepare, measure_call) for name, prepare in CALLS.items()]
    with tempfile.TemporaryDirectory() as path, Services(Path(path)) as services:
        Path(path).chmod(0o711)
        all_inputs = [
            Inputs(Path(path, name), services, size) for name, size in INPUT_SIZES.items()
        ]
        print("| Command or call | Small: s | MB | Large: s | MB |\n|---|---|---|---|---|")
        for name, prepare, measure in cases:
            is_included = any(word in name for word in arguments.words)
            if is_included and not any(word in name for word in arguments.exclude):
                measurements = [measure(prepare(inputs)) for inputs in all_inputs]
                cells = [f"{seconds:.2f} | {peak_mb:,.0f}" for seconds, peak_mb in measurements]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
