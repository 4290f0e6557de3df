"""The network learner: train with many directions, and repeatedly prune the least important one.

Shrinkage is implemented as noise added to the standardized columns at every step. For a linear link this is ridge
regression, and for normal classes it is discriminant analysis with a shrunk covariance.
"""

from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from ..._kernels.network import BATCH_SIZE, allocate_float32
from ..._kernels.training import Schedule, TrainingData, train_network
from ..._parallel import map_parallel, raise_if_cancelled
from ..._prediction.network import (
    INITIAL_SLOPE,
    NetworkLink,
    pad_layer_width,
    shuffle_into_batches,
    stack_batches,
    to_padded_float32,
)
from ..._typing import Float32Array, FloatArray, IntArray
from ..columns import CHUNK_ROW_COUNT, compute_stable_signs
from ..models import Model, TrainingSet, compute_principal_directions
from ..ridge import compute_ridge_statistics
from ..selection_rule import MIN_RELATIVE_GAIN, compute_effective_sample_size
from ..targets import Targets

HIDDEN_SIZE = 32  # number of units in each hidden layer
INITIAL_DIMENSION = 15  # number of directions before pruning; more random ones find more interactions
LEARNING_RATE = 0.025  # of the directions and of the network weights
OUTPUT_RATE_EXPONENT = 0.25  # the rate falls with more outputs than units, because many small classes overfit sooner
WEIGHT_DECAY = 0.07  # prior precision of the hidden weights per response output, because all outputs share them
LINEAR_WEIGHT_DECAY = 2.0  # prior precision of the weights of the linear skip connection
STEP_COUNT_FACTOR = 7  # training on n rows has this many steps times n**(2/3)
RETRAINING_STEP_COUNT = 550  # after pruning; multiplied by the square root of the pruned importance
FULL_RATE_STEP_COUNT = 50  # a shorter training has a proportionally lower learning rate
NEGLIGIBLE_IMPORTANCE = 0.001  # axes with less in total are pruned together
INITIAL_DIRECTION_NORM = 0.5  # norm of a random initial direction; larger ones decay too slowly in training
PROBE_BATCH_COUNT = 16  # maximum number of batches on which the importance of the axes is estimated


@cache
def _get_noise_pool(size: int) -> Float32Array:
    """Return a cached, fixed array of `size` standard normal values."""
    return np.random.default_rng(0).standard_normal(size, np.float32)


def initialize_network(k: int, targets: Targets, means: FloatArray) -> NetworkLink:
    """Return an untrained network with `k` inputs that predicts the output `means`."""
    rng = np.random.default_rng(0)
    width = pad_layer_width(k + 1)
    output_width = pad_layer_width(targets.width)
    first = to_padded_float32(INITIAL_SLOPE * rng.normal(size=(k, HIDDEN_SIZE)) / k**0.5, width, HIDDEN_SIZE)
    second = to_padded_float32(
        rng.normal(size=(HIDDEN_SIZE - 1, HIDDEN_SIZE)) / HIDDEN_SIZE**0.5, HIDDEN_SIZE, HIDDEN_SIZE
    )
    first[-1] = rng.normal(size=HIDDEN_SIZE)
    last = allocate_float32(HIDDEN_SIZE, output_width)
    for start, stop in targets.softmax_ranges:
        last[-1, start:stop] = np.log(means[start:stop] + 1e-3 / (stop - start))
    return NetworkLink(
        first=first,
        second=second,
        last=last,
        linear=allocate_float32(width, output_width),
        softmax_ranges=targets.softmax_ranges,
        output_count=targets.width,
        low=np.full(k, -np.inf),
        high=np.full(k, np.inf),
        hazard=targets.hazard,
    )


class _TrainingState(NamedTuple):
    """The directions and the network that are trained together."""

    directions: FloatArray  # as coefficients of z
    network: NetworkLink


class _Trainer:
    """Trains networks in coordinates z that are whitened including the noise, so that all axes learn equally fast."""

    def __init__(self, training: TrainingSet, ridge: float | None = None) -> None:
        """Whiten `training`. If `ridge` is given, it overrides the estimated penalty and the requested shrinkage."""
        variances, axes = training.components
        weights = training.normalized_weights
        self.training = training
        self.n = compute_effective_sample_size(weights)
        self.means, covariances, self.ridge = compute_ridge_statistics(training)
        requested_shrinkage = training.shrinkage
        self.needs_extra_shrinkage = False
        if ridge is not None:
            self.ridge = ridge
        elif requested_shrinkage is not None and requested_shrinkage > self.ridge / (1 + self.ridge):
            self.needs_extra_shrinkage = True
        elif requested_shrinkage is not None:
            self.ridge = requested_shrinkage / (1 - requested_shrinkage)
        self.scales = 1 / np.sqrt(variances + self.ridge)
        self.whitener = axes * self.scales
        self.whitened_covariances = covariances * self.scales[:, None]

        order, self.weights = shuffle_into_batches(weights)
        self.z = self._whiten_rows(training.row_indices[order])
        self.outputs = stack_batches(training.outputs[order])
        self.step_count = STEP_COUNT_FACTOR * len(weights) ** (2 / 3)

    def _whiten_rows(self, row_indices: IntArray) -> Float32Array:
        """Return the whitened rows `row_indices` as padded batches, of shape (batches, width, `BATCH_SIZE`)."""
        r = self.whitener.shape[1]
        batches = row_indices.reshape(-1, BATCH_SIZE)
        z = allocate_float32(len(batches) * pad_layer_width(r), BATCH_SIZE).reshape(len(batches), -1, BATCH_SIZE)
        chunk_size = CHUNK_ROW_COUNT // BATCH_SIZE

        def whiten_chunk(start: int) -> None:
            """Write the chunk of z that begins at batch `start`."""
            rows = self.training.columns.take_rows(batches[start : start + chunk_size].ravel())
            z[start : start + chunk_size, :r] = (rows @ self.whitener).reshape(-1, BATCH_SIZE, r).mT

        map_parallel(whiten_chunk, range(0, len(batches), chunk_size), self.training.threads)
        return z

    def _project_rows(self, directions: FloatArray, batch_count: int | None = None) -> FloatArray:
        """Return the reduced predictors along `directions` for the first `batch_count` batches, by default all."""
        u = directions.T.astype(np.float32) @ self.z[:batch_count, : len(directions)]
        return u.mT.reshape(-1, directions.shape[1]).astype(np.float64)

    def whiten_directions(self, directions: FloatArray) -> FloatArray:
        """Convert `directions` from coefficients of the columns to coefficients of z."""
        return self.training.components.axes.T @ directions / self.scales[:, None]

    def initialize_state(self, k: int) -> _TrainingState:
        """Return an untrained state with `k` directions: those of ridge regression, then small random ones."""
        targets = self.training.targets
        variances = self.training.components.variances
        leading_count = targets.is_response_output.sum() - len(targets.softmax_ranges)
        leading = np.linalg.svd(self.whitened_covariances, full_matrices=False).U[:, :leading_count]
        random_directions = np.random.default_rng(0).normal(size=(len(variances), k)) * np.sqrt(variances)[:, None]
        blocks = [
            leading * compute_stable_signs(leading),
            INITIAL_DIRECTION_NORM * random_directions / np.linalg.norm(random_directions, axis=0),
        ]
        return _TrainingState(np.concatenate(blocks, axis=1)[:, :k], initialize_network(k, targets, self.means))

    def train(self, state: _TrainingState, step_count: float, updates_directions: bool = True) -> _TrainingState:
        """Train `state` for `step_count` steps. A short training must not undo the previous one, so it is slower."""
        raise_if_cancelled()
        r, k = state.directions.shape
        layers = state.network.copy_layers()
        width = self.z.shape[1]
        noise_sd = np.zeros(width, np.float32)
        noise_sd[:r] = self.scales * np.sqrt(self.ridge)
        training_data = TrainingData(
            z=self.z.reshape(-1, BATCH_SIZE),
            targets=self.outputs,
            weights=self.weights,
            softmax_ranges=state.network.softmax_ranges,
            noise_sd=noise_sd,
            noise_pool=_get_noise_pool(BATCH_SIZE << max(width.bit_length() + 1, 9)),
            hazard_table=hazard.to_kernel_table() if (hazard := state.network.hazard) else allocate_float32(0, 0),
        )
        targets = self.training.targets
        hidden_decay = WEIGHT_DECAY * (hazard.term_count if hazard else int(targets.is_response_output.sum()))
        rate = LEARNING_RATE * min(step_count / FULL_RATE_STEP_COUNT, 1)
        rate *= min(HIDDEN_SIZE / targets.width, 1) ** OUTPUT_RATE_EXPONENT
        schedule = Schedule(
            step_count=ceil(step_count),
            learning_rate=rate,
            direction_learning_rate=rate if updates_directions else 0.0,
            weight_decays=np.array([hidden_decay, hidden_decay, hidden_decay, LINEAR_WEIGHT_DECAY]) / self.n,
            seed=k,
        )
        padded_directions = to_padded_float32(state.directions, width, len(layers.first))
        train_network(padded_directions, k, layers, training_data, schedule)
        return _TrainingState(padded_directions[:r, :k].astype(np.float64), state.network._replace(**layers._asdict()))

    def prune_directions(self, state: _TrainingState, min_count: int) -> tuple[_TrainingState, float]:
        """Remove the least important axis from `state`, and retrain for longer the more important it was.

        If several axes are negligible, remove all but one of them, while keeping `min_count` axes. Return the new
        state, and the importance that was removed.
        """
        u = self._project_rows(state.directions, PROBE_BATCH_COUNT)
        weights = self.weights[:PROBE_BATCH_COUNT].astype(np.float64).ravel()
        expected_hessian = state.network.compute_expected_hessian(u, weights)
        transform, importances = compute_principal_directions(u.T * (weights / weights.sum()) @ u, expected_hessian)
        transform *= compute_stable_signs(state.directions @ transform)
        remainders = importances[::-1].cumsum()[::-1]
        count = min(max(int((remainders >= NEGLIGIBLE_IMPORTANCE).sum()) + 1, min_count), len(importances) - 1)
        pruned = _TrainingState(
            state.directions @ transform[:, :count], state.network.transform_inputs(np.linalg.inv(transform)[:count])
        )
        return self.train(pruned, RETRAINING_STEP_COUNT * remainders[count] ** 0.5), float(remainders[count])

    def fit_link(self, directions: FloatArray) -> _TrainingState:
        """Train a new network on fixed `directions`."""
        directions = directions / (self._project_rows(directions).std(axis=0) + 1e-12)
        network = initialize_network(directions.shape[1], self.training.targets, self.means)
        return self.train(_TrainingState(directions, network), self.step_count, updates_directions=False)

    def make_model(self, state: _TrainingState) -> Model:
        """Convert `state` to a model of the columns, applying any shrinkage that the training noise did not."""
        if self.needs_extra_shrinkage and (requested_shrinkage := self.training.shrinkage):
            # That much noise would mask the signal, so the remaining shrinkage is applied to the trained directions.
            variances = self.training.components.variances
            factors = (variances + self.ridge) / ((1 - requested_shrinkage) * variances + requested_shrinkage)
            state = self.fit_link(state.directions * factors[:, None])
        return Model(self.whitener @ state.directions, state.network, self.ridge)


def fit_path(training: TrainingSet, dimension: int | None) -> list[Model]:
    """Train a network with at least `dimension` directions if the rank allows, and prune it down to one."""
    trainer = _Trainer(training)
    width = pad_layer_width(INITIAL_DIMENSION)  # of the inputs, which include a constant
    initial_dimension = (2 * width if training.targets.is_response_output.sum() > 2 * width else width) - 1
    k = min(max(initial_dimension, dimension or 0), training.components.rank)
    state = trainer.train(trainer.initialize_state(k), trainer.step_count)
    models = [trainer.make_model(state)]
    # Censored y has no polynomial search to reject the small gains of trailing directions that are barely used.
    is_spurious = training.targets.hazard is not None
    while models[0].dimension > 1:
        state, importance = trainer.prune_directions(state, dimension or 1)
        is_spurious &= importance < MIN_RELATIVE_GAIN and state.directions.shape[1] >= (dimension or 1)
        models[0] = models[0]._replace(is_eligible=not is_spurious)
        model = trainer.make_model(state)
        models = [model, *models] if models[0].dimension == model.dimension + 1 else [model]
    return models


def refit_model(training: TrainingSet, model: Model) -> Model:
    """Fine-tune the directions and the network of `model` on `training`."""
    assert isinstance(model.link, NetworkLink)
    trainer = _Trainer(training)
    state = _TrainingState(trainer.whiten_directions(model.directions), model.link)
    model = trainer.make_model(trainer.train(state, trainer.step_count))
    assert isinstance(model.link, NetworkLink)
    return model._replace(link=model.link.attach_input_bounds(training.columns.values @ model.directions))


def fit_network_link(training: TrainingSet, directions: FloatArray, ridge: float = 0.0) -> Model:
    """Return a model with a new network trained on fixed `directions`."""
    trainer = _Trainer(training, ridge)
    return trainer.make_model(trainer.fit_link(trainer.whiten_directions(directions)))
