"""An experiment's worker jobs. They share one job name, by which they are listed and cancelled."""

import contextlib
import hashlib
import io
import os
import re
import shlex
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

lazy from submitit import SlurmExecutor
lazy from submitit.core.utils import FailedJobError
lazy from submitit.slurm.slurm import _make_sbatch_string

from botpot.exceptions import InputError, SlurmError
from botpot.files import write_atomically
from botpot.slurm import commands
from botpot.slurm.profile import Profile
from botpot.storage.experiment_directory import ExperimentDirectory

REQUEUE_EXIT_CODE = 75
"""The exit code of a worker that received the wall-time warning and should be requeued."""
MAX_WARNING_SECONDS = 90
"""How long before a job's time limit SLURM sends SIGUSR2. It is at most a sixth of that limit."""
CANCEL_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Submission:
    """The result of `submit_jobs`."""

    array_ids: list[str]
    submitted_count: int
    """The number of new jobs, over all arrays."""
    existing_count: int
    """The number of jobs that were already pending or running."""
    error: str | None
    """SLURM's error message, if it accepted fewer jobs than were requested."""


def get_job_name(directory: ExperimentDirectory) -> str:
    """Return the stored job name, or else derive one from the directory's path."""
    if directory.job_name_file.exists():
        return directory.job_name_file.read_text().strip()
    digest = hashlib.sha256(os.fsencode(directory.path.resolve())).hexdigest()[:8]
    return f"botpot-{re.sub('[^A-Za-z0-9_.-]', '_', directory.path.name)[:30]}-{digest}"


def prepare_directory(directory: ExperimentDirectory) -> None:
    """Store the job name for `status`, `cancel` and plain batch scripts, and clear `ended_file`."""
    job_name = get_job_name(directory)
    directory.ended_file.unlink(missing_ok=True)
    with write_atomically(directory.job_name_file) as file:
        file.write(f"{job_name}\n".encode())


def list_worker_jobs(directory: ExperimentDirectory) -> list[commands.Job]:
    """Return the experiment's jobs. SLURM is not called for an experiment that has no job name."""
    return commands.list_jobs(get_job_name(directory)) if directory.job_name_file.exists() else []


def count_required_jobs(profile: Profile, open_run_count: int) -> int:
    """Return how many jobs should be active for `open_run_count` unfinished runs."""
    return min(profile.max_jobs, open_run_count * profile.workers_per_run)


def check_log_path(directory: ExperimentDirectory) -> None:
    """Raise `InputError` if the path has a character that SLURM expands, or a control character."""
    if match := re.search(r"[%\\\x00-\x1f]", str(directory.path)):
        raise InputError(
            f"SLURM cannot write logs under a path with {match[0]!r} in it: {directory.path};"
            " choose another output directory"
        )


def build_batch_script(directory: ExperimentDirectory, profile: Profile, job_count: int) -> str:
    """Return the batch script of the first array that would be submitted for `job_count` jobs."""
    log_directory = directory.slurm_directory
    arguments = ["-u", "-m", "submitit.core._submit", str(log_directory)]
    command = f"{profile.python_command} {shlex.join(arguments)}"
    size = min(job_count, profile.max_array_size)
    parameters = _build_submitit_parameters(directory, profile)
    parameters["map_count"] = size if size > 1 else None
    # submitit has no public equivalent: its executor needs srun, writes files and runs sbatch.
    return _make_sbatch_string(command, log_directory, **parameters)


def submit_jobs(
    directory: ExperimentDirectory, profile: Profile, open_run_count: int
) -> Submission:
    """Submit the jobs that are missing for `open_run_count` unfinished runs.

    A rejected array is retried at half the size, which adapts to limits on array size or job count.

    Raises
    ------
    SlurmError
        If SLURM rejects every array and the experiment has no active job.
    """
    with directory.hold_lock():
        prepare_directory(directory)
        existing_count = sum(job.is_active for job in list_worker_jobs(directory))
        missing_count = count_required_jobs(profile, open_run_count) - existing_count
        array_size = profile.max_array_size
        array_ids, submitted_count, last_error = [], 0, None
        while array_size := min(array_size, max(0, missing_count - submitted_count)):
            try:
                array_ids.append(_submit_array(directory, profile, array_size))
                submitted_count += array_size
            except SlurmError as error:
                last_error, array_size = str(error), array_size // 2
    if last_error and not (submitted_count or existing_count):
        raise SlurmError(last_error)
    error_message = last_error if submitted_count < missing_count else None
    return Submission(array_ids, submitted_count, existing_count, error_message)


def cancel_jobs(directory: ExperimentDirectory) -> int:
    """Cancel the experiment's jobs, wait for them to end, and return how many there were."""
    deadline, max_job_count = time.monotonic() + CANCEL_TIMEOUT_SECONDS, 0
    while jobs := [job for job in list_worker_jobs(directory) if not job.has_ended]:
        if time.monotonic() > deadline:
            example = f"{jobs[0].id} ({jobs[0].state})"
            raise SlurmError(f"{len(jobs)} jobs have not ended, such as {example}")
        # scancel is repeated because it can miss a job that is requeueing itself.
        if any(job.is_active for job in jobs):
            # scancel fails if a job has ended since it was listed.
            with contextlib.suppress(SlurmError):
                commands.run_command("scancel", "--me", f"--name={get_job_name(directory)}")
        max_job_count = max(max_job_count, len(jobs))
        time.sleep(0.5)
    return max_job_count


def become_worker(arguments: list[str]) -> None:
    """Replace submitit's process with ``botpot worker``, as a plain batch script would run it.

    The worker then has its own signal handlers instead of submitit's. Queued jobs refer to this
    function by its import path, so it must not be renamed or moved.
    """
    os.execv(sys.executable, [sys.executable, "-P", "-m", "botpot", "worker", *arguments])


def _build_submitit_parameters(directory: ExperimentDirectory, profile: Profile) -> dict[str, Any]:
    # The signal is explicit because submitit would read it from the environment.
    warning_seconds = min(MAX_WARNING_SECONDS, profile.time_minutes * 60 // 6)
    worker_options = {"ntasks": 1, "requeue": True, "signal": f"USR2@{warning_seconds}"}
    thread_limits = "export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"
    return {
        "job_name": get_job_name(directory),
        "time": profile.time_minutes,
        "array_parallelism": profile.max_array_size,
        "wckey": None,  # Some sites reject submitit's default value.
        "stderr_to_stdout": True,
        "additional_parameters": profile.build_sbatch_options() | worker_options,
        # Some versions of srun do not inherit this option from sbatch.
        "srun_args": [f"--cpus-per-task={profile.cpus_per_task}"],
        "setup": [*profile.setup_commands, "set +e", thread_limits],
        "teardown": [_build_teardown_script(directory)],
    }


def _build_teardown_script(directory: ExperimentDirectory) -> str:
    """Return shell code that requeues the job, or cancels pending jobs once all runs have ended.

    It runs in the batch script because SLURM's commands may not exist inside a container. It also
    requeues after pre-emption, which SLURM does not do if the job exits within its grace time.
    slurm/workers.sbatch repeats this logic to stay self-contained, and a test compares the two.
    """
    return f"""\
code=$?
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
preempted() {{ squeue --noheader --jobs="$job" --Format=PreemptTime | grep -q '[0-9]'; }}
if [ $code = {REQUEUE_EXIT_CODE} ] || {{ [ $code = {128 + signal.SIGTERM} ] && preempted; }}; then
    scontrol requeue "$job"
elif [ -e {shlex.quote(str(directory.ended_file))} ]; then
    scancel --me --state=PENDING --name="$SLURM_JOB_NAME"
fi
exit $code"""


def _submit_array(directory: ExperimentDirectory, profile: Profile, size: int) -> str:
    """Submit an array of `size` workers and return its job ID."""
    arguments = [str(directory.path), f"--workers={profile.cpus_per_task}"]
    arguments += [f"--per-run={profile.workers_per_run}", f"--lease={profile.lease:g}"]
    executor = SlurmExecutor(directory.slurm_directory, python=profile.python_command)
    executor.update_parameters(**_build_submitit_parameters(directory, profile))
    try:
        # submitit prints sbatch's error in addition to raising it.
        with commands.isolate_environment(), contextlib.redirect_stderr(io.StringIO()):
            [first_job, *_] = executor.map_array(become_worker, [arguments] * size)
    except FailedJobError as error:
        # submitit leaves one pickle per element, named by a UUID, when the submission fails.
        for unused_pickle in directory.slurm_directory.glob(f"{'[0-9a-f]' * 32}.pkl"):
            unused_pickle.unlink()
        raise SlurmError(str(error)) from None
    return first_job.job_id.partition("_")[0]
