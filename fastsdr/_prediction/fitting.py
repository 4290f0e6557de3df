"""Fit the conditional model of one response, and measure its error on rows that no stage of the fit has seen."""

from math import ceil

import numpy as np
from scipy.special import ndtr, ndtri

from .._kernels.conditional import KNOT_COUNT, Observations, train_conditional_network, write_features
from .._kernels.network import Layers, allocate_float32
from .._kernels.training import Schedule
from .._kernels.weights import compute_effective_n
from .._parallel import map_parallel, raise_if_cancelled
from .._typing import Float32Array, FloatArray
from .calibration import Fold, calibrate_network
from .censored_likelihood import CensoredLikelihood
from .conditional import ConditionalModel, ConditionalNetwork
from .likelihoods import ClassLikelihood, HeldOutLoss, IntervalLikelihood, Likelihood, ReducedRows
from .network import INITIAL_SLOPE, pad_layer_width, shuffle_into_batches, stack_batches, to_padded_float32

UNITS_PER_ROOT_DIMENSION = 22  # A hidden layer has this many units times the square root of the dimension.
STEPS_PER_ROOT_VALUE = 8.5  # The training has this many steps times the square root of the size of its arrays.
SMALL_SAMPLE_STEP_COUNT = 300  # A small sample may have this many steps, however many epochs that is.
LEARNING_RATE = 0.022  # For 1000 steps; it falls as the inverse square root of their number.
PRIOR_PRECISIONS = np.array([1.5, 0.5, 50.0, 4.0])  # Of the weights in each matrix of `Layers`, for one direction.


def _compute_knots(reduced: FloatArray) -> FloatArray:
    """Return the `knots` of `write_features`: quantiles of each column at equally spaced normal scores."""
    n, dimension = reduced.shape
    scores = np.linspace(-1, 1, KNOT_COUNT) * ndtri(1 - 1 / max(n, 3))
    indices = np.round(ndtr(scores) * n - 0.5).astype(np.int64).clip(0, n - 1)
    indices[[0, -1]] = 0, n - 1
    knots = np.zeros((dimension, 3, KNOT_COUNT))
    for j, column in enumerate(reduced.T):
        quantiles = np.sort(column)[indices]
        ties = np.r_[0, np.cumsum(np.diff(quantiles) > 1e-9)]  # Closer quantiles differ only by rounding.
        tied_scores = (np.bincount(ties, scores) / np.bincount(ties))[ties]
        knots[j, :2] = quantiles, tied_scores
        knots[j, 2, :-1] = np.diff(tied_scores) / np.maximum(np.diff(quantiles), 1e-9)
    return knots


def _compute_features(knots: FloatArray, inputs: FloatArray) -> Float32Array:
    """Return the features of the network, with one row per row of `inputs`."""
    features = np.empty((len(knots) + inputs.shape[1], len(inputs)), np.float32)
    write_features(knots, inputs, features)
    return features.T


def _initialize_layers(
    likelihood: Likelihood, features: Float32Array, targets: FloatArray, weights: FloatArray, dimension: int
) -> Layers:
    """Return a linear fit, plus random hidden units whose activation thresholds are each at one of the rows.

    The slopes of those units are lognormal, to resolve sharp links.
    """
    n, feature_count = features.shape
    rng = np.random.default_rng(0)
    hidden_size = pad_layer_width(round(UNITS_PER_ROOT_DIMENSION * max(dimension, 1) ** 0.5))
    input_width = pad_layer_width(feature_count + 1)
    linear_weights = likelihood.initialize_linear_weights(np.c_[features, np.ones(n)], targets, weights)
    output_width = pad_layer_width(linear_weights.shape[1])

    slopes = rng.normal(size=(feature_count, hidden_size))
    slopes *= INITIAL_SLOPE * rng.lognormal(size=hidden_size) / (np.linalg.norm(slopes, axis=0) + 1e-300)
    first = to_padded_float32(slopes, input_width, hidden_size)
    first[-1] = -(features[np.arange(hidden_size) % n].T * slopes).sum(axis=0)
    second = rng.normal(size=(hidden_size - 1, hidden_size)) / (INITIAL_SLOPE * hidden_size**0.5)
    linear = to_padded_float32(linear_weights[:-1], input_width, output_width)
    linear[-1, : linear_weights.shape[1]] = linear_weights[-1]
    last = allocate_float32(hidden_size, output_width)
    return Layers(first, to_padded_float32(second, hidden_size, hidden_size), last, linear)


def _train_network(
    likelihood: Likelihood, knots: FloatArray, rows: ReducedRows, start: Layers | None
) -> ConditionalNetwork:
    """Return a network trained on `rows`, continuing from a copy of `start` if that is given."""
    raise_if_cancelled()
    order, weights = shuffle_into_batches(rows.weights)
    features = _compute_features(knots, rows.inputs.take(order, axis=0))
    targets = likelihood.encode_targets(rows.y).take(order, axis=0)
    if start is None:
        row_weights = weights.ravel() * np.float64(len(rows.weights) / len(weights))
        layers = _initialize_layers(likelihood, features, targets, row_weights, len(knots))
    else:
        layers = Layers._make(to_padded_float32(matrix, *matrix.shape) for matrix in start)
    if rows.inputs.shape[1]:
        step_count = ceil(STEPS_PER_ROOT_VALUE * (features.size + targets.size + weights.size) ** 0.5)
        step_count = min(step_count, max(len(rows.weights) // 2, SMALL_SAMPLE_STEP_COUNT))  # at most 32 epochs
        effective_n = compute_effective_n(rows.weights, rows.weights)
        rate = LEARNING_RATE * min(1000 / step_count, 1) ** 0.5
        # The prior variance of the nonlinear part grows with the number of pairs of directions that can interact.
        precisions = PRIOR_PRECISIONS / [1, 1, max(len(knots), 1) ** 2, 1]
        schedule = Schedule(step_count, rate, 0.0, precisions / effective_n, 0)
        softmax_ranges = likelihood.softmax_range[: int(likelihood.is_categorical)]
        observations = Observations(stack_batches(features), stack_batches(targets), weights)
        train_conditional_network(layers, softmax_ranges, observations, schedule)
    return ConditionalNetwork(knots, layers, likelihood.softmax_range)


def _make_likelihood(rows: ReducedRows) -> Likelihood:
    """Return the likelihood for the type of `rows.y`."""
    if rows.y.events is not None:
        return CensoredLikelihood(rows.y, rows.weights)
    return (ClassLikelihood if rows.y.is_categorical else IntervalLikelihood)(rows.y, rows.weights)


def fit_conditional_model(
    rows: ReducedRows, dimension: int, folds: list[Fold], fold_fraction: float, threads: int | None
) -> tuple[ConditionalModel, HeldOutLoss]:
    """Return the model of `rows.y` given `rows.inputs`, of which the first `dimension` are reduced predictors.

    Directions and networks both fit their own rows too well. The `folds` measure by how much, and the dispersion
    is raised accordingly. That error falls as 1 / n, and a fold is trained on `fold_fraction` of all rows.
    """
    likelihood = _make_likelihood(rows)
    knots = _compute_knots(rows.inputs[:, :dimension])
    fold_networks = map_parallel(lambda fold: _train_network(likelihood, knots, fold.training, None), folds, threads)
    network = _train_network(likelihood, knots, rows, fold_networks[0].layers if folds else None)
    if not folds:
        return likelihood.make_model(network, rows), HeldOutLoss(0.0, 0.0)
    return calibrate_network(likelihood, network, rows, folds, fold_networks, fold_fraction)
