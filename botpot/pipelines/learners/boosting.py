"""LightGBM as an iterative learner."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import lightgbm
import numpy as np

from botpot.pipelines.learners.scheduled import ScheduledEstimator

# Histograms are built row-wise only if the row count and `feature_fraction` both exceed these.
_MAX_COLUMN_WISE_ROWS = 2000
_MAX_COLUMN_WISE_FRACTION = 0.45


@dataclass
class _Trees:
    """A serialised booster. It is parsed on first use, since most are stored but never used."""

    text: str
    """The booster in LightGBM's text format."""
    earlier: tuple[_Trees, ...] = ()
    """The boosters of the earlier phases, whose raw scores are added to this one's."""

    @cached_property
    def booster(self) -> lightgbm.Booster:
        return lightgbm.Booster(model_str=self.text)

    def __getstate__(self) -> dict[str, Any]:
        return {"text": self.text, "earlier": self.earlier}


class LightGBM(ScheduledEstimator):
    """Gradient-boosted trees. A round is one boosting iteration.

    LightGBM cannot serialise a booster's random state, so each phase of a schedule trains a new
    booster, starting from the raw scores of the earlier ones.

    Parameters
    ----------
    target, rounds, random_state
        See `IterativeEstimator`. ``target="poisson"`` uses the Tweedie objective with power 1.2.
    learning_rate, num_leaves, min_data_in_leaf, feature_fraction, bagging_fraction
        The LightGBM parameters of the same names.
    lambda_l2, max_bin, extra_trees
        The LightGBM parameters of the same names.
    schedule
        See `ScheduledEstimator`.
    """

    INITIAL_ROUNDS, MAX_ROUNDS, INTERVAL_ROUNDS = 8, 8000, 20
    SCHEDULABLE_PARAMETERS = (
        "learning_rate",
        "num_leaves",
        "min_data_in_leaf",
        "feature_fraction",
        "bagging_fraction",
        "lambda_l2",
        "extra_trees",
    )

    def __init__(
        self,
        *,
        target: str = "plain",
        rounds: int = 100,
        learning_rate: float = 0.1,
        num_leaves: int = 31,
        min_data_in_leaf: int = 20,
        feature_fraction: float = 1.0,
        bagging_fraction: float = 1.0,
        lambda_l2: float = 0.0,
        max_bin: int = 255,
        extra_trees: bool = False,
        schedule: str = "[]",
        random_state: int | None = None,
    ) -> None:
        self.target = target
        self.rounds = rounds
        self.learning_rate = learning_rate
        self.num_leaves = num_leaves
        self.min_data_in_leaf = min_data_in_leaf
        self.feature_fraction = feature_fraction
        self.bagging_fraction = bagging_fraction
        self.lambda_l2 = lambda_l2
        self.max_bin = max_bin
        self.extra_trees = extra_trees
        self.schedule = schedule
        self.random_state = random_state

    def _init_training(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        self._training = SimpleNamespace(
            X=X,
            y=y,
            weights=weights,
            booster=None,
            earlier=(),  # The `_Trees` of the finished phases.
            scores=None,  # Their raw scores for `X`.
            states={},  # (booster, its iteration count, earlier) by total number of rounds.
            scored_iterations=0,  # The iterations of `booster` that `total` includes.
            total=0.0,  # The running sum of raw scores for `_X_validation`.
        )

    def _create_booster(self) -> lightgbm.Booster:
        training = self._training
        params = training.settings | self._get_objective() | {"max_bin": self.max_bin}
        seed = (self._seed + training.rounds) % 2**31
        params |= {"seed": seed, "bagging_freq": 1, "min_data_in_bin": 1}
        # By default, LightGBM times both histogram layouts and takes the faster. Their rounding
        # errors differ, so the result would not be reproducible.
        has_many_rows = len(training.y) > _MAX_COLUMN_WISE_ROWS
        is_row_wise = has_many_rows and params["feature_fraction"] > _MAX_COLUMN_WISE_FRACTION
        layout = "force_row_wise" if is_row_wise else "force_col_wise"
        params |= {layout: True, "deterministic": True, "num_threads": 1, "verbosity": -1}
        params |= {"feature_pre_filter": False, "bin_construct_sample_cnt": 50_000}
        X, y, weights = training.X, training.y, training.weights
        dataset = lightgbm.Dataset(X, y, weight=weights, init_score=training.scores, params=params)
        return lightgbm.Booster(params, dataset)

    def _get_objective(self) -> dict[str, Any]:
        if self.target == "poisson":
            return {"objective": "tweedie", "tweedie_variance_power": 1.2}
        if self.target != "classes":
            return {"objective": "l2"}
        if len(self.classes_) > 2:
            return {"objective": "multiclass", "num_class": len(self.classes_)}
        return {"objective": "binary"}

    def _train_phase(self, rounds: int) -> None:
        training = self._training
        if rounds > training.rounds:
            booster = training.booster = training.booster or self._create_booster()
            for _ in range(rounds - training.rounds):
                booster.update()
            # A round that finds no useful split adds no tree, so the iteration count is stored.
            training.states[rounds] = (booster, booster.current_iteration(), training.earlier)
            training.rounds = rounds

    def _begin_phase(self) -> None:
        training = self._training
        if training.booster:
            if self._X_validation is not None:
                # This adds the booster's remaining iterations to `total` before it is replaced.
                self._predict_validation_raw(training.rounds)
            scores = training.booster.predict(training.X, raw_score=True, num_threads=1)
            training.scores = scores if training.scores is None else training.scores + scores
            training.earlier += (_Trees(self._get_state(training.rounds).text),)
            training.booster.free_dataset()
            training.booster, training.scored_iterations = None, 0

    def _collect_checkpoint_state(self) -> dict[str, Any]:
        self._begin_phase()
        return {name: getattr(self._training, name) for name in ("earlier", "scores", "total")}

    def _get_state(self, rounds: int) -> _Trees:
        booster, iteration_count, earlier = self._training.states[rounds]
        return _Trees(booster.model_to_string(iteration_count), earlier)

    def _predict_raw(self, state: _Trees, X: np.ndarray) -> np.ndarray:
        boosters = (trees.booster for trees in (*state.earlier, state))
        return self._to_matrix(sum(b.predict(X, raw_score=True, num_threads=1) for b in boosters))

    def get_complexity(self) -> int:
        return sum(count_tree_nodes(trees.booster) for trees in (*self.state_.earlier, self.state_))

    def _predict_validation_raw(self, rounds: int) -> np.ndarray:
        training = self._training
        booster, iteration_count, _ = training.states[rounds]
        if not training.scored_iterations:
            self._X_validation = np.ascontiguousarray(self._X_validation)
        if new_iterations := iteration_count - training.scored_iterations:
            training.total += booster.predict(
                self._X_validation, training.scored_iterations, new_iterations, raw_score=True
            )
            training.scored_iterations += new_iterations
        return self._to_matrix(training.total)

    def _to_matrix(self, scores: Any) -> np.ndarray:
        """Return raw `scores` in two dimensions. Binary log-odds ``s`` become logits ``(0, s)``."""
        if scores.ndim == 2:
            return scores
        return np.column_stack([0 * scores, scores] if self.target == "classes" else [scores])


def count_tree_nodes(booster: lightgbm.Booster) -> int:
    """Return the number of splits and leaves in all the trees of `booster`."""
    return sum(2 * tree["num_leaves"] - 1 for tree in booster.dump_model()["tree_info"])
