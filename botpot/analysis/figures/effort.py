"""Figures of CPU time by activity and of failures by operator."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from botpot.analysis import effort
from botpot.analysis.figures import style
from botpot.analysis.figures.style import GREY, NothingToDrawError
from botpot.analysis.results import Results
from botpot.evaluation.result import FAILURE_STATUSES

MAX_OPERATORS = 12
# Each fill is a (colour, hatch) pair. Only greys are used, because colours identify methods.
_FILLS = [("#bbbbbb", ""), ("#222222", ""), ("white", "////"), ("#767676", "xxxx"), ("white", "")]


def time_spent(results: Results, dataset: str) -> Figure:
    """Plot the CPU time on one dataset by activity and by learner.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.

    Returns
    -------
    matplotlib.figure.Figure
        On the left, each method's mean CPU time per run by activity, as if the cache were empty. On
        the right, the 12 learners with the largest percentages of the trials' CPU time.

    Raises
    ------
    NothingToDrawError
        If no trial has finished.
    """
    times = effort.time_spent(results, dataset)
    times = times[times.groupby(["method", "seed"]).cost.transform("sum") > 0]
    if times.empty:
        raise NothingToDrawError("no trial has finished")
    means = times.pivot_table("cost", "method", "activity", sort=False)
    seconds = effort.operators(results, dataset).set_index("operator").seconds
    percentages = (100 * seconds[seconds > 0] / seconds.sum()).nlargest(MAX_OPERATORS)
    height = 1.5 + 0.2 * max(len(means), len(percentages))
    figure, [left, right] = style.create_figure(dataset, height, 1, 2)
    style.add_legend(figure, _draw_stacked_bars(left, means))
    left.set_xlabel("CPU seconds per run")
    right.barh(range(len(percentages)), percentages, 0.7, color=GREY)
    style.set_row_labels(right, percentages.index, 26)
    right.set_xlabel("% of trials' time, by learner")
    return figure


def failures(results: Results, dataset: str | None = None) -> Figure:
    """Plot the failure rates of the 12 operators whose pipelines failed most often.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name. By default all datasets are included.

    Returns
    -------
    matplotlib.figure.Figure
        One bar per operator: the percentage of its trials that failed, stacked by failure status.

    Raises
    ------
    NothingToDrawError
        If no trial failed.
    """
    totals = effort.operators(results, dataset).set_index("operator")
    counts = totals[list(FAILURE_STATUSES)]
    percentages = 100 * counts.div(totals.trials, axis=0)
    worst = percentages[counts.any(axis=1)].sum(axis=1).nlargest(MAX_OPERATORS).index
    if worst.empty:
        raise NothingToDrawError("no trial failed")
    figure, [ax] = style.create_figure(dataset or "All datasets", 1.5 + 0.22 * len(worst))
    style.add_legend(figure, _draw_stacked_bars(ax, percentages.loc[worst]))
    labels = [f"{counts.loc[name].sum():,} of {totals.trials[name]:,}" for name in worst]
    ax.bar_label(ax.containers[-1], labels, padding=3, fontsize=9)
    ax.set_xlim(0, 1.25 * percentages.sum(axis=1).max())
    ax.set_xlabel("Failures, as % of the trials that contain the operator")
    return figure


def _draw_stacked_bars(ax: Any, widths: pd.DataFrame) -> dict[str, Any]:
    """Draw one bar per row of `widths`, with one segment per column. Return the legend handles."""
    starts, handles = widths.cumsum(axis=1) - widths, {}
    for key, (fill, hatch) in zip(widths, _FILLS, strict=False):
        if widths[key].any():
            options = {"color": fill, "hatch": hatch, "edgecolor": "black", "linewidth": 0.4}
            handles[key] = ax.barh(range(len(widths)), widths[key], 0.7, starts[key], **options)
    style.set_row_labels(ax, widths.index, 26)
    return handles
