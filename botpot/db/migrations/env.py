"""The Alembic environment. It runs migrations on the connection given to `upgrade_schema`."""

from alembic import context

from botpot.db.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
