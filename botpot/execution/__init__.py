"""Experiment initialization, and the workers that plan, evaluate and finalize runs."""
