"""The experiment with one run that `botpot fit` and the estimators build from their arguments."""

from typing import Any

from botpot.config.experiment import DatasetConfig, Experiment


def build_single_run(
    *,
    dataset: dict[str, Any],
    method: dict[str, Any],
    seed: int,
    ensemble: int | None,
    budget: dict[str, Any],
    default_time_seconds: float,
    validation: dict[str, Any],
    name: str = "",
    **other_settings: Any,
) -> Experiment:
    """Return the experiment with one dataset, one method and one seed.

    Each dictionary has the keys of the corresponding table of an experiment file. Unlike in a file,
    the data splits depend on `seed`, and `refit` defaults to true.

    Parameters
    ----------
    ensemble
        The maximum ensemble size. Unless it is None, it overrides that option of `method`.
    default_time_seconds
        The wall-time budget that applies if `budget` sets no limit.
    name
        The experiment's name, which also prefixes each error. The default is the dataset's name.
    **other_settings
        Other top-level keys of an experiment file.

    Raises
    ------
    InputError
        If a setting is invalid.
    """
    if all(limit is None for limit in budget.values()):
        budget = budget | {"time": default_time_seconds}
    settings = {
        "name": name or DatasetConfig.parse(dataset).name,
        "datasets": [dataset],
        "methods": [method if ensemble is None else method | {"ensemble": ensemble}],
        "seeds": [seed],
        "budget": budget,
        "validation": {"split_per_seed": True, **validation},
        "refit": True,
    }
    return Experiment.parse(settings | other_settings, name)
