"""The base class of search methods, and the processing that every planned step goes through."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from numpy.random import Generator, default_rng
from pydantic import Field

from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines.space import Space
from botpot.search import pruning
from botpot.search.history import History
from botpot.search.pruning import PruningOptions, Thresholds
from botpot.search.records import Finished, Proposal, Step


class Method(PruningOptions):
    """The base class of search methods.

    A subclass implements `plan`. Its pydantic fields, including the inherited ones, are its
    options in the experiment file, which names it as ``module:name``.

    A method has no mutable state. Each step depends only on the history and on the random
    generator passed to `plan`, so a run can resume in any process and give the same trials.

    Attributes
    ----------
    open_ended
        Whether a run can be extended with a larger budget. Set it to False in a subclass whose
        schedule is defined in fractions of the budget.
    asynchronous
        Whether, under a wall-time budget, `plan` may be called while trials are still running.
    longest_share
        The maximum fraction of a time budget that the method gives one pipeline, if the method
        enforces such a limit itself. Otherwise None.
    """

    open_ended: ClassVar[bool] = True
    asynchronous: ClassVar[bool] = False
    longest_share: ClassVar[float | None] = None

    population: int = Field(default=100, ge=2, le=10_000)
    """The number of pipelines in a generation or batch. An experiment sets it to its own
    `population` unless the method specifies one."""
    ensemble: int = Field(default=0, ge=0)
    """The maximum number of pipelines in the final ensemble. With 0, the final model is the best
    pipeline alone, refitted."""

    def check(self, space: Space) -> None:
        """Validate the search space before the run starts. By default, every space is valid.

        Parameters
        ----------
        space
            The search space of the run.

        Raises
        ------
        InputError
            If the method cannot search `space`.
        """

    @abstractmethod
    def plan(self, history: History, rng: Generator) -> Step | Finished:
        """Return the next pipelines to evaluate. It is called only while some budget remains.

        Parameters
        ----------
        history
            The steps, trials, search space and budget of the run. Values that the next call
            needs go in `Step.state`, and are then available as `history.state`.
        rng
            The only source of randomness to use. It is seeded from the seed of the run and the
            index of the step.

        Returns
        -------
        Step or Finished
            A `Step` with at least one proposal, or `Finished` to end the search. The proposals
            must be distinct, new to the run, and no more than `history.allowance.room` allows.
        """


def plan_next_step(method: Method, history: History, seed: int) -> Step | Finished:
    """Call `method.plan` with the generator of this step, then validate and complete the result.

    Unevaluated `history.start_pipelines` go first, and displace the method's last proposals so
    that the step keeps its size. Raise `ValueError` if the step violates the contract of `plan`.
    """
    step = method.plan(history, default_rng([seed, len(history.steps)]))
    if isinstance(step, Finished):
        return step
    keys = {proposal.key for proposal in step.proposals}
    new_count = sum(key not in history.by_key for key in keys)
    if not 0 < len(step.proposals) == history.allowance.room(new_count):
        raise ValueError(
            "Step.proposals must be non-empty, distinct, new to the run and within the budget;"
            f" got {len(step.proposals)}, of which {new_count} are distinct and new"
        )
    first = step.proposals[0].options
    start_options = EvaluationOptions(seconds=first.seconds) if first and first.seconds else None
    starts = [
        Proposal(pipeline, "start", start_options)
        for pipeline in history.start_pipelines
        if pipeline.key not in history.by_key
    ]
    start_keys = {proposal.key for proposal in starts}
    get_thresholds = method.build_pruner(history, method.population)
    proposals = [*starts, *(p for p in step.proposals if p.key not in start_keys)][:new_count]
    racing = pruning.compute_racing_thresholds(history) if method.racing else ()
    proposals = [_apply_options(p, method, racing, get_thresholds(p.pipeline)) for p in proposals]
    max_concurrency = history.allowance.room(step.max_concurrency or method.population)
    return replace(step, proposals=proposals, max_concurrency=max(new_count, max_concurrency))


def _apply_options(
    proposal: Proposal, method: Method, racing: Thresholds, stopping: Thresholds
) -> Proposal:
    """Return `proposal` with its pruning thresholds, and with artifacts kept for an ensemble.

    The `racing` thresholds apply only if the method set no options itself. The `stopping`
    thresholds apply in either case. A proposal on a fraction of the rows is returned unchanged.
    """
    options = proposal.options or EvaluationOptions(bar=racing)
    if options.rows < 1:
        return proposal
    thresholds = pruning.combine_thresholds(options.bar, stopping)
    options = replace(options, bar=thresholds, keep=method.ensemble > 0)
    # Only an evaluation without options can be shared with other runs.
    needs_options = options.bar or options.keep or options.seconds
    return replace(proposal, options=options if needs_options else None)
