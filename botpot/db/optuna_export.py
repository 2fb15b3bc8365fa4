"""Export of each run as an Optuna study, by direct inserts into Optuna's tables.

Optuna's `add_trial` executes 77 statements and a commit per trial, which takes as long as a cheap
evaluation. Here a whole batch takes four statements, in the same transaction that marks its trials
as published. Only this module depends on Optuna's schema, and it checks the schema's revision
before anything is written.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, Connection, DateTime, Integer, MetaData, Table
lazy import optuna
lazy from alembic.migration import MigrationContext
lazy from alembic.script import ScriptDirectory
lazy from optuna.storages._rdb import models

from botpot.db.records import Publication
from botpot.exceptions import InputError

REVISION = "v3.2.0.a"
"""The Alembic revision of Optuna's schema that this module can write."""

_OPTUNA_STATES = {"complete": "COMPLETE", "pruned": "PRUNED"}


def _declare_table(name: str, *column_names: str) -> Any:
    return sa.table(name, *map(sa.column, column_names))


_alembic_version = _declare_table("alembic_version", "version_num")
_version_info = _declare_table(
    "version_info", "version_info_id", "schema_version", "library_version"
)
_studies = _declare_table("studies", "study_id", "study_name")
_directions = _declare_table("study_directions", "study_id", "objective", "direction")
_study_attributes = _declare_table("study_user_attributes", "study_id", "key", "value_json")
_system_attributes = _declare_table("study_system_attributes", "study_id", "key", "value_json")
_trial_values = _declare_table("trial_values", "trial_id", "objective", "value", "value_type")
_trial_params = _declare_table(
    "trial_params", "trial_id", "param_name", "param_value", "distribution_json"
)
_trial_attributes = _declare_table("trial_user_attributes", "trial_id", "key", "value_json")
_trials = Table(
    "trials",
    MetaData(),
    Column("trial_id", Integer, primary_key=True),
    Column("number", Integer),
    Column("study_id", Integer),
    Column("state"),
    Column("datetime_start", DateTime),
    Column("datetime_complete", DateTime),
)
_INSERT_TRIALS = _trials.insert().returning(_trials.c.number, _trials.c.trial_id)
_INSERT_DETAILS = (_trial_values.insert(), _trial_params.insert(), _trial_attributes.insert())


def create_schema(connection: Connection) -> None:
    """Create Optuna's tables if they are missing, and check that their revision is `REVISION`.

    This does what `RDBStorage` does to a new database, but within the caller's transaction and
    lock.
    """
    if not sa.inspect(connection).has_table(_alembic_version.name):
        models.BaseModel.metadata.create_all(connection)
        version_row = (1, models.SCHEMA_VERSION, optuna.__version__)
        connection.execute(_version_info.insert().values(version_row))
        scripts = ScriptDirectory(f"{optuna.__path__[0]}/storages/_rdb/alembic")
        MigrationContext.configure(connection).stamp(scripts, "head")
    revision = connection.scalar(sa.select(_alembic_version))
    if revision != REVISION:
        raise InputError(
            f"the database's Optuna tables are at revision {revision} and botpot writes {REVISION};"
            " use another database, or upgrade Optuna and botpot"
        )


def create_study(
    connection: Connection, name: str, metric_name: str, attributes: Mapping[str, Any]
) -> int:
    """Insert a single-objective minimization study with user `attributes`, and return its id."""
    insert = _studies.insert().values(study_name=name).returning(_studies.c.study_id)
    study_id: int = connection.execute(insert).scalar_one()
    connection.execute(_directions.insert().values((study_id, 0, "MINIMIZE")))
    parent = {"study_id": study_id}
    connection.execute(_study_attributes.insert(), _to_rows(parent, attributes))
    metric_rows = _to_rows(parent, {"study:metric_names": [metric_name]})
    connection.execute(_system_attributes.insert(), metric_rows)
    return study_id


def publish_trials(
    connection: Connection, study_id: int, publications: Sequence[Publication]
) -> None:
    """Insert finished trials into a study, with their losses, parameters and user attributes."""
    if not publications:
        return
    trial_rows = [
        {
            "number": publication.trial.number,
            "study_id": study_id,
            "state": _OPTUNA_STATES.get(publication.trial.status, "FAIL"),
            "datetime_start": _to_datetime(publication.trial.started_at),
            "datetime_complete": _to_datetime(publication.trial.finished_at),
        }
        for publication in publications
    ]
    trial_ids: dict[int, int] = dict(connection.execute(_INSERT_TRIALS, trial_rows).all())
    values, parameters, attributes = [], [], []
    for publication in publications:
        parent = {"trial_id": trial_ids[publication.trial.number]}
        if (loss := publication.trial.loss) is not None:
            values.append({**parent, "objective": 0, "value": loss, "value_type": "FINITE"})
        parameters += [
            {**parent, "param_name": name, "param_value": value, "distribution_json": distribution}
            for name, value, distribution in publication.parameters
        ]
        attributes += _to_rows(parent, publication.attributes)
    for insert, rows in zip(_INSERT_DETAILS, (values, parameters, attributes), strict=True):
        if rows:
            connection.execute(insert, rows)


def _to_rows(parent: Mapping[str, int], attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each attribute. `parent` is the foreign key of its study or trial."""
    return [{**parent, "key": k, "value_json": json.dumps(v)} for k, v in attributes.items()]


def _to_datetime(seconds: float | None) -> datetime | None:
    """Convert a Unix time to a naive UTC datetime, as Optuna stores it."""
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
