"""The records that are read from and written to the database.

Fields that correspond to columns or JSON keys have the stored names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from sqlalchemy import Row

from botpot.config.run_name import RunName
from botpot.evaluation.result import FAILURE_STATUSES
from botpot.search.records import Step, Trial

RunState = Literal["searching", "finishing", "finished", "failed"]

OPEN_STATES = ("searching", "finishing")
"""The states of a run that still needs a worker."""

_STATISTICS_COLUMNS = ("published", "failures", "cpu_seconds", "best_loss", "best_cost")
"""The columns of the `runs` table that store the fields of `TrialStatistics`, in field order."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A run's budgets and resource limits, stored as JSON in ``runs.limits``.

    The search ends as soon as one of `evaluations`, `cpu_time` and `time` is exhausted. Durations
    are in seconds.
    """

    evaluations: int | None = None
    cpu_time: float | None = None
    time: float | None = None
    eval_timeout: float = 300.0
    memory_limit: int | None = None
    """The memory limit of one evaluation in bytes, or None for the worker's default."""
    refit_ratio: float = 0.0
    """The time to finalize a pipeline divided by the time to cross-validate it."""
    loading_seconds: float = 0.0
    """The estimated time for a new slot to load the dataset."""
    ensemble_share: float = 0.0
    """The maximum fraction of `time` reserved for finalizing the ensemble, or 0 without one."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A snapshot of one row of the `runs` table."""

    id: int
    name: RunName
    study_id: int
    limits: Limits
    state: RunState
    reason: str | None
    """Why the search ended or the run failed."""
    result: Mapping[str, Any] | None
    keeper_id: int | None
    """The id of the worker that owns the run, if any."""
    wall_seconds: float
    steps: int
    """The number of steps that have been planned."""
    trials: int
    """The number of trials, including unfinished ones."""
    trims: int
    """The number of truncations. Each one can renumber trials, which invalidates cached ones."""
    ensemble_cost: float
    """The CPU seconds of cross-validating the members of the model that would be finalized now."""
    published: TrialStatistics
    """The statistics of the leading trials that are finished and exported to Optuna."""

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        """Convert a row of the `runs` table."""
        columns = row._asdict()
        columns["name"] = RunName(columns["dataset"], columns["method"], columns["seed"])
        columns["limits"] = Limits(**columns["limits"])
        columns["published"] = TrialStatistics(*(columns[name] for name in _STATISTICS_COLUMNS))
        return cls(**{name: columns[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class TrialStatistics:
    """Aggregates of a set of finished trials."""

    finished: int = 0
    """The number of trials, including failed ones."""
    failures: int = 0
    cpu_seconds: float = 0.0
    """The sum of the trials' uncached CPU times, plus the CPU time of planning."""
    best_loss: float | None = None
    best_cost: float = 0.0
    """The uncached CPU seconds of the trial that has `best_loss`."""

    def to_columns(self) -> dict[str, Any]:
        """Return the values of the `runs` columns that store these statistics as `published`."""
        return dict(zip(_STATISTICS_COLUMNS, vars(self).values(), strict=True))

    def with_trials(self, trials: Sequence[Any]) -> TrialStatistics:
        """Return new statistics that also include the finished `trials`.

        Each item needs only the attributes `status`, `loss` and `cost`, so it can be a result row.
        """
        best_loss, best_cost = self.best_loss, self.best_cost
        for trial in trials:
            if trial.loss is not None and (best_loss is None or trial.loss < best_loss):
                best_loss, best_cost = trial.loss, trial.cost
        return TrialStatistics(
            finished=self.finished + len(trials),
            failures=self.failures + sum(trial.status in FAILURE_STATUSES for trial in trials),
            cpu_seconds=self.cpu_seconds + sum(trial.cost for trial in trials),
            best_loss=best_loss,
            best_cost=best_cost,
        )


@dataclass(frozen=True)
class Progress:
    """A run and the statistics of all of its finished trials, whether published or not."""

    run: Run
    statistics: TrialStatistics


@dataclass(frozen=True)
class RunLease:
    """A lease to plan a run's next step or, if its state is "finishing", to finalize the run."""

    run: Run
    token: str


@dataclass(frozen=True)
class EvaluationLease:
    """A lease to evaluate one pipeline. The fields are columns of the `evaluations` table."""

    id: int
    token: str
    run_id: int
    dataset: str
    """The name of the dataset."""
    seed: int
    graph: str
    """The pipeline's canonical JSON."""
    terms: Mapping[str, Any] | None
    """The keyword arguments of `EvaluationOptions`, or None for plain cross-validation."""
    timeout: float
    memory_limit: int | None


Lease = RunLease | EvaluationLease


@dataclass(frozen=True, kw_only=True)
class Publication:
    """A finished trial, prepared for export to Optuna's tables."""

    trial: Trial
    parameters: Sequence[tuple[str, float, str]]
    """Tuples of the name, the value in Optuna's internal form, and the distribution as JSON."""
    attributes: Mapping[str, Any]
    """The user attributes of the Optuna trial."""


@dataclass(frozen=True, kw_only=True)
class PlannedStep:
    """The result of a planning task: a new step, and the earlier trials to publish with it."""

    step: Step
    seconds: float
    """The CPU time of planning the step."""
    publications: Sequence[Publication]
    ensemble_cost: float = 0.0
    """The new value of `Run.ensemble_cost`."""
