"""The settings in an experiment file. The fields of these models are the file's keys."""

from collections import Counter
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from botpot.config.run_name import RunName
from botpot.data.limits import MAX_FOLDS
from botpot.data.options import ColumnRoles, FileOptions
from botpot.settings import Duration, Settings, read_toml
from botpot.spaces.definition import SpaceDefinition
from botpot.spaces.override_settings import OperatorOverrides

DEFAULT_METHOD = "tpot-bo-race"
MAX_RUNS = 100_000

Name = Annotated[str, Field(min_length=1, max_length=120)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
SpaceConfig = Annotated[
    Annotated[str, Tag("name")] | Annotated[SpaceDefinition, Tag("table")],
    Discriminator(lambda value: "name" if isinstance(value, str) else "table"),
]
"""A search space, given by its name or defined by a TOML table."""

PROTOCOLS: dict[str, dict[str, Any]] = {
    "paper": {"folds": 5, "test_size": 0.3, "shuffle": False},
    "tpot2": {"folds": 10},
}
"""The defaults of `ValidationConfig` under each named protocol."""


class Budget(Settings):
    """The budget of each run: the ``[budget]`` table.

    At least one limit is required. With several, the run ends as soon as one is reached, and a
    method's schedule follows the first that is set of `evaluations`, `cpu_time` and `time`.
    Durations are seconds, or text such as ``"90s"``, ``"1h30m"`` or ``"2d"``. A run exceeds a time
    limit rather than end without a model.
    """

    evaluations: int | None = Field(default=None, ge=1)
    """The number of distinct pipelines to evaluate. With no other limit, a run is repeatable."""
    cpu_time: Duration | None = None
    """The CPU time of planning, plus the CPU time that each evaluation would take without caching.

    Use it for a fair comparison of methods.
    """
    time: Duration | None = None
    """The wall time, including building the final model.

    It elapses only while a worker owns the run, so time in a cluster's queue does not count.
    """

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if not (self.evaluations or self.cpu_time or self.time):
            raise ValueError("give one of evaluations, cpu_time or time")
        return self

    def __str__(self) -> str:
        return ", ".join(f"{name} = {limit:g}" for name, limit in self if limit)


class ValidationConfig(Settings):
    """How each dataset is split for cross-validation and testing: the ``[validation]`` table."""

    protocol: Literal["paper", "tpot2"] | None = None
    """A preset that supplies defaults for the other keys.

    ``"paper"`` means 5 unshuffled folds and a `test_size` of 0.3. ``"tpot2"`` means 10 folds, and
    ROC AUC as the default metric for binary classification.
    """
    folds: int | None = Field(default=None, ge=1, le=MAX_FOLDS)
    """The number of cross-validation folds, which are stratified for classification.

    A value of 1 means a single split that validates on a tenth of the rows. The default is 5. If
    neither `folds` nor `repeats` is set, the ``"default"`` space uses 1 for a dataset of at least
    10,000 rows on which 5 folds would be too slow for the budget.
    """
    repeats: int | None = Field(default=None, ge=1, le=100)
    """The number of times that cross-validation is repeated with new folds.

    The default is 1. If neither `folds` nor `repeats` is set, the ``"default"`` space uses up to 3
    for a dataset of under 3,000 rows, as the budget allows.
    """
    test_size: float = Field(default=0.2, ge=0, lt=1)
    """The fraction of the rows that is held out from the search, and scored when the run ends.

    It is ignored for a dataset that has a `test` file.
    """
    validation_size: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the non-test rows that is excluded from the folds as a validation set.

    If it is above 0, the final model is the pipeline of the Pareto front that scores best on these
    rows, and there is no ensemble.
    """
    shuffle: bool = True
    """Whether the rows are shuffled before they are divided into folds."""
    split_per_seed: bool = False
    """Whether each seed has separate held-out rows and folds. Otherwise all use those of seed 0."""
    splitter: str | None = None
    """A scikit-learn splitter to use instead of `folds` and `repeats`, as ``"module:name"``.

    It can name an instance, or a class that needs no arguments.
    """

    @model_validator(mode="before")
    @classmethod
    def _apply_protocol(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return PROTOCOLS.get(str(values.get("protocol")), {}) | values
        return values

    def get_split_seed(self, seed: int) -> int:
        """Return the seed of the data splits for a run whose search seed is `seed`."""
        return seed if self.split_per_seed else 0


class StopConfig(Settings):
    """Criteria that end a run before its budget is spent: the ``[stop]`` table."""

    patience: int | None = Field(default=None, ge=1)
    """The number of consecutive trials without a better loss after which the run ends."""
    score: float | None = Field(default=None, allow_inf_nan=False)
    """The cross-validated value of the metric at which the run ends.

    It has the metric's usual sign: a minimum for a score such as accuracy, and a maximum for an
    error such as MSE.
    """


class DatasetConfig(ColumnRoles, FileOptions):
    """The source and settings of one dataset: a ``[[datasets]]`` table.

    The source is one of `path`, `sklearn` and `openml`. The keys of `ColumnRoles` and `FileOptions`
    are also accepted.
    """

    name: Name
    """The name in results and output paths. It must be unique, ignoring case.

    The default is the file name without its extension, the `sklearn` name, or ``"openml-ID"``.
    """
    path: Path | None = None
    """The data file. A relative path is relative to the experiment file."""
    sklearn: str | None = None
    """The name of a dataset that is bundled with scikit-learn, such as ``"diabetes"``."""
    openml: int | None = Field(default=None, ge=1)
    """The id of an OpenML dataset."""
    test: Path | None = None
    """A file of rows to hold out instead of ``validation.test_size``, never used to fit."""
    metric: str | None = None
    """The metric to optimise.

    It is the name of a scikit-learn scorer, one of ``"mse"``, ``"rmse"``, ``"mae"`` and ``"auc"``,
    or a scorer as ``"module:name"``. The default is MSE for regression and log loss for
    classification.
    """
    eval_timeout: Duration | None = None
    """The wall-time limit for evaluating one pipeline.

    The default is a tenth of the time budget, between 10 seconds and 5 minutes, or 5 minutes
    without a time budget. ``tpot-bo-race`` allows 45% of a time budget by default.
    """
    memory_limit: ByteSize | None = None
    """The memory limit for evaluating one pipeline, in bytes or as text such as ``"4GB"``.

    The default is 80% of the worker's memory divided by its number of slots.
    """

    @model_validator(mode="before")
    @classmethod
    def _apply_source_defaults(cls, values: Any) -> Any:
        """Reject conflicting keys, and derive the default name from the source."""
        if not isinstance(values, dict):
            return values
        if sum(bool(values.get(key)) for key in ("path", "sklearn", "openml")) > 1:
            raise ValueError("give only one of path, sklearn and openml")
        if values.get("groups") and values.get("order_by"):
            raise ValueError(
                "give only one of groups and order_by; got"
                f" groups={values['groups']!r} and order_by={values['order_by']!r}"
            )
        if values.get("openml"):
            return {"name": f"openml-{values['openml']}", **values}
        if values.get("sklearn"):
            return {"name": values["sklearn"], "target": "target", **values}
        if values.get("path"):
            return {"name": Path(str(values["path"])).stem[:100] or "table", **values}
        return {"name": "table", **values}


class MethodConfig(Settings):
    """An item of ``methods``: a method's name, or a table of its name, label and options.

    Every key other than `name` and `label` is an option of the method.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str
    """The name of a built-in method, or a `Method` subclass as ``"module:name"``."""
    label: Name
    """The name in results and output paths. It defaults to `name`, and must be unique.

    Set it to compare one method under different options.
    """

    @model_validator(mode="before")
    @classmethod
    def _apply_default_label(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict) and "name" in value:
            return {"label": value["name"], **value}
        return value

    @property
    def options(self) -> dict[str, Any]:
        """The options of the method, which `create_method` validates."""
        return dict(self.model_extra or {})


class Experiment(Settings):
    """The top level of an experiment file.

    An experiment has one run for each combination of a dataset, a method and a seed, and at most
    100,000 runs.
    """

    name: Name
    """The experiment's name, which is part of each Optuna study's name.

    The default is the name of the experiment file without its extension.
    """
    seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    """A list of random seeds, or a count ``n`` that stands for the seeds 0 to ``n - 1``."""
    space: SpaceConfig = "default"
    """The search space: the name of one, or a table that defines one."""
    objectives: tuple[str, ...] = Field(default=(), max_length=20)
    """Additional objectives to measure for each pipeline, and to trade off against the metric."""
    population: int | None = Field(default=None, ge=2, le=10_000)
    """The population size of each method that does not set one.

    The default is the square root of the budget in evaluations or seconds, between 5 and 100.
    """
    methods: tuple[MethodConfig, ...] = (MethodConfig.parse({"name": DEFAULT_METHOD}),)
    """The search methods to run. Each is a name, or a table of a name, a label and options."""
    refit: bool = False
    """Whether the final model is fitted again with the held-out rows included, after scoring.

    Rows from a dataset's `test` file are never included.
    """
    budget: Budget
    """The budget of each run."""
    stop: StopConfig = StopConfig()
    """Criteria that end a run before its budget is spent."""
    validation: ValidationConfig = ValidationConfig()
    """How each dataset is split into cross-validation folds and held-out rows."""
    operators: OperatorOverrides = OperatorOverrides()
    """Changes to the operators of the search space, and pipelines to evaluate first."""
    datasets: tuple[DatasetConfig, ...]
    """The datasets to search on. At least one is required."""
    slurm: dict[str, Any] = Field(default_factory=dict)
    """Cluster settings, with the same keys as a site profile (`botpot.slurm.profile.Profile`).

    A profile takes precedence where both set a key. Local runs ignore this table.
    """

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seed_count(cls, value: Any) -> Any:
        if type(value) is int and value > MAX_RUNS:
            raise ValueError(
                f"a single number is a count of seeds and must be at most {MAX_RUNS:,}, not"
                f" {value}; for that one seed, write [{value}]"
            )
        return tuple(range(value)) if type(value) is int else value

    @model_validator(mode="after")
    def _validate_runs(self) -> Self:
        """Require from 1 to `MAX_RUNS` runs, with names that are unique when case is ignored."""
        for key, names, hint in (
            ("seeds", self.seeds, "remove one"),
            ("methods", [method.label for method in self.methods], "give each its own label"),
            ("datasets", [dataset.name for dataset in self.datasets], "give each its own name"),
        ):
            if not names:
                raise ValueError(f"{key}: give at least one")
            [(name, count)] = Counter(str(value).lower() for value in names).most_common(1)
            if count > 1:
                raise ValueError(f'{key}: "{name}" occurs {count} times; {hint}')
        count = len(self.datasets) * len(self.methods) * len(self.seeds)
        if count > MAX_RUNS:
            raise ValueError(
                f"datasets * methods * seeds must be at most {MAX_RUNS:,} runs, not {count:,}"
            )
        return self

    @model_validator(mode="after")
    def _validate_fold_count(self) -> Self:
        if (self.validation.folds or 1) * (self.validation.repeats or 1) > MAX_FOLDS:
            raise ValueError(
                f"validation: folds times repeats can be at most {MAX_FOLDS:,}; got"
                f" folds={self.validation.folds} and repeats={self.validation.repeats}"
            )
        return self

    @property
    def runs(self) -> list[RunName]:
        """The names of all runs, in the order in which they start.

        The seed varies slowest, so that partial results already allow a comparison of methods.
        """
        combinations = product(self.seeds, self.datasets, self.methods)
        return [RunName(dataset.name, method.label, seed) for seed, dataset, method in combinations]

    def get_dataset(self, dataset_name: str) -> DatasetConfig:
        """Return the settings of the dataset named `dataset_name`, which must exist."""
        return next(config for config in self.datasets if config.name == dataset_name)

    def get_method(self, label: str) -> MethodConfig:
        """Return the settings of the method labelled `label`, which must exist."""
        return next(config for config in self.methods if config.label == label)


def read_experiment(path: Path) -> Experiment:
    """Read and validate an experiment file.

    Parameters
    ----------
    path
        The TOML file. Its stem is the default name of the experiment.

    Returns
    -------
    Experiment
        The settings, with each dataset's `path` and `test` joined to the directory of the file.

    Raises
    ------
    InputError
        If the file cannot be read, or a setting is invalid.
    """
    experiment = Experiment.parse({"name": path.stem, **read_toml(path)}, str(path))
    dataset_configs = []
    for config in experiment.datasets:
        files = {"path": config.path, "test": config.test}
        joined = {key: path.parent / file.expanduser() for key, file in files.items() if file}
        dataset_configs.append(config.model_copy(update=joined))
    return experiment.model_copy(update={"datasets": tuple(dataset_configs)})
