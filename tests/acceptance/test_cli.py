import json
import os
import pickle
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
import support
from support import count_finished_trials, run_botpot, start_botpot, wait_until

from botpot.analysis import load


def test_fit_accepts_text_columns_missing_values_and_string_labels(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"size": rng.normal(size=200), "town": rng.choice(["Zürich", "a, b"], 200)}
    )
    frame["sold"] = np.where(frame["size"] + (frame.town == "Zürich") > 0.5, "yes", "no")
    frame.loc[::11, "size"] = frame.loc[::13, "town"] = None
    frame.to_csv(tmp_path / "sales.csv", index=False)
    command = ("fit", "sales.csv", "--target", "sold", "--evaluations", 8, "--json")
    process = run_botpot(*command, cwd=tmp_path)

    result = json.loads(process.stdout)
    expected_fields = {
        "task": "classification",
        "metric": "log_loss",
        "rows": 200,
        "columns": 2,
        "trials": 8,
    }
    assert expected_fields.items() <= result.items()
    assert result["test_loss"] < result["baseline_loss"]
    assert "best log_loss" in process.stderr
    assert "\x1b" not in process.stderr
    with open(result["model"], "rb") as model_file:  # noqa: PTH123
        new_rows = pd.DataFrame({"town": ["Zürich", "unseen"], "size": [3.0, -3.0]})
        assert pickle.load(model_file).predict(new_rows).tolist() == ["yes", "no"]


def test_rerunning_after_sigkill_reproduces_the_reference_trials(tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=40, methods=["tpot-bo-alt"]
    )
    output_directory = tmp_path / "out"
    command = ("run", experiment_file, "--out", output_directory, "--workers", 2)
    set_fit_delay(0.15)
    with start_botpot(*command) as process:
        wait_until(lambda: count_finished_trials(output_directory) >= 20)
        children = psutil.Process(process.pid).children(recursive=True)
    wait_until(lambda: all(support.has_exited(child.pid) for child in children), timeout_seconds=5)
    assert len(children) >= 3
    assert count_finished_trials(output_directory) < 40
    stdout = run_botpot("status", output_directory).stdout
    assert "No worker is alive.\nThe last was worker 1" in stdout

    set_fit_delay(0)
    run_botpot(*command)
    expected_trials = support.run_reference_experiment(experiment_file, tmp_path / "reference")
    assert support.load_deterministic_trials(output_directory) == expected_trials
    support.assert_optuna_has_every_trial_once(output_directory)


def test_sigint_on_a_terminal_saves_a_model_and_the_run_resumes(tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=60)
    output_directory = tmp_path / "out"
    master_fd, slave_fd = pty.openpty()
    set_fit_delay(0.1)
    options = {"stderr": slave_fd, "start_new_session": True, "env": {"TERM": "xterm"}}
    with start_botpot(
        "run", experiment_file, "--out", output_directory, "--workers", 1, **options
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        while b"best mean_squared_error" not in terminal_output:
            terminal_output += os.read(master_fd, 4096)
        os.killpg(process.pid, signal.SIGINT)
        with suppress(OSError):
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        assert process.wait() == 130
    assert b"left" in terminal_output
    assert b"Traceback" not in terminal_output
    [model_file] = output_directory.glob("runs/*/*/*/model.pkl")
    assert pickle.loads(model_file.read_bytes()).predict(np.zeros((2, 10))).shape == (2,)
    assert load(output_directory).runs.state.tolist() == ["paused"]

    set_fit_delay(0)
    assert "finished" in run_botpot("run", output_directory).stdout
    assert set(load(output_directory).trials.status) == {"complete"}


def count_evaluating_workers(output_directory):
    evaluations = support.get_cli_status(output_directory)["evaluating"]
    return len({evaluation["worker"] for evaluation in evaluations})


def test_second_worker_joins_a_local_run_and_cancel_stops_both(tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=500)
    set_fit_delay(0.1)
    output_directory = tmp_path / "out"
    with start_botpot(
        "run", experiment_file, "--out", output_directory, "--workers", 1
    ) as first_worker:
        wait_until(lambda: count_finished_trials(output_directory))
        with start_botpot("worker", output_directory, "--workers", 1) as second_worker:
            wait_until(lambda: count_evaluating_workers(output_directory) == 2)
            run_botpot("cancel", output_directory)
            assert (first_worker.wait(30), second_worker.wait(30)) == (143, 143)
    assert support.get_cli_status(output_directory)["evaluating"] == []


def test_status_watch_exits_when_the_experiment_finishes(tmp_path):
    support.prepare_experiment(tmp_path)
    with start_botpot("status", tmp_path, "--watch", "--json") as process:
        assert json.loads(process.stdout.readline())["runs"][0]["state"] == "pending"
        support.run_experiment(tmp_path)
        last_line = process.communicate(timeout=60)[0].splitlines()[-1]
    assert json.loads(last_line)["runs"][0]["state"] == "finished"


def test_failed_search_exits_non_zero_and_prints_its_error(tmp_path):
    process = run_botpot(
        "run",
        support.write_experiment(tmp_path, space="FAILING_SPACE"),
        expected_exit_code=1,
        cwd=tmp_path,
    )
    assert "20 of them with: ValueError: FailingRegressor.fit always fails" in process.stderr
    output_directory = tmp_path / "botpot-out/experiment"
    initial_worker_count = len(support.get_cli_status(output_directory)["workers"])
    stderr = run_botpot("run", output_directory, expected_exit_code=1).stderr
    assert "FailingRegressor.fit always fails" in stderr
    assert len(support.get_cli_status(output_directory)["workers"]) == initial_worker_count + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit t.csv --target prise", 'no column "prise" in t.csv; did you mean "price"?'),
        ("fit t.csv --target price --time soon", '"soon" is not a duration'),
        ("run missing.toml", "cannot read missing.toml"),
        ("status .", "is not an experiment's directory"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_files(tmp_path, arguments, message):
    (tmp_path / "t.csv").write_text("rooms,price\n" + "".join(f"{n},{n}.5\n" for n in range(20)))
    process = run_botpot(*arguments.split(), expected_exit_code=2, cwd=tmp_path)
    [error_line] = process.stderr.splitlines()
    assert message in error_line
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_help_and_status_import_no_numeric_library(tmp_path):
    support.prepare_experiment(tmp_path)
    for arguments in (["--help"], ["status", tmp_path]):
        command = [sys.executable, "-X", "importtime", "-m", "botpot", *arguments]
        import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
        assert "botpot.cli" in imported_modules
        assert not imported_modules & {"numpy", "scipy", "pandas", "sklearn", "optuna"}
