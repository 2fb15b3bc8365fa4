"""The commands that list operators and trials, predict with a model, and export it."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import typer

from botpot.cli import options
from botpot.cli.options import DirectoryArgument, make_flag, make_option
from botpot.exceptions import InputError, build_unknown_name_error
lazy from botpot.analysis import Results, load
lazy from botpot.analysis.leaderboard import format_front, leaderboard
lazy from botpot.cli import display
lazy from botpot.cli.display import print_message, print_note
lazy from botpot.config.run_name import RunName
lazy from botpot.data.options import FileOptions, Task
lazy from botpot.export.model_export import EXPORTED_FILES, export_model
lazy from botpot.export.predictions import predict_file, write_csv, write_predictions
lazy from botpot.settings import add_import_root
lazy from botpot.spaces.definition import SpaceDefinition
lazy from botpot.spaces.registry import build_example_space

DatasetName = Annotated[str | None, make_option("Dataset to use, if there are several.", "NAME")]
MethodLabel = Annotated[
    str | None, make_option("Method of the run to use. Default: the lowest CV loss.", "LABEL")
]
Seed = Annotated[
    int | None, make_option("Seed of the run to use. Default: the lowest CV loss.", "N")
]
TrialNumber = Annotated[
    int | None, make_option("Fit and use trial N instead of the run's final model.", "N", min=0)
]


def list_operators(
    space: options.SpaceName = "default",
    task: Annotated[
        str | None,
        make_option("Task to list: regression or classification. Default: both.", "TASK"),
    ] = None,
) -> None:
    """List a search space's operators and hyperparameter ranges.

    A space can depend on the dataset. The list is that of a small dataset.
    """
    add_import_root(Path.cwd())
    if task not in (None, *(tasks := get_args(Task))):
        raise build_unknown_name_error("task", str(task), tasks)
    setting = options.read_space_option(space)
    space_config = setting if isinstance(setting, str) else SpaceDefinition.parse(setting, space)
    for task_name in [name for name in tasks if task in (None, name)]:
        for pool_name, pool in build_example_space(space_config, task_name).get_pools().items():
            print(f"{pool_name} for {task_name}")
            for operator in pool:
                print(f"  {operator.name}")
                for name, parameter in operator.parameters.items():
                    print(f"    {name}: {parameter}")


def show_leaderboard(
    directory: DirectoryArgument,
    dataset: DatasetName = None,
    count: Annotated[int, make_option("Number of trials to list. Default: 10.", "N", min=1)] = 10,
) -> None:
    """Show the best pipelines of each dataset.

    Each row is the best trial of one structure, which is a pipeline without its hyperparameters.
    """
    results = load(directory)
    for name in [dataset] if dataset else results.datasets:
        metric, sign = results.get_metric(name)
        rows = [
            (f"{sign * t.loss:.6g}", f"{t.cost:.1f}", t.method, t.seed, t.number, t.pipeline)
            for t in leaderboard(results, name, count).itertuples()
        ]
        header = (f"CV {metric}", "CPU s", "method", "seed", "trial", f"pipeline for {name}")
        print(display.format_table([header, *rows]))


def show_front(
    directory: DirectoryArgument,
    dataset: DatasetName = None,
    method: MethodLabel = None,
    seed: Seed = None,
) -> None:
    """Show a run's Pareto front.

    It consists of the trials that no other trial dominates in the metric and the objectives.
    """
    front = format_front(*_select_run(directory, dataset, method, seed))
    rows = [[f"{x:.6g}" if isinstance(x, float) else x for x in row] for row in front.to_numpy()]
    print(display.format_table([list(front), *rows]))


def predict_rows(
    directory: DirectoryArgument,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The file of rows to predict.")],
    proba: Annotated[bool, make_flag("Add class probability columns.", "--proba")] = False,
    out: Annotated[
        Path | None,
        make_option("CSV or Parquet file to write. Default: CSV on standard output.", "FILE"),
    ] = None,
    keep: Annotated[
        list[str] | None, make_option("Input column to copy to the output. Repeatable.", "COL")
    ] = None,
    dataset: DatasetName = None,
    method: MethodLabel = None,
    seed: Seed = None,
    trial: TrialNumber = None,
    delimiter: options.Delimiter = None,
    decimal: options.DecimalSeparator = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    dates: options.DateOrder = None,
    sheet: options.Sheet = None,
) -> None:
    """Predict each row of a file with a run's model.

    Columns are matched by name, so their order does not matter.
    """
    file_settings = options.build_file_options(delimiter, decimal, encoding, header, dates, sheet)
    file_options = FileOptions.parse(file_settings)
    if out and out.exists() and data.exists() and out.samefile(data):
        raise InputError(f"{out} is the file to predict; choose another name")
    results, run_name = _select_run(directory, dataset, method, seed)
    predict = partial(predict_file, trial=trial, proba=proba, keep=keep or (), on_note=print_note)
    blocks = predict(results, run_name, data, file_options)
    has_escaped = write_predictions(blocks, out) if out else write_csv(blocks, sys.stdout.buffer)
    if has_escaped:
        print_note("text that looks like a formula has a ' before it; Parquet keeps it as it is")


def export_run(
    directory: DirectoryArgument,
    out: Annotated[
        Path | None,
        make_option(
            "Output directory. Default: DIR/export, or DIR/export-N with --trial N.", "DIRECTORY"
        ),
    ] = None,
    dataset: DatasetName = None,
    method: MethodLabel = None,
    seed: Seed = None,
    trial: TrialNumber = None,
) -> None:
    """Export a run's model as a pickle and as a script.

    The files are the fitted model (model.pkl), the library versions (versions.json), a script that
    refits the model (model.py) and its training data (training.parquet).
    """
    results, run_name = _select_run(directory, dataset, method, seed)
    default_name = "export" if trial is None else f"export-{trial}"
    output_directory = out or results.directory.path / default_name
    export_model(results, run_name, output_directory, trial)
    print(*(output_directory / file_name for file_name in EXPORTED_FILES), sep="\n")


def _select_run(
    directory: Path, dataset_name: str | None, method: str | None, seed: int | None
) -> tuple[Results, RunName]:
    """Load the results, and return them with the matching run that has the lowest CV loss."""
    results = load(directory)
    run_name = results.find_best_run(dataset_name, method, seed)
    if len(results.summaries) > 1 or results.summaries[run_name]["state"] != "finished":
        print_message(f"Using {run_name}, which is {results.summaries[run_name]['state']}.")
    return results, run_name
