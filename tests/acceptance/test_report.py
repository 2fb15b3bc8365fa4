"""Test the output of `botpot report` in a browser, with LaTeX and by parsing its files."""

import subprocess

import numpy as np
import pandas as pd
import pytest
import support
import toys
from playwright.sync_api import sync_playwright
from support import run_botpot

from botpot.analysis import load
from botpot.analysis.report import write_report
from botpot.analysis.report.formats import ReportTable
from botpot.exceptions import InputError

DATASET_NAME, TARGET_NAME = "=1+1 <b>50%</b> a_b", "$y_1$ <i>"
METHOD_LABELS = ["_base $a^{", r"=cmd $\bad$ & <script>"]


def write_dataset_file(directory, signal=1.0):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(600, 3)), columns=["<u>", "b_%", "=c"])
    frame[TARGET_NAME] = signal * frame["<u>"] + rng.normal(size=600)
    frame.to_csv(dataset_file := directory / "table.csv", index=False)
    return dataset_file


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    support.run_experiment(
        directory / "out",
        name="<h1>&amp;",
        seeds=4,
        datasets=[
            {
                "path": write_dataset_file(directory),
                "name": DATASET_NAME,
                "target": TARGET_NAME,
                "metric": "r2",
            }
        ],
        methods=[
            {"name": name, "label": label}
            for name, label in zip(["tpot-base", "tpot-bo-top"], METHOD_LABELS, strict=True)
        ],
    )
    process = run_botpot("report", directory / "out")
    assert (process.stdout, process.stderr) == (f"{directory}/out/report/index.html\n", "")
    return directory / "out/report"


def extract_pdf_text(pdf_file, require_program):
    return subprocess.check_output(
        [require_program("pdftotext"), "-layout", pdf_file, "-"], text=True
    )


def test_page_is_self_contained_and_escapes_names(report_directory, require_program, tmp_path):
    (standalone_file := tmp_path / "alone.html").write_bytes(
        (report_directory / "index.html").read_bytes()
    )
    browser_arguments = [
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    chromium = require_program("chromium")  # Playwright's driver may not start without it.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=browser_arguments)
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(standalone_file.as_uri())
        assert requests == [standalone_file.as_uri()]
        image_widths = page.eval_on_selector_all(
            "img", "images => images.map(image => image.naturalWidth)"
        )
        assert len(image_widths) == len(list(report_directory.glob("figures/*.pdf"))) == 13
        assert min(image_widths) > 1000
        assert page.locator("h1").all_inner_texts() == ["<h1>&amp;"]
        assert page.locator("script, i, u, h2 b").count() == 0
        assert all(
            name in page.inner_text("body") for name in (DATASET_NAME, TARGET_NAME, *METHOD_LABELS)
        )
        links = page.eval_on_selector_all("p a", "links => links.map(a => a.getAttribute('href'))")
    assert {report_directory / link for link in links} == set(report_directory.glob("*/*"))


def test_latex_tables_compile_and_preserve_special_characters(
    report_directory, require_program, tmp_path
):
    special_character_frame = pd.DataFrame({"#": ["[a]", "*b", "c--d", "~^|>", r"\input{x}"]})
    latex_tables = [
        ReportTable(special_character_frame).to_latex(),
        *(file.read_text() for file in report_directory.glob("tables/*.tex")),
    ]
    (tmp_path / "all.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=150cm\begin{document}"
        + "\n\n".join(latex_tables)
        + r"\end{document}"
    )
    subprocess.run(
        [require_program("pdflatex"), "-halt-on-error", "all.tex"], cwd=tmp_path, check=True
    )
    text = extract_pdf_text(tmp_path / "all.pdf", require_program)
    # TeX's default fonts draw an underscore as a rule, which pdftotext cannot extract.
    for name in ("=1+1 <b>50%</b> a", METHOD_LABELS[1], "[a]", "*b", "c--d", "|>", r"\input{x}"):
        assert name in text


def test_figures_render_names_literally(report_directory, require_program):
    [figure_file] = report_directory.glob("figures/*-convergence.pdf")
    assert all(
        name in extract_pdf_text(figure_file, require_program)
        for name in (DATASET_NAME, *METHOD_LABELS)
    )


def test_csv_tables_escape_formulas_and_keep_the_sign_of_scores(report_directory):
    for file in report_directory.glob("tables/*.csv"):
        assert not pd.read_csv(file, header=None, dtype=str).stack().str.startswith("=").any()
    table = pd.read_csv(report_directory / "tables/cv-results.csv").set_index("statistic")
    scores = -load(report_directory.parent).runs.groupby("method").cv_loss.min()
    assert table.dataset.iloc[0] == f"'{DATASET_NAME} (r2)"
    assert table.loc["best", f"'{METHOD_LABELS[1]}"] == pytest.approx(scores[METHOD_LABELS[1]])
    assert table.loc["best", METHOD_LABELS[0]] >= table.loc["worst", METHOD_LABELS[0]] > 0


def test_report_warns_about_too_few_seeds(report_directory):
    assert "too few seeds for the paired test" in (report_directory / "index.html").read_text()


@pytest.mark.parametrize(
    ("signal", "expected_phrase"), [(1, "statistically significant"), (0, "do not show")]
)
def test_single_run_report_states_whether_the_model_beats_the_baseline(
    tmp_path, signal, expected_phrase
):
    dataset = {"path": write_dataset_file(tmp_path, signal), "target": TARGET_NAME}
    results = support.run_experiment(tmp_path / "out", methods=["tpot-bo-race"], datasets=[dataset])
    page = write_report(results).read_text()
    phrases = ("statistically significant", "do not show")
    assert [phrase for phrase in phrases if phrase in page] == [expected_phrase]


@pytest.mark.parametrize("seeds", [1, 2])
def test_report_shows_the_error_of_failed_runs(tmp_path, seeds):
    results = support.run_experiment(tmp_path, toys.FAILING_SPACE, seeds=seeds, methods=["random"])
    assert "FailingRegressor.fit always fails" in write_report(results).read_text()


def test_report_replaces_only_generated_files(report_directory, tmp_path):
    pending_results = load(
        support.prepare_experiment(tmp_path / "new", methods=["random", "tpot-base"]).path
    )
    (user_file := tmp_path / "index.html").write_text("user content")
    with pytest.raises(InputError, match="was edited or not written by botpot"):
        write_report(pending_results, tmp_path)
    assert user_file.read_text() == "user content"

    output_directory = tmp_path / "report"
    write_report(
        load(report_directory.parent), output_directory, at="50%", baseline=METHOD_LABELS[1]
    )
    (note_file := output_directory / "figures/note.txt").write_text("user content")
    write_report(pending_results, output_directory)
    assert list(output_directory.glob("figures/*")) == [note_file]
