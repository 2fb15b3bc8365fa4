"""Summary statistics, significance tests and rankings of methods.

The functions take a DataFrame with one row per run and the columns `dataset`, `method`, `seed` and
`loss`, such as `botpot.analysis.budgets.losses` returns. A NaN loss marks a missing run.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import stats

from botpot.exceptions import build_unknown_name_error

ALPHA = 0.05
"""The default significance level."""
MIN_BOOTSTRAP_RUNS = 5
BOOTSTRAP_RESAMPLES = 2000
TOO_FEW_SEEDS = "too few seeds"
NO_RUNS = "no runs"
OUTCOMES = ("win", "tie", "loss", TOO_FEW_SEEDS, NO_RUNS)

_COLUMNS = ["dataset", "method", "runs", "baseline_runs", "difference", "low", "high", "effect"]
"""The leading columns of the DataFrame that `compare` returns."""


def summarise(losses: pd.DataFrame) -> pd.DataFrame:
    """Summarise the losses of each method on each dataset over the seeds.

    Parameters
    ----------
    losses
        One row per run, with the columns `dataset`, `method` and `loss`.

    Returns
    -------
    pandas.DataFrame
        One row per `dataset` and `method`: the number of `runs` with a loss, the number `missing`,
        and the `best`, `worst`, `median`, `mean` and standard deviation (`sd`) of the losses. `low`
        and `high` bound a 95% percentile bootstrap interval of the median, and are NaN for fewer
        than five runs.
    """
    groups = losses.groupby(["dataset", "method"], sort=False).loss
    summary = groups.agg(runs="count", best="min", worst="max", median="median", mean="mean")
    summary.insert(1, "missing", groups.size() - summary.runs)
    summary["sd"] = groups.std()
    intervals = [_compute_bootstrap_interval(np.median, group.dropna()) for _, group in groups]
    summary[["low", "high"]] = intervals
    return summary.reset_index()


def compare(
    losses: pd.DataFrame, baseline: str, *, paired: bool = False, alpha: float = ALPHA
) -> pd.DataFrame:
    """Test every other method against a baseline method on each dataset.

    As in Kenny et al. (GECCO 2023), a method wins if its mean loss is lower and ``p <= alpha``. In
    a paired test, the sum of the signed ranks gives the direction instead of the means.

    Parameters
    ----------
    losses
        One row per run, with the columns `dataset`, `method`, `seed` and `loss`.
    baseline
        The label of the method to compare with.
    paired
        If true, use Wilcoxon's signed-rank test on the runs paired by seed. Otherwise use the
        Mann-Whitney U test. Both are two-sided.
    alpha
        The significance level.

    Returns
    -------
    pandas.DataFrame
        One row per `dataset` and `method` other than the baseline, with these columns:

        - `runs`, `baseline_runs`: the sample sizes.
        - `difference`: the method's mean loss minus the baseline's.
        - `low`, `high`: a 95% bootstrap interval of `difference`; NaN for fewer than five runs.
        - `effect`: the probability that a run of the method has a lower loss than a run of the
          baseline (of the same seed, if paired), with ties counted as one half.
        - `p`: the p-value.
        - `outcome`: ``"win"``, ``"tie"``, ``"loss"``, ``"no runs"``, or ``"too few seeds"`` if no
          result of that sample size could be significant.
        - `holm_p`, `holm_outcome`: the same after Holm's correction over all rows that have enough
          seeds.

    Raises
    ------
    InputError
        If `baseline` is not a method in `losses`.
    """
    if baseline not in (methods := losses.method.unique().tolist()):
        raise build_unknown_name_error("method", baseline, methods)
    run_test = _run_paired_test if paired else _run_unpaired_test
    rows = []
    for dataset_name, dataset_losses in losses.groupby("dataset", sort=False):
        by_seed = dataset_losses.pivot(index="seed", columns="method", values="loss")
        by_seed = by_seed.reindex(columns=methods)
        for method in dataset_losses.method.unique():
            if method != baseline:
                test = run_test(by_seed[method], by_seed[baseline])
                rows.append({"dataset": dataset_name, "method": method, **test})
    tests = pd.DataFrame(rows, columns=[*_COLUMNS, "p", "min_p", "sign"])
    # `min_p` is the smallest p-value that the sample sizes allow.
    min_p, sign = tests.pop("min_p"), tests.pop("sign")
    is_testable = min_p <= alpha
    tests["outcome"] = _classify_outcomes(sign, tests.p <= alpha, is_testable)
    tests["holm_p"] = apply_holm_correction(tests.p.where(is_testable).to_numpy(dtype=float))
    holm_min_p = apply_holm_correction(min_p.where(is_testable).to_numpy(dtype=float))
    tests["holm_outcome"] = _classify_outcomes(sign, tests.holm_p <= alpha, holm_min_p <= alpha)
    return tests


def tally(comparisons: pd.DataFrame, column: str = "outcome") -> pd.DataFrame:
    """Count the datasets on which each method had each outcome.

    Parameters
    ----------
    comparisons
        The DataFrame that `compare` returns.
    column
        The column to count: ``"outcome"`` or ``"holm_outcome"``.

    Returns
    -------
    pandas.DataFrame
        One row per `method`, with one column of counts per outcome.
    """
    counts = pd.crosstab(comparisons.method, comparisons[column]).rename_axis(columns=None)
    methods = pd.Index(comparisons.method.unique(), name="method")
    return counts.reindex(index=methods, columns=OUTCOMES, fill_value=0).reset_index()


def apply_holm_correction(p: np.ndarray) -> np.ndarray:
    """Return Holm's adjusted p-values. A NaN stays NaN and does not count as a test.

    >>> apply_holm_correction(np.array([0.01, 0.04, 0.03, np.nan])).tolist()
    [0.03, 0.06, 0.06, nan]
    """
    n_tests, adjusted = np.count_nonzero(~np.isnan(p)), np.full(len(p), np.nan)
    order = np.argsort(p)[:n_tests]
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(n_tests, 0, -1)))
    return adjusted


@dataclass(frozen=True, eq=False)
class Ranking:
    """The mean ranks of methods with the Friedman and Nemenyi tests, as `rank` returns them.

    Attributes
    ----------
    mean_ranks
        The mean rank by method, the best first. Rank 1 is the lowest loss in a block.
    blocks
        The number of blocks that were ranked.
    excluded_blocks
        The number of blocks that were excluded because a method has no loss in them.
    p
        The p-value of Friedman's test, or of the sign test for two methods. The null hypothesis is
        that no method differs. It is NaN without at least one block and two methods.
    critical_difference
        Nemenyi's critical difference: the smallest significant difference between two mean ranks.
    groups
        The maximal ``(low, high)`` intervals of mean rank that contain several methods, no two of
        which differ significantly.
    """

    mean_ranks: pd.Series
    blocks: int
    excluded_blocks: int
    p: float
    critical_difference: float
    groups: list[tuple[float, float]]


def rank(
    losses: pd.DataFrame, over: Literal["runs", "datasets"] = "runs", alpha: float = ALPHA
) -> Ranking:
    """Rank the methods within each block, average the ranks, and test their differences.

    Parameters
    ----------
    losses
        One row per run, with the columns `dataset`, `method`, `seed` and `loss`.
    over
        What a block is. With ``"runs"``, it is one seed on one dataset, and the conclusion applies
        to these datasets. With ``"datasets"``, it is the median losses on one dataset, and the
        conclusion applies to similar datasets (Demšar, JMLR 2006).
    alpha
        The significance level.

    Returns
    -------
    Ranking
        The mean ranks and the test results.

    Raises
    ------
    InputError
        If `over` is neither ``"runs"`` nor ``"datasets"``.
    """
    if over not in ("runs", "datasets"):
        raise build_unknown_name_error("block type", over, ("runs", "datasets"))
    block_keys = ["dataset", "seed"] if over == "runs" else ["dataset"]
    block_losses = losses.groupby([*block_keys, "method"]).loss.median().unstack("method")
    ranks = block_losses[losses.method.unique()].dropna().rank(axis=1)
    n_blocks, n_methods = ranks.shape
    p = critical_difference = math.nan
    if n_blocks and n_methods > 1:
        # `scipy.stats.friedmanchisquare` rejects two methods. This form of Friedman's statistic
        # includes its correction for ties.
        centred = ranks - (n_methods + 1) / 2
        total_ss = (centred**2).to_numpy().sum()
        statistic = (n_methods - 1) * (centred.sum() ** 2).sum() / total_ss if total_ss else 0.0
        p = stats.chi2.sf(statistic, n_methods - 1)
        if n_methods == 2 and total_ss:
            # For two methods Friedman's test is the sign test. Its exact p-value is used, because
            # the chi-squared approximation is poor for few blocks. Rank 1.5 is a tie.
            first = ranks.iloc[:, 0]
            p = stats.binomtest(int((first == 1).sum()), int((first != 1.5).sum())).pvalue
        quantile = stats.studentized_range.ppf(1 - alpha, n_methods, np.inf)
        critical_difference = quantile * math.sqrt(n_methods * (n_methods + 1) / (12 * n_blocks))
    means = ranks.mean().sort_values(kind="stable")
    # If Friedman's test is not significant, all methods form one group.
    max_width = critical_difference if p <= alpha else math.inf
    # The reverse order keeps the widest of the intervals that have the same upper end.
    low_by_high = {means[means < low + max_width].max(): low for low in means.dropna()[::-1]}
    intervals = sorted((low, high) for high, low in low_by_high.items())
    groups = [(low, high) for low, high in intervals if means.between(low, high).sum() > 1]
    n_excluded = len(block_losses) - n_blocks
    return Ranking(means, n_blocks, n_excluded, float(p), float(critical_difference), groups)


def _run_unpaired_test(losses: pd.Series, baseline: pd.Series) -> dict[str, Any]:
    """Return a row of `compare` from the Mann-Whitney U test of two samples of losses."""
    losses, baseline = losses.dropna(), baseline.dropna()
    counts = {"runs": len(losses), "baseline_runs": len(baseline)}
    if losses.empty or baseline.empty:
        return counts
    test = stats.mannwhitneyu(losses, baseline)
    low, high = _compute_bootstrap_interval(
        lambda a, b, axis: a.mean(axis) - b.mean(axis), losses, baseline
    )
    return counts | {
        "difference": losses.mean() - baseline.mean(),
        "low": low,
        "high": high,
        "effect": 1 - test.statistic / (len(losses) * len(baseline)),
        "p": 1.0 if np.isnan(test.pvalue) else test.pvalue,
        "sign": np.sign(losses.mean() - baseline.mean()),
        "min_p": 2 / math.comb(len(losses) + len(baseline), len(losses)),
    }


def _run_paired_test(losses: pd.Series, baseline: pd.Series) -> dict[str, Any]:
    """Return a row of `compare` from Wilcoxon's signed-rank test of losses indexed by seed."""
    differences = (losses - baseline).dropna()
    counts = dict.fromkeys(("runs", "baseline_runs"), len(differences))
    if differences.empty:
        return counts
    low, high = _compute_bootstrap_interval(np.mean, differences)
    # If at most 13 differences include a zero, SciPy runs an exhaustive permutation test. Dropping
    # the zeros gives the same p-value much faster.
    nonzero = differences[differences != 0]
    sample = nonzero if len(differences) <= 13 else differences
    return counts | {
        "difference": differences.mean(),
        "low": low,
        "high": high,
        "effect": (1 - np.sign(differences).mean()) / 2,
        "p": stats.wilcoxon(sample).pvalue if len(nonzero) else 1.0,
        "sign": np.sign(np.sign(nonzero) @ nonzero.abs().rank()),
        "min_p": 2.0 ** (1 - len(differences)),
    }


def _classify_outcomes(sign: pd.Series, significant: Any, testable: Any) -> Any:
    """Return one of `OUTCOMES` per test. A negative `sign` means that the method is better."""
    conditions = [sign.isna(), ~testable, significant & (sign < 0), significant & (sign > 0)]
    return np.select(conditions, [NO_RUNS, TOO_FEW_SEEDS, "win", "loss"], "tie")


def _compute_bootstrap_interval(statistic: Any, *samples: pd.Series) -> tuple[float, float]:
    """Return a 95% percentile bootstrap interval of `statistic`, or NaNs for small samples."""
    if min(map(len, samples)) < MIN_BOOTSTRAP_RUNS:
        return math.nan, math.nan
    arrays = [sample.to_numpy() for sample in samples]
    return stats.bootstrap(
        arrays, statistic, n_resamples=BOOTSTRAP_RESAMPLES, method="percentile", rng=0
    ).confidence_interval
