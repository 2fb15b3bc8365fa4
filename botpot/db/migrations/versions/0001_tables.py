"""Create the initial tables and indexes."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "botpot_experiments",
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("uid"),
    )
    op.create_table(
        "botpot_workers",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("pid_space", sa.Text(), nullable=False),
        sa.Column("job", sa.Text()),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("home_id", sa.Integer()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("joined_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("lease_seconds", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["experiment"], ["botpot_experiments.uid"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_botpot_workers_experiment"), "botpot_workers", ["experiment"])
    op.create_index(op.f("ix_botpot_workers_home_id"), "botpot_workers", ["home_id"])
    op.create_table(
        "botpot_evaluations",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("owner", sa.Integer(), nullable=False),
        sa.Column("terms", sa.JSON()),
        sa.Column("graph", sa.Text(), nullable=False),
        sa.Column("family", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("timeout", sa.Double(), nullable=False),
        sa.Column("memory_limit", sa.BigInteger()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("loss", sa.Double()),
        sa.Column("fold_losses", sa.JSON()),
        sa.Column("rounds", sa.Integer()),
        sa.Column("seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("finished_at", sa.Double()),
        sa.Column("lost_leases", sa.Integer(), server_default="0", nullable=False),
        sa.Column("worker_id", sa.Integer()),
        sa.Column("token", sa.Text()),
        sa.Column("started_at", sa.Double()),
        sa.ForeignKeyConstraint(["experiment"], ["botpot_experiments.uid"]),
        sa.ForeignKeyConstraint(["worker_id"], ["botpot_workers.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("experiment", "dataset", "seed", "key", "owner"),
    )
    op.create_index(
        "ix_botpot_held_evaluations",
        "botpot_evaluations",
        ["worker_id"],
        sqlite_where=sa.text("worker_id IS NOT NULL"),
        postgresql_where=sa.text("worker_id IS NOT NULL"),
    )
    op.create_index(
        "ix_botpot_pending",
        "botpot_evaluations",
        ["experiment", "id"],
        sqlite_where=sa.text("status = 'pending'"),
        postgresql_where=sa.text("status = 'pending'"),
    )
    op.create_index(
        "ix_botpot_pending_of_run",
        "botpot_evaluations",
        ["run_id"],
        sqlite_where=sa.text("status = 'pending'"),
        postgresql_where=sa.text("status = 'pending'"),
    )
    op.create_table(
        "botpot_runs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("study_id", sa.Integer(), nullable=False),
        sa.Column("limits", sa.JSON(), nullable=False),
        sa.Column("asynchronous", sa.Boolean(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("result", sa.JSON()),
        sa.Column("keeper_id", sa.Integer()),
        sa.Column("wall_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("width", sa.Integer(), nullable=False),
        sa.Column("lead", sa.Integer(), server_default="0", nullable=False),
        sa.Column("ensemble_cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("steps", sa.Integer(), server_default="0", nullable=False),
        sa.Column("trials", sa.Integer(), server_default="0", nullable=False),
        sa.Column("trims", sa.Integer(), server_default="0", nullable=False),
        sa.Column("published", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("cpu_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("best_loss", sa.Double()),
        sa.Column("best_cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("worker_id", sa.Integer()),
        sa.Column("token", sa.Text()),
        sa.Column("started_at", sa.Double()),
        sa.ForeignKeyConstraint(["experiment"], ["botpot_experiments.uid"]),
        sa.ForeignKeyConstraint(["keeper_id"], ["botpot_workers.id"]),
        sa.ForeignKeyConstraint(["worker_id"], ["botpot_workers.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("experiment", "dataset", "method", "seed"),
    )
    op.create_index(
        "ix_botpot_held_runs",
        "botpot_runs",
        ["worker_id"],
        sqlite_where=sa.text("worker_id IS NOT NULL"),
        postgresql_where=sa.text("worker_id IS NOT NULL"),
    )
    op.create_index(op.f("ix_botpot_runs_keeper_id"), "botpot_runs", ["keeper_id"])
    op.create_table(
        "botpot_steps",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("state", sa.JSON(), nullable=False),
        sa.Column("population", sa.JSON(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["botpot_runs.id"]),
        sa.PrimaryKeyConstraint("run_id", "number"),
    )
    op.create_table(
        "botpot_trials",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("evaluation_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["evaluation_id"], ["botpot_evaluations.id"]),
        sa.ForeignKeyConstraint(["run_id"], ["botpot_runs.id"]),
        sa.PrimaryKeyConstraint("run_id", "number"),
    )
    op.create_index(op.f("ix_botpot_trials_evaluation_id"), "botpot_trials", ["evaluation_id"])
    if op.get_bind().dialect.name == "postgresql":
        # The default autovacuum threshold grows with the table, so the more finished rows it had,
        # the more dead entries would accumulate in the queue's indexes between vacuums.
        op.execute(
            "ALTER TABLE botpot_evaluations SET (autovacuum_vacuum_scale_factor = 0,"
            " autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on)"
        )
