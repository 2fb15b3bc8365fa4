"""Tests of task claims, leases and heartbeats, each run on SQLite and on PostgreSQL."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import support
import toys
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from botpot.db import migrations, schema
from botpot.db.heartbeat import WorkerRegistration, cancel_workers
from botpot.db.queries import read_progress, read_trials
from botpot.db.queue import TaskQueue
from botpot.db.records import EvaluationLease, PlannedStep, RunLease
from botpot.evaluation.result import EvaluationResult
from botpot.exceptions import InputError, describe_error
from botpot.pipelines.graph import Node, Pipeline
from botpot.search.history import History
from botpot.search.records import BudgetState, Proposal, Step
from botpot.storage.run_tables import build_population_frame

pytestmark = pytest.mark.usefixtures("database_backend")


class ManualWorker:
    """A worker without a main loop, whose database operations a test calls one at a time."""

    def __init__(self, database, uid, slot_count=1, **options):
        self.database, self.uid = database, uid
        self.registration = WorkerRegistration(database, uid, slot_count, **options)
        self.queue = TaskQueue(database, uid, self.registration.worker_id)

    def send_heartbeat(self, *active_leases, target_run_count=1, elapsed_seconds=None):
        tokens = [lease.token for lease in active_leases]
        return self.registration.send_heartbeat(
            elapsed_seconds=elapsed_seconds or {},
            active_tokens=tokens,
            target_run_count=target_run_count,
        )

    def plan_step(self, *offsets, max_concurrency=5):
        lease = self.queue.claim_task()
        assert isinstance(lease, RunLease)
        self.queue.record_step(lease, make_planned_step(*offsets, max_concurrency=max_concurrency))
        return lease.run

    def complete_evaluation(self, loss=1.0, cost=0.0):
        self.queue.record_evaluation(
            self.queue.claim_task(can_plan=False), make_complete_result(loss, cost)
        )

    def read_trials(self, run):
        return self.database.execute_read(partial(read_trials, run_id=run.id))

    def read_runs(self):
        run_progress = self.database.execute_read(partial(read_progress, experiment=self.uid))
        return [progress.run for progress in run_progress]


def make_planned_step(*offsets, max_concurrency=5):
    proposals = [
        Proposal(Pipeline([Node("Mean", {"offset": offset})]), "random") for offset in offsets
    ]
    step = Step(kind="generation", proposals=proposals, max_concurrency=max_concurrency)
    return PlannedStep(step=step, seconds=0.0, publications=[])


def make_complete_result(loss, cost=0.0):
    return EvaluationResult(status="complete", loss=loss, cost=cost)


@pytest.fixture
def create_worker_factory(tmp_path):
    """A function that prepares an experiment and returns a factory of `ManualWorker` objects."""
    with ExitStack() as databases:

        def prepare_experiment(**settings):
            directory = support.prepare_experiment(tmp_path, **settings)
            manifest = directory.read_manifest()
            return lambda **options: ManualWorker(
                databases.enter_context(directory.get_database(manifest)), manifest.uid, **options
            )

        yield prepare_experiment


def test_migrations_match_schema_and_are_idempotent(create_worker_factory):
    def compare_schema(connection):
        options = {
            "include_name": lambda name, object_type, _: (
                object_type != "table" or name in schema.metadata.tables
            )
        }
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), schema.metadata
        )

    database = create_worker_factory()().database
    database.execute_write(migrations.upgrade_schema)
    assert database.execute_read(compare_schema) == []


def test_run_is_planned_only_after_previous_step_finishes(create_worker_factory):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    worker.plan_step(1, 2)
    first_lease, second_lease = worker.queue.claim_task(), worker.queue.claim_task()
    worker.queue.record_evaluation(second_lease, make_complete_result(2.0))
    assert worker.queue.claim_task() is None
    worker.queue.record_evaluation(first_lease, make_complete_result(1.0))
    lease = worker.queue.claim_task()
    assert [trial.loss for trial in worker.read_trials(lease.run)] == [1.0, 2.0]
    assert worker.queue.claim_task() is None


def test_asynchronous_run_is_planned_once_all_trials_have_started(create_worker_factory):
    worker = create_worker_factory(methods=["random"], budget={"time": 100})()
    worker.send_heartbeat()
    run = worker.plan_step(1, 2)
    lease_types = [type(worker.queue.claim_task(assigned_run_id=run.id)) for _ in range(3)]
    assert lease_types == [EvaluationLease, EvaluationLease, RunLease]


def test_concurrent_workers_never_claim_same_task(create_worker_factory):
    create_worker = create_worker_factory(budget={"evaluations": 500})
    owner = create_worker()
    owner.send_heartbeat()
    owner.plan_step(*range(200))

    def claim_all_tasks(_):
        worker = create_worker()
        with worker.database:
            return [lease.id for lease in iter(worker.queue.claim_task, None)]

    with ThreadPoolExecutor(4) as pool:
        claimed_ids = [
            evaluation_id for ids in pool.map(claim_all_tasks, range(4)) for evaluation_id in ids
        ]
    assert len(claimed_ids) == len(set(claimed_ids)) == 200


def test_result_of_expired_lease_is_ignored_and_worker_continues(create_worker_factory):
    create_worker = create_worker_factory()
    suspended, other = create_worker(lease_seconds=0.05), create_worker()
    suspended.send_heartbeat()
    run = suspended.plan_step(1, 2)
    expired_lease = suspended.queue.claim_task()
    time.sleep(0.1)
    other.send_heartbeat()
    new_lease = other.queue.claim_task()
    suspended.queue.record_evaluation(expired_lease, make_complete_result(666.0))
    assert (new_lease.id, other.read_trials(run)[0].status) == (expired_lease.id, "running")
    other.queue.record_evaluation(new_lease, make_complete_result(1.0))
    assert suspended.send_heartbeat(expired_lease).lease_tokens == set()
    suspended.complete_evaluation(2.0)
    assert [trial.loss for trial in other.read_trials(run)] == [1.0, 2.0]


def test_step_and_close_with_expired_lease_are_ignored(create_worker_factory):
    create_worker = create_worker_factory()
    suspended, other = create_worker(lease_seconds=0.05), create_worker()
    suspended.send_heartbeat()
    expired_lease = suspended.queue.claim_task()
    time.sleep(0.1)
    other.send_heartbeat()
    run = other.plan_step(1)
    suspended.queue.record_step(expired_lease, make_planned_step(7, 8))
    suspended.queue.close_run(run, "late", expired_lease)
    assert (len(other.read_trials(run)), other.read_runs()[0].state) == (1, "searching")


def test_lease_claimed_by_already_lost_worker_is_released(create_worker_factory):
    create_worker = create_worker_factory()
    owner, lost_worker = create_worker(), create_worker(lease_seconds=0.05)
    time.sleep(0.1)
    owner.send_heartbeat()
    owner.plan_step(1)
    orphaned_lease = lost_worker.queue.claim_task()
    owner.send_heartbeat()
    assert owner.queue.claim_task().id == orphaned_lease.id


def test_recording_step_is_idempotent(create_worker_factory):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    lease = worker.queue.claim_task()
    for _ in range(2):
        worker.queue.record_step(lease, make_planned_step(1, 2))
    assert len(worker.read_trials(lease.run)) == 2


def test_evaluation_crashes_after_three_lost_leases_excluding_voluntary_releases(
    create_worker_factory,
):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    run = worker.plan_step(1)
    for failure_reason in (None, "a", None, "b", None, "c"):
        assert worker.read_trials(run)[0].status == "pending"
        worker.queue.release_task(worker.queue.claim_task(), failure_reason=failure_reason)
    [trial] = worker.read_trials(run)
    assert (trial.status, trial.error) == ("crashed", "gave up after 3 attempts: c")
    assert isinstance(worker.queue.claim_task(), RunLease)


def test_heartbeat_releases_lease_missing_from_active_tokens(create_worker_factory):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    run = worker.plan_step(1)
    worker.queue.claim_task()
    worker.send_heartbeat()
    assert worker.read_trials(run)[0].status == "pending"


def test_closing_run_deletes_unfinished_trials_but_keeps_shared_evaluations(create_worker_factory):
    worker = create_worker_factory(methods=["tpot-base", "random"])()
    worker.send_heartbeat(target_run_count=2)
    first_run, second_run = worker.plan_step(1, 2, 3), worker.plan_step(2)
    exclusive_lease, shared_lease, finished_lease = (worker.queue.claim_task() for _ in range(3))
    worker.queue.record_evaluation(finished_lease, make_complete_result(3.0))
    worker.queue.close_run(first_run, "time is up")
    assert [(trial.number, trial.loss) for trial in worker.read_trials(first_run)] == [(0, 3.0)]
    heartbeat = worker.send_heartbeat(exclusive_lease, shared_lease, target_run_count=2)
    assert heartbeat.lease_tokens == {shared_lease.token}
    worker.queue.record_evaluation(shared_lease, make_complete_result(2.0))
    assert [trial.loss for trial in worker.read_trials(second_run)] == [2.0]


def test_trials_beyond_cpu_budget_are_discarded(create_worker_factory):
    worker = create_worker_factory(budget={"cpu_time": 10})()
    worker.send_heartbeat()
    run = worker.plan_step(1, 2, 3)
    for loss in (3.0, 2.0, 1.0):
        worker.complete_evaluation(loss, cost=6.0)
    worker.queue.close_run(run, "time is up")
    assert [trial.loss for trial in worker.read_trials(run)] == [3.0, 2.0]


def test_parents_dropped_by_planning_time_are_omitted_from_the_population(create_worker_factory):
    worker = create_worker_factory(budget={"cpu_time": 10})()
    worker.send_heartbeat()
    run = worker.plan_step(1, 2)
    for loss in (2.0, 1.0):
        worker.complete_evaluation(loss, cost=4.0)
    parent_keys = [trial.key for trial in worker.read_trials(run)]
    step = replace(make_planned_step(3).step, population=parent_keys)
    planned_step = PlannedStep(step=step, seconds=7.0, publications=[])
    worker.queue.record_step(worker.queue.claim_task(), planned_step)
    worker.queue.close_run(run, "time is up")

    steps, [retained_trial] = [make_planned_step(1, 2).step, step], worker.read_trials(run)
    assert build_population_frame(steps, [retained_trial]).to_numpy().tolist() == [[1, 0]]
    history = History(toys.FAST_SPACE, BudgetState(unit="cpu_time", total=20, spent=11))
    history.steps += steps
    history.add_trials([retained_trial])
    assert history.get_last_generation() == [retained_trial]


def test_slot_claims_from_assigned_run_before_other_runs(create_worker_factory):
    worker = create_worker_factory(seeds=2)()
    worker.send_heartbeat(target_run_count=2)
    older_run, assigned_run = worker.plan_step(1), worker.plan_step(1)
    run_ids = [worker.queue.claim_task(assigned_run_id=assigned_run.id).run_id for _ in range(2)]
    assert run_ids == [assigned_run.id, older_run.id]


def test_workers_are_distributed_across_runs_and_take_ownership_of_assigned_run(
    create_worker_factory,
):
    create_worker = create_worker_factory(seeds=2)
    first_worker = create_worker(workers_per_run=2)
    run_ids = [
        progress.run.id for progress in first_worker.send_heartbeat(target_run_count=2).owned_runs
    ]
    heartbeats = [
        create_worker(workers_per_run=2).send_heartbeat(target_run_count=0) for _ in range(4)
    ]
    assigned_run_ids = [heartbeat.assigned_run_id for heartbeat in heartbeats]
    assert assigned_run_ids == [run_ids[0], run_ids[1], run_ids[1], None]
    assert [len(heartbeat.owned_runs) for heartbeat in heartbeats] == [0, 1, 0, 0]
    owned_runs = first_worker.send_heartbeat(target_run_count=0).owned_runs
    assert [progress.run.id for progress in owned_runs] == run_ids[:1]


def test_worker_is_redundant_only_if_live_workers_have_enough_slots(create_worker_factory):
    create_worker = create_worker_factory()
    owner = create_worker(slot_count=2, workers_per_run=2)
    other = create_worker(slot_count=2, workers_per_run=2)

    def check_redundancy(*, is_owner_alive=True):
        other.send_heartbeat(target_run_count=0)
        time.sleep(0.01)
        if is_owner_alive:
            owner.send_heartbeat()
        return other.send_heartbeat(target_run_count=0).is_redundant

    owner.send_heartbeat()
    owner.plan_step(1, max_concurrency=2)
    assert not check_redundancy(is_owner_alive=False)
    assert check_redundancy()
    owner.complete_evaluation()
    owner.plan_step(2, max_concurrency=3)
    assert not check_redundancy()


def test_only_run_owner_adds_wall_time(create_worker_factory):
    create_worker = create_worker_factory()
    owner, other = create_worker(), create_worker()
    run = owner.send_heartbeat().owned_runs[0].run
    other.send_heartbeat(elapsed_seconds={run.id: 100.0})
    owner.registration.unregister_worker({run.id: 2.0}, "done")
    assert other.send_heartbeat().owned_runs[0].run.wall_seconds == 2.0


def test_cancellation_releases_leases_and_stops_workers(create_worker_factory):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    run = worker.plan_step(1)
    lease = worker.queue.claim_task()
    worker.database.execute_write(partial(cancel_workers, uid=worker.uid))
    assert (worker.read_trials(run)[0].status, worker.send_heartbeat(lease)) == ("pending", None)


def test_leases_use_database_clock(create_worker_factory, monkeypatch):
    create_worker = create_worker_factory()
    owner = create_worker()
    owner.send_heartbeat()
    run, real_time = owner.plan_step(1), time.time
    owner.queue.claim_task()
    monkeypatch.setattr(time, "time", lambda: real_time() + 86400)
    assert create_worker().send_heartbeat().owned_runs == []
    assert owner.read_trials(run)[0].started_at == pytest.approx(real_time(), abs=30)


def test_second_host_is_rejected_only_on_sqlite(create_worker_factory, monkeypatch):
    create_worker = create_worker_factory()
    first_worker = create_worker()
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    if first_worker.database.is_sqlite:
        with pytest.raises(InputError, match="botpot db start"):
            create_worker()
    else:
        assert create_worker().send_heartbeat().worker_count == 2


def test_error_with_undecodable_file_name_is_stored(create_worker_factory):
    worker = create_worker_factory()()
    worker.send_heartbeat()
    run, error = worker.plan_step(1), describe_error(ValueError(os.fsdecode(b"caf\xe9\0")))
    worker.queue.record_evaluation(
        worker.queue.claim_task(), EvaluationResult(status="failed", error=error)
    )
    assert worker.read_trials(run)[0].error == r"ValueError: caf\udce9"


def test_runs_share_evaluation_of_identical_pipeline(create_worker_factory):
    worker = create_worker_factory(methods=["tpot-base", "random"])()
    worker.send_heartbeat(target_run_count=2)
    runs = worker.plan_step(1, 2), worker.plan_step(2, 3)
    for loss in (1.0, 2.0, 3.0):
        worker.complete_evaluation(loss)
    assert [[trial.loss for trial in worker.read_trials(run)] for run in runs] == [[1, 2], [2, 3]]
    count_query = select(func.count()).where(schema.evaluations.c.experiment == worker.uid)
    assert worker.database.execute_read(lambda connection: connection.scalar(count_query)) == 3
