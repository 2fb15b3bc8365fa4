"""A worker's child processes, the tasks that they execute, and their time and memory limits.

This module does not use the database, so the limits are enforced while it is unavailable.
"""

import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from botpot.db.records import EvaluationLease, Lease
from botpot.evaluation.result import EvaluationResult, Status
from botpot.execution.child_process import ChildProcess, wait_for_children
from botpot.execution.messages import ChildConfig, LoadingStatus, Task
from botpot.execution.planner_client import PlannerClient
from botpot.execution.resources import get_usable_memory_bytes
from botpot.storage.experiment_directory import ExperimentDirectory

LIMIT_CHECK_SECONDS = 0.2
"""Interval between checks of the time and memory limits."""
MAX_GAP_SECONDS = 2.0
"""Maximum time that a `Stopwatch` counts between two readings."""
MAX_CACHE_BYTES = 512 * 2**20
"""Maximum capacity of each child process's node cache."""
DEFAULT_MEMORY_FRACTION = 0.8
"""Fraction of the worker's memory that is divided among its slots as their default limits."""
MIN_MEMORY_TO_CACHE_RATIO = 4
"""Minimum ratio of a child process's memory limit to the capacity of its node cache."""


class Stopwatch:
    """A timer that counts at most `MAX_GAP_SECONDS` between two readings.

    A period in which the worker is suspended or blocked therefore adds little time.
    """

    def __init__(self) -> None:
        self._seconds, self._last_read_at = 0.0, time.monotonic()

    def read_seconds(self) -> float:
        """Return the seconds counted since the stopwatch was created."""
        now = time.monotonic()
        self._seconds += min(now - self._last_read_at, MAX_GAP_SECONDS)
        self._last_read_at = now
        return self._seconds


@dataclass(frozen=True)
class ChildExit:
    """A substitute for the response of a child process that exited during its task."""

    exit_code: int


@dataclass
class ActiveTask:
    """A task that has been sent to a child process, and whose result is not yet recorded."""

    lease: Lease
    child: ChildProcess
    is_loading: bool = False
    response: Any = None
    """None until the task ends. Then the child's response, a `ChildExit` or a limit violation."""
    elapsed_seconds: float = 0.0
    """Wall time since the task started, or since the child finished loading data for it."""
    _stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def update_elapsed(self) -> None:
        """Update `elapsed_seconds`, which restarts from 0 while the child is loading data."""
        if self.is_loading:
            self._stopwatch = Stopwatch()
        self.elapsed_seconds = self._stopwatch.read_seconds()

    def make_failure_result(self, status: Status, error: str) -> EvaluationResult:
        """Return the result of a terminated evaluation, with its wall time as its CPU time."""
        seconds = self.elapsed_seconds
        return EvaluationResult(status=status, error=error, seconds=seconds, cost=seconds)


@dataclass
class WorkerSlot:
    """Capacity for one task at a time, which runs in `child` or in the shared planner process."""

    child: ChildProcess
    assigned_run_id: int | None = None
    """The run whose evaluations the slot claims first."""
    last_run_id: int | None = None
    """The run that the slot last evaluated or planned for."""
    task: ActiveTask | None = None

    def start_task(self, lease: Lease, child: ChildProcess, task: Task) -> None:
        """Send `task` to `child`, and mark the slot as busy."""
        child.send(task)
        self.task = ActiveTask(lease, child)


class ProcessPool:
    """A worker's slots and planner. Each process starts when it is sent its first task."""

    def __init__(self, directory: ExperimentDirectory, worker_id: int, slot_count: int) -> None:
        memory_bytes = DEFAULT_MEMORY_FRACTION * get_usable_memory_bytes()
        self._default_memory_limit = int(memory_bytes / slot_count)
        limits = [config.memory_limit for config in directory.read_manifest().experiment.datasets]
        min_memory_limit = min(limit or self._default_memory_limit for limit in limits)
        directory.log_directory.mkdir(exist_ok=True)
        self.log_file = directory.get_worker_log_file(worker_id, socket.gethostname())
        child_config = ChildConfig(
            directory=directory.path,
            log_file=self.log_file,
            import_paths=[path or str(Path.cwd()) for path in sys.path],
            cache_bytes=min(MAX_CACHE_BYTES, min_memory_limit // MIN_MEMORY_TO_CACHE_RATIO),
        )
        self.slots = [WorkerSlot(ChildProcess(child_config)) for _ in range(slot_count)]
        self.all_slots = [*self.slots, WorkerSlot(ChildProcess(child_config))]
        """`slots` and one extra, which plans and finalizes when other workers share a run."""
        # The planner caches one history per slot, and two more to make evictions rare.
        self.planner = PlannerClient(ChildProcess(child_config), max_runs=slot_count + 2)
        self._next_check_at = 0.0

    @property
    def active_tasks(self) -> list[ActiveTask]:
        """The tasks of all busy slots."""
        return [slot.task for slot in self.all_slots if slot.task]

    @property
    def has_idle_slot(self) -> bool:
        """Whether a slot other than the extra one has no task."""
        return any(slot.task is None for slot in self.slots)

    @property
    def can_plan(self) -> bool:
        """Whether the planner process has no task."""
        return all(task.child is not self.planner.child for task in self.active_tasks)

    def get_longest_running_seconds(self, run_id: int) -> float:
        """Return the elapsed time of the run's oldest evaluation in this pool, or 0 if none."""
        longest_seconds = 0.0
        for task in self.active_tasks:
            if isinstance(task.lease, EvaluationLease) and task.lease.run_id == run_id:
                longest_seconds = max(longest_seconds, task.elapsed_seconds)
        return longest_seconds

    def poll_children(self, timeout: float) -> None:
        """Receive the children's messages, and enforce the limits if a check is due.

        Block for at most ``min(timeout, LIMIT_CHECK_SECONDS)`` seconds. Each task that has ended
        gets its `response`.
        """
        running_tasks = {task.child: task for task in self.active_tasks if task.response is None}
        ready = wait_for_children(list(running_tasks), max(0.0, min(LIMIT_CHECK_SECONDS, timeout)))
        for task in running_tasks.values():
            task.update_elapsed()
        for child in ready:
            self._receive_message(running_tasks[child])
        if time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + LIMIT_CHECK_SECONDS
            for task in running_tasks.values():
                if task.response is None and task.elapsed_seconds >= LIMIT_CHECK_SECONDS:
                    self._enforce_limits(task)

    def kill_task(self, task: ActiveTask) -> int:
        """Kill the child process that is executing `task`, and return its exit code."""
        if task.child is self.planner.child:
            self.planner.clear_cache()
        return task.child.kill()

    def kill_children(self) -> None:
        """Kill the planner process and the process of every slot."""
        for child in (self.planner.child, *(slot.child for slot in self.all_slots)):
            child.kill()

    def _receive_message(self, task: ActiveTask) -> None:
        try:
            message = task.child.receive()
        except EOFError, OSError:
            message = ChildExit(self.kill_task(task))
        if isinstance(message, LoadingStatus):
            task.is_loading = not message.done
        else:
            task.response = message

    def _enforce_limits(self, task: ActiveTask) -> None:
        """Kill an evaluation that exceeds its time or memory limit. Other tasks have no limits."""
        if not isinstance(lease := task.lease, EvaluationLease):
            return
        memory_limit = lease.memory_limit or self._default_memory_limit
        if task.elapsed_seconds > lease.timeout:
            error = f"exceeded the time limit of {lease.timeout:g} s"
            task.response = task.make_failure_result("timeout", error)
        elif task.child.get_memory_bytes() > memory_limit:
            error = f"exceeded the memory limit of {memory_limit / 1e9:.2g} GB"
            task.response = task.make_failure_result("memory", error)
        else:
            return
        self.kill_task(task)
