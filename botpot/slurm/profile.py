"""SLURM settings, from an experiment's ``[slurm]`` table and a site profile that overrides it."""

import math
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from botpot.db.heartbeat import DEFAULT_LEASE_SECONDS
from botpot.settings import Duration, Settings, read_toml

DEFAULT_MEM_PER_CPU = "2000M"

# botpot sets these sbatch options itself, or depends on their defaults.
_RESERVED = {"array", "error", "export", "job-name", "no-requeue", "nodes", "ntasks", "output"}
_RESERVED |= {"open-mode", "requeue", "signal", "wait"}
# Each unsupported sbatch option maps to the reason for rejecting it.
_UNSUPPORTED = dict.fromkeys(
    ("parsable", "quiet", "test-only"), "submitit could not parse sbatch's output"
)
_UNSUPPORTED["clusters"] = "squeue and scancel would not find the jobs; set SLURM_CLUSTERS instead"
_SLURM_TIME_PATTERN = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


def _validate_single_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} is not one line of text")
    return text


Line = Annotated[str, Field(min_length=1), AfterValidator(_validate_single_line)]
"""Text for a batch script, where a line break would start a new command."""
MemorySize = Annotated[str, Field(pattern=r"^\d+[KMGT]B?$")]


class Profile(Settings):
    """The resources and the environment of botpot's SLURM jobs. Each job runs one worker."""

    partition: Line | None = None
    """The partition to submit to, as for ``sbatch --partition``. By default the site's."""
    account: Line | None = None
    """The account to charge, as for ``sbatch --account``. By default the site's."""
    qos: Line | None = None
    """The quality of service, as for ``sbatch --qos``. By default the site's."""
    constraint: Line | None = None
    """The node features that a job requires, as for ``sbatch --constraint``."""
    cpus_per_task: int = Field(default=4, ge=1)
    """The number of CPUs per worker. A worker evaluates one pipeline at a time on each."""
    time: Duration = 4 * 3600
    """The time limit of one job, like ``"4h"`` or ``"1-12:00:00"``. A number needs a unit.

    A job that reaches the limit is requeued.
    """
    mem: MemorySize | None = None
    """The memory per job, like ``"16G"``. It cannot be combined with `mem_per_cpu`."""
    mem_per_cpu: MemorySize | Literal[False] | None = None
    """The memory per CPU, like ``"4G"``, or false to use the site's default.

    It is ``"2000M"`` unless `mem` or the option ``mem-per-gpu`` is set.
    """
    options: dict[str, Line | int | bool] = Field(default_factory=dict)
    """Other sbatch options, by long name. True gives a flag without a value, and false omits it.

    Options that botpot sets, or that would prevent it from tracking the jobs, are rejected.
    """

    workers_per_run: int = Field(default=1, ge=1)
    """The number of workers assigned to each run, and so of jobs submitted per unfinished run."""
    max_jobs: int = Field(default=1000, ge=1)
    """The maximum number of an experiment's pending and running jobs.

    It limits only the parallelism, since any number of workers can complete all runs.
    """
    max_array_size: int = Field(default=1000, ge=1)
    """The maximum number of elements in a job array. More jobs are submitted as several arrays."""
    lease: Duration = DEFAULT_LEASE_SECONDS
    """The time without a heartbeat after which a worker's tasks are reassigned to other workers."""

    modules: tuple[Line, ...] = ()
    """The environment modules that each job loads with ``module load``."""
    setup: tuple[str, ...] = ()
    """Shell commands that each job runs verbatim, after loading `modules`."""
    container: tuple[Line, ...] = ()
    """The command that runs Python in a container, like ``["apptainer", "exec", "env.sif"]``."""
    python: Line | None = None
    """The Python executable. By default the submitting one, or ``python`` with a `container`."""

    @field_validator("time", mode="before")
    @classmethod
    def _convert_slurm_time(cls, value: Any) -> Any:
        """Convert ``[D-]HH:MM:SS``. Reject a bare number: minutes to SLURM, seconds to botpot."""
        if isinstance(value, str) and (match := _SLURM_TIME_PATTERN.fullmatch(value)):
            return "{}d{}h{}m{}s".format(*match.groups("0"))
        if str(value).replace(".", "").isdigit():
            raise ValueError(f'SLURM would read {value} as minutes; write "{value}m" or "{value}s"')
        return value

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        normalized = {key.lstrip("-").replace("_", "-"): value for key, value in options.items()}
        for key in normalized:
            if not re.fullmatch("[a-z][a-z-]+", key):
                raise ValueError(f"{key!r} is not the long name of an sbatch option")
            if key in _RESERVED:
                raise ValueError(f'botpot sets "{key}" itself')
            if key in _UNSUPPORTED and normalized[key] is not False:
                raise ValueError(f'with "{key}", {_UNSUPPORTED[key]}')
            if (field_name := key.replace("-", "_")) in cls.model_fields:
                raise ValueError(f'"{key}" must be set with the profile key {field_name}')
        return {key: value for key, value in normalized.items() if value is not False}

    @model_validator(mode="after")
    def _validate_memory(self) -> Self:
        if self.mem and self.mem_per_cpu:
            raise ValueError("give mem or mem_per_cpu, not both")
        return self

    @property
    def time_minutes(self) -> int:
        """The time limit of one job, rounded up to whole minutes."""
        return math.ceil(self.time / 60)

    @property
    def python_command(self) -> str:
        """The shell-quoted command that starts Python in a job."""
        python = self.python or ("python" if self.container else sys.executable)
        return shlex.join([*self.container, python])

    @property
    def setup_commands(self) -> list[str]:
        """The shell commands that a job runs before it starts Python."""
        return [*(f"module load {shlex.quote(module)}" for module in self.modules), *self.setup]

    def build_sbatch_options(self) -> dict[str, Any]:
        """Return the sbatch options that worker jobs and database jobs share, by long name."""
        has_memory = self.mem or self.mem_per_cpu is not None or "mem-per-gpu" in self.options
        default_memory = None if has_memory else DEFAULT_MEM_PER_CPU
        base_options = {
            **self.model_dump(include={"partition", "account", "qos", "constraint", "mem"}),
            "cpus-per-task": self.cpus_per_task,
            "mem-per-cpu": self.mem_per_cpu or default_memory,
            # The database password is passed to a job only through its environment.
            "export": "ALL",
        }
        return {key: value for key, value in base_options.items() if value} | self.options


def merge_profile(settings: dict[str, Any], profile_file: Path | None) -> dict[str, Any]:
    """Return an experiment's ``[slurm]`` `settings`, overridden by those in `profile_file`.

    Both are validated separately, so that an error names its source. ``options`` is merged by key,
    and either memory key in the profile replaces both in `settings`.
    """
    Profile.parse(settings, "[slurm]")
    if profile_file is None:
        return settings
    site = read_toml(profile_file)
    site = site["slurm"] if list(site) == ["slurm"] else site
    Profile.parse(site, str(profile_file))
    if site.keys() & {"mem", "mem_per_cpu"}:
        settings = {k: v for k, v in settings.items() if k not in ("mem", "mem_per_cpu")}
    return settings | site | {"options": settings.get("options", {}) | site.get("options", {})}
