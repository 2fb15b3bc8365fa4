"""Replay a run's trials through the evaluator and `cross_val_score`, and compare CPU time.

    python benchmarks/evaluator.py DIR --trials 1000

DIR is an experiment's directory, and its first run is replayed. The two evaluate each trial in
turn on one core, so a busy machine slows both equally.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn.model_selection import cross_val_score
from threadpoolctl import threadpool_limits

from botpot.analysis import load
from botpot.evaluation.cache import NodeCache
from botpot.evaluation.evaluator import Evaluator
from botpot.execution.process_pool import MAX_CACHE_BYTES
from botpot.pipelines.graph import Pipeline

REPORT_INTERVAL_TRIALS = 100


def compute_reference_loss(problem, pipeline):
    """Return scikit-learn's cross-validated loss, or None if the pipeline fails."""
    with warnings.catch_warnings(action="ignore"):
        try:
            scores = cross_val_score(
                problem.build_model(pipeline),
                problem.dataset.X,
                problem.dataset.y,
                cv=problem.splits.folds,
                scoring=problem.scorer,
                error_score="raise",
            )
        except Exception:
            return None
    return -scores.mean() if np.isfinite(scores).all() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()

    results = load(arguments.directory)
    run_name = next(iter(results.summaries))
    problem = results.load_problem(run_name)
    graphs = results.trials_of(run_name, ["graph"]).graph[: arguments.trials]

    evaluator = Evaluator(problem, NodeCache(MAX_CACHE_BYTES))
    evaluator_seconds = uncached_seconds = reference_seconds = 0.0
    mismatch_count = 0
    print("trials  evaluator s  without cache s  cross_val_score s  ratio  unequal scores")
    for trial_count, graph in enumerate(graphs, 1):
        pipeline = Pipeline.from_json(graph)
        with threadpool_limits(1):
            result = evaluator.evaluate(pipeline)
            start = time.process_time()
            mismatch_count += compute_reference_loss(problem, pipeline) != result.loss
            reference_seconds += time.process_time() - start
        evaluator_seconds += result.seconds
        uncached_seconds += result.cost
        if trial_count % REPORT_INTERVAL_TRIALS == 0:
            print(
                f"{trial_count:6}  {evaluator_seconds:11.0f}  {uncached_seconds:15.0f}"
                f"  {reference_seconds:17.0f}  {evaluator_seconds / reference_seconds:5.2f}"
                f"  {mismatch_count}",
                flush=True,
            )


if __name__ == "__main__":
    main()
