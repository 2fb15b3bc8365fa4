"""A user's module: an estimator, a search space and a scorer, with the search that uses them."""

import sys

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from botpot import BOTPOTRegressor
from botpot.pipelines.operator import Choice, Operator, Range, integers
from botpot.pipelines.space import Nested, Space


class ScaledRidge(RegressorMixin, BaseEstimator):
    def __init__(self, scale=1.0):
        self.scale = scale

    def fit(self, X, y):
        self.ridge_ = Ridge().fit(X, y)
        return self

    def predict(self, X):
        return self.scale * self.ridge_.predict(X)


def score_median_error(model, X, y):
    return -float(np.median(np.abs(model.predict(X) - y)))


def build_space():
    scales = Range((0.9, 0.95, 1.0, 1.05))
    pca = Operator(PCA, {"n_components": integers(1, 3), "whiten": Choice((False, True))})
    reduction = Nested(name="Reduced", space=Space([pca], steps=[[Operator(StandardScaler)]]))
    return Space([Operator(ScaledRidge, {"scale": scales})], [reduction], max_size=3)


def run_search(output_directory, max_evaluations):
    X = pd.read_csv("rows.csv")
    y = X.pop("price")
    return BOTPOTRegressor(
        method="tpot-base",
        space=build_space(),
        scoring=score_median_error,
        population_size=4,
        max_evaluations=max_evaluations,
        cv=2,
        random_state=0,
        output_dir=output_directory,
    ).fit(X, y)


if __name__ == "__main__":
    run_search(sys.argv[1], int(sys.argv[2]))
