"""The worker's supervisor, which claims tasks, sends them to child processes and records results.

The supervisor has one database connection and imports no numeric library. It has a slot for each
CPU, and each slot has a child process that can be killed.

A run's *owner* is the one worker that plans it, counts its wall time and closes it. An *assigned
run* is the run whose evaluations a worker or a slot claims first.
"""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from botpot.db.connection import Database
from botpot.db.heartbeat import DEFAULT_LEASE_SECONDS, Heartbeat, WorkerRegistration
from botpot.db.queries import read_steps_and_trials
from botpot.db.queue import TaskQueue
from botpot.db.records import EvaluationLease, Lease, PlannedStep, Progress, RunLease
from botpot.evaluation.result import FAILURE_STATUSES, EvaluationResult
from botpot.exceptions import (
    BotpotError,
    DatabaseUnavailableError,
    SearchError,
    describe_error,
    sanitize_text,
)
from botpot.execution import budget
from botpot.execution.child_process import describe_exit
from botpot.execution.messages import (
    EvaluationTask,
    FinalizationTask,
    PlanningTask,
    RunFinalized,
    TaskFailure,
    WaitingForTrials,
)
from botpot.execution.process_pool import ActiveTask, ChildExit, ProcessPool, Stopwatch, WorkerSlot
from botpot.execution.resources import get_slurm_job_id
from botpot.search.records import Finished
from botpot.storage.experiment_directory import ExperimentDirectory

HEARTBEAT_SECONDS = 2.0
"""Default interval between a worker's heartbeats."""
MAX_HEARTBEATS_PER_SECOND = 10
"""Target for the combined rate of all workers. With many workers, the interval is lengthened."""
MIN_BUDGET_CHECK_SECONDS = 0.1
"""Minimum interval between checks of a run's budget, which become frequent as it runs out."""
MIN_POLL_SECONDS = 0.05
"""Delay before an idle worker first polls again for a task or an unowned run."""
MAX_POLL_SECONDS = 1.0
"""Maximum interval at which an idle worker polls for tasks that other workers create."""
MAX_CONSECUTIVE_CRASHES = 3
"""Number of consecutive child exits during planning or finalization at which a run fails."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The settings of one worker."""

    slots: int
    """The number of evaluations to execute concurrently."""
    workers_per_run: int | None = None
    """The number of workers to assign to each run.

    With None, the worker serves the whole experiment. It assigns a different run to each slot, and
    continues until every run has ended, even if other workers could do the remaining work.
    """
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    """The time without a heartbeat after which other workers release this worker's tasks."""


class ExitReason(StrEnum):
    """A worker's exit reasons other than signals and errors. The database stores the values."""

    ALL_RUNS_ENDED = "every run has ended"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    REDUNDANT = "the other workers are enough for what is left"


class StopError(Exception):
    """Raised to make a worker exit normally. The message is the exit reason."""


class Worker:
    """The supervisor of one worker. Constructing it registers the worker in the database.

    `check_stop` is called between transactions, and stops the worker by raising `StopError`.
    """

    def __init__(
        self,
        directory: ExperimentDirectory,
        database: Database,
        config: WorkerConfig,
        check_stop: Callable[[], None],
    ) -> None:
        manifest = directory.read_manifest()
        self._database, self._config, self._check_stop = database, config, check_stop
        self._has_wall_budget = manifest.experiment.budget.time is not None
        self._registration = WorkerRegistration(
            database,
            manifest.uid,
            config.slots,
            lease_seconds=config.lease_seconds,
            workers_per_run=config.workers_per_run,
            job_id=get_slurm_job_id(),
        )
        self._queue = TaskQueue(database, manifest.uid, self._registration.worker_id)
        self._pool = ProcessPool(directory, self._registration.worker_id, config.slots)
        database.sleep = self._wait_for_retry
        database.idle_timeout_seconds = config.lease_seconds / 4
        self._heartbeat: Heartbeat | None = None
        """The result of the latest heartbeat."""
        self._stopwatch = Stopwatch()
        self._synced_at: dict[int, float] = {}
        """For each owned run's ID, the stopwatch reading up to which its wall time is stored."""
        self._exit_codes: defaultdict[int, list[int]] = defaultdict(list)
        """By run ID, the exit codes of planning and finalization attempts since the last step."""
        self._next_heartbeat_at = self._next_poll_at = self._last_claim_at = 0.0
        self.task_count = 0
        """The number of tasks that have ended, including those that failed."""

    def run(self, *, start_time: float, on_heartbeat: Callable[[list[Progress]], None]) -> str:
        """Execute tasks until the worker must exit, and return the exit reason.

        The wall time of the first owned runs is counted from `start_time`, a `time.monotonic`
        value, or from the first heartbeat if it is 0. `on_heartbeat` is called after each heartbeat
        with the progress of the owned runs.
        """
        reason: str = ExitReason.INTERRUPTED.value
        try:
            while True:
                self._check_stop()
                # The stopwatch discards long gaps between readings, so every iteration reads it.
                self._stopwatch.read_seconds()
                if time.monotonic() >= self._next_heartbeat_at:
                    on_heartbeat(self._send_heartbeat(start_time).owned_runs)
                    start_time = 0.0
                if time.monotonic() >= self._next_poll_at:
                    self._claim_tasks()
                if all(task.response is None for task in self._pool.active_tasks):
                    deadline = min(self._next_heartbeat_at, self._next_poll_at)
                    self._pool.poll_children(deadline - time.monotonic())
                self._record_responses()
        except StopError as stop:
            return (reason := str(stop))
        except Exception as error:
            is_expected = isinstance(error, BotpotError)
            reason = sanitize_text(str(error)) if is_expected else describe_error(error)
            raise
        finally:
            self._pool.kill_children()
            # There is no need to retry an unavailable database, because the leases will expire.
            with suppress(DatabaseUnavailableError, StopError):
                self._database.retry_timeout_seconds = 0
                self._registration.unregister_worker(self._pop_elapsed_seconds(), reason)

    def _wait_for_retry(self, seconds: float) -> None:
        """Wait between database retries, while enforcing limits and collecting responses."""
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._check_stop()
            self._pool.poll_children(remaining_seconds)

    def _pop_elapsed_seconds(self) -> dict[int, float]:
        """Return the unstored wall time of each owned run by ID, and mark it as stored."""
        now, previous = self._stopwatch.read_seconds(), self._synced_at
        self._synced_at = dict.fromkeys(previous, now)
        return {run_id: now - synced_at for run_id, synced_at in previous.items()}

    def _get_target_run_count(self) -> int:
        """Return the number of owned runs up to which the worker should take unowned ones."""
        if self._config.workers_per_run is None:
            return self._config.slots
        # Under a wall-time budget, an additional run would spend its time with few CPUs.
        can_start_run = self._pool.has_idle_slot and self._pool.can_plan
        if self._has_wall_budget or self._heartbeat is None or not can_start_run:
            return 0
        return min(self._config.slots, len(self._heartbeat.owned_runs) + 1)

    def _send_heartbeat(self, start_time: float) -> Heartbeat:
        """Renew the leases, kill tasks whose lease is lost, and close runs whose budget is spent.

        Raise `StopError` if the worker has been cancelled or is no longer needed.
        """
        self._heartbeat = heartbeat = self._registration.send_heartbeat(
            elapsed_seconds=self._pop_elapsed_seconds(),
            active_tokens=[task.lease.token for task in self._pool.active_tasks],
            target_run_count=self._get_target_run_count(),
            has_idle_slot=self._pool.has_idle_slot,
        )
        if heartbeat is None:
            raise StopError(ExitReason.CANCELLED)
        if not heartbeat.has_open_runs:
            raise StopError(ExitReason.ALL_RUNS_ENDED)
        if heartbeat.is_redundant and self._config.workers_per_run:
            raise StopError(ExitReason.REDUNDANT)

        now = time.monotonic()
        owned_since = self._stopwatch.read_seconds() - (now - start_time if start_time else 0)
        owned_runs = heartbeat.owned_runs
        run_ids = [progress.run.id for progress in owned_runs]
        self._synced_at = {run_id: self._synced_at.get(run_id, owned_since) for run_id in run_ids}
        self._assign_runs_to_slots(heartbeat)
        for slot in self._pool.all_slots:
            if slot.task and slot.task.lease.token not in heartbeat.lease_tokens:
                self._pool.kill_task(slot.task)
                slot.task = None
        interval = max(HEARTBEAT_SECONDS, heartbeat.worker_count / MAX_HEARTBEATS_PER_SECOND)
        delays = [self._enforce_budget(p) for p in owned_runs if p.run.state == "searching"]
        self._next_heartbeat_at = now + min(interval, self._config.lease_seconds / 4, *delays)
        self._next_poll_at = 0.0
        return heartbeat

    def _assign_runs_to_slots(self, heartbeat: Heartbeat) -> None:
        """Give every slot the worker's assigned run if it has one, or else a distinct owned run."""
        assigned_ids = {slot.assigned_run_id for slot in self._pool.slots}
        unassigned_ids = [run_id for run_id in self._synced_at if run_id not in assigned_ids]
        for slot in self._pool.slots:
            if heartbeat.assigned_run_id:
                slot.assigned_run_id = heartbeat.assigned_run_id
            elif slot.assigned_run_id not in self._synced_at:
                slot.assigned_run_id = unassigned_ids.pop(0) if unassigned_ids else None

    def _enforce_budget(self, progress: Progress) -> float:
        """Close the run if it must stop, and return the seconds until the next check is due."""
        progress, run = self._update_wall_time(progress), progress.run
        running_seconds = self._pool.get_longest_running_seconds(run.id)
        if reason := budget.get_stop_reason(progress, running_seconds):
            self._queue.close_run(run, reason)
            return 0.0
        slot_count = self._count_slots(run.id)
        remaining_seconds = budget.get_remaining_seconds(progress, slot_count, running_seconds)
        return max(remaining_seconds / 3, MIN_BUDGET_CHECK_SECONDS)

    def _count_slots(self, run_id: int) -> int:
        """Return the slot count of all workers on the assigned run, or else of this worker."""
        if self._heartbeat and self._heartbeat.assigned_run_id == run_id:
            return self._heartbeat.assigned_slot_count
        return self._config.slots

    def _update_wall_time(self, progress: Progress) -> Progress:
        """Return a copy of `progress` that includes the wall time since the last heartbeat."""
        now, run = self._stopwatch.read_seconds(), progress.run
        elapsed = now - self._synced_at.get(run.id, now)
        return replace(progress, run=replace(run, wall_seconds=run.wall_seconds + elapsed))

    def _claim_tasks(self) -> None:
        """Claim and start a task for each idle slot, until no task is available."""
        self._next_poll_at = math.inf
        # If other workers share the run, the extra slot plans it while every regular slot is busy.
        # They would otherwise be idle until one of this worker's evaluations ended.
        is_owner = self._heartbeat and self._heartbeat.owned_runs
        total_slot_count = self._heartbeat.assigned_slot_count if self._heartbeat else 0
        is_shared = is_owner and total_slot_count > self._config.slots
        for index, slot in enumerate(self._pool.all_slots if is_shared else self._pool.slots):
            if slot.task:
                continue
            lease = self._queue.claim_task(
                assigned_run_id=slot.assigned_run_id,
                last_run_id=slot.last_run_id,
                slot_index=index,
                slot_count=self._config.slots,
                can_plan=self._pool.can_plan,
                can_evaluate=index < self._config.slots,
                plan_first=self._has_wall_budget and self._pool.can_plan,
            )
            if lease is None:
                self._schedule_next_claim()
                return
            self._last_claim_at = time.monotonic()
            self._start_task(slot, lease)

    def _schedule_next_claim(self) -> None:
        """After a claim finds no task, schedule a heartbeat to take an unowned run, or a poll."""
        now, heartbeat = time.monotonic(), self._heartbeat
        if heartbeat is None:
            return
        if heartbeat.has_unowned_runs and self._get_target_run_count() > len(heartbeat.owned_runs):
            self._next_heartbeat_at = min(self._next_heartbeat_at, now + MIN_POLL_SECONDS)
        elif heartbeat.worker_count > 1:
            # Polling is needed only for tasks that other workers create. It backs off while idle.
            idle_seconds = now - self._last_claim_at
            self._next_poll_at = now + min(MAX_POLL_SECONDS, MIN_POLL_SECONDS + idle_seconds / 4)

    def _start_task(self, slot: WorkerSlot, lease: Lease) -> None:
        if isinstance(lease, EvaluationLease):
            slot.last_run_id = lease.run_id
            slot.start_task(lease, slot.child, EvaluationTask(lease))
        elif lease.run.state == "finishing":
            steps, trials = self._database.execute_read(
                lambda connection: read_steps_and_trials(connection, lease.run.id)
            )
            run = self._update_wall_time(Progress(lease.run, lease.run.published)).run
            task = FinalizationTask(run=run, steps=steps, trials=trials)
            slot.start_task(lease, slot.child, task)
        else:
            self._start_planning(slot, lease)

    def _start_planning(self, slot: WorkerSlot, lease: RunLease) -> None:
        """Send the leased run to the planner process, or close the run if it must stop."""
        run, planner = lease.run, self._pool.planner
        update = planner.read_update(self._database, run)
        progress = self._update_wall_time(update.progress)
        if reason := budget.get_stop_reason(progress):
            self._queue.close_run(run, reason, lease)
            self._next_heartbeat_at = 0.0
            return
        task = PlanningTask(
            run=run,
            steps=update.steps,
            trials=update.trials,
            cached_run_ids=planner.mark_sent(update),
            budget_state=budget.get_budget_state(progress, self._count_slots(run.id)),
            # SIGKILL has an external cause. Any other exit was most likely caused by a smoke test.
            use_smoke_tests=all(code == -signal.SIGKILL for code in self._exit_codes[run.id]),
        )
        slot.last_run_id = run.id
        slot.start_task(lease, planner.child, task)

    def _record_responses(self) -> None:
        """Record the response of each task that has ended, and free its slot."""
        for slot in self._pool.all_slots:
            if slot.task and slot.task.response is not None:
                self._record_response(slot.task, slot.task.response)
                slot.task, self._next_poll_at = None, 0.0
                self.task_count += 1

    def _record_response(self, task: ActiveTask, response: Any) -> None:
        """Store `response` in the database. Unless it is routine, make a heartbeat due at once."""
        match task.lease, response:
            case EvaluationLease() as lease, EvaluationResult() as evaluation:
                self._queue.record_evaluation(lease, evaluation)
                # Until a run has a completed trial, any failure can reach `MAX_INITIAL_FAILURES`.
                owned_runs = self._heartbeat.owned_runs if self._heartbeat else []
                lacks_loss = any(progress.statistics.best_loss is None for progress in owned_runs)
                if not (lacks_loss and evaluation.status in FAILURE_STATUSES):
                    return
            case RunLease() as lease, PlannedStep() as planned_step:
                self._exit_codes.pop(lease.run.id, None)
                self._queue.record_step(lease, planned_step)
                return
            case RunLease() as lease, WaitingForTrials():
                self._queue.defer_planning(lease)
            case RunLease() as lease, Finished(reason):
                self._queue.close_run(lease.run, reason, lease)
            case RunLease() as lease, RunFinalized(result, optuna_trials):
                self._queue.record_run_result(lease, result, optuna_trials)
            case RunLease() as lease, TaskFailure(error) if not task.is_loading:
                self._fail_run(lease, error)
            case _, TaskFailure(error):
                # A failure to load data or to store artifacts is specific to this machine, so the
                # worker exits and the run continues elsewhere.
                log_file = self._pool.log_file
                raise SearchError(f"this worker cannot execute tasks: {error}; see {log_file}")
            case _, ChildExit(exit_code):
                self._record_child_exit(task, exit_code)
        self._next_heartbeat_at = 0.0

    def _record_child_exit(self, task: ActiveTask, exit_code: int) -> None:
        """Release `task` for another attempt, or record it as failed."""
        lease, cause = task.lease, describe_exit(exit_code)
        if isinstance(lease, RunLease):
            self._exit_codes[lease.run.id].append(exit_code)
            if len(self._exit_codes[lease.run.id]) >= MAX_CONSECUTIVE_CRASHES:
                self._fail_run(lease, f"its process was {cause}")
            else:
                self._queue.release_task(lease)
        elif exit_code == -signal.SIGKILL or task.is_loading:
            # SIGKILL has an external cause, and loading does not depend on the pipeline.
            self._queue.release_task(lease, failure_reason=cause)
        else:
            self._queue.record_evaluation(lease, task.make_failure_result("crashed", cause))

    def _fail_run(self, lease: RunLease, error: str) -> None:
        phase = "finishing" if lease.run.state == "finishing" else "planning"
        reason = f"{phase} failed: {error}; see {self._pool.log_file}"
        self._queue.record_run_result(lease, {"state": "failed", "reason": reason})
