"""The benchmark datasets, each with one fixed 70/30 split.

Do not tune botpot on `RESERVED_DATASETS`. They are for the final comparison only.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import train_test_split

REGRESSION_DATASETS = [
    *("socmob", "abalone", "house_16h", "elevators", "taxis"),
    *("mpg", "diabetes", "sensors"),
]
CLASSIFICATION_DATASETS = [
    *("phoneme", "german", "digits", "wide", "customers"),
    *("winequality-white", "horse-colic", "breast_cancer"),
]
RESERVED_DATASETS = [
    *("mpg", "diabetes", "sensors"),
    *("winequality-white", "horse-colic", "breast_cancer"),
]
DEVELOPMENT_DATASETS = [
    name for name in REGRESSION_DATASETS + CLASSIFICATION_DATASETS if name not in RESERVED_DATASETS
]
MAX_SUBSAMPLE_TEST_ROWS = 10_000
"""Maximum size of the test set when a dataset name specifies the number of training rows."""


def generate_wide(rng):
    """Return 800 rows of 1,000 correlated features, of which 12 determine a binary target."""
    factors = rng.normal(size=(800, 40))
    X = 0.6 * factors[:, rng.integers(40, size=1000)] + rng.normal(size=(800, 1000))
    score = X[:, :8] @ rng.normal(size=8) + X[:, 8] * X[:, 9] + np.abs(X[:, 10]) - X[:, 11] ** 2 / 2
    return pd.DataFrame(X), score + rng.logistic(size=800) > np.median(score)


def generate_customers(rng, row_count=50_000):
    """Return four imbalanced classes, with skewed, missing and high-cardinality features."""
    X = pd.DataFrame(rng.normal(size=(row_count, 12)))
    scores = np.tanh(X.to_numpy() @ rng.normal(size=(12, 6)) / 2) @ rng.normal(size=(6, 4))
    scores += np.outer((X[0] > 0.5) & (X[1] < 0), rng.normal(size=4)) + np.array([1.5, 0.5, 0, -1])
    for cardinality in (3, 12, 40, 300):
        codes = rng.zipf(1.3, row_count) % cardinality
        effects = 0.6 * rng.normal(size=(cardinality, 4))[codes]
        scores += effects * (1 + (X[[2]].to_numpy() > 0)) / 1.5
        X[f"of_{cardinality}"] = np.char.add("level ", codes.astype(str))
    X[[3, 4, 5]] = np.exp(1.5 * X[[3, 4, 5]])
    X[[5, 6]] = X[[5, 6]].mask(rng.random((row_count, 2)) < 0.1)
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def generate_sensors(rng, row_count=200_000, column_count=20):
    """Return a nonlinear function of the first ten features, with heteroscedastic noise."""
    X = rng.random((row_count, column_count), dtype=np.float32)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 5 * X[:, 3]
    y += 4 * (X[:, 4] > 0.7) * X[:, 5] + 3 * np.floor(4 * X[:, 6]) * (X[:, 7] < 0.3)
    y += 2 * np.cos(9 * X[:, 8] + 4 * X[:, 9])
    return pd.DataFrame(X), y + rng.normal(size=row_count) * (0.5 + X[:, 3])


GENERATORS = {"wide": generate_wide, "customers": generate_customers, "sensors": generate_sensors}


def _read_dataset(name, data_directory):
    if name.endswith(".parquet"):
        frame = pd.read_parquet(name)
        return frame.drop(columns="target"), frame.target
    if name in GENERATORS:
        return GENERATORS[name](np.random.default_rng(0))
    if name in ("diabetes", "digits", "breast_cancer"):
        return getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    [csv_file] = Path(data_directory).glob(f"*/{name}.csv")
    header = None if name in CLASSIFICATION_DATASETS else 0
    frame = pd.read_csv(csv_file, header=header, na_values="?")
    if name == "taxis":  # The total includes the tip, so it would leak the target.
        frame = frame.drop(columns="total").astype({"pickup": "M8[us]", "dropoff": "M8[us]"})
    target = {"taxis": "tip", "mpg": "mpg", "horse-colic": 23}.get(name, frame.columns[-1])
    return frame.drop(columns=target), frame[target]


def load_split(name, data_directory):
    """Return the training and test frames, each with the column ``target``.

    `name` is a benchmark dataset or the path of a Parquet file, whose ``target`` contains class
    labels unless it is a float column. A suffix such as ``@500`` sets the number of training rows.
    """
    name, _, train_size = name.partition("@")
    X, y = _read_dataset(name, data_directory)
    has_classes = name in CLASSIFICATION_DATASETS or (
        name.endswith(".parquet") and y.dtype != float
    )
    frame = X.set_axis([f"x{index}" for index in range(X.shape[1])], axis=1)
    frame["target"] = np.unique(y, return_inverse=True)[1] if has_classes else np.asarray(y, float)
    strata = frame.target if has_classes else None
    sizes = {"train_size": int(train_size)} if train_size else {"test_size": 0.3}
    train, test = train_test_split(frame, **sizes, random_state=0, stratify=strata)
    return train, test[: MAX_SUBSAMPLE_TEST_ROWS if train_size else None]


def get_task(name):
    """Return "regression" or "classification" for a benchmark dataset."""
    return "regression" if name.partition("@")[0] in REGRESSION_DATASETS else "classification"
