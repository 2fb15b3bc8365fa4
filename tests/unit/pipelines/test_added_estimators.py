"""User-supplied estimators: their role in a space, sparse input, sample weights and complexity."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from scipy.sparse import csr_array
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor, StackingRegressor, VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from botpot.evaluation.complexity import compute_complexity
from botpot.pipelines.sample_weights import fit_weighted
from botpot.spaces.override_settings import OperatorOverrides
from botpot.spaces.overrides import apply_overrides
from botpot.spaces.registry import build_example_space

X, Y = load_diabetes(return_X_y=True)
SCALED_RIDGE = make_pipeline(StandardScaler(), Ridge())


@pytest.mark.parametrize(
    "import_path", ["sklearn.cluster:KMeans", "sklearn.ensemble:IsolationForest"]
)
def test_clusterer_or_outlier_detector_is_added_as_transformer(import_path):
    overrides = OperatorOverrides.parse({"add": [import_path]})
    space, _ = apply_overrides(
        build_example_space("default", "regression"), overrides, "regression"
    )
    assert space[import_path.partition(":")[2]] in space.transformers


BUILT_IN_OPERATORS = {
    operator.name: operator
    for space_name in ("default", "paper", "symbolic", "autoqtl")
    for operator in build_example_space(space_name, "regression").operators
    if type(operator.build_estimator(operator.default_values, 0)).__module__.startswith("botpot")
    and operator.name != "Column"  # It reads only the preprocessed data, which is dense.
}


@pytest.mark.parametrize("name", BUILT_IN_OPERATORS)
def test_built_in_operator_gives_same_output_for_sparse_and_dense_input(name):
    operator = BUILT_IN_OPERATORS[name]
    dense = np.random.default_rng(0).integers(3, size=(60, 4)).astype(float)

    def compute_output(matrix):
        estimator = operator.build_estimator(operator.default_values, 0).fit(matrix, Y[:60])
        return estimator.predict(matrix) if operator.is_predictor else estimator.transform(matrix)

    assert compute_output(csr_array(dense)) == pytest.approx(compute_output(dense), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "supports_weights"),
    [
        (VotingRegressor([("a", Ridge()), ("b", "drop")]), True),
        (VotingRegressor([("a", Ridge()), ("b", KNeighborsRegressor())]), False),
        (StackingRegressor([("a", Ridge())]), True),
        (StackingRegressor([("a", SCALED_RIDGE)]), False),
        (GridSearchCV(SCALED_RIDGE, {"ridge__alpha": [1.0]}), True),
        (GridSearchCV(KNeighborsRegressor(), {"p": [1]}), False),
    ],
)
def test_meta_estimator_receives_weights_only_if_all_sub_estimators_support_them(
    model, supports_weights
):
    unweighted, weighted = (
        fit_weighted(model, X, Y, weights).predict(X) for weights in (None, Y / Y.mean())
    )
    assert (not np.allclose(unweighted, weighted)) == supports_weights


@pytest.mark.parametrize(
    ("model", "y", "expected_node_count"),
    [
        (HistGradientBoostingRegressor(max_iter=4, max_leaf_nodes=3), Y, 20),
        (LGBMRegressor(n_estimators=4, num_leaves=3, n_jobs=1, verbosity=-1), Y, 20),
        (GridSearchCV(DecisionTreeRegressor(), {"max_leaf_nodes": [3]}), Y, 5),
        (CalibratedClassifierCV(DecisionTreeClassifier(max_leaf_nodes=3), cv=2), Y > 140, 10),
    ],
)
def test_complexity_counts_nodes_of_nested_trees(model, y, expected_node_count):
    assert compute_complexity(model.fit(X, y)) == expected_node_count
