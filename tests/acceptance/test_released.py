"""Experiments stored by every released version load fully. Newer formats are rejected."""

import io
import json
import re
import tarfile

import pandas as pd
import pytest
import support
from support import TESTS_DIRECTORY, run_botpot

from botpot.analysis import load
from botpot.analysis.report import write_report
from botpot.config.experiment import read_experiment
from botpot.exceptions import InputError
from botpot.execution.initialization import initialize_experiment
from botpot.storage.experiment_directory import ExperimentDirectory

ARCHIVES = sorted(TESTS_DIRECTORY.glob("released/*.tar.xz"))


def extract_archive(archive, directory, request):
    with tarfile.open(archive) as tar_file:
        tar_file.extractall(directory, filter="data")
    if (backup_file := directory / "database.backup").exists():
        server = request.getfixturevalue("server")
        assert support.run_db_script("restore.sh", server, "botpot", backup_file) == 0
    return directory / "out"


@pytest.mark.parametrize(
    "archive", ARCHIVES, ids=lambda archive: archive.name.removesuffix(".tar.xz")
)
def test_stored_experiment_opens_predicts_reports_and_resumes(archive, tmp_path, request):
    output_directory = extract_archive(archive, tmp_path, request)
    expected = pd.read_csv(tmp_path / "predictions.csv")
    results = load(output_directory)
    # Versions before 0.3.0 did not store the "rows" column.
    stored_trials = results.trials.drop(columns="rows", errors="ignore")
    for method in expected:
        predicted = results.model(method=method, seed=0).predict(pd.read_csv(tmp_path / "t.csv"))
        assert predicted.tolist() == pytest.approx(expected[method], rel=1e-4)
    stdout = run_botpot(
        "predict", output_directory, tmp_path / "t.csv", "--method", method, "--seed", 0
    ).stdout
    assert pd.read_csv(io.StringIO(stdout)).prediction.tolist() == pytest.approx(predicted)
    assert f"They made {len(stored_trials)} trials" in write_report(results).read_text()
    # A run without result.json is read from the database, which must be migrated first.
    next(output_directory.glob("runs/*/tpot-base/seed-0/result.json")).unlink()
    assert load(output_directory).trials[list(stored_trials)].equals(stored_trials)

    experiment_file = tmp_path / "experiment.toml"
    extended_toml = experiment_file.read_text().replace("evaluations = 3", "evaluations = 5")
    conflicting_toml = extended_toml.replace(
        '"tpot-base"', '{ name = "tpot-base", first_rows = 0.5 }'
    )
    experiment_file.write_text(conflicting_toml)
    with pytest.raises(InputError, match=r"first_rows was 1\.0"):
        initialize_experiment(
            read_experiment(experiment_file), ExperimentDirectory(output_directory)
        )
    experiment_file.write_text(extended_toml)
    run_botpot("run", experiment_file, "--out", output_directory, "--workers", 1)
    resumed_results = load(output_directory)
    runs = resumed_results.runs
    assert set(zip(runs.state, runs.trials, strict=True)) == {("finished", 5)}
    retained_trials = resumed_results.trials.merge(stored_trials[["method", "seed", "number"]])
    assert retained_trials[list(stored_trials)].equals(stored_trials)
    support.assert_optuna_has_every_trial_once(output_directory)


def test_every_released_version_has_a_fixture():
    versions = re.findall(
        r"(?m)^## ([\d.]+)$", (support.REPOSITORY_ROOT / "CHANGELOG.md").read_text()
    )
    assert set(versions) == {re.match(r"[\d.]+\d", archive.name)[0] for archive in ARCHIVES}


@pytest.mark.parametrize(
    ("manifest_overrides", "message"),
    [
        ({"format": 2}, "has format 2, and this botpot reads up to 1; upgrade botpot"),
        ({"novelty": 1}, r'(?s)no key "novelty".*from a newer botpot'),
        ({"format": None}, "is not botpot's"),
    ],
)
def test_directory_with_an_unsupported_manifest_is_rejected(manifest_overrides, message, tmp_path):
    manifest_file = support.prepare_experiment(tmp_path).manifest_file
    manifest_file.write_text(json.dumps(json.loads(manifest_file.read_text()) | manifest_overrides))
    for open_experiment in (load, support.prepare_experiment):
        with pytest.raises(InputError, match=message):
            open_experiment(tmp_path)


@pytest.mark.parametrize("backend", ["sqlite", "server"])
def test_database_with_a_newer_revision_is_rejected_and_unmodified(backend, tmp_path, request):
    if backend == "server":
        request.getfixturevalue("server")
    directory = support.prepare_experiment(tmp_path)
    with directory.get_database(directory.read_manifest()) as database:
        set_revision_sql = "UPDATE botpot_alembic_version SET version_num = '0099'"
        database.execute_write(lambda connection: connection.exec_driver_sql(set_revision_sql))
        for open_experiment in (load, support.prepare_experiment, support.count_finished_trials):
            with pytest.raises(InputError, match=r"has revision 0099, .* upgrade botpot"):
                open_experiment(tmp_path)
        stderr = run_botpot("worker", tmp_path, "--workers", 1, expected_exit_code=2).stderr
        assert "upgrade botpot" in stderr
        count_workers_sql = "SELECT count(*) FROM botpot_workers"
        worker_count = database.execute_read(
            lambda connection: connection.exec_driver_sql(count_workers_sql).scalar()
        )
        assert worker_count == 0
