"""Initial values for the next direction: each maximizes one moment criterion outside the current span."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._data import Dataset, Table
from ..._kernels.lbfgs import project_out
from ..._kernels.linear_algebra import compute_gram, decompose_symmetric
from ..._moments.slice_moments import compute_slice_moments
from ..._typing import FloatArray
from .polynomial_regression import PolynomialRegression

TANH_MEAN_SQUARE = 0.4  # E[tanh(z)**2] for a standard normal z


class InverseMoments(NamedTuple):
    """Each coarse slice's mean and second moment of z, minus the overall ones, times sqrt(slice proportion)."""

    means: FloatArray
    second_moment_differences: FloatArray


def compute_inverse_moments(regression: PolynomialRegression, slicings: list[FloatArray]) -> InverseMoments:
    """Return the inverse moments of `regression.z` for all `slicings`, each of which holds one label per row."""
    z = regression.z[:, : regression.n].T
    weights = regression.weights[: regression.n]
    means = []
    differences = []
    for labels in slicings:
        moments = compute_slice_moments(
            Dataset(Table([z]), (), weights, threads=1), labels, np.unique(labels)[:-1], per_slice_covariances=True
        )
        scale = moments.scaler.scale
        sqrt_proportions = np.sqrt(moments.weights)
        centered = (moments.means - sqrt_proportions**2 @ moments.means) / scale
        second_moments = moments.covariances / np.outer(scale, scale) + centered[:, :, None] * centered[:, None, :]
        means.append(centered * sqrt_proportions[:, None])
        differences.append(
            (second_moments - np.einsum("s,sij->ij", sqrt_proportions**2, second_moments))
            * sqrt_proportions[:, None, None]
        )
    return InverseMoments(np.concatenate(means), np.concatenate(differences))


def _find_leading_vector(rows: FloatArray, directions: FloatArray) -> FloatArray:
    """Return the unit vector orthogonal to `directions` that maximizes the sum of squares of `rows`, or zeros."""
    rows = project_out(np.ascontiguousarray(rows), directions)
    if len(rows) < rows.shape[1]:
        vector = decompose_symmetric(rows @ rows.T, True)[1][:, 0] @ rows
        return vector / (np.linalg.norm(vector) or 1.0) * (np.linalg.norm(vector) > 1e-9)
    values, vectors = decompose_symmetric(compute_gram(rows), True)
    return vectors[:, 0] * (values[0] > 1e-18)


def _find_leading_matrix_vector(matrices: FloatArray, directions: FloatArray) -> FloatArray:
    """Return the leading vector of the symmetric `matrices`, restricted to the complement of `directions`."""
    return _find_leading_vector(
        (matrices - directions.T @ (directions @ matrices)).reshape(-1, matrices.shape[2]), directions
    )


def propose_directions(
    regression: PolynomialRegression, inverse_moments: InverseMoments, directions: FloatArray, residuals: FloatArray
) -> Iterator[FloatArray]:
    """Yield initial directions orthogonal to `directions`: from SIR, SAVE, pHd and residual interactions.

    `residuals` are those of the current fit, scaled to variance 1.
    """
    z = regression.z
    weighted_residuals = residuals * regression.weights
    yield _find_leading_vector(inverse_moments.means, directions)  # SIR
    yield _find_leading_matrix_vector(inverse_moments.second_moment_differences, directions)  # SAVE
    yield _find_leading_matrix_vector(regression.compute_residual_hessians(weighted_residuals), directions)  # pHd
    if len(directions):
        # These products detect a direction that interacts with the current ones, or that affects the variance.
        u = np.tanh(directions @ z)
        factors = np.concatenate([u, 2 * (u * u - TANH_MEAN_SQUARE)])
        products = [(target_residuals * factors) @ z.T for target_residuals in weighted_residuals]
        variance_products = (residuals**2 * regression.weights) @ z.T / 2
        yield _find_leading_vector(np.concatenate([*products, variance_products]), directions)
