"""The history of a run, from which a method plans each step."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from botpot.evaluation.result import FAILURE_STATUSES
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.space import Space
from botpot.search.archive import Archive
from botpot.search.records import BudgetState, Step, Trial

MAX_OPERATOR_FAILURES = 5
"""An operator is avoided once this many trials with it have failed and none has succeeded."""


class History:
    """The steps and trials of a run, indexed incrementally so that planning stays fast.

    A *structure* is a pipeline without its hyperparameter values, as in `Pipeline.structure`.
    Each parameter is also available as an attribute.

    Parameters
    ----------
    space
        The search space.
    allowance
        The budget of the run and the amount spent.
    passes_smoke_test
        Returns False if a pipeline fails on a small sample of the dataset. By default, every
        pipeline passes.
    get_ensemble_weights
        Returns the weights, by trial number, of an ensemble selected from the given trials. By
        default, there are no weights.
    validation_row_count
        The number of validation rows in one fold.
    start_pipelines
        Pipelines that the user supplied. They are evaluated before any that the method proposes.

    Attributes
    ----------
    steps
        The steps planned so far, in order.
    trials
        All trials, finished or not, indexed by `Trial.number`.
    by_key
        The same trials, by `Trial.key`.
    finished
        The finished trials by ``(structure, row_fraction)``, in the order that their results
        were added.
    archive
        The best trials of each structure, among those fitted on all rows.
    top_trials
        The best `MAX_TOP_TRIALS` complete trials, in order of increasing loss.
    cache
        Values that a method derives from the other attributes. It may be empty at any step, such
        as when the run resumes in another process.
    """

    MAX_TOP_TRIALS = 10

    def __init__(
        self,
        space: Space,
        allowance: BudgetState,
        passes_smoke_test: Callable[[Pipeline], bool] = lambda _: True,
        *,
        get_ensemble_weights: Callable[[Sequence[Trial]], Mapping[int, float]] = lambda _: {},
        validation_row_count: int = 100,
        start_pipelines: Sequence[Pipeline] = (),
    ) -> None:
        self.space = space
        self.allowance = allowance
        self.passes_smoke_test = passes_smoke_test
        self.get_ensemble_weights = get_ensemble_weights
        self.validation_row_count = validation_row_count
        self.start_pipelines = start_pipelines
        self.steps: list[Step] = []
        self.trials: list[Trial] = []
        self.by_key: dict[str, Trial] = {}
        self.finished: defaultdict[tuple[str, float], list[Trial]] = defaultdict(list)
        self.archive = Archive()
        self.top_trials: list[Trial] = []
        self.cache: dict[str, Any] = {}
        self._numbers_by_structure: defaultdict[str, list[int]] = defaultdict(list)
        self._failure_counts: Counter[str] = Counter()
        self._successful_operators: set[str] = set()

    @property
    def best(self) -> Trial | None:
        """The complete trial with the lowest loss, or None if no trial is complete."""
        return self.top_trials[0] if self.top_trials else None

    @property
    def state(self) -> Mapping[str, Any]:
        """The `Step.state` of the last step, or an empty mapping before the first."""
        return self.steps[-1].state if self.steps else {}

    def add_trials(self, trials: Iterable[Trial]) -> None:
        """Add new trials, and update those that were unfinished.

        Parameters
        ----------
        trials
            Trials in order of `Trial.number`. Those already stored as finished are ignored.
        """
        for trial in trials:
            if trial.number >= len(self.trials):
                self._numbers_by_structure[trial.pipeline.structure].append(trial.number)
            elif self.trials[trial.number].is_finished:
                continue
            self.trials[trial.number : trial.number + 1] = [trial]
            self.by_key[trial.key] = trial
            if trial.is_finished:
                self._index_finished_trial(trial)

    def get_structure_trials(self, structure: str) -> list[Trial]:
        """Return the trials of one structure.

        Parameters
        ----------
        structure
            A value of `Pipeline.structure`.

        Returns
        -------
        list of Trial
            The trials, finished or not, in order of `Trial.number`.
        """
        return [self.trials[number] for number in self._numbers_by_structure[structure]]

    def get_last_generation(self) -> list[Trial]:
        """Return the parents and offspring of the last step of kind ``"generation"``.

        Returns
        -------
        list of Trial
            The trials in `Step.population`, followed by those that the step proposed, latest
            first. The list is empty if there is no such step.
        """
        indices = reversed(range(len(self.steps)))
        step_index = next((i for i in indices if self.steps[i].kind == "generation"), None)
        if step_index is None:
            return []
        recent_trials = takewhile(lambda trial: trial.step >= step_index, reversed(self.trials))
        # The end of a CPU budget can drop a step's parents, since its planning time counts too.
        keys = self.steps[step_index].population
        parents = [self.by_key[key] for key in keys if key in self.by_key]
        return parents + [trial for trial in recent_trials if trial.step == step_index]

    def is_viable(self, pipeline: Pipeline) -> bool:
        """Return whether there is no evidence yet that `pipeline` will fail.

        Parameters
        ----------
        pipeline
            A pipeline of `space`.

        Returns
        -------
        bool
            False if it fails the smoke test, or has an operator that has never succeeded and was
            in at least `MAX_OPERATOR_FAILURES` failed trials.
        """
        unproven = {node.operator for node in pipeline.nodes} - self._successful_operators
        if any(self._failure_counts[operator] >= MAX_OPERATOR_FAILURES for operator in unproven):
            return False
        return self.passes_smoke_test(pipeline)

    def _index_finished_trial(self, trial: Trial) -> None:
        pipeline = trial.pipeline
        self.finished[pipeline.structure, trial.rows].append(trial)
        if trial.rows == 1:
            self.archive.add_trial(trial)
        operators = {node.operator for node in pipeline.nodes}
        if trial.status in FAILURE_STATUSES:
            self._failure_counts.update(operators)
            return
        self._successful_operators |= operators
        if trial.loss is not None:
            insort(self.top_trials, trial, key=lambda top_trial: top_trial.sort_key)
            del self.top_trials[self.MAX_TOP_TRIALS :]
