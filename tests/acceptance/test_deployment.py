"""Test fitting a data file, predicting, and using the exported model in another program."""

import io
import json
import os
import pickle
import resource
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import support
import toys
from sklearn.datasets import load_diabetes, make_classification
from sklearn.linear_model import HuberRegressor
from sklearn.metrics import f1_score, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import run_botpot

from botpot import BOTPOTClassifier, BOTPOTRegressor
from botpot.analysis import load
from botpot.analysis.importance import importance
from botpot.analysis.report import write_report
from botpot.exceptions import InputError
from botpot.export.model_export import export_model
from botpot.search.methods.registry import METHODS
from botpot.storage.dataset_store import read_splits

SIZE_COLUMN, NOTE_COLUMN, TARGET_COLUMN = 'size "m²" \\ {x}', "it's\n#note", "y') $1"
SMALL_BUDGET_OPTIONS = ("--evaluations", 5, "--workers", 1)


def make_housing_frame(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"id": range(row_count), SIZE_COLUMN: rng.uniform(1, 9, row_count).round(3)}
    )
    frame["town"] = rng.choice(["a", "b", "c"], row_count)
    frame["agent"], frame["count"] = rng.integers(30, size=row_count), rng.integers(1, 9, row_count)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(row_count), "D")
    frame[NOTE_COLUMN] = [
        " ".join(rng.choice([f"w{n}" for n in range(40)], 4)) for _ in range(row_count)
    ]
    frame[TARGET_COLUMN] = (
        frame[SIZE_COLUMN] + 2 * (frame.town == "a") + rng.normal(size=row_count)
    ).round(3)
    frame.loc[::13, SIZE_COLUMN] = np.nan
    return frame


@pytest.fixture(scope="module")
def completed_fit(tmp_path_factory):
    """Return the output directory and the completed process of one `botpot fit` command."""
    directory, frame = tmp_path_factory.mktemp("deployment"), make_housing_frame()
    frame[TARGET_COLUMN] = np.where(frame[TARGET_COLUMN] > 6, "=dear", "cheap")
    frame.to_csv(directory / "t.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    process = run_botpot(
        "fit",
        directory / "t.csv",
        "--target",
        TARGET_COLUMN,
        *SMALL_BUDGET_OPTIONS,
        "--out",
        directory / "out",
    )
    return directory / "out", process


def test_fit_prints_the_inferred_column_types(completed_fit):
    for expected_text in (
        "as dates: day",
        "as categories: town",
        "as identifiers: id",
        "as free text: it's",
    ):
        assert expected_text in completed_fit[1].stderr


def test_predict_matches_the_model_for_any_file_format_and_column_order(completed_fit, tmp_path):
    new_rows = make_housing_frame(40, seed=1).drop(columns=TARGET_COLUMN)
    model = load(completed_fit[0]).model()
    new_rows.loc[0, "town"] = "nowhere"
    new_rows.iloc[:, ::-1].to_csv(data_file := tmp_path / "new.tsv", index=False, sep="\t")
    process = run_botpot("predict", completed_fit[0], data_file, "--proba", "--keep", "id")
    predictions = pd.read_csv(io.StringIO(process.stdout))
    assert list(predictions) == ["id", "prediction", "p(=dear)", "p(cheap)"]
    assert predictions.iloc[:, 2:].to_numpy() == pytest.approx(model.predict_proba(new_rows))
    assert set(predictions.prediction) == {"'=dear", "cheap"}
    assert 'such as "nowhere"' in process.stderr
    single_row_probabilities = np.vstack(
        [model.predict_proba(new_rows[index : index + 1]) for index in range(3)]
    )
    assert single_row_probabilities == pytest.approx(model.predict_proba(new_rows)[:3], rel=1e-4)

    run_botpot(
        "predict", completed_fit[0], data_file, "--out", output_file := tmp_path / "p.parquet"
    )
    assert pd.read_parquet(output_file).prediction.tolist() == model.predict(new_rows).tolist()
    original_bytes = output_file.read_bytes()
    new_rows.drop(columns="town").to_csv(incomplete_file := tmp_path / "short.csv", index=False)
    process = run_botpot(
        "predict", completed_fit[0], incomplete_file, "--out", output_file, expected_exit_code=2
    )
    assert 'no column "town"' in process.stderr
    process = run_botpot(
        "predict", completed_fit[0], data_file, "--out", incomplete_file, expected_exit_code=2
    )
    assert "holds no predictions" in process.stderr
    assert (output_file.read_bytes(), len(pd.read_csv(incomplete_file))) == (original_bytes, 40)


def test_report_identifies_the_important_columns(completed_fit):
    results = load(completed_fit[0])
    importances = importance(results, results.get_single_run())
    assert set(importances.column[:2]) == {SIZE_COLUMN, "town"}
    assert (importances.increase[2:] < importances.increase[0] / 10).all()
    figure_names = {file.stem for file in write_report(results).parent.glob("figures/*.png")}
    assert {"importance", "confusion", "calibration"} <= figure_names
    assert "LightGBM" in run_botpot("leaderboard", completed_fit[0]).stdout


def test_exported_model_runs_without_importing_search_dependencies(completed_fit, tmp_path):
    run_botpot("export", completed_fit[0], "--out", tmp_path)
    program = (
        "import pickle, runpy, sys, numpy, pandas\n"
        "runpy.run_path('model.py', run_name='__main__')\n"
        f"X = pandas.read_csv({str(completed_fit[0].parent / 't.csv')!r}, sep=';')\n"
        "saved, rebuilt = (pickle.load(open(n + '.pkl', 'rb')) for n in ('model', 'rebuilt'))\n"
        "numpy.testing.assert_allclose(saved.predict_proba(X), rebuilt.predict_proba(X), 1e-6)\n"
        "assert not {'tpot', 'optuna', 'psycopg2', 'sqlalchemy'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    (tmp_path / "model.py").write_text("# Edited by the user.")
    stderr = run_botpot("export", completed_fit[0], "--out", tmp_path, expected_exit_code=2).stderr
    assert "was edited or not written by botpot" in stderr


def assert_script_rebuilds_model(results, run_name, output_directory, X):
    export_model(results, run_name, output_directory)
    runpy.run_path(str(output_directory / "model.py"), run_name="__main__")
    saved_model, rebuilt_model = (
        pickle.loads((output_directory / f"{stem}.pkl").read_bytes())
        for stem in ("model", "rebuilt")
    )
    method_name = "predict_proba" if hasattr(saved_model, "predict_proba") else "predict"
    assert getattr(rebuilt_model, method_name)(X) == pytest.approx(
        getattr(saved_model, method_name)(X)
    )
    return saved_model


@pytest.mark.parametrize(
    ("space", "is_classification"), [("paper", False), ("paper", True), ("default", False)]
)
def test_exported_script_rebuilds_the_model_of_every_method(tmp_path, space, is_classification):
    frame = make_housing_frame(120).drop(columns=NOTE_COLUMN)
    frame[TARGET_COLUMN] = (
        np.where(frame[TARGET_COLUMN] > 6, "x", "y") if is_classification else frame[TARGET_COLUMN]
    )
    frame.to_parquet(data_file := tmp_path / "t.parquet")
    methods = [name for name in METHODS if space == "default" or not name.startswith("pb")]
    settings = {"budget": {"evaluations": 7}, "population": 3, "methods": methods}
    results = support.run_experiment(
        tmp_path / "out", space, datasets=[{"path": data_file, "target": TARGET_COLUMN}], **settings
    )
    for run_name in results.find_runs():
        assert_script_rebuilds_model(results, run_name, tmp_path / run_name.method, frame)


@pytest.mark.parametrize("method", ["tpot-bo-race", "random"])
@pytest.mark.parametrize("split_option", ["groups", "order_by", "test"])
def test_held_out_rows_are_scored_with_weights_and_excluded_from_training(
    tmp_path, split_option, method
):
    frame = make_housing_frame().drop(columns=NOTE_COLUMN)
    test_frame = make_housing_frame(80, seed=1)
    frame.to_csv(data_file := tmp_path / "t.csv", index=False)
    test_frame.to_csv(tmp_path / "test.csv", index=False)
    option_values = {"groups": "agent", "order_by": "day", "test": tmp_path / "test.csv"}
    dataset = {
        "path": data_file,
        "target": TARGET_COLUMN,
        "weights": "count",
        split_option: option_values[split_option],
    }
    settings = {"methods": [method], "budget": {"evaluations": 4}, "refit": split_option == "test"}
    space = "default" if method == "tpot-bo-race" else toys.FAST_SPACE
    results = support.run_experiment(tmp_path / "out", space, datasets=[dataset], **settings)
    model = assert_script_rebuilds_model(
        results, results.get_single_run(), tmp_path / "export", frame
    )

    splits = read_splits(results.directory, "t", 0)
    held_out_rows = test_frame if split_option == "test" else frame.iloc[splits.test]
    training_rows = frame.iloc[splits.train]
    expected_loss = mean_squared_error(
        held_out_rows[TARGET_COLUMN],
        model.predict(held_out_rows),
        sample_weight=held_out_rows["count"],
    )
    assert results.runs.test_loss[0] == pytest.approx(expected_loss)
    assert len(pd.read_parquet(tmp_path / "export/training.parquet")) == len(training_rows)
    assert split_option != "groups" or not set(held_out_rows.agent) & set(training_rows.agent)
    assert split_option != "order_by" or held_out_rows.day.min() > training_rows.day.max()


def test_exported_script_rebuilds_a_stacked_pipeline(tmp_path):
    structure = "RidgeCV(data, DecisionTreeRegressor(StandardScaler(data)))"
    results = support.run_experiment(
        tmp_path / "out", "paper", operators={"start": [structure]}, budget={"evaluations": 1}
    )
    assert results.trials.structure.tolist() == [structure]
    assert_script_rebuilds_model(
        results, results.get_single_run(), tmp_path / "export", load_diabetes().data
    )


def test_class_with_fewer_rows_than_folds_is_noted_in_the_manifest(tmp_path):
    frame = (
        make_housing_frame(100)
        .drop(columns=NOTE_COLUMN)
        .assign(**{TARGET_COLUMN: ["rare"] * 5 + ["a"] * 45 + ["b"] * 50})
    )
    frame.to_csv(data_file := tmp_path / "t.csv", index=False)
    settings = {
        "datasets": [{"path": data_file, "target": TARGET_COLUMN}],
        "validation": {"folds": 5},
    }
    notes = (
        support.prepare_experiment(tmp_path / "out", "default", **settings)
        .read_manifest()
        .tables["t"]
        .notes
    )
    assert 'class "rare" has 4 rows to learn from, so some of 5 folds lack it' in notes


def test_tuned_threshold_improves_f1_on_a_rare_class():
    X, y = make_classification(6000, weights=[0.95], class_sep=0.5, flip_y=0.02, random_state=0)
    model = BOTPOTClassifier(max_evaluations=2, scoring="f1", cv=3, random_state=0)
    model.fit(X[:2000], y[:2000])
    argmax_labels = model.predict_proba(X[2000:]).argmax(axis=1)
    assert f1_score(y[2000:], model.predict(X[2000:])) > f1_score(y[2000:], argmax_labels) + 0.1


def test_estimator_evaluates_the_start_pipeline_first_and_stops_at_stop_score():
    frame = make_housing_frame().drop(columns=[NOTE_COLUMN, "id"])
    start_pipeline = make_pipeline(StandardScaler(), HuberRegressor())
    operators = {"start": start_pipeline, "include": ["Ridge"]}
    model = BOTPOTRegressor(
        max_evaluations=99, population_size=3, stop_score=3, operators=operators
    )
    y, weights = frame.pop(TARGET_COLUMN), frame.pop("count")
    trials = model.fit(frame, y, sample_weight=weights, groups=frame.agent).trials_
    assert trials.source.tolist() == ["start", "portfolio", "portfolio"]
    assert (trials.status == "complete").all()
    with pytest.raises(InputError, match='did you mean "groups"'):
        model.fit(frame, y, group=frame.agent)


def test_fit_accepts_search_space_overrides(tmp_path):
    overrides = (
        "--include",
        "Forest",
        "--range",
        "Forest.max_features=0.4,0.6",
        "--start",
        "Forest",
    )
    run_botpot(
        "fit", "sklearn:iris", *overrides, *SMALL_BUDGET_OPTIONS, "--folds", 2, "--out", tmp_path
    )
    trials = load(tmp_path).trials
    assert trials.structure.str.startswith("Forest(").all()
    assert (
        trials.pipeline.str.extract(r"max_features=([\d.]+)")[0]
        .astype(float)
        .between(0.4, 0.6)
        .all()
    )
    assert "max_features: 0.03 to 1.0, log" in run_botpot("operators").stdout


def test_early_stopped_run_resumes_after_the_stop_condition_is_removed(tmp_path):
    assert support.run_experiment(tmp_path, stop={"score": 1e6}).runs.trials[0] == 5
    assert support.run_experiment(tmp_path).runs.trials[0] == 20


def test_custom_estimator_class_is_stored_in_the_exported_pickle(tmp_path):
    (tmp_path / "model.py").write_text(
        "import sklearn.linear_model as m\nclass CustomRidge(m.Ridge): pass"
    )
    fit_arguments = (
        "fit",
        "sklearn:diabetes",
        "--start",
        "model:CustomRidge",
        "--evaluations",
        1,
        "--out",
        "out",
    )
    assert "your CustomRidge(data)" in run_botpot(*fit_arguments, cwd=tmp_path).stdout
    run_botpot("export", "out", cwd=tmp_path)
    subprocess.run([sys.executable, tmp_path / "out/export/model.py"], check=True)
    assert "CustomRidge" in repr(pickle.loads((tmp_path / "out/export/model.pkl").read_bytes()))


def run_and_get_error_line(*arguments, **options):
    stderr = run_botpot(*arguments, expected_exit_code={1, 2}, **options).stderr
    assert "Traceback" not in stderr
    [error_line] = [line for line in stderr.splitlines() if line.startswith("error: ")]
    return error_line


def test_unusable_output_directory_prints_one_error_line(tmp_path):
    fit_arguments = ("fit", "sklearn:diabetes", *SMALL_BUDGET_OPTIONS, "--out")
    (user_file := tmp_path / "notes.txt").write_text("user content")
    error_line = run_and_get_error_line(*fit_arguments, tmp_path)
    assert 'contains other files, such as "notes.txt"' in error_line
    assert "cannot write" in run_and_get_error_line(*fit_arguments, user_file / "out")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [
        (user_file, "user content")
    ]


def test_full_disk_prints_one_error_line_and_the_run_resumes(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", tmp_path]).returncode:
        pytest.skip("mounting a tmpfs requires root")
    fit_arguments = (
        "fit",
        "sklearn:diabetes",
        *SMALL_BUDGET_OPTIONS,
        "--out",
        tmp_path / "out",
        "--json",
    )
    try:
        for size in ("4k", "1500k"):
            subprocess.run(["mount", "-o", f"remount,size={size}", tmp_path], check=True)
            assert any(
                message in run_and_get_error_line(*fit_arguments)
                for message in ("is full", "No space left", "I/O")
            )
        subprocess.run(["mount", "-o", "remount,size=99m", tmp_path], check=True)
        summary = json.loads(run_botpot(*fit_arguments).stdout)
        assert (summary["trials"], summary["failures"]) == (5, 0)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_oversized_dataset_is_rejected_within_a_memory_limit(tmp_path):
    (data_file := tmp_path / "huge.csv").write_text("a,b\n" + "1,2\n" * 5_000_000)
    os.truncate(data_file, 30 * 10**9)

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    error_line = run_and_get_error_line(
        "fit", data_file, "--target", "b", preexec_fn=limit_memory, cwd=tmp_path
    )
    assert "and the limit is" in error_line


def test_operators_command_lists_a_user_defined_space(tmp_path):
    (space_file := tmp_path / "space.toml").write_text(
        'template = ["FeatureSet", "Tree"]\nsets = { a = ["x"], b = ["y", "z"] }'
    )
    stdout = run_botpot("operators", "--space", space_file, "--task", "regression").stdout
    assert stdout.endswith("Step 1 for regression\n  FeatureSet\n    name: a or b\n")


def test_fit_accepts_a_sampler_and_reports_model_size_and_latency(tmp_path):
    options = ["--sampler", "gp", "--evaluations", 1, "--workers", 1, "--out", tmp_path, "--json"]
    result = json.loads(run_botpot("fit", "sklearn:iris", *options).stdout)
    assert load(tmp_path).methods["tpot-bo-race"].options["sampler"] == "gp"
    assert result["model_bytes"] == Path(result["model"]).stat().st_size
    assert 0 < result["seconds_per_row"] < 1
