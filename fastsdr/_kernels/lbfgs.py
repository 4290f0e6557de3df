"""L-BFGS steps for minimizing a loss over orthonormal directions, which are the rows of a matrix."""

import numpy as np

from .._jit import empty, internal_kernel, kernel, view_flat, zeros
from .._typing import FloatArray, Matrix, MutableMatrixStack, MutableVector, Vector
from .linear_algebra import decompose_symmetric, matmul

MAX_STEP_NORM = 0.7  # Maximum norm of a step; it rotates the directions by about 35 degrees.


@internal_kernel
def _compute_dot(a: Vector, b: Vector) -> float:
    """Return `a @ b`."""
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@internal_kernel
def _add_scaled(target: MutableVector, factor: float, values: Vector) -> None:
    """Add `factor * values` to `target` in place."""
    for i in range(len(target)):
        target[i] += factor * values[i]


@internal_kernel
def _compute_matrix_power(matrix: Matrix, exponent: float) -> FloatArray:
    """Return the positive semidefinite `matrix` raised to `exponent`.

    If `exponent` is -1, a small ridge is added to the eigenvalues, so that the inverse exists.
    """
    values, vectors = decompose_symmetric(matrix, True)
    k = len(matrix)
    result = zeros((k, k))
    for c in range(k):
        value = abs(values[c]) + 1e-6 * abs(values[0]) + 1e-12 if exponent == -1 else values[c]
        factor = value**exponent
        for a in range(k):
            for b in range(k):
                result[a, b] += factor * vectors[a, c] * vectors[b, c]
    return result


@internal_kernel
def _compute_inner_products(a: Matrix, b: Matrix) -> FloatArray:
    """Return `a @ b.T`."""
    result = empty((len(a), len(b)))
    for i in range(len(a)):
        for j in range(len(b)):
            result[i, j] = _compute_dot(a[i], b[j])
    return result


@kernel
def orthonormalize_rows(rows: Matrix) -> FloatArray:
    """Return the matrix with orthonormal rows that is nearest to `rows`."""
    return matmul(_compute_matrix_power(_compute_inner_products(rows, rows), -0.5), rows)


@kernel
def project_out(vectors: Matrix, directions: Matrix) -> FloatArray:
    """Return the component of each row of `vectors` that is orthogonal to the orthonormal rows of `directions`."""
    residual = matmul(_compute_inner_products(vectors, directions), directions)
    for i in range(len(vectors)):
        for j in range(vectors.shape[1]):
            residual[i, j] = vectors[i, j] - residual[i, j]
    return residual


@kernel
def compute_lbfgs_step(
    directions: Matrix, negative_gradient: Matrix, curvature: Matrix, history: MutableMatrixStack, step_count: int
) -> tuple[FloatArray, float]:
    """Return the L-BFGS step orthogonal to `directions`, and the decrease in loss that it predicts.

    `negative_gradient` is minus half the gradient. Since z is whitened, half the Hessian is approximately
    `kron(curvature, I)`. `history` holds the directions and gradients of the `step_count` previous steps; the current
    ones are written to `history[step_count]`.
    """
    k, r = directions.shape
    projected_gradient = project_out(negative_gradient, directions)
    for a in range(k):
        for j in range(r):
            history[step_count, 0, a * r + j] = directions[a, j]
            history[step_count, 1, a * r + j] = projected_gradient[a, j]
    direction_changes = empty((step_count, k * r))
    gradient_changes = empty((step_count, k * r))
    secant_curvatures = empty(step_count)
    alphas = empty(step_count)
    for i in range(step_count - 1, -1, -1):
        for j in range(k * r):
            direction_changes[i, j] = history[i + 1, 0, j] - history[i, 0, j]
            gradient_changes[i, j] = history[i, 1, j] - history[i + 1, 1, j]
        secant_curvatures[i] = _compute_dot(direction_changes[i], gradient_changes[i])
        # An infinite curvature discards a step along which the loss is not convex.
        secant_curvatures[i] = secant_curvatures[i] if secant_curvatures[i] > 0 else np.inf
        alphas[i] = _compute_dot(direction_changes[i], view_flat(projected_gradient)) / secant_curvatures[i]
        _add_scaled(view_flat(projected_gradient), -alphas[i], gradient_changes[i])
    unprojected_step = matmul(_compute_matrix_power(curvature, -1.0), projected_gradient)
    for i in range(step_count):
        _add_scaled(
            view_flat(unprojected_step),
            alphas[i] - _compute_dot(gradient_changes[i], view_flat(unprojected_step)) / secant_curvatures[i],
            direction_changes[i],
        )
    step = project_out(unprojected_step, directions)
    predicted_decrease = _compute_dot(view_flat(step), history[step_count, 1])
    step_norm = np.sqrt(_compute_dot(view_flat(step), view_flat(step)))
    if step_norm > MAX_STEP_NORM:
        _add_scaled(view_flat(step), MAX_STEP_NORM / step_norm - 1, view_flat(step))
    return step, predicted_decrease
