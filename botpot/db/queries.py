"""Read-only queries. A `uid` parameter is the unique id of an experiment."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, Row, Select, and_, bindparam, or_, select

from botpot.db.connection import Now
from botpot.db.records import Progress, Run
from botpot.db.schema import evaluations, runs, steps, trials, workers
from botpot.evaluation.result import UNFINISHED_STATUSES
from botpot.search.records import Step, Trial

IS_UNPUBLISHED = and_(trials.c.run_id == runs.c.id, trials.c.number >= runs.c.published)
"""The condition that joins a run to its trials that have not been exported to Optuna."""
IS_UNFINISHED = or_(*(evaluations.c.status == status for status in UNFINISHED_STATUSES))
"""The condition that an evaluation is pending or running."""

_TRIAL_COLUMNS = [
    (trials.c if name in trials.c else evaluations.c)[name] for name in Trial.__dataclass_fields__
]
_SELECT_TRIALS = (
    select(*_TRIAL_COLUMNS)
    .join_from(trials, evaluations)
    .where(trials.c.run_id == bindparam("run"), trials.c.number >= bindparam("start"))
    .order_by(trials.c.number)
)
_SELECT_STEPS = (
    select(steps.c.kind, steps.c.state, steps.c.population)
    .where(steps.c.run_id == bindparam("run"), steps.c.number >= bindparam("start"))
    .order_by(steps.c.number)
)


def _build_progress_queries(column: Any) -> tuple[Any, Any]:
    """Return queries for the runs that match `column`, and their finished, unpublished trials."""
    condition = column == bindparam("value")
    is_trial_evaluation = trials.c.evaluation_id == evaluations.c.id
    joined = runs.join(trials, IS_UNPUBLISHED).join(evaluations, is_trial_evaluation)
    results = select(trials.c.run_id, *evaluations.c["status", "loss", "cost"]).select_from(joined)
    run_query = select(runs).where(condition).order_by(runs.c.id)
    return run_query, results.where(condition, ~IS_UNFINISHED)


_PROGRESS_QUERIES = {c.name: _build_progress_queries(c) for c in runs.c["experiment", "keeper_id"]}


def build_exists(query: Select[Any]) -> Any:
    """Return a condition that is true if `query` has a row. Its column must not be nullable.

    PostgreSQL can plan ``EXISTS`` as a scan, whereas this form is always one look-up for each outer
    row.
    """
    return query.limit(1).scalar_subquery().is_not(None)


def read_trials(connection: Connection, run_id: int, start: int = 0) -> list[Trial]:
    """Return a run's trials in order, from trial number `start`."""
    rows = connection.execute(_SELECT_TRIALS, {"run": run_id, "start": start}).mappings()
    return [
        Trial(**{**row, **{name: tuple(row[name] or ()) for name in ("fold_losses", "objectives")}})
        for row in rows
    ]


def read_steps(connection: Connection, run_id: int, start: int = 0) -> list[Step]:
    """Return a run's steps in order, from step number `start`, without their proposals."""
    rows = connection.execute(_SELECT_STEPS, {"run": run_id, "start": start}).mappings()
    return [Step(**row) for row in rows]


def read_steps_and_trials(connection: Connection, run_id: int) -> tuple[list[Step], list[Trial]]:
    """Return all steps and all trials of a run."""
    return read_steps(connection, run_id), read_trials(connection, run_id)


def read_progress(connection: Connection, **filters: Any) -> list[Progress]:
    """Return the progress of the runs that match a filter, ordered by run id.

    Pass exactly one keyword: `experiment` (its uid) or `keeper_id` (the id of the runs' owner).
    """
    [(column_name, value)] = filters.items()
    run_query, trial_query = _PROGRESS_QUERIES[column_name]
    run_rows = connection.execute(run_query, {"value": value}).all()
    unpublished = defaultdict(list)
    for trial in connection.execute(trial_query, {"value": value}).all():
        unpublished[trial.run_id].append(trial)
    return [
        Progress(run, run.published.with_trials(unpublished[run.id]))
        for run in map(Run.from_row, run_rows)
    ]


def read_study_ids(connection: Connection, uid: str) -> set[int]:
    """Return the ids of an experiment's Optuna studies."""
    return set(connection.scalars(select(runs.c.study_id).where(runs.c.experiment == uid)))


def read_workers(connection: Connection, uid: str) -> list[Row[Any]]:
    """Return an experiment's workers, each with the `silent_seconds` since its last heartbeat."""
    query = select(workers, (Now() - workers.c.seen_at).label("silent_seconds"))
    return list(connection.execute(query.where(workers.c.experiment == uid).order_by(workers.c.id)))


def read_running_evaluations(connection: Connection, uid: str) -> list[Row[Any]]:
    """Return an experiment's leased evaluations, oldest first, each with its `age` in seconds."""
    c = evaluations.c
    query = (
        select(c.dataset, c.seed, c.graph, c.worker_id, (Now() - c.started_at).label("age"))
        .where(c.worker_id.in_(select(workers.c.id).where(workers.c.experiment == uid)))
        .order_by(c.started_at)
    )
    return list(connection.execute(query))
