"""Figures that compare the methods by their final losses."""

import math
from typing import Literal

import numpy as np
from matplotlib.figure import Figure

from botpot.analysis import budgets, statistics
from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, GREY, LIGHT_GREY, NothingToDrawError
from botpot.analysis.results import Results


def final_losses(results: Results, dataset: str, at: budgets.CutoffSpec = None) -> Figure:
    """Plot the CV and held-out loss of every run on one dataset.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``. By default it is the end of
        each run.

    Returns
    -------
    matplotlib.figure.Figure
        A strip plot with one row per method and a black line at its median, for each of the two
        losses that any run has.

    Raises
    ------
    NothingToDrawError
        If no run has a loss.
    """
    methods = list(dict.fromkeys(name.method for name in results.find_runs(dataset)))
    frames = {}
    for label, column in (("CV", "cv_loss"), ("Held-out", "test_loss")):
        if len(frame := budgets.losses(results, column, at, dataset).dropna()):
            frames[label] = frame
    if not frames:
        raise NothingToDrawError("no run has a loss yet")
    height = 1.2 + 0.32 * len(methods)
    figure, axes = style.create_figure(dataset, height, 1, len(frames), sharey=True)
    for ax, (label, frame) in zip(axes, frames.items(), strict=True):
        for method, losses in frame.groupby("method").loss:
            row = methods.index(method)
            colour, marker = style.get_colour(results, method), style.get_marker(results, method)
            y = row + np.linspace(-0.25, 0.25, len(losses) + 2)[1:-1]
            ax.plot(losses, y, linestyle="", markersize=4, alpha=0.8, color=colour, marker=marker)
            ax.vlines(losses.median(), row - 0.35, row + 0.35, color=BLACK, linewidth=1.2)
        style.set_row_labels(ax, methods)
        ax.set_xlim(style.compute_limits(frame.loss))
        ax.xaxis.get_major_locator().set_params(nbins=4)
        style.format_loss_axis(ax.xaxis, results, dataset, label)
    return figure


def critical_difference(
    results: Results,
    loss: str = "cv_loss",
    at: budgets.CutoffSpec = None,
    over: Literal["runs", "datasets"] = "runs",
) -> Figure:
    """Plot a critical difference diagram of the methods' mean ranks.

    Parameters
    ----------
    results
        The loaded results.
    loss
        The loss to rank by, as in `botpot.analysis.budgets.losses`.
    at
        The budget cutoff, such as ``8000``, ``"30m"`` or ``"80%"``. By default it is the end of
        each run.
    over
        The blocks to rank within, as in `botpot.analysis.statistics.rank`.

    Returns
    -------
    matplotlib.figure.Figure
        The mean ranks on one axis. A black bar joins methods that do not differ significantly in
        the Friedman and Nemenyi tests.

    Raises
    ------
    NothingToDrawError
        If there are fewer than two methods, or no block has a loss for every method.
    """
    ranking = statistics.rank(budgets.losses(results, loss, at), over)
    if math.isnan(ranking.p):
        raise NothingToDrawError(
            "the figure requires two or more methods that all have a loss on one dataset and seed"
        )
    ranks, groups, n_methods = ranking.mean_ranks, ranking.groups, len(ranking.mean_ranks)
    blocks = f"{ranking.blocks} {'datasets' if over == 'datasets' else 'pairs of dataset and seed'}"
    title = f"{blocks}{f' ({ranking.excluded_blocks} excluded)' * bool(ranking.excluded_blocks)}"
    # The better half of the methods is labelled on the left. The y axis points down, and the labels
    # start at `label_top`, below the bars of the groups.
    n_left, label_top = math.ceil(n_methods / 2), 0.5 + 0.45 * len(groups)
    height = 1.3 + 0.24 * (label_top + n_left)
    figure, [ax] = style.create_figure(f"{title}; Friedman p = {ranking.p:.2g}", height)
    for i, (method, rank) in enumerate(ranks.items()):
        is_left, colour = i < n_left, style.get_colour(results, method)
        y, label_x = label_top + (i if is_left else n_methods - 1 - i), 1 if is_left else n_methods
        ax.plot([rank, rank, label_x], [0, y, y], color=colour, clip_on=False)
        label = f"{style.format_label(method, 28)} ({rank:.2f})"
        offset, alignment = (-4, "right") if is_left else (4, "left")
        options = {"textcoords": "offset points", "ha": alignment, "va": "center", "fontsize": 9}
        ax.annotate(label, (label_x, y), (offset, 0), **options)
    for group_index, (low, high) in enumerate(groups):
        y = 0.4 + 0.45 * group_index
        ax.plot([low, high], [y, y], color=BLACK, linewidth=3, clip_on=False)
    ax.set(xlim=(1, n_methods), ylim=(label_top + n_left - 0.5, 0))
    ax.set(xticks=range(1, n_methods + 1), yticks=[])
    ax.spines[["left", "bottom"]].set_visible(False)
    ax.spines["top"].set(visible=True, color=GREY)
    ax.xaxis.set(ticks_position="top", label_position="top")
    ax.tick_params(color=LIGHT_GREY)
    ax.set_xlabel(f"Mean rank; the critical difference is {ranking.critical_difference:.2f}")
    return figure
