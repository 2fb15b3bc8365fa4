"""The portfolio of the `default` space: the pipelines that a search evaluates first.

They are ordered so that the fastest and the most often useful come first. Each is specified as a
*chain*: a list of node specifications, from the node that reads the dataset to the root.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import skew

from botpot.data.dataset import DatasetMetadata
from botpot.pipelines.graph import Node, Pipeline
from botpot.pipelines.operator import Operator, clip_values

NodeSpec = tuple[str, Mapping[str, Any]]
"""An operator's name and the requested hyperparameter values, before `clip_values`."""
Chain = list[NodeSpec]

MAX_SMALL_DATASET_ROWS = 12_000
"""With more rows, time is the limit rather than data, and weaker regularisation works better."""
MAX_NARROW_COLUMNS = 100
"""With more columns, a dataset is wide: pipelines select or subsample more of its columns."""

_SCALE: NodeSpec = ("StandardScaler", {})
_SQUASH: NodeSpec = ("Squash", {})
_RIDGE_FEATURE: NodeSpec = ("RidgeFeature", {})
_RATIOS: NodeSpec = ("Pairs", {"columns": 8, "kind": "ratio"})
_PRODUCTS: NodeSpec = ("Pairs", {"columns": 12, "kind": "product"})


def _build_network(
    width: int, depth: int, bins: int, rate: float, decay: float, **kwargs: Any
) -> NodeSpec:
    values = {"width": width, "depth": depth, "bins": bins, "learning_rate": rate}
    return "Network", values | {"weight_decay": decay, "dropout": 0.1} | kwargs


def _build_kernel(bandwidth: float, ridge: float, shape: float = 1.0, **kwargs: Any) -> NodeSpec:
    return "KernelMachine", {"bandwidth": bandwidth, "ridge": ridge, "shape": shape} | kwargs


class _DatasetSpecs:
    """The node specifications and chains that depend on the dataset.

    `sqrt` and `poisson` are values for the ``target`` hyperparameter. Unless the target is skewed
    they are None, which selects the default. `ridge_feature` is a chain of one node or none.
    """

    def __init__(self, metadata: DatasetMetadata) -> None:
        self.n_rows, self.is_wide = len(metadata.y), metadata.column_count > MAX_NARROW_COLUMNS
        y, is_regression = metadata.y, metadata.task == "regression"
        self.is_skewed = is_regression and y.min() >= 0 and np.ptp(y) > 0 and skew(y) > 1
        self.sqrt = "sqrt" if self.is_skewed else None
        self.poisson = "poisson" if self.is_skewed else None
        self.linear: NodeSpec = ("Ridge", {}) if is_regression else ("Logistic", {"C": 0.3})
        self.baseline = [_SCALE if is_regression else _SQUASH, self.linear]
        lasso: NodeSpec = ("Lasso", {"share": 0.01})
        sparse_logistic: NodeSpec = ("Logistic", {"C": 0.1, "sparse": True})
        self.sparse_chain = [_SCALE, lasso if is_regression else sparse_logistic]
        selected_fraction = 20 / metadata.column_count if self.is_wide else 0.5
        self.selector: NodeSpec = ("Relevant", {"share": selected_fraction})
        self.has_many_classes = not is_regression and len(np.unique(y)) > 4
        self.ridge_feature = [_RIDGE_FEATURE] if is_regression and not self.is_wide else []

    def build_boosting(
        self, leaves: int, rate: float, feature_fraction: float, l2: float, **kwargs: Any
    ) -> NodeSpec:
        bins = 127 if self.n_rows < 2000 else 255 if self.n_rows <= MAX_SMALL_DATASET_ROWS else 511
        values = {"num_leaves": leaves, "learning_rate": rate, "feature_fraction": feature_fraction}
        values |= {"lambda_l2": l2, "max_bin": 1023 if self.n_rows > 100_000 else bins}
        values |= {"min_data_in_leaf": 5, "bagging_fraction": 0.9}
        if_wide = {"feature_fraction": feature_fraction / 4, "max_bin": 31} if self.is_wide else {}
        return "LightGBM", values | if_wide | kwargs

    def order_chains(self, boosting: Chain, network: Chain) -> list[Chain]:
        """Return both chains with the faster first, since the first may use much of the budget.

        Boosting grows one tree per class in each round, so it is the slower for many classes.
        """
        return [network, boosting] if self.has_many_classes else [boosting, network]

    def build_forest(self, feature_fraction: float, *, extra: bool = True) -> NodeSpec:
        max_features = feature_fraction / 8 if self.is_wide else feature_fraction
        return "Forest", {"extra": extra, "max_features": max_features, "min_samples_leaf": 1}


def _iter_small_dataset_chains(specs: _DatasetSpecs) -> Iterator[Chain]:
    yield specs.baseline
    # A kernel machine is very fast on 1,000 rows, but it is the slowest learner on 10,000.
    if specs.n_rows <= 2000:
        yield [_build_kernel(1.0, 0.05)]
    boosting = specs.build_boosting(24, 0.07, 0.6, 1, min_data_in_leaf=10, bagging_fraction=0.8)
    network = _build_network(128, 1, 8, 0.01, 0.07, target=specs.poisson)
    yield from specs.order_chains([*specs.ridge_feature, boosting], [network])
    if specs.is_wide:
        yield specs.sparse_chain
        yield [specs.selector, _build_kernel(1.0, 0.05)]
    yield [_RATIOS, specs.build_boosting(12, 0.07, 0.8, 1, extra_trees=True, bagging_fraction=0.8)]
    yield [specs.selector, _build_network(32, 3, 4, 0.024, 0.03, dropout=0)]
    yield [specs.build_boosting(9, 0.07, 1.0, 25, target=specs.sqrt)]
    yield [specs.build_forest(1.0)]
    yield [*specs.ridge_feature, _build_network(128, 3, 0, 0.004, 0.2)]
    yield [_SQUASH, _PRODUCTS, specs.linear]
    if specs.n_rows <= 6000:
        yield [_build_kernel(4.0, 0.007, 1.4, target=specs.sqrt)]
        yield [("SmallNetwork", {"width": 8, "alpha": 1.0, "iterations": 200})]
    yield [_build_network(64, 2, 8, 0.007, 0.2)]
    if specs.is_skewed:
        yield [specs.build_boosting(8, 0.07, 0.6, 1, min_data_in_leaf=10, target="poisson")]
    yield [specs.build_boosting(5, 0.1, 0.3, 12, min_data_in_leaf=2, bagging_fraction=1)]
    yield [_build_kernel(2.0, 0.02, rotate=True)]
    yield [*specs.ridge_feature, _build_network(64, 3, 16, 0.011, 0.09)]
    yield [_build_kernel(1.0, 0.05)]
    yield [("Ramps", {"bins": 8}), _SQUASH, specs.linear]
    yield specs.sparse_chain
    yield [specs.build_boosting(57, 0.05, 1.0, 2, bagging_fraction=1, target=specs.poisson)]
    yield [_build_kernel(0.8, 0.13, 2.0)]
    yield [("OneHotFewValues", {}), _build_network(64, 2, 0, 0.007, 0.2, target=specs.poisson)]
    yield [("SmallNetwork", {"width": 24, "alpha": 3.0, "iterations": 400})]
    yield [specs.build_forest(0.3, extra=False)]
    yield [specs.build_boosting(96, 0.03, 0.4, 1, min_data_in_leaf=10, bagging_fraction=0.8)]
    yield [_build_network(256, 3, 8, 0.002, 0.2, dropout=0.15)]


def _iter_large_dataset_chains(specs: _DatasetSpecs) -> Iterator[Chain]:
    yield specs.baseline
    boosting = specs.build_boosting(27, 0.1, 1.0, 25, target=specs.sqrt)
    yield from specs.order_chains([boosting], [_build_network(64, 3, 4, 0.008, 0.01, dropout=0)])
    yield [specs.build_boosting(150, 0.11, 0.7, 3)]
    network = _build_network(64, 2, 0, 0.02, 0.01, dropout=0, target=specs.poisson)
    yield [*specs.ridge_feature, network]
    yield [*specs.ridge_feature, specs.build_boosting(17, 0.15, 0.5, 12, bagging_fraction=1)]
    yield [_build_network(64, 2, 8, 0.007, 0.2)]
    yield [_RATIOS, specs.build_boosting(256, 0.13, 0.3, 3, extra_trees=True, min_data_in_leaf=30)]
    yield [_build_network(192, 3, 32, 0.006, 0.15, dropout=0)]
    yield [specs.build_boosting(120, 0.15, 0.3, 0.5, target=specs.poisson)]
    yield [*specs.ridge_feature, _build_network(128, 4, 0, 0.007, 0.013, dropout=0)]
    if specs.is_wide:
        yield specs.sparse_chain
        yield [specs.selector, _build_network(64, 2, 0, 0.007, 0.2)]
    yield [_SQUASH, _PRODUCTS, specs.linear]
    yield [specs.build_boosting(38, 0.08, 0.9, 0.5, extra_trees=True)]
    yield [_build_network(128, 2, 16, 0.003, 0.2, dropout=0.2)]
    yield [specs.build_forest(1.0)]
    yield [("SmallNetwork", {"width": 24, "alpha": 3.0, "iterations": 400})]
    yield [specs.build_boosting(4, 0.1, 0.3, 1, min_data_in_leaf=40)]
    yield [*specs.ridge_feature, specs.build_boosting(96, 0.03, 0.4, 1, min_data_in_leaf=20)]
    yield [("OneHotFewValues", {}), _build_network(64, 2, 0, 0.007, 0.2, target=specs.poisson)]
    yield [_build_network(256, 3, 8, 0.002, 0.2, dropout=0.15)]


def build_portfolio(metadata: DatasetMetadata, operators: Sequence[Operator]) -> list[Pipeline]:
    """Return the dataset's distinct portfolio pipelines that use only the given `operators`."""
    available = {operator.name: operator for operator in operators}
    is_large = len(metadata.y) > MAX_SMALL_DATASET_ROWS
    iter_chains = _iter_large_dataset_chains if is_large else _iter_small_dataset_chains
    pipelines = []
    for chain in iter_chains(_DatasetSpecs(metadata)):
        if all(name in available for name, _ in chain):
            steps = [(name, clip_values(available[name], values)) for name, values in chain]
            pipelines.append(Pipeline([Node(*step, (i - 1,)) for i, step in enumerate(steps)]))
    return list(dict.fromkeys(pipelines))
