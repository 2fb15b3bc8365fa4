"""Measure wall time, peak memory and held-out loss on a large generated dataset.

    python benchmarks/large.py --rows 1000000 --seconds 600 --jobs 2

The baseline is LightGBM with its default hyperparameters.
"""

import argparse
import threading
import time

import numpy as np
import psutil
from benchmark_data import generate_sensors
from lightgbm import LGBMRegressor
from memory import get_tree_memory_bytes
from sklearn.metrics import mean_squared_error

from botpot import BOTPOTRegressor

COLUMN_COUNT = 50
TEST_ROW_COUNT = 50_000
SAMPLE_INTERVAL_SECONDS = 0.2


def sample_memory(memory_samples):
    """Append this process tree's memory use to `memory_samples` until the process exits."""
    while True:
        memory_samples.append(get_tree_memory_bytes(psutil.Process()))
        time.sleep(SAMPLE_INTERVAL_SECONDS)


def generate_dataset(seed, row_count):
    X, y = generate_sensors(np.random.default_rng(seed), row_count, COLUMN_COUNT)
    return X.astype(np.float64), y


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()

    X, y = generate_dataset(1, arguments.rows)
    X_test, y_test = generate_dataset(2, TEST_ROW_COUNT)
    memory_samples = []
    threading.Thread(target=sample_memory, args=(memory_samples,), daemon=True).start()
    model = BOTPOTRegressor(max_time=arguments.seconds, n_jobs=arguments.jobs, random_state=0)
    start_time = time.time()
    model.fit(X, y)
    fit_seconds = time.time() - start_time

    finish_times = model.trials_.finished_at[model.trials_.status == "complete"]
    finish_seconds = sorted(finished_at.timestamp() - start_time for finished_at in finish_times)
    print(
        f"{fit_seconds:.0f} s; first trial after {finish_seconds[0]:.1f} s,"
        f" second after {finish_seconds[1]:.1f} s; peak memory {max(memory_samples) / 1e9:.1f} GB"
    )
    print(f"MSE of botpot: {mean_squared_error(y_test, model.predict(X_test)):.4f}")
    baseline = LGBMRegressor(n_jobs=arguments.jobs, verbosity=-1).fit(X, y)
    print(f"MSE of default LightGBM: {mean_squared_error(y_test, baseline.predict(X_test)):.4f}")


if __name__ == "__main__":
    main()
