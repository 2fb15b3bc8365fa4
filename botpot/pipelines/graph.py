"""The pipeline graph: an immutable, hashable description of a model, in canonical form."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

Value = bool | int | float | str | None
"""The value of a hyperparameter."""
Values = Mapping[str, Value]
"""Hyperparameter values by name."""

DATA = -1
"""The index in `Node.inputs` that refers to the preprocessed dataset."""


@dataclass(frozen=True, slots=True)
class Node:
    """One operator in a pipeline, with its hyperparameter values and its inputs.

    Attributes
    ----------
    operator
        The name of an operator in the search space. For a nested pipeline, its structure follows
        in brackets, as in ``Branch[Ridge(PCA(data))]``.
    values
        The hyperparameter values by name.
    inputs
        The indices of the nodes whose outputs this node takes, or `DATA` for the preprocessed
        dataset. The columns of several inputs are concatenated in this order.
    """

    operator: str
    values: Values = field(default_factory=dict)
    inputs: tuple[int, ...] = (DATA,)

    @property
    def base_operator(self) -> str:
        """The operator's name without the bracketed structure of a nested pipeline."""
        return split_operator_name(self.operator)[0]


class Pipeline:
    """A directed acyclic graph of nodes, whose *root* makes the predictions.

    Pipelines are immutable and hashable. Two are equal if they have the same graph and values, in
    whatever order their nodes were listed.

    Parameters
    ----------
    nodes
        The nodes, with the root last. Those that the root does not depend on are dropped.

    Attributes
    ----------
    nodes
        The nodes, renumbered in depth-first post-order from the root. Each node comes after its
        inputs, and the root is last.

    Raises
    ------
    ValueError
        If the graph has a cycle.

    Examples
    --------
    >>> print(Pipeline([Node("PCA", {"iterated_power": 3}), Node("RidgeCV", inputs=(DATA, 0))]))
    RidgeCV(data, PCA(data, iterated_power=3))
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        ordered: list[Node] = []
        new_indices = {DATA: DATA}

        def visit_node(index: int, consumers: tuple[int, ...]) -> int:
            if index in consumers:
                raise ValueError(f"{nodes[index].operator} is its own input")
            if index not in new_indices:
                node = nodes[index]
                inputs = tuple(visit_node(source, (*consumers, index)) for source in node.inputs)
                new_indices[index] = len(ordered)
                ordered.append(Node(node.operator, dict(sorted(node.values.items())), inputs))
            return new_indices[index]

        visit_node(len(nodes) - 1, ())
        self.nodes = tuple(ordered)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Return the pipeline whose `json` property is `text`."""
        return cls([Node(n["operator"], n["values"], tuple(n["inputs"])) for n in json.loads(text)])

    @cached_property
    def json(self) -> str:
        """The canonical JSON form: a list of nodes, each with its operator, values and inputs."""
        nodes = [
            {"operator": n.operator, "values": n.values, "inputs": n.inputs} for n in self.nodes
        ]
        return json.dumps(nodes, separators=(",", ":"), allow_nan=False)

    @cached_property
    def key(self) -> str:
        """The pipeline's identifier: the first 20 hexadecimal digits of the SHA-256 of `json`."""
        return hashlib.sha256(self.json.encode()).hexdigest()[:20]

    @cached_property
    def structure(self) -> str:
        """The pipeline as text without its hyperparameter values, as in ``Ridge(PCA(data))``."""
        return self._format_graph(include_values=False)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A unique label for each node: its operator, with a suffix for repeats (``PCA#2``)."""
        counts: Counter[str] = Counter()
        labels = []
        for node in self.nodes:
            name = node.base_operator
            counts[name] += 1
            labels.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
        return tuple(labels)

    @cached_property
    def size(self) -> int:
        """The number of operators. A nested pipeline counts as all its operators, not as one."""
        # In a structure, each node has one "(", and each node that is a nested pipeline one "[".
        structures = (split_operator_name(node.operator)[1] for node in self.nodes)
        return sum(structure.count("(") - structure.count("[") or 1 for structure in structures)

    @property
    def values(self) -> dict[str, Value]:
        """The hyperparameter values of all nodes, with keys of the form ``label.parameter``."""
        return {
            self.get_parameter_key(index, name): value
            for index, node in enumerate(self.nodes)
            for name, value in node.values.items()
        }

    def get_parameter_key(self, index: int, name: str) -> str:
        """Return the key ``label.parameter`` of one hyperparameter.

        Parameters
        ----------
        index
            The index of its node in `nodes`.
        name
            The hyperparameter's name.
        """
        return f"{self.labels[index]}.{name}"

    def with_values(self, values: Values) -> Pipeline:
        """Return a pipeline with the same structure and some hyperparameter values replaced.

        Parameters
        ----------
        values
            The new values, with keys of the form ``label.parameter``. Keys that are not in
            `Pipeline.values` are ignored.
        """
        nodes = []
        for i, node in enumerate(self.nodes):
            merged = {
                k: values.get(self.get_parameter_key(i, k), v) for k, v in node.values.items()
            }
            nodes.append(replace(node, values=merged))
        return Pipeline(nodes)

    def with_rounds(self, rounds: int | None) -> Pipeline:
        """Return a pipeline whose root, an iterative learner, trains for a fixed number of rounds.

        Parameters
        ----------
        rounds
            The number that early stopping selected. If None, this pipeline is returned unchanged.
        """
        *inner_nodes, root = self.nodes
        new_root = replace(root, values={**root.values, "rounds": rounds})
        return self if rounds is None else Pipeline([*inner_nodes, new_root])

    def _format_graph(self, *, include_values: bool) -> str:
        """Format the graph as nested calls.

        A node with several consumers is written as ``@n=...`` at its first use, and then as ``@n``.
        """
        consumer_counts = Counter(source for node in self.nodes for source in node.inputs)
        names = {DATA: "data"}

        def format_node(index: int) -> str:
            if index in names:
                return names[index]
            node = self.nodes[index]
            arguments = [format_node(source) for source in node.inputs]
            if include_values:
                arguments += [f"{name}={value!r}" for name, value in node.values.items()]
            call = f"{node.operator}({', '.join(arguments)})"
            if consumer_counts[index] == 1 or index == len(self) - 1:
                return call
            names[index] = f"@{len(names)}"
            return f"{names[index]}={call}"

        return format_node(len(self) - 1)

    def __len__(self) -> int:
        return len(self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self.json == other.json

    def __hash__(self) -> int:
        return hash(self.json)

    def __repr__(self) -> str:
        return self._format_graph(include_values=True)


def is_valid_operator_name(name: str) -> bool:
    """Return whether `name` can be parsed in a pipeline and can name a scikit-learn step."""
    return name.isidentifier() and "__" not in name


def encode_operator_name(base_name: str, nested: Pipeline) -> str:
    """Return the `Node.operator` of a node that contains the pipeline `nested`.

    The result, such as ``Branch[Ridge(PCA(data))]``, is stored in trials and determines their keys.
    """
    return f"{base_name}[{nested.structure}]"


def split_operator_name(name: str) -> tuple[str, str]:
    """Return the base name of a `Node.operator`, and its nested structure or an empty string."""
    base_name, _, structure = name.partition("[")
    return base_name, structure[:-1]
