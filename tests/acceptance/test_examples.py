"""Every experiment in jobs/ runs, and those on synthetic datasets recover the ground truth."""

import io
import pickle
import re
import subprocess
import sys
import time
import tomllib

import pandas as pd
import pytest
import support
from sklearn.base import clone
from support import (
    REPOSITORY_ROOT,
    count_finished_trials,
    load_deterministic_trials,
    run_botpot,
    run_reference_experiment,
    start_botpot,
    wait_until,
)

from botpot import BOTPOTClassifier, BOTPOTRegressor
from botpot.analysis import load
from botpot.analysis.report import write_report
from botpot.config.experiment import Experiment, read_experiment
from botpot.exceptions import InputError
from botpot.execution.initialization import initialize_experiment
from botpot.execution.launcher import run_worker
from botpot.execution.worker import WorkerConfig
from botpot.storage.dataset_store import read_splits
from botpot.storage.experiment_directory import ExperimentDirectory

JOBS_DIRECTORY = REPOSITORY_ROOT / "jobs"
FULL_BUDGET_EXAMPLES = {
    "autoqtl",
    "feature-sets",
    "features",
    "symbolic-classification",
    "symbolic-regression",
}


def run_experiment(experiment, path):
    initialize_experiment(experiment, ExperimentDirectory(path))
    run_worker(ExperimentDirectory(path), WorkerConfig(slots=1), start_time=time.monotonic())
    return load(path)


def run_example(name, path):
    results = run_experiment(read_experiment(JOBS_DIRECTORY / f"{name}.toml"), path)
    [summary] = results.summaries.values()
    return results.fronts, summary


def extract_name_arguments(text):
    return set(re.findall(r"name='(\w+)'", text))


@pytest.mark.parametrize(
    "name", sorted({file.stem for file in JOBS_DIRECTORY.glob("*.toml")} - FULL_BUDGET_EXAMPLES)
)
def test_example_runs_on_a_small_budget(name, tmp_path):
    settings = tomllib.loads((JOBS_DIRECTORY / f"{name}.toml").read_text())
    first_dataset = settings["datasets"][0]
    dataset = (
        first_dataset
        if "sklearn" in first_dataset and name != "halving"
        else {"sklearn": "diabetes"}
    )
    overrides = {"name": name, "seeds": 1, "population": 2, "budget": {"evaluations": 5}}
    overrides |= {
        "datasets": [dataset],
        "validation": settings.get("validation", {}) | {"folds": 2},
    }
    runs = run_experiment(Experiment.parse(settings | overrides), tmp_path).runs
    assert set(runs.state) == {"finished"}
    assert set(runs.trials) == {5}
    assert set(runs.metric) == {"roc_auc"} or name != "tpot2-chapter"


def test_feature_set_selection_recovers_the_informative_sets(tmp_path):
    front = run_example("feature-sets", tmp_path)[0].set_index("size")
    assert extract_name_arguments(front.pipeline[3]) == {"a", "d"}
    assert front.loss[3] < 1.05 * front.loss.min() < 0.8 * front.loss[2]


def test_genetic_feature_selection_recovers_the_informative_columns(tmp_path):
    front, _ = run_example("features", tmp_path)
    assert extract_name_arguments(front.set_index("features").pipeline[4]) == {
        "a1",
        "a2",
        "d1",
        "d4",
    }


def test_symbolic_classification_recovers_the_circle(tmp_path):
    _, summary = run_example("symbolic-classification", tmp_path)
    assert summary["formula"].startswith("log-odds('yes') = ")
    assert extract_name_arguments(summary["pipeline"]) >= {"a", "b"}
    assert summary["test_loss"] < 0.1 < 0.6 < summary["baseline_loss"]


def test_autoqtl_finds_the_heterozygote_effect(tmp_path):
    front, summary = run_example("autoqtl", tmp_path)
    additive_trial = load(tmp_path).trials.query("pipeline == 'Linear(data)'")
    assert -additive_trial.loss.item() < 0.02
    assert -summary["test_loss"] > 0.4
    assert re.match(r"Linear\(.*Heterosis", summary["pipeline"])
    assert front.gap.is_monotonic_decreasing


def test_symbolic_regression_resumes_after_sigkill_and_recovers_the_formula(tmp_path):
    experiment_file = JOBS_DIRECTORY / "symbolic-regression.toml"
    output_directory = tmp_path / "out"
    with start_botpot("run", experiment_file, "--out", output_directory, "--workers", 1):
        wait_until(lambda: count_finished_trials(output_directory) > 300)
    assert count_finished_trials(output_directory) < 1000
    stdout = run_botpot("run", experiment_file, "--out", output_directory).stdout
    reduced_budget_file = tmp_path / experiment_file.name
    reduced_budget_file.write_text(experiment_file.read_text().replace("4000", "1000"))
    (tmp_path / "examples").symlink_to(JOBS_DIRECTORY / "examples")
    expected_trials = run_reference_experiment(reduced_budget_file, tmp_path / "reference")
    assert load_deterministic_trials(output_directory)[:1000] == expected_trials

    results = load(output_directory)
    [summary], front = results.summaries.values(), results.fronts
    assert summary["formula"] in stdout
    assert summary["best_trial"] == front.number[front.validation_loss.idxmin()]
    smallest_member = front[front.loss < 0.01].iloc[-1]
    coefficients = {
        term: round(float(coefficient), 1)
        for coefficient, term in re.findall(r"([\d.]+) \* (\(.*?\))", smallest_member.formula)
    }
    assert coefficients == {"(a * b)": 3.0, "(1 / c)": 2.0}
    assert smallest_member.formula in run_botpot("front", output_directory).stdout

    splits = read_splits(ExperimentDirectory(output_directory), "formula", 0)
    other_indices = {
        *splits.test,
        *(index for fold in splits.folds for indices in fold for index in indices),
    }
    assert len(splits.validation) == 48
    assert not other_indices & set(splits.validation)


def test_non_selected_front_member_is_reported_and_can_be_exported(tmp_path):
    (tmp_path / "space.toml").write_text('base = "features"\nmax_size = 4\n')
    data_file, output_directory = JOBS_DIRECTORY / "examples/expression.csv", tmp_path / "out"
    options = ["--method", "tpot2", "--space", tmp_path / "space.toml", "--evaluations", 30]
    options += ["--objective", "accuracy", "--objective", "complexity", "--workers", 1]
    process = run_botpot("fit", data_file, "--target", "ill", *options, "--out", output_directory)
    assert "Formula: log-odds" in process.stdout
    results = load(output_directory)
    member = results.fronts.iloc[-1]
    assert 0.5 < member.accuracy < 1
    assert not member.delivered
    page = write_report(results).read_text()
    assert "Members of the front" in page
    assert f"<td>{member.number}</td>" in re.sub(r"<td[^>]*>", "<td>", page)

    run_botpot("export", output_directory, "--trial", member.number)
    export_directory = output_directory / f"export-{member.number}"
    subprocess.run([sys.executable, export_directory / "model.py"], check=True)
    stdout = run_botpot(
        "predict", output_directory, data_file, "--proba", "--trial", member.number
    ).stdout
    frame = pd.read_csv(data_file)
    expected = pd.read_csv(io.StringIO(stdout))["p(yes)"].to_numpy()
    for file_name in ("model.pkl", "rebuilt.pkl"):
        model = pickle.loads((export_directory / file_name).read_bytes())
        assert model.predict_proba(frame)[:, 1] == pytest.approx(expected)
    assert results.model().predict_proba(frame)[:, 1] != pytest.approx(expected)
    stderr = run_botpot("export", output_directory, "--trial", 99, expected_exit_code={1, 2}).stderr
    assert "has no finished trial 99" in stderr


def test_objectives_halving_and_nested_spaces_work_on_postgresql(tmp_path, postgresql):
    settings = tomllib.loads((JOBS_DIRECTORY / "nested.toml").read_text())
    method = {"name": "tpot-bo-s", "first_population": 6, "first_rows": 0.5, "halvings": 1}
    method |= {"threshold_stopping": 0.5, "selection_stopping": 0.5, "evolution_share": 0.8}
    settings |= {"name": "x", "population": 4, "methods": [method], "objectives": ["nodes", "gap"]}
    settings |= {"budget": {"evaluations": 30}, "validation": {"folds": 2}}
    trials = run_experiment(Experiment.parse(settings), tmp_path).trials
    assert set(trials.rows) == {0.5, 1}
    assert set(trials.source) >= {"halving", "bo"}
    complete_trials = trials[trials.status == "complete"]
    assert (complete_trials.nodes == complete_trials["size"]).all()
    support.assert_optuna_has_every_trial_once(tmp_path)


def test_estimator_accepts_a_space_objectives_and_validation_size():
    def score_step_count(model, X, y):
        return -len(model.steps)

    frame = pd.read_csv(JOBS_DIRECTORY / "examples/formula.csv")
    X, y = frame[list("abcde")], frame.y
    options = {"max_evaluations": 40, "random_state": 0, "validation_size": 0.25}
    options |= {
        "space": {"base": "symbolic", "max_size": 5},
        "objectives": ["nodes", score_step_count],
    }
    model = BOTPOTRegressor(**options).fit(X, y)
    front = model.pareto_front_
    assert (front.score_step_count < 0).all()
    [selected_member] = front[front.delivered].itertuples()
    assert selected_member.validation_loss == front.validation_loss.min()
    assert clone(selected_member.estimator).fit(X, y).predict(X) == pytest.approx(model.predict(X))
    assert model.formula_.count("*") == selected_member.formula.count("*")
    with pytest.raises(InputError, match="can be no ensemble"):
        BOTPOTClassifier(ensemble=5, **options).fit(X, frame.inside)
