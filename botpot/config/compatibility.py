"""The check that new settings are compatible with the experiment stored in a directory.

Seeds, methods and datasets may be added, the early termination criteria may change, and the budget
may increase if all existing methods are open-ended. Any other change would mix trials that are not
comparable.
"""

from typing import Any

from pydantic import BaseModel

from botpot.config.experiment import Budget, Experiment
lazy from botpot.config.method_defaults import resolve_methods
lazy from botpot.search.methods.registry import find_method


def list_changed_fields(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return `(key, old_value, new_value)` for each key of `old` whose value differs in `new`.

    A key that is missing from `new` counts as None.
    """
    return [(key, value, new.get(key)) for key, value in old.items() if new.get(key) != value]


def find_conflicts(old: Experiment, new: Experiment) -> list[str]:
    """Return a message for each change that prevents `new` from resuming `old`.

    The methods of `new` must already have their defaults resolved.
    """
    # A method option that was introduced after `old` was stored counts as having its default.
    old = old.model_copy(update={"methods": resolve_methods(old, old.population or 2)})
    conflicts = _describe_changes("", old, new, {"space", "objectives", "refit"})
    conflicts += _describe_changes("validation.", old.validation, new.validation)
    conflicts += _describe_changes("operators.", old.operators, new.operators)
    conflicts += [f"seed {seed} was removed" for seed in old.seeds if seed not in new.seeds]
    for section, id_field in (("method", "label"), ("dataset", "name")):
        new_configs = {getattr(config, id_field): config for config in getattr(new, f"{section}s")}
        for old_config in getattr(old, f"{section}s"):
            name = getattr(old_config, id_field)
            if new_config := new_configs.get(name):
                conflicts += _describe_changes(f'{section} "{name}": ', old_config, new_config)
            else:
                conflicts.append(f'{section} "{name}" was removed')
    if new.budget != old.budget:
        change = f"the budget was {old.budget} and is now {new.budget}"
        scheduled = [m.label for m in old.methods if not find_method(m.name).open_ended]
        if not _is_budget_extension(new.budget, old.budget):
            conflicts.append(f"{change}, but it can only grow")
        elif scheduled:
            conflicts.append(f"{change}, but the schedule of {', '.join(scheduled)} depends on it")
    return conflicts


def _is_budget_extension(new: Budget, old: Budget) -> bool:
    """Return whether `new` sets the same limits as `old`, each to an equal or larger value."""
    pairs = zip(new.model_dump().values(), old.model_dump().values(), strict=True)
    return all(after == before or (after and before and after > before) for after, before in pairs)


def _describe_changes(
    prefix: str, old: BaseModel, new: BaseModel, include: Any = None
) -> list[str]:
    """Return a message for each changed field among `include`, which defaults to all fields."""
    # A dataset's files may move, because their content is compared separately.
    dumps = (config.model_dump(include=include, exclude={"path", "test"}) for config in (old, new))
    changes = list_changed_fields(*dumps)
    return [f"{prefix}{key} was {before!r} and is now {after!r}" for key, before, after in changes]
