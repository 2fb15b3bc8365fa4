"""The figure of a run's Pareto front over the metric and its other objectives."""

from matplotlib.figure import Figure

from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, LIGHT_GREY, NothingToDrawError
from botpot.analysis.results import Results

MAX_BACKGROUND_TRIALS = 1000
MAX_OBJECTIVES = 6


def front(
    results: Results, dataset: str | None = None, method: str | None = None, seed: int | None = None
) -> Figure:
    """Plot the Pareto front of the best matching run.

    Parameters
    ----------
    results
        The loaded results.
    dataset, method
        The dataset name and method label to match. None matches any value.
    seed
        The seed to match. None matches any seed.

    Returns
    -------
    matplotlib.figure.Figure
        One subplot of the loss against each of the first six objectives. Members of the final model
        are circled, and the 1,000 trials with the lowest losses are grey.

    Raises
    ------
    InputError
        If the matching runs cover several datasets, or none has a complete trial.
    """
    name = results.find_best_run(dataset, method, seed)
    members, trials = results.front_of(name), results.trials_of(name).dropna(subset="loss")
    if members.empty:
        raise NothingToDrawError("no trial is complete")
    objectives = list(results.get_objectives(name).items())[:MAX_OBJECTIVES]
    n_columns = min(3, len(objectives))
    n_rows = -(-len(objectives) // n_columns)
    title = style.format_run_title(name)
    figure, axes = style.create_figure(title, 0.8 + 2.6 * n_rows, n_rows, n_columns, sharey=True)
    others, selected = trials.nsmallest(MAX_BACKGROUND_TRIALS, "loss"), members[members.delivered]
    colour, handles = style.get_colour(results, name.method), {}
    ring_style = {"markersize": 11, "markerfacecolor": "none", "color": BLACK}
    for ax, (objective, is_maximised) in zip(axes, objectives, strict=False):
        [handles["other trials"]] = ax.plot(others[objective], others.loss, ".", color=LIGHT_GREY)
        [handles["the front"]] = ax.plot(members[objective], members.loss, "o", color=colour)
        if len(selected):
            [handles["delivered"]] = ax.plot(selected[objective], selected.loss, "o", **ring_style)
        direction = "higher" if is_maximised else "lower"
        label = f"{style.format_label(objective, 24)} ({direction} is better)"
        if (members[objective] % 1 == 0).all():
            style.format_integer_axis(ax.xaxis, label)
        ax.set_xlabel(label)
        ax.set_xlim(style.compute_limits([*members[objective], *others[objective][:20]], 0.12))
    for ax in axes[len(objectives) :]:
        ax.set_axis_off()
    axes[0].set_ylim(style.compute_limits([*members.loss, *others.loss[:20]], 0.12))
    for ax in axes[::n_columns]:
        style.format_loss_axis(ax.yaxis, results, name.dataset)
    style.add_legend(figure, handles)
    return figure
