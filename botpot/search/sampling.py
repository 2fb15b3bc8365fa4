"""The options that select and configure the Optuna sampler for Bayesian optimisation (BO)."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, Self

from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from pydantic import Field, JsonValue, model_validator

from botpot.exceptions import InputError, build_unknown_name_error, describe_error
from botpot.samplers import BanditBOSampler, CasmopolitanSampler, CoCaBOSampler, GPSampler
from botpot.settings import Settings, import_object

# With `constant_liar`, TPE avoids the pending points of a batch, as the other samplers do.
_make_tpe = partial(TPESampler, multivariate=True, constant_liar=True)

MODEL_BASED_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "tpe": _make_tpe,
    "tpe-independent": partial(_make_tpe, multivariate=False),
    "hyperband": _make_tpe,
    "gp": GPSampler,
    "bandit-bo": BanditBOSampler,
    "bandit-bo-exp3": partial(BanditBOSampler, policy="exp3"),
    "cocabo": CoCaBOSampler,
    "casmopolitan": CasmopolitanSampler,
}
SAMPLERS = (*MODEL_BASED_SAMPLERS, "random", "grid")


class Sampling(Settings):
    """The sampler options of a method that tunes hyperparameters.

    To give a method these options, inherit from both `Sampling` and `Method`, and pass
    ``sampling=self`` to `botpot.search.tuning.tune`.

    Raises
    ------
    ValueError
        If `sampler` is unknown, cannot be constructed with `sampler_options`, or does not give
        an Optuna sampler.
    """

    sampler: str = "tpe"
    """The sampler that suggests hyperparameter values: ``"tpe"``, ``"tpe-independent"``,
    ``"hyperband"``, ``"gp"``, ``"bandit-bo"``, ``"bandit-bo-exp3"``, ``"cocabo"``,
    ``"casmopolitan"``, ``"random"`` or ``"grid"``. It can also be the ``module:name`` of a class or
    function that takes the keyword `seed` and returns an Optuna sampler."""
    startup_trials: Annotated[int, Field(ge=0)] | Literal["11d-1"] = 10
    """The number of trials that a structure needs before the sampler fits a model. Until then,
    values are sampled at random. In ``"11d-1"``, d is the structure's number of hyperparameters."""
    sampler_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Additional keyword arguments for the constructor of the sampler."""

    @model_validator(mode="after")
    def _validate_sampler(self) -> Self:
        if self.sampler not in SAMPLERS and ":" not in self.sampler:
            raise build_unknown_name_error("sampler", self.sampler, [*SAMPLERS, "module:name"])
        if self.sampler == "grid" and self.sampler_options:
            raise InputError(f'sampler "grid" takes no sampler_options; got {self.sampler_options}')
        if self.sampler in MODEL_BASED_SAMPLERS and "arms" in self.sampler_options:
            raise InputError(
                "sampler_options cannot name arms, because each structure has different"
                f" hyperparameters; got {self.sampler_options['arms']!r}"
            )
        try:
            sampler = self.make_sampler(seed=0, dimension_count=1, batch_size=1)
        except (TypeError, ValueError) as error:
            message = f'cannot make sampler "{self.sampler}": {describe_error(error)}'
            raise InputError(message) from error
        if not isinstance(sampler, BaseSampler):
            type_name = type(sampler).__name__
            raise InputError(f'"{self.sampler}" made a {type_name}, not an Optuna sampler')
        return self

    def get_startup_count(self, dimension_count: int) -> int:
        """Return the number of trials that a structure needs before a model is fitted.

        Parameters
        ----------
        dimension_count
            The number of hyperparameters of the structure.

        Returns
        -------
        int
            `startup_trials`, with ``"11d-1"`` evaluated at ``d = dimension_count``.
        """
        return 11 * dimension_count - 1 if self.startup_trials == "11d-1" else self.startup_trials

    def make_sampler(self, *, seed: int, dimension_count: int, batch_size: int) -> BaseSampler:
        """Construct the sampler for one step.

        Parameters
        ----------
        seed
            The random seed of the sampler.
        dimension_count
            The number of hyperparameters of the structure to tune.
        batch_size
            The number of suggestions in the step. Only ``"cocabo"`` uses it.

        Returns
        -------
        optuna.samplers.BaseSampler
            A new sampler. For ``"grid"``, which `tune` runs without one, a `RandomSampler`.
        """
        options: dict[str, Any] = {}
        if self.sampler in MODEL_BASED_SAMPLERS:
            options["n_startup_trials"] = self.get_startup_count(dimension_count)
        if self.sampler == "cocabo":
            options["batch_size"] = batch_size
        factory = MODEL_BASED_SAMPLERS.get(self.sampler, RandomSampler)
        if ":" in self.sampler:
            factory = import_object(self.sampler)
        return factory(seed=seed, **options | self.sampler_options)
