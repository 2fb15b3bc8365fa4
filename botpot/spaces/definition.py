"""The settings that define a search space in an experiment file, and the preset definitions."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from botpot.exceptions import build_unknown_name_error
from botpot.pipelines.graph import is_valid_operator_name
from botpot.settings import Settings
from botpot.spaces.override_settings import AddedOperator

MAX_NODES = 1000

_COLUMN_DEFAULTS = {"root": "Linear", "unordered": True}
PRESET_SPACES: dict[str, dict[str, Any]] = {
    "tpot2": {"inner": ["selectors", "transformers"]},
    "feature-sets": _COLUMN_DEFAULTS | {"leaves": "FeatureSet", "max_size": 100},
    "features": _COLUMN_DEFAULTS | {"leaves": "Column", "max_size": 100},
    "symbolic": _COLUMN_DEFAULTS | {"inner": "arithmetic", "leaves": "Column", "max_size": 15},
    "autoqtl": {
        "root": ["Linear", "Tree", "RandomForest"],
        "inner": ["genetic_encoders", "EncodingFrequency", "VarianceThreshold", "SelectPercentile"],
        "linear": True,
        "max_size": 5,
    },
}
"""The keys of a `SpaceDefinition` for each built-in space that is defined by one."""

PoolEntries = Annotated[
    tuple[str | AddedOperator, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value),
]
"""One or more names of operators, operator groups or nested spaces, or import paths."""


class SpaceDefinition(Settings):
    """A search space, defined by the pools of operators that its nodes may have.

    A pool is one entry or a list of entries. An entry is the name of an operator, of a group of
    operators or of a `nested` space, an import path ``module:name``, or an `AddedOperator`.
    """

    base: str | None = None
    """A preset space whose settings are the defaults for the other keys: ``tpot2``,
    ``feature-sets``, ``features``, ``symbolic`` or ``autoqtl``."""
    root: PoolEntries = Field(default=("learners",), min_length=1)
    """The pool for the root, which is the node that makes the predictions."""
    inner: PoolEntries = ()
    """The pool for the nodes between the dataset (or the `leaves`) and the root."""
    leaves: PoolEntries = ()
    """If not empty, only these operators may read the dataset, and they take no other input."""
    template: tuple[Annotated[PoolEntries, Field(min_length=1)], ...] = ()
    """A pool for each step of a fixed-length chain, ending with the pool for the root. It cannot be
    combined with `root`, `inner` or `leaves`."""
    max_size: int = Field(default=10, ge=1, le=MAX_NODES)
    """The maximum number of nodes in a pipeline, where a nested pipeline counts as one. It is
    ignored if there is a `template`."""
    linear: bool = False
    """Whether every node has exactly one input, so that pipelines have no branches."""
    passthrough: bool = False
    """Whether a learner that is not the root outputs its input columns as well as predictions."""
    stacking_folds: int = Field(default=0, ge=0, le=100)
    """If 2 or more, a learner that is not the root predicts the training rows out of fold, with
    this many folds. If 0, it predicts them in sample."""
    unordered: bool = False
    """Whether pipelines that differ only in the order or repetition of node inputs are equal."""
    sets: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Named lists of columns. The operator ``FeatureSet`` selects one of these lists."""
    nested: dict[str, SpaceDefinition] = Field(default_factory=dict)
    """Further space definitions by name. In a pool, such a name makes a whole pipeline of that
    space available as one node."""

    @model_validator(mode="before")
    @classmethod
    def _apply_base(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(base := values.get("base"), str)):
            return values
        if base not in PRESET_SPACES:
            raise build_unknown_name_error("base", base, PRESET_SPACES)
        return PRESET_SPACES[base] | values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.template and (self.inner or self.leaves or self.root != ("learners",)):
            raise ValueError("template cannot be combined with root, inner or leaves")
        if self.stacking_folds == 1:
            raise ValueError("stacking_folds must be 0 or at least 2, not 1")
        for name in self.nested:
            if not is_valid_operator_name(name) or name == "data":
                raise ValueError(f'"{name}" cannot name a nested space; use letters and digits')
        return self

    def __str__(self) -> str:
        return self.base or "user-defined"
