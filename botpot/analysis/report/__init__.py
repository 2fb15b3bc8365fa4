"""The HTML report on one run or a whole experiment, with its tables and figures as files."""

import os
from pathlib import Path

from botpot.analysis.budgets import BudgetCutoff, CutoffSpec
from botpot.analysis.report import common_sections, experiment, fit, page
from botpot.analysis.results import Results
from botpot.analysis.structures import baseline_of
from botpot.exceptions import InputError


def write_report(
    results: Results,
    folder: str | os.PathLike[str] | None = None,
    *,
    baseline: str | None = None,
    at: CutoffSpec = None,
) -> Path:
    """Write a self-contained HTML report, with its tables and figures as separate files.

    Tables are written to ``tables/`` as CSV and LaTeX, and figures to ``figures/`` as PNG and PDF.
    The files of an earlier report are replaced. A report on a single run unpickles its model, so
    write one only for a directory that you trust.

    Parameters
    ----------
    results
        The loaded results.
    folder
        The output directory. The default is ``report`` in the experiment directory. It is required
        if `results` merges several experiments.
    baseline
        The label of the method to compare with. The default is the first ``tpot-base``, or else the
        first method.
    at
        The budget cutoff at which methods are compared: a number of evaluations (``8000``), a CPU
        time (``"30m"``) or a percentage of each run's budget (``"80%"``). By default it is the end
        of each run.

    Returns
    -------
    pathlib.Path
        The path of ``index.html``.

    Raises
    ------
    InputError
        If `folder` is required and missing, `baseline` is unknown, `at` is invalid or given for a
        single run, or the report would overwrite a file that was edited or is not from a report.
    """
    if folder is None and len(results.directories) > 1:
        raise InputError(
            f"a report on {len(results.directories)} experiments requires an output directory;"
            " pass --out, or folder in Python"
        )
    baseline, is_single_run = baseline_of(results, baseline), len(results.summaries) == 1
    if at is not None:
        BudgetCutoff.parse(at)  # It raises InputError if `at` is invalid.
    if at is not None and is_single_run:
        raise InputError(f'the budget cutoff (at) "{at}" requires several runs, but there is one')
    if is_single_run:
        sections = fit.build_sections(results)
    else:
        sections = experiment.build_sections(results, baseline, at)
    sections.append(common_sections.build_settings_section(results))
    title = " + ".join(dict.fromkeys(manifest.experiment.name for manifest in results.manifests))
    folder = results.directory.path / "report" if folder is None else Path(folder)
    return page.write_page(folder, title, sections)
