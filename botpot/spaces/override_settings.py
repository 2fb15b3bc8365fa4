"""The settings with which a user modifies the operators of a search space."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from botpot.pipelines.graph import Value
from botpot.settings import Settings

RangeOverrides = dict[str, Annotated[tuple[Value, ...], Field(min_length=1)]]
"""For each hyperparameter, the two bounds of a numeric range, or else all its possible values."""


class AddedOperator(Settings):
    """An estimator to add to a search space. A string is short for its `estimator` alone."""

    estimator: str
    """The import path ``module:name`` of a scikit-learn class or instance, or of an `Operator`."""
    name: str | None = None
    """The operator's name in pipelines. The default is the last component of the import path. An
    `Operator` always keeps its own name."""
    ranges: RangeOverrides = Field(default_factory=dict)
    """The hyperparameters to search, such as ``{ C = [0.1, 100] }``. Two numbers are the bounds of
    a range, and any other list holds all the possible values."""

    @model_validator(mode="before")
    @classmethod
    def _expand_import_path(cls, value: Any) -> Any:
        return {"estimator": value} if isinstance(value, str) else value


class OperatorOverrides(Settings):
    """Changes to the operators of a search space, and the pipelines to evaluate first."""

    include: tuple[str, ...] = ()
    """The operators to keep. A pool that contains any of them is restricted to them and to added
    operators, so naming only learners keeps all transformers."""
    exclude: tuple[str, ...] = ()
    """The operators to remove."""
    ranges: RangeOverrides = Field(default_factory=dict)
    """New hyperparameter ranges, such as ``{ "LightGBM.num_leaves" = [4, 64] }``. Two numbers are
    the bounds of a range, unless the hyperparameter is categorical. Any other list holds all the
    possible values."""
    add: tuple[AddedOperator, ...] = ()
    """Estimators to add. One that predicts the target is a learner; any other is a transformer."""
    start: tuple[str, ...] = ()
    """Pipelines to evaluate first. Each is written as botpot prints it, such as
    ``Forest(Squash, extra=True)``, or is the import path of an estimator."""
