"""The layout of an experiment directory, and the files that are stored in it."""
