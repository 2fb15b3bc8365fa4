"""Live progress on standard error: progress bars on a terminal, and plain lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from botpot.cli import display
from botpot.db.records import OPEN_STATES, Progress
from botpot.execution.status import summarise_run
from botpot.storage.manifest import Manifest

MAX_PROGRESS_BARS = 10
BAR_WIDTH = 12
MAX_LINE_INTERVAL_SECONDS = 30
"""The time after which a run's progress line is printed again, even without an improvement."""

ProgressCallback = Callable[[list[Progress]], None]


@contextmanager
def display_progress(manifest: Manifest) -> Iterator[ProgressCallback]:
    """Yield a callback that updates the display with the progress of a list of runs."""
    if not sys.stderr.isatty():
        yield _LinePrinter(manifest)
        return
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield lambda runs: live.update(_render_bars(runs, manifest), refresh=True)


def _render_bars(runs: list[Progress], manifest: Manifest) -> Table:
    """Return a bar for each run that a worker owns, and one for the total of several runs."""
    grid = Table.grid(padding=(0, 2))
    for progress in [progress for progress in runs if progress.run.keeper_id][:MAX_PROGRESS_BARS]:
        run = summarise_run(progress, manifest)
        bar = ProgressBar(total=1, completed=run["budget_spent"], width=BAR_WIDTH)
        grid.add_row(bar, Text(f"{progress.run.name}\n{display.format_progress(run)}"))
    if len(runs) > 1:
        ended_count = sum(progress.run.state not in OPEN_STATES for progress in runs)
        bar = ProgressBar(total=len(runs), completed=ended_count, width=BAR_WIDTH)
        grid.add_row(bar, f"{ended_count} of {len(runs)} runs have ended")
    return grid


class _LinePrinter:
    """A callback that prints a line when a run improves or ends, and periodically in between."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._last_printed: dict[int, tuple[float | None, float]] = {}
        """The best loss and the time of the last line, by run ID."""

    def __call__(self, runs: list[Progress]) -> None:
        now = time.monotonic()
        for progress in runs:
            run, best_loss = progress.run, progress.statistics.best_loss
            last_loss, last_time = self._last_printed.get(run.id, (None, 0.0))
            is_due = best_loss != last_loss or now - last_time > MAX_LINE_INTERVAL_SECONDS
            if run.state not in OPEN_STATES and run.id in self._last_printed:
                del self._last_printed[run.id]
            elif run.keeper_id and is_due:
                self._last_printed[run.id] = (best_loss, now)
            else:
                continue
            line = display.format_progress(summarise_run(progress, self._manifest))
            display.print_message(f"{run.name}: {line}")
