"""Statistical tests, checked against SciPy, closed-form results and the null distribution."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from botpot.analysis import statistics
from botpot.analysis.assessment import estimate_gain
from botpot.exceptions import InputError

NAN = np.nan


def make_loss_frame(dataset="d", **losses_by_method):
    rows = [
        (dataset, method, *pair)
        for method, values in losses_by_method.items()
        for pair in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["dataset", "method", "seed", "loss"]).astype({"loss": float})


def get_single_row(frame):
    [row] = frame.to_dict("records")
    return row


def test_summary_counts_missing_runs():
    frame = make_loss_frame(a=[4, 1, NAN, 2, 9], b=[NAN, NAN])
    summary = statistics.summarise(frame).set_index("method")
    expected = {"runs": 4, "missing": 1, "best": 1, "worst": 9, "median": 3, "mean": 4}
    assert summary.loc["a", list(expected)].to_dict() == expected
    assert summary.sd["a"] == pytest.approx((38 / 3) ** 0.5)
    assert summary.loc["b", ["runs", "missing"]].tolist() == [0, 2]
    assert summary[["low", "high"]].isna().all(axis=None)


def test_fully_separated_samples_have_exact_p_value():
    frame = make_loss_frame(base=[5, 6, 7, 8, NAN], new=[1, 2, 3, NAN, 4])
    comparison = get_single_row(statistics.compare(frame, "base"))
    # Four runs against four have C(8, 4) = 70 orderings, of which 2 are this extreme.
    assert comparison["p"] == pytest.approx(2 / 70)
    assert (comparison["runs"], comparison["baseline_runs"], comparison["difference"]) == (4, 4, -4)
    assert (comparison["effect"], comparison["outcome"]) == (1, "win")
    swapped_frame = make_loss_frame(new=[5, 6, 7, 8], base=[1, 2, 3, 4])
    assert get_single_row(statistics.compare(swapped_frame, "base"))["outcome"] == "loss"


def test_ties_count_half_in_effect_size():
    # Of the nine pairs, the loss of `new` is lower in six and equal in two.
    comparison = get_single_row(
        statistics.compare(make_loss_frame(base=[2, 3, 4], new=[1, 2, 3]), "base")
    )
    assert comparison["effect"] == pytest.approx(7 / 9)


@pytest.mark.parametrize("paired", [False, True])
def test_identical_losses_are_a_tie(paired):
    frame = make_loss_frame(base=[1] * 8, new=[1] * 8)
    comparison = get_single_row(statistics.compare(frame, "base", paired=paired))
    assert (comparison["p"], comparison["effect"], comparison["outcome"]) == (1, 0.5, "tie")


def test_three_seeds_are_too_few_even_if_approximate_p_value_is_significant():
    comparison = get_single_row(
        statistics.compare(make_loss_frame(base=[2, 2, 2], new=[1, 1, 1]), "base")
    )
    assert comparison["p"] < 0.05
    assert comparison["outcome"] == comparison["holm_outcome"] == "too few seeds"


def test_paired_test_detects_small_consistent_gain_using_only_complete_pairs():
    base = np.array([10, 20, 30, 40, 50, 60, 70.0])
    frame = make_loss_frame(base=base, new=base - [1, 2, 3, 4, 5, 6, NAN])
    assert get_single_row(statistics.compare(frame, "base"))["outcome"] == "tie"
    comparison = get_single_row(statistics.compare(frame, "base", paired=True))
    assert (comparison["runs"], comparison["difference"], comparison["outcome"]) == (6, -3.5, "win")
    assert comparison["p"] == pytest.approx(2 / 64)
    five_pairs = frame[frame.seed > 0]
    assert (
        get_single_row(statistics.compare(five_pairs, "base", paired=True))["outcome"]
        == "too few seeds"
    )


def test_dataset_without_baseline_is_reported_as_no_runs():
    frame = pd.concat(
        [make_loss_frame("d", base=range(5, 10), new=range(5)), make_loss_frame("e", new=range(5))]
    )
    comparison = statistics.compare(frame, "base")
    assert comparison.outcome.tolist() == ["win", "no runs"]
    expected_counts = {
        "method": "new",
        "win": 1,
        "tie": 0,
        "loss": 0,
        "too few seeds": 0,
        "no runs": 1,
    }
    assert get_single_row(statistics.tally(comparison)) == expected_counts
    with pytest.raises(InputError, match='did you mean "base"'):
        statistics.compare(frame, "bsae")


def test_holm_correction_can_turn_win_into_tie():
    frame = pd.concat(
        make_loss_frame(str(n), base=[5, 6, 7, 8, 9], new=[1, 2, 3, 4, 5.5]) for n in range(4)
    )
    comparison = statistics.compare(frame, "base")
    assert comparison.holm_p.tolist() == pytest.approx([4 * 4 / 252] * 4)
    assert {*zip(comparison.outcome, comparison.holm_outcome, strict=True)} == {("win", "tie")}


@given(st.lists(st.tuples(*[st.sampled_from([NAN, *range(8)])] * 2), min_size=1, max_size=9))
def test_p_values_match_scipy(pairs):
    base, new = np.array(pairs, dtype=float).T
    frame = make_loss_frame(base=base, new=new)
    new_losses, base_losses = new[~np.isnan(new)], base[~np.isnan(base)]
    comparison = get_single_row(statistics.compare(frame, "base"))
    assert (comparison["runs"], comparison["baseline_runs"]) == (len(new_losses), len(base_losses))
    if len(new_losses) and len(base_losses) and len({*new_losses, *base_losses}) > 1:
        expected_p = stats.mannwhitneyu(new_losses, base_losses, alternative="two-sided").pvalue
        assert comparison["p"] == expected_p
    is_complete_pair = ~np.isnan(base + new)
    if (base != new)[is_complete_pair].any():
        paired_comparison = get_single_row(statistics.compare(frame, "base", paired=True))
        expected_p = stats.wilcoxon(new[is_complete_pair], base[is_complete_pair]).pvalue
        assert paired_comparison["p"] == pytest.approx(expected_p)


def test_confidence_interval_approximates_scipy_bootstrap():
    base, new = np.random.default_rng(0).lognormal(size=(2, 21))
    comparison = get_single_row(statistics.compare(make_loss_frame(base=base, new=new), "base"))
    expected = stats.bootstrap(
        (new, base), lambda a, b, axis: a.mean(axis) - b.mean(axis), method="percentile", rng=1
    ).confidence_interval
    assert [comparison["low"], comparison["high"]] == pytest.approx(
        expected, abs=0.05 * np.ptp(expected)
    )


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.slow
def test_false_positive_rate_matches_alpha_under_null_hypothesis(paired):
    rng, dataset_count = np.random.default_rng(0), 600
    index = pd.MultiIndex.from_product(
        [range(dataset_count), ["base", "new"], range(21)], names=["dataset", "method", "seed"]
    )
    frame = pd.Series(rng.lognormal(size=len(index)), index, name="loss").reset_index()
    comparison = statistics.compare(frame, "base", paired=paired)
    for is_false_positive, expected_rate in (
        (comparison.outcome != "tie", 0.05),
        (comparison.outcome == "win", 0.025),
    ):
        assert stats.binomtest(is_false_positive.sum(), dataset_count, expected_rate).pvalue > 0.01
    assert (comparison.holm_outcome == "tie").all()


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=2, max_size=8))
def test_friedman_test_matches_scipy(blocks):
    columns = np.array(blocks).T
    ranking = statistics.rank(make_loss_frame(**dict(zip("abcd", columns, strict=True))))
    expected = stats.rankdata(blocks, axis=1).mean(axis=0)
    assert ranking.mean_ranks.sort_index().tolist() == pytest.approx(expected)
    if np.ptp(blocks, axis=1).any():
        assert ranking.p == pytest.approx(stats.friedmanchisquare(*columns).pvalue)


def test_four_blocks_cannot_separate_two_methods():
    ranking = statistics.rank(make_loss_frame(a=[1] * 4, b=[2] * 4))
    assert (ranking.p, ranking.groups) == (2 / 16, [(1, 2)])


def test_outlier_reverses_unpaired_outcome_but_not_paired_outcome():
    frame = make_loss_frame(base=np.arange(21) + 50, new=[*range(20), 1e6])
    outcomes = [
        get_single_row(statistics.compare(frame, "base", paired=paired))["outcome"]
        for paired in (False, True)
    ]
    assert outcomes == ["loss", "win"]


def test_critical_difference_matches_demsar_and_determines_groups():
    frame = make_loss_frame(a=[1] * 14 + [NAN], b=[2] * 15, c=[3] * 15, d=[4] * 15)
    ranking = statistics.rank(frame)
    # This is the example in section 3.2.2 of Demšar (2006): four methods on 14 datasets.
    assert ranking.critical_difference == pytest.approx(1.25, abs=0.005)
    assert (ranking.blocks, ranking.excluded_blocks) == (14, 1)
    assert ranking.groups == [(1, 2), (2, 3), (3, 4)]
    assert statistics.rank(frame, "datasets").groups == [(1, 4)]


def test_gain_interval_has_nominal_coverage():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(400):
        signal, noise = rng.normal(size=(2, 200))
        rows = pd.DataFrame({"error": noise**2, "baseline_error": (signal + noise) ** 2})
        _, low, high = estimate_gain(rows)
        covered_count += low <= 0.5 <= high
    assert stats.binomtest(covered_count, 400, 0.95).pvalue > 0.01
