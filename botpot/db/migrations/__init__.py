"""Schema migrations, managed by Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection
from sqlalchemy.exc import ProgrammingError

from botpot.db import optuna_export
from botpot.db.connection import acquire_lock
from botpot.db.registry import is_outdated
from botpot.exceptions import InputError, describe_error


def upgrade_schema(connection: Connection) -> None:
    """Create or migrate botpot's tables, and create Optuna's if they are missing.

    A lock serializes the calls of concurrent processes.
    """
    acquire_lock(connection, "schema")
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    config.attributes["connection"] = connection
    try:
        if is_outdated(connection):
            command.upgrade(config, "head")
    except ProgrammingError as error:
        raise InputError(
            f"cannot create botpot's tables: {describe_error(error.orig or error)}"
        ) from None
    optuna_export.create_schema(connection)
