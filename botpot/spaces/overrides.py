"""Application of a user's overrides to a space: removed and added operators, and new ranges."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from botpot.data.options import Task
from botpot.exceptions import InputError, build_unknown_name_error, describe_error
from botpot.pipelines.graph import Node, Pipeline, Value, is_valid_operator_name
from botpot.pipelines.operator import Choice, Operator, Parameter, Range, clip_value, clip_values
from botpot.pipelines.parser import parse_pipeline
from botpot.pipelines.space import Nested, Pool, Space
from botpot.settings import import_object
from botpot.spaces.override_settings import AddedOperator, OperatorOverrides

GRID_POINT_COUNT = 9
"""The size of the grid for a range that is given by its bounds, before duplicates are removed."""
MIN_LOG_SCALE_RATIO = 100
"""The ratio of its bounds from which an undeclared hyperparameter has a logarithmic scale."""
_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")


def apply_overrides(
    space: Space,
    overrides: OperatorOverrides,
    task: Task,
    known_names: Collection[str] = (),
    objects: Mapping[str, Any] | None = None,
) -> tuple[Space, list[Pipeline]]:
    """Return `space` with `overrides` applied, and the distinct pipelines of `overrides.start`.

    Parameters
    ----------
    known_names
        The operators that the space has for other datasets. `overrides` may name them even if this
        `space` lacks them.
    objects
        Estimators to use instead of importing them, by the path that `overrides` gives.

    Raises
    ------
    InputError
        If a name, range, estimator or pipeline is invalid, or a required pool becomes empty.
    """
    imported = {s: AddedOperator(estimator=s) for s in overrides.start if _IMPORT_PATH.fullmatch(s)}
    learners, transformers, added_names = list(space.learners), list(space.transformers), {}
    names = [op.name for op in space.iter_operators()]
    for addition in (*overrides.add, *imported.values()):
        operator = build_added_operator(addition, task, objects or {}, names)
        is_predictor = operator.is_predictor
        if space.steps and not is_predictor:
            raise InputError(f"cannot add {operator.name} to a template; list it in a step instead")
        (learners if is_predictor else transformers).append(operator)
        names.append(operator.name)
        added_names[addition.estimator] = operator.name
    range_operators = [key.partition(".")[0] for key in overrides.ranges]
    for name in (*overrides.include, *overrides.exclude, *range_operators):
        if name not in names and name not in known_names:
            raise build_unknown_name_error("operator", name, names, "this space")

    learner_names = {op.name for op in learners}
    # An included name that this space lacks counts as a learner, so it also restricts `learners`.
    if set(overrides.include) - (set(names) - learner_names):
        learners = [op for op in learners if op.name in (*overrides.include, *added_names.values())]
    if all(op.name in overrides.exclude for op in learners):
        name_list = ", ".join(names)
        raise InputError(f"no learner is left for this dataset; its operators are: {name_list}")
    space = replace(space, learners=learners, transformers=transformers)
    space = _override_pools(space, overrides, added_names.values())
    texts = [f"{added_names[s]}(data)" if s in imported else s for s in overrides.start]
    starts = list(dict.fromkeys(_parse_start_pipeline(text, space) for text in texts))
    return replace(space, portfolio=_update_portfolio(space, added_names.values())), starts


def _override_pools(space: Space, overrides: OperatorOverrides, added: Collection[str]) -> Space:
    """Apply `include`, `exclude` and `ranges` to every pool of `space` and of its nested spaces.

    `added` holds the names of added operators, which `include` never removes.
    """
    included_names = {*overrides.include, *added}

    # Operators are compared by identity, so one that is in several pools must stay one object.
    @cache
    def override_operator(operator: Operator) -> Operator:
        if isinstance(operator, Nested):
            return replace(operator, space=_override_pools(operator.space, overrides, added))
        return _apply_ranges(operator, _get_ranges(operator.name, overrides))

    def override_pool(pool: Pool, *, required: bool = True) -> Pool:
        is_restricted = any(op.name in overrides.include for op in pool)
        included = [op for op in pool if not is_restricted or op.name in included_names]
        remaining = [override_operator(op) for op in included if op.name not in overrides.exclude]
        if required and pool and not remaining:
            raise InputError(f"a pipeline needs one of: {', '.join(op.name for op in pool)}")
        return remaining

    return replace(
        space,
        learners=override_pool(space.learners),
        transformers=override_pool(space.transformers, required=False),
        leaves=override_pool(space.leaves),
        steps=[override_pool(pool) for pool in space.steps],
    )


def _get_ranges(operator_name: str, overrides: OperatorOverrides) -> dict[str, Sequence[Value]]:
    items = ((key.partition("."), values) for key, values in overrides.ranges.items())
    return {name: values for (prefix, _, name), values in items if prefix == operator_name}


def build_added_operator(
    addition: AddedOperator, task: Task, objects: Mapping[str, Any], used_names: list[str]
) -> Operator:
    """Return the operator for `addition`, whose estimator is looked up in `objects` or imported.

    A default name that is in `used_names` is prefixed with "Own" until it is unique.
    """
    path = addition.estimator
    source = objects[path] if path in objects else import_object(path)
    if isinstance(source, Operator):
        return _apply_ranges(source, addition.ranges)
    try:
        prototype = clone(source() if isinstance(source, type) else source)
    except Exception as error:
        reason = describe_error(error)
        raise InputError(f'"{path}" is not a scikit-learn estimator: {reason}') from error
    default_name = type(prototype).__name__ if path in objects else re.split("[:.]", path)[-1]
    name = addition.name or default_name
    while name in used_names and not addition.name:
        name = f"Own{name}"
    if not is_valid_operator_name(name):
        raise InputError(f'"{name}" cannot name an operator; use letters and digits')
    if (is_classifier if task == "regression" else is_regressor)(prototype):
        raise InputError(f"{name} is not for {task}")
    return _apply_ranges(Operator(partial(_clone_estimator, prototype), name=name), addition.ranges)


def _clone_estimator(prototype: Any, /, **values: Any) -> Any:
    return clone(prototype).set_params(**values)


def _apply_ranges(operator: Operator, ranges: Mapping[str, Sequence[Value]]) -> Operator:
    """Return `operator` with new `ranges`, checking that its estimator accepts each grid value."""
    if not ranges:
        return operator
    defaults = operator.build_estimator(operator.default_values, 0).get_params()
    parameters = {}
    for name, values in ranges.items():
        key, original = f"{operator.name}.{name}", operator.parameters.get(name)
        parameters[name] = _build_parameter(key, values, original, defaults.get(name))
    # `effective` was written for the original ranges, and may be wrong for other values.
    operator = replace(operator, parameters={**operator.parameters, **parameters}, effective=None)
    for name, parameter in parameters.items():
        for value in parameter.grid:
            try:
                estimator = operator.build_estimator(operator.default_values | {name: value}, 0)
                # The only public way to have scikit-learn validate parameters is to fit.
                if hasattr(estimator, "_parameter_constraints"):
                    estimator._validate_params()
            except (TypeError, ValueError) as error:
                message = f"{operator.name} cannot have {name} = {value!r}: {describe_error(error)}"
                raise InputError(message) from error
    return operator


def _build_parameter(
    name: str, values: Sequence[Any], original: Parameter | None, default: Any
) -> Parameter:
    """Return the hyperparameter that a user's list of `values` describes.

    Two numbers are the bounds of a `Range`, unless `original` is a `Choice`. Any other list is a
    `Choice`.

    A range takes its scale and type from `original`, the operator's declaration of the parameter.
    If there is none, the range is logarithmic if ``high / low >= MIN_LOG_SCALE_RATIO``, and has
    floats if the estimator's `default` is one. A float bound always gives floats. If ``low <= 0``,
    the scale is always linear.
    """
    is_numeric = all(type(value) in (int, float) for value in values)
    if isinstance(original, Range) and not is_numeric:
        raise InputError(f"{name} takes numbers, not {list(values)}")
    if not is_numeric or len(values) != 2 or isinstance(original, Choice):
        return Choice(tuple(values))
    low, high = values
    if not -np.inf < low < high < np.inf:
        raise InputError(f"the range of {name} must be finite and increasing, not {low} to {high}")
    default_is_integer = original.is_integer if original else not isinstance(default, float)
    is_integer = default_is_integer and all(type(value) is int for value in values)
    log = low > 0 and (original.log if original else high / low >= MIN_LOG_SCALE_RATIO)
    build_grid: Any = np.geomspace if log else np.linspace
    grid = build_grid(low, high, GRID_POINT_COUNT)
    rounded = [round(point) if is_integer else float(f"{point:.3g}") for point in grid[1:-1]]
    points = {low, high, *(point for point in rounded if low < point < high)}
    return Range(tuple(sorted(map(int if is_integer else float, points))), log)


def _parse_start_pipeline(text: str, space: Space) -> Pipeline:
    """Parse `text` and validate it against `space`. Omitted hyperparameters get default values."""
    nodes = []
    for node in parse_pipeline(text).nodes:
        parameters, values = space[node.operator].parameters, space[node.operator].default_values
        # A printed pipeline includes `rounds`. It is ignored, as early stopping selects it again.
        specified = {k: v for k, v in node.values.items() if k != "rounds" or k in parameters}
        for name, value in specified.items():
            if name not in parameters:
                raise build_unknown_name_error("parameter", name, parameters, node.operator)
            values[name] = clip_value(parameters[name], value)
            if values[name] != value:
                raise InputError(
                    f"{node.operator}.{name} = {value!r} is outside its range; change the range"
                )
        nodes.append(replace(node, values=values))
    pipeline = space.normalize_pipeline(Pipeline(nodes))
    if not space.allows_pipeline(pipeline):
        raise InputError(
            f"this space does not allow {text}; it must end in a learner, and satisfy the"
            " space's max_size, leaves, template and constraints on values"
        )
    return pipeline


def _update_portfolio(space: Space, added_names: Collection[str]) -> list[Pipeline]:
    """Return the portfolio's pipelines whose operators remain, with values clipped to the ranges.

    If any remain, a pipeline for each added learner is inserted after the first, the fastest.
    """
    operators = {op.name: op for op in space.operators}
    remaining = [p.nodes for p in space.portfolio if all(n.operator in operators for n in p.nodes)]
    added = [(Node(op.name),) for op in space.learners if op.name in added_names and remaining]
    pipelines = (
        Pipeline([replace(n, values=clip_values(operators[n.operator], n.values)) for n in nodes])
        for nodes in chain(remaining[:1], added, remaining[1:])
    )
    return list(dict.fromkeys(pipelines))
