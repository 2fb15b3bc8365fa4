"""Compare the default method with the published results of Kenny et al., under their protocol.

    python benchmarks/paper.py DATA [DATASET ...]

botpot searches on 70% of the rows for a fixed time on one core. The CV MSE is scikit-learn's
unshuffled 5-fold MSE of a clone of the final model. As in the paper, the model was selected on
those same rows.
"""

import argparse
import os
import warnings
from pathlib import Path

import pandas as pd
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import cross_val_score, train_test_split
from threadpoolctl import threadpool_limits

from botpot import BOTPOTRegressor

# Each value is botpot's time budget in seconds, the median MSE of TPOT-BASE, and the lowest median
# MSE of any variant. The medians are from Tables 2 and 5 of the paper.
BUDGETS_AND_PUBLISHED_LOSSES = {
    "quake": (90, 3.532573e-2, 3.528434e-2),
    "socmob": (90, 159.8869, 157.9499),
    "abalone": (180, 4.251526, 4.239837),
    "brazilian_houses": (180, 40.81435, 40.78665),
    "house_16h": (600, 9.255052e8, 8.972125e8),
    "elevators": (600, 3.581124e-6, 3.577999e-6),
}


def evaluate_dataset(csv_file, seconds):
    """Return the CV MSE and the held-out MSE of the model that botpot finds in `seconds`."""
    frame = pd.read_csv(csv_file)
    X, X_test, y, y_test = train_test_split(
        frame.iloc[:, :-1], frame.iloc[:, -1], test_size=0.3, random_state=0
    )
    model = BOTPOTRegressor(max_time=seconds, random_state=0).fit(X, y).pipeline_
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        cv_loss = -cross_val_score(model, X, y, scoring="neg_mean_squared_error").mean()
    return cv_loss, mean_squared_error(y_test, model.predict(X_test))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("datasets", nargs="*", default=list(BUDGETS_AND_PUBLISHED_LOSSES))
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    print("dataset            seconds  CV MSE       / TPOT-BASE  / best variant  held-out MSE")
    for name in arguments.datasets:
        seconds, tpot_base_loss, best_variant_loss = BUDGETS_AND_PUBLISHED_LOSSES[name]
        [csv_file] = arguments.data_directory.glob(f"*/{name}.csv")
        cv_loss, test_loss = evaluate_dataset(csv_file, seconds)
        print(
            f"{name:18} {seconds:7}  {cv_loss:<11.5g}  {cv_loss / tpot_base_loss:11.3f}"
            f"  {cv_loss / best_variant_loss:14.3f}  {test_loss:.5g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
