"""Measure the default method with one component disabled at a time.

    python benchmarks/ablations.py run DATA --results FILE --datasets phoneme@500 other.parquet@400
    python benchmarks/ablations.py show --results FILE

`benchmark_data.load_split` describes the dataset names. A small training set leaves time for
search, and a large test set resolves small differences. All variants run in one process on the same
five folds, so they can share the portfolio's trials. Each then gets --seconds of CPU time.
"""

import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import in_process
import numpy as np
import pandas as pd

from botpot.evaluation.cache import NodeCache
from botpot.evaluation.evaluator import Evaluator
from botpot.execution.ensemble_builder import EnsembleWeightEstimator, select_ensemble
from botpot.pipelines.ensemble import compute_predictions
from botpot.search.history import History
from botpot.search.method import plan_next_step
from botpot.search.methods.bo_race import Race
from botpot.search.records import BudgetState
from botpot.storage.artifact_store import ArtifactStore

BUDGET_STATE = BudgetState(
    unit="time", total=30, spent=0, time_limit_seconds=30, remaining_seconds=30, eval_timeout=13
)
CACHE_BYTES = 128 * 2**20
MAX_TEST_ROWS = 4000
BASELINE = "nothing"
METHOD_BY_DISABLED_COMPONENT = {
    BASELINE: Race(),
    "evolution": Race(evolution_rate=0),
    "bo": Race(bo_rate=0),
    "casmopolitan": Race(sampler="tpe"),
    "allocation": Race(by_return=False),
    "racing": Race(racing=False),
    "portfolio": Race(portfolio=False),
}
PORTFOLIO_COMPONENTS = ("racing", "portfolio")
"""Components that affect the portfolio's trials, so that their variants cannot share those."""


class InProcessSearch:
    """A search whose steps are planned and evaluated in this process."""

    def __init__(self, problem, artifact_directory, seed, initial_trials=()):
        self.problem, self.seed = problem, seed
        self.artifacts = ArtifactStore(artifact_directory)
        self.evaluator = Evaluator(problem, NodeCache(CACHE_BYTES))
        self.history = History(
            problem.space,
            BUDGET_STATE,
            get_ensemble_weights=EnsembleWeightEstimator(self.artifacts, problem).estimate_weights,
            validation_row_count=len(problem.splits.folds[0][1]),
        )
        self.history.add_trials(initial_trials)

    def run_step(self, method):
        """Plan a step with `method`, and evaluate its one proposal."""
        step = plan_next_step(method, self.history, self.seed)
        [proposal] = step.proposals
        save_artifacts = partial(self.artifacts.save_artifacts, proposal.key)
        result = self.evaluator.evaluate(proposal.pipeline, proposal.options, save_artifacts)
        in_process.record_trial(self.history, proposal, result)
        self.history.steps.append(step)

    def compute_metrics(self, test, max_members=20):
        """Return the ensemble's test loss and CV loss, and CPU time over uncached CPU time."""
        trials, proxy_loss = self.history.trials, self.problem.proxy_loss
        selection = select_ensemble(
            self.problem, self.artifacts, trials, max_members, require_stored_models=True
        )
        predictions = compute_predictions(
            selection.build_without_holdout(), test.drop(columns="target"), proxy_loss.classes
        )
        loss_inputs = proxy_loss.compute_inputs(predictions, test.target.to_numpy())
        cpu_ratio = sum(trial.seconds for trial in trials) / sum(trial.cost for trial in trials)
        return proxy_loss.compute_loss(loss_inputs), selection.cv_loss, cpu_ratio


def run_variants(problem, test, seed, seconds, directory):
    """Yield the name of each disabled component, followed by the metrics of its variant."""
    portfolio_search = InProcessSearch(problem, directory, seed)
    start_time = time.process_time()
    while Race()._list_untried_portfolio(portfolio_search.history):
        portfolio_search.run_step(Race())
    portfolio_seconds = time.process_time() - start_time
    yield "search", *portfolio_search.compute_metrics(test)

    for component, method in METHOD_BY_DISABLED_COMPONENT.items():
        if component in PORTFOLIO_COMPONENTS:
            search = InProcessSearch(problem, directory / component, seed)
            deadline = time.process_time() + seconds + portfolio_seconds
        else:
            search = InProcessSearch(problem, directory, seed, portfolio_search.history.trials)
            deadline = time.process_time() + seconds
        while time.process_time() < deadline:
            search.run_step(method)
        yield component, *search.compute_metrics(test)
        if component == BASELINE:
            yield "ensemble", *search.compute_metrics(test, max_members=1)


def run_benchmark(arguments):
    # botpot imports this module on first use, which would count against one variant's time.
    import_module("botpot.search.variation.dispatch")
    for dataset_name in arguments.datasets:
        problem, test = in_process.load_problem(dataset_name, arguments.data_directory, 5)
        test = test[:MAX_TEST_ROWS]
        with tempfile.TemporaryDirectory() as path:
            rows = list(run_variants(problem, test, arguments.seed, arguments.seconds, Path(path)))
        frame = pd.DataFrame(rows).assign(dataset=Path(dataset_name).name, seed=arguments.seed)
        frame.to_csv(arguments.results, mode="a", header=False, index=False)


def show_results(arguments):
    """Print the ratio of the loss without each component to the loss with it."""
    metrics = ["test_loss", "cv_loss", "cpu_ratio"]
    frame = pd.read_csv(arguments.results, names=["component", *metrics, "dataset", "seed"])
    log_metrics = np.log(frame.pivot_table(metrics, ["dataset", "seed"], "component"))
    test_log_ratios, cv_log_ratios = (
        log_metrics[metric].sub(log_metrics[metric][BASELINE], axis=0)
        for metric in ("test_loss", "cv_loss")
    )
    test_statistics = test_log_ratios.agg(["mean", "min", "max"]).T
    summary = np.exp(pd.DataFrame({"cv": cv_log_ratios.mean(), **test_statistics}))
    summary["standard_error"] = test_log_ratios.sem()
    summary["improved_count"] = (test_log_ratios > 0).sum()
    print(np.exp(test_log_ratios).round(3).to_string())
    print(summary.round(3).to_string())
    saved_fraction = 1 - np.exp(log_metrics.cpu_ratio[BASELINE]).mean()
    print(f"The node cache saves {saved_fraction:.1%} of the CPU time.")


def main():
    parser = in_process.build_parser(__doc__)
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=14)
    in_process.dispatch_command(parser.parse_args(), run_benchmark, show_results)


if __name__ == "__main__":
    main()
