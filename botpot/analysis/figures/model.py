"""Diagnostic figures of one run's final model on the held-out rows."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, GREY, LIGHT_GREY, NothingToDrawError
from botpot.analysis.results import Results
from botpot.config.run_name import RunName

MAX_POINTS = 3000
MAX_CLASSES = 15
MAX_COLUMNS = 20
MAX_BINS = 10
MIN_ROWS_PER_BIN = 20


def residuals(results: Results, name: RunName) -> Figure:
    """Plot the target and the residual against the prediction, for a regression run.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.

    Returns
    -------
    matplotlib.figure.Figure
        Two scatter plots of at most 3,000 held-out rows.

    Raises
    ------
    NothingToDrawError
        If the run has no held-out predictions, or its task is not regression.
    """
    rows = _read_held_out(results, name, "regression")
    rows = rows.iloc[:: len(rows) // MAX_POINTS + 1]
    figure, [left, right] = style.create_figure(name.dataset, 3.4, 1, 2)
    options = {"color": style.get_colour(results, name.method), "alpha": 0.5, "markersize": 3}
    left.plot(rows.prediction, rows.target, ".", rasterized=True, **options)
    left.axline((rows.target.mean(),) * 2, slope=1, color=BLACK, linewidth=0.8)
    right.plot(rows.prediction, rows.target - rows.prediction, ".", rasterized=True, **options)
    right.axhline(0, color=BLACK, linewidth=0.8)
    target_name = results.get_manifest(name).experiment.get_dataset(name.dataset).target
    left.set(xlabel="Prediction", ylabel=style.format_label(target_name))
    right.set(xlabel="Prediction", ylabel="Residual")
    return figure


def confusion(results: Results, name: RunName) -> Figure:
    """Plot the confusion matrix of a classification run on the held-out rows.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.

    Returns
    -------
    matplotlib.figure.Figure
        The counts for the 15 most frequent classes, with one row per true class. Each cell is
        shaded by its fraction of the true class.

    Raises
    ------
    NothingToDrawError
        If the run has no held-out predictions, or its task is not classification.
    """
    rows = _read_held_out(results, name, "classification")
    labels = pd.concat([rows.target, rows.prediction]).value_counts().index[:MAX_CLASSES]
    labels = labels.sort_values()
    counts = pd.crosstab(rows.target, rows.prediction).reindex(labels, columns=labels, fill_value=0)
    fractions = counts.div(rows.target.value_counts().reindex(labels), axis=0).fillna(0).to_numpy()
    figure, [ax] = style.create_figure(name.dataset, 2.0 + 0.27 * len(labels))
    ax.imshow(fractions, cmap="Greys", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts.to_numpy()):
        colour = "white" if fractions[row, column] > 0.55 else BLACK
        ax.text(column, row, count or "", ha="center", va="center", color=colour, fontsize=9)
    tick_labels = [style.format_label(label, 20) for label in labels]
    rotation = {"rotation": 40, "ha": "right"} if sum(map(len, tick_labels)) > 70 else {}
    ax.set_xticks(range(len(labels)), tick_labels, **rotation)
    ax.set_yticks(range(len(labels)), tick_labels)
    ax.set(xlabel="Predicted", ylabel="True")
    return figure


def calibration(results: Results, name: RunName) -> Figure:
    """Plot the calibration curve of a classification run on the held-out rows.

    With two classes, the curve is for the class with the lower mean predicted probability. With
    more, it is for the most probable class of each row.

    Parameters
    ----------
    results
        The loaded results.
    name
        The run.

    Returns
    -------
    matplotlib.figure.Figure
        The observed frequency against the predicted probability, in at most 10 bins of equal count,
        with 95% Wilson intervals.

    Raises
    ------
    NothingToDrawError
        If the run has no held-out predictions, its task is not classification, or all predicted
        probabilities are 0 or 1.
    """
    rows = _read_held_out(results, name, "classification")
    probabilities = rows.loc[:, rows.columns.str.startswith("p(")]
    if probabilities.isin([0, 1]).all(axis=None):
        raise NothingToDrawError("the model predicts only labels, not probabilities")
    true_columns = "p(" + rows.target.astype("str") + ")"
    if probabilities.shape[1] == 2:
        column = probabilities.mean().idxmin()
        predicted, observed, label = probabilities[column], true_columns == column, column[2:-1]
    else:
        predicted = probabilities.max(axis=1)
        observed = true_columns == probabilities.idxmax(axis=1)
        label = "the most probable class"
    n_bins = int(np.clip(len(rows) // MIN_ROWS_PER_BIN, 1, MAX_BINS))
    bin_indices = (predicted.rank(method="first") - 1) * n_bins // len(rows)
    bins = pd.DataFrame({"predicted": predicted, "observed": observed}).groupby(bin_indices)
    means = bins.mean()
    # Wilson's score interval has a nonzero width even if a bin's frequency is 0 or 1.
    tests = [stats.binomtest(group.sum(), len(group)) for _, group in bins["observed"]]
    low, high = np.transpose([test.proportion_ci(method="wilson") for test in tests])
    figure, [ax] = style.create_figure(name.dataset)
    colour = style.get_colour(results, name.method)
    ax.axline((0, 0), slope=1, color=BLACK, linewidth=0.8)
    ax.vlines(means.predicted, low, high, color=colour, alpha=0.5)
    ax.plot(means.predicted, means.observed, "o-", color=colour, markersize=4)
    ax.set_xlabel(f"Predicted probability of {style.format_label(label)}")
    ax.set_ylabel("Observed frequency")
    return figure


def importances(found: pd.DataFrame, title: str = "") -> Figure:
    """Plot permutation importances as horizontal bars.

    Parameters
    ----------
    found
        The DataFrame that `botpot.analysis.importance.importance` returns.
    title
        The figure's title.

    Returns
    -------
    matplotlib.figure.Figure
        The first 20 rows of `found`, with 95% confidence intervals.
    """
    top = found[:MAX_COLUMNS]
    figure, [ax] = style.create_figure(title, 1.1 + 0.2 * len(top))
    error_bars = {"xerr": 1.96 * top.error.fillna(0), "error_kw": {"linewidth": 0.8}}
    ax.barh(range(len(top)), top.increase, 0.7, color=LIGHT_GREY, edgecolor=GREY, **error_bars)
    ax.axvline(0, color=BLACK, linewidth=0.8)
    style.set_row_labels(ax, top.column)
    ax.set_xlabel("Increase in held-out loss when the column is shuffled")
    return figure


def _read_held_out(results: Results, run_name: RunName, task: str) -> pd.DataFrame:
    """Return a run's held-out predictions, which must exist and be for `task`."""
    if (rows := results.held_out_of(run_name)) is None:
        raise NothingToDrawError("the run has no held-out predictions")
    if results.summaries[run_name]["task"] != task:
        raise NothingToDrawError(f"the figure requires a {task} run, which {run_name} is not")
    return rows
