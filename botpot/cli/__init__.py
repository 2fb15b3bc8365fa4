"""The command-line interface. Imports are lazy, so that `--help` loads no numeric library.

The docstring of a command function is its help text, and its parameter names are the option names.
"""

import atexit
import gc
import logging
import sys
import warnings
from pathlib import Path
from typing import Annotated
lazy import getpass
lazy import socket

import typer

from botpot.cli import db, fit, models, options
from botpot.cli.options import DirectoryArgument, ExperimentArgument, make_flag, make_option
from botpot.exceptions import BotpotError, InputError
lazy from botpot.analysis import load
lazy from botpot.analysis.dashboard import HOST, Dashboard
lazy from botpot.analysis.report import write_report
lazy from botpot.cli import cluster, local
lazy from botpot.cli.status import show_logs, show_status
lazy from botpot.execution.child_process import start_fork_server
lazy from botpot.storage.experiment_directory import ExperimentDirectory

GC_THRESHOLD = 50_000
"""The number of allocations between garbage collections of the youngest generation."""

app = options.make_group(
    "Find a scikit-learn pipeline for a dataset by evolution and Bayesian optimisation."
)
app.add_typer(db.app, name="db")
app.command("fit")(fit.fit_dataset)
app.command("predict")(models.predict_rows)
app.command("export")(models.export_run)
app.command("leaderboard")(models.show_leaderboard)
app.command("front")(models.show_front)
app.command("operators")(models.list_operators)


@app.command("run")
def run_experiment(
    experiment: ExperimentArgument,
    out: options.OutputDirectory = None,
    workers: options.Workers = None,
) -> None:
    """Run an experiment on this machine.

    Repeating the command resumes the experiment.
    """
    start_fork_server()
    raise typer.Exit(local.run_experiment(experiment, out, workers))


@app.command("submit")
def submit_experiment(
    experiment: ExperimentArgument,
    out: options.OutputDirectory = None,
    profile: options.SiteProfile = None,
    wait: Annotated[bool, make_flag("Show progress until all runs end.", "--wait")] = False,
    dry_run: Annotated[
        bool, make_flag("Only print the batch script and its core-hours.", "--dry-run")
    ] = False,
) -> None:
    """Run an experiment on SLURM.

    Repeating the command resumes the experiment, and submits only the jobs that are missing.
    """
    exit_code = cluster.submit_experiment(experiment, out, profile, wait=wait, dry_run=dry_run)
    raise typer.Exit(exit_code)


@app.command("prepare")
def prepare_experiment(experiment: ExperimentArgument, out: options.OutputDirectory = None) -> None:
    """Initialise an experiment without starting workers.

    The command prints the experiment directory, which `botpot worker` takes. It needs PostgreSQL.
    """
    raise typer.Exit(cluster.prepare_experiment(experiment, out))


@app.command("worker")
def start_worker(
    directory: DirectoryArgument,
    workers: options.Workers = None,
    per_run: Annotated[
        int, make_option("Number of workers assigned to each run. Default: 1.", "N", min=1)
    ] = 1,
    lease: Annotated[
        str, make_option("Time without a heartbeat before tasks are reassigned. Default: 60s.", "T")
    ] = "60s",
) -> None:
    """Run a worker for an existing experiment.

    The exit code is 0 when the worker is no longer needed, and 75 after SIGUSR2 if its SLURM job
    should be requeued.
    """
    start_fork_server()
    raise typer.Exit(local.join_experiment(directory, workers, per_run, lease))


@app.command("status")
def print_status(
    directory: DirectoryArgument,
    as_json: options.AsJson = False,
    watch: Annotated[bool, make_flag("Repeat until all runs end.", "--watch")] = False,
) -> None:
    """Show runs, workers, SLURM jobs and running evaluations."""
    show_status(directory, as_json=as_json, watch=watch)


@app.command("logs")
def print_logs(
    directory: DirectoryArgument,
    lines: Annotated[int, make_option("Number of lines per log. Default: 20.", "N", min=1)] = 20,
    follow: Annotated[bool, make_flag("Keep printing new lines.", "--follow")] = False,
) -> None:
    """Print the last lines of each job and worker log.

    The most recently modified log is printed last.
    """
    show_logs(directory, lines, follow=follow)


@app.command("cancel")
def cancel_experiment(directory: DirectoryArgument) -> None:
    """Stop an experiment's SLURM jobs and workers.

    Finished trials are kept, so the experiment can be resumed.
    """
    raise typer.Exit(cluster.cancel_experiment(directory))


@app.command("report")
def create_report(
    directories: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="An experiment directory, or several to merge."),
    ],
    out: Annotated[
        Path | None,
        make_option("Output directory, required when merging. Default: DIR/report.", "DIRECTORY"),
    ] = None,
    baseline: Annotated[
        str | None,
        make_option("Method to compare with. Default: tpot-base, or else the first.", "METHOD"),
    ] = None,
    at: Annotated[
        str | None,
        make_option("Compare at a budget cutoff: 8000 (evaluations), 30m (CPU) or 80%.", "CUTOFF"),
    ] = None,
    refit: Annotated[
        bool, make_flag("First refit incumbents that have no held-out loss.", "--refit")
    ] = False,
) -> None:
    """Write an HTML report of the results.

    Its tables are also written as CSV and LaTeX, and its figures as PNG and PDF.
    """
    results = load(*directories)
    if refit:
        results.score_incumbents()
    print(write_report(results, out, baseline=baseline, at=at))


@app.command("dashboard")
def serve_dashboard(directory: DirectoryArgument, port: options.Port = None) -> None:
    """Serve the Optuna dashboard for an experiment.

    It is read-only and listens on the loopback interface. The command prints its URL, and the SSH
    command that forwards its port to another machine.
    """
    dashboard = Dashboard(ExperimentDirectory(directory), port or 0)
    tunnel = f"{dashboard.port}:{HOST}:{dashboard.port} {getpass.getuser()}@{socket.gethostname()}"
    print(f"From another machine, first run: ssh -L {tunnel}\nOpen {dashboard.url}", flush=True)
    dashboard.server.serve_forever()


def main() -> None:
    """Run the CLI. An expected error prints no traceback, and exits with 2 for bad input or 1."""
    # The libraries allocate many objects and few of them become garbage. Collections during import
    # and at exit would take a quarter of a short command's time.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("botpot").addHandler(handler)
    try:
        app(prog_name="botpot")
    except BotpotError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {prefix}{error.strerror or error}")
    except MemoryError:
        sys.exit("error: there is not enough memory for this dataset")
