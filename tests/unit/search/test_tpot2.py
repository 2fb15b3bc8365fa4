"""Tests of the search options from the TPOT2 chapter, using synthetic losses."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import toys
from simulation import (
    TUNABLE_OPERATOR,
    TUNABLE_SPACE,
    compute_hash_loss,
    compute_quadratic_loss,
    simulate_search,
    summarize_schedule,
)

from botpot.exceptions import InputError
from botpot.pipelines.space import Space
from botpot.search.methods.paper import TPOT2, Evolution, SingleBO
from botpot.search.methods.registry import METHODS
from botpot.search.termination import check_termination

HALVING_OPTIONS = {"population": 5, "first_population": 20, "first_rows": 0.25}


def test_initial_population_cycles_through_roots_with_increasing_size():
    roots = [replace(TUNABLE_OPERATOR, name=name) for name in "ABC"]
    space = Space(roots, toys.FAST_SPACE.transformers, stacking=False)
    pipelines = [
        trial.pipeline for trial in simulate_search(TPOT2(population=30), 30, space).trials
    ]
    assert "".join(pipeline.nodes[-1].operator for pipeline in pipelines) == "ABC" * 10
    assert all(len(pipeline) <= min(1 + index // 3, 4) for index, pipeline in enumerate(pipelines))
    assert max(map(len, pipelines)) == 4


def test_tpot2_improves_over_generations_of_distinct_pipelines():
    space = replace(TUNABLE_SPACE, stacking=False)
    history = simulate_search(TPOT2(population=20), 400, space)
    assert summarize_schedule(history) == ["G20"] * 20
    assert len({trial.key for trial in history.trials}) == 400
    assert {trial.source for trial in history.trials[20:]} == {"mutation", "crossover"}
    assert history.best.loss < min(trial.loss for trial in history.trials[:20])


def select_highest_losses(objectives, count, _rng):
    return np.argsort(-objectives[:, 0])[:count]


def select_last_parent(objectives, _rng):
    return [len(objectives) - 1]


def test_custom_selection_functions_are_used():
    selectors = {
        "survival": f"{__name__}:select_highest_losses",
        "parents": f"{__name__}:select_last_parent",
    }
    history = simulate_search(
        TPOT2(population=4, mutations={"insert_inner": 1}, crossover_rate=0, **selectors), 12
    )
    ranked = sorted(history.trials[:8], key=lambda trial: trial.loss)
    assert set(history.steps[2].population) == {trial.key for trial in ranked[4:]}
    roots = {repr(trial.pipeline.nodes[-1].values) for trial in history.trials[8:]}
    assert roots == {repr(ranked[-1].pipeline.nodes[-1].values)}


def test_early_stop_ends_run_when_objectives_stagnate():
    stagnant_history = simulate_search(TPOT2(population=5, early_stop=3), 500, loss=lambda *_: 1)
    assert summarize_schedule(stagnant_history) == ["G5"] * 4
    decreasing_losses = iter(range(1000, 0, -1))
    history = simulate_search(
        TPOT2(population=5, early_stop=1), 50, loss=lambda *_: next(decreasing_losses)
    )
    assert len(history.trials) == 50


def test_halving_decreases_population_and_increases_row_fraction():
    history = simulate_search(TPOT2(**HALVING_OPTIONS), 80, loss=compute_hash_loss)
    assert summarize_schedule(history)[:4] == ["G20", "G20", "G10", "G10"]
    trials_by_step = [
        [trial for trial in history.trials if trial.step == step]
        for step in range(len(history.steps))
    ]
    row_fractions = [min(trial.rows for trial in trials) for trials in trials_by_step[:6]]
    assert row_fractions == [0.25, 0.25, 0.5, 0.5, 1, 1]
    assert {trial.source for trial in trials_by_step[2]} == {"halving"}
    subsampled_trials = [trial for trial in history.trials[:40] if trial.rows < 1]
    best_subsampled = min(subsampled_trials, key=lambda trial: trial.observed_loss)
    assert best_subsampled.graph in {trial.graph for trial in trials_by_step[2]}
    assert all(trial.rows == 1 for trial in history.top_trials)
    assert history.best.loss <= min(trial.observed_loss for trial in history.trials)


@pytest.mark.parametrize("budget", [1, 4, 21, 45])
def test_run_ending_during_halving_has_best_trial_on_all_rows(budget):
    history = simulate_search(TPOT2(**HALVING_OPTIONS), budget, loss=compute_hash_loss)
    assert len(history.trials) == budget
    assert history.best.rows == 1
    assert history.best.loss <= min(
        trial.observed_loss for trial in history.trials[: 20 * (budget > 20) or 1]
    )


def test_halving_with_time_budget_discards_pipelines_that_would_time_out():
    def compute_cost(pipeline):
        return 200.0 if pipeline.nodes[-1].values["offset"] > 30 else 1.0

    def collect_promoted_costs(unit):
        history = simulate_search(
            TPOT2(**HALVING_OPTIONS),
            70,
            loss=lambda pipeline, _: -compute_cost(pipeline),
            unit=unit,
            cost=compute_cost,
        )
        return {trial.cost for trial in history.trials if trial.source == "halving"}

    assert collect_promoted_costs("cpu_time") == {1}
    assert 200 in collect_promoted_costs("evaluations")


def test_bo_after_halving_uses_only_trials_on_all_rows():
    history = simulate_search(SingleBO(**HALVING_OPTIONS, evolution_share=0.75), 100)
    assert Counter(trial.source for trial in history.trials)["bo"] == 25
    assert {row_fraction for _, _, row_fraction in history.cache["surrogates"]} == {1}


@pytest.mark.parametrize("option", ["threshold_stopping", "selection_stopping"])
@pytest.mark.parametrize("fraction", [0.2, 0.6])
def test_pruning_completes_about_requested_fraction_of_trials(option, fraction):
    space = toys.make_flat_space(TUNABLE_OPERATOR)
    history = simulate_search(
        METHODS["random"].parse({"population": 50, option: fraction}), 600, space, compute_hash_loss
    )
    assert all(trial.status == "complete" for trial in history.trials[:50])
    completed_fraction = np.mean([trial.status == "complete" for trial in history.trials[50:]])
    assert completed_fraction == pytest.approx(fraction, abs=0.08)
    assert history.best.loss == min(trial.fold_losses[0] for trial in history.trials)


def test_pruning_exempts_pipeline_with_lowest_loss_for_its_size():
    def compute_loss_favouring_size(pipeline, source):
        return compute_hash_loss(pipeline, source) - len(pipeline)

    history = simulate_search(
        TPOT2(population=20, threshold_stopping=0.05), 300, loss=compute_loss_favouring_size
    )
    assert Counter(trial.status for trial in history.trials)["pruned"] > 100
    for trial in history.trials:
        earlier_losses = [
            earlier.fold_losses[0]
            for earlier in history.trials[: trial.number]
            if earlier.size <= trial.size
        ]
        assert trial.status == "complete" or trial.fold_losses[0] > min(earlier_losses)


def test_plan_is_unchanged_when_history_is_rebuilt():
    method = TPOT2(
        **HALVING_OPTIONS, threshold_stopping=0.5, selection_stopping=(0.6, 0.3), early_stop=9
    )
    incremental, rebuilt = (
        simulate_search(method, 120, loss=compute_quadratic_loss, rebuild_history=rebuild)
        for rebuild in (False, True)
    )
    assert incremental.trials == rebuilt.trials


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutations": {"insert_lef": 1}}, "insert_leaf"),
        ({"mutations": {"insert_leaf": 0}}, "mutations needs a rate above 0"),
        ({"crossover_rate": 0.6, "crossover_then_mutation_rate": 0.6}, "more than 1"),
        ({"parents": "turnament"}, 'did you mean "tournament"'),
        ({"survival": "nowhere:f"}, "cannot import"),
        ({"threshold_stopping": [30, 90]}, "less than or equal to 1"),
    ],
)
def test_invalid_option_is_rejected_with_specific_message(options, message):
    with pytest.raises(InputError, match=message):
        Evolution.parse(options)


def test_crossover_then_mutation_conforms_to_template():
    space = Space(
        [TUNABLE_OPERATOR], steps=[[transformer] for transformer in toys.FAST_SPACE.transformers]
    )
    method = Evolution(population=10, crossover_rate=0, crossover_then_mutation_rate=0.8)
    assert {len(trial.pipeline) for trial in simulate_search(method, 100, space).trials} == {3}


def test_subsampled_trials_do_not_count_as_trials_without_improvement():
    history = simulate_search(TPOT2(**HALVING_OPTIONS), 40, loss=lambda *_: 1)
    assert check_termination(history, max_trials_without_improvement=5, target_loss=None) is None
    assert check_termination(history, max_trials_without_improvement=1, target_loss=None)


def test_random_search_samples_multiple_leaves_without_inner_operators():
    space = Space(
        [TUNABLE_OPERATOR], leaves=toys.FAST_SPACE.transformers, stacking=False, unordered=True
    )
    history = simulate_search(METHODS["random"](population=10), 30, space)
    assert {len(trial.pipeline) for trial in history.trials} == {2, 3}
