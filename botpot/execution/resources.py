"""The CPUs and memory that a worker may use, and the SLURM job that it runs in."""

import os
from pathlib import Path

import psutil
lazy import joblib


def get_slurm_job_id() -> str | None:
    """Return the ID of this process's SLURM job as `squeue` shows it, or None outside a job."""
    if array_job_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_job_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _read_allocation(*names: str) -> int | None:
    """Return the value of the first of the SLURM environment variables `names` that is set.

    Not every cluster enforces its allocations, so the operating system's limits are not enough.
    """
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), None)


def get_usable_cpu_count() -> int:
    """Return the number of CPUs that SLURM, the affinity mask and any container quota allow."""
    count = joblib.cpu_count()
    return min(count, _read_allocation("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE") or count)


def get_usable_memory_bytes() -> int:
    """Return the minimum of the physical memory, the SLURM allocation and any cgroup limits."""
    limits = [psutil.virtual_memory().total]
    cpu_count = _read_allocation("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE") or 1
    megabytes_per_cpu = _read_allocation("SLURM_MEM_PER_CPU") or 0
    if megabytes := _read_allocation("SLURM_MEM_PER_NODE") or cpu_count * megabytes_per_cpu:
        limits.append(megabytes * 2**20)
    cgroup_file = Path("/proc/self/cgroup")
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, cgroup = line.split(":", 2)
        # The file names are those of cgroup v1 and v2. The limit of every ancestor applies too.
        file_name = "memory.limit_in_bytes" if controllers == "memory" else "memory.max"
        for ancestor in (Path(cgroup), *Path(cgroup).parents):
            limit_file = Path(f"/sys/fs/cgroup/{controllers}{ancestor}/{file_name}")
            if limit_file.is_file() and (text := limit_file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)
