"""The sections of the report on a single run: its scores, diagnostics and search."""

from functools import partial

import pandas as pd

from botpot.analysis import figures
from botpot.analysis.assessment import assess_model
from botpot.analysis.report.common_sections import (
    build_search_exhibits,
    build_top_structures_exhibit,
    describe_dataset,
    describe_metric,
)
from botpot.analysis.report.formats import ReportTable
from botpot.analysis.report.page import Exhibit, Section
from botpot.analysis.results import Results
from botpot.config.run_name import RunName
from botpot.exceptions import describe_error
lazy from botpot.analysis.importance import importance


def build_sections(results: Results) -> list[Section]:
    """Return the report's sections for `results`, which must contain exactly one run."""
    [(name, run)] = results.summaries.items()
    assessment, dataset_name = assess_model(results, name), name.dataset
    members = pd.DataFrame(run["members"] or [], columns=["weight", "trial", "pipeline"])
    dataset_summary = results.get_manifest(name).tables[dataset_name]
    has_holdout = dataset_summary.test_rows > 0
    # Each row of the score table lists its keys in `run`, or is False to be omitted. Without
    # held-out rows "baseline_loss" is a CV loss, so the absent key "none" leaves that cell empty.
    row_keys = {
        "The model": ["cv_loss", "test_loss"],
        "The best pipeline alone": len(members) > 1 and ["single_cv_loss", "single_test_loss"],
        "Ignoring the features": ["baseline_cv_loss", "baseline_loss" if has_holdout else "none"],
    }
    _, sign = results.get_metric(dataset_name)
    rows = {label: [run.get(key) for key in keys] for label, keys in row_keys.items() if keys}
    scores = sign * pd.DataFrame(rows, index=["cross-validated", "held out"], dtype=float).T
    caption = (
        f"{describe_metric(results, dataset_name)}. The cross-validated score is optimistic,"
        " because the search selected by it. The held-out score is measured before any refit"
        " that includes the held-out rows."
    )
    exhibits = [Exhibit("scores", "Scores", caption, ReportTable(scores.reset_index(names="")))]
    if len(members):
        caption = "The model predicts the weighted mean of these pipelines."
        exhibits.append(Exhibit("members", "The model", caption, ReportTable(members.round(3))))
    formulas = [f"As a formula: {line}" for line in (run["formula"] or "").splitlines()]
    caption = "The best single pipeline so far. The first 10% of the budget may be off the scale."
    draw_progress = partial(figures.convergence, results, dataset_name, "cpu_seconds")
    progress = Exhibit("convergence", "Progress", caption, draw_progress)
    search_exhibits = [progress, *build_search_exhibits(results, dataset_name)]
    if results.methods[name.method].name == "tpot-bo-top":
        search_exhibits.insert(1, build_top_structures_exhibit(results, dataset_name))
    search_summary = (
        f"{run['trials']:,} pipelines were evaluated in {run['cpu_seconds']:,.0f} CPU seconds,"
        f" and {run['failures']:,} failed."
    )
    notes = [f"Note: {note}." for note in dataset_summary.notes]
    column_groups = dataset_summary.kinds.items()
    columns = " ".join(f"Columns {heading}: {names}." for heading, names in column_groups)
    findings = [*assessment.findings, *formulas, describe_dataset(results, dataset_name), columns]
    sections = [Section("The result", exhibits, findings, [*assessment.cautions, *notes])]
    if run["test_loss"] is not None:
        sections.append(_build_diagnostics_section(results, name))
    return [*sections, Section("The search", search_exhibits, findings=[search_summary])]


def _build_diagnostics_section(results: Results, run_name: RunName) -> Section:
    """Return the section with the task's diagnostic figures and the permutation importances."""
    if results.summaries[run_name]["task"] == "regression":
        figure_specs = [("Residuals", "A pattern indicates systematic error.", figures.residuals)]
    else:
        figure_specs = [
            ("Confusion", "Row counts by true and predicted class.", figures.confusion),
            ("Calibration", "Calibrated probabilities lie on the diagonal.", figures.calibration),
        ]
    exhibits = [
        Exhibit(title.lower(), title, caption, partial(draw, results, run_name))
        for title, caption, draw in figure_specs
    ]
    try:
        importances = importance(results, run_name)
    except Exception as error:
        # The rest of the report is valid even if, for example, the installed library versions
        # cannot unpickle the model.
        caution = f"No importances: {describe_error(error)}."
        return Section("On the held-out rows", exhibits, cautions=[caution])
    caption = "The importance of strongly correlated columns can be underestimated."
    draw_importances = partial(figures.importances, importances, run_name.dataset)
    exhibits.append(Exhibit("importance", "Permutation importance", caption, draw_importances))
    caption = "The error is the standard error of the mean increase in loss."
    table = ReportTable(importances)
    exhibits.append(Exhibit("importance", "Importance values", caption, table, collapsed=True))
    return Section("On the held-out rows", exhibits)
