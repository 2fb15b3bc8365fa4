"""End-to-end tests of searches executed by a real worker and its child processes."""

import json
import pickle
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import support
import toys
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures
from sqlalchemy import Engine, event
from support import DETERMINISTIC_COLUMNS, run_experiment, wait_until

from botpot.analysis import load
from botpot.exceptions import InputError
from botpot.execution.launcher import run_worker
from botpot.execution.status import read_status
from botpot.execution.worker import WorkerConfig
from botpot.pipelines.graph import Node, Pipeline
from botpot.pipelines.operator import Choice, Operator
from botpot.pipelines.space import Space

METHODS = ["tpot-base", "tpot-bo-s", "tpot-bo-alt", "tpot-bo-auto", "tpot-bo-race", "random"]
FOUR_OFFSET_OPERATOR = Operator(toys.Mean, {"offset": Choice((3, 2, 0, 1))})


def score_with_non_finite_values(model, X, y):
    offset = model[-1].offset
    return {0: np.inf, 1: np.nan}.get(offset, -offset)


def write_csv_dataset(directory, frame):
    frame.to_csv(directory / "table.csv", index=False)
    return {"path": directory / "table.csv", "target": "target"}


@pytest.mark.usefixtures("database_backend")
def test_every_method_produces_same_trials_on_one_and_three_slots(tmp_path):
    settings = {"methods": METHODS, "budget": {"evaluations": 30}}
    serial = run_experiment(tmp_path / "1", slots=1, **settings)
    parallel = run_experiment(tmp_path / "3", slots=3, **settings)
    assert serial.trials[DETERMINISTIC_COLUMNS].equals(parallel.trials[DETERMINISTIC_COLUMNS])
    assert serial.populations.equals(parallel.populations)
    assert serial.runs.trials.tolist() == [30] * 6
    support.assert_optuna_has_every_trial_once(tmp_path / "3")


def test_bo_s_and_base_evaluate_shared_generations_once(tmp_path):
    results = run_experiment(tmp_path, slots=2, methods=METHODS[:2], budget={"evaluations": 50})
    trials = results.trials
    base_keys, bo_s_keys = (trials[trials.method == name].key.tolist() for name in METHODS[:2])
    assert base_keys[:40] == bo_s_keys[:40]
    assert trials.groupby("key").finished_at.nunique().max() == 1
    with closing(sqlite3.connect(tmp_path / "botpot.db")) as connection:
        [[evaluation_count]] = connection.execute("SELECT count(*) FROM botpot_evaluations")
    assert evaluation_count == 60


@pytest.mark.parametrize("dataset_name", ["diabetes", "wine"])
def test_paper_space_model_outperforms_baseline(tmp_path, dataset_name):
    settings = {"datasets": [{"sklearn": dataset_name}], "budget": {"evaluations": 15}}
    results = run_experiment(tmp_path, "paper", methods=["tpot-bo-alt"], **settings)
    [summary] = results.runs.to_dict("records")
    assert summary["test_loss"] < 0.8 * summary["baseline_loss"]
    assert summary["cv_loss"] == results.trials.loss.min()
    support.assert_optuna_has_every_trial_once(tmp_path)


def test_holdout_loss_matches_model_fitted_on_training_rows_only(tmp_path):
    results = run_experiment(tmp_path)
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    with np.load(tmp_path / "data" / "diabetes" / "splits-0.npz") as splits:
        train_indices, test_indices = splits["train"], splits["test"]
    model = pickle.loads(pickle.dumps(results.model()))
    model.fit(X.iloc[train_indices], y.iloc[train_indices])
    assert not set(train_indices) & set(test_indices)
    expected_loss = np.mean((model.predict(X.iloc[test_indices]) - y.iloc[test_indices]) ** 2)
    assert results.runs.test_loss[0] == pytest.approx(expected_loss, rel=1e-12)


def test_evaluation_budget_is_exact_with_8_slots_and_after_restart(tmp_path):
    first_trials, second_trials = (
        run_experiment(tmp_path, slots=8, population=10, budget={"evaluations": 25}).trials
        for _ in range(2)
    )
    assert len(first_trials) == first_trials.key.nunique() == 25
    assert first_trials.finished_at.equals(second_trials.finished_at)


def test_small_space_ends_run_with_exhaustion_reason(tmp_path):
    space = toys.make_flat_space(FOUR_OFFSET_OPERATOR)
    [summary] = run_experiment(tmp_path, space, budget={"evaluations": 100}).runs.itertuples()
    assert (summary.trials, summary.reason) == (4, "the search space is exhausted")
    assert summary.pipeline == "Mean(data, offset=0)"


def test_asynchronous_run_finishes_pending_trials_before_reporting_exhaustion(tmp_path):
    slow_operator = Operator(toys.Mean, FOUR_OFFSET_OPERATOR.parameters, {"seconds": 0.5})
    space = toys.make_flat_space(slow_operator)
    results = run_experiment(tmp_path, space, 8, methods=["tpot-bo-race"], budget={"time": 100})
    assert (results.runs.trials[0], results.runs.reason[0]) == (4, "the search space is exhausted")


def test_unpicklable_model_fails_only_its_trial(tmp_path):
    space = toys.make_flat_space(FOUR_OFFSET_OPERATOR, Operator(toys.UnpicklableRegressor))
    results = run_experiment(tmp_path, space, methods=["tpot-bo-race"])
    assert results.runs.state[0] == "finished"
    assert ["cannot pickle" in error for error in results.trials.error.dropna()] == [True]


def test_straggler_on_run_owner_does_not_block_another_worker(tmp_path):
    slow_operator = Operator(toys.Mean, fixed={"seconds": 60}, name="Slow")
    space = replace(
        toys.make_flat_space(toys.MEAN_OPERATOR, slow_operator),
        portfolio=[Pipeline([Node("Slow")])],
    )
    settings = {"methods": ["tpot-bo-race"], "budget": {"time": 1000}}
    directory = support.prepare_experiment(tmp_path, space, **settings)
    command = ("worker", tmp_path, "--workers", 1, "--per-run", 2)
    with support.start_botpot(*command):
        wait_until(lambda: read_status(directory)["evaluating"])
        with support.start_botpot(*command):
            wait_until(lambda: support.count_finished_trials(tmp_path) >= 5, timeout_seconds=60)
            assert read_status(directory)["evaluating"][0]["pipeline"] == "Slow(data)"


def test_suspension_does_not_consume_wall_time_budget(tmp_path):
    directory = support.prepare_experiment(tmp_path, methods=["random"], budget={"time": 100})
    with support.start_botpot("worker", tmp_path, "--workers", 1) as worker:
        wait_until(lambda: support.count_finished_trials(tmp_path))
        initial_wall_seconds = read_status(directory)["runs"][0]["wall_seconds"]
        worker.send_signal(signal.SIGSTOP)
        time.sleep(9)
        worker.send_signal(signal.SIGTERM)
        worker.send_signal(signal.SIGCONT)
        worker.wait(30)
    assert read_status(directory)["runs"][0]["wall_seconds"] - initial_wall_seconds < 8


def test_evaluation_blocked_in_c_code_is_killed_at_timeout(tmp_path):
    pid_file = tmp_path / "pid"
    space = toys.make_flat_space(
        FOUR_OFFSET_OPERATOR, Operator(toys.BlockingRegressor, fixed={"pid_file": str(pid_file)})
    )
    datasets = [{"sklearn": "diabetes", "eval_timeout": 2}]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_experiment, tmp_path / "out", space, datasets=datasets)
        pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
        wait_until(lambda: support.has_exited(pid), timeout_seconds=5)
    assert future.result().trials.status.value_counts().to_dict() == {"complete": 4, "timeout": 1}


def test_segmentation_fault_fails_only_its_trial(tmp_path):
    space = toys.make_flat_space(FOUR_OFFSET_OPERATOR, Operator(toys.SegfaultingRegressor))
    trials = run_experiment(tmp_path, space).trials
    assert trials.status.value_counts().to_dict() == {"complete": 4, "crashed": 1}
    assert trials.error.dropna().tolist() == ["killed by SIGSEGV"]


def test_exceeding_memory_limit_fails_only_that_trial(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 5001))).add_prefix("x")
    frame.rename(columns={"x0": "target"}).to_parquet(tmp_path / "wide.parquet")
    dataset = {"path": tmp_path / "wide.parquet", "target": "target", "memory_limit": "1GB"}
    space = Space([Operator(Ridge)], [Operator(PolynomialFeatures)], max_size=2, branches=False)
    trials = run_experiment(tmp_path / "out", space, datasets=[dataset]).trials
    assert dict(zip(trials.structure, trials.status, strict=True)) == {
        "Ridge(data)": "complete",
        "Ridge(Ridge(data))": "complete",
        "Ridge(PolynomialFeatures(data))": "memory",
    }


def test_run_fails_after_20_initial_failures_with_most_common_error(tmp_path):
    [summary] = run_experiment(
        tmp_path, toys.FAILING_SPACE, population=50, budget={"evaluations": 90}
    ).runs.itertuples()
    assert summary.state == "failed"
    assert summary.reason.endswith("20 of them with: ValueError: FailingRegressor.fit always fails")


def test_always_failing_operator_stops_being_proposed_and_its_error_is_stored(tmp_path):
    space = toys.make_flat_space(
        toys.MEAN_OPERATOR, toys.FAST_SPACE["KNeighborsRegressor"], *toys.FAILING_SPACE.learners
    )
    trials = run_experiment(tmp_path, space, methods=["random"], budget={"evaluations": 80}).trials
    assert trials.key.is_unique
    assert set(trials.error[:40].dropna()) == {"ValueError: FailingRegressor.fit always fails"}
    assert set(trials.status[50:]) == {"complete"}


def test_non_finite_scores_never_rank_best_and_results_remain_loadable(tmp_path):
    datasets = [{"sklearn": "diabetes", "metric": f"{__name__}:score_with_non_finite_values"}]
    results = run_experiment(
        tmp_path, toys.make_flat_space(FOUR_OFFSET_OPERATOR), datasets=datasets
    )
    assert results.runs.pipeline[0] == "Mean(data, offset=2)"
    assert json.loads(json.dumps(read_status(results.directory), allow_nan=False))["runs"]
    [study] = support.load_optuna_studies(tmp_path).values()
    assert study.best_value == 2
    assert study.metric_names == [f"-{__name__}:score_with_non_finite_values"]


def test_straggler_does_not_block_other_slots_and_appears_in_status(tmp_path):
    fast_operator = Operator(toys.Mean, toys.OFFSET_PARAMETERS, {"seconds": 0.3})
    slow_operator = Operator(toys.Mean, fixed={"seconds": 15}, name="Slow")
    datasets = [{"sklearn": "diabetes", "eval_timeout": 60}]
    settings = {"methods": ["random"], "budget": {"time": 100}, "datasets": datasets}
    directory = support.prepare_experiment(
        tmp_path, toys.make_flat_space(fast_operator, slow_operator), **settings
    )

    def get_status_after_15_trials():
        status = read_status(directory)
        return status["runs"][0]["trials"] >= 15 and len(status["evaluating"]) == 4 and status

    with support.start_botpot("worker", tmp_path, "--workers", 4):
        status = wait_until(get_status_after_15_trials, timeout_seconds=40)
        oldest_evaluation = status["evaluating"][0]
        assert oldest_evaluation["pipeline"] == "Slow(data)"
        assert oldest_evaluation["seconds"] > 2
        assert "Slow(data)" in support.run_botpot("status", tmp_path).stdout


@pytest.mark.parametrize("budget_key", ["time", "cpu_time"])
def test_time_budget_ends_run(tmp_path, budget_key):
    results = run_experiment(tmp_path, slots=2, methods=["tpot-bo-alt"], budget={budget_key: 2})
    [summary] = results.runs.itertuples()
    assert (summary.state, summary.reason) == ("finished", "the time budget is spent")
    assert results.trials.number.tolist() == list(range(summary.trials))
    support.assert_optuna_has_every_trial_once(tmp_path)


def test_sql_statement_count_per_step_does_not_grow_with_trial_count(tmp_path):
    statement_counts = []

    def count_statement(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT INTO botpot_steps"):
            statement_counts.append(0)
        elif statement_counts:
            statement_counts[-1] += 1

    directory = support.prepare_experiment(tmp_path, population=10, budget={"evaluations": 400})
    event.listen(Engine, "before_cursor_execute", count_statement)
    try:
        run_worker(directory, WorkerConfig(slots=1), start_time=time.monotonic())
    finally:
        event.remove(Engine, "before_cursor_execute", count_statement)
    assert 0 < np.median(statement_counts[-12:-1]) <= np.median(statement_counts[2:13])


def test_extending_budget_of_open_ended_method_matches_direct_run(tmp_path):
    run_experiment(tmp_path / "a", methods=["tpot-bo-auto"], budget={"evaluations": 20})
    extended, direct = (
        run_experiment(tmp_path / name, methods=["tpot-bo-auto"], budget={"evaluations": 40})
        for name in "ab"
    )
    assert extended.trials[DETERMINISTIC_COLUMNS].equals(direct.trials[DETERMINISTIC_COLUMNS])
    support.assert_optuna_has_every_trial_once(tmp_path / "a")


def test_seeds_and_methods_can_be_added(tmp_path):
    original_trials = run_experiment(tmp_path).trials
    extended_results = run_experiment(tmp_path, seeds=2, methods=["tpot-base", "random"])
    assert extended_results.runs.state.tolist() == ["finished"] * 4
    assert extended_results.trials.finished_at[:20].equals(original_trials.finished_at)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": {"evaluations": 10}}, "can only grow"),
        ({"budget": {"evaluations": 30}}, "the schedule of tpot-bo-s depends on it"),
        ({"datasets": [{"sklearn": "diabetes", "metric": "mae"}]}, "metric was 'mean_squared"),
        ({"validation": {"folds": 3}}, "validation.folds was 2 and is now 3"),
        ({"methods": ["random"]}, 'method "tpot-bo-s" was removed'),
    ],
)
def test_incompatible_change_is_rejected_and_manifest_is_unchanged(tmp_path, change, message):
    settings = {"methods": ["tpot-bo-s"]}
    manifest = support.prepare_experiment(tmp_path, **settings).read_manifest()
    with pytest.raises(InputError, match=message):
        support.prepare_experiment(tmp_path, **settings | change)
    assert load(tmp_path).directory.read_manifest() == manifest


def test_changed_data_is_rejected(tmp_path):
    frame = load_diabetes(as_frame=True).frame
    support.prepare_experiment(tmp_path / "out", datasets=[write_csv_dataset(tmp_path, frame)])
    frame.loc[7, "age"] += 1e-9
    with pytest.raises(InputError, match='the data of "table" has changed'):
        support.prepare_experiment(tmp_path / "out", datasets=[write_csv_dataset(tmp_path, frame)])


def test_directory_with_unrelated_files_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="contains other files"):
        support.prepare_experiment(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_results_load_without_database_and_names_cannot_escape_directory(tmp_path):
    settings = {"datasets": [{"sklearn": "diabetes", "name": "../'; --"}]}
    with_database = run_experiment(
        tmp_path / "out", methods=[{"name": "random", "label": "/a%b"}], **settings
    )
    (tmp_path / "out" / "botpot.db").unlink()
    without_database = load(tmp_path / "out")
    assert without_database.trials[DETERMINISTIC_COLUMNS].equals(
        with_database.trials[DETERMINISTIC_COLUMNS]
    )
    assert without_database.runs.dataset[0] == "../'; --"
    assert without_database.runs.method[0] == "/a%b"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
