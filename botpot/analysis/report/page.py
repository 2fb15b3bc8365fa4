"""The sections and exhibits of a report, and their rendering to files."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from botpot.analysis.figures import NothingToDrawError
from botpot.analysis.report.formats import ReportTable
from botpot.files import replace_generated_files

DOTS_PER_INCH = 160

# Journals reject matplotlib's default Type 3 fonts, so PDFs embed TrueType (Type 42). STIX matches
# the Times typeface that journals use, and is fast to embed.
_FONTS = {"pdf.fonttype": 42, "font.family": ["STIXGeneral", "DejaVu Sans"]}
_STYLE = ["default", _FONTS | {"hatch.linewidth": 0.5}]


@dataclass(frozen=True)
class Exhibit:
    """A table or figure in a report, with its title and caption."""

    name: str
    """The base name of the exhibit's files."""
    title: str
    caption: str
    content: ReportTable | Callable[[], Figure]
    """A table, or a function that draws the figure when the report's style is active."""
    collapsed: bool = False
    """Whether the page hides the content until the user clicks the title."""


@dataclass(frozen=True)
class Section:
    """A section of a report: paragraphs of `findings`, highlighted `cautions`, then `exhibits`."""

    title: str
    exhibits: Sequence[Exhibit] = ()
    findings: Sequence[str] = ()
    cautions: Sequence[str] = ()
    prefix: str = ""
    """The prefix for the file names of the section's exhibits."""


@dataclass
class _Renderer:
    files: dict[str, bytes] = field(default_factory=dict)
    """The content of the rendered files, by path relative to the output directory."""

    def render_exhibit(self, prefix: str, exhibit: Exhibit) -> dict[str, object]:
        """Add an exhibit's files to `files`, and return its variables for ``page.html``."""
        content, context = exhibit.content, {"exhibit": exhibit}
        if isinstance(content, ReportTable):
            stem = self._make_unique_stem("tables", prefix, exhibit.name, "csv")
            # Spreadsheet programs need the byte order mark to detect UTF-8.
            self.files[f"{stem}.csv"] = content.to_csv().encode("utf-8-sig")
            self.files[f"{stem}.tex"] = content.to_latex().encode()
            return {**context, "table": content, "stem": stem}
        try:
            figure = content()
        except NothingToDrawError as reason:
            return {**context, "reason": reason}
        stem = self._make_unique_stem("figures", prefix, exhibit.name, "png")
        if engine := figure.get_layout_engine():
            # With a layout engine, `savefig` would compute the layout and draw twice per format.
            engine.execute(figure)
            figure.set_layout_engine(None)
        for extension in ("png", "pdf"):
            figure.savefig(buffer := io.BytesIO(), format=extension, dpi=DOTS_PER_INCH)
            self.files[f"{stem}.{extension}"] = buffer.getvalue()
        image = base64.b64encode(self.files[f"{stem}.png"]).decode()
        return {**context, "image": image, "stem": stem}

    def _make_unique_stem(self, subdirectory: str, prefix: str, name: str, extension: str) -> str:
        """Return an unused path without its extension that is safe in shells, URLs and LaTeX."""
        words = re.findall("[a-z0-9]+", prefix.lower()[:60])
        base = f"{subdirectory}/{'-'.join([*words, name])}"
        stems = (f"{base}-{n}" if n > 1 else base for n in range(1, len(self.files) + 2))
        return next(stem for stem in stems if f"{stem}.{extension}" not in self.files)


def write_page(output_directory: Path, title: str, sections: Sequence[Section]) -> Path:
    """Write ``index.html`` and the files of its tables and figures. Return the page's path."""
    renderer = _Renderer()
    with matplotlib.style.context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("once", "Glyph")
        rendered = [
            (section, [renderer.render_exhibit(section.prefix, e) for e in section.exhibits])
            for section in sections
        ]
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    html = environment.get_template("page.html").render(title=title, sections=rendered)
    replace_generated_files(output_directory, renderer.files | {"index.html": html.encode()})
    return output_directory / "index.html"
