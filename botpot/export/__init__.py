"""Predictions for the rows of a file, and export of a model as a pickle and a script."""
