"""Tests of each search method against its pseudocode, using synthetic losses."""

from collections import Counter
from dataclasses import replace

import pytest
import toys
from simulation import (
    TUNABLE_OPERATOR,
    compute_hash_loss,
    compute_quadratic_loss,
    simulate_search,
    summarize_schedule,
)

from botpot.pipelines.graph import Node, Pipeline
from botpot.pipelines.operator import Choice, Operator
from botpot.pipelines.space import Space
from botpot.search.archive import Archive, select_candidates
from botpot.search.evolution import select_survivors
from botpot.search.methods.bo_race import Race
from botpot.search.methods.paper import (
    AdaptiveBO,
    AlternatingBO,
    Evolution,
    RandomSearch,
    SingleBO,
)
from botpot.search.methods.population_training import PBT
from botpot.search.methods.registry import METHODS
from botpot.spaces.registry import build_paper_space


def test_evolution_runs_100_generations_of_distinct_pipelines():
    history = simulate_search(
        Evolution(population=10), 1000, build_paper_space("regression"), compute_hash_loss
    )
    assert summarize_schedule(history) == ["G10"] * 100
    assert len({trial.key for trial in history.trials}) == 1000
    assert {trial.source for trial in history.trials[:10]} == {"random"}
    assert {trial.source for trial in history.trials[10:]} == {"mutation", "crossover"}


def test_every_population_contains_best_pipeline():
    history = simulate_search(
        Evolution(population=6), 120, build_paper_space("regression"), compute_hash_loss
    )
    for step_index, step in list(enumerate(history.steps))[1:]:
        best = min(history.trials[: 6 * step_index], key=lambda trial: trial.loss)
        assert best.key in step.population
        assert len(step.population) == 6


@pytest.mark.parametrize("bo_space", ["continuous", "discrete"])
def test_single_bo_runs_80_generations_then_tunes_best_structure(bo_space):
    history = simulate_search(SingleBO(population=4, bo_space=bo_space), 400)
    assert summarize_schedule(history) == ["G4"] * 80 + ["B80"]
    assert history.trials[:320] == simulate_search(Evolution(population=4), 400).trials[:320]
    best = min(history.trials[:320], key=lambda trial: trial.sort_key)
    tuned_pipelines = [trial.pipeline for trial in history.trials[320:]]
    assert {pipeline.structure for pipeline in tuned_pipelines} == {best.pipeline.structure}
    on_grid = [
        all(value % 1 == 0 for value in pipeline.values.values()) for pipeline in tuned_pipelines
    ]
    assert set(on_grid) == {bo_space == "discrete"}
    assert all(len(step.proposals) == 1 for step in history.steps[80:])


@pytest.mark.parametrize("bo_space", ["continuous", "discrete"])
def test_alternating_bo_runs_ten_cycles_of_evolution_and_bo(bo_space):
    history = simulate_search(AlternatingBO(population=4, bo_space=bo_space), 400)
    assert summarize_schedule(history) == (["G4"] * 8 + ["B8"]) * 10


def test_improved_bo_trial_replaces_best_population_member():
    def compute_loss_favouring_bo(pipeline, source):
        return compute_quadratic_loss(pipeline, source) - 1e6 * (source == "bo")

    history = simulate_search(SingleBO(population=4), 20, loss=compute_loss_favouring_bo)
    survivors_before_bo = select_survivors(simulate_search(Evolution(population=4), 16), 4)
    assert history.best.source == "bo"
    assert select_survivors(history, 4) == [history.best, *survivors_before_bo[1:]]


@pytest.mark.parametrize(
    ("improvements", "expected"),
    [
        # G is a generation and B is a BO step. The initial population has no improvement,
        # and each step type runs once before their improvements are compared.
        ([0, 5, 3, 4, 2, 9, 1], "GGBGGBBG"),
        ([0, 1, 3, 2, 0.5, 4], "GGBBBGG"),
        ([0, 0, 0, 0, 0, 0], "GGBGBGB"),
    ],
)
def test_adaptive_bo_repeats_step_type_with_larger_improvement_and_alternates_on_tie(
    improvements, expected
):
    losses = iter(
        [100 - sum(improvements[: index + 1]) for index in range(len(expected)) for _ in range(4)]
    )
    history = simulate_search(
        AdaptiveBO(population=4), 4 * len(expected), loss=lambda *_: next(losses)
    )
    step_types = ["B" if trial.source == "bo" else "G" for trial in history.trials]
    assert "".join(step_types) == "".join(4 * step_type for step_type in expected)


def test_bo_finds_lower_losses_than_random_search():
    def compute_best_loss(method, seed):
        space = toys.make_flat_space(TUNABLE_OPERATOR)
        return simulate_search(method, 70, space, seed=seed).best.loss

    bo, random_search = SingleBO(population=10, evolution_share=0.15), RandomSearch(population=10)
    win_count = sum(
        compute_best_loss(bo, seed) < compute_best_loss(random_search, seed) for seed in range(5)
    )
    assert win_count >= 4


@pytest.mark.parametrize("method", [SingleBO, AlternatingBO, AdaptiveBO])
def test_evolution_uses_whole_budget_without_hyperparameters(method):
    space = Space([Operator(toys.Mean)], toys.FAST_SPACE.transformers)
    history = simulate_search(method(population=5), 50, space, compute_hash_loss)
    assert len(history.trials) == 50
    assert {step.kind for step in history.steps} == {"generation"}


def test_duplicate_suggestions_use_no_budget_and_end_bo_step():
    space = Space([Operator(toys.Mean, {"offset": Choice((0, 1))})], toys.FAST_SPACE.transformers)
    history = simulate_search(SingleBO(population=5), 50, space, lambda pipeline, _: len(pipeline))
    assert len({trial.key for trial in history.trials}) == 50
    assert history.steps[-1].kind == "generation"


@pytest.mark.parametrize(
    "name", [name for name, method_class in METHODS.items() if not issubclass(method_class, PBT)]
)
class TestEveryMethod:
    def test_plan_is_unchanged_when_history_is_rebuilt(self, name):
        method = METHODS[name](population=5)
        expected = simulate_search(method, 60).trials
        assert simulate_search(method, 60, rebuild_history=True).trials == expected

    def test_trials_depend_on_seed(self, name):
        method = METHODS[name](population=5)
        assert simulate_search(method, 10).trials != simulate_search(method, 10, seed=1).trials

    @pytest.mark.parametrize("budget", [1, 7, 23])
    def test_trial_count_equals_budget(self, name, budget):
        assert len(simulate_search(METHODS[name](population=5), budget).trials) == budget

    @pytest.mark.slow
    def test_stops_when_space_is_exhausted(self, name):
        space = toys.make_flat_space(Operator(toys.Mean, {"offset": Choice((0, 1, 2, 3))}))
        history = simulate_search(METHODS[name](population=3), 100, space, compute_hash_loss)
        assert len(history.trials) == 4

    def test_stops_proposing_operator_that_always_fails(self, name):
        def compute_loss(pipeline, source):
            return None if "Broken" in pipeline.structure else compute_hash_loss(pipeline, source)

        space = Space(
            [
                TUNABLE_OPERATOR,
                replace(TUNABLE_OPERATOR, name="Other"),
                replace(TUNABLE_OPERATOR, name="Broken"),
            ]
        )
        trials = simulate_search(METHODS[name](population=10), 100, space, compute_loss).trials
        failed = [trial.status == "failed" for trial in trials]
        assert sum(failed[:30]) >= 2
        assert sum(failed[70:]) == 0


@pytest.mark.parametrize("method", [SingleBO, AlternatingBO])
def test_bo_uses_one_fifth_of_time_budget(method):
    trials = simulate_search(method(population=4), 200, unit="cpu_time").trials
    assert 0.15 <= sum(trial.source == "bo" for trial in trials) / len(trials) <= 0.25


def test_step_with_duplicate_proposals_is_rejected():
    class RepeatingSearch(RandomSearch):
        def plan(self, history, rng):
            return history.steps[0] if history.steps else super().plan(history, rng)

    with pytest.raises(ValueError, match="must be non-empty, distinct, new to the run"):
        simulate_search(RepeatingSearch(population=2), 10)


def make_three_learner_space():
    learners = [replace(TUNABLE_OPERATOR, name=name) for name in ("Quick", "Slow", "Poor")]
    portfolio = [
        Pipeline([Node(learner.name, {"offset": 70.0, "seconds": 70.0})]) for learner in learners
    ]
    return Space(learners, toys.FAST_SPACE.transformers, stacking=False, portfolio=portfolio)


def test_race_evaluates_portfolio_first_then_perturbs_mutates_and_tunes():
    space = make_three_learner_space()
    history = simulate_search(Race(population=4), 150, space)
    assert [trial.pipeline for trial in history.trials[:3]] == space.portfolio
    assert {"nudge", "mutation", "bo"} <= {trial.source for trial in history.trials}
    assert history.best.loss < 0.02 * history.trials[0].loss


def test_race_allocates_most_trials_to_low_loss_low_cost_learner():
    def compute_loss(pipeline, source):
        return compute_quadratic_loss(pipeline, source) + 1e4 * ("Poor" in pipeline.structure)

    def count_trials_by_learner(**options):
        method = Race(population=2, evolution_rate=0, **options)
        trials = simulate_search(
            method,
            200,
            make_three_learner_space(),
            compute_loss,
            unit="cpu_time",
            cost=lambda pipeline: 20.0 ** ("Slow" in pipeline.structure),
        ).trials
        return Counter(trial.pipeline.nodes[-1].operator for trial in trials)

    weighted_counts = count_trials_by_learner()
    uniform_counts = count_trials_by_learner(by_return=False, racing=False)
    assert weighted_counts["Quick"] > 2 * max(weighted_counts["Slow"], weighted_counts["Poor"])
    assert max(uniform_counts.values()) < 2 * min(uniform_counts.values())


def test_racing_sets_pruning_threshold_to_tenth_best_loss():
    history = simulate_search(Evolution(population=12, racing=True, ensemble=5), 24)
    tenth_best_loss = sorted(trial.loss for trial in history.trials[:12])[9]
    initial_options, racing_options = (
        {(*proposal.options.bar, proposal.options.keep) for proposal in step.proposals}
        for step in history.steps
    )
    assert initial_options == {(True,)}
    assert racing_options == {(tenth_best_loss, tenth_best_loss, True)}


def test_evicted_trial_never_reenters_archive_candidates():
    trials = simulate_search(RandomSearch(population=10), 300, loss=compute_hash_loss).trials
    archive, evicted_numbers = Archive(), set()
    for count, trial in enumerate(trials, 1):
        archive.add_trial(trial)
        candidate_numbers = {candidate.number for candidate in archive.candidates}
        assert not candidate_numbers & evicted_numbers
        evicted_numbers = set(range(count)) - candidate_numbers
    assert archive.candidates[0] == min(trials, key=lambda trial: trial.sort_key)
    assert len(evicted_numbers) > 250


def test_trials_with_identical_losses_yield_one_candidate():
    def compute_quantized_loss(pipeline, _):
        return pipeline.nodes[-1].values["offset"] // 10

    history = simulate_search(RandomSearch(population=10), 200, loss=compute_quantized_loss)
    candidates = history.archive.candidates
    assert [trial.loss for trial in candidates[:5]] == [0, 1, 2, 3, 4]


def test_candidates_are_independent_of_completion_order():
    trials = simulate_search(
        RandomSearch(population=10),
        60,
        loss=lambda *arguments: compute_hash_loss(*arguments) // 0.25,
    ).trials
    assert select_candidates(reversed(trials)) == select_candidates(trials)


def test_best_pipeline_without_hyperparameters_does_not_starve_tuning():
    portfolio = [
        Pipeline([Node("Bare")]),
        Pipeline([Node("Mean", {"offset": 70.0, "seconds": 70.0})]),
    ]
    learners = [Operator(toys.Mean, name="Bare"), TUNABLE_OPERATOR]
    space = Space(learners, toys.FAST_SPACE.transformers, stacking=False, portfolio=portfolio)

    def compute_loss(pipeline, source):
        return -1.0 if pipeline == portfolio[0] else compute_hash_loss(pipeline, source)

    trials = simulate_search(Race(population=2), 200, space, compute_loss).trials
    assert sum(trial.source in ("nudge", "bo") for trial in trials) > 130
