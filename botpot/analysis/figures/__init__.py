"""Figures of experiment results.

Each function returns a new matplotlib `Figure` and does not use pyplot. If the results lack the
data for a figure, it raises `NothingToDrawError` with the reason. Numbered figures are those of
Kenny et al. (GECCO 2023). Loss axes are labelled with the metric's values, in its own sign.
"""

from botpot.analysis.figures.comparison import critical_difference, final_losses
from botpot.analysis.figures.convergence import convergence, generalisation, steps
from botpot.analysis.figures.effort import failures, time_spent
from botpot.analysis.figures.front import front
from botpot.analysis.figures.model import calibration, confusion, importances, residuals
from botpot.analysis.figures.pipeline import pipeline
from botpot.analysis.figures.schedule import schedule
from botpot.analysis.figures.structures import distributions, diversity, pareto, top_structures
from botpot.analysis.figures.style import NothingToDrawError

__all__ = [
    "NothingToDrawError",
    "calibration",
    "confusion",
    "convergence",
    "critical_difference",
    "distributions",
    "diversity",
    "failures",
    "final_losses",
    "front",
    "generalisation",
    "importances",
    "pareto",
    "pipeline",
    "residuals",
    "schedule",
    "steps",
    "time_spent",
    "top_structures",
]
