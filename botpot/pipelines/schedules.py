"""Pipelines whose root has a hyperparameter schedule, for population-based training.

A schedule is a sequence of phases, stored in the root's ``schedule`` value in the format of
`ScheduledEstimator`. The *parent* of a pipeline is the same pipeline without its last phase.
"""

import json
from dataclasses import replace

from botpot.pipelines.graph import Pipeline, Value, Values

Phase = tuple[int, dict[str, Value]]
"""The number of rounds before the phase starts, and the hyperparameter values that it changes."""


def has_schedule(pipeline: Pipeline) -> bool:
    """Return whether the root has both a ``schedule`` and a ``rounds`` value."""
    return {"schedule", "rounds"} <= pipeline.nodes[-1].values.keys()


def get_phases(pipeline: Pipeline) -> list[Phase]:
    """Return all phases, including the implicit first one, ``(0, {})``."""
    return [(0, {}), *json.loads(str(pipeline.nodes[-1].values.get("schedule", "[]")))]


def get_rounds(pipeline: Pipeline) -> int:
    """Return the total number of training rounds in all phases."""
    return int(pipeline.nodes[-1].values["rounds"] or 0)


def get_settings(pipeline: Pipeline) -> dict[str, Value]:
    """Return the root's hyperparameter values in its last phase."""
    values = dict(pipeline.nodes[-1].values)
    for _, changes in get_phases(pipeline):
        values |= changes
    return values


def start_schedule(pipeline: Pipeline, interval: int) -> Pipeline:
    """Return `pipeline` with a single phase of `interval` rounds."""
    return _replace_phases(pipeline, [(0, {})], interval)


def extend_schedule(pipeline: Pipeline, settings: Values, interval: int) -> Pipeline:
    """Return `pipeline` with a further phase, which applies `settings` for `interval` rounds."""
    current, start = get_settings(pipeline), get_rounds(pipeline)
    changes = {name: value for name, value in settings.items() if value != current[name]}
    return _replace_phases(pipeline, [*get_phases(pipeline), (start, changes)], start + interval)


def get_parent(pipeline: Pipeline) -> Pipeline | None:
    """Return `pipeline` without its last phase, or None if it has only one phase."""
    *earlier_phases, (start, _) = get_phases(pipeline)
    return _replace_phases(pipeline, earlier_phases, start) if earlier_phases else None


def _replace_phases(pipeline: Pipeline, phases: list[Phase], total_rounds: int) -> Pipeline:
    *inner_nodes, root = pipeline.nodes
    schedule = json.dumps(phases[1:], separators=(",", ":"), sort_keys=True)
    values = {**root.values, "schedule": schedule, "rounds": total_rounds}
    return Pipeline([*inner_nodes, replace(root, values=values)])
