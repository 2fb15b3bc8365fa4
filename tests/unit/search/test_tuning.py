"""Tests of the BO step with each sampler, using synthetic losses."""

from itertools import product

import optuna
import pytest
import toys
from simulation import TUNABLE_OPERATOR, compute_quadratic_loss, simulate_search

from botpot.exceptions import InputError
from botpot.pipelines.operator import Choice, Operator, integers
from botpot.pipelines.space import Space
from botpot.samplers import CasmopolitanSampler
from botpot.search.grid import iterate_grid
from botpot.search.methods.bo_race import Race
from botpot.search.methods.paper import AdaptiveBO, AlternatingBO, SingleBO, TopBO
from botpot.search.sampling import MODEL_BASED_SAMPLERS, SAMPLERS

FLAT_SPACE = toys.make_flat_space(TUNABLE_OPERATOR)
MIXED_SPACE = Space(
    [Operator(toys.Mean, {**TUNABLE_OPERATOR.parameters, "kind": Choice(("a", "b", "c"))})]
)


class TrialNumberSampler(optuna.samplers.RandomSampler):
    """A sampler that depends on `trial.number`, like Optuna's QMC and grid samplers."""

    def __init__(self, seed, step=1):
        super().__init__(seed)
        self.step = step

    def sample_independent(self, study, trial, name, distribution):
        if name.endswith("kind"):
            return super().sample_independent(study, trial, name, distribution)
        return self.step * trial.number % 99 + 0.5


def simulate_tuning(sampler, budget=30, space=FLAT_SPACE, rebuild_history=False, **options):
    method = SingleBO(population=5, evolution_share=5 / budget, sampler=sampler, **options)
    return simulate_search(method, budget, space, rebuild_history=rebuild_history)


@pytest.mark.parametrize("sampler", [*SAMPLERS, "test_tuning:TrialNumberSampler"])
def test_batch_suggestions_are_unchanged_when_history_is_rebuilt(sampler):
    options = {"budget": 22, "space": MIXED_SPACE, "bo_batch": 3, "startup_trials": 6}
    trials = simulate_tuning(sampler, **options).trials
    assert trials == simulate_tuning(sampler, rebuild_history=True, **options).trials
    assert [trial.source for trial in trials[-10:]] == ["bo"] * 10


@pytest.mark.parametrize("method", [AlternatingBO, AdaptiveBO, TopBO, Race])
def test_every_bo_method_uses_configured_sampler(method):
    options = {"sampler": "test_tuning:TrialNumberSampler", "sampler_options": {"step": 2}}
    trials = simulate_search(
        method(population=4, startup_trials=2, **options), 60, FLAT_SPACE
    ).trials
    bo_trials = [trial for trial in trials if trial.source == "bo"]
    assert {trial.pipeline.values["Mean.offset"] % 1 for trial in bo_trials} == {0.5}


@pytest.mark.parametrize("sampler", sorted(MODEL_BASED_SAMPLERS.keys() - {"hyperband"}))
def test_model_based_sampler_has_lower_median_loss_than_random_sampler(sampler):
    def compute_final_median_loss(name):
        return sorted(trial.loss for trial in simulate_tuning(name).trials[-12:])[6]

    assert compute_final_median_loss(sampler) < compute_final_median_loss("random") / 2


def test_startup_trials_are_independent_of_losses():
    def list_trial_keys(loss):
        method = SingleBO(population=5, evolution_share=0.2, startup_trials="11d-1")
        return [trial.key for trial in simulate_search(method, 25, FLAT_SPACE, loss).trials]

    keys = list_trial_keys(compute_quadratic_loss)
    negated_loss_keys = list_trial_keys(lambda *arguments: -compute_quadratic_loss(*arguments))
    assert keys[:21] == negated_loss_keys[:21]
    assert keys[21] != negated_loss_keys[21]


def test_hyperband_promotes_best_third_with_three_times_the_rows():
    trials = simulate_tuning("hyperband", 5 + 31, bo_batch=4).trials[5:]
    row_divisors = [round(1 / trial.rows) for trial in trials]
    assert row_divisors == [9] * 9 + [3] * 3 + [1] + [3] * 5 + [1] + [1] * 3 + [9] * 9
    best_trials = sorted(trials[:9], key=lambda trial: trial.observed_loss)[:3]
    assert [trial.pipeline for trial in trials[9:13]] == [
        trial.pipeline for trial in (*best_trials, best_trials[0])
    ]


def test_race_supports_hyperband_sampler():
    method = Race(population=4, sampler="hyperband", bo_rate=1)
    trials = simulate_search(method, 100, FLAT_SPACE).trials
    row_divisors = [round(1 / trial.rows) for trial in trials if trial.source == "bo"]
    assert row_divisors[:19] == [9] * 9 + [3] * 3 + [1] + [3] * 5 + [1]


def test_casmopolitan_is_not_called_after_structure_is_exhausted(monkeypatch):
    calls, propose_point = [], CasmopolitanSampler._propose_point
    monkeypatch.setattr(
        CasmopolitanSampler,
        "_propose_point",
        lambda *arguments: calls.append(1) or propose_point(*arguments),
    )
    space = toys.make_flat_space(
        Operator(toys.Mean, {"offset": integers(30, 59), "seconds": Choice((0,))})
    )
    trials = simulate_tuning("casmopolitan", 50, space, startup_trials=3).trials
    assert [trial.source for trial in trials[5:]] == ["bo"] * 25
    assert len(calls) == 25


def test_grid_search_evaluates_each_point_once():
    parameters = {"offset": integers(0, 5), "seconds": integers(0, 3)}
    points = [
        tuple(point.values()) for point in iterate_grid(parameters, {"offset": 2, "seconds": 1})
    ]
    assert sorted(points) == list(product(range(6), range(4)))
    assert points[-1] == (2, 1)
    space = toys.make_flat_space(Operator(toys.Mean, parameters))
    assert len(simulate_tuning("grid", 40, space).trials) == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "cocabbo"}, 'did you mean "cocabo"'),
        ({"sampler": "gp", "sampler_options": {"mix": 1}}, "unexpected keyword argument 'mix'"),
        ({"sampler": "builtins:dict"}, "made a dict, not an Optuna sampler"),
        ({"sampler": "nowhere:Sampler"}, "cannot import"),
        ({"sampler": "bandit-bo", "sampler_options": {"arms": ["x"]}}, "cannot name arms"),
        ({"startup_trials": -1}, "startup_trials"),
    ],
)
def test_invalid_sampler_options_are_rejected_before_search(options, message):
    with pytest.raises(InputError, match=message):
        SingleBO.parse(options)
