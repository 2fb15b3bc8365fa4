#!/bin/bash
# Run a private PostgreSQL server. Submit it before the workers, with a longer time limit.
#   sbatch --partition=... slurm/database.sbatch [--dir DIR]
# `botpot db status` reports whether the server is running, and `botpot db stop` ends the job.
#SBATCH --job-name=botpot-db
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2000M
#SBATCH --time=2-00:00:00
#SBATCH --signal=B:USR2@30
#SBATCH --no-requeue
#SBATCH --export=ALL

exec botpot db start --foreground "$@"
