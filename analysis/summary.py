"""Print each method's run states and losses, and write them to DIR/report/summary.txt.

Usage: python analysis/summary.py DIR
"""

import sys
from pathlib import Path

from botpot.analysis import load

directory = Path(sys.argv[1])
runs = load(directory).runs
keys = ["dataset", "method"]
grouped_losses = runs[runs.state == "finished"].groupby(keys)[["cv_loss", "test_loss"]]
losses = grouped_losses.agg(["min", "median", "max"])
losses.columns = [" ".join(column) for column in losses.columns]
text = runs.groupby(keys).state.value_counts().unstack(fill_value=0).join(losses).to_string()

(directory / "report").mkdir(exist_ok=True)
(directory / "report" / "summary.txt").write_text(text + "\n")
print(text)
