"""Parsing of a pipeline's printed form. The text is never executed."""

import ast
import re
from functools import lru_cache

from botpot.exceptions import InputError
from botpot.pipelines.graph import DATA, Node, Pipeline, encode_operator_name, split_operator_name

# String literals are matched too, so that an "@" inside one is not taken for a node reference.
_STRING_OR_REFERENCE = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|@(\d+)(=?)""")


def parse_pipeline(text: str) -> Pipeline:
    """Parse `text` in the format of ``str(pipeline)``. An operator with no inputs reads the data.

    Raises
    ------
    InputError
        If `text` is malformed. Operator names and values are not checked against any space.

    Examples
    --------
    >>> parse_pipeline("Ridge(data, Squash, alpha=0.5)")
    Ridge(data, Squash(data), alpha=0.5)
    >>> parse_pipeline("Linear(@1=Column(name='p@10'), Log(@1))")
    Linear(@1=Column(data, name='p@10'), Log(@1))
    """
    # A shared node is printed as `@1=...`, which becomes the valid Python `_1 := ...`.
    code = _STRING_OR_REFERENCE.sub(lambda m: m[1] or f"_{m[2]}{' := ' * bool(m[3])}", text.strip())
    try:
        return _build_pipeline(ast.parse(code, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(
            f'"{text}" is not a pipeline; write it like Ridge(StandardScaler(data)) or module:name'
        ) from error


def _build_pipeline(root: ast.expr) -> Pipeline:
    nodes: list[Node] = []
    indices_by_name = {"data": DATA}

    def add_node(expression: ast.expr) -> int:
        """Append the nodes of `expression` to `nodes`, and return the index of its result."""
        match expression:
            case ast.Name(name) if name in indices_by_name:
                return indices_by_name[name]
            case ast.NamedExpr(ast.Name(name), value):
                indices_by_name[name] = add_node(value)
                return indices_by_name[name]
            case ast.Call(function, arguments, keywords):
                inputs = tuple(map(add_node, arguments)) or (DATA,)
                values = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                nodes.append(Node(_parse_operator_name(function), values, inputs))
            case _:
                nodes.append(Node(_parse_operator_name(expression)))
        return len(nodes) - 1

    if add_node(root) == DATA:
        raise ValueError("a pipeline must have at least one operator")
    return Pipeline(nodes)


def _parse_operator_name(expression: ast.expr) -> str:
    match expression:
        case ast.Name(name):
            return name
        case ast.Subscript(ast.Name(name), subscript):
            return encode_operator_name(name, _build_pipeline(subscript))
    raise ValueError(ast.unparse(expression))


@lru_cache(maxsize=1024)
def decode_operator_name(name: str) -> tuple[str, Pipeline | None]:
    """Return the base name of a `Node.operator`, and its nested graph, without values, or None."""
    base_name, structure = split_operator_name(name)
    return base_name, parse_pipeline(structure) if structure else None
