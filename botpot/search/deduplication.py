"""Rejection sampling of pipelines that are valid, new to the run and not expected to fail."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from botpot.search.history import History
from botpot.search.records import Finished, Proposal, Step

MAX_REJECTED_PROPOSALS = 10
"""Number of proposals that `History.is_viable` may reject before one is accepted unchecked."""
MAX_SAMPLING_ATTEMPTS = 2000
"""Consecutive duplicate or invalid proposals after which the space is considered exhausted."""

type ProposalSampler = Callable[[int], Proposal]
"""Takes the number of attempts that failed since the last accepted proposal."""


def build_generation(proposals: dict[str, Proposal], **step_fields: Any) -> Step | Finished:
    """Return a generation of `proposals` with the other `step_fields`, or `Finished` if empty."""
    if not proposals:
        return Finished("the search space is exhausted")
    return Step(kind="generation", proposals=list(proposals.values()), **step_fields)


def fill_proposals(
    history: History, sample: ProposalSampler, count: int, proposals: dict[str, Proposal]
) -> dict[str, Proposal]:
    """Add new pipelines to `proposals` until it has `count` or no more are found, and return it."""
    while len(proposals) < count and (proposal := _find_new_proposal(history, sample, proposals)):
        proposals[proposal.key] = proposal
    return proposals


def _find_new_proposal(
    history: History, sample: ProposalSampler, proposals: dict[str, Proposal]
) -> Proposal | None:
    """Return a valid proposal that is in neither `history` nor `proposals`, preferably viable."""
    rejected: list[Proposal] = []
    for attempt in range(MAX_SAMPLING_ATTEMPTS):
        proposal = sample(attempt)
        proposal = replace(proposal, pipeline=history.space.normalize_pipeline(proposal.pipeline))
        if proposal.key in proposals or proposal.key in history.by_key:
            continue
        if not history.space.allows_pipeline(proposal.pipeline):
            continue
        if len(rejected) == MAX_REJECTED_PROPOSALS or history.is_viable(proposal.pipeline):
            return proposal
        rejected.append(proposal)
    return rejected[0] if rejected else None
