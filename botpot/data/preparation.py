"""The basic preprocessor, which converts raw columns to a matrix of finite floats."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from botpot.data.columns import ColumnFormats, convert_dates_to_days, convert_features, select_names
from botpot.data.options import ColumnType
from botpot.data.words import Words

MAX_CATEGORIES = 32
"""The maximum number of output columns for a categorical column. If it has that many categories or
more, the infrequent and unseen ones share the last output column."""


class Preparation(TransformerMixin, BaseEstimator):
    """A preprocessor that imputes numbers, one-hot encodes categories and vectorizes text.

    Dates become days since 1970. Missing numbers and dates are imputed with the median, and a
    missing category is a category of its own. DataFrame columns are matched by name, and array
    columns by position.

    Parameters
    ----------
    kinds
        The type of each input column, by name and in input order.
    forms
        The format of each column that was parsed from strings during training.

    Attributes
    ----------
    encoders_
        The fitted imputer and one-hot encoder. Either is None if it has no input columns.
    words_
        The fitted text vectorizer of each text column.
    """

    # These defaults apply to saved models that lack the attributes.
    forms: ColumnFormats | None = None
    words_: Mapping[str, Words] = {}

    def __init__(self, kinds: Mapping[str, ColumnType], forms: ColumnFormats | None = None) -> None:
        self.forms = forms
        self.kinds = kinds

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the imputer, encoder and text vectorizers to `X`. `y` is ignored."""
        frame = convert_features(X, self.kinds, self.forms)
        self.words_ = {name: Words().fit(frame[name]) for name in select_names(self.kinds, "text")}
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        encoder = OneHotEncoder(
            handle_unknown="infrequent_if_exist", max_categories=MAX_CATEGORIES, sparse_output=False
        )
        self.encoders_ = [
            transformer.set_output(transform="default").fit(block) if block.shape[1] else None
            for transformer, block in zip((imputer, encoder), self._split_types(frame), strict=True)
        ]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the numeric, one-hot and text features of `X`, in that order."""
        frame = convert_features(X, self.kinds, self.forms)
        pairs = zip(self.encoders_, self._split_types(frame), strict=True)
        blocks = [encoder.transform(block) for encoder, block in pairs if encoder is not None]
        blocks += [vectorizer.transform(frame[name]) for name, vectorizer in self.words_.items()]
        # Feature selectors return column-major arrays. With column-major input, a selector that
        # keeps every column returns an identical array, which is a hit in the node cache.
        return np.asfortranarray(np.hstack(blocks))

    def _split_types(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric and date columns as one matrix, and the categorical as another."""
        frame = convert_dates_to_days(frame, self.kinds)
        categorical = select_names(self.kinds, "category")
        numeric = frame.drop(columns=[*categorical, *self.words_])
        return numeric.to_numpy(dtype=np.float64), frame[categorical].to_numpy(dtype=object)
