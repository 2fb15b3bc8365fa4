"""Print the methods' mean ranks at each fifth of the budget, to show how the ranking depends on it.

Usage: python analysis/budget_cuts.py DIR [DIR ...]
"""

import sys

import pandas as pd

from botpot.analysis import budgets, load, statistics

results = load(*sys.argv[1:])
for loss in ("cv_loss", "test_loss"):
    columns = {}
    for cutoff in ("20%", "40%", "60%", "80%", "100%"):
        ranking = statistics.rank(budgets.losses(results, loss, cutoff))
        columns[cutoff] = {
            **ranking.mean_ranks,
            "(Friedman p)": ranking.p,
            "(blocks)": ranking.blocks,
        }
    print(f"{loss}\n{pd.DataFrame(columns).round(3).to_string()}\n")
