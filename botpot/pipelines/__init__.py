"""Pipeline graphs, their operators and search spaces, and the estimators built from them."""
