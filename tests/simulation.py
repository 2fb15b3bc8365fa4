"""Simulated runs of a search method on synthetic losses, without an evaluator or a database."""

import zlib
from dataclasses import replace
from itertools import groupby

import toys

from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines.operator import Operator, build_range
from botpot.pipelines.space import Space
from botpot.search.history import History
from botpot.search.method import plan_next_step
from botpot.search.records import BudgetState, Finished, Trial

TUNABLE_OPERATOR = Operator(
    toys.Mean, {"offset": build_range(0, 99, 1), "seconds": build_range(0, 99, 1)}
)
TUNABLE_SPACE = Space([TUNABLE_OPERATOR], toys.FAST_SPACE.transformers)


def compute_quadratic_loss(pipeline, _source):
    """Return a loss that is minimal for one node with offset=41.3 and seconds=17.7."""
    root_values = pipeline.nodes[-1].values
    return (
        (root_values["offset"] - 41.3) ** 2 + (root_values["seconds"] - 17.7) ** 2 + len(pipeline)
    )


def compute_hash_loss(pipeline, _source):
    """Return a deterministic pseudo-random loss in [0, 1)."""
    return zlib.crc32(pipeline.key.encode()) / 2**32


def simulate_search(
    method,
    budget,
    space=TUNABLE_SPACE,
    loss=compute_quadratic_loss,
    *,
    seed=0,
    rebuild_history=False,
    unit="evaluations",
    cost=lambda _: 1.0,
):
    """Return the `History` of a run in which every trial spends one unit of `budget`.

    `loss(pipeline, source)` returns a trial's loss, or None for a failure, and `cost(pipeline)`
    returns its recorded cost. With `rebuild_history`, the history is rebuilt from its steps and
    trials before every step, which discards all cached state.
    """
    time_limit_seconds = None if unit == "evaluations" else budget
    history = History(
        space, BudgetState(unit=unit, total=budget, spent=0, time_limit_seconds=time_limit_seconds)
    )
    while len(history.trials) < budget:
        if rebuild_history:
            previous_history, history = history, History(space, history.allowance)
            history.steps = previous_history.steps
            history.add_trials(previous_history.trials)
        history.allowance = replace(history.allowance, spent=len(history.trials))
        step = plan_next_step(method, history, seed)
        if isinstance(step, Finished):
            break
        for proposal in step.proposals:
            mean_loss = loss(proposal.pipeline, proposal.source)
            options = proposal.options or EvaluationOptions()
            status = "failed" if mean_loss is None else "complete"
            fold_losses = () if mean_loss is None else (mean_loss, mean_loss)
            if fold_losses and (options.rows < 1 or options.should_prune(fold_losses[:1])):
                status, mean_loss = "pruned", None
                fold_losses = fold_losses[: 1 + (options.rows < 1)]
            trial = Trial(
                number=len(history.trials),
                step=len(history.steps),
                source=proposal.source,
                key=proposal.key,
                graph=proposal.pipeline.json,
                status=status,
                loss=mean_loss,
                fold_losses=fold_losses,
                cost=cost(proposal.pipeline),
            )
            history.add_trials([trial])
        history.steps.append(step)
    return history


def summarize_schedule(history):
    """Return labels such as "G10" (a generation of 10) and "B20" (20 consecutive BO proposals)."""
    labels = []
    for kind, steps in groupby(history.steps, lambda step: step.kind):
        sizes = [len(step.proposals) for step in steps]
        labels += [f"G{size}" for size in sizes] if kind == "generation" else [f"B{sum(sizes)}"]
    return labels
