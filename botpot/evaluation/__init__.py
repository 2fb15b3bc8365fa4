"""Cross-validation of pipelines, with caching, pruning and early stopping to reduce fitting."""
