"""The `botpot fit` command, which converts its options to an experiment with one run."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from botpot.cli import options
from botpot.cli.options import make_option, omit_none
from botpot.exceptions import InputError
lazy from botpot.cli import local
lazy from botpot.config.experiment import DEFAULT_METHOD
lazy from botpot.config.single_run import build_single_run
lazy from botpot.execution.child_process import start_fork_server
lazy from botpot.settings import add_import_root

DEFAULT_TIME_SECONDS = 600

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="The dataset: a CSV, Parquet, spreadsheet or ARFF file; openml:ID; or sklearn:NAME.",
    ),
]


def _make_list_option(help_text: str, metavar: str, *flags: str) -> Any:
    return make_option(f"{help_text}. Repeatable.", metavar, *flags)


def fit_dataset(
    data: DataArgument,
    target: Annotated[str | None, make_option("Column to predict; -1 is the last.", "COL")] = None,
    time: Annotated[
        str | None,
        make_option("Wall-time budget, like 90s or 2h. Default: 10m without --evaluations.", "T"),
    ] = None,
    evaluations: Annotated[int | None, make_option("Number of pipelines to evaluate.", "N")] = None,
    patience: Annotated[
        int | None, make_option("Stop after N consecutive trials without improvement.", "N")
    ] = None,
    stop_score: Annotated[
        float | None, make_option("Stop when the cross-validated metric reaches X.", "X")
    ] = None,
    metric: Annotated[
        str | None,
        make_option("Scorer to optimise: a name or MODULE:NAME. Default: mse or log_loss.", "NAME"),
    ] = None,
    objective: Annotated[
        list[str] | None,
        _make_list_option("Extra objective, like nodes, complexity, gap or a scorer", "NAME"),
    ] = None,
    task: Annotated[
        str | None, make_option("Task: regression or classification. Default: inferred.", "TASK")
    ] = None,
    drop: Annotated[list[str] | None, _make_list_option("Column to ignore", "COL")] = None,
    types: Annotated[
        list[str] | None,
        _make_list_option("Column type: number, date, category or text", "COL=TYPE", "--type"),
    ] = None,
    groups: Annotated[
        str | None, make_option("Column of group labels; no group spans two splits.", "COL")
    ] = None,
    weights: Annotated[str | None, make_option("Column of sample weights.", "COL")] = None,
    order_by: Annotated[
        str | None, make_option("Column that orders the rows; folds validate on later rows.", "COL")
    ] = None,
    test: Annotated[
        str | None, make_option("File of held-out rows, which are never trained on.", "FILE")
    ] = None,
    test_size: Annotated[
        float | None, make_option("Fraction of the rows to hold out. Default: 0.2.", "X")
    ] = None,
    validation_size: Annotated[
        float | None,
        make_option("Fraction of rows for choosing from the Pareto front. Default: 0.", "X"),
    ] = None,
    folds: Annotated[
        int | None, make_option("Number of folds. Default: set by dataset size and budget.", "N")
    ] = None,
    splitter: Annotated[
        str | None, make_option("Import path of a scikit-learn CV splitter.", "MODULE:NAME")
    ] = None,
    method: Annotated[
        str | None, make_option("Search method. Default: tpot-bo-race.", "NAME")
    ] = None,
    sampler: Annotated[
        str | None,
        make_option("Bayesian optimisation sampler, like gp. Default: set by the method.", "NAME"),
    ] = None,
    space: options.SpaceName = "default",
    include: Annotated[
        list[str] | None, _make_list_option("Restrict the space to this operator", "NAME")
    ] = None,
    exclude: Annotated[list[str] | None, _make_list_option("Operator to exclude", "NAME")] = None,
    ranges: Annotated[
        list[str] | None,
        _make_list_option(
            "Hyperparameter range or choices, like LightGBM.num_leaves=4,64",
            "NAME=VALUES",
            "--range",
        ),
    ] = None,
    add: Annotated[
        list[str] | None, _make_list_option("Estimator to add to the space", "MODULE:NAME")
    ] = None,
    start: Annotated[
        list[str] | None,
        _make_list_option("Pipeline to evaluate first, as printed or as MODULE:NAME", "PIPELINE"),
    ] = None,
    ensemble: Annotated[
        int | None,
        make_option("Maximum ensemble size; 0 for none. Default: 20 for tpot-bo-race.", "N"),
    ] = None,
    population: Annotated[
        int | None, make_option("Population size. Default: 5 to 100, set by the budget.", "N")
    ] = None,
    eval_timeout: Annotated[
        str | None, make_option("Wall-time limit per pipeline. Default: set by the budget.", "T")
    ] = None,
    memory_limit: Annotated[
        str | None,
        make_option("Memory limit per pipeline, like 4GB. Default: 80% of memory / CPUs.", "SIZE"),
    ] = None,
    delimiter: options.Delimiter = None,
    decimal: options.DecimalSeparator = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    dates: options.DateOrder = None,
    sheet: options.Sheet = None,
    workers: options.Workers = None,
    seed: Annotated[int, make_option("Random seed. Default: 0.", "N")] = 0,
    out: options.OutputDirectory = None,
    profile: options.SiteProfile = None,
    as_json: options.AsJson = False,
) -> None:
    """Find a model for one dataset.

    The search runs on this machine, or with --profile on SLURM, where --workers is the number of
    CPUs per job unless the profile sets it. Repeating the command resumes the search.
    """
    if profile is None:
        # The fork server's imports overlap with reading the dataset.
        start_fork_server()
    source_match = re.fullmatch(r"(openml|sklearn):(\w+)", data)
    dataset_settings = {
        **({source_match[1]: source_match[2]} if source_match else {"path": data}),
        **options.build_file_options(delimiter, decimal, encoding, header, dates, sheet),
        **omit_none(target=target, task=task, metric=metric, drop=drop, test=test, groups=groups),
        **omit_none(weights=weights, order_by=order_by, types=_parse_pairs(types, "--type")),
        **omit_none(eval_timeout=eval_timeout, memory_limit=memory_limit),
    }
    operators = omit_none(include=include, exclude=exclude, add=add, start=start)
    range_texts = _parse_pairs(ranges, "--range")
    operators["ranges"] = {name: _parse_values(text) for name, text in range_texts.items()}
    split_sizes = omit_none(test_size=test_size, validation_size=validation_size)
    add_import_root(Path.cwd())
    experiment = build_single_run(
        dataset=dataset_settings,
        method=omit_none(name=method or DEFAULT_METHOD, sampler=sampler),
        seed=seed,
        ensemble=ensemble,
        budget=omit_none(time=time or None, evaluations=evaluations),
        default_time_seconds=DEFAULT_TIME_SECONDS,
        validation=split_sizes | omit_none(folds=folds, splitter=splitter),
        space=options.read_space_option(space),
        objectives=objective or (),
        operators=operators,
        population=population,
        stop=omit_none(patience=patience, score=stop_score),
        slurm=omit_none(cpus_per_task=workers if profile else None),
    )
    raise typer.Exit(local.run_fit(experiment, out, workers, profile, as_json=as_json))


def _parse_pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the ``NAME=VALUE`` arguments of option `flag`. A name may itself contain ``=``."""
    for text in texts or ():
        if "=" not in text:
            raise InputError(f'{flag} needs a name, "=" and a value, not "{text}"')
    return {name: value for name, _, value in (text.rpartition("=") for text in texts or ())}


def _parse_values(text: str) -> list[Any]:
    """Split `text` at commas and colons, converting numbers, true, false and none."""
    constants = {"true": True, "false": False, "none": None}

    def parse_value(token: str) -> Any:
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(token)
        return constants.get(token.lower(), token)

    return [parse_value(token.strip()) for token in re.split("[,:]", text)]
