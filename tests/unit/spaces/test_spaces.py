"""User-defined spaces, their operators, and the losses and objectives of their pipelines."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import default_rng
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict, cross_validate
from sklearn.naive_bayes import GaussianNB

from botpot.config.experiment import Experiment
from botpot.data.dataset import Dataset, DatasetMetadata
from botpot.data.splits import Splitting
from botpot.evaluation.cache import NodeCache
from botpot.evaluation.complexity import compute_complexity
from botpot.evaluation.evaluator import Evaluator
from botpot.evaluation.folds import prepare_fold, subsample_fold
from botpot.evaluation.metrics import DEFAULT_METRICS
from botpot.evaluation.result import EvaluationOptions
from botpot.exceptions import InputError
from botpot.execution.problems import make_problem
from botpot.pipelines import genetic
from botpot.pipelines.parser import parse_pipeline
from botpot.pipelines.parts import Stacked
from botpot.pipelines.symbolic import format_formula
from botpot.search.distributions import serialize_parameters
from botpot.search.methods.paper import TPOT2
from botpot.search.variation import dispatch as variation
from botpot.spaces.registry import resolve_space

RNG = default_rng(0)
MIXED_FRAME = pd.DataFrame(
    {
        "id": [f"row-{n}" for n in range(90)],
        "town": [*RNG.choice(["Ayr", "Bath", "Cork"], 89).tolist(), "Derry"],
        "a": RNG.normal(size=90),
        "net weight": RNG.uniform(1, 2, 90),
    }
)
DATASETS = {
    "continuous": Dataset.from_arrays(
        MIXED_FRAME, MIXED_FRAME.a * MIXED_FRAME["net weight"] + (MIXED_FRAME.town == "Bath")
    ),
    "binary": Dataset.from_arrays(
        MIXED_FRAME, np.where(MIXED_FRAME.a + RNG.normal(size=90) > 0, "up", "down")
    ),
    "multiclass": Dataset.from_arrays(
        MIXED_FRAME, np.digitize(MIXED_FRAME.a + RNG.normal(size=90), [-0.5, 0.5])
    ),
    "diabetes": Dataset.from_arrays(*load_diabetes(return_X_y=True, as_frame=True)),
    "wine": Dataset.from_arrays(*load_wine(return_X_y=True, as_frame=True)),
}


def build_problem(space, dataset_name="diabetes", **experiment_settings):
    config = {
        "name": "x",
        "budget": {"time": 1},
        "datasets": [{}],
        "space": space,
        **experiment_settings,
    }
    dataset = DATASETS[dataset_name]
    splits = Splitting(folds=3).split_dataset(dataset)
    return make_problem(
        Experiment.parse(config), DEFAULT_METRICS[dataset.task], dataset, splits, {}, 0
    )


def sample_mutated_pipeline(space, seed):
    rng = default_rng(seed)
    pipeline = space.normalize_pipeline(space.sample_pipeline(rng, 3))
    for _ in range(5):
        pipeline = variation.mutate_pipeline(pipeline, space, rng, TPOT2().mutations)
    return pipeline


def fit_pipeline(problem, pipeline):
    pipeline = parse_pipeline(pipeline) if isinstance(pipeline, str) else pipeline
    return problem.fit_model(problem.build_model(pipeline), problem.splits.train)


def cross_validate_pipeline(problem, pipeline, scoring):
    dataset, cv = problem.dataset, problem.splits.folds
    options = {"cv": cv, "scoring": scoring, "return_train_score": True, "return_estimator": True}
    return cross_validate(problem.build_model(pipeline), dataset.X, dataset.y, **options)


BRANCH_SPACE = {"template": ["MaxAbsScaler", ["PCA", "RobustScaler"], ["Tree", "Linear"]]}
STACKING_SPACE = {
    "root": "Linear",
    "inner": ["Branch", "Tree"],
    "max_size": 3,
    "nested": {"Branch": BRANCH_SPACE},
}


@pytest.mark.parametrize(
    ("space", "dataset_name"),
    [
        (STACKING_SPACE, "wine"),
        (STACKING_SPACE | {"passthrough": True, "stacking_folds": 2}, "wine"),
        (STACKING_SPACE | {"stacking_folds": 2}, "continuous"),
        ("symbolic", "continuous"),
    ],
)
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=6)
@given(seed=st.integers(0, 1000))
@pytest.mark.slow
def test_evaluator_loss_matches_cross_validate(space, dataset_name, seed):
    problem = build_problem(space, dataset_name)
    pipeline = sample_mutated_pipeline(problem.space, seed)
    expected = -cross_validate_pipeline(problem, pipeline, problem.scorer)["test_score"].mean()
    assert Evaluator(problem, NodeCache(2**24)).evaluate(pipeline).loss == pytest.approx(expected)


def test_stacking_outputs_predictions_with_optional_passthrough():
    X, y = load_wine(return_X_y=True)
    expected = GaussianNB().fit(X, y).predict_proba(X)
    assert Stacked(GaussianNB(), passthrough=False).fit_transform(X, y) == pytest.approx(expected)
    assert Stacked(GaussianNB()).fit_transform(X, y)[:, 1:] == pytest.approx(
        np.hstack([expected, X])
    )
    cv = KFold(3, shuffle=True, random_state=0)
    out_of_fold = cross_val_predict(LinearRegression(), X, y, cv=cv)
    assert Stacked(LinearRegression(), False, 3).fit_transform(X, y)[:, 0] == pytest.approx(
        out_of_fold
    )


def test_feature_set_selects_columns_by_name_on_every_fold():
    sets = {"location": ["town", "id"], "rest": ["net weight"], "nothing": ["id"]}
    problem = build_problem({"base": "feature-sets", "sets": sets}, "continuous")
    assert problem.space["FeatureSet"].parameters["name"].grid == ("location", "rest")
    pipeline = parse_pipeline("Linear(FeatureSet(name='rest'))")
    # The first 60 rows lack the category "Derry".
    for train_indices in (np.arange(90), np.arange(60)):
        model = problem.fit_model(problem.build_model(pipeline), train_indices)
        assert (
            model[:-1].transform(MIXED_FRAME)[:, 0].tolist() == MIXED_FRAME["net weight"].tolist()
        )


def evaluate_expression(expression):
    namespace = {"sqrt": np.sqrt, "log": lambda x: np.log(np.where(x == 0, 1, x))}
    namespace |= {"min": lambda *x: np.min(x, axis=0), "max": lambda *x: np.max(x, axis=0)}
    namespace |= {name.replace(" ", "_"): MIXED_FRAME[name].to_numpy() for name in MIXED_FRAME}
    return eval(expression.replace("`net weight`", "net_weight"), namespace)


@pytest.mark.parametrize("dataset_name", ["continuous", "binary", "multiclass"])
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=25)
@given(seed=st.integers(0, 1000))
def test_formula_reproduces_model_output(dataset_name, seed):
    problem = build_problem(
        "symbolic", dataset_name, operators={"ranges": {"Column.name": ["a", "net weight"]}}
    )
    model = fit_pipeline(problem, sample_mutated_pipeline(problem.space, seed))
    lines = [line.rpartition(") = ")[2] for line in format_formula(model).splitlines()]
    expected = (
        model.predict(MIXED_FRAME)
        if dataset_name == "continuous"
        else model.decision_function(MIXED_FRAME)
    )
    actual = np.column_stack([evaluate_expression(line) for line in lines])
    is_finite = np.isfinite(actual).all(axis=1)
    assert actual[is_finite] == pytest.approx(
        expected.reshape(90, -1)[is_finite], rel=0.01, abs=0.01
    )


def test_formula_names_categories_and_classes_and_is_none_for_trees():
    text = format_formula(
        fit_pipeline(build_problem("features", "binary"), "Linear(Column(name='town'))")
    )
    assert text.startswith("log-odds('up') = ")
    assert "* (town == 'Bath')" in text
    tree_problem = build_problem({"base": "features", "root": "Tree"}, "binary")
    tree_pipeline = tree_problem.space.sample_pipeline(default_rng(0), 2)
    assert format_formula(fit_pipeline(tree_problem, tree_pipeline)) is None


def test_unordered_space_normalizes_input_order():
    normalize_pipeline = build_problem("symbolic", "continuous").space.normalize_pipeline
    first_text = "Linear(Log(Column(name='a')), Column(name='town'), Column(name='a'))"
    second_text = "Linear(@1=Column(name='a'), Column(name='town'), Column(name='town'), Log(@1))"
    first, second = (normalize_pipeline(parse_pipeline(text)) for text in (first_text, second_text))
    assert first == second
    assert len(second) == 4


@pytest.mark.parametrize(
    ("inheritance", "expected"),
    [
        ("Dominant", [1, 1, 0]),
        ("Recessive", [0, 1, 1]),
        ("Heterosis", [0, 1, 0]),
        ("UnderDominance", [2, 0, 1]),
        ("OverDominance", [1, 2, 0]),
    ],
)
def test_genetic_encoder_matches_autoqtl_codes(inheritance, expected):
    genotypes = np.array([[0.0, 1.0, 2.0, 0.5]])
    encoded = genetic.GeneticEncoder(inheritance).fit_transform(genotypes)
    assert encoded.tolist() == [[*expected, 0.5]]


def test_encoding_frequency_drops_columns_with_genotype_at_or_below_threshold():
    columns = [[0] * 9 + [1], [0] * 8 + [1] * 2, [0] * 5 + [1] * 4 + [2], [2] * 10]
    selector = genetic.EncodingFrequency(0.1).fit(np.array(columns).T)
    assert selector.columns_.tolist() == [1, 3]


def compute_max_prediction(model, X, y):
    return float(model.predict(X).max())


def test_objectives_are_averaged_over_folds():
    names = [
        "nodes",
        "leaves",
        "features",
        "complexity",
        "gap",
        "r2",
        f"{__name__}:compute_max_prediction",
    ]
    problem = build_problem("paper", objectives=names)
    text = "DecisionTreeRegressor(data, SelectPercentile(MinMaxScaler, percentile=30), max_depth=3)"
    pipeline = parse_pipeline(text)
    scoring = {"mse": "neg_mean_squared_error", "r2": "r2", "custom": compute_max_prediction}
    cv_results = cross_validate_pipeline(problem, pipeline, scoring)
    tree_nodes = np.mean([model[-1].tree_.node_count for model in cv_results["estimator"]])
    gap = np.abs(cv_results["train_mse"] - cv_results["test_mse"]).mean()
    expected = [
        3,
        2,
        13,
        tree_nodes + 1,
        gap,
        -cv_results["test_r2"].mean(),
        -cv_results["test_custom"].mean(),
    ]
    assert Evaluator(problem, NodeCache(2**24)).evaluate(pipeline).objectives == pytest.approx(
        expected
    )


@pytest.mark.parametrize("space", ["paper", "default"])
@pytest.mark.parametrize("dataset_name", ["continuous", "multiclass"])
@pytest.mark.filterwarnings("ignore")
def test_every_learner_has_positive_complexity(space, dataset_name):
    problem = build_problem(space, dataset_name)
    X, y = 5 + MIXED_FRAME[["a", "net weight"]].to_numpy(), problem.dataset.y
    for operator in problem.space.learners:
        values = {
            name: parameter.grid[len(parameter.grid) // 2]
            for name, parameter in operator.parameters.items()
        }
        values = (
            values if operator.allows_values(values) else operator.sample_values(default_rng(0))
        )
        assert compute_complexity(operator.build_estimator(values, 0).fit(X, y)) > 0, operator.name


def test_subsampled_fold_keeps_every_class_and_evaluation_is_pruned():
    problem = build_problem("paper", "wine")
    fold = prepare_fold(problem, *problem.splits.folds[0])
    minimal_fold = subsample_fold(problem, fold, 0.01)
    half_fold = subsample_fold(problem, fold, 0.5)
    assert np.bincount(minimal_fold.y_train).tolist() == [2, 2, 2]
    assert set(minimal_fold.train_indices) < set(half_fold.train_indices)
    assert len(half_fold.train_indices) == pytest.approx(len(fold.train_indices) / 2, abs=2)
    evaluator = Evaluator(problem, NodeCache(2**24))
    pipeline = parse_pipeline("GaussianNB(MinMaxScaler)")
    full_result = evaluator.evaluate(pipeline)
    subsampled_result = evaluator.evaluate(pipeline, EvaluationOptions(rows=0.5))
    assert full_result.status == "complete"
    assert (subsampled_result.status, subsampled_result.loss) == ("pruned", None)
    model = problem.fit_model(problem.build_model(pipeline), half_fold.train_indices)
    expected = problem.compute_loss(model, half_fold.validation_indices)
    assert subsampled_result.fold_losses[0] == pytest.approx(expected)


def test_overrides_apply_to_template_steps_and_nested_spaces():
    overrides = {"exclude": ["PCA"], "ranges": {"Tree.max_depth": [2, 3]}}
    space = build_problem(STACKING_SPACE, operators=overrides).space
    nested_space = space["Branch"].space
    assert [operator.name for operator in nested_space.steps[1]] == ["RobustScaler"]
    assert nested_space["Tree"].parameters["max_depth"].grid == (2, 3)
    assert space["Tree"].parameters["max_depth"].grid == (2, 3)


def test_pool_accepts_estimator_import_paths():
    huber = {"estimator": "sklearn.linear_model:HuberRegressor", "ranges": {"alpha": [0.01, 1.0]}}
    space = build_problem(
        {"root": huber, "inner": ["toys:MEAN_OPERATOR", "sklearn.decomposition:NMF"]}
    ).space
    assert [operator.name for operator in space.operators] == ["HuberRegressor", "Mean", "NMF"]
    assert space["HuberRegressor"].parameters["alpha"].log


@pytest.mark.parametrize(
    ("space", "experiment_settings", "message"),
    [
        ({"inner": "selector"}, {}, 'did you mean "selectors"'),
        ({"root": "PCA"}, {}, "PCA cannot end a pipeline"),
        ({"root": "GaussianNB"}, {}, "catalogue for regression"),
        ({"inner": "Column"}, {}, "must be a leaf"),
        ({"inner": "N", "nested": {"N": {"leaves": "Column"}}}, {}, "must be a leaf"),
        ({"base": "symbolik"}, {}, 'did you mean "symbolic"'),
        (
            {"template": ["PCA", "Linear"], "inner": "PCA"},
            {},
            "template cannot be combined with root, inner or leaves",
        ),
        ({"leaves": "PCA", "max_size": 1}, {}, "max_size must be at least 2 in this space, not 1"),
        ({"leafs": "PCA"}, {}, 'did you mean "leaves"'),
        ("feature-sets", {}, "needs the space's sets"),
        ({"base": "feature-sets", "sets": {"s": ["agee"]}}, {}, 'did you mean "age"'),
        (BRANCH_SPACE, {"operators": {"exclude": ["MaxAbsScaler"]}}, "needs one of: MaxAbs"),
        ("paper", {"objectives": ["node"]}, 'did you mean "nodes"'),
        ("paper", {"objectives": ["mse", "mean_squared_error"]}, "occurs twice"),
    ],
)
def test_invalid_space_raises_descriptive_error(space, experiment_settings, message):
    with pytest.raises(InputError, match=message):
        build_problem(space, **experiment_settings)


def test_nested_pipeline_may_end_in_transformer():
    scalers = ["MinMaxScaler", "RobustScaler"]
    space = {"root": "Linear", "leaves": "Two", "nested": {"Two": {"template": [scalers, scalers]}}}
    problem = build_problem(space)
    model = fit_pipeline(problem, "Linear(Two[MinMaxScaler(RobustScaler)])")
    assert model[:-1].transform(problem.dataset.X).max() == pytest.approx(1)


def test_serialized_distribution_omits_column_names_of_wide_dataset():
    metadata = DatasetMetadata(
        np.arange(9.0), "regression", 500, lambda: {f"c{n}": 1 for n in range(500)}
    )
    pipeline = parse_pipeline("Linear(Column(name='c321'))")
    [(_, value, distribution)] = serialize_parameters(pipeline, resolve_space("features", metadata))
    assert value == 321
    assert len(distribution) < 200


@pytest.mark.parametrize("field_name", ["groups", "order"])
def test_validation_split_respects_groups_and_time_order_and_excludes_test_rows(field_name):
    field_values = default_rng(0).permutation(442) // 7
    dataset = replace(DATASETS["diabetes"], test_row_count=42, **{field_name: field_values})
    splits = Splitting(folds=3).split_with_validation(dataset, 0.25)
    fold_indices = np.unique(np.concatenate([indices for fold in splits.folds for indices in fold]))
    assert sorted([*fold_indices, *splits.validation]) == sorted(splits.train) == list(range(400))
    assert len(splits.validation) == pytest.approx(100, abs=15)
    assert not set(field_values[fold_indices]) & set(field_values[splits.validation])
    assert (
        field_name == "groups"
        or field_values[fold_indices].max() < field_values[splits.validation].min()
    )
