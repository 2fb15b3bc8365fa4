"""Store models and interrupted searches made by the installed botpot, for later versions to load.

    python tests/released/make_models.py VERSION [--serialized-code-only]

The archive has one directory for each case:

- ``estimator-*``: a pickled estimator, and the experiment directory of its search.
- ``export-*``: the output of ``botpot export``.
- ``interrupted-*``: a search with a custom space and scorer, whose process was killed.

The names of the cases whose pickles contain bytecode end in ``-by-value``.
"""

import argparse
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from make import execute_sql, remove_machine_details, remove_ownership

from botpot import BOTPOTClassifier, BOTPOTRegressor

FIXTURE_DIRECTORY = Path(__file__).parent
USER_MODULE = FIXTURE_DIRECTORY / "programs/custom_objects.py"
INTERRUPTED_BUDGET = 24

# Each case is a target column, a space, and a pipeline that uses the classes to be covered.
ESTIMATOR_CASES = {
    "paper-regression": ("price", "paper", "RidgeCV(ZeroCount(DecisionTreeRegressor(data)), data)"),
    "paper-classification": ("band", "paper", "XGBClassifier(OneHotFewValues(GaussianNB(data)))"),
    "symbolic": (
        "price",
        "symbolic",
        "Linear(Multiply(Column(data, name='area'), Log(Column(data, name='locus'))))",
    ),
    "autoqtl": ("price", "autoqtl", "Linear(Heterosis(EncodingFrequency(data, threshold=0.0)))"),
    "lightgbm": ("price", "default", "LightGBM(Pairs(data), learning_rate=0.2, num_leaves=2)"),
    "network": ("band", "default", "Network(Relevant(data, share=0.9), width=16, depth=1)"),
    "kernel": ("price", "default", "KernelMachine(RidgeFeature(Squash(data)))"),
    "forest": ("band", "default", "Forest(Ramps(data, bins=2), min_samples_leaf=16)"),
    "small-network": ("price", "default", "SmallNetwork(data, width=2, iterations=50)"),
}


def generate_rows(row_count=80):
    """Return numbers with missing values, categories, dates, free text and two targets."""
    rng = np.random.default_rng(0)
    words = ["bright", "quiet", "damp", "garden", "garage", "noisy", "large", "small", "new", "old"]
    rows = pd.DataFrame(
        {
            "area": rng.uniform(1, 9, row_count).round(2),
            "locus": rng.integers(3, size=row_count),
            "town": rng.choice(list("abcdefghijk"), row_count),
            "day": pd.date_range("2024", periods=row_count).astype(str),
            "review": [" ".join(rng.choice(words, 8)) for _ in range(row_count)],
        }
    )
    price = rows.area + 2 * rows.review.str.count("garden") + rng.normal(size=row_count) + 3
    band = np.where(price > price.quantile(0.7), "high", "low")
    return rows.assign(area=rows.area.mask(rows.index % 13 == 0), price=price.round(2), band=band)


def save_predictions(model):
    X = pd.read_csv("rows.csv").drop(columns=["price", "band"], errors="ignore")
    predictions = pd.DataFrame({"prediction": model.predict(X)})
    if hasattr(model, "predict_proba"):
        predictions["probability"] = model.predict_proba(X)[:, 0]
    predictions.to_csv("predictions.csv", index=False)


def store_estimator(target, **parameters):
    generate_rows().to_csv("rows.csv", index=False)
    rows = pd.read_csv("rows.csv")
    estimator_class = BOTPOTRegressor if target == "price" else BOTPOTClassifier
    scoring = None if target == "price" else "balanced_accuracy"
    estimator = estimator_class(
        cv=2, scoring=scoring, random_state=0, output_dir="out", **parameters
    )
    estimator.fit(rows.drop(columns=["price", "band"]), rows[target])
    Path("model.pkl").write_bytes(pickle.dumps(estimator))
    save_predictions(estimator)
    remove_machine_details()


def store_export(*fit_arguments):
    generate_rows().drop(columns="band").to_csv("rows.csv", index=False)
    shutil.copy(USER_MODULE, ".")
    botpot_command = [sys.executable, "-m", "botpot"]
    fit_command = ["fit", "rows.csv", "--target=price", "--folds=2", "--out=out", *fit_arguments]
    subprocess.run([*botpot_command, *fit_command], check=True)
    subprocess.run([*botpot_command, "export", "out"], check=True)
    for file in Path("out/export").glob("[!.]*"):
        shutil.move(file, ".")
    shutil.rmtree("out")
    Path(USER_MODULE.name).unlink()
    save_predictions(pickle.loads(Path("model.pkl").read_bytes()))


def store_interrupted_search(*, by_value):
    generate_rows().drop(columns="band").to_csv("rows.csv", index=False)
    shutil.copy(USER_MODULE, ".")
    script = f"import custom_objects; custom_objects.run_search('out', {INTERRUPTED_BUDGET})"
    arguments = [USER_MODULE.name, "out", str(INTERRUPTED_BUDGET)] if by_value else ["-c", script]
    with subprocess.Popen([sys.executable, *arguments]) as search:
        while not Path("out/experiment.json").exists():
            time.sleep(0.01)
        while len(execute_sql("SELECT id FROM botpot_evaluations WHERE loss IS NOT NULL")) < 6:
            time.sleep(0.002)
        search.kill()
    remove_machine_details()


def enter_case_directory(name):
    Path(name).mkdir()
    return contextlib.chdir(name)


def store_cases_without_code():
    for name, (target, space, pipeline) in ESTIMATOR_CASES.items():
        with enter_case_directory(f"estimator-{name}"):
            method = "tpot-bo-race" if space == "default" else "tpot-base"
            store_estimator(
                target, method=method, space=space, operators={"start": pipeline}, max_evaluations=1
            )
    with enter_case_directory("estimator-pbt"):
        method = {"name": "pbt", "interval": 3}
        store_estimator("price", method=method, population_size=4, max_evaluations=12)
    with enter_case_directory("export-ensemble"):
        store_export("--evaluations=4", "--include=Ridge", "--include=Lasso", "--groups=town")
    with enter_case_directory("export-time-ordered"):
        store_export("--evaluations=2", "--include=Ridge", "--order-by=day")
    with enter_case_directory("interrupted-imported"):
        store_interrupted_search(by_value=False)


def store_cases_with_code():
    with enter_case_directory("export-by-value"):
        store_export("--evaluations=1", "--start=custom_objects:ScaledRidge")
        Path("model.py").unlink()
    with enter_case_directory("interrupted-by-value"):
        store_interrupted_search(by_value=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("--serialized-code-only", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("BOTPOT_DB_URL", None)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    archive_path = FIXTURE_DIRECTORY / f"models/{arguments.version}-python{python_version}.tar.xz"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if not arguments.serialized_code_only:
            store_cases_without_code()
        store_cases_with_code()
        with tarfile.open(archive_path, "x:xz") as archive:
            for case in sorted(Path().iterdir()):
                archive.add(case, filter=remove_ownership)


if __name__ == "__main__":
    main()
