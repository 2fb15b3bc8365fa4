"""Budget accounting: when a run's search must stop, and how much budget a method can plan with."""

import math
from functools import partial

from botpot.db.records import Progress
from botpot.execution.refit_time import estimate_finalization_seconds
from botpot.search.records import BudgetState

MAX_INITIAL_FAILURES = 20
"""Number of failed trials at which a run stops if no trial has completed."""
TIME_BUDGET_REASON = "the time budget is spent"
"""The stored reason of a run whose time budget ended. The analysis compares reasons with it."""


def get_remaining_seconds(
    progress: Progress, slot_count: int = 1, running_seconds: float = 0.0
) -> float:
    """Return the shortest wall time in which the run can exhaust its wall-time or CPU-time budget.

    `slot_count` slots consume CPU time in parallel. The time reserved for finalization is excluded;
    see `estimate_finalization_seconds` for `running_seconds`.
    """
    run, limits = progress.run, progress.run.limits
    reserved_seconds = estimate_finalization_seconds(progress, running_seconds)
    wall_seconds = (limits.time or math.inf) - run.wall_seconds - reserved_seconds
    cpu_seconds = (limits.cpu_time or math.inf) - progress.statistics.cpu_seconds
    return min(wall_seconds, cpu_seconds / slot_count)


def get_stop_reason(progress: Progress, running_seconds: float = 0.0) -> str | None:
    """Return the reason why the search must stop, or None if it can continue.

    Time budgets are ignored until a trial has completed, so that the run produces a model.
    """
    statistics, limits = progress.statistics, progress.run.limits
    if statistics.finished >= (limits.evaluations or math.inf):
        return "the evaluation budget is spent"
    if statistics.best_loss is None:
        # Trials on a fraction of the rows have no loss, but show that pipelines can be fitted. The
        # run therefore stops only if at least half of its finished trials failed.
        is_failing = statistics.failures >= max(MAX_INITIAL_FAILURES, statistics.finished / 2)
        return f"the first {MAX_INITIAL_FAILURES} trials failed" if is_failing else None
    remaining_seconds = get_remaining_seconds(progress, running_seconds=running_seconds)
    return TIME_BUDGET_REASON if remaining_seconds <= 0 else None


def get_budget_state(progress: Progress, slot_count: int) -> BudgetState:
    """Return the budget that the method plans with.

    Its unit is the first that has a limit among evaluations, CPU time and wall time. No time counts
    as spent until a trial has completed.
    """
    run, limits = progress.run, progress.run.limits
    make_state = partial(
        BudgetState,
        time_limit_seconds=min(filter(None, (limits.cpu_time, limits.time)), default=None),
        remaining_seconds=get_remaining_seconds(progress),
        eval_timeout=limits.eval_timeout,
    )
    has_loss = progress.statistics.best_loss is not None
    if limits.evaluations:
        return make_state(unit="evaluations", total=limits.evaluations, spent=run.trials)
    if limits.cpu_time:
        spent = progress.statistics.cpu_seconds * has_loss
        return make_state(unit="cpu_time", total=limits.cpu_time, spent=spent)
    total = (limits.time or 0) - estimate_finalization_seconds(progress) * has_loss
    spent = run.wall_seconds * has_loss
    return make_state(unit="time", total=total, spent=spent, slot_count=slot_count)


def get_spent_fraction(progress: Progress) -> float:
    """Return the largest fraction spent of any of the run's budgets, capped at 1."""
    run, statistics, limits = progress.run, progress.statistics, progress.run.limits
    budgets = (
        (statistics.finished, limits.evaluations),
        (statistics.cpu_seconds, limits.cpu_time),
        (run.wall_seconds, limits.time),
    )
    return min(1.0, max(spent / total for spent, total in budgets if total))
