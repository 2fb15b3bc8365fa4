"""Measure the task queue on a private PostgreSQL server, with 882 runs of simulated evaluations.

python benchmarks/scale.py workers    throughput and slot utilization of 64 workers with 16 slots
python benchmarks/scale.py claims     latency of claiming a task, by the number of finished rows
python benchmarks/scale.py optuna     trials stored per second, against Optuna's ask and tell
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import optuna
import psutil
from simulated_processes import TEMPLATE_PIPELINE, SimulatedChild, get_step_size, wait_for_children
from sqlalchemy import text
from synthetic_experiments import build_experiment, create_running_experiment

from botpot.db.address import resolve_url
from botpot.db.connection import Database
from botpot.db.heartbeat import WorkerRegistration
from botpot.db.queue import TaskQueue
from botpot.db.server import PrivateServer
from botpot.evaluation.result import EvaluationResult
from botpot.execution import process_pool
from botpot.execution.worker import StopError, Worker, WorkerConfig

FORK_CONTEXT = multiprocessing.get_context("fork")
SLOTS_PER_WORKER = 16
FINISHED_ROW_COUNTS = (10_000, 100_000, 1_000_000)
MAX_DEAD_ROWS = 20_000
"""Claims are timed once autovacuum has reduced the number of dead rows to this."""
WARM_UP_CLAIM_COUNT = 100
"""Untimed claims, which load the queue's pages into PostgreSQL's cache."""
TIMED_CLAIM_COUNT = 200

# The rows pass through every status, so that they leave the same dead index entries as real ones.
INSERT_FINISHED_ROWS = """
INSERT INTO botpot_evaluations
    (id, experiment, dataset, seed, key, owner, graph, family, run_id, timeout, status)
    SELECT n, :uid, 'dataset-0', 0, n, 0, :graph, -n, -n % :run_count + 1, 300, 'pending'
    FROM generate_series(:first, :last) n;
UPDATE botpot_evaluations SET status = 'running', worker_id = 1 WHERE id BETWEEN :first AND :last;
UPDATE botpot_evaluations SET status = 'complete', worker_id = NULL
    WHERE id BETWEEN :first AND :last;
INSERT INTO botpot_trials SELECT run_id, id, 0, 'random', id
    FROM botpot_evaluations WHERE id BETWEEN :first AND :last
"""
COUNT_DEAD_ROWS = "SELECT n_dead_tup FROM pg_stat_user_tables WHERE relname = 'botpot_evaluations'"
READ_COUNTERS = """
SELECT (SELECT count(*) FROM botpot_evaluations WHERE status = 'complete') AS finished_trials,
    (SELECT count(*) FROM trials) AS exported_trials,
    (SELECT count(*) FROM botpot_steps) AS steps,
    (SELECT count(*) - 1 FROM pg_stat_activity WHERE usename = 'botpot') AS connections
"""


def execute_sql(server, statement, **parameters):
    """Execute `statement` on a new connection, and return its rows if it has any."""

    def execute_statement(connection):
        result = connection.execute(text(statement), parameters)
        return result.all() if result.returns_rows else None

    with Database(str(server.directory)) as database:
        return database.execute_write(execute_statement)


def get_cpu_seconds(process):
    try:
        return sum(process.cpu_times()[:2])
    except psutil.NoSuchProcess:
        return 0.0


def read_counters(server, worker_processes):
    """Return the database's row and connection counts, and the cumulative CPU times."""
    postmaster_pid = int((server.directory / "data/postmaster.pid").read_text().split()[0])
    backends = psutil.Process(postmaster_pid).children()
    workers = [psutil.Process(process.pid) for process in worker_processes]
    [row] = execute_sql(server, READ_COUNTERS)
    return row._asdict() | {
        "server_cpu_seconds": sum(map(get_cpu_seconds, backends)),
        "worker_cpu_seconds": sum(map(get_cpu_seconds, workers)),
    }


def run_simulated_worker(directory, config, total_busy_seconds):
    """Run a worker until the measurement ends, and add its slots' busy time to the total."""

    def check_stop():
        if time.time() > SimulatedChild.measurement_window[1] + 1:
            raise StopError("the measurement has ended")

    random.seed()
    with directory.get_database(directory.read_manifest()) as database:
        worker = Worker(directory, database, config, check_stop)
        worker.run(start_time=0.0, on_heartbeat=lambda _: None)
    with total_busy_seconds.get_lock():
        total_busy_seconds.value += SimulatedChild.busy_seconds


def measure_throughput(
    server, directory, config, seconds, *, worker_count, mean_seconds, warm_up_seconds
):
    """Print statistics of the workers, and return the trials finished and exported per second."""
    process_pool.ChildProcess = SimulatedChild
    process_pool.wait_for_children = wait_for_children
    start_time = time.time() + warm_up_seconds
    SimulatedChild.mean_seconds = mean_seconds
    SimulatedChild.measurement_window = (start_time, start_time + seconds)
    busy_seconds = FORK_CONTEXT.Value("d")
    processes = [
        FORK_CONTEXT.Process(target=run_simulated_worker, args=(directory, config, busy_seconds))
        for _ in range(worker_count)
    ]
    for process in processes:
        process.start()
    snapshots = []
    for snapshot_time in SimulatedChild.measurement_window:
        time.sleep(max(0.0, snapshot_time - time.time()))
        snapshots.append(read_counters(server, processes))
    for process in processes:
        process.join()
    assert all(process.exitcode == 0 for process in processes)

    initial_counters, final_counters = snapshots
    rates = {
        name: (final_counters[name] - initial_counters[name]) / seconds for name in final_counters
    }
    server_ms = 1000 * rates["server_cpu_seconds"] / rates["finished_trials"]
    worker_ms = 1000 * rates["worker_cpu_seconds"] / rates["finished_trials"]
    [[lost_lease_count]] = execute_sql(server, "SELECT sum(lost_leases) FROM botpot_evaluations")
    print(
        f"{worker_count} workers with {config.slots} slots,"
        f" {final_counters['connections']} connections, {lost_lease_count} lost leases\n"
        f"  per second: {rates['finished_trials']:.0f} trials finished,"
        f" {rates['exported_trials']:.0f} exported to Optuna, {rates['steps']:.0f} steps\n"
        f"  CPU per trial: {server_ms:.2f} ms in PostgreSQL, {worker_ms:.2f} ms in workers\n"
        f"  slot utilization: {busy_seconds.value / (worker_count * config.slots * seconds):.1%}"
    )
    return min(rates["finished_trials"], rates["exported_trials"])


def time_claims(queue, assigned_run_ids):
    """Return the median duration of `claim_task` in ms, cycling through `assigned_run_ids`."""
    result = EvaluationResult(status="complete", loss=1.0)
    durations = []
    for index in range(WARM_UP_CLAIM_COUNT + TIMED_CLAIM_COUNT):
        run_id = assigned_run_ids[index % len(assigned_run_ids)]
        start_time = time.perf_counter()
        lease = queue.claim_task(assigned_run_id=run_id, can_plan=False)
        durations.append(time.perf_counter() - start_time)
        queue.record_evaluation(lease, result)
    return 1000 * statistics.median(durations[WARM_UP_CLAIM_COUNT:])


def measure_claim_latency(server, directory):
    manifest = directory.read_manifest()
    print("finished rows  median ms per claim: from an assigned run, from any run")
    with directory.get_database(manifest) as database:
        registration = WorkerRegistration(database, manifest.uid, SLOTS_PER_WORKER)
        queue = TaskQueue(database, manifest.uid, registration.worker_id)
        inserted_count = 0
        for row_count in FINISHED_ROW_COUNTS:
            execute_sql(
                server,
                INSERT_FINISHED_ROWS,
                first=-row_count,
                last=-inserted_count - 1,
                uid=manifest.uid,
                graph=TEMPLATE_PIPELINE.json,
                run_count=len(manifest.experiment.runs),
            )
            inserted_count = row_count
            execute_sql(server, "UPDATE botpot_evaluations SET status = 'pending' WHERE id > 0")
            # A bulk insert is about 100 times as fast as real trials, so autovacuum falls behind.
            time.sleep(20)
            while execute_sql(server, COUNT_DEAD_ROWS)[0][0] > MAX_DEAD_ROWS:
                time.sleep(2)
            heartbeat = registration.send_heartbeat(
                elapsed_seconds={}, active_tokens=[], target_run_count=SLOTS_PER_WORKER
            )
            run_ids = [progress.run.id for progress in heartbeat.owned_runs]
            assigned_ms = time_claims(
                queue, [run_id for run_id in run_ids if get_step_size(run_id) > 1]
            )
            unassigned_ms = time_claims(queue, [None])
            print(f"{row_count:13,}  {assigned_ms:.2f}, {unassigned_ms:.2f}", flush=True)


def run_ask_and_tell(url, study_name, deadline):
    sampler = optuna.samplers.RandomSampler()
    study = optuna.load_study(study_name=study_name, storage=url, sampler=sampler)
    while time.time() < deadline:
        trial = study.ask()
        study.tell(trial, sum(trial.suggest_float(f"x{index}", 0, 1) for index in range(20)))


def measure_optuna_throughput(server, process_count, seconds):
    """Print and return the trials per second that Optuna's own ask and tell store."""
    url = resolve_url(str(server.directory)).render_as_string(hide_password=False)
    study_names = [optuna.create_study(storage=url).study_name for _ in range(process_count)]
    processes = [
        FORK_CONTEXT.Process(target=run_ask_and_tell, args=(url, name, time.time() + seconds))
        for name in study_names
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    studies = [optuna.load_study(study_name=name, storage=url) for name in study_names]
    rate = sum(len(study.trials) for study in studies) / seconds
    print(f"Optuna's ask and tell, {process_count} processes: {rate:.1f} trials per second")
    return rate


def compare_with_optuna(server, directory, seconds):
    """Print the ratio of botpot's storage throughput to Optuna's, in three runs of `seconds`."""
    config = WorkerConfig(slots=SLOTS_PER_WORKER)
    botpot_rate = measure_throughput(
        server, directory, config, seconds, worker_count=4, mean_seconds=0.0, warm_up_seconds=5
    )
    optuna_rate = max(measure_optuna_throughput(server, count, seconds) for count in (2, 4))
    print(f"ratio: {botpot_rate / optuna_rate:.1f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["workers", "claims", "optuna"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--mean", type=float, default=4.0, help="mean seconds per evaluation")
    parser.add_argument(
        "--per-run", type=int, help="workers per run, as on SLURM; by default all runs are active"
    )
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = Path(temporary_directory)
        root_directory.chmod(0o711)
        server = PrivateServer(root_directory / "db")
        server.start(host="127.0.0.1")
        try:
            directory = create_running_experiment(
                root_directory / "experiment", build_experiment(), str(server.directory)
            )
            if arguments.command == "workers":
                measure_throughput(
                    server,
                    directory,
                    WorkerConfig(slots=SLOTS_PER_WORKER, workers_per_run=arguments.per_run),
                    arguments.seconds,
                    worker_count=64,
                    mean_seconds=arguments.mean,
                    warm_up_seconds=30,
                )
            elif arguments.command == "claims":
                measure_claim_latency(server, directory)
            else:
                compare_with_optuna(server, directory, arguments.seconds / 3)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
