#!/bin/bash
# Write a consistent backup of a database, which may be in use: db/backup.sh FILE
# The connection settings are PGHOST, PGPORT, PGUSER, PGDATABASE, and PGPASSWORD or ~/.pgpass.
# The read-only role is sufficient.
set -euo pipefail
backup_file=${1:?usage: db/backup.sh FILE}
umask 077
trap 'rm -f -- "$backup_file.partial"' EXIT
pg_dump --format=custom --no-owner --no-privileges --file="$backup_file.partial"
mv -- "$backup_file.partial" "$backup_file"
