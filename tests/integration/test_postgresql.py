"""Tests of the private PostgreSQL server, and of workers during database faults."""

import gc
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest
import support
from sqlalchemy import func, text
from sqlalchemy.exc import ProgrammingError
from support import count_finished_trials, run_botpot, start_botpot, wait_until

from botpot.analysis import load
from botpot.config.run_name import RunName
from botpot.db.address import get_password_file, read_endpoint
from botpot.db.connection import Database
from botpot.db.heartbeat import WorkerRegistration
from botpot.db.queries import read_workers
from botpot.db.server import PrivateServer
from botpot.exceptions import DatabaseUnavailableError, InputError
from botpot.execution.status import read_status


def build_url(server, role="botpot", port=None):
    password = get_password_file(server.directory, role).read_text()
    port = port or read_endpoint(server.directory).port
    return f"postgresql://{role}:{password}@127.0.0.1:{port}/botpot"


def execute_sql(address, statement):
    with Database(str(address)) as database:
        return database.execute_write(lambda connection: connection.execute(text(statement)).all())


def test_db_commands_start_report_upgrade_and_stop_server(stopped_server):
    directory_option = ("--dir", stopped_server.directory)
    assert "No server" in run_botpot("db", "status", *directory_option, expected_exit_code=1).stdout
    for _ in range(2):
        line = run_botpot("db", "start", *directory_option, "--host", "127.0.0.1").stdout
        assert line == f"export BOTPOT_DB_URL={stopped_server.directory}\n"
    environment_option = {"env": {"BOTPOT_DB_URL": str(stopped_server.directory)}}
    status = json.loads(run_botpot("db", "status", "--json", **environment_option).stdout)
    assert status["host"] == "127.0.0.1"
    run_botpot("db", "upgrade", **environment_option)
    assert execute_sql(stopped_server.directory, "SELECT count(*) FROM botpot_runs") == [(0,)]
    run_botpot("db", "stop", **environment_option)
    with pytest.raises(DatabaseUnavailableError, match="botpot db start"):
        execute_sql(stopped_server.directory, "SELECT 1")


def test_server_starts_as_unprivileged_user_under_long_path(stopped_server):
    parent_directory = stopped_server.directory.parent / ("long name's " * 13)
    parent_directory.mkdir()
    parent_directory.chmod(0o777)
    # An unprivileged user may be unable to read root's Python installation, so the script imports
    # all modules and copies the package resources before it calls setuid.
    script = """
import sys
sys.set_lazy_imports_filter(lambda *_: False)
import os, pathlib, encodings.idna
from botpot.db import server
resource_directory = pathlib.Path(sys.argv[1])
for name in ("roles.sql", "postgresql.conf"):
    (resource_directory / name).write_text(server.files("botpot.db").joinpath(name).read_text())
server.files = lambda _: resource_directory
if os.geteuid() == 0:
    os.setgid(65534), os.setuid(65534)
server.PrivateServer(resource_directory / "db").start(host="127.0.0.1")
"""
    server = PrivateServer(parent_directory / "db")
    try:
        subprocess.run([sys.executable, "-c", script, parent_directory], check=True)
        assert len(str(server.directory)) > 150
        assert execute_sql(server.directory, "SELECT current_user") == [("botpot",)]
        file_stats = [get_password_file(server.directory, "botpot").stat(), server.directory.stat()]
        assert [stat.S_IMODE(file_stat.st_mode) for file_stat in file_stats] == [0o600, 0o700]
        assert file_stats[0].st_uid != 0
    finally:
        server.stop()


def test_second_server_in_same_directory_is_rejected(postgresql):
    with pytest.raises(InputError, match="already running"):
        PrivateServer(postgresql.directory).start(host="127.0.0.1")
    assert execute_sql(postgresql.directory, "SELECT 1") == [(1,)]


def test_database_roles_have_least_privilege(postgresql, tmp_path):
    support.prepare_experiment(tmp_path)
    reader_url = build_url(postgresql, "botpot_reader")
    assert execute_sql(reader_url, "SELECT count(*) > 0 FROM botpot_runs, studies") == [(True,)]
    for address, statement in (
        (reader_url, "DELETE FROM trials"),
        (reader_url, "UPDATE botpot_runs SET state = 'failed'"),
        (reader_url, "CREATE TABLE mine (x int)"),
        (build_url(postgresql), "CREATE ROLE another"),
    ):
        with pytest.raises(ProgrammingError, match="permission denied"):
            execute_sql(address, statement)
    assert execute_sql(reader_url, "SHOW max_connections") == [("500",)]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://botpot:hunter2@127.0.0.1:{port}/botpot",
        "postgresql://botpot@127.0.0.1:{port}/botpot?password=hunter2",
        "postgresql://botpot:my@hunter2@127.0.0.1:{port}/botpot",
        "postgresql://127.0.0.1:{port}/botpot?user=botpot&password=my@hunter2",
        "postgresql://botpot:hunter2",
        "host=127.0.0.1 password=hunter2",
        "mysql://botpot:hunter2@127.0.0.1:{port}/botpot",
    ],
)
def test_invalid_address_fails_immediately_without_printing_password(postgresql, template):
    address = template.format(port=read_endpoint(postgresql.directory).port)
    [line] = run_botpot(
        "db", "upgrade", env={"BOTPOT_DB_URL": address}, expected_exit_code={1, 2}
    ).stderr.splitlines()
    assert line.startswith("error: ")
    assert "hunter2" not in line


def test_workers_keep_leases_across_server_crash_and_port_change(server, tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=60, methods=["tpot-bo-alt"]
    )
    output_directory = tmp_path / "out"
    run_botpot("prepare", experiment_file, "--out", output_directory)
    set_fit_delay(0.4)
    with ExitStack() as stack:
        command = ("worker", output_directory, "--workers", 2, "--per-run", 2, "--lease", 6)
        workers = [stack.enter_context(start_botpot(*command)) for _ in range(2)]
        wait_until(
            lambda: (
                len(support.read_database_status(output_directory)["workers"]) == 2
                and count_finished_trials(output_directory) >= 5
            )
        )
        port = read_endpoint(server.directory).port
        support.crash_server(server)
        assert "cannot use" in run_botpot("status", output_directory, expected_exit_code=1).stderr
        time.sleep(7)
        with socket.socket() as blocking_socket:
            blocking_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            blocking_socket.bind(("127.0.0.1", port))
            server.start(host="127.0.0.1")
        set_fit_delay(0)
        assert [worker.wait(120) for worker in workers] == [0, 0]
    lost_leases = execute_sql(server.directory, "SELECT sum(lost_leases) FROM botpot_evaluations")
    assert lost_leases == [(0,)]
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")
    support.assert_optuna_has_every_trial_once(output_directory)


def test_lease_expiry_is_deferred_for_one_lease_period_after_outage(postgresql, tmp_path):
    """Only the connection is lost, as when a network switch or a connection pooler fails."""
    uid, lease_seconds = support.prepare_experiment(tmp_path).read_manifest().uid, 2

    def get_states_after_heartbeat():
        active_worker.send_heartbeat(elapsed_seconds={}, active_tokens=[], target_run_count=1)
        return [worker.state for worker in database.execute_read(partial(read_workers, uid=uid))]

    with Database(str(postgresql.directory)) as database:
        active_worker, _silent_worker = (
            WorkerRegistration(database, uid, 1, lease_seconds=lease_seconds) for _ in range(2)
        )
        database.retry_timeout_seconds = 60
        database.sleep = lambda _: time.sleep(lease_seconds)
        backend_pid = database.execute_read(
            lambda connection: connection.scalar(func.pg_backend_pid())
        )
        execute_sql(postgresql.directory, f"SELECT pg_terminate_backend({backend_pid}, 5000)")
        assert get_states_after_heartbeat() == ["alive", "alive"]
        time.sleep(lease_seconds)
        assert get_states_after_heartbeat() == ["alive", "lost"]


def test_worker_waits_for_free_connection(stopped_server, tmp_path, monkeypatch):
    server = stopped_server
    server.start(host="127.0.0.1")
    server.stop()
    with (server.directory / "data/postgresql.conf").open("a") as config_file:
        config_file.write("max_connections = 2\nsuperuser_reserved_connections = 0\n")
    server.start(host="127.0.0.1")
    monkeypatch.setenv("BOTPOT_DB_URL", str(server.directory))
    directory = support.prepare_experiment(tmp_path)
    with (
        Database(str(server.directory)) as first_client,
        Database(str(server.directory)) as second_client,
    ):
        for database in (first_client, second_client):
            database.execute_read(lambda _: None)
        with start_botpot("worker", tmp_path, "--workers", 2) as worker:
            assert "too many clients" in worker.stderr.readline()
            second_client.close()
            assert worker.wait(120) == 0
    assert read_status(directory)["runs"][0]["state"] == "finished"


def test_idle_transaction_timeout_releases_locks_of_stalled_worker(postgresql, tmp_path):
    uid = support.prepare_experiment(tmp_path).read_manifest().uid
    attempt_times = []

    def update_and_stall(connection):
        connection.execute(
            text("UPDATE botpot_runs SET width = 1 WHERE experiment = :u"), {"u": uid}
        )
        attempt_times.append(time.monotonic())
        time.sleep(3 * (len(attempt_times) == 1))

    with (
        Database(str(postgresql.directory)) as stalled_database,
        Database(str(postgresql.directory)) as other_database,
    ):
        stalled_database.idle_timeout_seconds = 0.2
        stalled_database.retry_timeout_seconds = 10
        with ThreadPoolExecutor() as pool:
            future = pool.submit(stalled_database.execute_write, update_and_stall)
            wait_until(lambda: attempt_times)
            registration = WorkerRegistration(other_database, uid, 1, workers_per_run=1)
            heartbeat = registration.send_heartbeat(
                elapsed_seconds={}, active_tokens=[], target_run_count=1
            )
            assert heartbeat.owned_runs
            assert len(attempt_times) == 1
            future.result()
    assert len(attempt_times) == 2


def test_suspended_worker_resumes_without_timing_out_evaluations(
    postgresql, tmp_path, set_fit_delay
):
    timeout_setting = 'eval_timeout = "5s"'
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=25, suffix=timeout_setting
    )
    output_directory = tmp_path / "out"
    run_botpot("prepare", experiment_file, "--out", output_directory)
    set_fit_delay(0.3)
    with start_botpot("worker", output_directory, "--workers", 2, "--lease", 2) as suspended_worker:
        wait_until(lambda: count_finished_trials(output_directory) >= 2)
        processes = [
            psutil.Process(suspended_worker.pid),
            *psutil.Process(suspended_worker.pid).children(recursive=True),
        ]
        for process in processes:
            process.suspend()
        suspended_at = time.monotonic()
        initial_trial_count = count_finished_trials(output_directory)
        with start_botpot("worker", output_directory, "--workers", 1, "--lease", 2) as other_worker:
            wait_until(
                lambda: (
                    count_finished_trials(output_directory) >= initial_trial_count + 4
                    and time.monotonic() > suspended_at + 6
                )
            )
            other_worker.send_signal(signal.SIGTERM)
            assert other_worker.wait(30) == 143
        workers = support.get_cli_status(output_directory)["workers"]
        assert [worker["state"] for worker in workers] == ["lost", "left"]
        set_fit_delay(0)
        for process in processes:
            process.resume()
        assert suspended_worker.wait(120) == 0
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")


def test_workers_support_pgbouncer_transaction_pooling(
    postgresql, require_program, tmp_path, monkeypatch
):
    pooler_directory, port = postgresql.directory.parent / "pool", support.find_free_port()
    pooler_directory.mkdir(mode=0o755)
    (pooler_directory / "users").write_text(
        f'"botpot" "{get_password_file(postgresql.directory, "botpot").read_text()}"\n'
    )
    (pooler_directory / "pool.ini").write_text(
        f"[databases]\nbotpot = host=127.0.0.1 port={read_endpoint(postgresql.directory).port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {pooler_directory}/users\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
    )
    user_options = {"user": "nobody"} if os.geteuid() == 0 else {}
    experiment_file = support.write_experiment(tmp_path, methods=["tpot-base", "tpot-bo-alt"])
    monkeypatch.setenv("BOTPOT_DB_URL", build_url(postgresql, port=port))
    with subprocess.Popen(
        [require_program("pgbouncer"), "-q", pooler_directory / "pool.ini"], **user_options
    ) as pooler:
        try:
            run_botpot("prepare", experiment_file, "--out", output_directory := tmp_path / "out")
            with ThreadPoolExecutor() as pool:
                list(
                    pool.map(
                        lambda _: run_botpot("worker", output_directory, "--workers", 1), range(2)
                    )
                )
            support.assert_optuna_has_every_trial_once(output_directory)
        finally:
            pooler.kill()
    trials = support.load_deterministic_trials(output_directory)
    assert trials == support.run_reference_experiment(experiment_file, tmp_path / "reference")


def test_experiment_resumes_from_backup_restored_on_another_server(
    server, shared_server, tmp_path, monkeypatch
):
    def run_script(script_name, target_server, role):
        return support.run_db_script(script_name, target_server, role, tmp_path / "a backup")

    monkeypatch.setenv("BOTPOT_DB_URL", str(shared_server.directory))
    original_trials = support.run_experiment(tmp_path / "out").trials
    assert run_script("backup.sh", shared_server, "botpot_reader") == 0
    assert [run_script("restore.sh", server, "botpot") for _ in range(2)] == [0, 1]

    monkeypatch.setenv("BOTPOT_DB_URL", str(server.directory))
    resumed_trials = support.run_experiment(tmp_path / "out", budget={"evaluations": 30}).trials
    assert (
        len(resumed_trials),
        resumed_trials.finished_at[:20].equals(original_trials.finished_at),
    ) == (30, True)
    support.assert_optuna_has_every_trial_once(tmp_path / "out")
    reader_url = build_url(server, "botpot_reader")
    assert execute_sql(reader_url, "SELECT count(*) > 0 FROM trials") == [(True,)]


def test_server_survives_removal_of_shared_memory_at_logout(server):
    postmaster_pid = int((server.directory / "data/postmaster.pid").read_text().split()[0])
    mapped_paths = {mapping.path for mapping in psutil.Process(postmaster_pid).memory_maps()}
    segments = [path for path in mapped_paths if path.startswith("/dev/shm/PostgreSQL.")]
    assert segments
    for path in segments:
        Path(path).unlink()
    assert execute_sql(server.directory, "SELECT 1") == [(1,)]


def test_major_version_mismatch_error_names_version_to_install(server):
    server.stop()
    (server.directory / "data/PG_VERSION").write_text("11\n")
    with pytest.raises(InputError, match="postgresql=11"):
        server.start(host="127.0.0.1")


def test_status_needs_no_server_after_all_runs_end(server, tmp_path):
    directory = support.run_experiment(tmp_path / "ended").directory
    support.prepare_experiment(tmp_path / "open")
    expected_runs = read_status(directory)["runs"]
    server.stop()
    assert support.get_cli_status(directory.path)["runs"] == expected_runs
    process = run_botpot("status", tmp_path / "open", expected_exit_code=1)
    assert "no server is running" in process.stderr


def test_deleting_results_of_unfinished_experiment_closes_connection(server, tmp_path):
    def count_connections():
        return execute_sql(
            server.directory, "SELECT count(*) FROM pg_stat_activity WHERE usename = 'botpot'"
        )

    directory = support.run_experiment(tmp_path).directory
    directory.get_result_file(RunName("diabetes", "tpot-base", 0)).unlink()
    gc.disable()
    try:
        results = load(tmp_path)
        assert len(results.incumbents) < len(results.trials) == 20
        wait_until(lambda: count_connections() == [(2,)], 10)
        del results
        wait_until(lambda: count_connections() == [(1,)], 10)
    finally:
        gc.enable()
