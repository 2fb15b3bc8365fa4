"""Selecting ensemble weights and decision thresholds from out-of-fold predictions."""
