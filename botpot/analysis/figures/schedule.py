"""The figure of a hyperparameter schedule from population-based training."""

import pandas as pd
from matplotlib.figure import Figure

from botpot.analysis.figures import style
from botpot.analysis.figures.style import LIGHT_GREY, NothingToDrawError
from botpot.analysis.results import Results
from botpot.pipelines import schedules
from botpot.pipelines.graph import Pipeline

N_COLUMNS = 3
MAX_LINEAR_RATIO = 20
"""A positive hyperparameter whose values span more than this factor gets a logarithmic axis."""


def schedule(
    results: Results, dataset: str | None = None, method: str | None = None, seed: int | None = None
) -> Figure:
    """Plot the hyperparameter schedule of the best trial in the best matching run.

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
        The loss, and each hyperparameter that any member changed, against the training rounds.
        Lines follow the best trial and its ancestors, and grey dots show the whole population.

    Raises
    ------
    InputError
        If the matching runs cover several datasets.
    NothingToDrawError
        If no trial is complete, or the best pipeline has no schedule.
    """
    run_names = results.find_runs(dataset, method, seed)
    if all(results.summaries[run]["cv_loss"] is None for run in run_names):
        raise NothingToDrawError("no trial is complete")
    name = results.find_best_run(dataset, method, seed)
    trials = results.trials_of(name, ["step", "key", "loss", "graph"]).dropna(subset="loss")
    best = trials.loc[trials.loss.idxmin()]
    lineage = [Pipeline.from_json(best.graph)]
    if not schedules.has_schedule(lineage[0]):
        raise NothingToDrawError("the best pipeline has no schedule")
    while parent := schedules.get_parent(lineage[0]):
        lineage.insert(0, parent)

    trials = trials[trials.step.between(best.step - len(lineage) + 1, best.step)]
    members = [Pipeline.from_json(graph) for graph in trials.graph]
    population = pd.DataFrame(map(schedules.get_settings, members), index=trials.key)
    population["loss"] = trials.loss.to_numpy()
    population = population.dropna(subset="rounds")
    phases = pd.DataFrame(map(schedules.get_settings, lineage), index=[p.key for p in lineage])
    changed = {key for p in members for _, changes in schedules.get_phases(p) for key in changes}

    n_rows = -(-(len(changed) + 1) // N_COLUMNS)
    title = style.format_run_title(name)
    figure, axes = style.create_figure(title, 0.6 + 1.9 * n_rows, n_rows, N_COLUMNS)
    colour, edges = style.get_colour(results, name.method), [0, *phases["rounds"]]
    axes[0].plot(population["rounds"], population.loss, ".", color=LIGHT_GREY)
    axes[0].plot(phases["rounds"], population.loss.reindex(phases.index), ".-", color=colour)
    visible_losses = population.loss.nsmallest(len(population) * 3 // 4)
    axes[0].set_ylim(style.compute_limits([best.loss, *visible_losses]))
    style.format_loss_axis(axes[0].yaxis, results, name.dataset)
    for ax, parameter in zip(axes[1:], sorted(changed), strict=False):
        values = population[parameter].astype(float)
        # Each dot is at the middle of the interval in which its value applied.
        ax.plot(population["rounds"] - edges[1] / 2, values, ".", color=LIGHT_GREY)
        lineage_values = phases[parameter].astype(float)
        ax.stairs(lineage_values, edges, baseline=None, color=colour, lw=1.8, zorder=3)
        ax.set_ylabel(style.format_label(parameter, 24))
        if isinstance(schedules.get_settings(lineage[0])[parameter], bool):
            ax.set_yticks([0, 1], ["no", "yes"])
        elif 0 < MAX_LINEAR_RATIO * values.min() < values.max():
            ax.set_yscale("log")
    for ax in axes[: len(changed) + 1]:
        style.format_integer_axis(ax.xaxis, "rounds")
    for ax in axes[len(changed) + 1 :]:
        ax.set_axis_off()
    return figure
