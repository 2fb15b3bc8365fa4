"""Figures of the best loss so far as the budget is spent."""

import math
from itertools import pairwise

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from botpot.analysis import budgets
from botpot.analysis.effort import TUNING_SOURCES
from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, NothingToDrawError
from botpot.analysis.results import Results
from botpot.exceptions import build_unknown_name_error

WARM_UP_FRACTION = 0.1
"""The initial fraction of the budget that is ignored when the loss axis is scaled.

The first losses are so large that they would compress the rest of the curve.
"""
_AXIS_LABELS = {"evaluations": "Evaluations", "cpu_seconds": "CPU seconds"}


def convergence(results: Results, dataset: str, axis: budgets.Axis = "evaluations") -> Figure:
    """Plot each method's best CV loss so far against the budget spent.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    axis
        The measure of the budget spent: ``"evaluations"`` or ``"cpu_seconds"``.

    Returns
    -------
    matplotlib.figure.Figure
        One line per method for the median over its runs, in a band for the interquartile range. The
        first 10% of the budget may lie outside the axis limits.

    Raises
    ------
    InputError
        If `dataset` or `axis` is unknown.
    NothingToDrawError
        If no trial is complete.
    """
    if axis not in _AXIS_LABELS:
        raise build_unknown_name_error("axis", axis, _AXIS_LABELS)
    curves = budgets.convergence(results, dataset, axis)
    if curves.empty:
        raise NothingToDrawError("no trial is complete")
    figure, [ax] = style.create_figure(dataset, 3.8)
    handles, visible_losses, alpha = {}, [], min(0.15, 0.45 / curves.method.nunique())
    for method, curve in curves.groupby("method", sort=False):
        line_style = style.get_line_style(results, method)
        band_style = {"color": line_style["color"], "alpha": alpha, "linewidth": 0, "step": "post"}
        ax.fill_between(curve.spent, curve.low, curve.high, **band_style)
        marker = {"marker": style.get_marker(results, method), "markevery": [-1], "markersize": 4}
        [line] = ax.step(curve.spent, curve["median"], where="post", **line_style, **marker)
        n_runs, n_planned = int(curve.runs.iloc[0]), len(results.find_runs(dataset, method))
        handles[method + f" ({n_runs} of {n_planned})" * (n_runs < n_planned)] = line
        tail = curve[curve.spent >= WARM_UP_FRACTION * curve.spent.max()]
        visible_losses += [tail["median"].iloc[0], curve.low.iloc[-1], curve.high.iloc[-1]]
    ax.set(xlim=(0, None), ylim=style.compute_limits(visible_losses), xlabel=_AXIS_LABELS[axis])
    style.format_loss_axis(ax.yaxis, results, dataset, "Best CV")
    style.add_legend(figure, handles)
    return figure


def steps(results: Results, dataset: str, baseline: str | None = None) -> Figure:
    """Plot Figures 2 and 3: each method's best loss so far with the seed of the median run.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    baseline
        The label of the method whose median run gives the seed. The default is the first
        ``tpot-base``, or else the first method.

    Returns
    -------
    matplotlib.figure.Figure
        One subplot per other method, with the baseline as a thin line. A curve is black where the
        method was tuning hyperparameter values, and in the method's colour elsewhere.

    Raises
    ------
    NothingToDrawError
        If no run of the baseline has a loss at 80% of its budget.
    """
    median_run = style.require_median_run(results, dataset, baseline)
    curves = {}
    for name in results.find_runs(dataset, seed=median_run.seed):
        trials = results.course(name, ["source"])
        if trials.loss.notna().any():
            best = trials.loss.cummin().ffill()
            curves[name.method] = trials.assign(best=best).dropna(subset="best")
    methods = [method for method in curves if method != median_run.method] or [median_run.method]
    n_plots = len(methods)
    n_columns = 1 if n_plots == 1 else 3 if n_plots in (3, 5, 6) or n_plots > 8 else 2
    n_rows = math.ceil(n_plots / n_columns)
    title, height = f"{dataset}, seed {median_run.seed}", 1.5 + 1.7 * n_rows
    figure, axes = style.create_figure(title, height, n_rows, n_columns, sharex=True, sharey=True)
    reference, handles = curves[median_run.method], {}
    thin = style.get_line_style(results, median_run.method) | {"linewidth": 1, "where": "post"}
    for ax, method in zip(axes, methods, strict=False):
        if method != median_run.method:
            [handles[median_run.method]] = ax.step(reference.evaluations, reference.best, **thin)
        curve = curves[method]
        is_tuning = curve.source.isin(TUNING_SOURCES).to_numpy()
        points = curve[["evaluations", "best"]].to_numpy()
        # A segment is a maximal sequence of trials with the same `is_tuning`. It includes the
        # previous point, so that consecutive segments connect.
        starts = np.flatnonzero(np.diff(is_tuning, prepend=~is_tuning[0]))
        bounds = pairwise([*starts, len(points)])
        segments = [_make_step_vertices(points[max(start - 1, 0) : end]) for start, end in bounds]
        colours = [BLACK if is_tuning[i] else style.get_colour(results, method) for i in starts]
        ax.add_collection(LineCollection(segments, colors=colours, linewidths=2))
        ax.set_title(style.format_label(method, 30), fontsize=10)
    for ax in axes[len(methods) :]:
        ax.set_visible(False)
    visible_losses = [c.best.iloc[[int(WARM_UP_FRACTION * len(c)), -1]] for c in curves.values()]
    max_evaluations = max(c.evaluations.max() for c in curves.values())
    axes[0].set(xlim=(0, 1.02 * max_evaluations), ylim=style.compute_limits(visible_losses))
    for ax in axes[::n_columns]:
        style.format_loss_axis(ax.yaxis, results, dataset)
    for ax in axes[: len(methods)][-n_columns:]:
        ax.tick_params(labelbottom=True)
        ax.set_xlabel("Evaluations")
    style.add_legend(figure, handles | {"tuning values": Line2D([], [], color=BLACK, linewidth=2)})
    return figure


def generalisation(results: Results, dataset: str) -> Figure:
    """Plot the held-out loss against the CV loss of each run's incumbents.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.

    Returns
    -------
    matplotlib.figure.Figure
        One line per run through its incumbents, with a marker on the last one. A horizontal line
        indicates overfitting to the CV folds.

    Raises
    ------
    NothingToDrawError
        If no run has held-out losses for at least two incumbents.
    """
    all_incumbents = results.concat_runs(results.incumbents_of, results.find_runs(dataset))
    scored = all_incumbents.dropna(subset="test_loss")
    by_run = scored.groupby(["method", "seed"], sort=False)
    if scored.empty or by_run.size().max() < 2:
        raise NothingToDrawError("no run has held-out losses for two of its incumbents")
    figure, [ax] = style.create_figure(dataset, 4.0)
    handles, columns = {}, ["loss", "test_loss"]
    for method, incumbents in scored.groupby("method", sort=False):
        lines = [run[columns].to_numpy() for _, run in incumbents.groupby("seed")]
        colour, alpha = style.get_colour(results, method), max(0.2, by_run.ngroups**-0.35)
        ax.add_collection(LineCollection(lines, colors=colour, linewidths=0.8, alpha=alpha))
        ax.plot(incumbents.loss, incumbents.test_loss, ".", color=colour, markersize=3, alpha=alpha)
        mark = {"marker": style.get_marker(results, method), "mec": "white", "mew": 0.4}
        end_points = np.transpose([line[-1] for line in lines])
        [handles[method]] = ax.plot(*end_points, color=colour, linestyle="", zorder=3, **mark)
    # The axis limits use only the later half of each run's incumbents, or its last four, because
    # the first losses are so large that they would compress the rest.
    tail_lengths = np.maximum(4, by_run.loss.transform("size") / 2)
    tail = scored[by_run.cumcount(ascending=False) < tail_lengths]
    final = by_run.tail(1)
    for column, set_limits in zip(columns, (ax.set_xlim, ax.set_ylim), strict=True):
        visible_losses = [*final[column], tail[column].min(), tail[column].quantile(0.95)]
        set_limits(style.compute_limits(visible_losses))
    style.format_loss_axis(ax.xaxis, results, dataset)
    style.format_loss_axis(ax.yaxis, results, dataset, "Held-out")
    style.add_legend(figure, handles)
    return figure


def _make_step_vertices(points: np.ndarray) -> np.ndarray:
    """Return the vertices of a step line through `points` that holds each y until the next x."""
    corners = points[np.union1d(np.flatnonzero(np.diff(points[:, 1])) + 1, [0, len(points) - 1])]
    return np.column_stack([corners[:, 0].repeat(2)[1:], corners[:, 1].repeat(2)[:-1]])
