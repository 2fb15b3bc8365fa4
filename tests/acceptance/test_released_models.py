"""Models, exports and interrupted searches of released versions load, predict and resume."""

import json
import pickle
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile

import pandas as pd
import pytest
from sklearn.base import clone
from support import TESTS_DIRECTORY, run_botpot

from botpot.analysis import load
from botpot.serialization import PYTHON_VERSION

ARCHIVES = sorted(TESTS_DIRECTORY.glob("released/models/*.tar.xz"))
RESUMED_BUDGET = 24


def list_cases(prefix, *, is_loadable=True):
    """Return test parameters. Bytecode is loadable only under the Python version that stored it."""
    cases = []
    for archive in ARCHIVES:
        release = archive.name.removesuffix(".tar.xz")
        with tarfile.open(archive) as tar_file:
            names = [name for name in tar_file.getnames() if "/" not in name]
        cases += [
            pytest.param((archive, name), id=f"{release}-{name}")
            for name in names
            if name.startswith(prefix)
            and is_loadable == (release.endswith(PYTHON_VERSION) or not name.endswith("by-value"))
        ]
    return cases


@pytest.fixture
def case_directory(request, tmp_path, monkeypatch):
    archive, name = request.param
    with tarfile.open(archive) as tar_file:
        tar_file.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / name)
    return tmp_path / name


def read_features():
    return pd.read_csv("rows.csv").drop(columns=["price", "band"], errors="ignore")


def assert_stored_predictions(model):
    X, expected = read_features(), pd.read_csv("predictions.csv")
    if "probability" not in expected:
        assert model.predict(X) == pytest.approx(expected.prediction, rel=1e-4)
    else:
        assert model.predict(X).tolist() == expected.prediction.tolist()
        assert model.predict_proba(X)[:, 0] == pytest.approx(expected.probability, abs=1e-4)


def resume_search(case_directory):
    import_code = f"import custom_objects; custom_objects.run_search('out', {RESUMED_BUDGET})"
    script_arguments = ["custom_objects.py", "out", str(RESUMED_BUDGET)]
    arguments = (
        script_arguments if case_directory.name.endswith("by-value") else ["-c", import_code]
    )
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.filterwarnings("ignore:since the experiment began")
@pytest.mark.parametrize("case_directory", list_cases("estimator"), indirect=True)
def test_pickled_estimator_predicts_and_its_search_resumes(case_directory):
    estimator = pickle.loads((case_directory / "model.pkl").read_bytes())
    assert_stored_predictions(estimator)
    assert_stored_predictions(load("out").model())

    stored_trials = estimator.trials_[["pipeline", "loss"]]
    target = "band" if hasattr(estimator, "classes_") else "price"
    resumed_estimator = clone(estimator).set_params(max_evaluations=len(stored_trials) + 1)
    resumed_estimator.fit(read_features(), pd.read_csv("rows.csv")[target])
    assert len(resumed_estimator.trials_) == len(stored_trials) + 1
    assert resumed_estimator.trials_[["pipeline", "loss"]][:-1].equals(stored_trials)


@pytest.mark.parametrize("case_directory", list_cases("export"), indirect=True)
def test_exported_model_predicts_and_its_script_rebuilds_it(case_directory):
    assert_stored_predictions(pickle.loads((case_directory / "model.pkl").read_bytes()))
    if (script := case_directory / "model.py").exists():
        runpy.run_path(str(script), run_name="__main__")
        assert_stored_predictions(pickle.loads((case_directory / "rebuilt.pkl").read_bytes()))


@pytest.mark.parametrize("case_directory", list_cases("interrupted"), indirect=True)
def test_interrupted_search_with_a_custom_space_and_scorer_resumes(case_directory):
    stored_trials = load("out").trials[["pipeline", "loss"]]
    assert 0 < len(stored_trials) < RESUMED_BUDGET
    process = resume_search(case_directory)
    assert process.returncode == 0, process.stderr
    results = load("out")
    assert results.runs[["state", "trials"]].to_numpy().tolist() == [["finished", RESUMED_BUDGET]]
    assert results.trials[["pipeline", "loss"]][: len(stored_trials)].equals(stored_trials)
    [versions_file] = case_directory.glob("out/runs/*/*/*/versions.json")
    assert json.loads(versions_file.read_text())["python"] == platform.python_version()


@pytest.mark.parametrize(
    "case_directory", list_cases("interrupted", is_loadable=False), indirect=True
)
def test_search_with_bytecode_of_another_python_is_rejected_and_unmodified(case_directory, request):
    stored_version = request.node.callspec.id.partition("python")[2].partition("-")[0]
    expected = f"under Python {stored_version}, which Python {PYTHON_VERSION} cannot run"
    stored_results = load("out")
    stored_trials, stored_state = stored_results.trials, stored_results.runs.state.item()
    assert expected in resume_search(case_directory).stderr
    assert expected in run_botpot("run", "out", "--workers", 1, expected_exit_code={1, 2}).stderr
    assert load("out").trials.equals(stored_trials)
    assert load("out").runs.state.item() == stored_state


@pytest.mark.parametrize("case_directory", list_cases("export", is_loadable=False), indirect=True)
def test_model_with_bytecode_of_another_python_is_rejected(case_directory):
    directory = case_directory.with_name("estimator-symbolic")
    [model_file] = directory.glob("out/runs/*/*/*/model.pkl")
    shutil.copy(case_directory / "model.pkl", model_file)
    stderr = run_botpot("predict", directory / "out", "rows.csv", expected_exit_code=2).stderr
    assert "ScaledRidge.__init__ was pickled as bytecode under Python 3.13" in stderr
    assert f"Python {PYTHON_VERSION} cannot run" in stderr
