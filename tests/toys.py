"""Fast or faulty operators and spaces for tests. Child processes import this module."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from botpot.pipelines.operator import Choice, Operator, Range, build_range, integers
from botpot.pipelines.space import Space


class Mean(RegressorMixin, BaseEstimator):
    """Predict the target mean plus `offset`. Fitting sleeps for `seconds`."""

    def __init__(self, offset=0.0, seconds=0.0):
        self.offset = offset
        self.seconds = seconds

    def fit(self, X, y):
        time.sleep(self.seconds)
        self.mean_ = np.mean(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_ + self.offset)


class DelayedRidge(Ridge):
    """Ridge regression whose `fit` first sleeps for the seconds in the file at $TOY_DELAY_FILE."""

    def fit(self, X, y):
        if delay_file := os.environ.get("TOY_DELAY_FILE"):
            time.sleep(float(Path(delay_file).read_text() or 0))
        return super().fit(X, y)


class FailingRegressor(Mean):
    def fit(self, X, y):
        raise ValueError("FailingRegressor.fit always fails")


class UnpicklableRegressor(Mean):
    def fit(self, X, y):
        self.lock_ = threading.Lock()
        return super().fit(X, y)


class SegfaultingRegressor(Mean):
    def fit(self, X, y):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(0)


class BlockingRegressor(Mean):
    """Write the process ID to `pid_file`, then sleep in C code while holding the GIL."""

    def __init__(self, pid_file=None):
        self.pid_file = pid_file

    def fit(self, X, y):
        Path(self.pid_file).write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)


OFFSET_PARAMETERS = {"offset": build_range(0, 99, 1)}
MEAN_OPERATOR = Operator(Mean, OFFSET_PARAMETERS)
ALPHA_PARAMETERS = {"alpha": Range((1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0), log=True)}

FAST_SPACE = Space(
    [
        Operator(Ridge, ALPHA_PARAMETERS | {"fit_intercept": Choice((True, False))}),
        Operator(KNeighborsRegressor, {"n_neighbors": integers(1, 30), "p": Choice((1, 2))}),
        Operator(DecisionTreeRegressor, {"max_depth": integers(1, 6)}),
    ],
    [Operator(StandardScaler), Operator(MinMaxScaler)],
)


def make_flat_space(*learners):
    """Return a space in which every pipeline is a single one of `learners`."""
    return Space(learners, max_size=1, branches=False)


DELAYED_SPACE = Space(
    [Operator(DelayedRidge, FAST_SPACE["Ridge"].parameters)], FAST_SPACE.transformers
)
FAILING_SPACE = make_flat_space(Operator(FailingRegressor, OFFSET_PARAMETERS))
