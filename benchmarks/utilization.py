"""Measure the fraction of time for which one run of the default method keeps its slots busy.

    python benchmarks/utilization.py FILE TARGET --slots 2
    python benchmarks/utilization.py FILE TARGET --slots 256 --sleep 4

With --sleep, evaluations are simulated: they have log-normal durations with that mean, and return
random losses and predictions. The planner, the queue and the ensemble's weights are always real.
"""

import argparse
import random
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from simulated_processes import sample_duration

from botpot.config.experiment import Experiment
from botpot.evaluation.evaluator import FoldArtifacts
from botpot.evaluation.result import EvaluationOptions, EvaluationResult
from botpot.execution import child_process, process_pool
from botpot.execution.initialization import initialize_experiment
from botpot.execution.messages import EvaluationTask
from botpot.execution.worker import StopError, Worker, WorkerConfig
from botpot.pipelines.graph import Pipeline
from botpot.storage.experiment_directory import ExperimentDirectory

WARM_UP_SECONDS = 15
FOLD_COUNT = 5


class SimulatedEvaluationChild(child_process.ChildProcess):
    """A child process that simulates evaluations, and executes all other tasks."""

    def __init__(self, config, *, mean_seconds, train_row_count):
        super().__init__(config)
        self._directory = ExperimentDirectory(config.directory)
        self._mean_seconds, self._train_row_count = mean_seconds, train_row_count
        self.ready_at = None
        """The Unix time at which the simulated evaluation ends, or None if there is none."""

    def send(self, task):
        if isinstance(task, EvaluationTask):
            seconds = sample_duration(self._mean_seconds)
            self.ready_at = time.time() + seconds
            self._response = self._simulate_evaluation(task.lease, seconds)
        else:
            super().send(task)

    def receive(self):
        if self.ready_at is None:
            return super().receive()
        self.ready_at = None
        return self._response

    def get_memory_bytes(self):
        return 0

    def _simulate_evaluation(self, lease, seconds):
        pipeline = Pipeline.from_json(lease.graph)
        hashes = [zlib.crc32(repr(item).encode()) / 2**32 for item in pipeline.values.items()]
        loss = 1 + float(np.mean(hashes or [0.5])) / 2
        fold_losses = tuple(loss * random.gauss(1, 0.01) for _ in range(FOLD_COUNT))
        if EvaluationOptions(**lease.terms).should_prune(fold_losses[:1]):
            return EvaluationResult(status="pruned", fold_losses=fold_losses[:1], cost=seconds)
        predictions = np.random.default_rng().normal(0, loss, self._train_row_count)
        artifacts = self._directory.get_artifact_store(lease.run_id)
        artifacts.save_artifacts(pipeline.key, FoldArtifacts(predictions, b""))
        return EvaluationResult(status="complete", loss=loss, fold_losses=fold_losses, cost=seconds)


def wait_for_children(children, timeout):
    """Replace `child_process.wait_for_children` for instances of `SimulatedEvaluationChild`."""
    simulating = [child for child in children if child.ready_at is not None]
    executing = [child for child in children if child.ready_at is None]
    next_ready_at = min((child.ready_at for child in simulating), default=np.inf)
    timeout = max(0.0, min(timeout, next_ready_at - time.time()))
    ready = child_process.wait_for_children(executing, timeout)
    return ready + [child for child in simulating if child.ready_at <= time.time()]


def instrument_polling(measurement_start):
    """Patch `ProcessPool.poll_children` to integrate the number of busy processes over time.

    Return an array that accumulates the elapsed, evaluation and planning seconds after
    `measurement_start`, both during the polls and between them.
    """
    original_poll = process_pool.ProcessPool.poll_children
    total_seconds = np.zeros(3)
    last_poll_end, busy_counts = time.monotonic(), (0, 0)

    def poll_children(pool, timeout):
        nonlocal last_poll_end, busy_counts
        poll_start = time.monotonic()
        evaluation_count = sum(task.child is not pool.planner.child for task in pool.active_tasks)
        original_poll(pool, timeout)
        poll_end = time.monotonic()
        if poll_start > measurement_start:
            counts_during_poll = np.array([1, evaluation_count, not pool.can_plan])
            total_seconds[:] += (poll_start - last_poll_end) * np.array([1, *busy_counts])
            total_seconds[:] += (poll_end - poll_start) * counts_during_poll
        running_tasks = [task for task in pool.active_tasks if task.response is None]
        is_planning = any(task.child is pool.planner.child for task in running_tasks)
        last_poll_end, busy_counts = poll_end, (len(running_tasks) - is_planning, is_planning)

    process_pool.ProcessPool.poll_children = poll_children
    return total_seconds


def measure_utilization(directory, manifest, slot_count, seconds):
    measurement_start = time.monotonic() + WARM_UP_SECONDS
    total_seconds = instrument_polling(measurement_start)

    def check_stop():
        if time.monotonic() > measurement_start + seconds:
            raise StopError("the measurement has ended")

    with directory.get_database(manifest) as database:
        worker = Worker(directory, database, WorkerConfig(slots=slot_count), check_stop)
        worker.run(start_time=0.0, on_heartbeat=lambda _: None)
    elapsed_seconds, evaluation_seconds, planning_seconds = total_seconds
    print(
        f"{slot_count} slots: {evaluation_seconds / elapsed_seconds / slot_count:.1%} evaluating;"
        f" planner: {planning_seconds / elapsed_seconds:.1%} busy; {worker.task_count} tasks"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("target")
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--sleep", type=float, help="mean seconds per simulated evaluation")
    parser.add_argument("--seconds", type=float, default=45)
    arguments = parser.parse_args()

    settings = {
        "name": "utilization",
        "budget": {"time": 3600 if arguments.sleep else 2 * (WARM_UP_SECONDS + arguments.seconds)},
        "validation": {"folds": FOLD_COUNT},
        "datasets": [{"path": arguments.file, "target": arguments.target}],
    }
    with tempfile.TemporaryDirectory() as path:
        directory = ExperimentDirectory(path)
        manifest = initialize_experiment(Experiment.parse(settings), directory)
        if arguments.sleep:
            [summary] = manifest.tables.values()
            process_pool.ChildProcess = partial(
                SimulatedEvaluationChild,
                mean_seconds=arguments.sleep,
                train_row_count=summary.rows - summary.test_rows,
            )
            process_pool.wait_for_children = wait_for_children
        measure_utilization(directory, manifest, arguments.slots, arguments.seconds)


if __name__ == "__main__":
    main()
