"""User settings that override how a dataset is read and how its columns are used."""

from typing import Literal

from pydantic import Field

from botpot.settings import Settings

ColumnType = Literal["number", "date", "category", "text", "unused"]
Task = Literal["regression", "classification"]
DecimalSeparator = Literal[".", ","]
DateOrder = Literal["day-first", "month-first"]


class FileOptions(Settings):
    """Options for parsing a data file. An option that is not set is detected from the file."""

    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between the cells of a text file. By default it is a tab for a `.tsv` file,
    and otherwise detected among tab, semicolon, comma and vertical bar."""
    decimal: DecimalSeparator | None = None
    """The decimal separator, "." or ",", of columns whose values do not determine it, such as a
    column in which every number looks like `1,234`."""
    encoding: str | None = None
    """The text encoding, as a Python codec name such as "latin-1". By default it is detected among
    UTF-8, UTF-16, UTF-32 and Windows-1252."""
    header: bool | None = None
    """Whether the file has a row of column names. It is detected by default. Without a header,
    columns are named by position, starting at "0"."""
    dates: DateOrder | None = None
    """The date order, "day-first" or "month-first", of columns whose values do not determine it,
    such as a column in which every date looks like `01/02/2024`."""
    sheet: str | None = None
    """The name of the workbook sheet to read. By default it is the first sheet with more than one
    row and more than one column."""


class ColumnRoles(Settings):
    """The roles and types of a dataset's columns.

    A column name without an exact match is compared ignoring case, spaces and punctuation. A
    negative integer counts from the end, so "-1" is the last column.
    """

    target: str | None = None
    """The column to predict. It is required unless the source defines a target, as OpenML and
    scikit-learn datasets do."""
    drop: tuple[str, ...] = ()
    """Columns to exclude from the features."""
    groups: str | None = None
    """A column of group labels. Rows with the same label are never on both sides of a fold or of
    the test split. The column is not a feature, and cannot be combined with `order_by`."""
    weights: str | None = None
    """A column of non-negative sample weights. They apply to every score, and to fitting each final
    learner that accepts them. The column is not a feature."""
    order_by: str | None = None
    """A column of dates or numbers that orders the rows in time. Each fold is validated on rows
    later than its training rows, and the latest rows form the test set."""
    types: dict[str, ColumnType] = Field(default_factory=dict)
    """Column types that override inference, such as `{ zip = "category" }`. A type is "number",
    "date", "category", "text" or "unused"."""
    task: Task | None = None
    """The task, "regression" or "classification". By default it is classification if the target is
    text or has at most 10 distinct values that are all integers, and regression otherwise."""
