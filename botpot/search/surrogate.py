"""An in-memory Optuna study of one structure's trials, to which a sampler fits its model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from botpot.pipelines.graph import Pipeline, Values
from botpot.samplers.base import WITHDRAWN_ATTRIBUTE
from botpot.search.distributions import Dimension
from botpot.search.records import Trial

MAX_PENDING_TRIALS = 16
"""Maximum number of unfinished trials passed to a sampler. The latest ones are used."""
MIN_WITHDRAWN_BEFORE_REBUILD = 100
"""Number of withdrawn trials that a study tolerates in addition to two per evaluated trial."""


class Surrogate:
    """The study of one structure. It is cached between steps only to avoid adding trials again.

    The suggestions of a step end as failed trials that are marked as withdrawn. The built-in
    samplers ignore those, so a cached surrogate gives the same suggestions as a new one.
    """

    def __init__(self, dimensions: Mapping[str, Dimension]) -> None:
        self._dimensions = dimensions
        self._distributions = {name: dim.distribution for name, dim in dimensions.items()}
        self._study = optuna.create_study()
        self._added_count = self._withdrawn_count = 0
        self._best_trial: Trial | None = None

    @property
    def needs_rebuild(self) -> bool:
        """Whether withdrawn trials far outnumber the evaluated trials in the study."""
        return self._withdrawn_count > 2 * self._added_count + MIN_WITHDRAWN_BEFORE_REBUILD

    def add_trials(self, trials: Sequence[Trial]) -> None:
        """Add the finished `trials`, skipping the prefix that earlier calls added."""
        self._study.add_trials(
            optuna.trial.create_trial(
                params=self._encode_values(trial.pipeline),
                distributions=self._distributions,
                value=self._impute_loss(trial),
            )
            for trial in trials[self._added_count :]
        )
        self._added_count = len(trials)

    @contextmanager
    def open_suggestions(
        self, sampler: BaseSampler, pending: Sequence[Pipeline]
    ) -> Iterator[Iterator[Values]]:
        """Provide an infinite iterator of the values that `sampler` suggests.

        The `pending` pipelines and each suggestion are running trials of the study until the
        context exits, so that the sampler avoids nearby points.
        """
        study, running_trials = self._study, list[optuna.Trial]()
        study.sampler = sampler

        def suggest_values() -> Values:
            running_trials.append(study.ask(self._distributions))
            params = running_trials[-1].params
            return {name: self._dimensions[name].decode_value(params[name]) for name in params}

        for pipeline in pending[-MAX_PENDING_TRIALS:]:
            study.enqueue_trial(self._encode_values(pipeline))
            suggest_values()
        yield iter(suggest_values, None)
        for trial in running_trials:
            trial.set_user_attr(WITHDRAWN_ATTRIBUTE, True)
            study.tell(trial, state=TrialState.FAIL)
        self._withdrawn_count += len(running_trials)

    def _encode_values(self, pipeline: Pipeline) -> dict[str, Any]:
        values = pipeline.values
        return {name: dim.encode_value(values[name]) for name, dim in self._dimensions.items()}

    def _impute_loss(self, trial: Trial) -> float:
        """Return the loss to report to the sampler, and update `_best_trial`.

        A pruned trial gets the best earlier loss plus the gap between the two running means at
        the fold where it stopped. A trial with no fold losses, or no best trial to compare with,
        gets infinity. If failures were omitted, the sampler would keep suggesting them.
        """
        best, fold_count = self._best_trial, len(trial.fold_losses)
        if trial.observed_loss is not None:
            self._best_trial = trial if best is None or trial.sort_key < best.sort_key else best
            return trial.observed_loss
        if best is None or best.observed_loss is None or not fold_count:
            return math.inf
        gap = abs(trial.running_means[-1] - best.running_means[fold_count - 1])
        return best.observed_loss + gap
