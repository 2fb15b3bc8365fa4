"""The text, exhibits and sections that single-run and experiment reports have in common."""

from functools import partial

import pandas as pd

from botpot.analysis import figures
from botpot.analysis.leaderboard import format_front, leaderboard
from botpot.analysis.report.formats import ReportTable
from botpot.analysis.report.page import Exhibit, Section
from botpot.analysis.results import Results


def get_metric_signs(results: Results, dataset_names: pd.Series) -> pd.Series:
    """Return the factor, 1 or -1, that converts a loss to the metric for each dataset name."""
    signs = {name: results.get_metric(name)[1] for name in results.datasets}
    return dataset_names.map(signs).astype("int64")


def describe_metric(results: Results, dataset_name: str) -> str:
    """Return the name of a dataset's metric, followed by its direction."""
    metric, sign = results.get_metric(dataset_name)
    return f"{metric} ({'higher' if sign < 0 else 'lower'} is better)"


def describe_dataset(results: Results, dataset_name: str) -> str:
    """Return a paragraph on a dataset's task, size, metric and splits."""
    manifest = results.get_manifest(results.find_runs(dataset_name)[0])
    summary, config = manifest.tables[dataset_name], manifest.experiment.get_dataset(dataset_name)
    return (
        f"The task is {config.task} of “{config.target}” from {summary.columns:,} columns. The"
        f" metric is {describe_metric(results, dataset_name)}. Of {summary.rows:,} rows,"
        f" {summary.test_rows:,} are held out, and the search uses the rest with {summary.folds}"
        f" validation fold{'s' * (summary.folds > 1)}."
    )


def build_top_structures_exhibit(results: Results, dataset_name: str) -> Exhibit:
    """Return the exhibit for `figures.top_structures`."""
    caption = "A black dot beyond the dotted line is a structure that beat the first one after BO."
    draw = partial(figures.top_structures, results, dataset_name)
    return Exhibit("top-structures", "BO on the best structures (Figure 4)", caption, draw)


def build_search_exhibits(
    results: Results, dataset_name: str, baseline: str | None = None
) -> list[Exhibit]:
    """Return the exhibits on a dataset's best pipelines, CPU time and failures."""
    top_trials = leaderboard(results, dataset_name)
    top_trials["loss"] *= get_metric_signs(results, top_trials.dataset)
    top_trials = top_trials.assign(cost=top_trials.cost.round(2)).drop(columns="dataset")
    top_trials = top_trials.rename(columns={"number": "trial", "loss": "CV", "cost": "CPU s"})
    if is_single_run := len(results.summaries) == 1:
        top_trials = top_trials.drop(columns=["method", "seed"])
    return [
        Exhibit(
            "generalisation",
            "CV against held-out loss",
            "Each line joins the successive best pipelines of one run, with a marker on the last."
            " A horizontal segment indicates overfitting to the CV folds.",
            partial(figures.generalisation, results, dataset_name),
        ),
        *_build_front_exhibits(results, dataset_name, baseline),
        *_build_schedule_exhibits(results, dataset_name),
        Exhibit(
            "pipeline",
            "The best pipeline",
            "The single pipeline with the best CV score. An operator concatenates its inputs.",
            partial(figures.pipeline, results, dataset_name),
        ),
        Exhibit(
            "leaderboard",
            "Leaderboard",
            "The best trial of each of the best structures.",
            ReportTable(top_trials),
            collapsed=not is_single_run,
        ),
        Exhibit(
            "time",
            "CPU time",
            "The left plot counts the time that each evaluation would take with an empty cache.",
            partial(figures.time_spent, results, dataset_name),
        ),
        Exhibit(
            "failures",
            "Failures by operator",
            "A failure is counted for every operator in its pipeline.",
            partial(figures.failures, results, dataset_name),
        ),
    ]


def _build_schedule_exhibits(results: Results, dataset_name: str) -> list[Exhibit]:
    """Return one exhibit per population-based training method, which has an `intervals` option."""
    return [
        Exhibit(
            "schedule",
            f"Hyperparameter schedule of {label}",
            "Lines follow the best trial and its ancestors. Grey dots are their population.",
            partial(figures.schedule, results, dataset_name, label),
        )
        for label, method in results.methods.items()
        if "intervals" in method.options and results.find_runs(dataset_name, label)
    ]


def _build_front_exhibits(
    results: Results, dataset_name: str, baseline: str | None
) -> list[Exhibit]:
    """Return the Pareto front's figure and, if any trial is complete, the table of its members.

    The figure uses the experiment's objectives if it sets any, and otherwise the pipeline size.
    """
    caption = "The best loss for each number of operators. Grey dashes are other structures."
    draw = partial(figures.pareto, results, dataset_name, baseline)
    if all(results.summaries[name]["cv_loss"] is None for name in results.find_runs(dataset_name)):
        return [Exhibit("pareto", "Pareto front", caption, draw)]
    best_run = results.find_best_run(dataset_name)
    if has_objectives := bool(results.get_manifest(best_run).tables[dataset_name].objectives):
        caption = "The best run's non-dominated trials, by the metric and the other objectives."
        draw = partial(figures.front, results, dataset_name)
    front_figure = Exhibit("pareto", "Pareto front", caption, draw)
    caption = f"The run is {best_run}. Export a member with botpot export --trial."
    table = ReportTable(format_front(results, best_run))
    is_collapsed = not (has_objectives or results.summaries[best_run]["formula"])
    return [front_figure, Exhibit("front", "Members of the front", caption, table, is_collapsed)]


def build_settings_section(results: Results) -> Section:
    """Return the section on each method's space, budget and options, and the library versions."""
    rows = []
    for label, method in results.methods.items():
        experiment = results.get_manifest(results.find_runs(method=label)[0]).experiment
        options = ", ".join(f"{key} = {value}" for key, value in method.options.items())
        rows.append((label, method.name, str(experiment.space), str(experiment.budget), options))
    methods = pd.DataFrame(rows, columns=["label", "method", "space", "budget", "options"])
    environments = dict.fromkeys(
        ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
        for manifest in results.manifests
    )
    caption = "Budgets are per run, and times are in seconds."
    exhibit = Exhibit("methods", "Methods", caption, ReportTable(methods))
    findings = [f"Software versions: {versions}." for versions in environments]
    return Section("Settings", [exhibit], findings)
