"""Compare the samplers on pipeline structures by CV loss against CPU time, sampling included.

    python benchmarks/tuning.py run DATA --results tuning.csv [--datasets ...] [--seeds ...]
    python benchmarks/tuning.py show --results tuning.csv

Each sampler starts from the same ten random trials, and then gets --seconds of CPU time.
"""

import time

import in_process
import numpy as np
import pandas as pd

from botpot.evaluation.cache import NodeCache
from botpot.evaluation.evaluator import Evaluator
from botpot.evaluation.result import EvaluationOptions
from botpot.pipelines.graph import Node, Pipeline
from botpot.search.history import History
from botpot.search.records import BudgetState, Proposal
from botpot.search.sampling import Sampling
from botpot.search.tuning import tune

STRUCTURES = [
    ["LightGBM"],
    ["Pairs", "LightGBM"],
    ["Network"],
    ["Relevant", "Network"],
    ["Relevant", "KernelMachine"],
    ["Pairs", "Relevant", "Forest"],
]
SAMPLERS = [
    *("tpe", "tpe-independent", "random", "hyperband"),
    *("gp", "bandit-bo", "cocabo", "casmopolitan"),
]
INITIAL_TRIAL_COUNT = 10
MAX_TRAINING_SECONDS = 0.3
"""Time after which an iterative learner stops training."""


def evaluate_proposal(evaluator, history, proposal):
    row_fraction = proposal.options.rows if proposal.options else 1
    options = EvaluationOptions(seconds=MAX_TRAINING_SECONDS, rows=row_fraction)
    in_process.record_trial(history, proposal, evaluator.evaluate(proposal.pipeline, options))


def run_samplers(evaluator, structure, seed, seconds, sampler_names):
    """Yield the sampler's name, its elapsed CPU time and its best loss before each trial."""
    space, rng = evaluator.problem.space, np.random.default_rng(seed)
    budget_state = BudgetState(unit="cpu_time", total=seconds, spent=0)
    initial_history = History(space, budget_state)
    while len(initial_history.trials) < INITIAL_TRIAL_COUNT or not initial_history.best:
        nodes = [
            Node(operator_name, space[operator_name].sample_values(rng), (index - 1,))
            for index, operator_name in enumerate(structure)
        ]
        evaluate_proposal(evaluator, initial_history, Proposal(Pipeline(nodes), "random"))
    for sampler_name in sampler_names:
        history, sampling = History(space, budget_state), Sampling(sampler=sampler_name)
        history.add_trials(initial_history.trials)
        start_time = time.process_time()
        while (elapsed_seconds := time.process_time() - start_time) < seconds:
            yield sampler_name, elapsed_seconds, history.best.loss
            if step := tune(history, rng, count=1, discrete=False, sampling=sampling):
                evaluate_proposal(evaluator, history, step.proposals[0])


def run_benchmark(arguments):
    for seed in arguments.seeds:
        for dataset_name in arguments.datasets:
            problem, _ = in_process.load_problem(dataset_name, arguments.data_directory, 3)
            evaluator = Evaluator(problem, NodeCache(0))
            for structure in STRUCTURES:
                frame = pd.DataFrame(
                    run_samplers(evaluator, structure, seed, arguments.seconds, arguments.samplers)
                ).assign(dataset=dataset_name, structure=">".join(structure), seed=seed)
                frame.to_csv(arguments.results, mode="a", header=False, index=False)


def show_results(arguments):
    """Print the geometric mean of the ratio of each sampler's best loss to TPE's."""
    case_columns = ["dataset", "structure", "seed"]
    frame = pd.read_csv(arguments.results, names=["sampler", "seconds", "loss", *case_columns])

    def compute_log_ratios(seconds):
        trials = frame[frame.seconds <= seconds]
        log_losses = np.log(trials.pivot_table("loss", case_columns, "sampler", aggfunc="min"))
        return log_losses.sub(log_losses.tpe, axis=0)

    cutoffs = [fraction * arguments.seconds for fraction in (0.25, 0.5, 1)]
    final_log_ratios = compute_log_ratios(arguments.seconds)
    summary = pd.DataFrame(
        {f"{cutoff:g} s": compute_log_ratios(cutoff).mean() for cutoff in cutoffs}
    )
    summary = np.exp(summary.join(final_log_ratios.groupby("structure").mean().T))
    summary["better"] = (final_log_ratios < 0).sum()
    summary["worse"] = (final_log_ratios > 0).sum()
    summary["trials"] = frame.groupby(["sampler", *case_columns]).size().groupby("sampler").median()
    print(summary.round(3).to_string())


def main():
    parser = in_process.build_parser(__doc__)
    parser.add_argument(
        "--datasets", nargs="+", default=["elevators@600", "phoneme@600", "taxis@600"]
    )
    parser.add_argument("--samplers", nargs="+", default=SAMPLERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--seconds", type=float, default=6)
    in_process.dispatch_command(parser.parse_args(), run_benchmark, show_results)


if __name__ == "__main__":
    main()
