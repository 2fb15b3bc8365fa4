"""Worker registration, heartbeats, run ownership and the detection of dead workers.

A run's *owner* (``runs.keeper_id``) is the one worker that plans it, measures its wall time and
closes it, which ends its search and deletes its unfinished trials. A worker's *assigned run*
(``workers.home_id``) is the run whose evaluations it claims first. Several workers can be assigned
to one run, and a worker can own several runs.
"""

import os
import socket
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import Connection, Double, Integer, bindparam, exists, func, or_, select, union_all

from botpot.db import sqlite_file
from botpot.db.connection import Database, Now, ServerStartTime, acquire_lock, write_transaction
from botpot.db.queries import build_exists, read_progress, read_workers
from botpot.db.queue import release_leases
from botpot.db.records import OPEN_STATES, Progress
from botpot.db.schema import evaluations, runs, workers

DEFAULT_LEASE_SECONDS = 60.0
"""How long a worker's leases stay valid after its last heartbeat."""

_worker = workers.c
_self_id = bindparam("worker", type_=Integer)
_is_open_run = (runs.c.experiment == bindparam("uid"), runs.c.state.in_(OPEN_STATES))
_is_live_worker = (_worker.experiment == bindparam("uid"), _worker.state == "alive")
_UPDATE_SELF = workers.update().where(_worker.id == _self_id, _worker.state != "cancelled")

_mark_alive = _UPDATE_SELF.values(state="alive", reason=None, seen_at=Now())
_RENEW_LEASES = _mark_alive.returning(_worker.seen_at, _worker.home_id)
_ADD_WALL_TIME = (
    runs.update()
    .where(runs.c.id == bindparam("run"), runs.c.keeper_id == _self_id)
    .values(wall_seconds=runs.c.wall_seconds + bindparam("elapsed"))
)
_SELECT_TOKENS = union_all(
    *(select(table.c.token).where(table.c.worker_id == _self_id) for table in (evaluations, runs))
)
# Heartbeats cannot be recorded during downtime, so leases expire no earlier than `lease_seconds`
# after server start-up.
_is_heartbeat_overdue = _worker.seen_at + _worker.lease_seconds < Now()
_is_expired = _is_heartbeat_overdue & (ServerStartTime() + _worker.lease_seconds < Now())
# A worker that resumes after a suspension can claim a task before it detects that it was marked
# as lost, so a worker with leases is checked whatever its state.
_has_leases = or_(
    *(build_exists(select(t.c.id).where(t.c.worker_id == _worker.id)) for t in (runs, evaluations))
)
_SELECT_POSSIBLY_DEAD = select(workers, _is_expired.label("expired")).where(
    _worker.experiment == bindparam("uid"),
    _worker.id != _self_id,
    or_(_worker.state == "alive", _has_leases),
    or_(_is_expired, _worker.pid_space == bindparam("namespace")),
)
_assigned_count = select(func.count()).where(_worker.home_id == runs.c.id, _worker.state == "alive")
_has_capacity = _assigned_count.scalar_subquery() < bindparam("max_workers")
_open_runs = select(runs.c.id).where(*_is_open_run)
_SELECT_ASSIGNABLE_RUN = _open_runs.where(_has_capacity).order_by(runs.c.id).limit(1)
_is_owner_assigned = exists().where(_worker.id == runs.c.keeper_id, _worker.home_id == runs.c.id)
_is_given_run_open = (runs.c.id == bindparam("run"), runs.c.state.in_(OPEN_STATES))
_update_open_run = runs.update().where(*_is_given_run_open)
_OWN_ASSIGNED_RUN = _update_open_run.where(~_is_owner_assigned).values(keeper_id=_self_id)
_unowned_runs = _open_runs.where(runs.c.keeper_id.is_(None))
_LOCK_UNOWNED_RUNS = (
    _unowned_runs.order_by(runs.c.id)
    .limit(bindparam("max_runs"))
    .with_for_update(skip_locked=True, key_share=True)
)
_IS_RUN_OPEN = select(exists().where(*_is_given_run_open))
_live_slot_count = select(func.sum(_worker.slots)).where(*_is_live_worker)
_SELECT_OVERVIEW = select(
    exists().where(*_is_open_run),
    _unowned_runs.exists(),
    select(func.count()).where(*_is_live_worker).scalar_subquery(),
    _live_slot_count.where(_worker.home_id == bindparam("run")).scalar_subquery(),
)
# Another worker's slots count only if it has sent a heartbeat since this worker became idle,
# because it could be the dead worker that this one was started to replace. A worker that owns no
# run counts only if its id is lower, so that of two such workers only the later one exits.
_seen_since_idle = _worker.seen_at > bindparam("idle_since", type_=Double)
_has_precedence = or_(_worker.id < _self_id, exists().where(runs.c.keeper_id == _worker.id))
_other_slot_count = _live_slot_count.where(_seen_since_idle, _has_precedence).scalar_subquery()
# `runs.width` is a run's maximum number of concurrent evaluations.
_required_slot_count = select(func.sum(runs.c.width)).where(*_is_open_run).scalar_subquery()
_has_unseen_owner = exists().where(*_is_open_run, runs.c.keeper_id == _worker.id, ~_seen_since_idle)
_IS_REDUNDANT = select((_other_slot_count >= _required_slot_count) & ~_has_unseen_owner)


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """The state of a worker and its experiment, as returned by a heartbeat."""

    owned_runs: list[Progress]
    assigned_run_id: int | None
    assigned_slot_count: int
    """The total number of slots of the live workers that are assigned to `assigned_run_id`."""
    lease_tokens: set[str]
    """The tokens of the worker's leases that are still valid."""
    worker_count: int
    """The number of live workers in the experiment, including this one."""
    has_open_runs: bool
    has_unowned_runs: bool
    """Whether any open run has no owner."""
    is_redundant: bool
    """Whether the worker is idle and the other workers have enough slots for all open runs.

    Every owner of an open run must also have sent a heartbeat since this worker became idle.
    """


class WorkerRegistration:
    """One worker's row in the `workers` table, which the constructor inserts.

    The worker's leases stay valid as long as it sends heartbeats. Each public method is one write
    transaction, so callers omit its `connection` argument.

    Parameters
    ----------
    uid
        The unique id of the experiment.
    lease_seconds
        How long the worker's leases stay valid after a heartbeat.
    workers_per_run
        If given, the worker is assigned to the first open run that has fewer workers than this.
        Otherwise it has no assigned run.
    job_id
        The worker's SLURM job, if any.
    """

    def __init__(
        self,
        database: Database,
        uid: str,
        slot_count: int,
        *,
        lease_seconds: float = DEFAULT_LEASE_SECONDS,
        workers_per_run: int | None = None,
        job_id: str | None = None,
    ) -> None:
        self.database, self._uid = database, uid
        self._lease_seconds, self._workers_per_run = lease_seconds, workers_per_run
        self._idle_since: float | None = None
        values = {"slots": slot_count, "lease_seconds": lease_seconds, "job": job_id}
        self.worker_id = self._register_worker(values)

    @write_transaction
    def _register_worker(self, connection: Connection, values: dict[str, Any]) -> int:
        host = socket.gethostname()
        if self.database.is_sqlite:
            # Workers that start simultaneously on several hosts can all pass `check_access`.
            hosts = {row.host for row in read_workers(connection, self._uid) if is_alive(row)}
            if other_hosts := hosts - {host}:
                raise sqlite_file.build_in_use_error(min(other_hosts))
        process = {"host": host, "pid": os.getpid(), "pid_space": _get_pid_namespace()}
        insert = workers.insert().values(
            **values, **process, experiment=self._uid, state="alive", joined_at=Now(), seen_at=Now()
        )
        return connection.execute(insert.returning(_worker.id)).scalar_one()

    @write_transaction
    def send_heartbeat(
        self,
        connection: Connection,
        *,
        elapsed_seconds: Mapping[int, float],
        active_tokens: Collection[str],
        target_run_count: int,
        has_idle_slot: bool = True,
    ) -> Heartbeat | None:
        """Renew this worker's leases, release those of dead workers, and take ownership of runs.

        Parameters
        ----------
        elapsed_seconds
            The wall time to add to each owned run, by run id.
        active_tokens
            The tokens of the tasks that the worker is executing. Its other leases are released.
        target_run_count
            The worker takes ownership of unowned runs until it owns this many.
        has_idle_slot
            Whether the worker could start a task now. If so, it also checks the processes of the
            workers in its PID namespace, to detect dead ones before their leases expire.

        Returns
        -------
        Heartbeat or None
            None if the worker has been cancelled.
        """
        identity = {"worker": self.worker_id}
        if (row := connection.execute(_RENEW_LEASES, identity).first()) is None:
            return None
        self._expire_dead_workers(connection, check_processes=has_idle_slot)
        self._add_wall_time(connection, elapsed_seconds)
        tokens = set(connection.scalars(_SELECT_TOKENS, identity))
        if unused_tokens := tokens.difference(active_tokens):
            release_leases(connection, self.worker_id, tokens=unused_tokens, failure_reason=None)
        run_id = self._assign_run(connection, row.home_id) if self._workers_per_run else None
        owned_runs = self._acquire_runs(connection, target_run_count)
        overview = connection.execute(_SELECT_OVERVIEW, {"uid": self._uid, "run": run_id}).one()
        has_open_runs, has_unowned_runs, worker_count, assigned_slot_count = overview
        is_idle = not (owned_runs or active_tokens or has_unowned_runs)
        self._idle_since = (self._idle_since or row.seen_at) if is_idle else None
        parameters = {**identity, "uid": self._uid, "idle_since": self._idle_since}
        return Heartbeat(
            owned_runs=owned_runs,
            assigned_run_id=run_id,
            assigned_slot_count=assigned_slot_count or 0,
            lease_tokens=tokens - unused_tokens,
            worker_count=worker_count,
            has_open_runs=bool(has_open_runs),
            has_unowned_runs=bool(has_unowned_runs),
            is_redundant=bool(self._idle_since and connection.scalar(_IS_REDUNDANT, parameters)),
        )

    @write_transaction
    def unregister_worker(
        self, connection: Connection, elapsed_seconds: Mapping[int, float], reason: str
    ) -> None:
        """Mark the worker as "left", and release its runs and leases without counting them as lost.

        `elapsed_seconds` is the wall time to add to each owned run, by run id.
        """
        parameters = {"worker": self.worker_id, "state": "left", "reason": reason}
        connection.execute(_UPDATE_SELF, parameters)
        self._add_wall_time(connection, elapsed_seconds)
        _release_all(connection, self.worker_id, failure_reason=None)

    def _add_wall_time(self, connection: Connection, elapsed_seconds: Mapping[int, float]) -> None:
        if elapsed_seconds:
            parameters = [
                {"worker": self.worker_id, "run": run_id, "elapsed": seconds}
                for run_id, seconds in elapsed_seconds.items()
            ]
            connection.execute(_ADD_WALL_TIME, parameters)

    def _assign_run(self, connection: Connection, run_id: int | None) -> int | None:
        """Return the assigned run's id, assigning an open run if `run_id` is None or has ended.

        The worker takes ownership of that run, unless another worker assigned to it owns it.
        """
        if not (run_id and connection.scalar(_IS_RUN_OPEN, {"run": run_id})):
            # The lock keeps concurrent assignments from exceeding `workers_per_run`.
            # Its key refers to `workers.home_id`, and must be the same in every version.
            acquire_lock(connection, self._uid, "homes")
            parameters = {"uid": self._uid, "max_workers": self._workers_per_run}
            run_id = connection.scalar(_SELECT_ASSIGNABLE_RUN, parameters)
            connection.execute(_UPDATE_SELF, {"worker": self.worker_id, "home_id": run_id})
        if run_id:
            connection.execute(_OWN_ASSIGNED_RUN, {"worker": self.worker_id, "run": run_id})
        return run_id

    def _acquire_runs(self, connection: Connection, count: int) -> list[Progress]:
        """Take ownership of unowned runs until the worker owns `count`, and return its runs."""
        owned = read_progress(connection, keeper_id=self.worker_id)
        query_args = {"uid": self._uid, "max_runs": count - len(owned)}
        if len(owned) < count and (ids := connection.scalars(_LOCK_UNOWNED_RUNS, query_args).all()):
            update = runs.update().where(runs.c.id.in_(ids))
            connection.execute(update, {"keeper_id": self.worker_id})
            return read_progress(connection, keeper_id=self.worker_id)
        return owned

    def _expire_dead_workers(self, connection: Connection, *, check_processes: bool) -> None:
        """Mark dead workers as "lost", and release their runs and leases.

        A worker is dead if its leases have expired or, with `check_processes`, if it is in this PID
        namespace and its process has exited.
        """
        recovered_at = self.database.recovered_at
        if recovered_at and time.monotonic() - recovered_at < self._lease_seconds:
            return  # The recent outage may have blocked the other workers' heartbeats too.
        namespace = _get_pid_namespace() if check_processes else None
        parameters = {"uid": self._uid, "worker": self.worker_id, "namespace": namespace}
        for row in connection.execute(_SELECT_POSSIBLY_DEAD, parameters).all():
            if not row.expired and _may_be_running(row):
                continue
            # Skip a worker that has sent a heartbeat since `row` was read, or whose row another
            # transaction has locked, for example to expire it.
            query = select(_worker.id).where(_worker.id == row.id, _worker.seen_at == row.seen_at)
            if connection.scalar(query.with_for_update(skip_locked=True, key_share=True)):
                update = workers.update().where(_worker.id == row.id, _worker.state == "alive")
                connection.execute(update, {"state": "lost"})
                _release_all(connection, row.id, failure_reason="its worker was lost")


def cancel_workers(connection: Connection, uid: str) -> None:
    """Cancel an experiment's workers. Their runs and leases are released, not counted as lost.

    Each worker stops at its next heartbeat.
    """
    update = workers.update().where(_worker.experiment == uid, _worker.state.in_(["alive", "lost"]))
    for worker_id in connection.scalars(update.returning(_worker.id), {"state": "cancelled"}).all():
        _release_all(connection, worker_id, failure_reason=None)


def is_alive(worker: Any) -> bool:
    """Return whether `worker`, a row of `read_workers`, is registered and not known to be dead."""
    is_expired = worker.silent_seconds > worker.lease_seconds
    return worker.state == "alive" and not is_expired and _may_be_running(worker)


def _get_pid_namespace() -> str:
    """Return an identifier of this host and PID namespace. Containers can have separate ones."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else ''}"


def _may_be_running(worker: Any) -> bool:
    """Return False only if the worker is in this PID namespace and its process has exited.

    This detects a dead local worker without waiting for its leases to expire.
    """
    try:
        is_remote = worker.pid_space != _get_pid_namespace()
        return is_remote or psutil.Process(worker.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _release_all(connection: Connection, worker_id: int, *, failure_reason: str | None) -> None:
    """End a worker's ownership of runs and all of its leases."""
    connection.execute(runs.update().where(runs.c.keeper_id == worker_id), {"keeper_id": None})
    release_leases(connection, worker_id, failure_reason=failure_reason)
