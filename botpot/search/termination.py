"""Criteria that end a search before its budget is spent."""

import numpy as np

from botpot.search.history import History
from botpot.search.records import Finished

MIN_RELATIVE_IMPROVEMENT = 1e-4
"""A loss must decrease by more than this fraction of its magnitude to count as improved."""


def is_improvement(loss: float, previous_loss: float) -> bool:
    """Return whether `loss` is below `previous_loss` by more than `MIN_RELATIVE_IMPROVEMENT`."""
    return loss + MIN_RELATIVE_IMPROVEMENT * abs(loss) < previous_loss


def check_termination(
    history: History, *, max_trials_without_improvement: int | None, target_loss: float | None
) -> Finished | None:
    """Return `Finished` if the best loss is at most `target_loss` or has stopped improving.

    Only finished trials on all rows count toward `max_trials_without_improvement`. A criterion
    that is None is disabled.
    """
    if history.best is None:
        return None
    best_loss = history.best.loss_or_inf
    if target_loss is not None and best_loss <= target_loss:
        return Finished("the target score is reached")
    if max_trials_without_improvement:
        tied = [t for t in history.top_trials if not is_improvement(best_loss, t.loss_or_inf)]
        later = history.trials[min(trial.number for trial in tied) + 1 :]
        if sum(t.is_finished and t.rows == 1 for t in later) >= max_trials_without_improvement:
            return Finished(f"{max_trials_without_improvement} trials brought no gain")
    return None


def has_stagnated(history: History, generation_count: int) -> bool:
    """Return whether no objective's minimum improved in the last `generation_count` generations."""
    generation_steps = [i for i, step in enumerate(history.steps) if step.kind == "generation"]
    if len(generation_steps) <= generation_count:
        return False
    first_step, trials = generation_steps[-generation_count], history.trials
    # Losses on a fraction of the rows are not comparable, so they are no evidence of a plateau.
    if any(trial.rows < 1 for trial in trials if trial.step >= first_step - 1):
        return False
    earlier = [t.objective_vector for t in trials if t.loss is not None and t.step < first_step]
    recent = [t.objective_vector for t in trials if t.loss is not None and t.step >= first_step]
    if not earlier:
        return False
    minima = np.min(earlier, axis=0)
    targets = minima - MIN_RELATIVE_IMPROVEMENT * abs(minima)
    return not (recent and (np.min(recent, axis=0) < targets).any())
