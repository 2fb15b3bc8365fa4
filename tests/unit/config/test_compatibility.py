"""Comparison of stored and new settings."""

from botpot.config.compatibility import list_changed_fields


def test_changed_and_removed_fields_are_listed_but_added_fields_are_not():
    old = {"folds": 5, "shuffle": True, "metric": "mse"}
    new = {"folds": 3, "shuffle": True, "repeats": 2}
    assert list_changed_fields(old, new) == [("folds", 5, 3), ("metric", "mse", None)]
