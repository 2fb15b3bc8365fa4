"""Tables of the best pipelines: the leaderboard and the Pareto front."""

import pandas as pd

from botpot.analysis.results import Results
from botpot.config.run_name import RunName


def leaderboard(results: Results, dataset: str, count: int = 10) -> pd.DataFrame:
    """Return the best trial of each of the best structures on one dataset.

    A structure is a pipeline's graph of operators, without its hyperparameter values.

    Parameters
    ----------
    results
        The loaded results.
    dataset
        The dataset name.
    count
        The maximum number of rows. Only the `count` runs with the lowest trial losses are read.

    Returns
    -------
    pandas.DataFrame
        One row per structure, the lowest loss first: the trial's `dataset`, `method`, `seed`,
        `number`, `loss`, `cost` and `pipeline`.

    Raises
    ------
    InputError
        If `dataset` is not in the results.
    """

    def select_best(trials: pd.DataFrame) -> pd.DataFrame:
        return trials.sort_values("loss", kind="stable").drop_duplicates("structure")[:count]

    def read_best_trials(run_name: RunName) -> pd.DataFrame:
        trials = results.trials_of(run_name, ["number", "loss", "cost", "structure", "pipeline"])
        return select_best(trials.dropna(subset="loss"))

    names = results.find_runs(dataset)
    # If no run has a complete trial, the first run supplies an empty frame with the right columns.
    best_runs = results.sort_runs_by_loss(names)[:count] or names[:1]
    candidates = results.concat_runs(read_best_trials, best_runs)
    return select_best(candidates).drop(columns="structure").reset_index(drop=True)


def format_front(results: Results, run_name: RunName) -> pd.DataFrame:
    """Return a run's Pareto front for display.

    Losses are converted to the metric's own sign, and a pipeline that has a formula is shown as it.
    """
    front, (metric, sign) = results.front_of(run_name), results.get_metric(run_name.dataset)
    headers = {"loss": f"CV {metric}", "validation_loss": f"validation {metric}"}
    loss_columns = [column for column in headers if column in front]
    front[loss_columns] *= sign
    front["delivered"] = front.delivered.map({True: "yes", False: ""})
    if "formula" in front:
        front["pipeline"] = front.formula.str.replace("\n", "; ").fillna(front.pipeline)
    columns = ["number", *loss_columns, *results.get_objectives(run_name), "delivered", "pipeline"]
    return front[columns].rename(columns=headers | {"number": "trial"})
