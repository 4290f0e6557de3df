"""Test the polynomial and network links of the automatic method against NumPy implementations."""

import numpy as np
import pytest
from scipy.special import softmax

from fastsdr._auto.learners.network import initialize_network
from fastsdr._auto.learners.polynomial_regression import PolynomialRegression, make_basis_terms
from fastsdr._auto.targets import Targets
from fastsdr._data.response import read_response
from fastsdr._jit import kernel
from fastsdr._kernels import polynomial
from fastsdr._kernels.network import BATCH_SIZE, set_gradient
from fastsdr._prediction.network import shuffle_into_batches
from fastsdr._prediction.polynomial import PolynomialLink
from fastsdr._typing import Float32Matrix, MutableFloat32Matrix

from .helpers import assert_close

FINITE_DIFFERENCE_TOLERANCE = 1e-6  # cancellation error of a central difference with step 1e-6
FLOAT32_TOLERANCE = 1e-4  # float32 rounding error, accumulated over the layers of the network


def compute_central_differences(function, u, step):
    """Return the derivatives of `function` with respect to each column of `u`, stacked along axis 0."""
    offsets = step * np.eye(u.shape[1])
    return np.array([(function(u + offset) - function(u - offset)) / (2 * step) for offset in offsets])


@pytest.mark.parametrize("dimension", [1, 2, 3, 4])
def test_polynomial_kernels_match_numpy(dimension):
    rng = np.random.default_rng(dimension)
    u, targets, weights = rng.normal(size=(dimension, 288)), rng.normal(size=(2, 288)), rng.random(288)
    basis_terms = make_basis_terms(dimension)[0]
    coefficients, precision = rng.normal(size=(2, len(basis_terms))), np.array([1.0, 3.0])

    def evaluate_basis(u):
        """Return the products of Chebyshev polynomials in `basis_terms`, with one row per term."""
        values = [np.ones(288)]
        for parent_index, axis, degree in basis_terms[1:]:
            angle = np.arccos(u[axis] / np.sqrt(u[axis] ** 2 + polynomial.SQUASH_SCALE))
            values.append(values[parent_index] * np.cos(degree * angle))
        return np.array(values)

    augmented = np.r_[evaluate_basis(u), targets]
    gram = polynomial.compute_basis_gram(u, targets, weights, basis_terms)[: len(augmented), : len(augmented)]
    assert_close(np.triu(gram), np.triu(augmented * weights @ augmented.T))

    expected_values = coefficients @ evaluate_basis(u)
    assert_close(polynomial.evaluate_polynomial(u, basis_terms, coefficients), expected_values)

    residuals, negative_gradient, hessian = polynomial.compute_derivatives(
        u, targets, weights, basis_terms, coefficients, precision
    )
    jacobian = compute_central_differences(lambda rows: coefficients @ evaluate_basis(rows.T), u.T, 1e-6)
    expected_negative_gradient = np.einsum("atn,tn,t,n->an", jacobian, residuals, precision, weights)
    expected_hessian = np.einsum("atn,btn,t,n->ab", jacobian, jacobian, precision, weights)
    assert_close(residuals, targets - expected_values)
    assert_close(negative_gradient, expected_negative_gradient, FINITE_DIFFERENCE_TOLERANCE)
    assert_close(hessian, expected_hessian, FINITE_DIFFERENCE_TOLERANCE)


def test_polynomial_regression_converges_from_distant_initial_direction():
    z = np.random.default_rng(0).normal(size=(5, 1000))
    regression = PolynomialRegression(z, np.tanh(z[:1]) * 1.6, np.ones(1000))
    initial_fit = regression.fit(np.full((1, 5), 5**-0.5))
    assert regression.refine(initial_fit).directions[0, 0] > 0.9999  # The target has no noise: within 1 degree.


def test_polynomial_gradient_is_zero_where_output_is_clipped():
    link = PolynomialLink(
        basis_terms=make_basis_terms(1)[0][:2],
        coefficients=np.array([[0.0, 10.0]]),
        precision=np.ones(1),
        low=np.array([-1.0]),
        high=np.array([1.0]),
    )
    negative_gradient = link.compute_negative_gradient(np.array([[0.1], [3.0]]), np.zeros((2, 1)))[:, 0]
    assert negative_gradient[0] < 0
    assert negative_gradient[1] == 0


@pytest.mark.parametrize(("dimension", "class_count"), [(1, 2), (15, 13), (16, 50)])
def test_network_kernels_match_numpy(dimension, class_count):
    rng = np.random.default_rng(dimension)
    y = read_response(rng.normal(size=150)), read_response((np.arange(150) % class_count).astype(str))
    targets, u = Targets(y, np.ones(150)), rng.normal(size=(150, dimension))
    target_outputs = targets.compute_outputs(y)  # three columns for the numeric response, then the class indicators
    network = initialize_network(dimension, targets, target_outputs.mean(axis=0))
    network.last[:] = 0.3 * rng.normal(size=network.last.shape)
    network.linear[:] = 0.3 * rng.normal(size=network.linear.shape)

    def apply_layer(inputs, layer):
        return inputs @ layer[: inputs.shape[1]] + layer[-1]

    def apply_activation(values):
        return (values + np.sqrt(1 + values * values) - 1)[:, :-1] / 2

    def compute_expected_outputs(u):
        first_hidden = apply_activation(apply_layer(u, network.first))
        second_hidden = apply_activation(apply_layer(first_hidden, network.second))
        outputs = (apply_layer(second_hidden, network.last) + apply_layer(u, network.linear))[:, : targets.width]
        return np.c_[outputs[:, :3], softmax(outputs[:, 3:], axis=1)]

    def compute_loss(u):
        outputs = compute_expected_outputs(u)
        squared_error = ((outputs - target_outputs)[:, :3] ** 2).sum(axis=1) / 2
        return squared_error - np.log((outputs * target_outputs)[:, 3:].sum(axis=1))

    expected_outputs = compute_expected_outputs(u)
    expected_gradient = compute_central_differences(compute_loss, u, 1e-5).T
    assert_close(network.compute_outputs(u), expected_outputs, FLOAT32_TOLERANCE)
    assert_close(network.compute_negative_gradient(u, target_outputs), -expected_gradient, FLOAT32_TOLERANCE)
    rotation = np.linalg.qr(rng.normal(size=(dimension, dimension))).Q
    rotated_network = network.transform_inputs(rotation.T)
    assert_close(rotated_network.compute_outputs(u @ rotation), expected_outputs, FLOAT32_TOLERANCE)


@kernel
def compute_weight_gradient(inputs: Float32Matrix, errors: Float32Matrix, out: MutableFloat32Matrix) -> None:
    set_gradient(inputs, errors, out)


@pytest.mark.parametrize(("input_width", "output_width"), [(4, 4), (12, 32), (36, 8)])
def test_weight_gradient_matches_numpy(input_width, output_width):
    rng = np.random.default_rng(0)
    inputs, errors = (rng.standard_normal((width, BATCH_SIZE), np.float32) for width in (input_width, output_width))
    gradient = np.full((input_width, output_width), np.nan, np.float32)
    compute_weight_gradient(inputs, errors, gradient)
    assert_close(gradient, inputs @ errors.T, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("n", [3, BATCH_SIZE, BATCH_SIZE + 1, 1000])
def test_batches_preserve_the_relative_weight_of_each_row(n):
    weights = np.random.default_rng(0).random(n)
    indices, batch_weights = shuffle_into_batches(weights)
    totals = np.bincount(indices, batch_weights.ravel()) / len(batch_weights)
    assert_close(totals, weights / weights.sum(), FLOAT32_TOLERANCE)
