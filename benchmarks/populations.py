"""Compare population-based training with constant random hyperparameters at equal CPU time.

    python benchmarks/populations.py DATA --out DIR

"random" stops each learner at its best round. "fixed" is a population that replaces no member.
"""

import argparse
from pathlib import Path

from experiments import run_experiment


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--cases",
        nargs="+",
        metavar="DATASET:LEARNER",
        default=["phoneme:LightGBM", "elevators:Network"],
    )
    parser.add_argument("--seconds", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()

    for case in arguments.cases:
        dataset_name, learner = case.split(":")
        methods = [{"name": name, "learner": learner} for name in ("pbt", "pb2", "pb2-mix")]
        settings = {
            "seeds": arguments.seeds,
            "space": {"root": learner},
            "population": 8,
            "methods": ["random", methods[0] | {"label": "fixed", "replaced": 0}, *methods],
            "budget": {"cpu_time": arguments.seconds},
            "validation": {"folds": 1, "test_size": 0.3},
        }
        results = run_experiment(dataset_name, arguments.data_directory, arguments.out, settings)
        runs = results.runs.groupby("method", sort=False)
        summary = runs[["cv_loss", "test_loss", "trials", "cpu_seconds"]].median()
        summary = summary.join(runs.test_loss.agg(["min", "max"]))
        print(case, summary.to_string(float_format="{:.4g}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
