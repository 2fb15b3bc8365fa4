"""A multi-layer perceptron for tabular data, in NumPy.

It adds what scikit-learn's lacks for tabular data: soft-clipped inputs with a learnt scale for each
column, a piecewise-linear encoding of numeric columns, dropout, and weight averaging. Averaging
replaces learning-rate decay, so training can stop after any round.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.special import softmax

from botpot.pipelines.arrays import map_batches, split_batches
from botpot.pipelines.features import Ramps, Squash
from botpot.pipelines.learners.scheduled import ScheduledEstimator

MAX_CACHED_ELEMENTS = 60_000_000
"""The largest encoded training matrix to keep in memory. A larger one is encoded batch by batch."""
_SCALE_LEARNING_RATE_FACTOR = 6
_CHUNK_ROWS = 4096
_DROPOUT_OFFSETS = 1024


class _Weights:
    """The network's parameters, as views of one vector that the optimiser updates in one pass.

    Parameters
    ----------
    sizes
        The number of units in each layer, from the encoded input to the output.
    columns
        The number of input columns before encoding. Each has one of the `scales`.
    flat
        The vector to view. By default, it is a new vector of zeros.
    """

    def __init__(self, sizes: list[int], columns: int, flat: np.ndarray | None = None) -> None:
        shapes = [*pairwise(sizes), *((size,) for size in sizes[1:]), (columns,)]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        self.flat = np.zeros(ends[-1], np.float32) if flat is None else flat
        views = [v.reshape(s) for v, s in zip(np.split(self.flat, ends[:-1]), shapes, strict=True)]
        n_layers = len(sizes) - 1
        self.matrices, self.biases, self.scales = views[:n_layers], views[n_layers:-1], views[-1]
        self.decayed = self.flat[: ends[n_layers - 1]]  # Weight decay applies only to the matrices.
        self._sizes = sizes

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild the views from `flat`, since pickle would restore them as independent copies."""
        return _Weights, (self._sizes, len(self.scales), self.flat)


@dataclass(frozen=True)
class _Averaged:
    """The fitted state: the running average of `_Weights.flat`."""

    flat: np.ndarray


class Network(ScheduledEstimator):
    """A multi-layer perceptron with SiLU activations. A round is one AdamW step on one batch.

    Parameters
    ----------
    target, rounds, random_state
        See `IterativeEstimator`.
    width
        The number of units in each hidden layer.
    depth
        The number of hidden layers.
    learning_rate
        The step size, which is reached after a linear warm-up of 20 rounds.
    weight_decay
        The decoupled weight decay of the layers' matrices.
    dropout
        The probability of dropping a hidden unit during training.
    bins
        The number of piecewise-linear features to add per numeric column. See `Ramps`.
    schedule
        See `ScheduledEstimator`.

    Attributes
    ----------
    squash_, ramps_
        The fitted input encoders, whose outputs are concatenated.
    owners_
        The index of the input column from which each encoded column derives.
    sizes_
        The number of units in each layer, from the encoded input to the output.
    """

    INITIAL_ROUNDS, MAX_ROUNDS = 20, 200_000
    WARM_UP_ROUNDS, MAX_CHECKS_WITHOUT_IMPROVEMENT, INTERVAL_ROUNDS = 80, 4, 100
    SCHEDULABLE_PARAMETERS = ("learning_rate", "weight_decay", "dropout")

    def __init__(
        self,
        *,
        target: str = "plain",
        rounds: int = 1000,
        width: int = 128,
        depth: int = 2,
        learning_rate: float = 0.003,
        weight_decay: float = 0.01,
        dropout: float = 0.0,
        bins: int = 0,
        schedule: str = "[]",
        random_state: int | None = None,
    ) -> None:
        self.target = target
        self.rounds = rounds
        self.width = width
        self.depth = depth
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.dropout = dropout
        self.bins = bins
        self.schedule = schedule
        self.random_state = random_state

    def _init_training(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        rng = np.random.default_rng(self._seed)
        self.squash_ = Squash().fit(X)
        self.ramps_ = Ramps(self.bins).fit(X)
        self.owners_ = np.concatenate([np.arange(X.shape[1]), self.ramps_.columns_])
        output_count = len(self.classes_) if self.target == "classes" else 1
        self.sizes_ = [len(self.owners_), *[self.width] * self.depth, output_count]
        params, gradient = (_Weights(self.sizes_, X.shape[1]) for _ in range(2))
        for matrix in params.matrices[:-1]:
            matrix[:] = rng.normal(size=matrix.shape) / np.sqrt(len(matrix))
        params.scales[:] = 1
        if self.target == "classes":
            params.biases[-1][:] = np.log(np.bincount(y) / len(y))
        batch_size = min(len(X), int(np.clip(2 * np.sqrt(len(X)), 32, 512)))
        # Each dropout mask is a slice of this matrix at a random offset, which avoids new draws.
        dropout_noise = rng.random((batch_size + _DROPOUT_OFFSETS, self.width), np.float32)
        Y = np.eye(output_count, dtype=np.float32)[y] if output_count > 1 else y[:, None]
        self._training = SimpleNamespace(
            X=X,
            X_encoded=self._encode_rows(X)
            if len(X) * self.sizes_[0] <= MAX_CACHED_ELEMENTS
            else None,
            y=Y.astype(np.float32, copy=False),
            sample_weight=weights,
            rng=rng,
            batch_size=batch_size,
            order=np.arange(0),  # The shuffled row indices that remain in this epoch.
            dropout_noise=dropout_noise,
            now=params,  # The current parameters, before averaging.
            gradient=gradient,
            moments=np.zeros((2, len(params.flat)), np.float32),
            average=params.flat.copy(),
            states={},
            X_validation_encoded=None,
        )

    def _encode_rows(self, X: np.ndarray) -> np.ndarray:
        encoded = np.empty((len(X), len(self.owners_)), np.float32)
        outputs = split_batches(encoded, _CHUNK_ROWS)
        for chunk, output in zip(split_batches(X, _CHUNK_ROWS), outputs, strict=True):
            output[:, : X.shape[1]] = self.squash_.transform(chunk)
            output[:, X.shape[1] :] = self.ramps_.encode_bins(chunk)
        return encoded

    def _begin_phase(self) -> None:
        training, dropout = self._training, self._training.settings["dropout"]
        training.masks = (training.dropout_noise >= dropout) / np.float32(1 - dropout)

    def _collect_checkpoint_state(self) -> dict[str, Any]:
        names = ("rng", "order", "now", "moments", "average")
        return {name: getattr(self._training, name) for name in names}

    def _train_phase(self, rounds: int) -> None:
        training = self._training
        while training.rounds < rounds:
            if len(training.order) < training.batch_size:
                training.order = training.rng.permutation(len(training.y))
            rows = training.order[: training.batch_size]
            training.order = training.order[training.batch_size :]
            cached = training.X_encoded
            inputs = self._encode_rows(training.X[rows]) if cached is None else cached[rows]
            training.rounds += 1
            self._compute_gradient(inputs, rows)
            self._update_weights()
        training.states[rounds] = _Averaged(training.average.copy())

    def _compute_gradient(self, inputs: np.ndarray, rows: np.ndarray) -> None:
        """Backpropagate the mean loss of one batch into `_training.gradient`.

        `rows` holds the batch's row indices, and `inputs` its encoded rows.
        """
        training = self._training
        params, gradient, y = training.now, training.gradient, training.y[rows]
        scales = params.scales[self.owners_, None]
        matrices = [params.matrices[0] * scales, *params.matrices[1:]]
        activations, derivatives = [inputs], []
        for matrix, bias in zip(matrices[:-1], params.biases, strict=False):
            output, sigmoid = _apply_silu(activations[-1] @ matrix + bias)
            derivative = sigmoid + output * (1 - sigmoid)
            if training.settings["dropout"]:
                mask = training.masks[training.rng.integers(_DROPOUT_OFFSETS) :][: len(y)]
                output *= mask
                derivative *= mask
            activations.append(output)
            derivatives.append(derivative)
        # For the squared, log and Poisson losses, the gradient in the raw output is prediction - y.
        error = activations[-1] @ matrices[-1] + params.biases[-1]
        if self.target == "classes":
            error = softmax(error, axis=1)
        elif self.target == "poisson":
            error = np.exp(np.minimum(error, np.float32(self.ceiling_)))
        error = (error - y) / np.float32(len(y))
        if training.sample_weight is not None:
            error *= training.sample_weight[rows, None]
        for layer in reversed(range(len(matrices))):
            np.matmul(activations[layer].T, error, out=gradient.matrices[layer])
            gradient.biases[layer][:] = error.sum(axis=0)
            if layer:
                error = np.dot(error, matrices[layer].T)
                error *= derivatives[layer - 1]
        # The first layer's matrix is params.matrices[0] * scales, so the product rule applies.
        scale_gradients = np.einsum("ij,ij->i", gradient.matrices[0], params.matrices[0])
        gradient.scales[:] = np.bincount(self.owners_, scale_gradients)
        gradient.matrices[0] *= scales

    def _update_weights(self) -> None:
        """Take an AdamW step with betas (0.9, 0.98), and update the running average.

        `_training.gradient` is overwritten, since its vector is the buffer for the step.
        """
        training, params, gradient = self._training, self._training.now, self._training.gradient
        (first_moment, second_moment), step = training.moments, gradient.flat
        # The offset keeps the moments of a zero gradient from decaying to subnormal numbers, on
        # which arithmetic is slow.
        step += 1e-12
        first_moment *= 0.9
        first_moment += step
        step *= step
        second_moment *= 0.98
        second_moment += step
        np.sqrt(second_moment, out=step)
        step += 1e-7
        np.divide(first_moment, step, out=step)
        rounds = training.rounds
        rate = training.settings["learning_rate"] * min(1.0, rounds / 20)
        # The moments omit Adam's factors of 1 - beta, which are applied with the bias correction.
        step *= rate * 0.1 / (1 - 0.9**rounds) * ((1 - 0.98**rounds) / 0.02) ** 0.5
        gradient.scales *= _SCALE_LEARNING_RATE_FACTOR  # This is a view of `step`.
        params.decayed *= 1 - rate * training.settings["weight_decay"]
        params.flat -= step
        # With a weight of 8 / (rounds + 7), the average covers about the last eighth of the rounds.
        np.subtract(params.flat, training.average, out=step)
        step *= 8 / (rounds + 7)
        training.average += step

    def _get_state(self, rounds: int) -> _Averaged:
        return self._training.states[rounds]

    def _predict_raw(self, state: _Averaged, X: np.ndarray) -> np.ndarray:
        run_forward_pass = partial(self._run_forward_pass, state)
        return map_batches(lambda chunk: run_forward_pass(self._encode_rows(chunk)), X, _CHUNK_ROWS)

    def get_complexity(self) -> int:
        return len(self.state_.flat)

    def _predict_validation_raw(self, rounds: int) -> np.ndarray:
        if self._training.X_validation_encoded is None:
            self._training.X_validation_encoded = self._encode_rows(self._X_validation)
        encoded, state = self._training.X_validation_encoded, self._get_state(rounds)
        return map_batches(partial(self._run_forward_pass, state), encoded, _CHUNK_ROWS)

    def _run_forward_pass(self, state: _Averaged, activations: np.ndarray) -> np.ndarray:
        """Return the raw output for the encoded rows in `activations`, without dropout."""
        params = _Weights(self.sizes_, self.squash_.n_features_in_, state.flat)
        matrices = [params.matrices[0] * params.scales[self.owners_, None], *params.matrices[1:]]
        for matrix, bias in zip(matrices[:-1], params.biases, strict=False):
            activations = _apply_silu(activations @ matrix + bias)[0]
        return activations @ matrices[-1] + params.biases[-1]


def _apply_silu(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite `x` with ``x * sigmoid(x)``, and return it together with the sigmoid."""
    sigmoid = np.tanh(0.5 * x)
    sigmoid *= 0.5
    sigmoid += 0.5
    x *= sigmoid
    return x, sigmoid
