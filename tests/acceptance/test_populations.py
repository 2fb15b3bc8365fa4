"""Test population-based training through the command line, the task queue and the report."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import support
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from support import (
    count_finished_trials,
    load_deterministic_trials,
    run_botpot,
    run_reference_experiment,
    start_botpot,
    wait_until,
)

from botpot import BOTPOTClassifier
from botpot.analysis import figures, load
from botpot.analysis.report import write_report
from botpot.exceptions import InputError

EXPERIMENT_TOML = """
population = 4
methods = [{ name = "pb2-mix", interval = 5 }]
[budget]
evaluations = 80
[validation]
folds = 2
[[datasets]]
sklearn = "diabetes"
"""


def test_killed_population_training_resumes_to_the_reference_trials(tmp_path, postgresql):
    (experiment_file := tmp_path / "pbt.toml").write_text(EXPERIMENT_TOML)
    output_directory = tmp_path / "out"
    with start_botpot("run", experiment_file, "--out", output_directory, "--workers", 2):
        wait_until(lambda: count_finished_trials(output_directory) > 12, poll_interval_seconds=0.02)
    assert count_finished_trials(output_directory) < 80
    [checkpoint_directory] = output_directory.glob("**/checkpoints")
    assert 0 < len(list(checkpoint_directory.glob("*.pkl"))) <= 8
    shutil.rmtree(checkpoint_directory)
    run_botpot("run", experiment_file, "--out", output_directory)
    expected_trials = run_reference_experiment(experiment_file, tmp_path / "reference")
    assert load_deterministic_trials(output_directory) == expected_trials
    assert not list(checkpoint_directory.glob("*.pkl"))
    support.assert_optuna_has_every_trial_once(output_directory)

    results = load(output_directory)
    assert "Hyperparameter schedule of pb2-mix" in write_report(results).read_text()
    assert (output_directory / "report/figures/schedule.pdf").exists()
    losses = figures.schedule(results).axes[0].lines[1].get_ydata()
    assert losses[-1] == results.runs.cv_loss.item()
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(("learner", "ensemble"), [("LightGBM", 0), ("Network", 3)])
def test_final_model_replays_its_schedule(learner, ensemble, tmp_path):
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    method = {"name": "pbt", "learner": learner, "interval": 8, "ensemble": ensemble}
    options = {"population_size": 4, "max_evaluations": 24, "cv": 2, "output_dir": tmp_path}
    model = BOTPOTClassifier(method=method, random_state=0, **options).fit(X, y)
    assert "schedule='[[8," in model.members_.pipeline[0]
    expected = model.predict_proba(X)
    assert clone(model.pipeline_).fit(X, y).predict_proba(X) == pytest.approx(expected, abs=1e-4)

    run_botpot("export", tmp_path)
    subprocess.run([sys.executable, tmp_path / "export/model.py"], check=True)
    rebuilt_model = pickle.loads((tmp_path / "export/rebuilt.pkl").read_bytes())
    assert rebuilt_model.predict_proba(X) == pytest.approx(expected, abs=1e-4)


def test_space_without_a_schedulable_learner_is_rejected_before_writing_files(tmp_path):
    with pytest.raises(InputError, match="can follow a schedule"):
        support.prepare_experiment(tmp_path / "out", "paper", methods=["pbt"])
    assert not (tmp_path / "out").exists()
