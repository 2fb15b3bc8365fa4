"""The diagram of a pipeline's graph."""

from collections import defaultdict
from itertools import accumulate
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

from botpot.analysis.figures import style
from botpot.analysis.figures.style import BLACK, GREY, NothingToDrawError
from botpot.analysis.results import Results
from botpot.pipelines.graph import DATA, Node, Pipeline

# All lengths and coordinates in this module are in inches.
BOX_WIDTH, LINE_HEIGHT, GAP = 2.1, 0.135, 0.3
_ARROW_STYLE: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 8, "color": BLACK, "lw": 0.8}


def pipeline(
    results: Results, dataset: str | None = None, method: str | None = None, seed: int | None = None
) -> Figure:
    """Draw the single pipeline with the lowest CV loss in the matching runs.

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
        One box per operator with its hyperparameter values, from the input data at the top to the
        final estimator at the bottom.

    Raises
    ------
    InputError
        If the matching runs cover several datasets.
    NothingToDrawError
        If no trial is complete.
    """
    run_names = results.find_runs(dataset, method, seed)
    if len({name.dataset for name in run_names}) > 1:
        results.get_single_run(dataset, method, seed)  # Several runs match, so this raises.
    if not (ranked_runs := results.sort_runs_by_loss(run_names)):
        raise NothingToDrawError("no trial is complete")
    trials = results.trials_of(name := ranked_runs[0], ["number", "loss", "graph"])
    number, _, graph = trials.loc[trials.loss.idxmin()]
    title = f"{style.format_run_title(name)}, trial {number}"
    return _draw_graph(Pipeline.from_json(graph), title, style.get_colour(results, name.method))


def _draw_graph(graph: Pipeline, title: str, root_colour: str) -> Figure:
    """Draw `graph` in layers by depth, so that no edge passes behind a box."""
    nodes = {DATA: Node("data", inputs=()), **dict(enumerate(graph.nodes))}
    depths = {DATA: 0}
    for index, node in enumerate(graph.nodes):
        depths[index] = 1 + max(depths[source] for source in node.inputs)
    # An edge's route has one `(source, target, depth)` waypoint per layer. A waypoint with
    # `source == target` is that node's box.
    routes = [
        [(source, source, depths[source])]
        + [(source, target, depth) for depth in range(depths[source] + 1, depths[target])]
        + [(target, target, depths[target])]
        for target, node in nodes.items()
        for source in dict.fromkeys(node.inputs)
    ]
    # A layer maps each of its waypoints to a width. An edge that crosses it gets a zero-width slot.
    layers: defaultdict[int, dict[tuple[int, int], float]] = defaultdict(dict)
    for source, target, depth in (waypoint for route in routes for waypoint in route):
        layers[depth][source, target] = BOX_WIDTH if source == target else 0.0
    heights = {index: LINE_HEIGHT * (len(node.values) + 1.8) for index, node in nodes.items()}
    layer_heights = [max(heights[i] for i in nodes if depths[i] == d) for d in range(len(layers))]
    tops = [0.0, *accumulate(height + GAP for height in layer_heights)]
    centres, width = {}, style.WIDTH_INCHES
    for depth, slots in layers.items():
        right_edges = list(accumulate(slot_width + GAP / 2 for slot_width in slots.values()))
        width = max(width, right_edges[-1])
        for (slot, slot_width), right in zip(slots.items(), right_edges, strict=True):
            centres[*slot, depth] = right - (slot_width + GAP / 2 + right_edges[-1]) / 2

    figure = Figure((width, tops[-1] + 0.2))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-width / 2, width / 2), ylim=(tops[-1] - 0.2, -0.4))
    ax.set_axis_off()
    ax.text(0, -0.2, style.format_label(title, 80), ha="center", va="center", fontsize=11)
    for index, node in nodes.items():
        x, y = centres[index, index, depths[index]], tops[depths[index]]
        edge_colour = root_colour if index == len(graph) - 1 else GREY
        corner = (x - BOX_WIDTH / 2, y)
        ax.add_patch(Rectangle(corner, BOX_WIDTH, heights[index], fc="#f6f6f6", ec=edge_colour))
        name = style.format_label(node.operator, 28)
        ax.text(x, y + LINE_HEIGHT, name, ha="center", va="center", fontsize=9, weight="bold")
        for row, (key, value) in enumerate(node.values.items(), 2):
            text = style.format_label(f"{key} = {value:{'.4g' * isinstance(value, float)}}", 36)
            ax.text(x, y + LINE_HEIGHT * row, text, ha="center", va="center", fontsize=8)
    for start, *crossings, end in routes:
        points = [(centres[start], tops[start[2]] + heights[start[0]])]
        points += [(centres[start], tops[start[2] + 1] - GAP)]
        for via in crossings:
            points += [(centres[via], tops[via[2]]), (centres[via], tops[via[2] + 1] - GAP)]
        ax.plot(*zip(*points, strict=True), color=BLACK, linewidth=0.8)
        tip_x = min(max(points[-1][0], centres[end] - BOX_WIDTH / 3), centres[end] + BOX_WIDTH / 3)
        tip = (tip_x, tops[end[2]])
        ax.add_patch(FancyArrowPatch(points[-1], tip, shrinkA=0, shrinkB=0, **_ARROW_STYLE))
    return figure
