"""The iterative learners of the `default` space. Saved models import this package."""
