import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from botpot.db.server import PrivateServer, find_program
from botpot.exceptions import InputError

pytest.register_assert_rewrite("support")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
optuna.logging.set_verbosity(optuna.logging.WARNING)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--faults", type=int, default=7, help="number of faults that the chaos test injects"
    )
    parser.addoption("--chaos-seed", type=int, default=0)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the cluster tests first: they are mostly idle, so CPU-bound tests can overlap them."""
    items.sort(key=lambda item: item.path.parent.name != "cluster")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def require_program():
    """Return a function that returns a program's path, or skips the test if it is missing."""

    def find_program_or_skip(name):
        try:
            return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or find_program(name)
        except InputError:
            pytest.skip(f"{name} is not installed")

    return find_program_or_skip


@pytest.fixture(scope="session", autouse=True)
def _single_thread_limit():
    """Limit native thread pools to 1, as workers do, so parallel tests do not oversubscribe."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def _isolated_database(monkeypatch):
    """Unset BOTPOT_DB_URL so that tests never write to the developer's database."""
    monkeypatch.delenv("BOTPOT_DB_URL", raising=False)


@contextmanager
def _create_temporary_server():
    # The user that PostgreSQL runs as cannot access pytest's temporary directory.
    with tempfile.TemporaryDirectory(prefix="botpot-") as directory:
        Path(directory).chmod(0o711)
        server = PrivateServer(Path(directory) / "db")
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def shared_server(require_program):
    require_program("initdb")
    with _create_temporary_server() as server:
        server.start(host="127.0.0.1")
        yield server


@pytest.fixture
def stopped_server(require_program):
    require_program("initdb")
    with _create_temporary_server() as server:
        yield server


@pytest.fixture
def server(stopped_server, monkeypatch):
    """Start an empty PostgreSQL server for this test only, and point BOTPOT_DB_URL at it."""
    stopped_server.start(host="127.0.0.1")
    monkeypatch.setenv("BOTPOT_DB_URL", str(stopped_server.directory))
    return stopped_server


@pytest.fixture
def postgresql(shared_server, monkeypatch):
    """Point BOTPOT_DB_URL at the PostgreSQL server that the test session shares."""
    monkeypatch.setenv("BOTPOT_DB_URL", str(shared_server.directory))
    return shared_server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_backend(request):
    """Run the test once on SQLite and once on PostgreSQL."""
    if request.param == "postgresql":
        request.getfixturevalue("postgresql")


@pytest.fixture
def set_fit_delay(tmp_path, monkeypatch):
    """Return a function that sets DELAYED_SPACE's delay per fit, in seconds, in subprocesses."""
    delay_file = tmp_path / "fit-delay"
    delay_file.write_text("0")
    monkeypatch.setattr("support.EXTRA_ENVIRONMENT", {"TOY_DELAY_FILE": str(delay_file)})
    return lambda seconds: delay_file.write_text(str(seconds))
