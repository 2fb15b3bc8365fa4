"""The steps before and after the search that `fit`, `run`, `submit` and `prepare` share."""

import shlex
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from botpot.cli import display
from botpot.cli.display import print_message
from botpot.config.experiment import Experiment, read_experiment
from botpot.exceptions import InputError
from botpot.execution.status import read_status
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.manifest import Manifest
lazy from botpot.execution.initialization import initialize_experiment, resume_experiment

DEFAULT_OUTPUT_ROOT = Path("botpot-out")


@dataclass(frozen=True)
class ExperimentSource:
    """An experiment that a command was given, and the directory to run it in."""

    experiment: Experiment
    directory: ExperimentDirectory
    import_root: Path | None
    """The directory of the user's modules. None if the experiment is resumed from `directory`."""


def read_source(path: Path, out: Path | None) -> ExperimentSource:
    """Read an experiment file, or the manifest of an experiment directory to resume.

    `out` is the value of ``--out``, which applies only to an experiment file.
    """
    if not path.is_dir():
        directory = ExperimentDirectory(out or DEFAULT_OUTPUT_ROOT / path.stem)
        return ExperimentSource(read_experiment(path), directory, path.parent.absolute())
    if out:
        raise InputError(f"--out needs an experiment file, but {path} is a directory to resume")
    directory = ExperimentDirectory(path)
    return ExperimentSource(directory.read_manifest().experiment, directory, None)


def initialize_or_resume(source: ExperimentSource, address: str | None = None) -> Manifest:
    """Make the experiment ready for workers, and print a summary of each dataset.

    `address` selects the database of a new experiment.
    """
    directory = source.directory
    if source.import_root is None:
        manifest = resume_experiment(directory)
    else:
        manifest = initialize_experiment(
            source.experiment, directory, import_root=source.import_root, address=address
        )
    for config in manifest.experiment.datasets:
        print_message(display.format_dataset_summary(config, manifest.tables[config.name]))
    print_message(f"Follow it with: botpot status {shlex.quote(str(directory.path))}")
    return manifest


def print_results(directory: ExperimentDirectory) -> list[dict[str, Any]]:
    """Print the table of runs and any formulas, and return the run summaries."""
    runs = read_status(directory)["runs"]
    print(display.format_run_table(runs))
    for run in runs:
        for line in (run["formula"] or "").splitlines():
            print(f"{display.get_run_name(run)}: {line}")
    print(f"Results are in {directory.path}")
    return runs


def report_exit_code(runs: list[dict[str, Any]], stop_signal: signal.Signals | None) -> int:
    """Return 128 + `stop_signal` if it is set, or else print any failed runs and return 1 or 0."""
    if stop_signal:
        return 128 + stop_signal
    failed_runs = [run for run in runs if run["state"] == "failed"]
    for run in failed_runs:
        print_message(f"error: {display.get_run_name(run)}: {run['reason']}")
    return 1 if failed_runs else 0
