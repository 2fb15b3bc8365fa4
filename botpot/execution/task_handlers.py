"""The tasks that run in child processes: evaluation, planning and finalization.

Child processes never use the database. The supervisor records their responses.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import takewhile
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import optuna

from botpot.config.method_defaults import create_method
from botpot.db.records import EvaluationLease, PlannedStep, Publication
from botpot.evaluation.cache import NodeCache
from botpot.evaluation.evaluator import Evaluator, build_failure_fields
from botpot.evaluation.problem import Problem
from botpot.evaluation.result import EvaluationOptions, EvaluationResult
from botpot.evaluation.smoke_test import SmokeTest
from botpot.exceptions import describe_error
from botpot.execution.ensemble_builder import EnsembleWeightEstimator
from botpot.execution.finalization import finalize_run
from botpot.execution.messages import (
    ChildConfig,
    EvaluationTask,
    FinalizationTask,
    LoadingStatus,
    PlanningTask,
    RunFinalized,
    Task,
    TaskFailure,
    WaitingForTrials,
)
from botpot.execution.problems import load_problem
from botpot.execution.refit_time import estimate_ensemble_cost
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.space import Space
from botpot.search.distributions import serialize_parameters
from botpot.search.history import History
from botpot.search.method import Method, plan_next_step
from botpot.search.methods.paper import Evolution
from botpot.search.records import Finished, Trial
from botpot.search.termination import check_termination
from botpot.storage.experiment_directory import ExperimentDirectory

SMOKE_TEST_CACHE_BYTES = 16 * 2**20
SMOKE_TEST_TIMEOUT_SECONDS = 10
"""CPU time after which a smoke test terminates the planner process."""
EXPORT_BATCH_TRIALS = 10
"""Number of finished trials that triggers an export to Optuna."""
EXPORT_BATCH_SECONDS = 10
"""Total CPU time of finished trials that triggers an export to Optuna."""


def serve_tasks(connection: Connection) -> None:
    """Execute the tasks that arrive on `connection` until the supervisor closes it."""
    try:
        config: ChildConfig = connection.recv()
        with config.log_file.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.path[:] = config.import_paths
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        executor = _TaskExecutor(connection, config)
        while True:
            task = connection.recv()
            try:
                response = executor.execute_task(task)
            except Exception as error:
                traceback.print_exc()
                response = TaskFailure(describe_error(error))
            connection.send(response)
    except EOFError, ConnectionError:
        return


class _PlanningState(NamedTuple):
    """The objects that the planner caches for one run."""

    method: Method
    history: History
    smoke_test: SmokeTest
    check_stop: Callable[[History], Finished | None]
    is_bagged: bool


class _TaskExecutor:
    """A child process's task handlers. Its state consists of caches, so it can be killed safely."""

    def __init__(self, connection: Connection, config: ChildConfig) -> None:
        self._connection = connection
        self._directory = ExperimentDirectory(config.directory)
        self._node_cache = NodeCache(config.cache_bytes)
        self._smoke_test_cache = NodeCache(SMOKE_TEST_CACHE_BYTES)
        # The two entries are for the slot's assigned run and for one other run.
        self._get_problem = lru_cache(maxsize=2)(self._load_problem)
        self._get_evaluator = lru_cache(maxsize=2)(self._create_evaluator)
        self._states: dict[int, _PlanningState] = {}

    def execute_task(self, task: Task) -> object:
        """Execute `task`, and return the response for the supervisor."""
        if isinstance(task, EvaluationTask):
            return self._evaluate_pipeline(task.lease)
        if isinstance(task, FinalizationTask):
            return self._finalize_run(task)
        return self._plan_step(task)

    @contextmanager
    def _report_loading(self) -> Iterator[None]:
        """Mark a block as loading, so that neither its time nor its errors count against the task.

        If the block raises an exception, `done=True` is deliberately not sent.
        """
        self._connection.send(LoadingStatus(done=False))
        yield
        self._connection.send(LoadingStatus(done=True))

    def _load_problem(self, dataset_name: str, seed: int) -> Problem:
        return load_problem(self._directory, self._directory.read_manifest(), dataset_name, seed)

    def _create_evaluator(self, dataset_name: str, seed: int) -> Evaluator:
        with self._report_loading():
            return Evaluator(self._get_problem(dataset_name, seed), self._node_cache)

    def _evaluate_pipeline(self, lease: EvaluationLease) -> EvaluationResult:
        pipeline = Pipeline.from_json(lease.graph)
        artifacts = self._directory.get_artifact_store(lease.run_id)
        options = EvaluationOptions(**lease.terms or {})
        try:
            evaluator = self._get_evaluator(lease.dataset, lease.seed)
        except MemoryError as error:  # A dataset too large to preprocess must not stop other runs.
            return EvaluationResult(**build_failure_fields(error))
        save_artifacts = partial(artifacts.save_artifacts, pipeline.key)
        return evaluator.evaluate(pipeline, options, save_artifacts, artifacts)

    def _finalize_run(self, task: FinalizationTask) -> RunFinalized:
        start_time = time.monotonic()
        run = task.run
        with self._report_loading():
            problem = self._get_problem(run.name.dataset, run.name.seed)
        result = finalize_run(self._directory, problem, run, task.steps, task.trials, start_time)
        unpublished = task.trials[run.published.finished :]
        return RunFinalized(result, _to_optuna_trials(unpublished, problem.space))

    def _create_planning_state(self, task: PlanningTask) -> _PlanningState:
        run_name = task.run.name
        problem = self._get_problem(run_name.dataset, run_name.seed)
        manifest = self._directory.read_manifest()
        method = create_method(manifest.experiment.get_method(run_name.method))
        artifacts = self._directory.get_artifact_store(task.run.id)
        history = History(
            problem.space,
            task.budget_state,
            get_ensemble_weights=EnsembleWeightEstimator(artifacts, problem).estimate_weights,
            validation_row_count=len(problem.splits.folds[0][1]),
            start_pipelines=problem.initial_pipelines,
        )
        smoke_test = SmokeTest(problem, self._smoke_test_cache)
        check_stop = partial(
            check_termination,
            max_trials_without_improvement=manifest.experiment.stop.patience,
            target_loss=manifest.get_stop_loss(run_name.dataset),
        )
        is_bagged = manifest.is_bagged(run_name.dataset)
        return _PlanningState(method, history, smoke_test, check_stop, is_bagged)

    def _plan_step(self, task: PlanningTask) -> PlannedStep | Finished | WaitingForTrials:
        """Update the run's cached history, plan its next step and delete obsolete artifacts."""
        run = task.run
        artifacts = self._directory.get_artifact_store(run.id)
        self._states = {run_id: self._states[run_id] for run_id in task.cached_run_ids}
        if run.id not in self._states:
            with self._report_loading():
                self._states[run.id] = self._create_planning_state(task)
        method, history, smoke_test, check_stop, is_bagged = self._states[run.id]
        history.steps += task.steps
        old_candidates = history.archive.candidates if method.ensemble else []
        history.add_trials(task.trials)
        history.allowance = task.budget_state
        history.passes_smoke_test = (
            partial(_run_smoke_test, smoke_test) if task.use_smoke_tests else lambda _: True
        )
        if history.steps and isinstance(method, Evolution):
            # TPOT is imported before timing starts, so that no run's CPU time includes the import.
            import_module("botpot.search.variation.dispatch")

        start_time = time.process_time()
        step = check_stop(history) or plan_next_step(method, history, run.name.seed)
        if isinstance(step, Finished):
            has_pending_trials = any(not trial.is_finished for trial in history.trials)
            return WaitingForTrials() if has_pending_trials else step
        artifacts.delete_checkpoints(keep=step.population)
        cost = history.best.cumulative_cost if history.best else 0.0
        if method.ensemble:
            trials = (*old_candidates, *task.trials)
            keys = {trial.key for trial in trials if trial.loss is not None}
            artifacts.delete_artifacts(keys - {trial.key for trial in history.archive.candidates})
            cost = estimate_ensemble_cost(history, artifacts, run.limits, is_bagged=is_bagged)
        seconds = time.process_time() - start_time
        batch = get_export_batch(history.trials[run.published.finished :], history.space)
        return PlannedStep(step=step, seconds=seconds, publications=batch, ensemble_cost=cost)


def _run_smoke_test(smoke_test: SmokeTest, pipeline: Pipeline) -> bool:
    """Return whether `pipeline` passes `smoke_test`. A timeout terminates this process."""
    # The default action of SIGPROF terminates the process even inside native code. The supervisor
    # then has the step planned again without smoke tests.
    signal.setitimer(signal.ITIMER_PROF, SMOKE_TEST_TIMEOUT_SECONDS)
    try:
        return smoke_test.accepts_pipeline(pipeline)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def get_export_batch(unpublished: Sequence[Trial], space: Space) -> list[Publication]:
    """Return the trials to export to Optuna, or an empty list if no batch is due.

    A batch is the finished prefix of `unpublished`. Trials are exported strictly in order, because
    Optuna's readers miss a trial that is inserted after a later one.
    """
    trials = list(takewhile(lambda trial: trial.is_finished, unpublished))
    is_due = sum(trial.seconds for trial in trials) >= EXPORT_BATCH_SECONDS
    return _to_optuna_trials(trials, space) if is_due or len(trials) >= EXPORT_BATCH_TRIALS else []


def _to_optuna_trials(trials: Sequence[Trial], space: Space) -> list[Publication]:
    """Return each trial with its Optuna parameters and user attributes."""
    publications = []
    for trial in trials:
        attributes: dict[str, Any] = {"pipeline": str(trial.resolved_pipeline)}
        attributes |= {"source": trial.source, "step": trial.step}
        if trial.rows < 1:
            attributes["rows"] = trial.rows
        if trial.objectives:
            attributes["objectives"] = trial.objectives
        if trial.error:
            attributes[trial.status] = trial.error
        parameters = serialize_parameters(trial.pipeline, space)
        publications.append(Publication(trial=trial, parameters=parameters, attributes=attributes))
    return publications
