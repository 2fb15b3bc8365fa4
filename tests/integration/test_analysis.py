"""Tests that compare analysis tables and figures with values computed from the raw trials."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import support
import toys
from sklearn.datasets import load_diabetes
from sklearn.metrics import mean_squared_error
from sklearn.naive_bayes import GaussianNB
from support import REPOSITORY_ROOT, count_finished_trials, start_botpot, wait_until

from botpot.analysis import budgets, effort, figures, load, structures, tables
from botpot.analysis.report import write_report
from botpot.config.experiment import read_experiment
from botpot.config.run_name import RunName
from botpot.exceptions import InputError
from botpot.execution.problems import load_problem
from botpot.pipelines.graph import Pipeline
from botpot.pipelines.operator import Operator
from botpot.pipelines.space import Space

SPACE = Space(
    [*toys.FAST_SPACE.learners, Operator(toys.FailingRegressor, toys.OFFSET_PARAMETERS)],
    toys.FAST_SPACE.transformers,
)
BO_TOP_METHOD = {"name": "tpot-bo-top", "structures": 3, "evolution_share": 0.6}
SETTINGS = {
    "methods": ["tpot-base", "tpot-bo-s", BO_TOP_METHOD],
    "seeds": 3,
    "budget": {"evaluations": 50},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The results of a finished experiment whose database has been deleted."""
    directory = support.run_experiment(
        tmp_path_factory.mktemp("analysis"), SPACE, **SETTINGS
    ).directory
    directory.sqlite_file.unlink()
    return load(directory.path)


def compute_best_losses(results, trial_count):
    early_trials = results.trials[results.trials.number < trial_count]
    return early_trials.groupby(["method", "seed"]).loss.min()


@pytest.mark.parametrize(
    ("at", "trial_count"), [(7, 7), ("20", 20), ("80%", 40), (999, 50), (None, 50)]
)
def test_loss_at_cutoff_is_minimum_of_preceding_trials(results, at, trial_count):
    losses = budgets.losses(results, at=at).set_index(["method", "seed"]).loss
    assert losses.to_dict() == compute_best_losses(results, trial_count).to_dict()


def test_cpu_time_cutoff_includes_planning_time(results):
    [run_name] = results.find_runs(method="tpot-bo-s", seed=0)
    trajectory = results.course(run_name)
    assert trajectory.cpu_seconds.iloc[-1] == pytest.approx(
        results.summaries[run_name]["cpu_seconds"]
    )
    assert trajectory.cpu_seconds.iloc[-1] > trajectory.cost.sum()
    losses = budgets.losses(
        results, at=f"{trajectory.cpu_seconds[9] + 1e-6:f}s", method=run_name.method
    )
    assert losses.loss[0] == trajectory.loss[:10].min()


def test_percentage_cutoff_refers_to_the_time_budget_that_ended_the_run(tmp_path):
    budget = {"evaluations": 100_000, "cpu_time": 0.5}
    results = support.run_experiment(tmp_path, methods=["random"], budget=budget)
    axis, limit = budgets.BudgetCutoff.parse("50%").resolve_limit(results, results.get_single_run())
    assert axis == "cpu_seconds"
    assert 0 < limit <= 0.2501


@pytest.mark.parametrize("at", ["0", "-5", "150%", "1.5", "soon", "", "nan%"])
def test_invalid_cutoff_is_rejected(results, at):
    with pytest.raises(InputError, match=r"budget cutoff \(at\) must be a positive number"):
        budgets.losses(results, at=at)


def test_incumbent_holdout_losses_match_refitted_models(results):
    [run_name] = results.find_runs(method="tpot-base", seed=1)
    problem = load_problem(
        results.directory, results.get_manifest(run_name), run_name.dataset, run_name.seed
    )
    X, y = load_diabetes(return_X_y=True)
    train_indices, test_indices = problem.splits.train, problem.splits.test
    incumbents, graphs = results.incumbents_of(run_name), results.trials_of(run_name).graph
    assert len(incumbents) > 1
    for trial_number, loss in zip(incumbents.number, incumbents.test_loss, strict=True):
        model = problem.build_model(Pipeline.from_json(graphs[trial_number])).fit(
            X[train_indices], y[train_indices]
        )
        assert loss == pytest.approx(
            mean_squared_error(y[test_indices], model.predict(X[test_indices]))
        )
    assert loss == results.summaries[run_name]["test_loss"]
    assert loss == pytest.approx(results.held_out_of(run_name).error.mean())


def test_directory_without_optional_tables_loads_and_scores_incumbents(results, tmp_path):
    shutil.copytree(results.directory.path, copy_directory := tmp_path / "copy")
    for file in (
        *copy_directory.rglob("incumbents.parquet"),
        *copy_directory.rglob("held_out.parquet"),
    ):
        file.unlink()
    copied_results = load(copy_directory)
    assert copied_results.incumbents.test_loss.count() == len(copied_results.runs)
    copied_results.score_incumbents()
    pd.testing.assert_frame_equal(copied_results.incumbents, results.incumbents)
    pd.testing.assert_frame_equal(load(copy_directory).incumbents, results.incumbents)


def test_paper_tables_match_values_computed_from_trials(results):
    early_losses = compute_best_losses(results, 40)["tpot-base"]
    final_losses = compute_best_losses(results, 50)
    table = tables.results_table(results).loc["diabetes"]
    assert list(table) == ["tpot-base at 8 generations", "tpot-base", "tpot-bo-s", "tpot-bo-top"]
    for column, losses in (
        (table.iloc[:, 0], early_losses),
        (table["tpot-bo-s"], final_losses["tpot-bo-s"]),
    ):
        expected = [
            min(losses),
            max(losses),
            np.median(losses),
            np.mean(losses),
            losses.std(),
            3,
            0,
        ]
        assert column.tolist() == pytest.approx(expected)

    seed = early_losses.sort_values(kind="stable").index[1]
    row = tables.median_run_table(results).loc["diabetes", seed]
    assert row.tolist() == [early_losses[seed], *final_losses.xs(seed, level="seed")]

    trials = results.trials.query("method == 'tpot-base' and seed == @seed and number < 40")
    best_trial = trials.loc[trials.loss.idxmin()]
    points = {(trial.loss, trial.size) for trial in trials.dropna(subset="loss").itertuples()}
    front = [
        point
        for point in points
        if not any(
            other != point and other[0] <= point[0] and other[1] <= point[1] for other in points
        )
    ]
    assert tables.structure_table(results).iloc[0].tolist() == [
        *("diabetes", seed, 40, trials.structure.nunique(), len(front)),
        *(
            best_trial["size"],
            best_trial.pipeline.count("="),
            (trials.structure == best_trial.structure).sum(),
        ),
    ]


def test_convergence_curve_is_median_of_best_losses(results):
    curves = budgets.convergence(results, "diabetes").set_index(["method", "spent"])["median"]
    for trial_count in (5, 23, 50):
        medians = compute_best_losses(results, trial_count).groupby("method").median()
        for method, median in medians.items():
            assert curves[method, trial_count] == median


def test_time_and_failure_totals_match_runs_and_trials(results):
    time_spent = effort.time_spent(results)
    assert time_spent.cost.sum() == pytest.approx(results.runs.cpu_seconds.sum())
    operators = effort.operators(results).set_index("operator")
    trials = results.trials
    assert operators.seconds.sum() == pytest.approx(trials.seconds.sum())
    assert (
        operators.failed["FailingRegressor"]
        == operators.trials["FailingRegressor"]
        == results.runs.failures.sum()
        > 0
    )
    assert operators.trials["Ridge"] == trials.structure.str.contains("Ridge").sum()


def test_population_sizes_and_trial_counts_per_tuned_structure(results):
    diversity = structures.diversity(results, RunName("diabetes", "tpot-base", 0))
    assert diversity.groupby("generation").members.sum().tolist()[1:] == [5] * 8
    tuned_structures = structures.tuned_structures(
        results, RunName("diabetes", "tpot-bo-top", 0), 3
    )
    assert tuned_structures.trials.tolist() == [7, 7, 6]
    assert tuned_structures.before.is_monotonic_increasing
    assert (tuned_structures.after <= tuned_structures.before).all()


def test_calibration_figure_shows_wilson_intervals(tmp_path):
    datasets = [{"sklearn": "breast_cancer"}]
    settings = {"datasets": datasets, "methods": ["random"], "budget": {"evaluations": 2}}
    results = support.run_experiment(tmp_path, Space([Operator(GaussianNB)]), **settings)
    run_name = results.get_single_run()
    [ax] = figures.calibration(results, run_name).axes
    intervals = [segment[:, 1] for segment in ax.collections[0].get_segments()]
    # The first bin has no positive row, so its interval is [0, z**2 / (n + z**2)].
    bin_size = np.ceil(len(results.held_out_of(run_name)) / len(intervals))
    assert intervals[0] == pytest.approx([0, 3.8415 / (bin_size + 3.8415)], abs=1e-4)


def test_method_has_same_colour_in_every_figure(results):
    def get_legend_colours(figure):
        [legend] = figure.legends
        legend_entries = zip(legend.texts, legend.legend_handles, strict=True)
        return {text.get_text(): handle.get_color() for text, handle in legend_entries}

    plot_functions = (figures.convergence, figures.pareto, figures.generalisation)
    first_colours, *other_colours = (
        get_legend_colours(plot(results, "diabetes")) for plot in plot_functions
    )
    assert len(set(first_colours.values())) == 3
    assert other_colours == [first_colours, first_colours]


def test_experiments_merge_unless_their_definitions_conflict(results, tmp_path):
    def run_and_merge(directory_name, **overrides):
        other_results = support.run_experiment(
            tmp_path / directory_name, SPACE, **SETTINGS | {"seeds": [7]} | overrides
        )
        return load(results.directory.path, other_results.directory.path)

    merged_results = run_and_merge("more", methods=["tpot-base", "random"])
    assert merged_results.runs.method.value_counts()[["tpot-base", "random"]].tolist() == [4, 1]
    assert len(merged_results.trials) == 11 * 50
    with pytest.raises(InputError, match="requires an output directory"):
        write_report(merged_results)
    with pytest.raises(InputError, match="both have the run diabetes/tpot-base/seed-0"):
        load(results.directory.path, results.directory.path)
    minimal_settings = {"methods": ["random"], "budget": {"evaluations": 3}}
    for message, overrides in {
        "has budget 'evaluations = 50' in one": {"methods": ["tpot-base"]},
        "split .* differently": {"validation": {"folds": 2, "shuffle": False}},
        "different data": {"datasets": [{"sklearn": "diabetes", "drop": ["age"]}]},
    }.items():
        with pytest.raises(InputError, match=message):
            run_and_merge(message[:3], **minimal_settings | overrides)


def test_unfinished_experiment_loads_with_and_without_database(tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=30, prefix="seeds = 3"
    )
    set_fit_delay(0.03)
    output_directory = tmp_path / "out"
    with start_botpot("run", experiment_file, "--out", output_directory, "--workers", 1):
        wait_until(lambda: count_finished_trials(output_directory) > 36)
        set_fit_delay(60)
        live_results = load(output_directory)
    assert live_results.runs.state.tolist() == ["finished", "running", "pending"]
    assert budgets.losses(live_results).loss.notna().tolist() == [True, False, False]
    assert budgets.losses(live_results, at=5).loss.notna().tolist() == [True, True, False]
    assert "2 of 3 runs have failed or not finished" in write_report(live_results).read_text()

    live_results.directory.sqlite_file.unlink()
    with pytest.warns(UserWarning, match="2 runs have not ended"):
        assert load(output_directory).runs.state.tolist() == ["finished", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [("summary", "tpot-bo-top"), ("paper", "at 8 generations"), ("budget_cuts", "Friedman")],
)
def test_analysis_scripts_produce_expected_output(results, tmp_path, script, expected_output):
    arguments = [results.directory.path, *[tmp_path] * (script == "paper")]
    command = [sys.executable, REPOSITORY_ROOT / f"analysis/{script}.py", *arguments]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    assert expected_output in process.stdout
    assert len(list(tmp_path.glob("*.pdf"))) == 4 * (script == "paper")


def test_paper_experiment_files_define_expected_run_counts():
    run_counts = {
        file.stem: len(read_experiment(file).runs) for file in REPOSITORY_ROOT.glob("jobs/*.toml")
    }
    assert (run_counts["paper"], run_counts["paper-small"]) == (882, 42)


def test_loaded_unfinished_run_is_a_snapshot(tmp_path, set_fit_delay):
    experiment_file = support.write_experiment(tmp_path, space="DELAYED_SPACE", evaluations=30)
    output_directory = tmp_path / "out"
    set_fit_delay(0.05)
    with start_botpot("run", experiment_file, "--out", output_directory, "--workers", 1):
        wait_until(lambda: count_finished_trials(output_directory) > 1)
    snapshot = load(output_directory)
    set_fit_delay(0)
    support.run_botpot("run", output_directory, "--workers", 1)
    assert 1 < len(snapshot.trials) == snapshot.runs.trials[0] < len(load(output_directory).trials)
    assert snapshot.trials.loss.min() == snapshot.runs.cv_loss[0]
