"""A preprocessor with fixed output positions, so that operators can select columns by name."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

from botpot.data.columns import ColumnFormats, convert_dates_to_days, convert_features, select_names
from botpot.data.options import ColumnType


class Aligned(TransformerMixin, BaseEstimator):
    """A preprocessor that maps each input column to the same output columns on every fold.

    A number, or a date in days since 1970, is one column that is imputed with the median. A
    categorical or text column gives an indicator for each of its most frequent categories. If a
    fold has too few categories, the remaining output columns are zero.

    Parameters
    ----------
    kinds
        The type of each input column, by name and in input order.
    widths
        The number of output columns for each used input column, in output order.
    forms
        The format of each column that was parsed from strings during training.

    Attributes
    ----------
    levels_
        For each categorical or text column, the categories that have an indicator.
    medians_
        The median of each numeric or date column.
    """

    def __init__(
        self,
        kinds: Mapping[str, ColumnType],
        widths: Mapping[str, int],
        forms: ColumnFormats | None = None,
    ) -> None:
        self.kinds = kinds
        self.widths = widths
        self.forms = forms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the medians and most frequent categories of `X`. `y` is ignored."""
        frame = self._convert_input(X)
        categorical = select_names(self.kinds, "category", "text")
        self.levels_ = {
            name: frame[name].value_counts().index[: self.widths[name]].tolist()
            for name in categorical
        }
        self.medians_ = frame.drop(columns=categorical).median().fillna(0).to_dict()
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return `X` encoded as a matrix with `sum(widths.values())` columns."""
        frame, offset = self._convert_input(X), 0
        matrix = np.zeros((len(frame), sum(self.widths.values())), order="F")
        for name, width in self.widths.items():
            if name in self.medians_:
                matrix[:, offset] = frame[name].fillna(self.medians_[name])
            for index, category in enumerate(self.levels_.get(name, ()), offset):
                matrix[:, index] = frame[name] == category
            offset += width
        return matrix

    def format_terms(self) -> list[str]:
        """Return a formula term for each output column, such as `(town == 'Bath')`."""
        terms = []
        for name, width in self.widths.items():
            symbol = name if name.isidentifier() else f"`{name}`"
            if name in self.levels_:
                indicators = [f"({symbol} == {category!r})" for category in self.levels_[name]]
                terms += indicators + ["0"] * (width - len(indicators))
            else:
                terms.append(f"days({symbol})" if self.kinds[name] == "date" else symbol)
        return terms

    def _convert_input(self, X: Any) -> pd.DataFrame:
        return convert_dates_to_days(convert_features(X, self.kinds, self.forms), self.kinds)
