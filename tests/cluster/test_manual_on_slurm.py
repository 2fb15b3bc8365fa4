import pytest
from manual import run_page
from support import REPOSITORY_ROOT, run_botpot, wait_until

from slurm import list_queued_jobs


@pytest.mark.usefixtures("cluster")
def test_cluster_page_can_be_followed(stopped_server, tmp_path, monkeypatch):
    monkeypatch.setenv("BOTPOT_DB_URL", str(stopped_server.directory))
    stdout = run_page(REPOSITORY_ROOT / "docs/cluster.md", tmp_path)
    assert "#SBATCH --partition=main" in stdout
    assert (tmp_path / "botpot-out/cluster-quickstart/report/index.html").exists()
    wait_until(lambda: list_queued_jobs(fields="%j") == ["botpot-db"], poll_interval_seconds=0.5)
    assert "2 finished" in (tmp_path / "botpot-out/plain/report/index.html").read_text()
    run_botpot("db", "stop")
