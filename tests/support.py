"""Shared test helpers for running experiments, invoking the CLI and polling for conditions."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
import psutil
import toys
from sqlalchemy import NullPool

from botpot.analysis import load
from botpot.config.experiment import Experiment, read_experiment
from botpot.db.address import get_password_file, read_endpoint, resolve_url
from botpot.db.server import find_program
from botpot.execution.dataset_loading import EstimatorInputs
from botpot.execution.initialization import initialize_experiment
from botpot.execution.launcher import run_worker
from botpot.execution.status import read_status
from botpot.execution.worker import WorkerConfig
from botpot.pipelines.graph import Pipeline
from botpot.storage.experiment_directory import ExperimentDirectory

TESTS_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
BOTPOT_COMMAND = [sys.executable, "-m", "botpot"]
EXTRA_ENVIRONMENT = {}
"""Additional environment variables for the subprocesses that tests start."""

DETERMINISTIC_COLUMNS = [
    "dataset",
    "method",
    "seed",
    "number",
    "step",
    "source",
    "pipeline",
    "status",
    "loss",
]
"""The columns of `trials` that a seed and an evaluation budget determine."""


def prepare_experiment(path, space=toys.FAST_SPACE, **settings):
    """Initialize a small experiment in `path`. `settings` override the default keys."""
    defaults = {
        "name": "test",
        "population": 5,
        "methods": ["tpot-base"],
        "budget": {"evaluations": 20},
        "validation": {"folds": 2},
        "datasets": [{"sklearn": "diabetes"}],
    }
    directory = ExperimentDirectory(path)
    space_setting = {"space": space} if isinstance(space, str) else {}
    inputs = EstimatorInputs(custom={} if space_setting else {"space": space})
    initialize_experiment(
        Experiment.parse(defaults | space_setting | settings), directory, inputs=inputs
    )
    return directory


def run_experiment(path, space=toys.FAST_SPACE, slots=1, **settings):
    """Run a small experiment with a worker in this process, and return its results."""
    run_worker(
        prepare_experiment(path, space, **settings),
        WorkerConfig(slots=slots),
        start_time=time.monotonic(),
    )
    return load(path)


def write_experiment(
    directory, *, space="FAST_SPACE", evaluations=20, methods=("tpot-base",), prefix="", suffix=""
):
    """Write experiment.toml in `directory` and return its path.

    `space` names a space in `toys`. `prefix` and `suffix` are TOML lines to prepend and append.
    """
    experiment_file = directory / "experiment.toml"
    experiment_file.write_text(
        f'{prefix}\nspace = "toys:{space}"\npopulation = 5\nmethods = {json.dumps(methods)}\n'
        f"[budget]\nevaluations = {evaluations}\n[validation]\nfolds = 2\n"
        f'[[datasets]]\nsklearn = "diabetes"\n{suffix}\n'
    )
    return experiment_file


def run_reference_experiment(experiment_file, path):
    """Run `experiment_file` with one slot on SQLite, and return its deterministic trials."""
    directory = ExperimentDirectory(path)
    initialize_experiment(
        read_experiment(experiment_file), directory, address=directory.sqlite_address
    )
    run_worker(directory, WorkerConfig(slots=1), start_time=time.monotonic())
    return load_deterministic_trials(path)


def load_deterministic_trials(path):
    """Return the DETERMINISTIC_COLUMNS of every trial as records. A missing loss is infinity."""
    return load(path).trials[DETERMINISTIC_COLUMNS].fillna({"loss": math.inf}).to_dict("records")


def count_finished_trials(path):
    is_initialized = ExperimentDirectory(path).manifest_file.exists()
    return sum(run["trials"] for run in read_database_status(path)["runs"]) if is_initialized else 0


def load_optuna_studies(path):
    """Return the Optuna study of each run by run name, loaded through Optuna's public API."""
    directory = ExperimentDirectory(path)
    manifest = directory.read_manifest()
    address = directory.get_database(manifest).address
    url = resolve_url(address).render_as_string(hide_password=False)
    storage = optuna.storages.RDBStorage(url, engine_kwargs={"poolclass": NullPool})
    prefix = f"{manifest.experiment.name}-{manifest.uid[:8]}"
    return {
        run: optuna.load_study(study_name=f"{prefix}/{run}", storage=storage)
        for run in manifest.experiment.runs
    }


def assert_optuna_has_every_trial_once(path):
    trials_by_run = load(path).trials.groupby(["dataset", "method", "seed"])
    for run, study in load_optuna_studies(path).items():
        run_trials = trials_by_run.get_group((run.dataset, run.method, run.seed))
        losses = run_trials.loss.astype(object).where(run_trials.loss.notna(), None)
        assert [
            (trial.number, trial.user_attrs["pipeline"], trial.value, trial.params)
            for trial in study.trials
        ] == [
            (number, pipeline, loss, _get_searched_parameters(graph))
            for number, pipeline, loss, graph in zip(
                run_trials.number, run_trials.pipeline, losses, run_trials.graph, strict=True
            )
        ]


def _get_searched_parameters(graph):
    values = Pipeline.from_json(graph).values
    return {
        name: value for name, value in values.items() if not name.endswith((".rounds", ".schedule"))
    }


@contextmanager
def start_botpot(*arguments, **options):
    """Start the CLI with `arguments`, yield its process, and kill it on exit."""
    environment = (
        os.environ
        | {"PYTHONPATH": str(TESTS_DIRECTORY)}
        | EXTRA_ENVIRONMENT
        | options.pop("env", {})
    )
    default_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*BOTPOT_COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, **default_options | options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_botpot(*arguments, expected_exit_code=0, timeout=300, **options):
    """Run the CLI and assert its exit code. `expected_exit_code` is an integer or a set."""
    with start_botpot(*arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    codes = expected_exit_code if isinstance(expected_exit_code, set) else {expected_exit_code}
    assert process.returncode in codes, stdout + stderr
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def get_cli_status(path, **options):
    """Return the parsed output of ``botpot status --json``."""
    return json.loads(run_botpot("status", path, "--json", **options).stdout)


def read_database_status(path):
    """Return the status without SLURM jobs. It starts no subprocess, so it suits polling."""
    return read_status(ExperimentDirectory(path))


def wait_until(condition, timeout_seconds=120, poll_interval_seconds=0.1):
    """Poll `condition` until it returns a truthy value, and return that value."""
    start_time = time.monotonic()
    while not (result := condition()):
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout_seconds, f"condition not met within {timeout_seconds=}"
        time.sleep(max(poll_interval_seconds, min(elapsed_seconds / 10, 0.4)))
    return result


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def crash_server(server):
    """Kill every process of the test's PostgreSQL `server` to simulate a node failure."""
    pid_file = server.directory / "data/postmaster.pid"
    postmaster = psutil.Process(int(pid_file.read_text().split()[0]))
    postmaster.suspend()
    for process in (*postmaster.children(), postmaster):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not server.is_running())


def run_db_script(script_name, server, role, dump_file):
    """Run db/`script_name` on `dump_file` against `server` as `role`, and return its exit code."""
    environment = {
        "PATH": f"{Path(find_program('postgres')).parent}:{os.environ['PATH']}",
        "PGHOST": "127.0.0.1",
        "PGPORT": str(read_endpoint(server.directory).port),
        "PGDATABASE": "botpot",
        "PGUSER": role,
        "PGPASSWORD": get_password_file(server.directory, role).read_text(),
    }
    script = REPOSITORY_ROOT / "db" / script_name
    return subprocess.run([script, dump_file], env=environment).returncode
