"""The sections of the report on several runs.

They contain the tables and figures of Kenny et al. (GECCO 2023), and further statistical tests.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import pandas as pd
from matplotlib.figure import Figure

from botpot.analysis import figures, statistics, tables
from botpot.analysis.budgets import BudgetCutoff, CutoffSpec, losses
from botpot.analysis.report.common_sections import (
    build_search_exhibits,
    build_top_structures_exhibit,
    describe_dataset,
    get_metric_signs,
)
from botpot.analysis.report.formats import ReportTable
from botpot.analysis.report.page import Exhibit, Section
from botpot.analysis.results import RUN_COLUMNS, Results
from botpot.analysis.structures import BO_SWITCH_CUTOFF

_LOSS_TITLES = {"cv_loss": "Cross-validated", "test_loss": "Held out"}
_METRIC_ABBREVIATIONS = {"mean_squared_error": "MSE", "mean_absolute_error": "MAE"}
_SIGNED_STATISTICS = ["best", "worst", "median", "mean"]
"""The summary statistics that are losses, and so are converted to the metric's own sign."""
MAX_EXPANDED_ROWS = 12
"""A longer table of runs starts collapsed."""


def build_sections(results: Results, baseline: str, at: CutoffSpec) -> list[Section]:
    """Return the section on the runs, one comparison per loss, and one section per dataset."""
    by_loss = [_build_comparison_section(results, loss, baseline, at) for loss in _LOSS_TITLES]
    by_dataset = [_build_dataset_section(results, name, baseline, at) for name in results.datasets]
    return [_build_runs_section(results, baseline, at), *by_loss, *by_dataset]


def _build_runs_section(results: Results, baseline: str, at: CutoffSpec) -> Section:
    runs, counts = results.runs, tables.run_counts(results).round()
    counts["cpu_seconds"] = counts.cpu_seconds.astype("int64")
    states = ", ".join(f"{count:,} {state}" for state, count in runs.state.value_counts().items())
    caption = "Trials and CPU seconds are totals over the seeds."
    is_long = len(counts) > MAX_EXPANDED_ROWS
    exhibits = [Exhibit("runs", "Runs by state", caption, _make_table(counts), collapsed=is_long)]
    cautions = []
    missing = runs.loc[runs.state != "finished", [*RUN_COLUMNS, "state", "trials", "reason"]]
    if len(missing):
        cautions.append(
            f"{len(missing):,} of {len(runs):,} runs have failed or not finished. The final"
            " results omit them, which biases comparisons if they are the worse or slower runs."
        )
        table, is_long = ReportTable(missing), len(missing) > MAX_EXPANDED_ROWS
        exhibits.append(Exhibit("missing", "Runs without a result", "", table, collapsed=is_long))
    cautions += _list_budget_cautions(results, at)
    caption = (
        f"The median run of {baseline}, at {BO_SWITCH_CUTOFF} of its budget. The last three"
        " columns describe its best pipeline: the numbers of operators, of tunable"
        " hyperparameters, and of trials with the same structure."
    )
    table = _make_table(tables.structure_table(results, baseline))
    exhibits.append(Exhibit("structures", "Structures in the median run (Table 4)", caption, table))
    summary = f"There are {len(runs):,} runs: {states}. They made {runs.trials.sum():,} trials."
    return Section("Runs", exhibits, findings=[summary], cautions=cautions)


def _list_budget_cautions(results: Results, at: CutoffSpec) -> list[str]:
    """Return one caution if the runs are compared at unequal budgets, and otherwise none."""
    if at is not None and (cutoff := BudgetCutoff.parse(at)).unit != "fraction":
        finished = results.runs[results.runs.state == "finished"]
        spent = finished["trials" if cutoff.unit == "evaluations" else cutoff.unit]
        if count := (spent < cutoff.amount).sum():
            return [f"{count:,} runs ended before {cutoff}, so their final loss is used."]
        return []
    budgets = {name: results.get_manifest(name).experiment.budget for name in results.summaries}
    if len({(name.dataset, str(budgets[name])) for name in budgets}) > len(results.datasets):
        return ["The budgets differ. Use --at to compare at equal evaluations or CPU time."]
    return []


def _build_comparison_section(
    results: Results, loss: str, baseline: str, at: CutoffSpec
) -> Section:
    """Return the section that compares the methods by the column `loss` at the cutoff `at`."""
    run_losses, prefix = losses(results, loss, at), loss.removesuffix("_loss")
    title = _LOSS_TITLES[loss] + (f", at {BudgetCutoff.parse(at)}" if at is not None else "")
    cautions = []
    datasets = [info for manifest in results.manifests for info in manifest.tables.values()]
    if loss == "test_loss" and not any(info.test_rows for info in datasets):
        return Section(title, findings=["No rows were held out."])
    if unscored_count := (run_losses.loss.isna() & (run_losses.state == "finished")).sum():
        hint = "; --refit measures them" if at is not None and loss == "test_loss" else ""
        cautions.append(f"{unscored_count:,} finished runs lack this loss{hint}.")
    if run_losses.loss.isna().all():
        return Section(title, cautions=cautions or ["No run has this loss yet."])

    summary = statistics.summarise(run_losses)
    signs = get_metric_signs(results, summary.dataset)
    bounds = summary[["low", "high"]].mul(signs, axis=0)
    summary[_SIGNED_STATISTICS] = summary[_SIGNED_STATISTICS].mul(signs, axis=0)
    # A negative sign reverses the order of the interval's bounds.
    summary = summary.assign(low=bounds.min(axis=1), high=bounds.max(axis=1))
    exhibits = [
        Exhibit(
            "results",
            "Results (Tables 2 and 5)",
            "Each dataset's metric over the seeds. The best value in each row is in bold.",
            _make_method_table(results, tables.results_table(results, loss, at, baseline)),
        ),
        Exhibit(
            "median-run",
            "The median run (Table 3)",
            f"Final results with the seed on which {baseline} has its median CV loss at"
            f" {BO_SWITCH_CUTOFF} of the budget.",
            _make_method_table(results, tables.median_run_table(results, loss, baseline)),
        ),
        Exhibit(
            "summary",
            "Results with confidence intervals",
            "Low and high bound a 95% bootstrap interval of the median, for five or more runs.",
            _make_table(summary),
            collapsed=True,
        ),
    ]
    findings: list[str] = []
    if len(results.methods) > 1:
        compare = partial(statistics.compare, run_losses, baseline)
        tests = {paired: compare(paired=paired) for paired in (False, True)}
        exhibits[1:1] = _build_test_exhibits(tests, baseline)
        exhibits += _build_rank_exhibits(results, loss, at)
        findings, test_cautions = _describe_tests(tests, baseline)
        cautions += test_cautions
    return Section(title, exhibits, findings, cautions, prefix)


def _build_test_exhibits(tests: dict[bool, pd.DataFrame], baseline: str) -> list[Exhibit]:
    """Return the table of wins, ties and losses, and a detailed table per test.

    `tests` maps each value of `paired` to the result of `statistics.compare`.
    """
    test_names = {False: "Mann\N{EN DASH}Whitney", True: "Wilcoxon, paired"}
    outcome_columns = {}
    for paired, comparisons in tests.items():
        for column, suffix in (("outcome", ""), ("holm_outcome", ", Holm")):
            counts = statistics.tally(comparisons, column).set_index("method")
            texts = counts.apply(_format_outcome_counts, axis=1) if len(counts) else []
            outcome_columns[test_names[paired] + suffix] = texts
    caption = (
        "Datasets won, tied and lost at p ≤ 0.05. The first column is the paper's test. The paired"
        " test compares runs of the same seed. Holm's correction adjusts for multiple tests."
    )
    table = ReportTable(pd.DataFrame(outcome_columns).reset_index(names="method"))
    overview = Exhibit("wins", f"Wins, ties and losses against {baseline}", caption, table)
    details = [
        Exhibit(
            "paired-tests" if paired else "tests",
            f"Each test: {test_names[paired]}",
            "The difference in mean loss is negative if the method is better. Low and high bound"
            " its 95% bootstrap interval. The effect is the probability of a lower loss than"
            f" {baseline}{' with the same seed' * paired}.",
            _make_table(comparisons),
            collapsed=True,
        )
        for paired, comparisons in tests.items()
    ]
    return [overview, *details]


def _format_outcome_counts(counts: pd.Series) -> str:
    """Return "wins/ties/losses", or the most frequent reason if no dataset could be tested."""
    untested = counts[statistics.TOO_FEW_SEEDS] + counts[statistics.NO_RUNS]
    if untested == counts.sum():
        return counts.idxmax()
    return f"{counts.win}/{counts.tie}/{counts.loss}" + f", {untested} untested" * bool(untested)


def _describe_tests(tests: dict[bool, pd.DataFrame], baseline: str) -> tuple[list[str], list[str]]:
    """Return `(findings, cautions)` for `tests`, which is keyed by the value of `paired`."""
    unpaired, findings, cautions = tests[False], [], []
    significant = unpaired[unpaired.outcome.isin(["win", "loss"])]
    if tested_count := unpaired.outcome.isin(["win", "tie", "loss"]).sum():
        win_count = (unpaired.outcome == "win").sum()
        is_holm_significant = significant.holm_outcome.isin(["win", "loss"])
        findings.append(
            f"Of {tested_count} comparisons with {baseline}, the paper's test finds {win_count}"
            f" better and {len(significant) - win_count} worse. After Holm's correction,"
            f" {is_holm_significant.sum()} remain significant."
        )
    # `outcome` uses the means and `effect` uses the ranks, so outliers can make them disagree.
    if count := ((significant.outcome == "win") != (significant.effect > 0.5)).sum():
        cautions.append(
            f"In {count} of the significant comparisons, outliers make the means and the ranks"
            " favour different methods. The outcome follows the means, and the effect the ranks."
        )
    for purpose, paired, column, hint in (
        ("a significant result", False, "outcome", "Four per method are required."),
        ("the paired test", True, "outcome", "Six are required."),
        ("significance after Holm's correction", False, "holm_outcome", ""),
    ):
        if count := (tests[paired][column] == statistics.TOO_FEW_SEEDS).sum():
            subject = f"{count} of {len(unpaired)} comparisons"
            cautions.append(f"{subject} have too few seeds for {purpose}. {hint}")
            if not tested_count:
                break
    return findings, cautions


def _build_rank_exhibits(results: Results, loss: str, at: CutoffSpec) -> list[Exhibit]:
    """Return the critical difference diagrams: over runs and, if there are several, datasets."""
    scopes: dict[Literal["runs", "datasets"], str] = {"runs": "these datasets"}
    if len(results.datasets) > 1:
        scopes["datasets"] = "similar datasets"
    return [
        Exhibit(
            f"ranks-over-{over}",
            f"Mean ranks over {over}",
            f"A black bar joins methods that do not differ significantly on {scope}.",
            partial(figures.critical_difference, results, loss, at, over),
        )
        for over, scope in scopes.items()
    ]


def _build_dataset_section(
    results: Results, dataset_name: str, baseline: str, at: CutoffSpec
) -> Section:
    caption = "Median and quartiles over seeds. The first 10% of the budget may be off the scale."
    cpu_convergence = partial(figures.convergence, axis="cpu_seconds")
    # Each tuple holds an exhibit's name, title and caption, and its figure function.
    specs: list[tuple[str, str, str, Callable[..., Figure]]] = [
        ("losses", "Every run", "Black lines are medians.", partial(figures.final_losses, at=at)),
        ("convergence", "Convergence by evaluations", caption, figures.convergence),
        ("convergence-cpu", "Convergence by CPU time", caption, cpu_convergence),
        (
            "steps",
            "The median run by step type (Figures 2 and 3)",
            "Evolution is in the method's colour, and BO in black.",
            partial(figures.steps, baseline=baseline),
        ),
        (
            "distributions",
            "Non-dominated structures (Figure 1)",
            f"Trial losses in the first {BO_SWITCH_CUTOFF} of the median run, with normal curves"
            " from the median and the median absolute deviation. BO would tune the top structure."
            " One whose curve crosses the dotted line might reach a better loss.",
            partial(figures.distributions, baseline=baseline),
        ),
        (
            "diversity",
            "Population diversity (Figure 5)",
            "The structures of each generation's parents in the median run.",
            partial(figures.diversity, baseline=baseline),
        ),
    ]
    exhibits = [Exhibit(*spec[:3], partial(spec[3], results, dataset_name)) for spec in specs]
    exhibits.insert(-1, build_top_structures_exhibit(results, dataset_name))
    exhibits += build_search_exhibits(results, dataset_name, baseline)
    findings = [describe_dataset(results, dataset_name)]
    return Section(dataset_name, exhibits, findings, prefix=dataset_name)


def _make_method_table(results: Results, wide: pd.DataFrame) -> ReportTable:
    """Convert losses to the metric's own sign, and mark the best method in each row.

    `wide` has one column per method, and is indexed by dataset and either statistic or seed.
    """
    keys = wide.index.to_frame()
    is_loss = keys.statistic.isin(_SIGNED_STATISTICS) if "statistic" in keys else keys.seed.notna()
    is_best = wide.eq(wide.min(axis=1).where(is_loss), axis=0) & (wide.shape[1] > 1)
    scores = wide.mul(get_metric_signs(results, keys.dataset).where(is_loss, 1), axis=0)
    if "statistic" in keys and not wide[keys.statistic == "missing"].any(axis=None):
        scores, is_best = (table[keys.statistic != "missing"] for table in (scores, is_best))
    metrics = results.runs.groupby("dataset").metric.first().replace(_METRIC_ABBREVIATIONS)
    # The metric's name is in the first column, so that a copied table needs no caption.
    labels = {name: f"{name} ({metrics[name]})" for name in results.datasets}
    best_mask = is_best.reset_index(allow_duplicates=True)
    best_mask.isetitem([0, 1], False)
    frame = scores.rename(index=labels, level="dataset").reset_index(allow_duplicates=True)
    return ReportTable(frame, best_mask, grouped=True)


def _make_table(frame: pd.DataFrame) -> ReportTable:
    """Return a table grouped by its first column, with spaces for underscores in its header."""
    return ReportTable(frame.rename(columns=lambda name: name.replace("_", " ")), grouped=True)
