"""The task queue, through which a worker leases evaluations and runs, and records their results.

No task enqueues a follow-up task, since that would allow race conditions. Instead, an evaluation is
a task while it is pending, and a run is a task when its owner finds it ready to plan or finalize.
Each lease has a new token, and a write with a revoked token has no effect.

SQLite ignores ``FOR UPDATE``, and does not need it because it allows only one write transaction at
a time.

An UPDATE statement also assigns every execution parameter that is named like a column of its table.
Its bind parameters therefore have other names, such as "run" and "lease_token".
"""

import secrets
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Integer, and_, bindparam, case, exists, or_, select

from botpot.db import optuna_export
from botpot.db.connection import (
    Database,
    Now,
    acquire_lock,
    build_insert_or_ignore,
    write_transaction,
)
from botpot.db.queries import IS_UNFINISHED, IS_UNPUBLISHED, build_exists, read_trials
from botpot.db.records import EvaluationLease, Lease, PlannedStep, Publication, Run, RunLease
from botpot.db.schema import IS_PENDING, NO_LEASE, evaluations, runs, steps, trials
from botpot.evaluation.result import UNFINISHED_STATUSES, EvaluationResult
from botpot.pipelines.graph import Pipeline
from botpot.search.records import Proposal

MAX_LOST_LEASES = 3
"""The number of attempts without a result after which an evaluation is recorded as "crashed"."""

_evaluation = evaluations.c
_is_trial_evaluation = trials.c.evaluation_id == _evaluation.id


def _build_evaluation_claim(condition: Any, *order_by: Any) -> Any:
    """Return an UPDATE that leases the first pending evaluation that satisfies `condition`."""
    pending = select(_evaluation.id).where(condition, IS_PENDING)
    next_id = pending.order_by(*order_by, _evaluation.id).limit(1).with_for_update(skip_locked=True)
    update = evaluations.update().where(_evaluation.id == next_id.correlate(None).scalar_subquery())
    columns = (_evaluation[name] for name in EvaluationLease.__dataclass_fields__)
    return update.values(status="running", started_at=Now()).returning(*columns)


def _build_run_claim() -> Any:
    """Return an UPDATE that leases one of the worker's runs that is ready to finalize or plan.

    A run is ready to plan when all of its trials have finished. An asynchronous run with
    ``lead >= 0`` is ready as soon as all but its last `lead` trials have started.
    """
    prefetches = runs.c.asynchronous & (runs.c.lead >= 0)
    status = select(_evaluation.status).where(_is_trial_evaluation).scalar_subquery()
    is_waiting = case((prefetches, status == "pending"), else_=status.in_(UNFINISHED_STATUSES))
    is_required = trials.c.number < runs.c.trials - case((prefetches, runs.c.lead), else_=0)
    blocking = select(trials.c.number).where(IS_UNPUBLISHED, is_required, is_waiting)
    is_blocked = build_exists(blocking.order_by(trials.c.number.desc()))
    can_plan = bindparam("can_plan", type_=Integer) == 1
    is_plannable = and_(runs.c.state == "searching", can_plan, ~is_blocked)
    next_id = (
        select(runs.c.id)
        .where(runs.c.keeper_id == bindparam("worker"), runs.c.token.is_(None))
        .where(or_(runs.c.state == "finishing", is_plannable))
        # The least recently leased run is first, so a run with short steps cannot starve others.
        .order_by(runs.c.started_at.nulls_first(), runs.c.id)
        .limit(1)
        .with_for_update(skip_locked=True, key_share=True)
    )
    update = runs.update().where(runs.c.id == next_id.correlate(None).scalar_subquery())
    return update.values(started_at=Now()).returning(runs)


# The statements that every trial needs are built once, since building one takes longer than
# executing it.
_has_affinity = _evaluation.family % bindparam("slots", type_=Integer) == bindparam("slot")
_is_in_run = _evaluation.run_id == bindparam("run")
_CLAIM_FROM_RUN = _build_evaluation_claim(_is_in_run, _has_affinity.desc())
_CLAIM_OLDEST = _build_evaluation_claim(_evaluation.experiment == bindparam("uid"))
_CLAIM_RUN = _build_run_claim()
_RECORD_EVALUATION = (
    evaluations.update()
    .where(_evaluation.id == bindparam("evaluation"), _evaluation.token == bindparam("lease_token"))
    .values(finished_at=Now(), **NO_LEASE)
)
_UPDATE_RUN = runs.update().where(runs.c.id == bindparam("run"))
_UPDATE_LEASED_RUN = _UPDATE_RUN.where(runs.c.token == bindparam("lease_token"))
_INSERT_STEP, _INSERT_TRIAL = steps.insert(), trials.insert()
_SELECT_EVALUATION_IDS = select(_evaluation.key, _evaluation.owner, _evaluation.id).where(
    *(_evaluation[name] == bindparam(name) for name in ("experiment", "dataset", "seed")),
    _evaluation.key.in_(bindparam("keys", expanding=True)),
)


class TaskQueue:
    """The queue operations of the worker `worker_id` in the experiment `uid`.

    Each public method is one write transaction, so callers omit its `connection` argument.
    """

    def __init__(self, database: Database, uid: str, worker_id: int) -> None:
        self.database = database
        self._uid = uid
        self._worker_id = worker_id

    @write_transaction
    def claim_task(
        self,
        connection: Connection,
        *,
        assigned_run_id: int | None = None,
        last_run_id: int | None = None,
        slot_index: int = 0,
        slot_count: int = 1,
        can_plan: bool = True,
        plan_first: bool = False,
        can_evaluate: bool = True,
    ) -> Lease | None:
        """Lease the available task with the highest priority, or return None if there is none.

        The order of priority is:

        1. an evaluation of the run `assigned_run_id`;
        2. planning or finalizing a run that this worker owns;
        3. an evaluation of the run `last_run_id`, whose data the slot has already loaded;
        4. the oldest pending evaluation of the experiment.

        Parameters
        ----------
        slot_index, slot_count
            The claiming slot, and the worker's number of slots. Within a run, a slot prefers
            evaluations with ``family % slot_count == slot_index``, so pipelines with the same first
            node tend to use the same cache.
        can_plan
            Whether a planning task may be leased. It does not affect finalization tasks.
        plan_first
            Whether to swap priorities 1 and 2. An asynchronous run needs this to be planned before
            its pending evaluations are exhausted.
        can_evaluate
            Whether an evaluation may be leased.
        """
        lease_values = {"worker_id": self._worker_id, "token": secrets.token_hex(8)}

        def claim_evaluation(statement: Any, **parameters: Any) -> Lease | None:
            row = connection.execute(statement, lease_values | parameters).first()
            return EvaluationLease(*row) if row else None

        def claim_from_run(run_id: int | None) -> Lease | None:
            if not run_id:
                return None
            return claim_evaluation(_CLAIM_FROM_RUN, run=run_id, slot=slot_index, slots=slot_count)

        def claim_owned_run() -> Lease | None:
            parameters = {"worker": self._worker_id, "can_plan": int(can_plan)}
            row = connection.execute(_CLAIM_RUN, lease_values | parameters).first()
            return RunLease(Run.from_row(row), row.token) if row else None

        if not can_evaluate:
            return claim_owned_run()
        if plan_first:
            lease = claim_owned_run() or claim_from_run(assigned_run_id)
        else:
            lease = claim_from_run(assigned_run_id) or claim_owned_run()
        if not lease and last_run_id != assigned_run_id:
            lease = claim_from_run(last_run_id)
        return lease or claim_evaluation(_CLAIM_OLDEST, uid=self._uid)

    @write_transaction
    def record_evaluation(
        self, connection: Connection, lease: EvaluationLease, result: EvaluationResult
    ) -> None:
        """Store the result of an evaluation, and end its lease."""
        values = {name: getattr(result, name) for name in EvaluationResult.__dataclass_fields__}
        parameters = {"evaluation": lease.id, "lease_token": lease.token}
        connection.execute(_RECORD_EVALUATION, parameters | values)

    @write_transaction
    def record_step(
        self, connection: Connection, lease: RunLease, planned_step: PlannedStep
    ) -> None:
        """Insert a step and its trials, publish the earlier trials given with it, end the lease."""
        run, step = lease.run, planned_step.step
        changes = _sum_published(run, planned_step.publications)
        changes["cpu_seconds"] += planned_step.seconds
        changes |= {"steps": run.steps + 1, "trials": run.trials + len(step.proposals)}
        changes |= {"width": step.max_concurrency, "lead": step.prefetch_count}
        changes["ensemble_cost"] = planned_step.ensemble_cost
        if not _update_leased_run(connection, lease, changes | NO_LEASE):
            return
        step_key = {"run_id": run.id, "number": run.steps}
        step_values = {"kind": step.kind, "state": step.state, "population": step.population}
        connection.execute(
            _INSERT_STEP, {**step_key, **step_values, "seconds": planned_step.seconds}
        )
        optuna_export.publish_trials(connection, run.study_id, planned_step.publications)
        evaluation_ids = self._enqueue_evaluations(connection, run, step.proposals)
        trial_rows = [
            {"run_id": run.id, "number": number, "step": run.steps}
            | {"source": proposal.source, "evaluation_id": evaluation_ids[proposal.key]}
            for number, proposal in enumerate(step.proposals, run.trials)
        ]
        connection.execute(_INSERT_TRIAL, trial_rows)

    @write_transaction
    def defer_planning(self, connection: Connection, lease: RunLease) -> None:
        """End the lease, and do not plan the run again until all of its trials have finished."""
        _update_leased_run(connection, lease, {"lead": -1} | NO_LEASE)

    @write_transaction
    def close_run(
        self, connection: Connection, run: Run, reason: str, lease: RunLease | None = None
    ) -> None:
        """End a run's search: truncate its trials, revoke any planning lease, mark it "finishing".

        This has no effect if `lease` is stale or, without a lease, if the limits have changed since
        `run` was read, as they do when the budget is raised.
        """
        query = select(runs).where(runs.c.id == run.id).with_for_update(key_share=True)
        row = connection.execute(query).one()
        is_current = row.token == lease.token if lease else Run.from_row(row).limits == run.limits
        if is_current and row.state == "searching":
            changes = {"state": "finishing", "reason": reason, "width": 1, **NO_LEASE}
            trial_count = self._truncate_trials(connection, Run.from_row(row))
            changes |= {"trials": trial_count, "trims": row.trims + 1}
            connection.execute(_UPDATE_RUN, {"run": run.id, **changes})

    @write_transaction
    def record_run_result(
        self,
        connection: Connection,
        lease: RunLease,
        result: Mapping[str, Any],
        publications: Sequence[Publication] = (),
    ) -> None:
        """Store a run's `result`, publish its remaining trials, and end its lease and ownership.

        `result` must have the keys "state" and "reason".
        """
        changes = _sum_published(lease.run, publications) | NO_LEASE | {"keeper_id": None}
        changes |= {"state": result["state"], "reason": result["reason"], "result": result}
        if _update_leased_run(connection, lease, changes):
            optuna_export.publish_trials(connection, lease.run.study_id, publications)

    @write_transaction
    def release_task(
        self, connection: Connection, lease: Lease, *, failure_reason: str | None = None
    ) -> None:
        """Return a task to the queue. See `release_leases` for `failure_reason`."""
        tokens = [lease.token]
        release_leases(connection, self._worker_id, tokens=tokens, failure_reason=failure_reason)

    def _lock_evaluations(self, connection: Connection, run: Run) -> None:
        """Lock the evaluations of the run's dataset and seed until the transaction ends.

        Otherwise one run could delete an evaluation while another adds a trial that refers to it.
        """
        acquire_lock(connection, self._uid, run.name.dataset, run.name.seed)

    def _enqueue_evaluations(
        self, connection: Connection, run: Run, proposals: Sequence[Proposal]
    ) -> dict[str, int]:
        """Insert the evaluations that do not exist yet, and return all ids by proposal key."""
        self._lock_evaluations(connection, run)
        problem = {"experiment": self._uid, "dataset": run.name.dataset, "seed": run.name.seed}
        common = {"run_id": run.id, "status": "pending", **problem}
        common |= {"timeout": run.limits.eval_timeout, "memory_limit": run.limits.memory_limit}
        rows = [
            {
                "key": proposal.key,
                "graph": proposal.pipeline.json,
                "family": _compute_affinity_hash(proposal.pipeline),
                "owner": run.id if proposal.options else 0,
                "terms": proposal.options and asdict(proposal.options),
                **common,
            }
            for proposal in proposals
        ]
        dialect = connection.dialect.name
        insert = build_insert_or_ignore(dialect, evaluations, _evaluation.key, _evaluation.id)
        ids: dict[str, int] = dict(connection.execute(insert, rows).all())
        # The insert returns only new rows, so the ids of existing evaluations need a query.
        if owners := {row["key"]: row["owner"] for row in rows if row["key"] not in ids}:
            existing = connection.execute(_SELECT_EVALUATION_IDS, {"keys": list(owners), **problem})
            ids |= {row.key: row.id for row in existing if row.owner == owners[row.key]}
        return ids

    def _truncate_trials(self, connection: Connection, run: Run) -> int:
        """Delete the trials that did not finish within the budget, and return how many remain.

        The remaining trials are renumbered consecutively. Finished trials beyond the CPU budget
        remain until one has a loss. An unfinished evaluation is deleted with its trial, unless
        another run's trial refers to it.
        """
        self._lock_evaluations(connection, run)
        cpu_budget, retained, orphan_ids = run.limits.cpu_time or float("inf"), run.published, []
        for trial in read_trials(connection, run.id, retained.finished):
            is_this_trial = (trials.c.run_id == run.id, trials.c.number == trial.number)
            is_over_budget = retained.cpu_seconds >= cpu_budget and retained.best_loss is not None
            if is_over_budget or not trial.is_finished:
                delete = trials.delete().where(*is_this_trial).returning(trials.c.evaluation_id)
                orphan_ids.append(connection.scalar(delete))
                continue
            if trial.number != retained.finished:
                update = trials.update().where(*is_this_trial)
                connection.execute(update, {"number": retained.finished})
            retained = retained.with_trials([trial])
        delete_orphans = evaluations.delete().where(_evaluation.id.in_(orphan_ids), IS_UNFINISHED)
        connection.execute(delete_orphans.where(~exists().where(_is_trial_evaluation)))
        return retained.finished


def release_leases(
    connection: Connection,
    worker_id: int,
    *,
    tokens: Collection[str] = (),
    failure_reason: str | None,
) -> None:
    """End a worker's leases, which makes their tasks available again.

    Parameters
    ----------
    tokens
        The leases to end. If empty, all of the worker's leases are ended.
    failure_reason
        Why the attempts ended without a result, or None not to count them. After `MAX_LOST_LEASES`
        counted attempts, an evaluation is recorded as "crashed" with this reason.
    """
    changes: dict[str, Any] = {"status": "pending", **NO_LEASE}
    if failure_reason:
        is_last_attempt = _evaluation.lost_leases + 1 >= MAX_LOST_LEASES
        message = f"gave up after {MAX_LOST_LEASES} attempts: {failure_reason}"
        changes |= {
            "lost_leases": _evaluation.lost_leases + 1,
            "status": case((is_last_attempt, "crashed"), else_="pending"),
            "error": case((is_last_attempt, message)),
            "finished_at": case((is_last_attempt, Now())),
        }
    for table, values in ((runs, NO_LEASE), (evaluations, changes)):
        update = table.update().where(table.c.worker_id == worker_id).values(values)
        connection.execute(update.where(table.c.token.in_(tokens)) if tokens else update)


def _update_leased_run(connection: Connection, lease: RunLease, changes: Mapping[str, Any]) -> bool:
    """Apply `changes` to the run if `lease` is still valid, and return whether it was.

    Under a valid lease, the run's counters still equal those of ``lease.run``.
    """
    parameters = {"run": lease.run.id, "lease_token": lease.token}
    return connection.execute(_UPDATE_LEASED_RUN, {**parameters, **changes}).rowcount == 1


def _compute_affinity_hash(pipeline: Pipeline) -> int:
    """Return a hash of the pipeline's first node that fits in a signed 32-bit column."""
    return zlib.crc32(repr(pipeline.nodes[0]).encode()) >> 1


def _sum_published(run: Run, publications: Sequence[Publication]) -> dict[str, Any]:
    """Return the values of the run's aggregate columns once `publications` are included."""
    return run.published.with_trials([item.trial for item in publications]).to_columns()
