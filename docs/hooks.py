"""MkDocs hooks that generate the reference pages from the code.

A line such as ``{{ keys module:Class }}`` in a page is a directive. It is replaced by the Markdown
that the function of that name in `DIRECTIVES` returns. mkdocstrings generates the Python API.
"""

import ast
import inspect
import json
import pkgutil
import re
from collections import defaultdict
from functools import cache
from itertools import pairwise
from pathlib import Path

import griffe
import typer
from mkdocs.structure.files import File
from pydantic import BaseModel

from botpot.cli import app
from botpot.config.experiment import DEFAULT_METHOD, Experiment
from botpot.search.evolution import EvolutionOptions
from botpot.search.halving import HalvingOptions
from botpot.search.method import Method
from botpot.search.methods.paper import HybridMethod
from botpot.search.methods.registry import METHODS
from botpot.search.pruning import PruningOptions
from botpot.search.sampling import Sampling
from botpot.search.variation.offspring import VariationOptions
from botpot.settings import parse_duration
from botpot.spaces.definition import SpaceDefinition
from botpot.spaces.registry import build_example_space

ROOT = Path(__file__).parent.parent
ROOT_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
"""The pages outside docs/ that the site includes."""

OPTION_GROUPS = {
    Method: "Common options",
    PruningOptions: "Pruning options",
    EvolutionOptions: "Selection options",
    VariationOptions: "Variation options",
    HalvingOptions: "Halving options",
    HybridMethod: "BO step options",
    Sampling: "Sampler options",
}
"""The heading for each base class that declares options of several methods."""

DEFAULT_OVERRIDES = {
    (Experiment, "methods"): f'`["{DEFAULT_METHOD}"]`',
    (Method, "population"): "the experiment's",
}
"""The text for defaults that a user would write differently, or that an experiment replaces."""

TYPE_OVERRIDES = {
    "seeds": "integer or list",
    "memory_limit": "integer or string",
    **dict.fromkeys(("root", "inner", "leaves"), "pool"),
    **dict.fromkeys(("threshold_stopping", "selection_stopping"), "number or list of two numbers"),
}
"""The types of the keys whose JSON Schema does not describe what their validators accept."""

OPERATOR_SECTIONS = {
    "The default space": "default",
    "The paper and tpot2 spaces": "paper",
    "Further operators for pools": SpaceDefinition.parse(
        {
            "root": ["Linear", "Tree", "RandomForest"],
            "inner": ["arithmetic", "genetic_encoders", "EncodingFrequency", "Passthrough"],
        }
    ),
}

TOML_TYPES = {"array": "list", "object": "table"}
"""The TOML name of each JSON Schema type whose name differs."""
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def format_table(header, rows):
    """Return a Markdown table with one line per row, or an empty string if there are no rows."""
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)
    return f'<div class="reference-table" markdown>\n\n{table}\n\n</div>'


def read_field_docstrings(model):
    """Return the docstring of each field that `model` declares itself, or "" if it has none."""
    statements = ast.parse(inspect.getsource(model)).body[0].body
    docstrings = dict.fromkeys(inspect.get_annotations(model), "")
    for statement, next_statement in pairwise(statements):
        match statement, next_statement:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(docstring))):
                docstrings[key] = docstring
    return {key: text for key, text in docstrings.items() if key in model.model_fields}


def group_keys_by_class(model):
    """Return the keys of `model`, grouped by the most derived class that declares each."""
    keys_by_class = defaultdict(list)
    for key in model.model_fields:
        owner = next(base for base in model.__mro__ if key in inspect.get_annotations(base))
        keys_by_class[owner].append(key)
    return {base: keys_by_class[base] for base in model.__mro__ if base in keys_by_class}


def is_duration(field):
    """Return whether the pydantic `field` is a `Duration`, optional or not."""
    return parse_duration.__name__ in f"{field.annotation} {field.metadata}"


def describe_schema(schema):
    """Return the type, bounds and choices in a JSON Schema as text."""
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        descriptions = [describe_schema(item) for item in alternatives if item != {"type": "null"}]
        return " or ".join(dict.fromkeys(descriptions))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " or ".join(f"`{json.dumps(choice)}`" for choice in choices)
    if key_names := schema.get("propertyNames", {}).get("enum"):
        return f"table with keys from {', '.join(f'`{name}`' for name in key_names)}"
    type_name = schema.get("type", "object")
    bounds = [
        f"{symbol}&nbsp;{schema[key]:g}" for key, symbol in BOUND_SYMBOLS.items() if key in schema
    ]
    return ", ".join([TOML_TYPES.get(type_name, type_name), *bounds])


@cache
def build_key_schemas(model):
    """Return the JSON Schema of each key of `model`."""
    schema = model.model_json_schema()
    # The schema of a recursive model is a reference to one of its definitions.
    return schema.get("properties") or schema["$defs"][model.__name__]["properties"]


def describe_type(model, key):
    """Return the values that `key` of `model` accepts, as text."""
    if is_duration(model.model_fields[key]):
        return "duration"
    return TYPE_OVERRIDES.get(key) or describe_schema(build_key_schemas(model)[key])


def format_toml(value):
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {format_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value)


def format_default(model, key, description):
    """Return the default of `key` as a user would write it, "required", or "—" if it is unset."""
    field = model.model_fields[key]
    if (model, key) in DEFAULT_OVERRIDES:
        return DEFAULT_OVERRIDES[model, key]
    if field.is_required():
        # A validator supplies the default of some fields that pydantic considers required.
        return "—" if "default" in description else "required"
    default = field.get_default(call_default_factory=True)
    if default in (None, (), {}) or isinstance(default, BaseModel):
        return "—"
    if is_duration(field):
        return f'`"{default / 3600:g}h"`' if default % 3600 == 0 else f'`"{default:g}s"`'
    return f"`{format_toml(default)}`"


def format_key_table(keys_by_class):
    """Return a table of the default, description and type of each key."""
    rows = []
    for model, keys in keys_by_class.items():
        docstrings = read_field_docstrings(model)
        rows += [
            (
                f"`{key}`",
                format_default(model, key, docstrings[key]),
                f"{docstrings[key]}<br>*Type:* {describe_type(model, key)}",
            )
            for key in keys
        ]
    return format_table(("Key", "Default", "Description"), rows)


def render_keys(import_path):
    """Return the table of all keys of the settings class at `import_path`."""
    return format_key_table(group_keys_by_class(pkgutil.resolve_name(import_path)))


def render_methods():
    """Return a section for each method, followed by one for each of `OPTION_GROUPS`."""
    headings = OPTION_GROUPS | {method: f"`{name}`" for name, method in METHODS.items()}
    blocks = []
    for method in METHODS.values():
        keys_by_class = group_keys_by_class(method)
        inherited = [headings[base] for base in keys_by_class if base is not method]
        links = [f"[{text}](#{text.strip('`').lower().replace(' ', '-')})" for text in inherited]
        blocks += [
            f"### {headings[method]}",
            inspect.getdoc(method).partition("\n\n")[0],
            format_key_table({method: keys_by_class.get(method, [])}),
            f"Inherited options: {', '.join(links)}.",
        ]
    for group, heading in OPTION_GROUPS.items():
        blocks += [f"### {heading}", format_key_table({group: group_keys_by_class(group)[group]})]
    return "\n\n".join(blocks)


def iter_commands(group, prefix="botpot"):
    """Yield the full name and the object of each command in `group` and its subgroups."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def format_help(text):
    """Return plain help text as Markdown, with option names as code."""
    return re.sub(r"(?<![\w`-])--[a-z][\w-]*", r"`\g<0>`", inspect.cleandoc(text or ""))


def render_commands():
    """Return a section for each command, with its usage, description and parameters."""
    blocks = []
    for name, command in iter_commands(typer.main.get_command(app)):
        usage, rows = [name], []
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                label = parameter.metavar or parameter.name.upper()
                usage.append(label if parameter.required else f"[{label}]")
            else:
                flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
                label = f"{flags} {parameter.metavar or ''}".strip()
            rows.append((f"`{label}`", format_help(parameter.help)))
        if len(rows) >= len(usage):
            usage.append("[OPTIONS]")
        blocks += [
            f"## {name}",
            f"```text\n{' '.join(usage)}\n```",
            format_help(command.help),
            format_table(("Parameter", "Description"), rows),
        ]
    return "\n\n".join(blocks)


def render_operators():
    """Return a table of operators and hyperparameter ranges for each of `OPERATOR_SECTIONS`."""
    blocks = []
    for heading, space in OPERATOR_SECTIONS.items():
        tasks_by_row = defaultdict(list)
        for task in ("regression", "classification"):
            for pool_name, pool in build_example_space(space, task).get_pools().items():
                for operator in pool:
                    ranges = [f"`{name}`: {values}" for name, values in operator.parameters.items()]
                    role = pool_name.lower().removesuffix("s")
                    tasks_by_row[role, operator.name, "<br>".join(ranges) or "none"].append(task)
        rows = [
            (f"`{name}`", role, "both" if len(tasks) > 1 else tasks[0], ranges)
            for (role, name, ranges), tasks in sorted(tasks_by_row.items())
        ]
        header = ("Operator", "Role", "Task", "Searched hyperparameters")
        blocks += [f"## {heading}", format_table(header, rows)]
    return "\n\n".join(blocks)


DIRECTIVES = {
    "commands": render_commands,
    "keys": render_keys,
    "methods": render_methods,
    "operators": render_operators,
}


def expand_directives(markdown):
    """Return `markdown` with each directive replaced by its generated content."""
    return re.sub(
        r"(?m)^\{\{ (\w+)(.*) }}$", lambda match: DIRECTIVES[match[1]](*match[2].split()), markdown
    )


def on_files(files, config):
    """Add `ROOT_PAGES` to the top level of the site."""
    for name in ROOT_PAGES:
        content = (ROOT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """Expand the directives of a page, and redirect its links to `ROOT_PAGES` into the site."""
    for name in ROOT_PAGES:
        markdown = markdown.replace(f"../{name}", name)
    return expand_directives(markdown)


class RuntimeDocstrings(griffe.Extension):
    """Give mkdocstrings the docstrings that classes compute by assigning to ``__doc__``."""

    def on_class_members(self, *, cls, agent, **_):
        if "__doc__" in cls.members:
            cls.docstring = griffe.Docstring(
                pkgutil.resolve_name(cls.path).__doc__,
                parent=cls,
                parser=agent.docstring_parser,
                parser_options=agent.docstring_options,
            )
