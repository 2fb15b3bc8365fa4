"""The best trials of each structure: the parents in TPOT-BO-RACE and the ensemble candidates."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from botpot.search.records import Trial

MAX_TRIALS_PER_STRUCTURE = 3
MAX_CANDIDATES_PER_LEARNER = 9


@dataclass
class StructureRecord:
    """A summary of the finished trials of one pipeline structure."""

    learner: str
    """The name of the root operator."""
    best_trials: list[Trial] = field(default_factory=list)
    """The best complete trials with distinct fold losses, in order of increasing loss."""
    trial_count: int = 0
    costs_since_improvement: list[float] = field(default_factory=list)
    """The `cost` of each trial that was added after ``best_trials[0]``."""


class Archive:
    """A `StructureRecord` for each structure, and the ensemble candidates among their trials.

    Of trials with identical fold losses, only the one with the lowest number is a candidate. They
    are most likely the same model, as when a transformer has no effect on the dataset. The stored
    artifacts of a trial can be deleted once it is no longer in `candidates`.
    """

    def __init__(self) -> None:
        self.by_structure: dict[str, StructureRecord] = {}
        self._portfolio_trials: list[Trial] = []
        self._first_numbers: dict[tuple[float, ...], int] = {}
        self._candidates: list[Trial] | None = []

    def add_trial(self, trial: Trial) -> None:
        """Update the record of the structure of a finished `trial`."""
        pipeline = trial.pipeline
        new_record = StructureRecord(pipeline.nodes[-1].operator)
        record = self.by_structure.setdefault(pipeline.structure, new_record)
        record.trial_count += 1
        record.costs_since_improvement.append(trial.cost)
        if trial.loss is None:
            return
        first_number = self._first_numbers.get(trial.fold_losses, trial.number)
        self._first_numbers[trial.fold_losses] = min(first_number, trial.number)
        by_losses: dict[tuple[float, ...], Trial] = {}
        for candidate in sorted([*record.best_trials, trial], key=lambda t: t.sort_key):
            by_losses.setdefault(candidate.fold_losses, candidate)
        record.best_trials = list(by_losses.values())[:MAX_TRIALS_PER_STRUCTURE]
        if record.best_trials[0] is trial:
            record.costs_since_improvement.clear()
        if trial.source == "portfolio":
            self._portfolio_trials.append(trial)
        self._candidates = None

    def list_best_trials(self) -> list[Trial]:
        """Return the best complete trial of each structure, in order of increasing loss."""
        best_trials = [r.best_trials[0] for r in self.by_structure.values() if r.best_trials]
        return sorted(best_trials, key=lambda trial: trial.sort_key)

    @property
    def candidates(self) -> list[Trial]:
        """The best trials of each learner, in order of increasing loss.

        Complete portfolio trials are always included, because their losses have no selection bias.
        """
        if self._candidates is not None:
            return self._candidates
        pairs = [(t, r.learner) for r in self.by_structure.values() for t in r.best_trials]
        selected = {trial.number: trial for trial in self._portfolio_trials}
        learner_counts = Counter[str]()
        for trial, learner in sorted(pairs, key=lambda pair: pair[0].sort_key):
            is_first = self._first_numbers[trial.fold_losses] == trial.number
            learner_counts[learner] += is_first
            if is_first and learner_counts[learner] <= MAX_CANDIDATES_PER_LEARNER:
                selected[trial.number] = trial
        self._candidates = sorted(selected.values(), key=lambda trial: trial.sort_key)
        return self._candidates


def select_candidates(trials: Iterable[Trial]) -> list[Trial]:
    """Return `Archive.candidates` for the complete trials among `trials`."""
    archive = Archive()
    for trial in trials:
        if trial.loss is not None:
            archive.add_trial(trial)
    return archive.candidates
