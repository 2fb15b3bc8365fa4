"""The operators of the `default` space. They and their ranges depend on the dataset.

Hyperparameters are passed to the ``_make_*`` functions by keyword, and trials store their names.
"""

from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LassoCV, LogisticRegression, Ridge, RidgeCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from botpot.data.dataset import DatasetMetadata
from botpot.pipelines.features import Pairs, Ramps, Relevant, Squash
from botpot.pipelines.learners.boosting import LightGBM
from botpot.pipelines.learners.kernel import KernelMachine
from botpot.pipelines.learners.network import Network
from botpot.pipelines.operator import Choice, Operator, Parameters, Range, build_range, integers
from botpot.pipelines.parts import OneHotFewValues, Smoothed, Stacked

MAX_RIDGE_CV_ROWS = 50_000
"""With more rows, the ridge penalty has little effect, and selecting it takes a lot of memory."""
MAX_KERNEL_ROWS = 12_000
"""The largest dataset for which the space has ``KernelMachine``."""
MAX_SLOW_LEARNER_ROWS = 50_000
"""The largest dataset for which the space has ``Forest`` and ``SmallNetwork``."""
MAX_FEATURE_EXPANSION_ROWS = 200_000
"""The largest dataset for which the space has the transformers that add many columns."""

BOOLEAN = Choice((False, True))
"""The reverse of `spaces.tpot.BOOLEAN`. The order determines the default and seeded samples."""


def _build_log_range(*grid: float) -> Range:
    """Return a log-scale range. Evolution samples `grid`, and BO searches the whole interval."""
    return Range(grid, log=True)


def _make_ridge(n_rows: int) -> Any:
    """Return a ridge regression. Its penalty is cross-validated for up to `MAX_RIDGE_CV_ROWS`."""
    return Ridge() if n_rows > MAX_RIDGE_CV_ROWS else RidgeCV(np.logspace(-6, 5, 23))


def _make_ridge_feature(n_rows: int) -> Any:
    return Stacked(make_pipeline(StandardScaler(), _make_ridge(n_rows)))


def _make_lasso(share: float) -> Any:
    """Return a lasso that cross-validates its penalty, down to ``share * alpha_max``."""
    return LassoCV(eps=share, alphas=12, cv=3, tol=1e-3, max_iter=300)


def _make_logistic(C: float, sparse: bool) -> Any:
    """Return a logistic regression, with an L1 penalty if `sparse` and an L2 penalty otherwise."""
    if sparse:
        return LogisticRegression(
            alpha=1 / C, l1_ratio=1, solver="liblinear", tol=1e-2, max_iter=50
        )
    return LogisticRegression(alpha=1 / C, max_iter=150, tol=3e-4)


def _make_small_network(width: int, alpha: float, iterations: int) -> Any:
    network = MLPRegressor(hidden_layer_sizes=(width,), activation="tanh", alpha=alpha)
    network.set_params(solver="lbfgs", max_iter=iterations, tol=1e-7)
    regressor = make_pipeline(Squash(), network)
    return TransformedTargetRegressor(regressor, transformer=StandardScaler(), check_inverse=False)


def _make_forest(is_classifier: bool, extra: bool, **kwargs: Any) -> Any:
    """Return extremely randomised trees if `extra`, and a random forest otherwise."""
    algorithm = "ExtraTrees" if extra else "RandomForest"
    suffix = "Classifier" if is_classifier else "Regressor"
    forest = getattr(ensemble, algorithm + suffix)(n_estimators=50, **kwargs)
    return Smoothed(forest.set_params(criterion="entropy")) if is_classifier else forest


def _declare_iterative(make: Any, parameters: Parameters, metadata: DatasetMetadata) -> Operator:
    """Return an operator that searches ``target``, the transformation of y, if it has a choice."""
    if metadata.task == "classification":
        return Operator(make, parameters, {"target": "classes"})
    if metadata.y.min() < 0:
        return Operator(make, parameters, {"target": "plain"})
    poisson = () if make is KernelMachine else ("poisson",)
    return Operator(make, parameters | {"target": Choice(("plain", "sqrt", "log", *poisson))})


def build_learners(metadata: DatasetMetadata) -> list[Operator]:
    """Return the learners that suit the dataset's task and size."""
    n_rows, is_classifier = len(metadata.y), metadata.task == "classification"
    n_classes = len(np.unique(metadata.y)) if is_classifier else 1
    leaf_counts = [n for n in (2, 4, 8, 16, 32, 64, 128, 256, 512) if n <= max(16, n_rows / 20)]
    leaf_sizes = [n for n in (1, 2, 5, 10, 20, 50, 100, 300) if n <= max(2, n_rows / 15)]
    boosting: Parameters = {
        "learning_rate": _build_log_range(0.01, 0.02, 0.04, 0.07, 0.1, 0.2),
        "num_leaves": _build_log_range(*leaf_counts),
        "min_data_in_leaf": _build_log_range(*leaf_sizes),
        "feature_fraction": build_range(0.1, 1.0, 0.1),
        "bagging_fraction": build_range(0.5, 1.0, 0.1),
        "lambda_l2": _build_log_range(0.01, 0.1, 1.0, 10.0, 100.0),
        "max_bin": _build_log_range(15, 31, 63, 127, 255, 511, 1023),
        "extra_trees": BOOLEAN,
    }
    network: Parameters = {
        "width": _build_log_range(16, 32, 64, 128, 256, 384),
        "depth": integers(1, 4),
        "learning_rate": _build_log_range(0.0005, 0.001, 0.003, 0.01, 0.03),
        "weight_decay": _build_log_range(0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0),
        "dropout": build_range(0.0, 0.5, 0.1),
        "bins": Range((0, 4, 8, 16, 32)),
    }
    # `shape` is the exponent of the distance. `rotate` learns a full metric, not a diagonal one.
    kernel: Parameters = {
        "bandwidth": _build_log_range(0.1, 0.3, 1.0, 3.0, 10.0),
        "ridge": _build_log_range(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0),
        "shape": build_range(0.8, 2.0, 0.2),
        "rotate": BOOLEAN,
    }
    # `min_leaf_size` bounds the number of leaves. Otherwise, the stored trees could take gigabytes.
    # A regression tree gets about 2,000 leaves at most. A classification tree gets about 70,000
    # stored values, at 8 + n_classes per leaf.
    min_leaf_size = 1 + (n_rows * (8 + n_classes) // 70_000 if is_classifier else n_rows // 2000)
    forest: Parameters = {
        "extra": BOOLEAN,
        "max_features": _build_log_range(0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0),
        "min_samples_leaf": _build_log_range(*(min_leaf_size * n for n in (1, 2, 4, 8, 16))),
    }
    mlp: Parameters = {
        "width": _build_log_range(2, 4, 8, 16, 32),
        "alpha": _build_log_range(0.01, 0.1, 1.0, 10.0, 30.0),
        "iterations": _build_log_range(50, 100, 200, 400, 800),
    }
    logistic: Parameters = {
        "C": _build_log_range(0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0, 100.0),
        "sparse": BOOLEAN if n_classes == 2 else Choice((False,)),
    }
    lasso = {"share": _build_log_range(0.001, 0.01, 0.1)}
    is_small = n_rows <= MAX_SLOW_LEARNER_ROWS
    is_suitable = {
        _declare_iterative(LightGBM, boosting, metadata): True,
        _declare_iterative(Network, network, metadata): True,
        _declare_iterative(KernelMachine, kernel, metadata): n_rows <= MAX_KERNEL_ROWS,
        Operator(partial(_make_forest, is_classifier), forest, name="Forest"): is_small,
        Operator(_make_logistic, logistic, name="Logistic"): is_classifier,
        Operator(partial(_make_ridge, n_rows), name="Ridge"): not is_classifier,
        Operator(_make_lasso, lasso, name="Lasso"): not is_classifier,
        Operator(_make_small_network, mlp, name="SmallNetwork"): is_small and not is_classifier,
    }
    return [operator for operator in is_suitable if is_suitable[operator]]


def build_transformers(metadata: DatasetMetadata) -> list[Operator]:
    """Return the transformers that suit the dataset's task and size.

    `Squash` scales and soft-clips columns, `Relevant` keeps the fraction ``share`` of them, `Ramps`
    adds a piecewise-linear encoding, and `Pairs` adds interactions.
    """
    n_rows, task = len(metadata.y), {"task": metadata.task}
    declare = partial(Operator, most_uses=1)
    relevant = {"share": _build_log_range(0.01, 0.03, 0.1, 0.3, 0.6, 0.9)}
    transformers = [declare(Squash), declare(StandardScaler), declare(Relevant, relevant, task)]
    if n_rows <= MAX_FEATURE_EXPANSION_ROWS:
        columns = _build_log_range(4, 8, 12, 20)
        one_hot = partial(OneHotFewValues, minimum_fraction=0.002, threshold=24)
        transformers += [
            declare(Ramps, {"bins": _build_log_range(2, 4, 8, 16, 32)}),
            declare(Pairs, {"columns": columns, "kind": Choice(("product", "ratio"))}, task),
            declare(one_hot, name="OneHotFewValues"),
        ]
    if metadata.task == "regression":
        transformers.append(declare(partial(_make_ridge_feature, n_rows), name="RidgeFeature"))
    return transformers
