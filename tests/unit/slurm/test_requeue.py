"""The generated batch script and slurm/workers.sbatch react to a worker's exit in the same way."""

import os
import signal
import subprocess

import pytest
from support import REPOSITORY_ROOT

from botpot.slurm import workers
from botpot.slurm.profile import Profile
from botpot.storage.experiment_directory import ExperimentDirectory

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
REQUEUE = "scontrol requeue {job_id}"
CANCEL_PENDING = "scancel --me --state=PENDING --name={job_name}"

# Shell functions take precedence over any installed SLURM commands.
MOCK_COMMANDS = """
srun() { return "$WORKER_EXIT_CODE"; }
squeue() { echo "$PREEMPT_TIME"; }
scontrol() { [ "$1" = update ] || echo scontrol "$@" >> "$CALL_LOG"; }
scancel() { echo scancel "$@" >> "$CALL_LOG"; }
"""


@pytest.mark.parametrize("source", ["generated", "template"])
@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize(
    ("exit_code", "is_preempted", "has_ended", "expected_call"),
    [
        (workers.REQUEUE_EXIT_CODE, False, False, REQUEUE),
        (workers.REQUEUE_EXIT_CODE, False, True, REQUEUE),
        (SIGTERM_EXIT_CODE, True, False, REQUEUE),
        (SIGTERM_EXIT_CODE, False, False, ""),
        (0, False, True, CANCEL_PENDING),
        (0, False, False, ""),
        (1, True, False, ""),
    ],
)
def test_batch_script_requeues_or_cancels_after_worker_exit(
    tmp_path, source, is_array, exit_code, is_preempted, has_ended, expected_call
):
    directory = ExperimentDirectory(tmp_path / "experiment")
    workers.prepare_directory(directory)
    if has_ended:
        directory.ended_file.touch()
    if source == "generated":
        script = workers.build_batch_script(directory, Profile(), job_count=1)
    else:
        script = (REPOSITORY_ROOT / "slurm/workers.sbatch").read_text()
    call_log = tmp_path / "calls"
    call_log.touch()
    job_name = workers.get_job_name(directory)
    environment = {
        "PATH": os.environ["PATH"],
        "CALL_LOG": str(call_log),
        "WORKER_EXIT_CODE": str(exit_code),
        "PREEMPT_TIME": "2026-01-01T00:00:00" if is_preempted else "N/A",
        "SLURM_JOB_ID": "9",
        "SLURM_JOB_NAME": job_name,
    }
    if is_array:
        environment |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}

    command = ["bash", "-c", MOCK_COMMANDS + script, "batch-script", directory.path]
    process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, timeout=30)

    assert process.returncode == exit_code
    expected_call = expected_call.format(job_id="7_2" if is_array else "9", job_name=job_name)
    assert call_log.read_text().strip() == expected_call
