"""Find a scikit-learn pipeline for a dataset by evolution and Bayesian optimisation."""

# The import is lazy, so that the CLI and saved models load only the modules that they need.
lazy from botpot.estimators import BOTPOTClassifier, BOTPOTRegressor

__all__ = ["BOTPOTClassifier", "BOTPOTRegressor"]
