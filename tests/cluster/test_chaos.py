"""Seeded fault injection on real SLURM and PostgreSQL. Pass ``--faults 60`` for a long run."""

import os
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress
from unittest import mock

import psutil
import support
from support import count_finished_trials, run_botpot, wait_until

from botpot.slurm import workers
from botpot.slurm.profile import Profile, merge_profile
from botpot.storage.experiment_directory import ExperimentDirectory
from slurm import (
    list_alive_workers,
    list_job_processes,
    list_queued_jobs,
    run_slurm_command,
    write_profile,
)

LEASE_SECONDS = 8
METHODS = ["tpot-base", "tpot-bo-s", "tpot-bo-alt", "tpot-bo-auto"]


class FaultInjector:
    """Each public method injects one type of fault, given a worker of the test cluster."""

    def __init__(self, server, rng):
        self._server, self._rng = server, rng

    def kill_worker(self, worker):
        psutil.Process(worker["pid"]).kill()

    def kill_child(self, worker):
        self._rng.choice(psutil.Process(worker["pid"]).children(recursive=True)).kill()

    def suspend_past_lease(self, worker):
        process = psutil.Process(worker["pid"])
        process.suspend()
        time.sleep(LEASE_SECONDS * 1.5)
        process.resume()

    def requeue_job(self, worker):
        run_slurm_command("scontrol", "requeue", worker["job"])

    def set_node_down(self, worker):
        node = f"NodeName={psutil.Process(worker['pid']).environ()['SLURMD_NODENAME']}"
        run_slurm_command("scontrol", "update", node, "State=DOWN", "Reason=chaos")
        time.sleep(1)
        with suppress(subprocess.CalledProcessError):  # The node may already be up.
            run_slurm_command("scontrol", "update", node, "State=RESUME")

    def restart_database(self, _worker):
        if self._rng.random() < 0.5:
            support.crash_server(self._server)
        self._server.stop()
        time.sleep(self._rng.uniform(0, 3))
        self._server.start(host="127.0.0.1")

    def reach_wall_time(self, worker):
        """Wait until the job's one-minute time limit stops the worker."""
        wait_until(lambda: support.has_exited(worker["pid"]))


def test_faults_do_not_lose_duplicate_or_change_trials(
    server, cluster, tmp_path, set_fit_delay, request
):
    fault_count = request.config.getoption("faults")
    rng = random.Random(request.config.getoption("chaos_seed"))
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=40 + 15 * fault_count, methods=METHODS
    )
    output_directory = tmp_path / "out"
    profile_file = write_profile(tmp_path, max_jobs=2, time="1m", lease=LEASE_SECONDS)
    set_fit_delay(0.4)
    run_botpot("submit", experiment_file, "--out", output_directory, "--profile", profile_file)

    def resubmit_and_check_progress():
        # The job of a killed worker fails, and only a new submission replaces it.
        with mock.patch.dict(os.environ, support.EXTRA_ENVIRONMENT):
            workers.submit_jobs(
                ExperimentDirectory(output_directory),
                Profile.parse(merge_profile({}, profile_file)),
                len(METHODS),
            )
        has_progressed = count_finished_trials(output_directory) >= previous_trial_count + 4
        return has_progressed and list_alive_workers(output_directory)

    injector = FaultInjector(server, rng)
    injected_counts = Counter()
    pending_faults = []
    fault_names = [name for name in vars(FaultInjector) if not name.startswith("_")]
    while injected_counts.total() < fault_count:
        pending_faults = pending_faults or rng.sample(fault_names, len(fault_names))
        previous_trial_count = count_finished_trials(output_directory)
        worker = rng.choice(wait_until(resubmit_and_check_progress, poll_interval_seconds=0.5))
        # The worker may have exited since it was listed.
        with suppress(psutil.NoSuchProcess, subprocess.CalledProcessError, IndexError):
            getattr(injector, pending_faults[-1])(worker)
            injected_counts[pending_faults.pop()] += 1
    set_fit_delay(0)
    run_botpot("submit", output_directory, "--wait")
    wait_until(
        lambda: not list_queued_jobs() and not list_job_processes(), poll_interval_seconds=0.5
    )

    exit_reasons = Counter(
        worker["reason"] or worker["state"]
        for worker in support.get_cli_status(output_directory)["workers"]
    )
    print(
        f"\nfaults: {dict(injected_counts)}\nworkers ended: {dict(exit_reasons)}\n"
        f"trials: {count_finished_trials(output_directory)}"
    )
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")
    support.assert_optuna_has_every_trial_once(output_directory)
    assert "Traceback" not in "".join(
        log.read_text() for log in output_directory.glob("slurm/*.out")
    )
    if fault_count >= len(fault_names):
        assert exit_reasons["stopped by SIGUSR2"]
