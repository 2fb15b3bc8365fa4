"""Input conversion and batching for botpot's own estimators."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse


def to_dense(X: Any) -> np.ndarray:
    """Return `X` as a NumPy array. A transformer that a user adds may output a sparse matrix."""
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


def split_batches(X: Any, batch_size: int) -> list[Any]:
    """Return consecutive views of at most `batch_size` rows of `X`. An empty `X` is one batch."""
    return [X[start : start + batch_size] for start in range(0, len(X) or 1, batch_size)]


def map_batches(function: Callable[[Any], np.ndarray], X: Any, batch_size: int) -> np.ndarray:
    """Apply `function` to each of the `split_batches` of `X`, and concatenate the results."""
    return np.concatenate([function(batch) for batch in split_batches(X, batch_size)])
