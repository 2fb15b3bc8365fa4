"""A size-limited cache of the results of pipeline nodes on cross-validation folds."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from cachetools import LRUCache

ENTRY_OVERHEAD_BYTES = 1500
"""Estimated memory of a cache entry's key and Python objects, excluding arrays and pickles."""
MAX_ENTRY_FRACTION = 1 / 8
"""An entry above this fraction of the cache size is not stored, because it would evict many."""


@dataclass(frozen=True, slots=True, eq=False)
class FoldFeatures:
    """Read-only feature matrices, dense or CSR, for a fold's training and validation rows."""

    train: Any
    validation: Any
    digest: bytes
    """SHA-256 of both matrices. It includes the memory layout, on which rounding can depend."""
    nbytes: int

    @classmethod
    def from_matrices(cls, train: Any, validation: Any) -> Self:
        """Hash the matrices and mark their arrays as read-only, in place."""
        train, validation = _to_matrix(train), _to_matrix(validation)
        hasher, nbytes = hashlib.sha256(), 0
        for matrix in (train, validation):
            is_dense = isinstance(matrix, np.ndarray)
            hasher.update(repr((type(matrix), matrix.shape)).encode())
            for array in [matrix] if is_dense else [matrix.data, matrix.indices, matrix.indptr]:
                array.flags.writeable = False
                hasher.update(repr((array.dtype.str, array.strides)).encode())
                hasher.update(array.ravel(order="K").data)
                nbytes += array.nbytes
        return cls(train, validation, hasher.digest(), nbytes)


def _to_matrix(output: Any) -> Any:
    return output.tocsr() if scipy.sparse.issparse(output) else np.asarray(output)


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """The result of fitting one node on one fold."""

    result: Any
    """The `FoldFeatures` that an inner node outputs, or the validation loss of the root node."""
    cpu_seconds: float
    """CPU time spent computing `result`."""
    pickled_estimator: bytes = b""
    """The fitted estimator. Empty if the evaluation did not need fitted models."""

    @property
    def nbytes(self) -> int:
        array_bytes = self.result.nbytes if isinstance(self.result, FoldFeatures) else 0
        return ENTRY_OVERHEAD_BYTES + array_bytes + len(self.pickled_estimator)


class NodeCache(LRUCache[Hashable, CacheEntry]):
    """A least-recently-used (LRU) cache whose entries total at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, getsizeof=lambda entry: entry.nbytes)

    def put(self, key: Hashable, entry: CacheEntry) -> None:
        """Store `entry` under `key`, unless it exceeds `MAX_ENTRY_FRACTION` of the cache size."""
        if entry.nbytes <= MAX_ENTRY_FRACTION * self.maxsize:
            self[key] = entry
