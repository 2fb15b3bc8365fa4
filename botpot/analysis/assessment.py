"""A plain-language assessment of a run's model against a baseline that ignores the features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from botpot.analysis.results import Results
from botpot.config.run_name import RunName

MIN_RELIABLE_TEST_ROWS = 100
MAX_PLAUSIBLE_GAIN = 0.999
"""Removing a larger fraction of the baseline's squared error suggests target leakage."""
MIN_RETAINED_GAIN = 2 / 3
"""Retaining a smaller fraction of the CV improvement on held-out rows suggests overfitting."""


@dataclass
class Assessment:
    """Sentences for the user: `findings` state results, and `cautions` warn about them."""

    findings: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def estimate_gain(held_out: pd.DataFrame) -> tuple[float, float, float]:
    """Return the model's gain over the baseline, and the bounds of its 95% confidence interval.

    The gain is ``1 - mean(error) / mean(baseline_error)`` over the rows of `held_out`, a frame from
    `Results.held_out_of`. The interval is Student's t interval, with the standard error of the
    ratio of means from the delta method.
    """
    baseline_mean, row_count = held_out.baseline_error.mean(), len(held_out)
    ratio = held_out.error.mean() / baseline_mean
    standard_error = (held_out.error - ratio * held_out.baseline_error).sem() / baseline_mean
    margin = stdtrit(row_count - 1, 0.975) * standard_error
    return 1 - ratio, 1 - ratio - margin, min(1.0, 1 - ratio + margin)


def _compute_retained_gain(run: Mapping[str, Any]) -> float:
    """Return the held-out improvement over the baseline as a fraction of the CV improvement."""
    cv_baseline, test_baseline = run["baseline_cv_loss"], run["baseline_loss"]
    if cv_baseline is None or cv_baseline <= run["cv_loss"]:
        return 1.0
    # An error metric grows with the difficulty of the rows, so it is rescaled by the ratio of the
    # baseline losses. A higher-is-better score has a fixed scale.
    scale = 1.0 if run["higher_is_better"] or not test_baseline else cv_baseline / test_baseline
    return scale * (test_baseline - run["test_loss"]) / (cv_baseline - run["cv_loss"])


def assess_model(results: Results, run_name: RunName) -> Assessment:
    """Describe whether a run's model is significantly better than the baseline on held-out rows."""
    run, held_out = results.summaries[run_name], results.held_out_of(run_name)
    if (state := run["state"]) == "failed":
        return Assessment(cautions=[f"The search failed: {run['reason']}."])
    if state != "finished":
        return Assessment(cautions=[f"The search is {state}, so it has no held-out score."])
    if run["test_loss"] is None or run["baseline_loss"] is None:
        return Assessment(cautions=["There is no held-out score, and the CV score is optimistic."])

    _, sign = results.get_metric(run_name.dataset)
    test_row_count = results.get_manifest(run_name).tables[run_name.dataset].test_rows
    findings = [
        f"On {test_row_count:,} held-out rows the model's {run['metric']} is"
        f" {sign * run['test_loss']:.4g}, against {sign * run['baseline_loss']:.4g} for a baseline"
        " that ignores the features."
    ]
    cautions = []
    # If the gain cannot be estimated, NaN makes each comparison of these values below false.
    gain = low = high = float("nan")
    if held_out is not None and held_out.baseline_error.any():
        gain, low, high = estimate_gain(held_out)
    error_name = "squared error" if run["task"] == "regression" else "Brier score"
    if run["test_loss"] >= run["baseline_loss"]:
        cautions.append("The held-out rows do not show that the model outperforms the baseline.")
    elif low <= 0:
        cautions.append(
            f"The held-out rows do not show a significant reduction in {error_name}, so the"
            " improvement may be due to chance."
        )
    elif low > 0:
        findings.append(
            f"The improvement is statistically significant: the {error_name} is {gain:.1%} below"
            f" the baseline's, with a 95% confidence interval from {low:.1%} to {high:.1%}."
        )
        if _compute_retained_gain(run) < MIN_RETAINED_GAIN:
            cautions.append(
                "The improvement over the baseline is more than a third smaller on the held-out"
                " rows than in cross-validation. The held-out score is the more reliable estimate."
            )
    if gain > MAX_PLAUSIBLE_GAIN:
        cautions.append("The predictions are nearly perfect. Check the columns for target leakage.")
    if test_row_count < MIN_RELIABLE_TEST_ROWS:
        cautions.append(f"With {test_row_count} held-out rows, the score is imprecise.")
    return Assessment(findings, cautions)
