"""Figures of the pipeline structures in the median run."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from scipy import stats

from botpot.analysis import structures
from botpot.analysis.budgets import read_trials_until
from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, GREY, LIGHT_GREY, NothingToDrawError
from botpot.analysis.results import Results

_COLOURMAP = ListedColormap(colormaps["viridis"](np.linspace(0.82, 0, 64)))
"""Viridis from green to purple, without its yellow end."""


def distributions(results: Results, dataset: str, baseline: str | None = None) -> Figure:
    """Plot Figure 1: the loss distribution of each non-dominated structure in the median run.

    The trials are those in the first 80% of the budget, before TPOT-BO-S would switch to Bayesian
    optimisation. The normal curves use the median and the scaled median absolute deviation, which
    are robust to a few very large losses.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    baseline
        The label of the method whose median run is shown. The default is the first ``tpot-base``,
        or else the first method.

    Returns
    -------
    matplotlib.figure.Figure
        One row per structure, the best first, with a tick for each trial and a normal curve. The
        dotted line is the lowest loss.

    Raises
    ------
    NothingToDrawError
        If no run of the baseline has a loss at 80% of its budget.
    """
    name = style.require_median_run(results, dataset, baseline)
    front = structures.structures(results, name, structures.BO_SWITCH_CUTOFF).query("front")
    trials = read_trials_until(results, name, structures.BO_SWITCH_CUTOFF, ["structure"])
    trials = trials.dropna(subset="loss")
    samples = [trials.loss[trials.structure == text].to_numpy() for text in front.structure]
    normals = [(np.median(s), stats.median_abs_deviation(s, scale="normal")) for s in samples]
    centres = [centre for centre, _ in normals]
    limits = style.compute_limits([*front.loss, *centres, sum(normals[0])], 0.15)
    figure, [ax] = style.create_figure(style.format_run_title(name), 1.3 + 0.5 * len(front))
    for row, (losses, (centre, scale)) in enumerate(zip(samples, normals, strict=True)):
        colour = style.get_colour(results, name.method) if row == 0 else GREY
        if scale:
            x = np.union1d(np.linspace(*limits, 200), centre + scale * np.linspace(-4, 4, 60))
            curve = row + 0.2 - 0.7 * np.exp(-(((x - centre) / scale) ** 2) / 2)
            ax.fill_between(x, row + 0.2, curve, color=colour, alpha=0.35, linewidth=0)
        ax.plot(losses, np.full(len(losses), row + 0.3), "|", color=colour, markersize=5)
    ax.axvline(front.loss.iloc[0], color=BLACK, linewidth=0.8, linestyle="dotted")
    # The labels are set afterwards, because `set_row_labels` would join their two lines.
    style.set_row_labels(ax, [""] * len(front))
    rows = zip(front.structure, front["size"], samples, strict=True)
    labels = [
        f"{style.format_label(text.replace('(data)', ''), 44)}\nsize {size}, n = {len(losses)}"
        for text, size, losses in rows
    ]
    ax.set_yticklabels(labels, fontsize=8)
    ax.set_xlim(limits)
    style.format_loss_axis(ax.xaxis, results, dataset)
    return figure


def top_structures(results: Results, dataset: str) -> Figure:
    """Plot Figure 4: the best structures before and after Bayesian optimisation (BO).

    Parameters
    ----------
    results
        The loaded results. The median run of the first ``tpot-bo-top`` method is shown.
    dataset
        The dataset name.

    Returns
    -------
    matplotlib.figure.Figure
        The lowest loss of each structure before and after BO, by its rank before BO. The dotted
        line is the loss of the first-ranked structure after BO.

    Raises
    ------
    NothingToDrawError
        If no run of ``tpot-bo-top`` on `dataset` has a loss at 80% of its budget.
    """
    methods = [results.methods[run.method] for run in results.find_runs(dataset)]
    method = next((method for method in methods if method.name == "tpot-bo-top"), None)
    if method is None:
        raise NothingToDrawError("the figure requires a run of the method tpot-bo-top")
    name = style.require_median_run(results, dataset, method.label)
    tuned = structures.tuned_structures(results, name, method.options["structures"])
    figure, [ax] = style.create_figure(style.format_run_title(name))
    ranks, colour = tuned.index + 1, style.get_colour(results, name.method)
    ax.vlines(ranks, tuned.before, tuned.after, color=LIGHT_GREY, zorder=1)
    [before] = ax.plot(ranks, tuned.before, "o", color=colour, alpha=0.5, markersize=9)
    [after] = ax.plot(ranks, tuned.after, "o", color=BLACK, markersize=4)
    first = ax.axhline(tuned.after.iloc[0], color=GREY, linewidth=0.8, linestyle="dotted")
    ax.set_ylim(style.compute_limits(tuned[["before", "after"]]))
    style.format_integer_axis(ax.xaxis, "Structure, by its rank before BO")
    style.format_loss_axis(ax.yaxis, results, dataset)
    style.add_legend(figure, {"before BO": before, "after BO": after, "the first, after BO": first})
    return figure


def diversity(results: Results, dataset: str, baseline: str | None = None) -> Figure:
    """Plot Figure 5: the structures in each generation's parent population in the median run.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    baseline
        The label of the method whose median run is shown. The default is the first ``tpot-base``,
        or else the first method.

    Returns
    -------
    matplotlib.figure.Figure
        On the left, the number of members by structure and generation. On the right, the number of
        distinct structures per generation.

    Raises
    ------
    NothingToDrawError
        If no run of the baseline has a loss at 80% of its budget, or the run has no populations.
    """
    name = style.require_median_run(results, dataset, baseline)
    counts = structures.diversity(results, name).sort_values("members")
    if counts.empty:
        raise NothingToDrawError(f"the median run of {name.method} has no parent population")
    title = style.format_run_title(name)
    figure, [left, right] = style.create_figure(title, 3.8, 1, 2, sharey=True, width_ratios=[4, 1])
    max_members = max(2, counts.groupby("generation").members.sum().max())
    width = np.clip(min(200 / counts.generation.max(), 600 / counts.order.max()), 1.5, 8)
    options = {"s": width**2, "cmap": _COLOURMAP, "norm": LogNorm(1, max_members), "linewidths": 0}
    points = left.scatter(counts.order, counts.generation, c=counts.members, marker="s", **options)
    ticks = [n for n in (1, 2, 5, 10, 20, 50, 100, 200, 500) if n <= max_members]
    colourbar = figure.colorbar(points, ax=left, ticks=ticks, format="{x:g}")
    colourbar.ax.yaxis.set_minor_locator(NullLocator())
    colourbar.ax.tick_params(labelsize=9)
    colourbar.set_label("Members", size=10)
    distinct = counts.groupby("generation").size()
    colour = style.get_colour(results, name.method)
    right.plot(distinct, distinct.index, ".-", markersize=2, color=colour)
    right.set(xlim=(0, max_members + 1), xlabel="Structures")
    right.xaxis.get_major_locator().set_params(nbins=2, integer=True)
    style.format_integer_axis(left.xaxis, "Structure, in order of first appearance")
    style.format_integer_axis(left.yaxis, "Generation")
    return figure


def pareto(results: Results, dataset: str, baseline: str | None = None) -> Figure:
    """Plot each method's Pareto front of loss against size, with the seed of the median run.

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
        One step line per method through its non-dominated structures. Grey dashes are the 100 best
        structures of each method.

    Raises
    ------
    NothingToDrawError
        If no run of the baseline has a loss at 80% of its budget.
    """
    seed = style.require_median_run(results, dataset, baseline).seed
    figure, [ax] = style.create_figure(f"{dataset}, seed {seed}")
    handles, visible_losses = {}, []
    for name in results.find_runs(dataset, seed=seed):
        ranked = structures.structures(results, name)
        if ranked.empty:
            continue
        front = ranked[ranked.front].sort_values("size")
        ax.plot(ranked["size"][:100], ranked.loss[:100], "_", color=LIGHT_GREY, zorder=1)
        options = style.get_line_style(results, name.method) | {"linewidth": 1, "markersize": 5}
        options["marker"] = style.get_marker(results, name.method)
        [handles[name.method]] = ax.step(front["size"], front.loss, where="post", **options)
        visible_losses += [*front.loss, *ranked.loss[:3]]
    ax.set_ylim(style.compute_limits(visible_losses))
    style.format_integer_axis(ax.xaxis, "Operators")
    style.format_loss_axis(ax.yaxis, results, dataset)
    style.add_legend(figure, handles)
    return figure
