"""Incumbents: the trials that improved on every earlier trial of their run."""

import numpy as np
from numpy.typing import ArrayLike


def mark_incumbents(losses: ArrayLike) -> np.ndarray:
    """Return a boolean mask of the `losses` that are strictly below all earlier ones.

    A NaN is never an incumbent, and does not affect later losses.
    """
    values = np.asarray(losses, dtype=float)
    earlier_minimum = np.fmin.accumulate(np.append(np.nan, values))[:-1]
    return ~np.isnan(values) & (np.isnan(earlier_minimum) | (values < earlier_minimum))
