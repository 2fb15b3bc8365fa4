"""The records of a run: plain values that are cheap to import and to send between processes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal

from botpot.evaluation.result import UNFINISHED_STATUSES, EvaluationOptions, EvaluationResult
from botpot.pipelines import schedules
from botpot.pipelines.graph import Pipeline

StepKind = Literal["generation", "bo_step"]

UNLIMITED_CONCURRENCY = 2**20
"""A value of `Step.max_concurrency` that exceeds the slot count of any cluster."""

_parse_graph = lru_cache(maxsize=512)(Pipeline.from_json)


@lru_cache(maxsize=20_000)
def _count_operators(graph: str) -> int:
    return _parse_graph(graph).size


def make_trial_key(pipeline: Pipeline, row_fraction: float) -> str:
    """Return the key of a trial. A run evaluates a pipeline at most once per `row_fraction`."""
    return pipeline.key if row_fraction == 1 else f"{pipeline.key}@{row_fraction!r}"


def _parse_row_fraction(key: str) -> float:
    """Return the `row_fraction` that `make_trial_key` encoded in `key`."""
    return float(key.partition("@")[2] or 1)


@dataclass(frozen=True, slots=True)
class Proposal:
    """A pipeline that a method proposes for evaluation.

    Attributes
    ----------
    pipeline
        The pipeline to cross-validate.
    source
        How the pipeline was generated, for the ``source`` column of the results. The built-in
        methods use ``"start"`` (supplied by the user), ``"random"``, ``"portfolio"``,
        ``"mutation"``, ``"crossover"``, ``"nudge"`` (perturbed hyperparameters), ``"bo"``,
        ``"halving"`` (re-evaluated on more rows) and ``"continued"`` (trained for more rounds).
    options
        Pruning thresholds, a time limit or a row fraction for this evaluation. If None, the
        pruning options of the method apply.
    """

    pipeline: Pipeline
    source: str
    options: EvaluationOptions | None = None

    @property
    def key(self) -> str:
        """The key that the resulting trial will have in `History.by_key`."""
        return make_trial_key(self.pipeline, self.options.rows if self.options else 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A batch of new pipelines, as returned by `Method.plan`.

    A step that is read back from the database has only `kind`, `state` and `population`.

    Attributes
    ----------
    kind
        ``"generation"``, or ``"bo_step"`` for a step of Bayesian optimisation (BO).
    proposals
        The pipelines to evaluate. Their keys must be distinct and new to the run.
    state
        JSON-serialisable values, which the next call of `Method.plan` reads as `History.state`.
    population
        The keys of the trials that are the parents of this generation.
    max_concurrency
        The maximum number of simultaneous evaluations of the run from this step on. The default
        is `Method.population`. Workers that no run can use exit.
    prefetch_count
        An asynchronous run plans its next step once no trials other than the last
        `prefetch_count` are waiting to start.
    """

    kind: StepKind
    proposals: Sequence[Proposal] = ()
    state: Mapping[str, Any] = field(default_factory=dict)
    population: Sequence[str] = ()
    max_concurrency: int | None = None
    prefetch_count: int = 0


@dataclass(frozen=True, slots=True)
class Finished:
    """The value that `Method.plan` returns to end the search before its budget is spent.

    Attributes
    ----------
    reason
        Why the search ended, for the ``reason`` column of the results.
    """

    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial(EvaluationResult):
    """A pipeline that a run proposed, with the current result of its evaluation.

    `status`, `loss`, `fold_losses`, `cost` and the other results are inherited from
    `botpot.evaluation.result.EvaluationResult`.

    Attributes
    ----------
    number
        The index of the trial in `History.trials`.
    step
        The index in `History.steps` of the step that proposed the trial.
    source
        How the pipeline was generated. See `Proposal`.
    key
        The hash of the pipeline, followed by ``@`` and the row fraction if that is less than 1.
    graph
        The canonical JSON of the pipeline.
    started_at, finished_at
        The Unix times at which the evaluation started and finished, or None until it has.
    """

    number: int
    step: int
    source: str
    key: str
    graph: str
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline as it was proposed."""
        return _parse_graph(self.graph)

    @property
    def resolved_pipeline(self) -> Pipeline:
        """The pipeline that reproduces `loss`: an iterative learner has its `rounds` fixed."""
        return self.pipeline.with_rounds(self.rounds)

    @property
    def size(self) -> int:
        """The number of operators in the pipeline, including those of nested pipelines."""
        return _count_operators(self.graph)

    @property
    def cumulative_cost(self) -> float:
        """The estimated CPU seconds to cross-validate the pipeline without a checkpoint.

        For a learner with a schedule, `cost` covers only the last phase.
        """
        return self.cost * len(schedules.get_phases(self.pipeline))

    @property
    def rows(self) -> float:
        """The fraction of each fold's training rows that the pipeline is fitted on."""
        return _parse_row_fraction(self.key)

    @property
    def observed_loss(self) -> float | None:
        """`loss`, or the mean of `fold_losses` if ``rows < 1``, in which case `loss` is None."""
        return self.running_means[-1] if self.rows < 1 and self.fold_losses else self.loss

    @property
    def objective_vector(self) -> tuple[Any, ...]:
        """The values that selection minimises: `observed_loss`, then `objectives` or `size`."""
        return self.observed_loss, *(self.objectives or [self.size])

    @property
    def running_means(self) -> list[float]:
        """The cumulative mean of `fold_losses` after each fold."""
        return [total / count for count, total in enumerate(accumulate(self.fold_losses), 1)]

    @property
    def is_finished(self) -> bool:
        """Whether the evaluation has ended, successfully or not."""
        return self.status not in UNFINISHED_STATUSES

    @property
    def loss_or_inf(self) -> float:
        """`loss`, or infinity if it is None."""
        return math.inf if self.loss is None else self.loss

    @property
    def sort_key(self) -> tuple[float, int]:
        """``(loss_or_inf, number)``, which sorts the best trial first."""
        return self.loss_or_inf, self.number


@dataclass(frozen=True, kw_only=True)
class BudgetState:
    """The budget of a run and the amount spent, available to a method as `History.allowance`.

    If a run has several budgets, `unit`, `total` and `spent` describe the first of evaluations,
    CPU time and wall time that is limited.

    Attributes
    ----------
    unit
        What `total` and `spent` count: evaluations, CPU seconds or wall-clock seconds.
    total
        The size of the budget.
    spent
        The amount that has been used.
    slot_count
        The number of evaluations that can run at once. It exceeds 1 only if `unit` is ``"time"``.
    time_limit_seconds
        The smaller of the CPU-time and wall-time budgets, regardless of `unit`, or None if the
        run has neither.
    remaining_seconds
        The seconds left until a time budget is spent, or infinity if the run has none.
    eval_timeout
        The time limit of one evaluation, in seconds.
    """

    unit: Literal["evaluations", "cpu_time", "time"]
    total: float
    spent: float
    slot_count: int = 1
    time_limit_seconds: float | None = None
    remaining_seconds: float = math.inf
    eval_timeout: float = 300.0

    def get_cutoff(self, fraction: float) -> float:
        """Return the value of `spent` at which `fraction` of the budget has been used.

        Parameters
        ----------
        fraction
            A fraction of `total`.

        Returns
        -------
        float
            ``fraction * total``, rounded to an integer if `unit` is ``"evaluations"``.
        """
        cutoff = fraction * self.total
        return round(cutoff) if self.unit == "evaluations" else cutoff

    def room(self, wanted: int, until: float | None = None) -> int:
        """Return how many of the requested evaluations the budget allows to start.

        Parameters
        ----------
        wanted
            The requested number of evaluations.
        until
            A value of `spent` at which to stop, such as a result of `get_cutoff`. The default is
            `total`.

        Returns
        -------
        int
            A count from 0 to `wanted`. Under a time budget it is `wanted` while any time remains.
        """
        remaining = min(self.total, self.total if until is None else until) - self.spent
        if self.unit == "evaluations":
            return max(0, min(wanted, int(remaining)))
        return wanted if remaining > 0 else 0
