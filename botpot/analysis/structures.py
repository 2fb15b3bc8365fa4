"""The median run, and statistics of the pipeline structures in one run.

A structure is a pipeline's graph of operators, without its hyperparameter values.
"""

import numpy as np
import pandas as pd

from botpot.analysis.budgets import CutoffSpec, losses, read_trials_until
from botpot.analysis.results import Results
from botpot.config.run_name import RunName
from botpot.search.selection import find_pareto_front

BO_SWITCH_CUTOFF = "80%"
"""Where TPOT-BO-S switches from evolution to BO: after 80 of the paper's 100 generations."""


def baseline_of(results: Results, baseline: str | None = None) -> str:
    """Return the label of the method that the others are compared with.

    Parameters
    ----------
    results
        The loaded results.
    baseline
        A method label to validate and return.

    Returns
    -------
    str
        `baseline` if it is given. Otherwise the label of the first ``tpot-base`` or, if there is
        none, of the first method.

    Raises
    ------
    InputError
        If `baseline` is not in the results.
    """
    if baseline is not None:
        return results.find_runs(method=baseline)[0].method
    tpot_labels = [label for label, method in results.methods.items() if method.name == "tpot-base"]
    return (tpot_labels or list(results.methods))[0]


def median_run(
    results: Results, dataset: str, method: str | None = None, at: CutoffSpec = BO_SWITCH_CUTOFF
) -> RunName | None:
    """Return a method's run with the median CV loss at a budget cutoff.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    method
        The method label; by default, that of `baseline_of`. If the method has no run on `dataset`,
        the first method that has one is used.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``, or None for the end of each
        run.

    Returns
    -------
    RunName or None
        The median run or, for an even number of runs, the better of the middle two. None if no run
        has a loss at the cutoff.

    Raises
    ------
    InputError
        If `dataset` or `method` is unknown, or `at` is not a valid cutoff.
    """
    method = baseline_of(results, method)
    method = method if results.find_runs(dataset, method) else results.find_runs(dataset)[0].method
    run_losses = losses(results, at=at, dataset=dataset, method=method).dropna()
    seeds = run_losses.sort_values(["loss", "seed"]).seed.tolist()
    return RunName(dataset, method, seeds[(len(seeds) - 1) // 2]) if seeds else None


def structures(results: Results, name: RunName, at: CutoffSpec = None) -> pd.DataFrame:
    """Return the structures that have a complete trial in one run.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``. By default all trials count.

    Returns
    -------
    pandas.DataFrame
        One row per `structure`, the lowest loss first: its `size` in operators, the `number` and
        `loss` of its best trial, and its number of `trials`. `front` is true if the structure is
        better than every other of the same or a smaller size.

    Raises
    ------
    InputError
        If `at` is not a valid cutoff.
    """
    trials = read_trials_until(results, name, at, ["structure", "size"])
    best = trials.dropna(subset="loss").sort_values(["loss", "number"]).drop_duplicates("structure")
    best = best[["structure", "size", "number", "loss"]].reset_index(drop=True)
    best["trials"] = trials.structure.value_counts().reindex(best.structure).to_numpy()
    best["front"] = best.index.isin(find_pareto_front(best[["loss", "size"]].to_numpy()))
    return best


def tuned_structures(results: Results, name: RunName, count: int = 20) -> pd.DataFrame:
    """Return the effect of Bayesian optimisation (BO) on the best structures of one run.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.
    count
        The maximum number of structures. They are selected by their loss before the first BO trial.

    Returns
    -------
    pandas.DataFrame
        One row per `structure`, the best before BO first: its lowest loss `before` and `after` BO,
        and its number of BO `trials`.
    """
    trials = results.trials_of(name, ["structure", "source", "loss"])
    pre_bo_trials = trials[~(trials.source == "bo").cummax()]
    before = pre_bo_trials.groupby("structure", sort=False).loss.min().dropna().nsmallest(count)
    bo_losses = trials[trials.source == "bo"].groupby("structure").loss
    after = np.fmin(before, bo_losses.min().reindex(before.index))
    bo_counts = bo_losses.size().reindex(before.index, fill_value=0)
    return pd.DataFrame({"before": before, "after": after, "trials": bo_counts}).reset_index()


def diversity(results: Results, name: RunName) -> pd.DataFrame:
    """Count the members of each structure in each parent population of one run.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.

    Returns
    -------
    pandas.DataFrame
        One row per `generation` and `structure`, with its number of `members`. `order` numbers the
        structures by their first appearance in a population. `generation` and `order` start at 1.
    """
    trials = results.trials_of(name, ["number", "structure"])
    members = results.populations_of(name).merge(trials, on="number")
    members["generation"] = members.step.rank(method="dense").astype("int64")
    members["order"] = pd.factorize(members.structure)[0] + 1
    counts = members.groupby(["generation", "order", "structure"]).size()
    return counts.reset_index(name="members")
