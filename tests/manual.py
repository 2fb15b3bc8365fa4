"""Helpers that run the manual's code blocks and parse its Markdown."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from support import REPOSITORY_ROOT

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL_TIMEOUT_SECONDS = 240
SUBSTITUTIONS = {
    r"--time \d+m": "--evaluations 3",
    r"--trial \d+": "--trial 0",
    r"max_time=\d+": "max_evaluations=3",
    r"max_evaluations=\d+ \* \d+": "max_evaluations=3",
    r"(?m)^evaluations = \d+": "evaluations = 6",
    r"(?m)^population = \d+": "population = 2",
    r"(?m)^seeds = \d+": "seeds = 1",
    r"n_jobs=\d+": "n_jobs=1",
    r"sleep \d+": "sleep 0.5",
    r"--array=1-\d+": "--array=1-2",
    '"compute"': '"main"',
    # Installation commands are disabled: botpot is installed, and they need a package index.
    r"(?m)^make ": f"make --dry-run --directory='{REPOSITORY_ROOT}' ",
    r"(?m)^(micromamba|source \.venv)": r": \1",
    "&& micromamba": "&& :",
}
"""Replacements that reduce the budgets of examples and adapt them to the test environment."""


def adapt_example(code):
    for pattern, replacement in SUBSTITUTIONS.items():
        code = re.sub(pattern, replacement, code)
    return code


def run_page(page, working_directory):
    """Run the code blocks of `page` in order, and return the stdout of its shell blocks.

    A block whose first line is a comment with a file name is saved as that file instead.
    """
    for name in ("jobs", "slurm", "analysis"):
        shutil.copytree(REPOSITORY_ROOT / name, working_directory / name)
    for experiment_file in working_directory.glob("jobs/*.toml"):
        experiment_file.write_text(adapt_example(experiment_file.read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    stdout, namespace = "", {"__name__": "__main__"}
    for language, original_code in CODE_BLOCK.findall(page.read_text()):
        code = adapt_example(original_code)
        if file_match := re.match(r"# ([\w-]+\.\w+)\n", code):
            (working_directory / file_match[1]).write_text(code)
        elif language == "python":
            with chdir(working_directory):
                exec(compile(code, page.name, "exec"), namespace)
        elif language != "text":
            assert language == "sh", f"a {language!r} block must start with a file name comment"
            process = subprocess.run(
                ["bash", "-euo", "pipefail", "-c", code],
                cwd=working_directory,
                env=environment,
                capture_output=True,
                text=True,
                timeout=SHELL_TIMEOUT_SECONDS,
            )
            assert process.returncode == 0, f"{code}\n{process.stdout}\n{process.stderr}"
            stdout += process.stdout
    return stdout


def parse_sections(markdown):
    """Return the text between each heading and the next, by the heading's anchor."""
    _, *parts = re.split(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", markdown))
    anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def parse_table_rows(markdown, first_header):
    """Return the cells of each row of the tables whose first column is headed `first_header`."""
    rows = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", markdown):
        header, _, *body = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if header[0] == first_header:
            rows += body
    return rows
