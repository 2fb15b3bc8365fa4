"""Print the tables of Kenny et al. for an experiment, and save their figures as PDF files.

Usage: python analysis/paper.py DIR OUTPUT_DIR
"""

import sys
from pathlib import Path

from botpot.analysis import budgets, figures, load, statistics, structures, tables

results, output_directory = load(sys.argv[1]), Path(sys.argv[2])
comparisons = statistics.compare(budgets.losses(results), structures.baseline_of(results))
for title, table in {
    "Tables 2 and 5": tables.results_table(results),
    "Wins, ties and losses": statistics.tally(comparisons),
    "Table 3": tables.median_run_table(results),
    "Table 4": tables.structure_table(results),
}.items():
    print(f"{title}\n{table.to_string()}\n")

output_directory.mkdir(parents=True, exist_ok=True)
figure_functions = {
    1: figures.distributions,
    2: figures.steps,
    4: figures.top_structures,
    5: figures.diversity,
}
for index, dataset_name in enumerate(results.datasets, 1):
    for number, draw_figure in figure_functions.items():
        try:
            draw_figure(results, dataset_name).savefig(
                output_directory / f"figure-{number}-dataset-{index}.pdf"
            )
        except figures.NothingToDrawError as reason:
            print(f"No Figure {number} for {dataset_name}: {reason}.")
