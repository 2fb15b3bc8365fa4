"""Print the held-out losses in results.csv as ratios to a reference system. Below 1 is better.

    python benchmarks/compare.py --against autogluon:60 botpot:30 botpot:60 flaml:60

A system's loss on a dataset is the median over its seeds.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from benchmark_data import DEVELOPMENT_DATASETS, RESERVED_DATASETS


def compute_geometric_mean(ratios):
    return np.exp(np.log(ratios).mean())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("systems", nargs="+", metavar="SYSTEM:SECONDS")
    parser.add_argument("--against", default="autogluon:60", help="the reference system")
    parser.add_argument("--reserved", action="store_true", help="include the reserved datasets")
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.csv"))
    arguments = parser.parse_args()

    default_datasets = DEVELOPMENT_DATASETS + (RESERVED_DATASETS if arguments.reserved else [])
    results = pd.read_csv(arguments.results)
    results = results[results.table.isin(arguments.datasets or default_datasets)]
    results["label"] = results.system + ":" + results.seconds.astype(str)
    losses = results.pivot_table("loss", "table", "label", aggfunc="median", sort=False)
    ratios = losses[arguments.systems].div(losses[arguments.against], axis=0)

    summary = ratios.copy()
    summary.loc["geometric mean"] = compute_geometric_mean(ratios)
    if arguments.reserved:
        reserved_ratios = ratios[ratios.index.isin(RESERVED_DATASETS)]
        summary.loc["geometric mean, reserved"] = compute_geometric_mean(reserved_ratios)
    budget_ratios = results.took / results.seconds
    summary.loc["maximum time / budget"] = budget_ratios.groupby(results.label).max()
    summary.insert(0, arguments.against, losses[arguments.against].map("{:.4g}".format))
    print(summary.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
