"""Formatting of results and progress as plain text."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from botpot.config.experiment import DatasetConfig
from botpot.config.run_name import RunName
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import DatasetSummary

MAX_PIPELINE_LABEL_LENGTH = 30

RunSummary = Mapping[str, Any]
"""A run's state and results, as `botpot.execution.status.summarise_run` returns them."""


def print_message(text: str) -> None:
    """Print to standard error, so that standard output holds only results."""
    print(text, file=sys.stderr, flush=True)


def print_note(text: str) -> None:
    """Print a remark about the input or the results to standard error."""
    print_message(f"note: {text}")


def has_ended(run: RunSummary) -> bool:
    """Return whether `run` has finished or failed."""
    return run["state"] in ("finished", "failed")


def format_resume_command(directory: ExperimentDirectory) -> str:
    """Return the shell command that resumes the experiment, on SLURM if it was set up for that."""
    command = "submit" if directory.job_name_file.exists() else "run"
    return f"botpot {command} {shlex.quote(str(directory.path))}"


def format_duration(seconds: float) -> str:
    """Format `seconds` like ``45s``, ``2m05s`` or ``1h30m``."""
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"


def get_run_name(run: RunSummary) -> RunName:
    """Return the identifier of the run that `run` summarises."""
    return RunName(run["dataset"], run["method"], run["seed"])


def format_dataset_summary(config: DatasetConfig, summary: DatasetSummary) -> str:
    """Describe a dataset's size, task, splits, column types and notes."""
    line = (
        f"{config.name}: {summary.rows} rows, {summary.columns} columns; {config.task} of"
        f' "{config.target}" by {config.metric}; {summary.folds} folds,'
        f" {summary.test_rows} held out"
    )
    line += f', by the groups in "{config.groups}"' * bool(config.groups)
    line += f', in order of "{config.order_by}"' * bool(config.order_by)
    type_lines = [f"  {heading}: {names}" for heading, names in summary.kinds.items()]
    return "\n".join([line, *type_lines, *(f"  note: {note}" for note in summary.notes)])


def format_progress(run: RunSummary) -> str:
    """Return one line with a run's trial count, best score, and used budget or state."""
    parts = [f"{run['trials']} trials"]
    if run["cv_loss"] is not None:
        parts.append(f"best {run['metric']} {_format_score(run, 'cv_loss')}")
    if run["state"] != "running":
        return ", ".join([*parts, run["state"]])
    parts.append(f"{run['budget_spent']:.0%} of budget")
    if run["seconds_left"] is not None:
        parts.append(f"about {format_duration(run['seconds_left'])} left")
    return ", ".join(parts)


def format_fit_summary(run: RunSummary) -> str:
    """Return the output of `botpot fit`: the model's members, then each row that has a value."""
    members, test_row_count = run["members"] or [], run["test_rows"]
    single_score = len(members) > 1 and _format_score(run, "single_test_loss")
    rows: list[tuple[str, object]] = [
        ("Metric", run["metric"]),
        ("  cross-validated", _format_score(run, "cv_loss")),
        ("  held out", _format_score(run, "test_loss")),
        ("  held out, the best pipeline alone", single_score),
        ("  held out, ignoring the features", _format_score(run, "baseline_loss")),
    ]
    for trial in run["starts"] or ():
        score = trial["error"] if trial["loss"] is None else _format_score({**run, **trial}, "loss")
        label = trial["pipeline"][:MAX_PIPELINE_LABEL_LENGTH]
        rows.append((f"  cross-validated, your {label}", score))
    stop_reason = run["reason"] or "stopped early"
    latency = run["seconds_per_row"] and f"{test_row_count * run['seconds_per_row']:.2g} s"
    rows += [
        ("Trials", f"{run['trials']}, of which {run['failures']} failed; {stop_reason}"),
        ("Model", run["model"]),
        ("  size", run["model_bytes"] and f"{run['model_bytes'] / 1e6:.2g} MB"),
        (f"  predicting {test_row_count:,} rows", latency),
    ]
    lines = [f"{member['weight']:4.0%}  {member['pipeline']}" for member in members]
    lines += [f"Formula: {line}" for line in (run["formula"] or "").splitlines()]
    return "\n".join([*lines, format_table([row for row in rows if row[1] and row[1] != "-"])])


def format_run_table(runs: Sequence[RunSummary]) -> str:
    """Return a table with each run's state, progress and scores."""
    header = ("run", "state", "trials", "failed", "budget", "metric", "cv", "held out", "baseline")
    rows: list[tuple[object, ...]] = []
    for run in runs:
        progress = (run["state"], run["trials"], run["failures"], f"{run['budget_spent']:.0%}")
        scores = [_format_score(run, key) for key in ("cv_loss", "test_loss", "baseline_loss")]
        rows.append((get_run_name(run), *progress, run["metric"], *scores))
    return format_table([header, *rows])


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as left-aligned columns, with no wrapping or markup.

    rich takes half a second per 1,000 rows, and can wrap a cell that contains a tab.
    """
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def _format_score(run: RunSummary, loss_key: str) -> str:
    """Format a loss as the metric's value, which is its negative if higher is better."""
    if run[loss_key] is None:
        return "-"
    return f"{-run[loss_key] if run['higher_is_better'] else run[loss_key]:.6g}"
