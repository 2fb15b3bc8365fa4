"""Experiment results as DataFrames, statistics, figures and an HTML report.

`load` reads one or more experiment directories into a `Results` object. Import the modules
`statistics`, `tables`, `figures` and `report` explicitly: this package does not import them,
because SciPy's statistical tests and matplotlib take about a second to load.
"""

from botpot.analysis.results import Results, load

__all__ = ["Results", "load"]
