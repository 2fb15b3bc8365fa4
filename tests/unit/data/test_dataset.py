"""Dataset construction, preprocessing and cross-validation splits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    train_test_split,
)

from botpot.data.dataset import Dataset
from botpot.data.encoding import Encoding
from botpot.data.preparation import Preparation
from botpot.data.splits import Splitting, split_with_cv
from botpot.exceptions import InputError


def make_dataset(y):
    return Dataset.from_arrays(np.arange(len(y)).reshape(-1, 1), y)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["yes", "no"] * 10, "classification"),
        ([True, False] * 10, "classification"),
        ([1, 2] * 10, "classification"),
        ([0.5, 1.5] * 10, "regression"),
        (list(range(20)), "regression"),
    ],
)
def test_task_is_inferred_from_target(y, task):
    assert make_dataset(y).task == task


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 5, 'only one class, "a"'),
        ([1.5], "too few rows"),
        ([1.5, np.inf, 2.0], "infinity"),
        ([f"name {n}" for n in range(1001)], "1,001 classes; the limit is 1,000"),
    ],
)
def test_invalid_target_is_rejected(y, message):
    with pytest.raises(InputError, match=message):
        make_dataset(y)


def test_paper_protocol_matches_train_test_split_and_unshuffled_kfold():
    splits = Splitting(test_size=0.3, shuffle=False).split_rows(np.arange(50.0), "regression")
    train, test = train_test_split(np.arange(50), test_size=0.3, random_state=0)
    assert splits.test.tolist() == test.tolist()
    expected = [train[validation].tolist() for _, validation in KFold(5).split(train)]
    assert [validation.tolist() for _, validation in splits.folds] == expected


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(0, 100))
def test_every_fold_trains_on_every_class_and_excludes_holdout_rows(class_counts, seed):
    dataset = make_dataset(np.repeat(list("abcde")[: len(class_counts) + 1], [30, *class_counts]))
    splits = Splitting(repeats=2, test_size=0.2, seed=seed).split_rows(dataset.y, dataset.task)
    assert sorted([*splits.train, *splits.test]) == list(range(len(dataset.y)))
    for train_indices, validation_indices in splits.folds:
        assert sorted([*train_indices, *validation_indices]) == sorted(splits.train)
        assert set(dataset.y[train_indices]) == set(dataset.y)


def test_preprocessor_uses_only_statistics_of_training_rows():
    X_train = pd.DataFrame({"size": [1.0, 3.0, None], "kind": ["a", "b", None]})
    X_test = pd.DataFrame({"kind": ["unseen", "b"], "size": [None, 100.0], "extra": 0})
    preprocessor = Preparation({"size": "number", "kind": "category"}).fit(X_train)
    assert preprocessor.transform(X_test).tolist() == [[2, 0, 0, 0], [100, 0, 0, 1]]


def test_missing_value_in_batch_does_not_change_encoding_of_other_rows():
    preprocessor = Preparation({"code": "category"}).fit(pd.DataFrame({"code": ["7", "x"]}))
    single_row, batch = pd.DataFrame({"code": [7]}), pd.DataFrame({"code": [7, None]})
    assert preprocessor.transform(single_row)[0].tolist() == [1, 0]
    assert preprocessor.transform(batch)[0].tolist() == [1, 0]


def test_single_fold_validates_on_ten_percent_of_rows():
    [(train, validation)] = Splitting(folds=1).split_rows(np.arange(200.0), "regression").folds
    assert (len(train), len(validation), set(train) & set(validation)) == (180, 20, set())


def test_category_encoding_does_not_leak_target():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame({"id": rng.integers(400, size=600).astype(str)}), rng.normal(size=600)
    encoded = Encoding({"id": "category"}, "regression").fit_transform(X, y)
    assert max(abs(np.corrcoef(column, y)[0, 1]) for column in encoded.T) < 0.15


def test_date_encoding_adds_weekday_time_of_day_difference_and_missing_indicator():
    start = pd.to_datetime(["2024-01-01 06:00", "2024-01-07 12:00", None])
    X = pd.DataFrame({"start": start, "end": start + pd.Timedelta(days=2)})
    encoded = Encoding({"start": "date", "end": "date"}, "regression").fit_transform(X, np.zeros(3))
    columns = encoded.T.tolist()
    assert all(
        expected in columns for expected in ([0, 6, 3], [0.25, 0.5, 0.375], [2, 2, 2], [0, 0, 1])
    )


def test_far_future_date_is_converted_to_epoch_days():
    X = pd.DataFrame({"until": np.array(["9999-12-31", "1970-01-02"], dtype="M8[D]")})
    assert Preparation({"until": "date"}).fit_transform(X).tolist() == [[2932896], [1]]


def test_string_columns_are_parsed_but_digit_codes_stay_categorical():
    X = pd.DataFrame({"age": [*map(str, range(29)), "?"], "zip": ["01", "02", "03"] * 10})
    X["day"] = [f"{n}/01/2024" for n in range(1, 31)]
    dataset = Dataset.from_arrays(X, np.arange(30.0))
    assert dataset.schema.kinds == {"age": "number", "zip": "category", "day": "date"}
    encoder = Encoding(dataset.schema.kinds, "regression", dataset.schema.forms).fit(X, dataset.y)
    assert np.array_equal(encoder.transform(X[1:2]), encoder.transform(dataset.X)[1:2])


def test_text_features_are_predictive_without_leaking_target():
    rng = np.random.default_rng(0)
    words = rng.choice([f"w{n}" for n in range(300)], size=(600, 6))
    labels, noise = rng.random(600) < 0.5, rng.normal(size=600)
    texts = [
        " ".join([*row, "fine" if label else "poor"])
        for row, label in zip(words, labels, strict=True)
    ]
    dataset = Dataset.from_arrays(pd.DataFrame({"review": texts}), noise)
    assert dataset.schema.kinds == {"review": "text"}

    def compute_max_correlation(y):
        encoded = Encoding(dataset.schema.kinds, "regression").fit_transform(dataset.X, y)
        return max(abs(np.corrcoef(column, y)[0, 1]) for column in encoded.T if column.std())

    assert compute_max_correlation(labels.astype(float)) > 0.9
    assert compute_max_correlation(noise) < 0.15


@given(st.integers(0, 100), st.integers(8, 40), st.sampled_from([1, 3, 5]), st.booleans())
def test_no_group_spans_folds_or_holdout(seed, group_count, fold_count, is_classification):
    rng = np.random.default_rng(seed)
    groups, y = rng.permutation(400) % group_count, rng.integers(2, size=400)
    dataset = replace(make_dataset(y if is_classification else y + 0.5), groups=groups)
    splitting = Splitting(folds=fold_count, repeats=2, test_size=0.2, seed=seed)
    splits = splitting.split_dataset(dataset)
    assert len(splits.folds) == 2 * fold_count
    for train_indices, test_indices in [(splits.train, splits.test), *splits.folds]:
        assert len(test_indices)
        assert not set(groups[train_indices]) & set(groups[test_indices])
    train = splits.train
    resplit = replace(splitting, test_size=0).split_rows(
        dataset.y[train], dataset.task, groups[train]
    )
    actual = [train[indices].tolist() for indices, _ in resplit.folds]
    assert actual == [indices.tolist() for indices, _ in splits.folds]


@given(st.integers(0, 100), st.integers(12, 300), st.sampled_from([1, 2, 5]))
def test_time_ordered_folds_validate_only_on_later_rows(seed, timestamp_count, fold_count):
    order = np.random.default_rng(seed).permutation(300) % timestamp_count
    dataset = replace(make_dataset(np.arange(300.0)), order=order)
    splits = Splitting(folds=fold_count, test_size=0.2).split_dataset(dataset)
    assert (len(splits.folds), len(splits.train) + len(splits.test)) == (fold_count, 300)
    for train_indices, test_indices in [(splits.train, splits.test), *splits.folds]:
        assert order[train_indices].max() < order[test_indices].min()
    assert set(splits.scored_indices) <= set(splits.train)


@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_too_few_groups_and_splitter_that_ignores_groups_are_rejected():
    dataset = replace(make_dataset(np.arange(40.0)), groups=np.arange(40) % 4)
    with pytest.raises(InputError, match="4 groups are too few for 5 folds"):
        Splitting(folds=5).split_dataset(dataset)
    with pytest.raises(InputError, match="a group on both sides"):
        split_with_cv(dataset, KFold(2))
    assert len(split_with_cv(dataset, GroupKFold(2)).folds) == 2


def test_custom_splitter_is_seeded_and_must_respect_time_order():
    dataset, splitting = make_dataset(np.arange(100.0)), Splitting(test_size=0.2)
    first, second = (splitting.split_dataset(dataset, ShuffleSplit(2)) for _ in range(2))
    assert first.is_equal_to(second)
    time_series_splits = splitting.split_dataset(dataset, TimeSeriesSplit(2))
    assert time_series_splits.test.tolist() == list(range(80, 100))
    with pytest.raises(InputError, match="later than it scores"):
        splitting.split_dataset(replace(dataset, order=dataset.y), KFold(2))


def test_folds_before_first_occurrence_of_rare_class_are_dropped():
    dataset = replace(
        make_dataset((np.arange(120) % 9 == 0) & (np.arange(120) > 30)), order=np.arange(120)
    )
    assert len(Splitting().split_dataset(dataset).folds) == 4


def test_late_class_is_scored_only_after_it_occurs_in_training_rows():
    y = np.array(["a", "b"] * 30 + ["a", "b", "c"] * 20)
    splits = Splitting().split_dataset(replace(make_dataset(y), order=np.arange(120)))
    assert all(set(y[validation]) <= set(y[train]) for train, validation in splits.folds)
    assert "c" in y[splits.scored_indices]
