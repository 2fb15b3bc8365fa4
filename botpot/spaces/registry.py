"""Resolution of a space name or definition to the `Space` for one dataset."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from botpot.data.dataset import DatasetMetadata, Task
from botpot.exceptions import InputError, build_unknown_name_error
from botpot.pipelines.space import Space
from botpot.settings import import_object
from botpot.spaces import default, portfolio, tpot
from botpot.spaces.definition import PRESET_SPACES, SpaceDefinition
from botpot.spaces.pools import build_defined_space


def build_paper_space(task: Task) -> Space:
    """Return the `paper` space, which has TPOT's default operators for `task`."""
    return Space(tpot.LEARNERS[task], tpot.PREPROCESSORS + tpot.SELECTORS[task])


def build_default_space(metadata: DatasetMetadata) -> Space:
    """Return the `default` space, whose operators, ranges and portfolio depend on the dataset."""
    learners, transformers = default.build_learners(metadata), default.build_transformers(metadata)
    pipelines = portfolio.build_portfolio(metadata, [*learners, *transformers])
    return Space(
        learners, transformers, max_size=4, stacking=False, encodes=True, portfolio=pipelines
    )


SPACE_BUILDERS: dict[str, Callable[[DatasetMetadata], Space]] = {
    "default": build_default_space,
    "paper": lambda metadata: build_paper_space(metadata.task),
}


def build_example_space(name: str | SpaceDefinition, task: Task) -> Space:
    """Return the space for a synthetic dataset that is small enough for every operator."""
    if isinstance(name, str) and name in PRESET_SPACES:
        name = SpaceDefinition(base=name, sets={"a set": ("a column",)})
    widths = dict.fromkeys(_list_set_columns(name) if isinstance(name, SpaceDefinition) else (), 1)
    y = np.arange(1000) % 2 if task == "classification" else np.arange(1000.0)
    return resolve_space(name, DatasetMetadata(y, task, 20, lambda: widths or {"a column": 1}))


def _list_set_columns(definition: SpaceDefinition) -> list[str]:
    """Return the columns in the `sets` of `definition` and of its nested definitions."""
    column_sets = [*definition.sets.values(), *map(_list_set_columns, definition.nested.values())]
    return [column for columns in column_sets for column in columns]


def get_operator_names(name: str | SpaceDefinition) -> set[str]:
    """Return the names of the operators that a built-in space can have, for any dataset or task.

    For a definition, they are those of its `base`. For any other space, the result is empty.
    """
    name = str(name)
    tasks = get_args(Task) if name in (*SPACE_BUILDERS, *PRESET_SPACES) else ()
    return {op.name for task in tasks for op in build_example_space(name, task).operators}


def resolve_space(name: str | SpaceDefinition, metadata: DatasetMetadata) -> Space:
    """Return the space for a built-in name, a definition, or the import path of a `Space`.

    Raises
    ------
    InputError
        If the name is unknown, the definition is invalid for the dataset, or the import path does
        not refer to a `Space`.
    """
    if isinstance(name, SpaceDefinition):
        return build_defined_space(name, metadata)
    if name in PRESET_SPACES:
        return build_defined_space(SpaceDefinition(base=name), metadata)
    if name in SPACE_BUILDERS:
        return SPACE_BUILDERS[name](metadata)
    if ":" not in name:
        valid_names = [*SPACE_BUILDERS, *PRESET_SPACES, "module:name"]
        raise build_unknown_name_error("space", name, valid_names)
    space = import_object(name)
    if not isinstance(space, Space):
        raise InputError(f'"{name}" is a {type(space).__name__}, not a Space')
    return space
