"""The tables of Kenny et al. (GECCO 2023) for any experiment. Lower losses are better."""

import pandas as pd

from botpot.analysis.budgets import BudgetCutoff, CutoffSpec, losses, read_trials_until
from botpot.analysis.results import Results
from botpot.analysis.statistics import summarise
from botpot.analysis.structures import BO_SWITCH_CUTOFF, baseline_of, median_run, structures
from botpot.config.run_name import RunName
from botpot.pipelines.graph import Pipeline

STATISTICS = ["best", "worst", "median", "mean", "sd", "runs", "missing"]


def run_counts(results: Results) -> pd.DataFrame:
    """Count the runs, trials and CPU time of each method on each dataset.

    Parameters
    ----------
    results
        The loaded results.

    Returns
    -------
    pandas.DataFrame
        One row per `dataset` and `method`: the numbers of `finished`, `failed` and `unfinished`
        runs, and their total `trials`, `failed_trials` and `cpu_seconds`.
    """
    runs = results.runs
    counts = runs[["dataset", "method"]].assign(
        finished=runs.state == "finished",
        failed=runs.state == "failed",
        unfinished=~runs.state.isin(["finished", "failed"]),
        trials=runs.trials,
        failed_trials=runs.failures,
        cpu_seconds=runs.cpu_seconds,
    )
    return counts.groupby(["dataset", "method"], sort=False).sum().reset_index()


def results_table(
    results: Results, loss: str = "cv_loss", at: CutoffSpec = None, baseline: str | None = None
) -> pd.DataFrame:
    """Return Tables 2 and 5: summary statistics of each method's losses over the seeds.

    Parameters
    ----------
    results
        The loaded results.
    loss
        The loss to summarise, as in `botpot.analysis.budgets.losses`.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``. By default it is the end of
        each run.
    baseline
        The baseline's label. The default is the first ``tpot-base``, or else the first method.

    Returns
    -------
    pandas.DataFrame
        One row per `dataset` and `statistic`, and one column per method. The statistics are `best`,
        `worst`, `median`, `mean`, `sd`, `runs` and `missing`. If `at` is None and the baseline is a
        ``tpot-base``, an extra first column has the baseline at 80% of its budget, where TPOT-BO-S
        switches to Bayesian optimisation.

    Raises
    ------
    InputError
        If `loss` or `baseline` is unknown, or `at` is not a valid cutoff.
    """
    summary = summarise(_collect_losses(results, loss, at, baseline))
    long = summary.set_index(["dataset", "method"])[STATISTICS].rename_axis(columns="statistic")
    levels = [results.datasets, STATISTICS]
    index = pd.MultiIndex.from_product(levels, names=["dataset", "statistic"])
    wide = long.stack().unstack("method").reindex(index=index, columns=summary.method.unique())
    return wide.rename_axis(columns=None)


def median_run_table(
    results: Results, loss: str = "cv_loss", baseline: str | None = None
) -> pd.DataFrame:
    """Return Table 3: each method's final loss with the seed of the baseline's median run.

    Parameters
    ----------
    results
        The loaded results.
    loss
        The loss to show, as in `botpot.analysis.budgets.losses`.
    baseline
        The baseline's label. The default is the first ``tpot-base``, or else the first method.

    Returns
    -------
    pandas.DataFrame
        One row per dataset that has a median run, indexed by `dataset` and `seed`. The columns are
        those of `results_table`.

    Raises
    ------
    InputError
        If `loss` or `baseline` is unknown.
    """
    run_losses = _collect_losses(results, loss, None, baseline)
    wide = run_losses.pivot(index=["dataset", "seed"], columns="method", values="loss")
    median_runs = _find_median_runs(results, baseline, BO_SWITCH_CUTOFF)
    keys = [(run.dataset, run.seed) for run in median_runs]
    return wide.loc[keys, run_losses.method.unique()].rename_axis(columns=None)


def structure_table(
    results: Results, baseline: str | None = None, at: CutoffSpec = BO_SWITCH_CUTOFF
) -> pd.DataFrame:
    """Return Table 4: the structures in the baseline's median run at a budget cutoff.

    Parameters
    ----------
    results
        The loaded results.
    baseline
        The baseline's label. The default is the first ``tpot-base``, or else the first method.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``.

    Returns
    -------
    pandas.DataFrame
        One row per dataset that has a median run: the `dataset` and `seed`, and the numbers of
        trials (`evaluated`), distinct `structures` and `non_dominated` structures. The last three
        columns describe the best pipeline, which Bayesian optimisation would tune next: its numbers
        of `operators` and tunable hyperparameters (`values`), and the number of trials with its
        structure (`matching`).

    Raises
    ------
    InputError
        If `baseline` is unknown, or `at` is not a valid cutoff.
    """
    rows = []
    for name in _find_median_runs(results, baseline, at):
        trials = read_trials_until(results, name, at, ["structure", "graph"])
        by_structure = structures(results, name, at)
        best = by_structure.iloc[0]
        pipeline = Pipeline.from_json(trials.graph[trials.number == best.number].item())
        tunable = [key for key in pipeline.values if not key.endswith((".rounds", ".schedule"))]
        totals = (len(trials), trials.structure.nunique(), by_structure.front.sum())
        rows.append((name.dataset, name.seed, *totals, len(pipeline), len(tunable), best.trials))
    columns = ["evaluated", "structures", "non_dominated", "operators", "values", "matching"]
    return pd.DataFrame(rows, columns=["dataset", "seed", *columns])


def _find_median_runs(results: Results, baseline: str | None, at: CutoffSpec) -> list[RunName]:
    run_names = [median_run(results, dataset, baseline, at) for dataset in results.datasets]
    return [name for name in run_names if name]


def _collect_losses(
    results: Results, loss: str, at: CutoffSpec, baseline: str | None
) -> pd.DataFrame:
    """Return the loss of each run.

    If `at` is None and the baseline is a ``tpot-base``, prepend its losses at `BO_SWITCH_CUTOFF` as
    an extra method.
    """
    run_losses, label = losses(results, loss, at), baseline_of(results, baseline)
    method = results.methods[label]
    if at is not None or method.name != "tpot-base":
        return run_losses
    first_run = results.find_runs(method=label)[0]
    axis, limit = BudgetCutoff.parse(BO_SWITCH_CUTOFF).resolve_limit(results, first_run)
    generations, remainder = divmod(limit, method.options["population"])
    is_whole_generation = axis == "evaluations" and not remainder
    cutoff_text = f"{generations:g} generations" if is_whole_generation else BO_SWITCH_CUTOFF
    switch_losses = losses(results, loss, BO_SWITCH_CUTOFF, method=label)
    return pd.concat([switch_losses.assign(method=f"{label} at {cutoff_text}"), run_losses])
