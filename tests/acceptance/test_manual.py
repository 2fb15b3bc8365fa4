"""The manual's examples run, its references match the code, and its site builds."""

import re
import runpy
import subprocess
import sys
import tomllib
from functools import cache
from typing import Literal, get_args, get_origin

import pytest
import typer
from bs4 import BeautifulSoup
from manual import PAGES, parse_sections, parse_table_rows, run_page
from pydantic import BaseModel, TypeAdapter
from support import REPOSITORY_ROOT

import botpot
from botpot import analysis, samplers
from botpot.analysis import figures
from botpot.cli import app
from botpot.config.experiment import (
    Budget,
    DatasetConfig,
    Experiment,
    MethodConfig,
    StopConfig,
    ValidationConfig,
)
from botpot.search.methods.registry import METHODS
from botpot.search.sampling import SAMPLERS
from botpot.search.variation.offspring import Crossover, Mutation
from botpot.slurm.profile import Profile
from botpot.spaces.definition import PRESET_SPACES, SpaceDefinition
from botpot.spaces.override_settings import AddedOperator, OperatorOverrides
from botpot.spaces.registry import get_operator_names

DOCS = REPOSITORY_ROOT / "docs"
SEPARATELY_TESTED_PAGES = {DOCS / "cluster.md", DOCS / "benchmarks.md"}
"""The first runs on the test cluster, and the second has its own test below."""
EXAMPLE_PAGES = [
    page
    for page in PAGES
    if re.search("```(sh|python)", page.read_text()) and page not in SEPARATELY_TESTED_PAGES
]
SETTINGS_BY_ANCHOR = {
    "top-level": Experiment,
    "budget": Budget,
    "stop": StopConfig,
    "validation": ValidationConfig,
    "datasets": DatasetConfig,
    "operators": OperatorOverrides,
    "an-added-operator": AddedOperator,
    "space": SpaceDefinition,
    "slurm-profile": Profile,
    "method-options": MethodConfig,
    **METHODS,
}
"""The settings class that each section of the key reference documents."""
API_NAMES = {
    *botpot.__all__,
    *analysis.__all__,
    *samplers.__all__,
    *("Method", "History", "Step", "Proposal", "random_batch", "tune", "Sampling"),
    *("Operator", "Range", "Choice", "Space", "Nested", "Pipeline", "Ensemble"),
}


def get_page_id(page):
    return str(page.relative_to(REPOSITORY_ROOT))


@cache
def render_page(page):
    """Return the Markdown of `page`, including the content that the site's hooks generate."""
    return runpy.run_path(str(DOCS / "hooks.py"))["expand_directives"](page.read_text())


def get_commands():
    commands = dict(typer.main.get_command(app).commands)
    db_commands = commands.pop("db").commands
    return commands | {f"db {name}": command for name, command in db_commands.items()}


def get_flags(command):
    flags = (flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
    return {flag for flag in flags if flag.startswith("--")}


def get_literal_values(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for argument in get_args(annotation) for value in get_literal_values(argument)}


def read_documented_keys(anchor):
    """Return ``(default, description)`` by key for a section and for those that it inherits."""
    sections = parse_sections(render_page(DOCS / "reference/keys.md"))
    inherited_links = sections[anchor].partition("Inherited options:")[2]
    rows = [
        row
        for section_anchor in (anchor, *re.findall(r"\(#([\w-]+)\)", inherited_links))
        for row in parse_table_rows(sections[section_anchor], "Key")
    ]
    # A method's own row for a key takes precedence over an inherited one.
    return {key.strip("`"): (default, description) for key, default, description in reversed(rows)}


def parse_default(model, key, cell):
    """Return the value that `key` of `model` gets from the TOML value in the table cell."""
    value = tomllib.loads(f"value = {cell.strip('`')}")["value"]
    return TypeAdapter(model.model_fields[key].rebuild_annotation()).validate_python(value)


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=get_page_id)
def test_page_can_be_followed(page, tmp_path):
    assert not re.search(r"seed-\d+ +(failed|paused|pending)", run_page(page, tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_names_only_existing_commands_and_options(page):
    commands = get_commands()
    for name, arguments in re.findall(r"`botpot ((?:db )?[a-z]+)([^`]*)`", page.read_text()):
        assert set(re.findall(r"--[\w-]+", arguments)) <= get_flags(commands[name]), name


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"]\(([\w./-]*)#?([\w-]*)\)", render_page(page)):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        assert not anchor or anchor in parse_sections(render_page(target)), f"{path}#{anchor}"


@pytest.mark.parametrize(("anchor", "model"), SETTINGS_BY_ANCHOR.items(), ids=SETTINGS_BY_ANCHOR)
def test_key_reference_has_every_key_with_description_default_and_choices(anchor, model):
    documented_keys = read_documented_keys(anchor)
    assert documented_keys.keys() == model.model_fields.keys()
    for key, (default_cell, description) in documented_keys.items():
        field = model.model_fields[key]
        assert description.partition("<br>")[0].strip(), f"{key} has no docstring"
        for choice in get_literal_values(field.annotation):
            assert str(choice).lower() in description, key
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if default in (None, (), {}) or isinstance(default, BaseModel):
            assert default_cell in ("—", "required"), key
        elif key == "population":
            assert default_cell == "the experiment's"
        else:
            assert parse_default(model, key, default_cell) == default, key


def test_command_reference_describes_every_command_and_option():
    sections = parse_sections(render_page(DOCS / "reference/cli.md"))
    for name, command in get_commands().items():
        section = sections[f"botpot {name}".replace(" ", "-")]
        rows = parse_table_rows(section, "Parameter")
        documented_flags = {flag for label, _ in rows for flag in re.findall(r"--[\w-]+", label)}
        assert section.partition("<div")[0].strip(), f"{name} has no description"
        assert len(rows) == len(command.params), name
        assert documented_flags == get_flags(command), name
        assert all(description for _, description in rows), name


@pytest.mark.parametrize("space", ["default", "paper"])
def test_operator_reference_has_every_operator(space):
    sections = parse_sections(render_page(DOCS / "reference/operators.md"))
    [section] = (text for anchor, text in sections.items() if space in anchor)
    names = {row[0].strip("`") for row in parse_table_rows(section, "Operator")}
    assert names == get_operator_names(space)


@pytest.mark.parametrize(
    ("page_name", "first_header", "expected_names"),
    [
        ("samplers.md", "Sampler", SAMPLERS),
        ("methods.md", "Variation", get_args(Mutation) + get_args(Crossover)),
        ("spaces.md", "Space", PRESET_SPACES),
        ("methods.md", "Method", METHODS),
    ],
)
def test_manual_explains_every_choice(page_name, first_header, expected_names):
    rows = parse_table_rows((DOCS / page_name).read_text(), first_header)
    names = {name for row in rows for name in re.findall(r"`([\w-]+)`", row[0])}
    assert names == set(expected_names)
    assert all(cell for row in rows for cell in row)


def test_site_builds_strictly_with_the_public_api_and_no_remote_resources(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    object_paths = set()
    for html_file in tmp_path.rglob("*.html"):
        document = BeautifulSoup(html_file.read_text(), "html.parser")
        assert not document.select('[src*="//"], link[href*="//"]'), html_file.name
        object_paths |= {heading["id"] for heading in document.select(".doc-heading")}
    for prefix, expected_names in (("botpot", API_NAMES), (figures.__name__, figures.__all__)):
        names = {path.rpartition(".")[2] for path in object_paths if path.startswith(prefix)}
        assert names >= set(expected_names)
    # The estimators' docstring is computed at run time, so static analysis alone would omit it.
    assert "The wall-time budget" in (tmp_path / "reference/estimators.html").read_text()


def test_benchmarks_start_and_accept_the_documented_options(monkeypatch, capsys):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    text = (DOCS / "benchmarks.md").read_text().replace("\\\n", "")
    commands = re.findall(r"python (benchmarks/\w+\.py)([^`\n]*)", text)
    assert len(commands) >= 8
    for script, arguments in commands:
        monkeypatch.setattr(sys, "argv", [script, *arguments.split(), "--help"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(REPOSITORY_ROOT / script), run_name="__main__")
        usage = capsys.readouterr().out
        assert [flag for flag in re.findall(r"--[\w-]+", arguments) if flag not in usage] == []
