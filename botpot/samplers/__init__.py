"""Optuna samplers for mixed categorical and numeric search spaces, usable in any Optuna study.

>>> import optuna
>>> def objective(trial):
...     shift = {"left": -1, "right": 1}[trial.suggest_categorical("side", ["left", "right"])]
...     return (trial.suggest_float("x", 0, 2) - shift) ** 2
>>> study = optuna.create_study(sampler=GPSampler(seed=0))
>>> study.optimize(objective, n_trials=20)
>>> study.best_params["side"], round(study.best_params["x"], 1)
('right', 1.0)
"""

from botpot.samplers.bandit_bo import BanditBOSampler
from botpot.samplers.casmopolitan import CasmopolitanSampler
from botpot.samplers.cocabo import CoCaBOSampler
from botpot.samplers.gp_sampler import GPSampler

__all__ = ["BanditBOSampler", "CasmopolitanSampler", "CoCaBOSampler", "GPSampler"]
