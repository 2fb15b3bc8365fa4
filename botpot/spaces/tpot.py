"""The operators of the `paper` space: TPOT 0.11.7's default grids, for current scikit-learn.

docs/spaces.md lists where they differ from the originals.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sklearn import ensemble, feature_selection, linear_model, preprocessing
from sklearn.cluster import FeatureAgglomeration
from sklearn.decomposition import PCA, FastICA
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.naive_bayes import BernoulliNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost.sklearn import XGBClassifier, XGBRegressor

from botpot.pipelines.operator import Choice, Operator, Parameters, Range, build_range, integers
from botpot.pipelines.parts import AnyLabels, OneHotFewValues, ZeroCount

BOOLEAN = Choice((True, False))
FRACTION = build_range(0.05, 1.0, 0.05)
UNIT_INTERVAL = build_range(0.0, 1.0, 0.05)
DEPTH = integers(1, 10)
LEARNING_RATE = Range((1e-3, 1e-2, 1e-1, 0.5, 1.0), log=True)
TOLERANCE = Range((1e-5, 1e-4, 1e-3, 1e-2, 1e-1), log=True)
C = Range((1e-4, 1e-3, 1e-2, 1e-1, 0.5, 1.0, 5.0, 10.0, 15.0, 20.0, 25.0), log=True)

CRITERION: Parameters = {"criterion": Choice(("gini", "entropy"))}
NODE_SIZES: Parameters = {"min_samples_split": integers(2, 20), "min_samples_leaf": integers(1, 20)}
TREE: Parameters = NODE_SIZES | {"max_depth": DEPTH}
FOREST: Parameters = NODE_SIZES | {"max_features": FRACTION, "bootstrap": BOOLEAN}
BOOSTING_STEP: Parameters = {"learning_rate": LEARNING_RATE, "subsample": FRACTION}
BOOSTING: Parameters = TREE | BOOSTING_STEP | {"max_features": FRACTION}
XGBOOST: Parameters = {"max_depth": DEPTH, **BOOSTING_STEP, "min_child_weight": integers(1, 20)}
NEIGHBOURS: Parameters = {
    "n_neighbors": integers(1, 100),
    "weights": Choice(("uniform", "distance")),
    "p": Choice((1, 2)),
}
SGD: Parameters = {
    "alpha": Range((0.0, 0.001, 0.01)),
    "learning_rate": Choice(("invscaling", "constant")),
    "fit_intercept": BOOLEAN,
    "l1_ratio": build_range(0.0, 1.0, 0.25),
    "eta0": Range((0.01, 0.1, 1.0), log=True),
    "power_t": Range((0.0, 0.1, 0.5, 1.0, 10.0, 50.0, 100.0)),
}
SMOOTHING = Range((1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0), log=True)
BAYES: Parameters = {"alpha": SMOOTHING, "fit_prior": BOOLEAN}
LINEAR_SVM: Parameters = {"dual": BOOLEAN, "tol": TOLERANCE, "C": C}
REGRESSION_LOSS: Parameters = {
    "loss": Choice(("squared_error", "absolute_error", "huber", "quantile")),
    "alpha": Range((0.75, 0.8, 0.85, 0.9, 0.95, 0.99)),
}


def _get_tree_limits(values: Mapping[str, Any], column_count: int) -> dict[str, Any]:
    """Return the values on which a tree's fit actually depends, for `Operator.effective`.

    scikit-learn converts `max_features` to a column count, never splits a node with fewer than
    ``2 * min_samples_leaf`` samples, and ignores `alpha` for the squared and absolute losses.
    """
    limits = dict(values)
    if "max_features" in values:
        limits["max_features"] = max(1, int(values["max_features"] * column_count))
    if "min_samples_split" in values:
        min_split = 2 * values["min_samples_leaf"]
        limits["min_samples_split"] = max(values["min_samples_split"], min_split)
    if values.get("loss") in ("squared_error", "absolute_error"):
        del limits["alpha"]
    return limits


def _declare_operator(make: Any, parameters: Parameters | None = None, **kwargs: Any) -> Operator:
    """Return an operator that is smoke-tested, by default with no special arguments."""
    return Operator(make, parameters or {}, **{"rehearsal": {}, **kwargs})


def _declare_ensemble(make: Any, parameters: Parameters, **kwargs: Any) -> Operator:
    """Return an operator with 100 estimators, or 1 in the smoke test."""
    fixed, rehearsal = {"n_estimators": 100}, {"n_estimators": 1}
    return Operator(make, parameters, fixed, rehearsal=rehearsal, **kwargs)


_declare_tree_ensemble = partial(_declare_ensemble, effective=_get_tree_limits)


def _declare_sgd(make: Any, *losses: str) -> Operator:
    parameters = SGD | {"loss": Choice(losses)}
    return Operator(make, parameters, {"penalty": "elasticnet"}, rehearsal={"max_iter": 5})


def _make_xgb_classifier(**kwargs: Any) -> Any:
    return AnyLabels(XGBClassifier(n_jobs=1, verbosity=0, **kwargs))


def _make_logistic_regression(C: float, l1_ratio: float, **kwargs: Any) -> Any:
    solver = "saga" if l1_ratio else "lbfgs"
    return linear_model.LogisticRegression(alpha=1 / C, l1_ratio=l1_ratio, solver=solver, **kwargs)


def _make_select_from_model(forest: Callable[..., Any], threshold: float, **kwargs: Any) -> Any:
    return feature_selection.SelectFromModel(forest(**kwargs), threshold=threshold)


def _make_rfe(step: float, **kwargs: Any) -> Any:
    return feature_selection.RFE(ensemble.ExtraTreesClassifier(**kwargs), step=step)


def _is_valid_linear_svc(values: Mapping[str, Any]) -> bool:
    if values["penalty"] == "l1":
        return values["loss"] == "squared_hinge" and not values["dual"]
    return values["loss"] == "squared_hinge" or values["dual"]


def _declare_selectors(
    score_func: Callable[..., Any], forest: Any, forest_parameters: Parameters
) -> tuple[Operator, ...]:
    """Return the feature selectors that both tasks have. `forest` is for ``SelectFromModel``."""
    declare_filter = partial(_declare_operator, fixed={"score_func": score_func})
    variances = Range((1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.05, 0.1, 0.2), log=True)
    make_from_model = partial(_make_select_from_model, forest)
    model_parameters = forest_parameters | {"threshold": UNIT_INTERVAL, "max_features": FRACTION}
    return (
        declare_filter(feature_selection.SelectFwe, {"alpha": build_range(0.001, 0.049, 0.001)}),
        declare_filter(feature_selection.SelectPercentile, {"percentile": integers(1, 99)}),
        _declare_operator(feature_selection.VarianceThreshold, {"threshold": variances}),
        _declare_tree_ensemble(make_from_model, model_parameters, name="SelectFromModel"),
    )


REGRESSORS = (
    _declare_operator(
        linear_model.ElasticNetCV,
        {"l1_ratio": FRACTION, "tol": TOLERANCE},
        rehearsal={"alphas": 1, "cv": 2},
    ),
    _declare_tree_ensemble(ensemble.ExtraTreesRegressor, FOREST),
    _declare_tree_ensemble(ensemble.GradientBoostingRegressor, BOOSTING | REGRESSION_LOSS),
    _declare_ensemble(
        ensemble.AdaBoostRegressor,
        {"learning_rate": LEARNING_RATE, "loss": Choice(("linear", "square", "exponential"))},
    ),
    _declare_operator(DecisionTreeRegressor, TREE, effective=_get_tree_limits),
    _declare_operator(KNeighborsRegressor, NEIGHBOURS),
    _declare_operator(linear_model.LassoLarsCV, rehearsal={"cv": 2, "max_iter": 3}),
    _declare_operator(
        LinearSVR,
        {
            "loss": Choice(("epsilon_insensitive", "squared_epsilon_insensitive")),
            **LINEAR_SVM,
            "epsilon": Range((1e-4, 1e-3, 1e-2, 1e-1, 1.0), log=True),
        },
        allows=lambda values: values["dual"] or values["loss"] == "squared_epsilon_insensitive",
        rehearsal={"max_iter": 5},
    ),
    _declare_tree_ensemble(ensemble.RandomForestRegressor, FOREST),
    _declare_operator(linear_model.RidgeCV),
    _declare_ensemble(partial(XGBRegressor, n_jobs=1, verbosity=0), XGBOOST, name="XGBRegressor"),
    _declare_sgd(linear_model.SGDRegressor, "squared_error", "huber", "epsilon_insensitive"),
)

CLASSIFIERS = (
    _declare_operator(GaussianNB),
    _declare_operator(BernoulliNB, BAYES),
    _declare_operator(MultinomialNB, BAYES),
    _declare_operator(DecisionTreeClassifier, TREE | CRITERION, effective=_get_tree_limits),
    _declare_tree_ensemble(ensemble.ExtraTreesClassifier, FOREST | CRITERION),
    _declare_tree_ensemble(ensemble.RandomForestClassifier, FOREST | CRITERION),
    _declare_tree_ensemble(ensemble.GradientBoostingClassifier, BOOSTING),
    _declare_operator(KNeighborsClassifier, NEIGHBOURS),
    _declare_operator(
        LinearSVC,
        {"penalty": Choice(("l1", "l2")), "loss": Choice(("hinge", "squared_hinge")), **LINEAR_SVM},
        allows=_is_valid_linear_svc,
        rehearsal={"max_iter": 5},
    ),
    _declare_operator(
        _make_logistic_regression,
        {"C": C, "l1_ratio": Choice((0.0, 1.0))},
        name="LogisticRegression",
        rehearsal={"max_iter": 2},
    ),
    _declare_ensemble(_make_xgb_classifier, XGBOOST, name="XGBClassifier"),
    _declare_sgd(
        linear_model.SGDClassifier,
        *("log_loss", "hinge", "modified_huber", "squared_hinge", "perceptron"),
    ),
    _declare_operator(
        MLPClassifier,
        {"alpha": Range((1e-4, 1e-3, 1e-2, 1e-1), log=True), "learning_rate_init": LEARNING_RATE},
        rehearsal={"max_iter": 1},
    ),
)

_KERNELS = (
    "rbf",
    "cosine",
    "chi2",
    "laplacian",
    "polynomial",
    "linear",
    "additive_chi2",
    "sigmoid",
)

PREPROCESSORS = (
    _declare_operator(preprocessing.Binarizer, {"threshold": UNIT_INTERVAL}),
    _declare_operator(FastICA, {"tol": UNIT_INTERVAL}, rehearsal={"max_iter": 2}),
    _declare_operator(
        FeatureAgglomeration,
        {
            "linkage": Choice(("ward", "complete", "average")),
            "metric": Choice(("euclidean", "manhattan", "cosine")),
        },
        allows=lambda values: values["linkage"] != "ward" or values["metric"] == "euclidean",
    ),
    _declare_operator(preprocessing.MaxAbsScaler),
    _declare_operator(preprocessing.MinMaxScaler),
    _declare_operator(preprocessing.Normalizer, {"norm": Choice(("l1", "l2", "max"))}),
    _declare_operator(
        Nystroem,
        {"kernel": Choice(_KERNELS), "gamma": FRACTION, "n_components": integers(1, 10)},
    ),
    _declare_operator(PCA, {"iterated_power": integers(1, 10)}, fixed={"svd_solver": "randomized"}),
    _declare_operator(
        preprocessing.PolynomialFeatures, fixed={"degree": 2, "include_bias": False}, most_uses=1
    ),
    _declare_operator(RBFSampler, {"gamma": FRACTION}),
    _declare_operator(preprocessing.RobustScaler),
    _declare_operator(preprocessing.StandardScaler),
    _declare_operator(ZeroCount),
    _declare_operator(OneHotFewValues, {"minimum_fraction": build_range(0.05, 0.25, 0.05)}),
)

LEARNERS = {"regression": REGRESSORS, "classification": CLASSIFIERS}

_RFE = CRITERION | {"step": build_range(0.05, 0.95, 0.05), "max_features": FRACTION}

SELECTORS = {
    "regression": _declare_selectors(
        feature_selection.f_regression, ensemble.ExtraTreesRegressor, {}
    ),
    "classification": (
        *_declare_selectors(feature_selection.f_classif, ensemble.ExtraTreesClassifier, CRITERION),
        _declare_ensemble(_make_rfe, _RFE, name="RFE"),
    ),
}
