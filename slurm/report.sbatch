#!/bin/bash
# Write an experiment's report to DIR/report after its worker jobs have ended.
#   sbatch --dependency=afterany:ARRAY_ID slurm/report.sbatch DIR
# botpot must be on the PATH. Further arguments are passed to `botpot report`.
#SBATCH --job-name=botpot-report
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=4000M
#SBATCH --time=0:20:00
#SBATCH --export=ALL

exec botpot report "${1:?usage: sbatch slurm/report.sbatch DIR}" "${@:2}"
