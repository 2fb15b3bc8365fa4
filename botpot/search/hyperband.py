"""The Hyperband schedule (Li et al., JMLR 2018), with training rows as the resource.

A *bracket* is one run of successive halving. A *rung*, as in Optuna's pruners, is the set of
trials of a bracket that use the same fraction of the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from botpot.search.records import Trial

ROW_FRACTIONS = (0.1111, 0.3333, 1.0)
"""The fractions of each fold's training rows that the rungs use."""
BRACKETS = ((9, 3, 1), (0, 5, 1), (0, 0, 3))
"""For each bracket, the number of trials at each of `ROW_FRACTIONS`. The brackets repeat."""

_RUNGS = [
    (fraction, size, previous_size)
    for bracket in BRACKETS
    for fraction, size, previous_size in zip(ROW_FRACTIONS, bracket, (0, *bracket), strict=False)
    if size
]


@dataclass(frozen=True)
class Rung:
    """The rung to which the next trial of a structure belongs."""

    row_fraction: float
    remaining_count: int
    """The number of trials that the rung still needs."""
    previous_trials: Sequence[Trial]
    """The trials of the previous rung that have an `observed_loss`, best first. It is empty for
    the first rung of a bracket."""


def get_current_rung(trials: Sequence[Trial]) -> Rung:
    """Return the rung of the next trial, given all of a structure's Hyperband `trials` in order."""
    offset = len(trials) % sum(map(sum, BRACKETS))
    for row_fraction, size, previous_size in _RUNGS:
        if offset < size:
            previous = trials[len(trials) - offset - previous_size : len(trials) - offset]
            scored = [trial for trial in previous if trial.observed_loss is not None]
            scored.sort(key=lambda trial: (trial.observed_loss, trial.number))
            return Rung(row_fraction, size - offset, scored)
        offset -= size
    raise AssertionError("the sizes in _RUNGS must sum to the trial count of BRACKETS")
