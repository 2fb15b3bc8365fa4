"""The supervisor's client for the planner process, which sends run histories incrementally."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from sqlalchemy import Connection

from botpot.db.connection import Database
from botpot.db.queries import read_steps, read_trials
from botpot.db.records import Progress, Run
from botpot.execution.child_process import ChildProcess
from botpot.search.records import Step, Trial


@dataclass(frozen=True, kw_only=True)
class RunUpdate:
    """The changes to a run since it was last sent to the planner."""

    progress: Progress
    steps: list[Step]
    trials: list[Trial]
    unpublished: list[Trial]
    """Every trial that has not been exported to Optuna, including those that were sent earlier."""


class PlannerClient:
    """A record of the run histories that the planner process has cached, for up to `max_runs` runs.

    One process plans for all slots, so that TPOT is imported once and each history is parsed once.
    """

    def __init__(self, child: ChildProcess, max_runs: int) -> None:
        self.child = child
        self._max_runs = max_runs
        self._sent: OrderedDict[int, tuple[Run, list[Trial]]] = OrderedDict()
        """By run ID, the run as it was last sent and the finished prefix of its unpublished trials.

        The least recently sent run is first.
        """

    def read_update(self, database: Database, run: Run) -> RunUpdate:
        """Read the steps and trials of `run` that are new or may have changed since it was sent."""
        # Closing a run deletes and renumbers trials, which invalidates the cached history.
        if run.id in self._sent and self._sent[run.id][0].trims != run.trims:
            del self._sent[run.id]
        sent_run, sent_trials = self._sent.get(run.id, (None, []))
        first_step = sent_run.steps if sent_run else 0
        first_trial = sent_run.published.finished + len(sent_trials) if sent_run else 0

        def read_changes(conn: Connection) -> tuple[list[Step], list[Trial]]:
            return read_steps(conn, run.id, first_step), read_trials(conn, run.id, first_trial)

        steps, trials = database.execute_read(read_changes)
        first_unpublished = run.published.finished
        unpublished = [trial for trial in sent_trials + trials if trial.number >= first_unpublished]
        finished_trials = [trial for trial in unpublished if trial.is_finished]
        progress = Progress(run, run.published.with_trials(finished_trials))
        return RunUpdate(progress=progress, steps=steps, trials=trials, unpublished=unpublished)

    def mark_sent(self, update: RunUpdate) -> list[int]:
        """Record `update` as sent, and return the IDs of the cached runs that must be retained."""
        run = update.progress.run
        while run.id not in self._sent and len(self._sent) >= self._max_runs:
            self._sent.popitem(last=False)
        cached_run_ids = list(self._sent)
        finished_trials = list(takewhile(lambda trial: trial.is_finished, update.unpublished))
        self._sent[run.id] = run, finished_trials
        self._sent.move_to_end(run.id)
        return cached_run_ids

    def clear_cache(self) -> None:
        """Mark every run as unsent. Call this when the planner process is killed."""
        self._sent.clear()
