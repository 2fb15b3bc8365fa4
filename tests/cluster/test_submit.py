"""Job submission on real SLURM and PostgreSQL. Accounting is disabled, so `sacct` always fails."""

import json
import os
import re
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import support
from sklearn.datasets import load_diabetes
from support import REPOSITORY_ROOT, count_finished_trials, run_botpot, wait_until, write_experiment

from botpot.analysis import load
from botpot.db.address import get_password_file, read_endpoint
from slurm import (
    list_alive_workers,
    list_job_processes,
    list_queued_jobs,
    run_slurm_command,
    write_profile,
)

pytestmark = pytest.mark.usefixtures("cluster")

HELD_JOB_SETTINGS = "[slurm]\ncpus_per_task = 1\noptions = { hold = true }"
"""Settings that keep jobs pending, for tests that cover only submission."""


def install_rejecting_sbatch(directory, monkeypatch, condition, message):
    """Put a wrapper on PATH that makes sbatch fail with `message` if the shell `condition` holds.

    This simulates site policies that the test cluster cannot enforce without accounting.
    """
    (directory / "bin").mkdir()
    wrapper_script = directory / "bin" / "sbatch"
    wrapper_script.write_text(
        f"#!/bin/bash\nif {condition}; then echo {shlex.quote(message)} >&2; exit 1; fi\n"
        f'exec {shutil.which("sbatch")} "$@"\n'
    )
    wrapper_script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper_script.parent}:{os.environ['PATH']}")


def test_submitted_experiment_matches_local_trials(postgresql, tmp_path):
    load_diabetes(as_frame=True).frame[::2].to_csv(tmp_path / "half.csv", index=False)
    methods = ["tpot-base", "tpot-bo-s", "tpot-bo-alt", "tpot-bo-auto"]
    extra_dataset = '[[datasets]]\npath = "half.csv"\ntarget = "target"'
    experiment_file = write_experiment(
        tmp_path, methods=methods, prefix="seeds = 3", suffix=extra_dataset
    )
    output_directory = tmp_path / "it's a $(dir) #1"
    profile_file = write_profile(tmp_path, max_jobs=2, mem="3G")
    process = run_botpot(
        "submit", experiment_file, "--out", output_directory, "--profile", profile_file, "--wait"
    )
    assert process.stdout.count("finished") == 24
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")
    support.assert_optuna_has_every_trial_once(output_directory)
    wait_until(lambda: not list_queued_jobs())
    assert "Leaving after" in run_botpot("logs", output_directory).stdout


def test_defined_space_with_halving_and_objectives_matches_local_pareto_front(postgresql, tmp_path):
    experiment_text = (
        (REPOSITORY_ROOT / "jobs/objectives.toml")
        .read_text()
        .replace("evaluations = 150", "evaluations = 40")
    )
    method = '{ name = "tpot2", population = 5, first_rows = 0.5, halvings = 1 }'
    (experiment_file := tmp_path / "experiment.toml").write_text(
        experiment_text.replace('"tpot2"', method)
    )
    profile_file = write_profile(tmp_path)
    run_botpot(
        "submit", experiment_file, "--out", tmp_path / "out", "--profile", profile_file, "--wait"
    )
    trials = support.load_deterministic_trials(tmp_path / "out")
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")
    assert load(tmp_path / "out").fronts.equals(load(tmp_path / "reference").fronts)


def test_run_on_two_nodes_cancels_and_resumes_without_leaking_password(
    postgresql, tmp_path, set_fit_delay, monkeypatch
):
    password = get_password_file(postgresql.directory, "botpot").read_text()
    port = read_endpoint(postgresql.directory).port
    monkeypatch.setenv(
        "BOTPOT_DB_URL", f"postgresql://botpot@127.0.0.1:{port}/botpot?password={password}"
    )
    experiment_file = write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=100)
    output_directory = tmp_path / "out"
    profile_file = write_profile(tmp_path, cpus_per_task=3, workers_per_run=2)
    set_fit_delay(0.5)
    cli_output = run_botpot(
        "submit", experiment_file, "--out", output_directory, "--profile", profile_file
    ).stderr

    def count_evaluating_workers():
        tasks = support.read_database_status(output_directory)["evaluating"]
        return len({task["worker"] for task in tasks})

    wait_until(lambda: count_evaluating_workers() == 2)
    assert len(set(list_queued_jobs(fields="%N"))) == 2
    cli_output += run_botpot("status", output_directory).stdout
    assert "SLURM jobs: 2 running" in cli_output
    arguments = " ".join(
        argument for process in list_job_processes() for argument in process.cmdline()
    )
    assert "botpot worker" in arguments

    start_time = time.monotonic()
    # Cancellation must work in an environment without the database password.
    run_botpot("cancel", output_directory, env={"BOTPOT_DB_URL": ""})
    assert (list_job_processes(), list_queued_jobs()) == ([], [])
    assert time.monotonic() - start_time < 10
    status = support.get_cli_status(output_directory)
    assert (status["evaluating"], status["runs"][0]["state"]) == ([], "paused")

    set_fit_delay(0)
    cli_output += run_botpot("submit", output_directory, "--wait").stderr + json.dumps(status)
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")
    file_contents = [path.read_bytes() for path in output_directory.rglob("*") if path.is_file()]
    assert password.encode() not in b"".join(
        [*file_contents, cli_output.encode(), arguments.encode()]
    )


def test_wall_time_signal_requeues_only_the_signalled_job(postgresql, tmp_path, set_fit_delay):
    experiment_file = write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=400, prefix="seeds = 2"
    )
    output_directory = tmp_path / "out"
    set_fit_delay(0.5)
    profile_file = write_profile(tmp_path, cpus_per_task=1)
    run_botpot("submit", experiment_file, "--out", output_directory, "--profile", profile_file)
    wait_until(
        lambda: (
            len(list_alive_workers(output_directory)) == 2
            and all(run["trials"] for run in support.read_database_status(output_directory)["runs"])
        )
    )
    # The job ID of the last array element is also the ID of the whole array.
    other_job_id, signalled_job_id = sorted(
        worker["job"] for worker in list_alive_workers(output_directory)
    )
    run_slurm_command("scancel", "--signal=USR2", signalled_job_id)
    wait_until(
        lambda: len(support.read_database_status(output_directory)["workers"]) == 3,
        poll_interval_seconds=1,
    )
    workers = [
        (worker["job"], worker["state"])
        for worker in support.get_cli_status(output_directory)["workers"]
    ]
    assert sorted(workers) == [
        (other_job_id, "alive"),
        (signalled_job_id, "alive"),
        (signalled_job_id, "left"),
    ]


def test_status_reports_cause_and_resume_command_when_all_workers_die(
    postgresql, tmp_path, set_fit_delay
):
    experiment_file = write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=400)
    output_directory = tmp_path / "out"
    set_fit_delay(0.5)
    with support.start_botpot(
        "submit",
        experiment_file,
        "--out",
        output_directory,
        "--profile",
        write_profile(tmp_path),
        "--wait",
    ) as submit_process:
        wait_until(lambda: count_finished_trials(output_directory))
        [worker] = list_alive_workers(output_directory)
        thread_limits = {
            child.environ()["OMP_NUM_THREADS"]
            for child in psutil.Process(worker["pid"]).children(True)
        }
        assert (worker["slots"], thread_limits) == (2, {"1"})
        os.kill(worker["pid"], signal.SIGKILL)
        assert submit_process.wait(60) == 1
    status_output = run_botpot("status", output_directory).stdout
    assert "No worker is alive" in status_output
    assert "its job is FAILED" in status_output
    assert f"Resume: botpot submit {output_directory}" in status_output
    assert f"Its log: {output_directory}/slurm/{worker['job']}_0_log.out" in status_output
    assert "Killed" in run_botpot("logs", output_directory).stdout
    assert list_job_processes() == []


def test_job_that_cannot_start_python_is_reported_with_its_log(postgresql, tmp_path):
    profile_file = write_profile(
        tmp_path, container=["env", "IN_CONTAINER=1"], python="no-such-python"
    )
    process = run_botpot(
        "submit",
        write_experiment(tmp_path),
        "--profile",
        profile_file,
        "--wait",
        expected_exit_code=1,
    )
    assert re.search(r"is FAILED .* and never joined.\nIts log: .*log.out", process.stderr)


def test_concurrent_submissions_on_empty_database_submit_once_beyond_array_limit(server, tmp_path):
    experiment_file = write_experiment(tmp_path, prefix="seeds = 7", suffix=HELD_JOB_SETTINGS)
    with ThreadPoolExecutor(8) as pool:
        cli_output = "".join(
            pool.map(
                lambda output_directory: (
                    run_botpot("submit", experiment_file, "--out", output_directory).stderr
                ),
                "aaabbccd",
            )
        )
    assert (cli_output.count("Submitted job"), cli_output.count("Nothing to submit")) == (4, 4)
    assert (len(list_queued_jobs()), len(support.get_cli_status("a")["runs"])) == (28, 7)


def test_job_blocked_in_epilog_is_replaced(postgresql, cluster, tmp_path, set_fit_delay):
    experiment_file = write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=400)
    output_directory = tmp_path / "out"
    set_fit_delay(0.5)
    profile_file = write_profile(tmp_path, cpus_per_task=1)
    run_botpot("submit", experiment_file, "--out", output_directory, "--profile", profile_file)
    [worker] = wait_until(lambda: list_alive_workers(output_directory))
    (cluster / "block-epilog").touch()
    run_slurm_command("scancel", worker["job"])
    wait_until(lambda: not list_alive_workers(output_directory))
    assert list_queued_jobs(fields="%T") == ["COMPLETING"]
    assert "Submitted job" in run_botpot("submit", output_directory).stderr
    assert len(list_queued_jobs()) == 2


def test_submit_adapts_to_job_limit_and_rejected_wckey(postgresql, tmp_path, monkeypatch):
    array_size = "$(( $(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' \"$1\") + 1 ))"
    condition = f'grep -q wckey "$1" || [ $(( $(squeue -h -r | wc -l) + {array_size} )) -gt 3 ]'
    install_rejecting_sbatch(
        tmp_path, monkeypatch, condition, "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    )
    process = run_botpot(
        "submit", write_experiment(tmp_path, prefix="seeds = 8", suffix=HELD_JOB_SETTINGS)
    )
    assert len(list_queued_jobs()) == 3
    assert "can do all the runs. sbatch: error: QOSMaxSubmitJobPerUserLimit" in process.stderr


def test_sbatch_error_is_reported_verbatim_once(postgresql, tmp_path):
    profile_file = write_profile(tmp_path, partition="nowhere")
    process = run_botpot(
        "submit", write_experiment(tmp_path), "--profile", profile_file, expected_exit_code=1
    )
    assert process.stderr.count("invalid partition specified: nowhere") == 1


def test_dry_run_prints_exact_batch_script_and_writes_nothing(postgresql, tmp_path):
    experiment_file = write_experiment(tmp_path, prefix="seeds = 3", suffix=HELD_JOB_SETTINGS)
    output_directory = tmp_path / "out"
    profile_file = write_profile(tmp_path, time="01:30:00", modules=["gcc/12; rm x"], account="a b")
    dry_run_output = run_botpot(
        "submit", experiment_file, "--out", output_directory, "--profile", profile_file, "--dry-run"
    ).stdout
    assert not output_directory.exists()
    assert "3 workers of 2 CPUs for 1h30m, at most 9.0 core-hours" in dry_run_output
    assert "module load 'gcc/12; rm x'" in dry_run_output
    run_botpot("submit", experiment_file, "--out", output_directory, "--profile", profile_file)
    assert dry_run_output.startswith(
        run_slurm_command(
            "scontrol", "write", "batch_script", list_queued_jobs()[0].partition("_")[0], "-"
        )
    )


def test_submit_rejects_sqlite_and_misspelt_target(postgresql, tmp_path):
    sqlite_environment = {"BOTPOT_DB_URL": f"sqlite:///{tmp_path}/x.db"}
    process = run_botpot(
        "submit", write_experiment(tmp_path), env=sqlite_environment, expected_exit_code=2
    )
    assert "botpot db start" in process.stderr
    experiment_file = write_experiment(tmp_path, suffix='target = "tagret"')
    process = run_botpot("submit", experiment_file, expected_exit_code=2)
    assert 'did you mean "target"' in process.stderr
    assert (list_queued_jobs(), list(tmp_path.iterdir())) == ([], [experiment_file])


def test_fit_with_profile_inside_array_job_isolates_slurm_environment(postgresql, tmp_path):
    load_diabetes(as_frame=True).frame.to_csv(tmp_path / "t.csv", index=False)
    profile_file = write_profile(tmp_path, cpus_per_task=1, setup=["env > inner.env"])
    fit_command = (
        "botpot fit t.csv --target target --evaluations 9 --space toys:FAST_SPACE "
        f"--profile {profile_file}"
    )
    outer_job_options = ["--array=3", "--mem=1000", "--export=ALL,SBATCH_PARTITION=nowhere"]
    run_slurm_command("sbatch", *outer_job_options, f"--wrap={fit_command} --json > result.json")
    wait_until(lambda: not list_queued_jobs(), poll_interval_seconds=0.5)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["trials"], result["test_loss"] < result["baseline_loss"]) == (9, True)
    inner_environment = (tmp_path / "inner.env").read_text()
    assert "SLURM_CONF=" in inner_environment
    assert not re.search("SLURM_ARRAY|SLURM_MEM_PER_NODE|SBATCH_", inner_environment)


def test_database_server_starts_and_stops_as_slurm_job(stopped_server, tmp_path):
    directory_option = ("--dir", stopped_server.directory)
    profile_file = write_profile(tmp_path, partition="short")
    start_command = ("db", "start", *directory_option, "--profile", profile_file)
    rejected_process = run_botpot(*start_command, "--time", "2h", expected_exit_code=1)
    assert "could never start (PartitionTimeLimit)" in rejected_process.stderr
    assert "as job" in run_botpot(*start_command, "--host", "127.0.0.1").stderr
    [job_id] = list_queued_jobs()
    assert {"Requeue=0", "TimeLimit=01:30:00"} <= set(
        run_slurm_command("scontrol", "show", "job", job_id).split()
    )
    server_environment = {"BOTPOT_DB_URL": str(stopped_server.directory)}
    cli_output = run_botpot(
        "submit", write_experiment(tmp_path, suffix=HELD_JOB_SETTINGS), env=server_environment
    ).stderr
    assert "less than a worker's time" in cli_output
    run_botpot("db", "stop", *directory_option)
    assert "database system is shut down" in stopped_server.log_file.read_text()
    wait_until(lambda: job_id not in list_queued_jobs())


def test_sbatch_scripts_run_database_workers_and_report(
    stopped_server, tmp_path, set_fit_delay, monkeypatch
):
    def submit_script(script, *arguments, options=()):
        sbatch_options = (
            "--parsable",
            "--cpus-per-task=1",
            f"--output={tmp_path}/%j.out",
            *options,
        )
        return run_slurm_command(
            "sbatch", *sbatch_options, f"slurm/{script}.sbatch", *arguments, cwd=REPOSITORY_ROOT
        )

    monkeypatch.setenv("BOTPOT_DB_URL", str(stopped_server.directory))
    submit_script("database", "--host=127.0.0.1")
    wait_until(lambda: read_endpoint(stopped_server.directory))
    experiment_file = write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=60, prefix="seeds = 2"
    )
    output_directory = run_botpot("prepare", experiment_file).stdout.strip()
    set_fit_delay(0.5)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")  # Simulate submission from within a job.
    array_job_id = submit_script("workers", output_directory, options=["--array=1-3%1"])
    report_job_id = submit_script(
        "report", output_directory, options=[f"--dependency=afterany:{array_job_id}"]
    )
    wait_until(lambda: count_finished_trials(output_directory))
    assert len(support.get_cli_status(output_directory)["jobs"]) == 3

    os.kill(list_alive_workers(output_directory)[0]["pid"], signal.SIGUSR2)
    wait_until(
        lambda: support.read_database_status(output_directory)["workers"][0]["state"] == "left"
    )
    set_fit_delay(0)
    wait_until(lambda: report_job_id not in list_queued_jobs(), poll_interval_seconds=0.5)
    summary = (tmp_path / "botpot-out/experiment/report/tables/runs.csv").read_text()
    assert "diabetes,tpot-base,2,0,0,120," in summary
    assert len(support.get_cli_status(output_directory)["workers"]) == 2
    run_botpot("db", "stop")
    wait_until(lambda: not list_queued_jobs())


@pytest.mark.parametrize("use_sbatch_script", [False, True], ids=["submit", "sbatch"])
def test_worker_preempted_with_grace_time_is_requeued(
    use_sbatch_script, postgresql, tmp_path, set_fit_delay
):
    experiment_file = write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=10)
    output_directory = tmp_path / "out"
    set_fit_delay(1)
    if use_sbatch_script:
        run_botpot("prepare", experiment_file, "--out", output_directory)
        script = REPOSITORY_ROOT / "slurm/workers.sbatch"
        run_slurm_command("sbatch", "-p", "scavenger", "-c", 1, script, output_directory)
    else:
        profile_file = write_profile(tmp_path, partition="scavenger", cpus_per_task=1)
        run_botpot("submit", experiment_file, "--out", output_directory, "--profile", profile_file)
    wait_until(lambda: list_alive_workers(output_directory))
    run_slurm_command(
        "sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true"
    )
    wait_until(lambda: not list_alive_workers(output_directory))
    set_fit_delay(0)
    wait_until(lambda: not list_queued_jobs(), poll_interval_seconds=0.5)
    status = support.get_cli_status(output_directory)
    assert (status["runs"][0]["state"], len(status["workers"])) == ("finished", 2)
