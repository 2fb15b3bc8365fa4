"""Construction of a `Space` from a definition, by resolving the entries of its pools."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from botpot.data.dataset import DatasetMetadata, Task
from botpot.exceptions import InputError, build_unknown_name_error
from botpot.pipelines.genetic import ENCODINGS, EncodingFrequency, GeneticEncoder
from botpot.pipelines.operator import Choice, Operator, build_range
from botpot.pipelines.space import Nested, Pool, Space
from botpot.pipelines.symbolic import FUNCTIONS, Arithmetic, Take
from botpot.spaces import default, tpot
from botpot.spaces.definition import SpaceDefinition
from botpot.spaces.override_settings import AddedOperator
from botpot.spaces.overrides import build_added_operator

_COLUMN_SELECTORS = ("Column", "FeatureSet")
"""The operators that select raw columns by name, which requires the `Aligned` preprocessor."""


def build_defined_space(definition: SpaceDefinition, metadata: DatasetMetadata) -> Space:
    """Return the space that `definition` describes, for one dataset.

    Raises
    ------
    InputError
        If an operator or column is unknown, or an operator is not valid in its pool.
    """
    space = _SpaceBuilder(definition, metadata).build_space(reads_data=True)
    for operator in space.learners:
        if not operator.is_predictor:
            raise InputError(f"{operator.name} cannot end a pipeline, as it does not predict")
    is_aligned = any(op.name in _COLUMN_SELECTORS for op in space.iter_operators())
    widths = {k: v for k, v in metadata.get_column_widths().items() if v} if is_aligned else None
    return replace(space, widths=widths)


class _SpaceBuilder:
    """A builder for one definition. An entry resolves to the same object in each of its pools.

    In its methods, `reads_data` is whether the space or pool takes the preprocessed dataset itself
    as input. Only then are the `_COLUMN_SELECTORS` valid.
    """

    def __init__(self, definition: SpaceDefinition, metadata: DatasetMetadata) -> None:
        self._definition, self._metadata = definition, metadata
        self._groups = _build_groups(metadata.task)
        defaults = (*default.build_learners(metadata), *default.build_transformers(metadata))
        operators = (*defaults, *(op for group in self._groups.values() for op in group))
        self._operators = {op.name: op for op in (*operators, *_build_ungrouped(metadata.task))}
        self._resolved: dict[str, Operator] = {}

    def build_space(self, *, reads_data: bool) -> Space:
        definition = self._definition
        *steps, root = definition.template or (definition.root,)
        return Space(
            self._build_pool(root),
            self._build_pool(definition.inner),
            leaves=self._build_pool(definition.leaves, reads_data),
            steps=[self._build_pool(step, reads_data and not i) for i, step in enumerate(steps)],
            max_size=len(definition.template) or definition.max_size,
            branches=not definition.linear,
            stacking=False,
            passthrough=definition.passthrough,
            stacking_folds=definition.stacking_folds,
            unordered=definition.unordered,
        )

    def _build_pool(self, entries: Sequence[str | AddedOperator], reads_data: bool = False) -> Pool:
        pool: list[Operator] = []
        for entry in entries:
            if isinstance(entry, str) and entry in self._groups:
                pool += self._groups[entry]
            else:
                # An entry in `_resolved` is resolved again, since it may be invalid in this pool.
                operator = self._resolve_entry(entry, reads_data)
                pool.append(self._resolved.setdefault(repr(entry), operator))
        return list(dict.fromkeys(pool))

    def _resolve_entry(self, entry: str | AddedOperator, reads_data: bool) -> Operator:
        if isinstance(entry, AddedOperator) or ":" in entry:
            addition = AddedOperator(estimator=entry) if isinstance(entry, str) else entry
            return build_added_operator(addition, self._metadata.task, {}, [])
        if entry in (nested := self._definition.nested):
            space = _SpaceBuilder(nested[entry], self._metadata).build_space(reads_data=reads_data)
            return Nested(name=entry, space=space)
        if entry in _COLUMN_SELECTORS:
            if not reads_data:
                raise InputError(f"{entry} reads the dataset, so it must be a leaf or a first step")
            return self._build_column() if entry == "Column" else self._build_feature_set()
        if entry not in self._operators:
            valid_names = [*nested, *self._groups, *_COLUMN_SELECTORS, *self._operators]
            location = f"the catalogue for {self._metadata.task}"
            raise build_unknown_name_error("operator", entry, valid_names, location)
        return self._operators[entry]

    @cached_property
    def _column_indices(self) -> dict[str, range]:
        """Each raw column's indices in the preprocessed matrix. An unused column has none."""
        widths = self._metadata.get_column_widths()
        ends = zip(widths, accumulate(widths.values()), strict=True)
        return {name: range(end - widths[name], end) for name, end in ends}

    def _build_column(self) -> Operator:
        return _build_selector("Column", {k: tuple(v) for k, v in self._column_indices.items()})

    def _build_feature_set(self) -> Operator:
        sets, indices = self._definition.sets, self._column_indices
        if not sets:
            raise InputError('FeatureSet needs the space\'s sets, like sets = { a = ["x", "y"] }')
        set_indices = {}
        for name, columns in sets.items():
            for column in set(columns) - set(indices):
                location = f'the dataset, for the set "{name}"'
                raise build_unknown_name_error("column", column, indices, location)
            set_indices[name] = sorted({i for column in columns for i in indices[column]})
        return _build_selector("FeatureSet", set_indices)


def _build_selector(name: str, indices: Mapping[str, Sequence[int]]) -> Operator:
    """Return an operator whose hyperparameter ``name`` selects the columns ``indices[name]``."""
    if not (choices := tuple(key for key in indices if indices[key])):
        raise InputError(f"{name} has no columns to select, as all of them are unused")
    return Operator(partial(_make_take, indices), {"name": Choice(choices)}, name=name)


def _make_take(indices: Mapping[str, Sequence[int]], name: str) -> Take:
    return Take(tuple(indices[name]))


@cache
def _build_groups(task: Task) -> dict[str, Pool]:
    """Return the groups of operators that a pool can name as one entry."""
    return {
        "learners": tpot.LEARNERS[task],
        "selectors": tpot.SELECTORS[task],
        "transformers": tpot.PREPROCESSORS,
        "arithmetic": [Operator(Arithmetic, fixed={"function": n}, name=n) for n in FUNCTIONS],
        "genetic_encoders": [
            Operator(GeneticEncoder, fixed={"inheritance": name}, name=name, rehearsal={})
            for name in ENCODINGS
        ],
    }


def _build_ungrouped(task: Task) -> list[Operator]:
    """Return the operators that are in no group. Each has the same name for both tasks."""
    suffix = "Regressor" if task == "regression" else "Classifier"
    learners = {op.name.removesuffix(suffix): op for op in tpot.LEARNERS[task]}
    make_linear = LinearRegression if task == "regression" else _make_logistic
    return [
        Operator(make_linear, name="Linear", rehearsal={}),
        replace(learners["DecisionTree"], name="Tree"),
        replace(learners["RandomForest"], name="RandomForest"),
        Operator(FunctionTransformer, name="Passthrough", rehearsal={}),
        Operator(EncodingFrequency, {"threshold": build_range(0.0, 0.35, 0.05)}, rehearsal={}),
    ]


def _make_logistic() -> Any:
    return make_pipeline(StandardScaler(), LogisticRegression(alpha=0.01))
