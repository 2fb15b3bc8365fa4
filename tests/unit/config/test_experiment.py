"""Parsing and validation of experiment files, and the time reserved for refitting."""

import re

import pytest
from support import REPOSITORY_ROOT

from botpot.config.experiment import Budget, read_experiment
from botpot.config.method_defaults import resolve_methods
from botpot.db.records import Limits
from botpot.exceptions import InputError
from botpot.execution.refit_time import sum_affordable_costs

BASE_TOML = """
[budget]
evaluations = 10
[[datasets]]
path = "data/houses.csv"
target = "price"
"""


def parse_experiment(tmp_path, text):
    (tmp_path / "e.toml").write_text(text, encoding="utf-8")
    experiment = read_experiment(tmp_path / "e.toml")
    resolve_methods(experiment, 10)
    return experiment


def test_runs_are_product_of_datasets_methods_and_seeds(tmp_path):
    methods = '["random", { name = "tpot-bo-alt", bo_space = "discrete", label = "alt-d" }]'
    experiment = parse_experiment(tmp_path, f"\ufeffseeds = 2\r\nmethods = {methods}{BASE_TOML}")
    assert [str(run) for run in experiment.runs] == [
        f"houses/{method}/seed-{seed}" for seed in (0, 1) for method in ("random", "alt-d")
    ]
    assert experiment.datasets[0].path == tmp_path / "data" / "houses.csv"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 2" + BASE_TOML, 'no key "seed"; did you mean "seeds"? Valid: name, seeds'),
        (BASE_TOML + "targte = 1", 'datasets[0]: no key "targte"; did you mean "target"?'),
        (
            BASE_TOML.replace("evaluations = 10", ""),
            "budget: give one of evaluations, cpu_time or time",
        ),
        (
            BASE_TOML.replace("10", "0"),
            "budget.evaluations: Input should be greater than or equal to 1",
        ),
        (
            BASE_TOML + 'eval_timeout = "5 mins"',
            'datasets[0].eval_timeout: "5 mins" is not a duration',
        ),
        ('methods = ["tpot-bos"]' + BASE_TOML, 'no method "tpot-bos"; did you mean "tpot-bo-s"'),
        (
            'methods = [{name = "random", bo_space = "discrete"}]' + BASE_TOML,
            "population, ensemble",
        ),
        (
            'methods = [{name = "tpot-bo-s", bo_space = "x"}]' + BASE_TOML,
            "'continuous' or 'discrete'",
        ),
        (
            'methods = ["random", "random"]' + BASE_TOML,
            '"random" occurs 2 times; give each its own',
        ),
        ('methods = ["os:getcwd"]' + BASE_TOML, "is not a subclass"),
        ("seeds = 1000000" + BASE_TOML, "for that one seed, write [1000000]"),
        ("seeds = [" + BASE_TOML, "cannot read"),
    ],
)
def test_invalid_experiment_raises_descriptive_error(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_experiment(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("2d", 172800), (7, 7)]
)
def test_duration_is_parsed_to_seconds(text, seconds):
    assert Budget.parse({"time": text}).time == seconds


@pytest.mark.parametrize(
    "experiment_file", sorted(REPOSITORY_ROOT.glob("jobs/*.toml")), ids=lambda path: path.name
)
def test_bundled_experiment_file_is_valid(experiment_file):
    assert resolve_methods(read_experiment(experiment_file), 10)


def test_time_is_reserved_only_for_members_that_can_be_refitted():
    limits = Limits(time=100, ensemble_share=0.2, refit_ratio=0.5)
    assert sum_affordable_costs(limits, [50, 30, 20, 5]) == 35
    untimed_limits = Limits(evaluations=9, ensemble_share=0.2, refit_ratio=0.5)
    assert sum_affordable_costs(untimed_limits, [50, 30]) == 80
