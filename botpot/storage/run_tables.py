"""Conversion of a run's steps and trials to DataFrames.

Finalization stores these as Parquet files, and analysis builds the same ones for an open run.
"""

from collections.abc import Mapping, Sequence

import pandas as pd

from botpot.search.records import Step, Trial

_TRIAL_DTYPES = {
    "number": "int64",
    "step": "int64",
    "source": "str",
    "pipeline": "str",
    "structure": "str",
    "size": "int64",
    "rows": "float64",
    "status": "str",
    "loss": "float64",
    "seconds": "float64",
    "cost": "float64",
    "fold_losses": "object",
    "error": "string",
    "started_at": "float64",
    "finished_at": "float64",
    "key": "str",
    "graph": "str",
}


def build_run_frames(
    steps: Sequence[Step], trials: Sequence[Trial], objectives: Mapping[str, bool]
) -> dict[str, pd.DataFrame]:
    """Return a run's "trials" and "populations" tables, by name."""
    trial_frame = build_trial_frame(trials, objectives)
    return {"trials": trial_frame, "populations": build_population_frame(steps, trials)}


def build_trial_frame(trials: Sequence[Trial], objectives: Mapping[str, bool]) -> pd.DataFrame:
    """Return one row for each finished trial.

    `objectives` maps the name of each additional objective to whether higher is better. Each gets a
    column, in which the stored loss is negated if higher is better.
    """
    trials = [trial for trial in trials if trial.is_finished]
    rows = []
    for trial in trials:
        pipeline = trial.resolved_pipeline
        derived = {
            "graph": pipeline.json,
            "pipeline": str(pipeline),
            "structure": pipeline.structure,
            "size": pipeline.size,
            "fold_losses": list(trial.fold_losses),
        }
        rows.append([derived[n] if n in derived else getattr(trial, n) for n in _TRIAL_DTYPES])
    frame = pd.DataFrame(rows, columns=list(_TRIAL_DTYPES)).astype(_TRIAL_DTYPES)
    for column in ("started_at", "finished_at"):
        frame[column] = pd.to_datetime(frame[column], unit="s", utc=True).dt.as_unit("ms")
    for index, (name, higher_is_better) in enumerate(objectives.items()):
        losses = [trial.objectives[index] if trial.objectives else None for trial in trials]
        frame[name] = pd.Series(losses, dtype="float64") * (-1 if higher_is_better else 1)
    return frame


def build_population_frame(steps: Sequence[Step], trials: Sequence[Trial]) -> pd.DataFrame:
    """Return a ``(step, number)`` row for each trial in each step's parent population.

    Parents that were dropped at the end of a CPU budget are omitted.
    """
    number_by_key = {trial.key: trial.number for trial in trials}
    parents = [(i, key) for i, step in enumerate(steps) for key in step.population]
    rows = [(i, number_by_key[key]) for i, key in parents if key in number_by_key]
    return pd.DataFrame(rows, columns=["step", "number"], dtype="int64")
