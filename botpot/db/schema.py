"""botpot's database tables. Their names have a prefix because Optuna uses the same database.

The tables hold only numbers, text and JSON, never anything that a worker would execute. Timestamps
are Unix times on the database's clock. Any change to a table requires a migration.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    literal_column,
)

REVISION = "0002"
VERSION_TABLE = "botpot_alembic_version"
"""The table of botpot's Alembic revision. Optuna uses the default name, ``alembic_version``."""

metadata = MetaData()


def _make_counter(name: str, column_type: Any = Integer) -> Column[Any]:
    """Return a non-null numeric column that defaults to 0."""
    return Column(name, column_type, nullable=False, server_default="0")


def _make_lease_columns() -> list[Column[Any]]:
    """Return the columns that record which worker has leased a row, and when.

    Each attempt gets a new `token`, which every write under the lease must match.
    """
    return [
        Column("worker_id", ForeignKey("botpot_workers.id")),
        Column("token", Text),
        Column("started_at", Double),
    ]


experiments = Table(
    "botpot_experiments",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("name", Text, nullable=False),
)

workers = Table(
    "botpot_workers",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("experiment", ForeignKey("botpot_experiments.uid"), nullable=False, index=True),
    Column("host", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    # The host name and PID namespace in which `pid` is valid.
    Column("pid_space", Text, nullable=False),
    # The SLURM job id, if the worker runs in a job.
    Column("job", Text),
    Column("slots", Integer, nullable=False),
    # The assigned run, whose evaluations the worker claims first.
    Column("home_id", Integer, index=True),
    # One of "alive", "left", "lost" or "cancelled".
    Column("state", Text, nullable=False),
    Column("reason", Text),
    Column("joined_at", Double, nullable=False),
    # The time of the last heartbeat. All of the worker's leases expire `lease_seconds` after it.
    Column("seen_at", Double, nullable=False),
    Column("lease_seconds", Double, nullable=False),
)

runs = Table(
    "botpot_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("experiment", ForeignKey("botpot_experiments.uid"), nullable=False),
    Column("dataset", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("study_id", Integer, nullable=False),
    Column("limits", JSON, nullable=False),
    Column("asynchronous", Boolean, nullable=False),
    # "searching", then "finishing", then "finished" or "failed".
    Column("state", Text, nullable=False),
    Column("reason", Text),
    Column("result", JSON),
    # The run's owner: the worker that plans it, measures its wall time and enforces its budget.
    Column("keeper_id", ForeignKey("botpot_workers.id"), index=True),
    _make_counter("wall_seconds", Double),
    # The maximum number of concurrent evaluations in the rest of the run.
    Column("width", Integer, nullable=False),
    # The prefetch count: how many trials may still be pending when an asynchronous run's next step
    # is planned. If it is negative, planning waits until all trials have finished.
    _make_counter("lead"),
    # The CPU seconds of cross-validating the members of the model that would be finalized now.
    _make_counter("ensemble_cost", Double),
    _make_counter("steps"),
    _make_counter("trials"),
    # The number of truncations. Each deletes the unfinished trials and renumbers the later ones.
    _make_counter("trims"),
    # The first `published` trials are finished and exported to Optuna. The next four columns
    # aggregate them, so routine queries need to read only the trials after them.
    _make_counter("published"),
    _make_counter("failures"),
    _make_counter("cpu_seconds", Double),
    Column("best_loss", Double),
    _make_counter("best_cost", Double),
    *_make_lease_columns(),
    UniqueConstraint("experiment", "dataset", "method", "seed"),
)

steps = Table(
    "botpot_steps",
    metadata,
    Column("run_id", ForeignKey("botpot_runs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("state", JSON, nullable=False),
    Column("population", JSON, nullable=False),
    Column("seconds", Double, nullable=False),
)

# Each dataset's rows, folds, metric and operators are fixed within an experiment, so runs with the
# same dataset and seed can share evaluations.
evaluations = Table(
    "botpot_evaluations",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("experiment", ForeignKey("botpot_experiments.uid"), nullable=False),
    Column("dataset", Text, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("key", Text, nullable=False),
    # `terms` holds the `EvaluationOptions`, if any. An evaluation with options is private to the
    # run whose id is `owner`. A shared evaluation has `owner` 0.
    Column("owner", Integer, nullable=False),
    Column("terms", JSON),
    Column("graph", Text, nullable=False),
    # The cache affinity hash, which is equal for pipelines with the same first node.
    Column("family", Integer, nullable=False),
    # The run that first requested the evaluation, and that run's time and memory limits.
    Column("run_id", Integer, nullable=False),
    Column("timeout", Double, nullable=False),
    Column("memory_limit", BigInteger),
    Column("status", Text, nullable=False),
    Column("loss", Double),
    Column("fold_losses", JSON),
    Column("objectives", JSON),
    Column("rounds", Integer),
    _make_counter("seconds", Double),
    _make_counter("cost", Double),
    Column("error", Text),
    Column("finished_at", Double),
    # The number of attempts that ended without a result, such as when the worker died.
    _make_counter("lost_leases"),
    *_make_lease_columns(),
    UniqueConstraint("experiment", "dataset", "seed", "key", "owner"),
)

trials = Table(
    "botpot_trials",
    metadata,
    Column("run_id", ForeignKey("botpot_runs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("step", Integer, nullable=False),
    Column("source", Text, nullable=False),
    Column("evaluation_id", ForeignKey("botpot_evaluations.id"), nullable=False, index=True),
)

IS_PENDING = evaluations.c.status == literal_column("'pending'")


def _add_partial_index(name: str, where: Any, *columns: Any) -> None:
    Index(f"ix_botpot_{name}", *columns, sqlite_where=where, postgresql_where=where)


# The queue finds tasks through these indexes, so its cost does not grow with the finished rows.
_add_partial_index("pending", IS_PENDING, evaluations.c.experiment, evaluations.c.id)
_add_partial_index("pending_of_run", IS_PENDING, evaluations.c.run_id)
for _name, _table in (("held_evaluations", evaluations), ("held_runs", runs)):
    _add_partial_index(_name, _table.c.worker_id.is_not(None), _table.c.worker_id)

NO_LEASE = {"worker_id": None, "token": None}
"""The column values of a run or an evaluation that is not leased."""
