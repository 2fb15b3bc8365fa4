"""Permutation importance of a dataset's raw columns on the held-out rows."""

import warnings
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from botpot.analysis.results import Results
from botpot.config.run_name import RunName
from botpot.data.columns import to_epoch_days
from botpot.evaluation.problem import Problem
from botpot.exceptions import InputError
from botpot.pipelines.ensemble import Ensemble, compute_predictions

MAX_COLUMNS = 100
MAX_ROWS, MIN_ROWS = 2000, 200
"""Bounds on the rows to predict per column."""
MAX_REPEATS = 10
"""The maximum number of times that a held-out set smaller than the row budget is repeated."""
MIN_DATE_CORRELATION = 0.999
"""Date columns with a higher correlation are shuffled together."""


def importance(results: Results, name: RunName, seconds: float = 3.0) -> pd.DataFrame:
    """Compute the permutation importance of each column for a run's model.

    The importance is the increase in held-out loss when the column is shuffled, for a model that
    was not fitted on the held-out rows. The loss is log loss for classification, and for regression
    whichever of MSE and MAE is closer to the metric. If the dataset has more than 100 columns, only
    100 are measured: non-numeric columns first, then those most correlated with the target.

    This unpickles the model, so call it only on directories that you trust.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.
    seconds
        The approximate time limit. To meet it, only some held-out rows may be used, and only the
        models from some of an ensemble's folds.

    Returns
    -------
    pandas.DataFrame
        One row per `column`, the most important first: the mean `increase` in loss and its standard
        `error`. Date columns that are almost perfectly correlated are shuffled together, and have
        one row.

    Raises
    ------
    InputError
        If the run has no held-out loss.
    """
    run, manifest = results.summaries[name], results.get_manifest(name)
    if run["test_loss"] is None:
        raise InputError(f"{name} has no held-out loss")
    problem = results.load_problem(name)
    model = results.model(name.dataset, name.method, name.seed)
    with warnings.catch_warnings(action="ignore"):
        # A refit includes the held-out rows, unless they come from a separate test file.
        if manifest.experiment.refit and not problem.dataset.test_row_count:
            model = _build_without_holdout(model, problem)
        columns = _select_columns(problem)
        row_budget = seconds / max(run["seconds_per_row"] * len(columns), 1e-9)
        if isinstance(model, Ensemble) and len(model.copies_) > 1 and row_budget < MAX_ROWS:
            fold_count = max(1, int(len(model.copies_) * row_budget / MAX_ROWS))
            row_budget *= len(model.copies_) / fold_count
            model.copies_ = model.copies_[:fold_count]
        max_rows = int(np.clip(row_budget, MIN_ROWS, MAX_ROWS))
        return _permute_columns(model, problem, columns, max_rows)


def _build_without_holdout(model: Any, problem: Problem) -> Any:
    """Return a version of `model` that is not fitted on the held-out rows.

    An ensemble keeps only its fold models, if it has any. Otherwise a clone is fitted on the
    training rows.
    """
    if isinstance(model, Ensemble) and model.copies_:
        model = copy(model)
        model.whole_ = None
        return model
    return problem.fit_model(clone(model), problem.splits.train)


def _select_columns(problem: Problem) -> list[str]:
    """Return at most `MAX_COLUMNS` column names.

    Non-numeric columns have priority. Numeric ones are ordered by their absolute Spearman
    correlation with the target, or by the largest with any class indicator.
    """
    X, indices = problem.dataset.X, problem.splits.train[:MAX_ROWS]
    if X.shape[1] <= MAX_COLUMNS:
        return list(X)
    y, X_numeric = problem.dataset.y[indices], X.iloc[indices].select_dtypes("number")
    classes = problem.proxy_loss.classes
    targets = y[:, None] if classes is None else y[:, None] == classes
    X_ranks, y_ranks = (pd.DataFrame(array).rank() for array in (X_numeric.to_numpy(), targets))
    X_ranks, y_ranks = (((r - r.mean()) / r.std()).fillna(0) for r in (X_ranks, y_ranks))
    relevance = pd.Series(np.abs(X_ranks.T @ y_ranks).max(axis=1).to_numpy(), X_numeric.columns)
    return relevance.reindex(X.columns, fill_value=np.inf).nlargest(MAX_COLUMNS).index.tolist()


def _permute_columns(
    model: Any, problem: Problem, columns: list[str], max_rows: int
) -> pd.DataFrame:
    """Return the importance of each column, predicting at most `max_rows` rows per column."""
    rng, test_indices = np.random.default_rng(0), problem.splits.test
    indices = rng.permutation(test_indices)[:max_rows]
    n_repeats = min(MAX_REPEATS, max_rows // len(indices))
    X = problem.dataset.X.iloc[np.tile(indices, n_repeats)]
    y = np.tile(problem.dataset.y[indices], n_repeats)
    proxy = problem.proxy_loss.select_rows(indices)
    scale = 1 if proxy.sample_weight is None else proxy.sample_weight / proxy.sample_weight.mean()

    def compute_row_losses(frame: pd.DataFrame) -> np.ndarray:
        """Return the weighted loss of each held-out row, averaged over its repeats."""
        inputs = proxy.compute_inputs(compute_predictions(model, frame, proxy.classes), y)
        return scale * proxy.compute_row_losses(inputs).reshape(n_repeats, -1).mean(axis=0)

    unshuffled_losses, records = compute_row_losses(X), []
    for group in _group_correlated_dates(X, columns):
        shuffled, permutation = X.copy(deep=False), rng.permutation(len(X))
        for column in group:
            shuffled[column] = X[column].array[permutation]
        increases = pd.Series(compute_row_losses(shuffled) - unshuffled_losses)
        records.append((" and ".join(group), increases.mean(), increases.sem()))
    frame = pd.DataFrame(records, columns=["column", "increase", "error"])
    return frame.sort_values("increase", ascending=False, ignore_index=True)


def _group_correlated_dates(X: pd.DataFrame, columns: list[str]) -> list[list[str]]:
    """Partition `columns` into the groups that are shuffled together.

    Almost perfectly correlated dates, such as the start and end of a trip, form one group, because
    shuffling one alone would produce unrealistic durations. Every other column is its own group.
    """
    days = {name: to_epoch_days(X[name]) for name in columns if X[name].dtype.kind == "M"}
    correlated = pd.DataFrame(days).corr() > MIN_DATE_CORRELATION
    groups: dict[str, list[str]] = {}
    for name in columns:
        key = correlated[name].idxmax() if name in correlated and correlated[name].any() else name
        groups.setdefault(key, []).append(name)
    return list(groups.values())
