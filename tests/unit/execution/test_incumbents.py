"""Identification of the trials that improve on all earlier ones."""

from math import nan

import pytest

from botpot.execution.incumbents import mark_incumbents


@pytest.mark.parametrize(
    ("losses", "expected_indices"), [([], []), ([nan], []), ([nan, 3, 3, nan, 4, 2], [1, 5])]
)
def test_only_strict_improvements_are_incumbents(losses, expected_indices):
    assert mark_incumbents(losses).nonzero()[0].tolist() == expected_indices
