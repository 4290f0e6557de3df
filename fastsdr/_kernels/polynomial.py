"""Polynomial regression on the reduced predictors u, in a basis of products of Chebyshev polynomials.

The polynomials are evaluated at `u / sqrt(u**2 + SQUASH_SCALE)`. Arrays hold one variable per row and one observation
per column, with the columns padded to a multiple of BATCH_SIZE. Row t of `basis_terms` is (parent term, axis, degree):
term t is the earlier parent term times the polynomial of that degree on that axis. Term 0 is 1.
"""

import numpy as np

from .._jit import empty, expensive_kernel, internal_kernel, kernel, zeros
from .._jit.simd import LANES, add_to, load, splat, sqrt, store, sum_lanes, transpose
from .._typing import FloatArray, IndexMatrix, IndexVector, Matrix, MutableMatrix, Vector
from .gram import BLOCK_DEPTH, add_gram, allocate_panels, compute_tile_stride, make_null_prefetch, pad_width
from .linear_algebra import invert_cholesky_factor

SQUASH_SCALE = 4.0  # The value of u**2 at which the squashed predictor reaches sqrt(1/2) of its bound.
DEGREE_COUNT = 13  # Polynomials have degrees 0 to 12.
BATCH_SIZE = 32  # Observations per batch; the values of all terms fit in the L1 cache.
INTERPRETER_BUDGET = 2**12  # Maximum input size to interpret; small because each value is processed once per term.


@internal_kernel
def _evaluate_basis(
    u: Matrix, start: int, basis_terms: IndexMatrix, polynomials: MutableMatrix, term_values: MutableMatrix
) -> None:
    """Write to `term_values` the `basis_terms` at the batch of columns of `u` that begins at `start`.

    `polynomials` receives the Chebyshev polynomials of each axis, followed by their derivatives.
    """
    k, n = u.shape
    max_degree = 1
    derivative_offset = k * DEGREE_COUNT * BATCH_SIZE
    one = splat(1.0)
    two = splat(2.0)
    for t in range(len(basis_terms)):
        max_degree = basis_terms[t, 2] if basis_terms[t, 2] > max_degree else max_degree
    for axis in range(k):
        for i in range(0, BATCH_SIZE, LANES):
            x = load(u, axis * n + start + i)
            offset = axis * DEGREE_COUNT * BATCH_SIZE + i
            inverse_norm = one / sqrt(x * x + splat(SQUASH_SCALE))
            s = x * inverse_norm
            ds = splat(SQUASH_SCALE) * inverse_norm * inverse_norm * inverse_norm
            previous = one
            current = s
            previous_derivative = splat(0.0)
            derivative = ds
            for degree in range(1, max_degree + 1):
                store(polynomials, offset + degree * BATCH_SIZE, current)
                store(polynomials, derivative_offset + offset + degree * BATCH_SIZE, derivative)
                next_derivative = two * (ds * current + s * derivative) - previous_derivative
                previous_derivative = derivative
                derivative = next_derivative
                previous, current = current, two * s * current - previous
    for i in range(0, BATCH_SIZE, LANES):
        store(term_values, i, one)
    for t in range(1, len(basis_terms)):
        parent_offset = basis_terms[t, 0] * BATCH_SIZE
        polynomial_offset = (basis_terms[t, 1] * DEGREE_COUNT + basis_terms[t, 2]) * BATCH_SIZE
        for i in range(0, BATCH_SIZE, LANES):
            store(
                term_values,
                t * BATCH_SIZE + i,
                load(term_values, parent_offset + i) * load(polynomials, polynomial_offset + i),
            )


@expensive_kernel(INTERPRETER_BUDGET)
def compute_basis_gram(u: Matrix, targets: Matrix, weights: Vector, basis_terms: IndexMatrix) -> FloatArray:
    """Return the upper triangle of the weighted Gram matrix of the `basis_terms` at `u`, followed by the `targets`."""
    k, n = u.shape
    term_count = len(basis_terms)
    width = pad_width(term_count + len(targets))
    tile = zeros((BLOCK_DEPTH, compute_tile_stride(width)))
    panels = allocate_panels(width)
    gram = zeros((width, width))
    polynomials = zeros((2 * k * DEGREE_COUNT, BATCH_SIZE))
    term_values = zeros((width, BATCH_SIZE))
    for start in range(0, n, BATCH_SIZE):
        _evaluate_basis(u, start, basis_terms, polynomials, term_values)
        for t in range(len(targets)):
            for i in range(0, BATCH_SIZE, LANES):
                store(term_values, (term_count + t) * BATCH_SIZE + i, load(targets, t * n + start + i))
        row = start % BLOCK_DEPTH
        for i in range(0, BATCH_SIZE, LANES):
            sqrt_weights = sqrt(load(weights, start + i))
            for j in range(0, width, LANES):
                transpose(
                    term_values,
                    j * BATCH_SIZE + i,
                    BATCH_SIZE,
                    sqrt_weights,
                    tile,
                    (row + i) * tile.shape[1] + j,
                    tile.shape[1],
                )
        if row + BATCH_SIZE == BLOCK_DEPTH or start + BATCH_SIZE == n:
            add_gram(tile, 0, row + BATCH_SIZE, 1.0, panels, gram, make_null_prefetch(tile))
    return gram


@kernel
def solve_nested_least_squares(
    gram: Matrix, term_count: int, target_count: int, ridge: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Solve the least-squares problem on the first j terms of `gram`, for every j up to `term_count` at once.

    `ridge` is added to the diagonal. Return the upper triangular W that orthonormalizes the terms, the coordinates of
    each of the `target_count` targets in that basis, and each target's residual sum of squares after each term.
    """
    W = empty((term_count, term_count))
    coordinates = zeros((target_count, term_count))
    residual_sums = empty((target_count, term_count))
    for i in range(term_count):
        for j in range(i, term_count):
            W[i, j] = gram[i, j]
        W[i, i] += ridge
    if not invert_cholesky_factor(W):
        raise ValueError("weights is too uneven for a polynomial fit: the weighted Gram matrix is singular")
    for t in range(target_count):
        for i in range(term_count):
            product = gram[i, term_count + t]
            for j in range(np.uint64(i), np.uint64(term_count)):
                coordinates[t, j] += product * W[i, j]
        residual_sum = gram[term_count + t, term_count + t]
        for j in range(term_count):
            residual_sum -= coordinates[t, j] ** 2
            residual_sums[t, j] = residual_sum
    return W, coordinates, residual_sums


@kernel
def compute_coefficients(W: Matrix, coordinates: Matrix, term_counts: IndexVector) -> FloatArray:
    """Return the coefficients of each target t on its first `term_counts[t]` terms.

    `W` and `coordinates` are results of `solve_nested_least_squares`.
    """
    coefficients = zeros(coordinates.shape)
    for t in range(len(coordinates)):
        for i in range(term_counts[t]):
            for j in range(i, term_counts[t]):
                coefficients[t, i] += W[i, j] * coordinates[t, j]
    return coefficients


@expensive_kernel(INTERPRETER_BUDGET)
def evaluate_polynomial(u: Matrix, basis_terms: IndexMatrix, coefficients: Matrix) -> FloatArray:
    """Return the value of each polynomial, given by a row of `coefficients`, at each column of `u`."""
    k, n = u.shape
    term_count = len(basis_terms)
    polynomials = zeros((2 * k * DEGREE_COUNT, BATCH_SIZE))
    term_values = zeros((term_count, BATCH_SIZE))
    out = zeros((len(coefficients), n))
    for start in range(0, n, BATCH_SIZE):
        _evaluate_basis(u, start, basis_terms, polynomials, term_values)
        for target in range(len(coefficients)):
            for t in range(term_count):
                coefficient = splat(coefficients[target, t])
                for i in range(0, BATCH_SIZE, LANES):
                    add_to(out, target * n + start + i, coefficient * load(term_values, t * BATCH_SIZE + i))
    return out


@expensive_kernel(INTERPRETER_BUDGET)
def compute_derivatives(
    u: Matrix, targets: Matrix, weights: Vector, basis_terms: IndexMatrix, coefficients: Matrix, precision: Vector
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the residuals, and half the negative gradient and Gauss-Newton Hessian in `u` of the squared loss.

    With r the residual of a target and g the gradient of its polynomial, these are r, the sum of `weight * r * g` for
    each observation, and the sum of `weight * g g'` over all observations. Sums over targets are weighted by
    `precision`.
    """
    k, n = u.shape
    term_count = len(basis_terms)
    target_count = len(targets)
    polynomials = zeros((2 * k * DEGREE_COUNT, BATCH_SIZE))
    term_values = zeros((term_count, BATCH_SIZE))
    adjoint = zeros((term_count, BATCH_SIZE))
    gradient = zeros((k + 1, BATCH_SIZE))
    outer_products = zeros((k * k, LANES))
    residuals = empty((target_count, n))
    negative_gradient = zeros((k, n))
    zero = splat(0.0)
    derivative_offset = k * DEGREE_COUNT * BATCH_SIZE
    for start in range(0, n, BATCH_SIZE):
        _evaluate_basis(u, start, basis_terms, polynomials, term_values)
        for target in range(target_count):
            for i in range(0, BATCH_SIZE, LANES):
                store(gradient, k * BATCH_SIZE + i, load(targets, target * n + start + i))
                for axis in range(k):
                    store(gradient, axis * BATCH_SIZE + i, zero)
            for t in range(term_count):
                coefficient = splat(coefficients[target, t])
                for i in range(0, BATCH_SIZE, LANES):
                    store(adjoint, t * BATCH_SIZE + i, coefficient)
                    add_to(gradient, k * BATCH_SIZE + i, zero - coefficient * load(term_values, t * BATCH_SIZE + i))
            for t in range(term_count - 1, 0, -1):  # Reverse-mode differentiation.
                parent_offset = basis_terms[t, 0] * BATCH_SIZE
                axis = basis_terms[t, 1] * BATCH_SIZE
                polynomial_offset = (basis_terms[t, 1] * DEGREE_COUNT + basis_terms[t, 2]) * BATCH_SIZE
                for i in range(0, BATCH_SIZE, LANES):
                    term_adjoint = load(adjoint, t * BATCH_SIZE + i)
                    add_to(adjoint, parent_offset + i, term_adjoint * load(polynomials, polynomial_offset + i))
                    add_to(
                        gradient,
                        axis + i,
                        term_adjoint
                        * load(term_values, parent_offset + i)
                        * load(polynomials, derivative_offset + polynomial_offset + i),
                    )
            for i in range(0, BATCH_SIZE, LANES):
                r = load(gradient, k * BATCH_SIZE + i)
                weight = load(weights, start + i)
                store(residuals, target * n + start + i, r)
                for a in range(k):
                    g = load(gradient, a * BATCH_SIZE + i) * weight * splat(precision[target])
                    add_to(negative_gradient, a * n + start + i, g * r)
                    for b in range(k):
                        add_to(outer_products, (a * k + b) * LANES, g * load(gradient, b * BATCH_SIZE + i))
    curvature = empty((k, k))
    for a in range(k):
        for b in range(k):
            curvature[a, b] = sum_lanes(load(outer_products, (a * k + b) * LANES))
    return residuals, negative_gradient, curvature
