"""Helpers shared by all figures: colours, layout, axes and the formatting of user text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from botpot.analysis.results import Results
from botpot.analysis.structures import BO_SWITCH_CUTOFF, baseline_of, median_run
from botpot.config.run_name import RunName
from botpot.exceptions import InputError

WIDTH_INCHES = 7.0
"""The figure width, which is the full text width of a two-column paper."""
BLACK, GREY, LIGHT_GREY = "#000000", "#767676", "#cccccc"

# Six colours are from Okabe and Ito's palette and three from Tol's. Black and the greys are
# reserved for elements that do not represent a method.
_METHOD_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_METHOD_COLOURS += ["#332288", "#882255", "#999933"]
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
_MARKERS = "osD^vP<X>"


class NothingToDrawError(InputError):
    """The results lack the data that a figure requires. The message gives the reason."""


def require_median_run(results: Results, dataset_name: str, method: str | None) -> RunName:
    """Return the median run of `method`, or raise `NothingToDrawError` if there is none."""
    if (run_name := median_run(results, dataset_name, method)) is None:
        label = baseline_of(results, method)
        raise NothingToDrawError(f"no run of {label} has spent {BO_SWITCH_CUTOFF} of its budget")
    return run_name


def get_colour(results: Results, method: str) -> str:
    """Return a method's colour, which is the same in every figure."""
    return _METHOD_COLOURS[list(results.methods).index(method) % len(_METHOD_COLOURS)]


def get_line_style(results: Results, method: str) -> dict[str, Any]:
    """Return a method's line properties. The dash pattern changes each time the colours repeat."""
    cycle = list(results.methods).index(method) // len(_METHOD_COLOURS)
    line_style = _LINE_STYLES[cycle % len(_LINE_STYLES)]
    return {"color": get_colour(results, method), "linestyle": line_style}


def get_marker(results: Results, method: str) -> str:
    """Return a method's marker. The markers shift by one each time the colours repeat."""
    cycle, index = divmod(list(results.methods).index(method), len(_MARKERS))
    return _MARKERS[(index + cycle) % len(_MARKERS)]


def format_label(text: object, max_length: int = 40) -> str:
    """Put `text` on one line, elide its middle beyond `max_length`, and escape mathtext."""
    label = " ".join(str(text).split())
    if len(label) > max_length:
        label = f"{label[: max_length // 2]}…{label[1 - (max_length + 1) // 2 :]}"
    return label.replace("$", r"\$")


def format_run_title(run_name: RunName) -> str:
    """Return the title for a figure of one run."""
    return f"{run_name.dataset}, {run_name.method}, seed {run_name.seed}"


def create_figure(
    title: str, height: float = 3.4, n_rows: int = 1, n_columns: int = 1, **options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure that is `height` inches tall, and its axes in row-major order.

    `options` are passed to `Figure.subplots`.
    """
    figure = Figure((WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(format_label(title, 80), fontsize=11)
    axes = list(figure.subplots(n_rows, n_columns, squeeze=False, **options).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_size(10)
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    return figure, axes


def add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend below the figure, in as many columns as fit. `handles` is keyed by label."""
    labels = [format_label(label) for label in handles]
    n_columns = min(len(labels), 105 // (max(map(len, labels)) + 8))
    options: dict[str, Any] = {"loc": "outside lower center", "frameon": False, "fontsize": 9}
    figure.legend(list(handles.values()), labels, ncols=n_columns, **options)


def set_row_labels(ax: Any, names: Iterable[object], max_length: int = 32) -> None:
    """Label the y positions 0, 1, ... of `ax` with `names`, from top to bottom."""
    labels = [format_label(name, max_length) for name in names]
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def format_integer_axis(axis: Any, label: str) -> None:
    """Label `axis`, and restrict its ticks to integers."""
    axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_label_text(label)


def format_loss_axis(axis: Any, results: Results, dataset_name: str, prefix: str = "CV") -> None:
    """Label an axis of losses with the dataset's metric, in the metric's own sign.

    Call this after setting the limits, because it inverts the axis if higher is better.
    """
    metric, sign = results.get_metric(dataset_name)
    # Adding 0 turns -0.0 into 0.0.
    axis.set_major_formatter(FuncFormatter(lambda loss, _: f"{sign * loss + 0:.7g}"))
    axis.set_inverted(sign < 0)
    metric = metric if ":" in metric else metric.replace("_", " ")
    axis.set_label_text(format_label(f"{prefix} {metric}".strip()))


def compute_limits(values: Any, padding: float = 0.06) -> tuple[float, float]:
    """Return axis limits around `values`, with a margin of `padding` times their range per side."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    margin = max(padding * (high - low), 1e-5 * abs(low)) if high > low else 0.02 * (abs(low) or 1)
    return low - margin, high + margin
