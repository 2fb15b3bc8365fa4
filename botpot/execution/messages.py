"""The messages between a supervisor and its child processes.

The supervisor sends one `ChildConfig`, and then one task at a time. The child responds to

- an `EvaluationTask` with an `EvaluationResult`;
- a `PlanningTask` with a `PlannedStep`, `WaitingForTrials` or `Finished`;
- a `FinalizationTask` with `RunFinalized`;
- any task that raises an exception with a `TaskFailure`.

If the child must load data first, it sends a `LoadingStatus` before and after loading.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from botpot.db.records import EvaluationLease, Publication, Run
from botpot.search.records import BudgetState, Step, Trial


@dataclass(frozen=True, kw_only=True)
class ChildConfig:
    """The first message that a new child process receives."""

    directory: Path
    """The experiment directory."""
    log_file: Path
    """The file to which standard output and standard error are appended."""
    import_paths: Sequence[str]
    """The supervisor's `sys.path`."""
    cache_bytes: int
    """The capacity of the node cache."""


@dataclass(frozen=True)
class EvaluationTask:
    """A request to cross-validate the leased pipeline."""

    lease: EvaluationLease


@dataclass(frozen=True, kw_only=True)
class PlanningTask:
    """A request to plan a run's next step."""

    run: Run
    steps: Sequence[Step]
    """The steps that the planner has not received."""
    trials: Sequence[Trial]
    """The trials from the first one that the planner has not received in a finished state."""
    cached_run_ids: Sequence[int]
    """The runs whose histories the planner must retain from earlier tasks. It drops all others."""
    budget_state: BudgetState
    use_smoke_tests: bool
    """Whether the method may test a pipeline on a small sample before proposing it."""


@dataclass(frozen=True, kw_only=True)
class FinalizationTask:
    """A request to finalize a run, with all of its steps and trials."""

    run: Run
    steps: Sequence[Step]
    trials: Sequence[Trial]


Task = EvaluationTask | PlanningTask | FinalizationTask


@dataclass(frozen=True)
class LoadingStatus:
    """A notification that the child has started or finished loading data."""

    done: bool


@dataclass(frozen=True)
class WaitingForTrials:
    """The response when there is nothing to propose until the unfinished trials have finished."""


@dataclass(frozen=True)
class TaskFailure:
    """The response when a task raises an exception."""

    error: str


@dataclass(frozen=True)
class RunFinalized:
    """The response when a run's files have been written."""

    result: Mapping[str, Any]
    optuna_trials: Sequence[Publication]
    """The trials that remain to be exported to Optuna."""
