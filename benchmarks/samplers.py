"""Compare the samplers on test functions, or measure the CPU time of one suggestion.

python benchmarks/samplers.py functions [NAME ...]
python benchmarks/samplers.py time
"""

import argparse
import time

import numpy as np
import objective_functions
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler, TPESampler
from threadpoolctl import threadpool_limits

from botpot.samplers import BanditBOSampler, CasmopolitanSampler, CoCaBOSampler, GPSampler

SAMPLER_FACTORIES = {
    "random": lambda seed, n_trials: RandomSampler(seed),
    "tpe-independent": lambda seed, n_trials: TPESampler(seed=seed, multivariate=False),
    "tpe": lambda seed, n_trials: TPESampler(seed=seed, multivariate=True),
    "gp": lambda seed, n_trials: GPSampler(seed=seed),
    "bandit-bo": lambda seed, n_trials: BanditBOSampler(seed=seed),
    "bandit-bo-exp3": lambda seed, n_trials: BanditBOSampler(
        seed=seed, policy="exp3", n_trials=n_trials
    ),
    "cocabo": lambda seed, n_trials: CoCaBOSampler(seed=seed, n_trials=n_trials),
    "casmopolitan": lambda seed, n_trials: CasmopolitanSampler(seed=seed, n_trials=n_trials),
}
BASELINE_SAMPLERS = ["random", "tpe-independent", "tpe"]
# Each value is the objective, the trial count, the seed count and the samplers under test.
CASES = {
    "bandit-bo": (
        objective_functions.evaluate_bandit_bo_function,
        52,
        10,
        ["bandit-bo", "bandit-bo-exp3", "gp"],
    ),
    "func2c": (objective_functions.evaluate_func2c, 124, 10, ["cocabo", "gp"]),
    "ackley": (objective_functions.evaluate_ackley, 400, 5, ["casmopolitan"]),
    "ackley200": (objective_functions.evaluate_ackley200, 200, 1, ["casmopolitan"]),
    "quadratic": (objective_functions.evaluate_quadratic, 100, 10, ["gp"]),
}
HISTORY_SIZES = (200, 2000)
TIMED_SUGGESTION_COUNT = 9
MIXED_SPACE = (
    {f"x{index}": FloatDistribution(0.01, 1, log=index < 3) for index in range(10)}
    | {f"n{index}": IntDistribution(1, 10) for index in range(5)}
    | {f"h{index}": CategoricalDistribution(range(4)) for index in range(5)}
)


def compare_on_functions(case_names, sampler_names):
    print("function   sampler            median      best     worst  ms per trial")
    for case_name in case_names:
        objective, trial_count, seed_count, tested_samplers = CASES[case_name]
        for sampler_name in sampler_names or BASELINE_SAMPLERS + tested_samplers:
            start_time, best_values = time.process_time(), []
            for seed in range(seed_count):
                sampler = SAMPLER_FACTORIES[sampler_name](seed, trial_count)
                study = optuna.create_study(sampler=sampler)
                study.optimize(objective, n_trials=trial_count)
                best_values.append(study.best_value)
            trial_ms = 1000 * (time.process_time() - start_time) / seed_count / trial_count
            cells = "".join(f"{value:10.4f}" for value in np.quantile(best_values, [0.5, 0, 1]))
            print(f"{case_name:10} {sampler_name:15}{cells}{trial_ms:14.0f}", flush=True)


def run_timed_trials(study, trial_count):
    """Add trials in `MIXED_SPACE` to `study`, and return each suggestion's CPU time in ms."""
    suggestion_seconds = []
    for _ in range(trial_count):
        start_time = time.process_time()
        trial = study.ask(MIXED_SPACE)
        suggestion_seconds.append(time.process_time() - start_time)
        scaled = [value if name[0] == "x" else value / 10 for name, value in trial.params.items()]
        study.tell(trial, float(np.sum(np.cos(5 * np.array(scaled) + np.arange(len(scaled))))))
    return 1000 * np.array(suggestion_seconds)


def measure_suggestion_times(sampler_names):
    print("trials  sampler          median ms    max ms")
    for history_size in HISTORY_SIZES:
        random_study = optuna.create_study(sampler=RandomSampler(0))
        run_timed_trials(random_study, history_size)
        for name in sampler_names or list(SAMPLER_FACTORIES)[1:]:
            study = optuna.create_study(sampler=SAMPLER_FACTORIES[name](0, 10 * history_size))
            study.add_trials(random_study.trials)
            times_ms = run_timed_trials(study, TIMED_SUGGESTION_COUNT)
            print(
                f"{history_size:6}  {name:15}{np.median(times_ms):11.0f}{times_ms.max():10.0f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["functions", "time"])
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--samplers", nargs="+", choices=list(SAMPLER_FACTORIES))
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with threadpool_limits(1):
        if arguments.command == "time":
            measure_suggestion_times(arguments.samplers)
        else:
            compare_on_functions(arguments.names, arguments.samplers)


if __name__ == "__main__":
    main()
