"""Experiment settings: parsing, defaults, and the compatibility check for resuming."""
