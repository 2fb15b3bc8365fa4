"""Simulated child processes, with which real workers and a real database can run at scale."""

import math
import random
import time

from numpy.random import default_rng

from botpot.db.records import PlannedStep
from botpot.evaluation.result import EvaluationResult
from botpot.execution.messages import EvaluationTask
from botpot.execution.task_handlers import get_export_batch
from botpot.pipelines.graph import Node, Pipeline
from botpot.search.records import Proposal, Step
from botpot.spaces.registry import build_paper_space

SPACE = build_paper_space("regression")
POPULATION_SIZE = 100
LOG_DURATION_SD = 1.2
"""Standard deviation of the log of a duration. The 99th percentile is 16 times the median."""
BO_FRACTION = 0.26
"""Fraction of BO trials in the paper's seven variants, assuming one half for TPOT-BO-AUTO."""

_rng = default_rng(0)
TEMPLATE_PIPELINE = Pipeline(
    [
        Node(name, SPACE[name].sample_values(_rng), (index - 1,))
        for index, name in enumerate(("GradientBoostingRegressor", "SGDRegressor", "LinearSVR"))
    ]
)
assert len(TEMPLATE_PIPELINE.values) == 20


def sample_duration(mean_seconds):
    """Return a log-normal duration with the mean `mean_seconds`."""
    return mean_seconds * random.lognormvariate(-(LOG_DURATION_SD**2) / 2, LOG_DURATION_SD)


def get_step_size(run_id):
    """Return 1 for the fraction `BO_FRACTION` of runs, and `POPULATION_SIZE` for the others."""
    return 1 if random.Random(run_id).random() < BO_FRACTION else POPULATION_SIZE


def build_step(run_id):
    """Return a step of random variants of `TEMPLATE_PIPELINE`."""
    step_size = get_step_size(run_id)
    pipelines = [
        TEMPLATE_PIPELINE.with_values({"SGDRegressor.l1_ratio": random.random()})
        for _ in range(step_size)
    ]
    return Step(
        kind="generation" if step_size > 1 else "bo_step",
        proposals=[Proposal(pipeline, "random") for pipeline in pipelines],
        max_concurrency=POPULATION_SIZE,
    )


class SimulatedChild:
    """A replacement for `ChildProcess` that responds after a delay and starts no process."""

    mean_seconds = 0.0
    """Mean duration of an evaluation. Planning has no delay."""
    measurement_window = (0.0, 0.0)
    """Start and end of the measurement, as Unix times."""
    busy_seconds = 0.0
    """Evaluation time within `measurement_window`, summed over the instances in this process."""

    def __init__(self, _config):
        self._unexported_trials_by_run = {}

    def send(self, task):
        self.ready_at = time.time()
        is_evaluation = isinstance(task, EvaluationTask)
        self._response = self._simulate_evaluation() if is_evaluation else self._plan_step(task)

    def receive(self):
        return self._response

    def get_memory_bytes(self):
        return 0

    def kill(self):
        return 0

    def _simulate_evaluation(self):
        start_time, seconds = self.ready_at, sample_duration(self.mean_seconds)
        self.ready_at += seconds
        window_start, window_end = self.measurement_window
        overlap_seconds = min(self.ready_at, window_end) - max(start_time, window_start)
        SimulatedChild.busy_seconds += max(0.0, overlap_seconds)
        losses = tuple(random.random() for _ in range(5))
        return EvaluationResult(
            status="complete", loss=sum(losses) / 5, fold_losses=losses, seconds=seconds
        )

    def _plan_step(self, task):
        run = task.run
        trials_by_number = {
            trial.number: trial
            for trial in [*self._unexported_trials_by_run.get(run.id, []), *task.trials]
            if trial.number >= run.published.finished
        }
        self._unexported_trials_by_run[run.id] = trials = list(trials_by_number.values())
        export_batch = get_export_batch(trials, SPACE)
        return PlannedStep(step=build_step(run.id), seconds=0.0, publications=export_batch)


def wait_for_children(children, timeout):
    """Replace `child_process.wait_for_children` for instances of `SimulatedChild`."""
    next_ready_at = min((child.ready_at for child in children), default=math.inf)
    time.sleep(max(0.0, min(timeout, next_ready_at - time.time())))
    return [child for child in children if child.ready_at <= time.time()]
