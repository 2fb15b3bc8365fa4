"""Vectorization of a free-text column into a few dense features."""

from typing import Self

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.utils.extmath import randomized_svd

MAX_VOCABULARY_SIZE = 10_000
MAX_TOPICS = 12
MAX_TARGET_COLUMNS = 20
"""With more classes than this, only the most frequent ones get a ridge prediction."""
MIN_RIDGE_ROWS = 20


class Words:
    """A text vectorizer that outputs the log length, topic scores and ridge predictions.

    The topics are the leading right singular vectors of the TF-IDF matrix (latent semantic
    analysis). The ridge regression on that matrix is included only if targets are supplied.

    Attributes
    ----------
    words_
        The fitted TF-IDF vectorizer. If it is None, the only output is the log length.
    axes_, offsets_
        The affine map `tfidf @ axes_ + offsets_` to the topic scores and ridge predictions.
    """

    def fit_transform(self, text: pd.Series, targets: np.ndarray | None) -> np.ndarray:
        """Fit to `text` and return its features, with out-of-fold ridge predictions.

        `targets` is a matrix from `build_target_matrix`, or None to omit the ridge regression.
        """
        self.words_: TfidfVectorizer | None = TfidfVectorizer(
            min_df=2, max_features=MAX_VOCABULARY_SIZE, sublinear_tf=True, token_pattern=r"\w+"
        )
        try:
            tfidf = self.words_.fit_transform(text.tolist())
        except ValueError:  # No word occurs in two rows, so the vocabulary is empty.
            self.words_ = None
            return self.transform(text)
        topics = randomized_svd(tfidf, min(MAX_TOPICS, *tfidf.shape), n_iter=3, random_state=0)[2]
        self.axes_, self.offsets_ = topics.T.astype(np.float32), np.zeros(len(topics))
        columns = [_compute_log_length(text), tfidf @ self.axes_]
        if targets is not None and len(text) >= MIN_RIDGE_ROWS:
            ridge, fold_id = Ridge(2.0, solver="lsqr"), np.arange(len(text)) % 5
            folds = [(np.flatnonzero(fold_id != i), np.flatnonzero(fold_id == i)) for i in range(5)]
            columns.append(cross_val_predict(ridge, tfidf, targets, cv=folds))
            coefficients = np.atleast_2d(ridge.fit(tfidf, targets).coef_)
            self.axes_ = np.column_stack([self.axes_, coefficients.T.astype(np.float32)])
            self.offsets_ = np.append(self.offsets_, ridge.intercept_)
        return np.column_stack(columns)

    def fit(self, text: pd.Series) -> Self:
        """Fit the vocabulary and topics, without the ridge regression."""
        self.fit_transform(text, None)
        return self

    def transform(self, text: pd.Series) -> np.ndarray:
        """Return the features of `text`, vectorizing each distinct value once."""
        if self.words_ is None:
            return _compute_log_length(text)[:, None]
        codes, uniques = text.factorize()
        scores = self.words_.transform(uniques.tolist()) @ self.axes_ + self.offsets_
        return np.column_stack([_compute_log_length(text), scores[codes]])


def build_target_matrix(y: np.ndarray, *, is_classification: bool) -> np.ndarray:
    """Return `y` as one column or, for classification, indicators of its most frequent classes."""
    if not is_classification:
        return y[:, None]
    labels, counts = np.unique(y, return_counts=True)
    column_count = 1 if len(labels) == 2 else MAX_TARGET_COLUMNS
    top_indices = np.argsort(-counts, kind="stable")[:column_count]
    return (y[:, None] == labels[top_indices]).astype(np.float64)


def _compute_log_length(text: pd.Series) -> np.ndarray:
    return np.log1p(text.str.len().to_numpy(dtype=np.float64))
