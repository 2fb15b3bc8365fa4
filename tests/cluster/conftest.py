import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import support

from slurm import list_queued_jobs, run_slurm_command

EXTRA_SLURM_CONFIG = """
MaxArraySize=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=short Nodes=ALL MaxTime=90 Hidden=YES
PartitionName=scavenger Nodes=n1 GraceTime=60
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


@pytest.fixture(scope="session")
def _cluster_directory(require_program, worker_id):
    """Start a four-node SLURM cluster on loopback for this test process, and yield its directory.

    The epilog of a finished job blocks while that directory has a file named `block-epilog`.
    """
    require_program("slurmctld"), require_program("munged")
    with tempfile.TemporaryDirectory(prefix="botpot-slurm-") as directory:
        Path(directory).chmod(0o755)
        port = 16817 + 10 * int(worker_id.removeprefix("gw").replace("master", "9"))
        epilog = Path(directory, "epilog")
        epilog.write_text(
            f"#!/bin/sh\nwhile [ -e {directory}/block-epilog ]; do /bin/sleep 0.2; done\n"
        )
        epilog.chmod(0o755)
        extra_config = f"{EXTRA_SLURM_CONFIG}Epilog={epilog}"
        environment = {
            "CLUSTER_DIR": directory,
            "CLUSTER_PORT": str(port),
            "CLUSTER_EXTRA": extra_config,
            "CRED_EXPIRE": "5",
        }
        script = support.REPOSITORY_ROOT / "slurm" / "test-cluster.sh"
        subprocess.run([script, "start"], env=os.environ | environment, check=True)
        try:
            yield Path(directory)
        finally:
            subprocess.run([script, "stop"], env=os.environ | environment, check=True)


@pytest.fixture
def cluster(_cluster_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CONF", str(_cluster_directory / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(support.TESTS_DIRECTORY))
    monkeypatch.chdir(tmp_path)
    yield _cluster_directory
    (_cluster_directory / "block-epilog").unlink(missing_ok=True)
    run_slurm_command("scancel", "--me")
    support.wait_until(lambda: not list_queued_jobs(), poll_interval_seconds=0.5)
