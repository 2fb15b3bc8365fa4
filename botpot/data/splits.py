"""Splitting of a dataset's rows into a test set and cross-validation folds."""

import math
import warnings
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from botpot.data.dataset import Dataset, Task
from botpot.data.limits import MAX_FOLDS
from botpot.exceptions import InputError, describe_error

Fold = tuple[np.ndarray, np.ndarray]
"""The training and validation indices of a fold, written `train` and `val` in this module."""

SINGLE_FOLD_PARTS = 10
"""With `folds=1`, the only fold is the last of a split into this many parts."""
MIN_CLASS_ROWS = 3
"""A class with fewer rows is rare, and is used only for training."""
MAX_STRATIFIED_GROUPS = 2000


@dataclass(frozen=True, eq=False)
class Splits:
    """The row indices of a dataset's training set, test set and cross-validation folds."""

    train: np.ndarray
    test: np.ndarray
    folds: tuple[Fold, ...]
    """The folds, whose indices refer to the whole dataset and are all in `train`."""
    validation: np.ndarray = field(default_factory=lambda: np.arange(0))
    """The rows of `train` that are in no fold, used to select a pipeline after the search."""

    @property
    def scored_indices(self) -> np.ndarray:
        """The validation indices of all folds, concatenated in fold order."""
        return np.concatenate([val for _, val in self.folds])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the index arrays under the keys that the stored `.npz` file uses."""
        arrays = {"train": self.train, "test": self.test}
        arrays |= {"validation": self.validation} if len(self.validation) else {}
        for i, (train, val) in enumerate(self.folds):
            arrays |= {f"fit_{i}": train, f"score_{i}": val}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Any) -> Self:
        """Build splits from a mapping in the format of `to_arrays`."""
        fold_count = len(arrays) // 2 - 1
        folds = tuple((arrays[f"fit_{i}"], arrays[f"score_{i}"]) for i in range(fold_count))
        validation = arrays["validation"] if "validation" in arrays else np.arange(0)
        return cls(arrays["train"], arrays["test"], folds, validation)

    def is_equal_to(self, other: Splits) -> bool:
        """Return whether both have the same indices in the same order."""
        arrays, other_arrays = self.to_arrays(), other.to_arrays()
        return arrays.keys() == other_arrays.keys() and all(
            np.array_equal(indices, other_arrays[key]) for key, indices in arrays.items()
        )


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """A strategy that holds out a test set and divides the remaining rows into folds.

    For classification, both splits are stratified where groups and time order allow it.

    Parameters
    ----------
    folds
        The number of folds per repeat. With 1, the fold validates on a tenth of the rows.
    repeats
        The number of times that folds are drawn. It is ignored for time-ordered data.
    test_size
        The fraction of the rows, or of the groups if there are any, in the test set.
    shuffle
        Whether the folds of the first repeat are shuffled. Later repeats always are.
    seed
        The random seed of the test split. Repeat `i` is seeded with `seed + i`.
    """

    folds: int = 5
    repeats: int = 1
    test_size: float = 0.0
    shuffle: bool = True
    seed: int = 0

    def split_dataset(self, dataset: Dataset, cv: Any = None) -> Splits:
        """Split `dataset`, respecting its time order or groups if it has either.

        A scikit-learn splitter `cv` defines the folds instead of `folds` and `repeats`. Rows from a
        test file become the test set.
        """
        indices = dataset.trainable_indices
        has_no_constraint = dataset.order is None and dataset.groups is None
        # A `TimeSeriesSplit` implies that rows are in time order, so the last ones are held out.
        if isinstance(cv, model_selection.TimeSeriesSplit) and has_no_constraint:
            dataset = replace(dataset, order=np.arange(len(dataset.y)))
        if dataset.order is not None:
            splits = self._split_by_time(dataset.order[indices])
        else:
            groups = None if dataset.groups is None else dataset.groups[indices]
            splitting = replace(self, folds=0) if cv else self
            splits = splitting.split_rows(dataset.y[indices], dataset.task, groups)
        if cv:
            sorted_train = np.sort(splits.train) if dataset.order is None else splits.train
            splits = replace(splits, folds=_apply_cv(self._seed_cv(cv), dataset, sorted_train))
        if dataset.test_row_count:
            splits = replace(splits, test=np.arange(len(indices), len(dataset.y)))
        require_all_folds = dataset.order is None and not cv
        return _drop_unseen_classes(splits, dataset, require_all_folds=require_all_folds)

    def split_with_validation(
        self, dataset: Dataset, validation_size: float, cv: Any = None
    ) -> Splits:
        """Split like `split_dataset`, and exclude a validation set from the folds.

        `validation_size` is a fraction of the training rows.
        """
        outer = self.split_dataset(dataset, cv)
        if not validation_size:
            return outer
        indices = np.sort(outer.train)
        inner_splitting = replace(self, test_size=validation_size)
        inner = inner_splitting.split_dataset(dataset.select_rows(indices), cv)
        folds = tuple((indices[train], indices[val]) for train, val in inner.folds)
        return replace(outer, folds=folds, validation=indices[inner.test])

    def _seed_cv(self, cv: Any) -> Any:
        """Return a seeded copy of `cv` if it is random and unseeded, and otherwise `cv` itself."""
        if getattr(cv, "random_state", 0) is None and getattr(cv, "shuffle", True):
            cv = copy(cv)
            cv.random_state = self.seed
        return cv

    def split_rows(self, y: np.ndarray, task: Task, groups: Any = None) -> Splits:
        """Split the rows of `y`, keeping each of the `groups` on one side of every split.

        Without `groups`, the rows of rare classes are in every training set and are never scored.
        """
        if groups is not None:
            return self._split_by_group(y, task, pd.factorize(np.asarray(groups))[0])
        indices, is_classification = np.arange(len(y)), task == "classification"
        train, test = indices, indices[:0]
        try:
            if self.test_size:
                common, rare = _partition_rare_class_indices(indices, y, task)
                stratify = y[common] if is_classification else None
                train, test = model_selection.train_test_split(
                    common, test_size=self.test_size, random_state=self.seed, stratify=stratify
                )
                train = np.concatenate([train, rare])
            common, rare = _partition_rare_class_indices(train, y, task)
            pairs = [pair for i in self._repeats for pair in self._make_folds(y[common], task, i)]
        except ValueError as error:
            cause = f"{len(indices)} rows are too few to split, or their classes too small"
            raise InputError(f"{cause}: {describe_error(error)}") from error
        folds = [(np.concatenate([common[fit], rare]), common[val]) for fit, val in pairs]
        return Splits(train, test, tuple(folds))

    @property
    def _repeats(self) -> range:
        """The repeat indices. There are none if `folds` is 0, which requests only a test set."""
        return range(self.repeats if self.folds else 0)

    def _get_shuffle_options(self, repeat: int) -> dict[str, Any]:
        shuffle = self.shuffle or repeat > 0
        seed = (self.seed + repeat) % 2**32
        return {"shuffle": shuffle, "random_state": seed if shuffle else None}

    def _split_by_group(self, y: np.ndarray, task: Task, groups: np.ndarray) -> Splits:
        """Split whole groups. `groups` holds consecutive integer codes that start at 0."""
        train, test, n_groups = np.arange(len(y)), np.arange(0), groups.max() + 1
        n_test_groups = math.ceil(self.test_size * n_groups)
        if n_groups - n_test_groups < max(2, self.folds):
            raise InputError(
                f"{n_groups} groups are too few for {max(2, self.folds)} folds"
                f"{' and a hold-out' * bool(n_test_groups)}; use fewer folds"
            )
        if n_test_groups:
            holdout = model_selection.GroupShuffleSplit(
                1, test_size=n_test_groups, random_state=self.seed
            )
            train, test = next(holdout.split(y, y, groups))
        # `groups` is renumbered so that splitting the training rows alone gives the same folds.
        groups, n_groups = pd.factorize(groups[train])[0], n_groups - n_test_groups
        n_splits = min(SINGLE_FOLD_PARTS, n_groups) if self.folds == 1 else self.folds
        # With many groups, stratification is slow and random folds are nearly balanced anyway.
        stratified = task == "classification" and n_groups <= MAX_STRATIFIED_GROUPS
        stratified = stratified and np.unique(y[train], return_counts=True)[1].max() >= n_splits
        splitter_class = StratifiedGroupKFold if stratified else GroupKFold
        folds = []
        for repeat in self._repeats:
            splitter = splitter_class(n_splits, **self._get_shuffle_options(repeat))
            with warnings.catch_warnings(action="ignore"):
                pairs = [pair for pair in splitter.split(groups, y[train], groups) if len(pair[1])]
            folds += [(train[fold_train], train[val]) for fold_train, val in pairs[-self.folds :]]
        return Splits(train, test, tuple(folds))

    def _split_by_time(self, order: np.ndarray) -> Splits:
        """Hold out the latest rows, and validate each fold on rows after its training rows.

        Rows with the same value of `order` stay on the same side of every split.
        """
        indices = np.argsort(order, kind="stable")
        times, starts = np.unique(order[indices], return_index=True)
        n_train_times = int(np.searchsorted(starts, (1 - self.test_size) * len(indices)))
        n_train_times = min(n_train_times, len(times) - bool(self.test_size))
        if n_train_times <= max(2, self.folds):
            raise InputError(
                f"{len(times)} different times are too few for {self.folds} folds"
                f"{' and a hold-out' * bool(self.test_size)}; use fewer folds"
            )
        starts = np.append(starts, len(indices))
        n_splits = min(SINGLE_FOLD_PARTS, n_train_times) - 1 if self.folds == 1 else self.folds
        splitter = model_selection.TimeSeriesSplit(max(2, n_splits))
        pairs = list(splitter.split(times[:n_train_times]))[-self.folds :]
        # Each `val` indexes `times`, and `starts` converts that to a position in `indices`.
        bounds = [(starts[val[0]], starts[val[-1] + 1]) for _, val in pairs]
        folds = tuple((indices[:start], indices[start:end]) for start, end in bounds)
        return Splits(indices[: starts[n_train_times]], indices[starts[n_train_times] :], folds)

    def _make_folds(self, y: np.ndarray, task: Task, repeat: int) -> list[Fold]:
        """Return the folds of one repeat, which are fewer than `folds` if `y` is too small."""
        is_classification = task == "classification"
        max_splits = np.unique(y, return_counts=True)[1].max() if is_classification else len(y)
        n_splits = min(SINGLE_FOLD_PARTS if self.folds == 1 else self.folds, max_splits)
        splitter_class = StratifiedKFold if is_classification else KFold
        splitter = splitter_class(n_splits, **self._get_shuffle_options(repeat))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            return list(splitter.split(y, y))[-self.folds :]


def _partition_rare_class_indices(
    indices: np.ndarray, y: np.ndarray, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(common_indices, rare_indices)`.

    A rare class is too small to be on both sides of every split, so it is used only for training.
    """
    is_rare = np.isin(y[indices], list(find_rare_classes(y[indices], task)))
    return indices[~is_rare], indices[is_rare]


def split_with_cv(dataset: Dataset, cv: Any) -> Splits:
    """Split all rows by a scikit-learn splitter or an iterable of index pairs, with no test set."""
    indices = np.arange(len(dataset.y))
    splits = Splits(indices, indices[:0], _apply_cv(cv, dataset, indices))
    return _drop_unseen_classes(splits, dataset, require_all_folds=False)


def _apply_cv(cv: Any, dataset: Dataset, indices: np.ndarray) -> tuple[Fold, ...]:
    """Return the folds of `cv` on the rows at `indices`, checked against groups and time order."""
    y, groups = dataset.y[indices], None if dataset.groups is None else dataset.groups[indices]
    try:
        splitter = model_selection.check_cv(cv, y, classifier=dataset.task == "classification")
        pairs = islice(splitter.split(dataset.X.iloc[indices], y, groups), MAX_FOLDS + 1)
        folds = tuple((indices[train], indices[val]) for train, val in pairs)
    # A `PredefinedSplit` ignores its input, so its indices can be out of range.
    except (ValueError, IndexError) as error:
        raise InputError(f"the splitter failed: {describe_error(error)}") from error
    if not folds:
        raise InputError("cv gave no folds; a generator of splits can be used only once")
    if len(folds) > MAX_FOLDS:
        raise InputError(f"the splitter gives over {MAX_FOLDS:,} folds, which is the limit")
    if (all_groups := dataset.groups) is not None and any(
        np.isin(all_groups[train], all_groups[val]).any() for train, val in folds
    ):
        raise InputError("the splitter puts a group on both sides of a fold; use a group splitter")
    if (order := dataset.order) is not None and any(
        order[train].max() > order[val].min() for train, val in folds
    ):
        raise InputError("the splitter trains on rows later than it scores; use TimeSeriesSplit")
    return folds


def _drop_unseen_classes(splits: Splits, dataset: Dataset, *, require_all_folds: bool) -> Splits:
    """Remove validation and test rows whose class is absent from the matching training rows.

    Splitting by group or time can produce such rows. A fold with only one training class or no
    remaining validation row is removed too, which is an error if `require_all_folds` is true.
    """
    if dataset.task == "regression":
        return splits
    codes = np.unique(dataset.y, return_inverse=True)[1]

    def filter_scorable(train: np.ndarray, val: np.ndarray) -> np.ndarray:
        is_seen = np.bincount(codes[train], minlength=codes.max() + 1) > 0
        return val[is_seen[codes[val]] & (is_seen.sum() > 1)]

    filtered = [(train, filter_scorable(train, val)) for train, val in splits.folds]
    folds = tuple((train, val) for train, val in filtered if len(val))
    test = filter_scorable(splits.train, splits.test)
    min_fold_count = len(splits.folds) if require_all_folds else 1
    if len(folds) < min_fold_count or (len(splits.test) and not len(test)):
        raise InputError(
            "a split has only one class in its training rows, or none that is in its scored rows;"
            " the target depends too strongly on the groups or the time order"
        )
    return Splits(splits.train, test, folds)


def find_rare_classes(y: np.ndarray, task: Task) -> dict[Any, int]:
    """Return the row count of each class with under `MIN_CLASS_ROWS` rows, if classifying."""
    if task != "classification":
        return {}
    labels, counts = np.unique(y, return_counts=True)
    pairs = zip(labels.tolist(), counts.tolist(), strict=True)
    return {label: count for label, count in pairs if count < MIN_CLASS_ROWS}
