"""Registration of experiments and their runs. A `uid` parameter is an experiment's unique id."""

from dataclasses import asdict

from sqlalchemy import Connection, column, inspect, select, table

from botpot.config.run_name import RunName
from botpot.db import optuna_export
from botpot.db.connection import build_insert_or_ignore
from botpot.db.records import Limits
from botpot.db.schema import NO_LEASE, REVISION, VERSION_TABLE, experiments, runs
from botpot.exceptions import InputError


def has_experiment(connection: Connection, uid: str) -> bool:
    """Return whether the database contains the experiment. botpot's tables need not exist."""
    if not inspect(connection).has_table(experiments.name):
        return False
    return connection.scalar(select(experiments.c.uid).where(experiments.c.uid == uid)) is not None


def is_outdated(connection: Connection) -> bool:
    """Return whether botpot's tables are missing or need a migration.

    Raises
    ------
    InputError
        If the database's revision is newer than `REVISION`.
    """
    if not inspect(connection).has_table(VERSION_TABLE):
        return True
    revision = connection.scalar(select(table(VERSION_TABLE, column("version_num")))) or ""
    if revision > REVISION:
        raise InputError(
            f"the database has revision {revision}, and this botpot reads up to {REVISION};"
            " upgrade botpot"
        )
    return revision < REVISION


def add_experiment(connection: Connection, uid: str, name: str) -> None:
    """Insert the experiment unless it already exists."""
    insert = build_insert_or_ignore(connection.dialect.name, experiments)
    connection.execute(insert, {"uid": uid, "name": name})


def add_run(
    connection: Connection,
    uid: str,
    run_name: RunName,
    limits: Limits,
    *,
    metric_name: str,
    max_concurrency: int,
    asynchronous: bool,
) -> None:
    """Insert a run in the state "searching", and create its Optuna study.

    Parameters
    ----------
    metric_name
        The label of the study's objective value.
    max_concurrency
        The maximum number of concurrent evaluations. Each planned step replaces it.
    asynchronous
        Whether the next step may be planned before all trials have finished.
    """
    experiment_name = connection.scalar(select(experiments.c.name).where(experiments.c.uid == uid))
    study_name = f"{experiment_name}-{uid[:8]}/{run_name}"
    study_id = optuna_export.create_study(connection, study_name, metric_name, asdict(run_name))
    identity = {**asdict(run_name), "experiment": uid, "study_id": study_id}
    settings = {"limits": asdict(limits), "asynchronous": asynchronous, "width": max_concurrency}
    connection.execute(runs.insert(), {**identity, **settings, "state": "searching"})


def reopen_run(connection: Connection, run_id: int, limits: Limits, max_concurrency: int) -> None:
    """Return a run to the state "searching" with new `limits`, and revoke any lease on it."""
    changes = {"state": "searching", "limits": asdict(limits), "width": max_concurrency}
    update = runs.update().where(runs.c.id == run_id)
    connection.execute(update, {**changes, **NO_LEASE, "reason": None, "result": None})
