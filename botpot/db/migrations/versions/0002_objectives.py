"""Add the column that holds an evaluation's additional objectives."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("botpot_evaluations", sa.Column("objectives", sa.JSON()))
