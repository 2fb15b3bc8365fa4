#!/bin/bash
# Restore a backup into a database that has botpot's roles and no tables: db/restore.sh FILE
# Connect as the role botpot, with the same environment variables as backup.sh.
# The restore is one transaction: after any error, such as an existing table, nothing is changed.
set -euo pipefail
backup_file=${1:?usage: db/restore.sh FILE}
pg_restore --single-transaction --no-owner --no-privileges --schema=public \
    --dbname="${PGDATABASE:?set PGDATABASE}" -- "$backup_file"
psql --no-psqlrc --quiet --command='SET client_min_messages = error' --command=ANALYZE
