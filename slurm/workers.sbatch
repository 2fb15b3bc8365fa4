#!/bin/bash
# Run workers for an experiment that `botpot prepare` has created. Jobs can start or end at any time.
#   sbatch --array=1-20 --partition=... slurm/workers.sbatch DIR [options of botpot worker]
# botpot must be on the PATH, and BOTPOT_DB_URL must be set if the database needs a password.
#SBATCH --job-name=botpot-workers
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2000M
#SBATCH --time=4:00:00
#SBATCH --signal=USR2@90
#SBATCH --requeue
#SBATCH --export=ALL
#SBATCH --open-mode=append

experiment_directory=${1:?usage: sbatch slurm/workers.sbatch DIR}
shift
job_name=$(cat -- "$experiment_directory/slurm/job-name") || exit
array_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}
job_id=$array_id${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# `botpot status`, `logs` and `cancel` find the job by this name and this log file.
scontrol update JobId="$array_id" JobName="$job_name"
exec >> "$experiment_directory/slurm/${job_id}_0_log.out" 2>&1

# srun accepts only one SLURM_MEM_PER_* variable, and a job submitted from another job inherits
# that job's variable.
[ -z "$SLURM_MEM_PER_CPU" ] || unset SLURM_MEM_PER_NODE SLURM_MEM_PER_GPU
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    botpot worker --workers="$SLURM_CPUS_PER_TASK" "$@" -- "$experiment_directory"
exit_code=$?
was_preempted() { squeue --noheader --jobs="$job_id" --Format=PreemptTime | grep -q '[0-9]'; }
# Requeue after the time limit warning (75), or after SIGTERM (143) in a pre-emption's grace time.
if [ $exit_code = 75 ] || { [ $exit_code = 143 ] && was_preempted; }; then
    scontrol requeue "$job_id"
elif [ -e "$experiment_directory/slurm/ended" ]; then
    scancel --me --state=PENDING --name="$job_name"
fi
exit $exit_code
