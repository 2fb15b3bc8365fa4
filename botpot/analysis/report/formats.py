"""Report tables as cells for HTML, as CSV and as LaTeX. Every format escapes user text."""

import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from botpot.files import escape_formula

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, LaTeX would parse [ and * as arguments of the preceding \\.
        "[": "{[}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
    }
)


@dataclass(frozen=True)
class Cell:
    """A table cell with unescaped `text`. Numbers are right-aligned, and best values are bold."""

    text: str
    is_number: bool = False
    is_best: bool = False


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A DataFrame with its display options. The index is not shown."""

    frame: pd.DataFrame
    best_mask: pd.DataFrame | None = None
    """A boolean mask with the shape of `frame` that marks the cells to show in bold."""
    grouped: bool = False
    """Whether consecutive rows with the same first value form a group that shows it only once."""

    @property
    def header(self) -> list[Cell]:
        """The cells of the header row."""
        dtypes = self.frame.dtypes.items()
        return [Cell(str(name), pd.api.types.is_numeric_dtype(dtype)) for name, dtype in dtypes]

    @property
    def row_groups(self) -> list[list[list[Cell]]]:
        """The body's cells, indexed by group, row and column. Unless `grouped`, it is one group."""
        groups: list[list[list[Cell]]] = []
        mask = pd.DataFrame(False, self.frame.index, range(self.frame.shape[1]))
        mask = mask if self.best_mask is None else self.best_mask
        header, previous_key = self.header, None
        for values, row_mask in zip(self.frame.itertuples(False), mask.to_numpy(), strict=True):
            row = [
                Cell(_format_value(value), heading.is_number, bool(is_best))
                for value, heading, is_best in zip(values, header, row_mask, strict=True)
            ]
            if not groups or (self.grouped and values[0] != previous_key):
                groups.append([])
            elif self.grouped:
                row[0] = Cell("")
            groups[-1].append(row)
            previous_key = values[0]
        return groups

    def to_csv(self) -> str:
        """Return the table as CSV at full precision, with spreadsheet formulas escaped."""
        return self.frame.map(escape_formula).rename(columns=escape_formula).to_csv(index=False)

    def to_latex(self) -> str:
        """Return the table as a LaTeX ``tabular`` environment for the ``booktabs`` package."""
        alignment = "".join("r" if cell.is_number else "l" for cell in self.header)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _format_latex_row(self.header)]
        for group in self.row_groups:
            lines += [r"\midrule", *map(_format_latex_row, group)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return "\N{EN DASH}"
    # Adding 0 turns -0.0 into 0.0.
    return f"{value + 0:.6g}" if isinstance(value, float) else str(value)


def _format_latex_row(cells: list[Cell]) -> str:
    texts = [" ".join(cell.text.split()).translate(_LATEX_ESCAPES) for cell in cells]
    # An empty group keeps LaTeX from joining consecutive hyphens into a dash.
    texts = [re.sub("-(?=-)", "-{}", text) for text in texts]
    styled = [rf"\textbf{{{t}}}" if c.is_best else t for t, c in zip(texts, cells, strict=True)]
    return " & ".join(styled) + r" \\"
