"""Submission, monitoring and cancellation of worker jobs and database jobs on SLURM."""
