"""Search methods, which choose the next pipelines to evaluate from the history of a run."""
