"""The preprocessor of the `default` space, which adds date, frequency and target features."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from botpot.data.columns import ColumnFormats, convert_features, select_names, to_epoch_days
from botpot.data.options import ColumnType, Task
from botpot.data.words import Words, build_target_matrix

MAX_INDICATOR_COLUMNS = 16
"""Only this many of a column's most frequent categories get an indicator column."""
MAX_LOW_CARDINALITY = 8
"""A column with more categories than this also gets frequency and target encodings."""
MAX_PAIRED_DATES = 5
"""Only this many date columns give pairwise differences."""
MAX_FLOAT64_CELLS = 10_000_000
"""If the training data has more cells than this, the output is float32."""


class Encoding(TransformerMixin, BaseEstimator):
    """A supervised preprocessor that converts raw columns to a matrix of finite floats.

    - A number is imputed with the median, and gets an indicator if it had missing values in `fit`.
    - A date gives days since 1970, the day of the year, the day of the week and the time of day.
      The first five date columns also give their pairwise differences.
    - A categorical column gives indicators for its most frequent categories. With high cardinality,
      it also gives each category's log count and mean target.
    - A text column is encoded as categorical, and is also vectorized by `Words`.

    `fit_transform` computes the features that depend on the target out of fold, so its result
    differs from `fit(X, y).transform(X)`.

    Parameters
    ----------
    kinds
        The type of each input column, by name and in input order.
    task
        The task, which determines how the target is encoded.
    forms
        The format of each column that was parsed from strings during training.

    Attributes
    ----------
    medians_
        The median of each numeric feature, by output column index.
    flagged_
        The indices of the numeric features that get a missing-value indicator.
    counts_
        For each categorical or text column, the count of each category that occurs more than once,
        in descending order.
    means_
        The target encoder of the high-cardinality columns, or None if there are none.
    words_
        The fitted text vectorizer of each text column.
    dtype_
        The dtype of the output.
    """

    # These defaults apply to saved models that lack the attributes.
    forms: ColumnFormats | None = None
    words_: Mapping[str, Words] = {}

    def __init__(
        self, kinds: Mapping[str, ColumnType], task: Task, forms: ColumnFormats | None = None
    ) -> None:
        self.forms = forms
        self.kinds = kinds
        self.task = task

    def fit(self, X: Any, y: np.ndarray) -> Self:
        """Fit the encodings to the raw features `X` and the target `y`."""
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: Any, y: np.ndarray) -> np.ndarray:
        """Fit the encodings and return `X` encoded, with out-of-fold target features."""
        frame, y = convert_features(X, self.kinds, self.forms), np.asarray(y)
        numeric = self._extract_numeric(frame)
        self.medians_ = {i: _estimate_median(column) for i, column in enumerate(numeric)}
        self.flagged_ = [i for i, column in enumerate(numeric) if np.isnan(column).any()]
        categorical = select_names(self.kinds, "category", "text")
        counts = {name: frame[name].value_counts() for name in categorical}
        # A category that occurs once is treated as unseen, as it would be by a fit without its row.
        self.counts_ = {name: series[series > 1] for name, series in counts.items()}
        self.dtype_ = np.float32 if frame.size > MAX_FLOAT64_CELLS else np.float64
        ranks, means = self._rank_categories(frame), np.empty((len(frame), 0))
        self.means_ = None
        if high_cardinality := self._select_high_cardinality(ranks):
            target_type = "continuous"
            if self.task != "regression":
                target_type = "binary" if len(np.unique(y)) == 2 else "multiclass"
            cv = KFold(5, shuffle=True, random_state=0)
            encoder = TargetEncoder(target_type=target_type, cv=cv).set_output(transform="default")
            means = encoder.fit_transform(np.column_stack(high_cardinality), y)
            self.means_ = encoder
        self.words_ = {name: Words() for name in select_names(self.kinds, "text")}
        encoded = [means]
        for name, vectorizer in self.words_.items():
            targets = build_target_matrix(y, is_classification=self.task == "classification")
            encoded.append(vectorizer.fit_transform(frame[name], targets))
        return self._build_matrix(numeric, ranks, np.hstack(encoded))

    def transform(self, X: Any) -> np.ndarray:
        """Return the encoded matrix of the raw features `X`."""
        frame = convert_features(X, self.kinds, self.forms)
        ranks, means = self._rank_categories(frame), np.empty((len(frame), 0))
        if self.means_ is not None:
            means = self.means_.transform(np.column_stack(self._select_high_cardinality(ranks)))
        texts = [vectorizer.transform(frame[name]) for name, vectorizer in self.words_.items()]
        return self._build_matrix(self._extract_numeric(frame), ranks, np.hstack([means, *texts]))

    def _extract_numeric(self, frame: pd.DataFrame) -> list[np.ndarray]:
        """Return the numeric columns followed by the date features, before imputation."""
        numeric = [frame[name].to_numpy() for name in select_names(self.kinds, "number")]
        dates = [to_epoch_days(frame[name]) for name in select_names(self.kinds, "date")]
        for days in dates:
            # 1970-01-01 was a Thursday, so adding 3 makes Monday weekday 0.
            numeric += [days, days % 365.2425, (np.floor(days) + 3) % 7, days % 1]
        return numeric + [
            second - first for first, second in combinations(dates[:MAX_PAIRED_DATES], 2)
        ]

    def _rank_categories(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return, by column, the frequency rank of each row's category, or -1 if it is unseen."""
        factorized = {name: frame[name].factorize() for name in self.counts_}
        return {
            name: self.counts_[name].index.get_indexer(uniques)[codes]
            for name, (codes, uniques) in factorized.items()
        }

    def _select_high_cardinality(self, ranks: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [
            rank for name, rank in ranks.items() if len(self.counts_[name]) > MAX_LOW_CARDINALITY
        ]

    def _build_matrix(
        self, numeric: list[np.ndarray], ranks: dict[str, np.ndarray], encoded: np.ndarray
    ) -> np.ndarray:
        """Impute `numeric`, expand `ranks`, and join them with `encoded` in column-major order.

        `encoded` holds the target encodings and the text features.
        """
        columns = [*numeric, *(np.isnan(numeric[i]) for i in self.flagged_), *encoded.T]
        for name, rank in ranks.items():
            counts = self.counts_[name].to_numpy(dtype=np.int64)
            indicator_count = 1 if len(counts) <= 2 else min(MAX_INDICATOR_COLUMNS, len(counts))
            columns += [rank == i for i in range(indicator_count)]
            if len(counts) > MAX_LOW_CARDINALITY:
                # An unseen category has the rank -1, which selects the appended count of 1.
                columns.append(np.log(np.append(counts, 1)[rank]))
        matrix = np.empty((len(encoded), len(columns)), self.dtype_, order="F")
        for i, column in enumerate(columns):
            median = self.medians_.get(i)
            matrix[:, i] = column if median is None else np.where(np.isnan(column), median, column)
        return matrix


def _estimate_median(column: np.ndarray) -> float:
    """Return the median of at most 50,000 evenly spaced non-NaN values, or 0 if there are none."""
    values = column[~np.isnan(column)]
    return float(np.median(values[:: len(values) // 50_000 + 1])) if len(values) else 0.0
