"""The database layer: schema, migrations, task queue, Optuna export and private server."""
