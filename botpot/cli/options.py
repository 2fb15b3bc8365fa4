"""Helpers for declaring commands and options, and the options that several commands share."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

lazy from botpot.settings import read_toml

START_TIME = time.monotonic()
"""When the command started. The wall-time budget of `botpot fit` is measured from this time."""


def make_option(help_text: str, metavar: str | None = None, *flags: str, **kwargs: Any) -> Any:
    """Declare an option. Typer appends no default value, so `help_text` should state it."""
    return typer.Option(*flags, help=help_text, metavar=metavar, show_default=False, **kwargs)


def make_flag(help_text: str, flag: str) -> Any:
    """Declare a Boolean option that takes no value."""
    return make_option(help_text, None, flag)


def make_group(help_text: str) -> typer.Typer:
    """Create a command group with plain-text help and plain tracebacks."""
    return typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


Workers = Annotated[int | None, make_option("Number of CPUs to use. Default: all.", "N", min=1)]
OutputDirectory = Annotated[
    Path | None, make_option("Experiment directory. Default: a subdirectory of botpot-out.", "DIR")
]
AsJson = Annotated[bool, make_flag("Print the result as a JSON object.", "--json")]
SiteProfile = Annotated[Path | None, make_option("TOML file of the site's SLURM settings.", "FILE")]
Port = Annotated[
    int | None, make_option("TCP port to listen on. Default: any free port.", "N", min=1, max=65535)
]
DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The experiment directory.")]
ExperimentArgument = Annotated[
    Path,
    typer.Argument(metavar="EXPERIMENT.toml", help="An experiment file, or a directory to resume."),
]
SpaceName = Annotated[
    str, make_option('Search space: a name, FILE.toml or MODULE:NAME. Default: "default".', "SPACE")
]
Delimiter = Annotated[
    str | None, make_option('Field delimiter: one character, or "tab". Default: detected.', "CHAR")
]
DecimalSeparator = Annotated[
    str | None, make_option('Decimal separator: "." or ",". Default: detected.', "CHAR")
]
Encoding = Annotated[str | None, make_option("Text encoding. Default: detected.", "NAME")]
Header = Annotated[
    bool | None,
    make_flag("Whether there is a header row. Default: detected.", "--header/--no-header"),
]
DateOrder = Annotated[
    str | None, make_option("Date order: day-first or month-first. Default: detected.", "ORDER")
]
Sheet = Annotated[
    str | None, make_option("Workbook sheet to read. Default: the first with a table.", "NAME")
]


def build_file_options(delimiter: str | None, *other_values: object) -> dict[str, object]:
    """Return the settings for `FileOptions` from option values in the order of its fields."""
    names = ("delimiter", "decimal", "encoding", "header", "dates", "sheet")
    values = ("\t" if delimiter in ("tab", r"\t") else delimiter, *other_values)
    return omit_none(**dict(zip(names, values, strict=True)))


def omit_none(**values: Any) -> dict[str, Any]:
    """Return the keyword arguments that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def read_space_option(space: str) -> Any:
    """Return the content of `space` if it is a TOML file's path, and otherwise `space` itself."""
    return read_toml(Path(space)) if space.endswith(".toml") else space
