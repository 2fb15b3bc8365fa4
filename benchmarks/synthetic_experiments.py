"""Finished and running experiments with the paper's configuration and random losses.

The files have the real format, and contain pipelines of the `paper` space. A run has about one
distinct structure for every four trials.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from simulated_processes import POPULATION_SIZE, build_step
from sqlalchemy import text

from botpot.config.experiment import Experiment, read_experiment
from botpot.db.heartbeat import WorkerRegistration
from botpot.db.queue import TaskQueue
from botpot.db.records import PlannedStep
from botpot.execution.finalization import save_table
from botpot.execution.initialization import initialize_experiment
from botpot.search.records import Trial
from botpot.spaces.registry import build_paper_space
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.run_tables import build_trial_frame

COMPLETE_SOME_EVALUATIONS = text(
    "UPDATE botpot_evaluations e SET status = 'complete', loss = random(), seconds = 4"
    " FROM botpot_trials t WHERE t.evaluation_id = e.id AND t.number < t.run_id * 37 % 100"
)


def generate_trials(trial_count, rng):
    """Return a trial frame without losses, in which structures repeat as they do in a search."""
    space = build_paper_space("regression")
    samples = [space.sample_pipeline(rng, 5) for _ in range(trial_count // 3)]
    trials = []
    for number in range(trial_count):
        is_new = number % 2 and number // 2 < len(samples)
        pipeline = samples[number // 2 if is_new else number % 7]
        trials.append(
            Trial(
                number=number,
                step=number // POPULATION_SIZE,
                key=pipeline.key,
                graph=pipeline.json,
                source="mutation",
                status="complete",
                fold_losses=(1.0,) * 5,
            )
        )
    return build_trial_frame(trials, {})


def write_run(directory, run_name, trials, rng):
    """Write the files of a finished run, with random losses and durations for `trials`."""
    trial_count = len(trials)
    failed_mask = rng.random(trial_count) < 0.02
    trend = 150 + 900 / np.sqrt(trials.number + 9)
    losses = trend + rng.lognormal(3, 1.5, trial_count) + rng.normal(0, 5)
    seconds = rng.lognormal(size=trial_count)
    trials = trials.assign(loss=losses.mask(failed_mask), seconds=seconds, cost=seconds)
    trials.loc[failed_mask, "status"] = "failed"
    if run_name.method != "tpot-base":
        trials.loc[trials.step % 10 >= 8, "source"] = "bo"
    steps = np.arange(POPULATION_SIZE, trial_count) // POPULATION_SIZE
    populations = pd.DataFrame({"step": steps, "number": rng.integers(steps * POPULATION_SIZE)})
    best_trials = trials[trials.loss == trials.loss.cummin()]
    test_losses = best_trials.loss * rng.uniform(1, 1.2, len(best_trials))
    incumbents = best_trials[["number"]].assign(test_loss=test_losses)
    save_table(directory, run_name, "trials", trials)
    save_table(directory, run_name, "populations", populations)
    save_table(directory, run_name, "incumbents", incumbents)
    result = {
        "state": "finished",
        "reason": "",
        "trials": trial_count,
        "failures": int(failed_mask.sum()),
        "cv_loss": best_trials.loss.iloc[-1],
        "test_loss": test_losses.iloc[-1],
        "cpu_seconds": 1.01 * seconds.sum(),
        "baseline_loss": 2000,
    }
    directory.get_result_file(run_name).write_text(json.dumps(result))


def build_experiment(dataset_count=6, method_count=7, seed_count=21, trial_count=10_000):
    """Return the paper's experiment, resized, with the diabetes dataset in place of its own."""
    settings = read_experiment(Path(__file__).parents[1] / "jobs/paper.toml").model_dump()
    settings |= {
        "seeds": seed_count,
        "methods": settings["methods"][:method_count],
        "datasets": [
            {"sklearn": "diabetes", "name": f"dataset-{index}"} for index in range(dataset_count)
        ],
        "budget": {"evaluations": trial_count},
    }
    return Experiment.parse(settings)


def create_finished_experiment(path, experiment):
    """Write an experiment directory in which every run has finished."""
    directory, rng = ExperimentDirectory(path), np.random.default_rng(0)
    initialize_experiment(experiment, directory, address=directory.sqlite_address)
    trials = generate_trials(experiment.budget.evaluations, rng)
    for run_name in experiment.runs:
        write_run(directory, run_name, trials, rng)
    return directory


def create_running_experiment(path, experiment, database_address):
    """Create an experiment whose runs are at different points in their first step.

    The offsets make steps end at a steady rate, instead of all at once.
    """
    directory = ExperimentDirectory(path)
    manifest = initialize_experiment(experiment, directory, address=database_address)
    with directory.get_database(manifest) as database:
        registration = WorkerRegistration(database, manifest.uid, 1)
        queue = TaskQueue(database, manifest.uid, registration.worker_id)
        heartbeat = registration.send_heartbeat(
            elapsed_seconds={}, active_tokens=[], target_run_count=len(experiment.runs)
        )
        for _ in heartbeat.owned_runs:
            lease = queue.claim_task()
            step = build_step(lease.run.id)
            queue.record_step(lease, PlannedStep(step=step, seconds=0.0, publications=[]))
        registration.unregister_worker({}, "prepared")
        database.execute_write(lambda connection: connection.execute(COMPLETE_SOME_EVALUATIONS))
    return directory
