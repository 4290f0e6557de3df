"""Debias the loadings with a Gauss-Newton step over all columns, and carry its covariance to them by the delta method.

With B the current directions in whitened coordinates and N their orthogonal complement, the model of the outputs is
linearized as link(u) + gradient(u)' step' N' z, and fitted by least squares. For a linear link this is ordinary least
squares on all columns, whatever B is.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..._data import check_memory
from ..._kernels.whitening import compute_principal_axes, compute_rounding_error
from ..._typing import FloatArray, IntArray
from ..conventions import MAX_ITERATION_COUNT, REFINEMENT_ALPHA
from ..learners.polynomial_regression import VARIANCE_FLOOR
from ..targets import Targets
from .hazard_model import HazardLinearization
from .rows import Chunk, Rows
from .sandwich import Estimates, LeastSquares, NoIntervalError, count_degrees_of_freedom, summarize_influence
from .series import SeriesFit, fit_series

_WEAK_DIRECTION_REASON = "a direction is too weak to be distinguished from its sampling error over all columns"


def _compute_inverse_root(matrix: FloatArray) -> FloatArray:
    """Return the symmetric inverse square root of the positive definite `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T


class _Linearization:
    """The least-squares problem for a step from the orthonormal whitened `directions`, at which `link` was fitted."""

    def __init__(
        self, rows: Rows, targets: Targets, whitener: FloatArray, directions: FloatArray, link: SeriesFit
    ) -> None:
        rank, dimension = directions.shape
        self.rows, self.targets, self.directions, self.link = rows, targets, directions, link
        self.complement = np.linalg.qr(directions, "complete").Q[:, dimension:]
        self.column_directions, self.column_complement = whitener @ directions, whitener @ self.complement
        self.output_scales = 1 / np.sqrt(link.residual_variances + VARIANCE_FLOOR)
        self.output_count = len(self.output_scales)
        self.step_size = (rank - dimension) * dimension
        self.parameter_count = self.step_size + self.output_count * link.basis.size
        self.width = self.output_count * self.parameter_count + len(whitener) * dimension
        self.df = count_degrees_of_freedom(rows, self.parameter_count / self.output_count)
        self.residual_df = rows.observation_count * self.output_count - self.parameter_count

        (gram,) = rows.sum_over_chunks(self._compute_gram, self.width)
        self.solution = LeastSquares.from_gram(gram, 1)
        if self.solution.rank < self.parameter_count:
            raise NoIntervalError(_WEAK_DIRECTION_REASON)
        self.step = self.solution.coefficients[: self.step_size].reshape(dimension, -1).T

    def _make_table(self, chunk: Chunk) -> FloatArray:
        """Return the weighted design and the scaled output, with one row for each row of `chunk` and output."""
        n, link, size = len(chunk.X), self.link, self.link.basis.size
        u = chunk.X @ self.column_directions
        root_weights = np.sqrt(chunk.weights)[:, None]
        gradients = link.basis.combine(link.coefficients * self.output_scales).compute_gradients(u).T
        other_coordinates = chunk.X @ self.column_complement * root_weights
        table = np.zeros((n, self.output_count, self.parameter_count + 1))
        for k, columns in enumerate(np.split(table[:, :, : self.step_size], u.shape[1], axis=2)):
            np.multiply(gradients[:, :, k, None], other_coordinates[:, None], out=columns)
        basis = link.basis.evaluate(u).T * root_weights
        for i in range(self.output_count):
            table[:, i, self.step_size + i * size : self.step_size + (i + 1) * size] = basis
        outputs = _read_outputs(self.rows, self.targets, chunk.indices)
        table[:, :, -1] = outputs @ (link.output_weights * self.output_scales) * root_weights
        return table.reshape(n * self.output_count, -1)

    def _compute_gram(self, chunk: Chunk) -> list[FloatArray]:
        """Return the Gram matrix of the table of `chunk`."""
        table = self._make_table(chunk)
        return [table.T @ table]

    @property
    def signal_fraction(self) -> float:
        """The fraction of the step's decrease in loss that exceeds what noise alone would give."""
        loss = self.solution.residual_variances[0]
        decrease = self.link.residual_variances @ self.output_scales**2 - loss
        noise = loss * self.step_size / self.residual_df * self.rows.observation_count / self.link.effective_count
        return float(1 - noise / decrease) if self.step_size and decrease > noise else 0.0

    def compute_shrunk_directions(self) -> FloatArray:
        """Return the orthonormal directions after `signal_fraction` of the step."""
        directions = self.directions + self.signal_fraction * self.complement @ self.step
        return directions @ _compute_inverse_root(directions.T @ directions)

    def compute_step_influence(self, chunk: Chunk) -> FloatArray:
        """Return the influence of each unit of `chunk` on `step.T`, with shape (units, dimension, rank - dimension)."""
        # The design of a curved link depends on y through the directions, which leaving out a whole unit allows for.
        is_curved = self.link.basis.size > self.directions.shape[1] + 1
        whitened, residuals = self.solution.compute_residuals(
            self._make_table(chunk), chunk, self.residual_df, 1.0 if is_curved else 0.5
        )
        shape = len(chunk.X), self.output_count, -1
        scores = chunk.sum_by_unit(np.einsum("noj,no->nj", whitened.reshape(shape), residuals.reshape(shape[:2])))
        return (scores @ self.solution.whitener[: self.step_size].T).reshape(len(scores), *self.step.T.shape)


def _read_outputs(rows: Rows, targets: Targets, indices: IntArray) -> FloatArray:
    """Return the outputs of the subspace search for the rows at `indices`."""
    return targets.compute_outputs(tuple(y.take(indices) for y in rows.y))


def _converge(rows: Rows, targets: Targets, whitener: FloatArray, directions: FloatArray) -> _Linearization:
    """Return the linearization at `directions`, or at later iterates while a step is mostly signal.

    Iterating removes the second-order error of a start that is far off. Iterating on noise would overfit the link.
    """
    rank, dimension = directions.shape
    fit_link = partial(
        fit_series,
        rows,
        read_outputs=partial(_read_outputs, rows, targets),
        max_output_count=dimension,
        coefficient_count=rank * dimension / min(dimension, targets.width),
    )
    problem = _Linearization(rows, targets, whitener, directions, fit_link(whitener @ directions))
    for _ in range(MAX_ITERATION_COUNT):
        if problem.signal_fraction < 0.5:
            break
        directions = problem.compute_shrunk_directions()
        link = fit_link(whitener @ directions)
        if link.criterion >= problem.link.criterion:
            break
        problem = _Linearization(rows, targets, whitener, directions, link)
    return problem


def _converge_hazard(
    linearize: Callable[[FloatArray], HazardLinearization], directions: FloatArray
) -> HazardLinearization:
    """Return the linearization at `directions` or at a later iterate, as `_converge` does, for censored y."""
    problem = linearize(directions)
    for _ in range(MAX_ITERATION_COUNT):
        if problem.signal_fraction < 0.5:
            break
        next_problem = linearize(problem.compute_shrunk_directions())
        if next_problem.fit.criterion >= problem.fit.criterion:
            break
        problem = next_problem
    return problem


def _estimate_signal_covariance(problem: _Linearization | HazardLinearization, max_unit_count: int) -> FloatArray:
    """Return the covariance of the reduced predictors after the step, minus the part due to its sampling error.

    Raise `NoIntervalError` unless it is significantly positive definite: the loadings are ratios to its square root.
    The sampling error is a term of order 1 / n, so a systematic sample of `max_unit_count` units estimates it.
    """

    def compute_noise(chunk: Chunk) -> list[FloatArray]:
        """Return the contribution of `chunk` to the expectation of error' error."""
        influence = problem.compute_step_influence(chunk) / np.sqrt(chunk.unit_counts)[:, None, None]
        return [np.tensordot(influence, influence, ((0, 2), (0, 2)))]

    rows, stride = problem.rows.thin_units(max_unit_count)
    noise = stride * rows.sum_over_chunks(compute_noise, problem.width)[0]
    covariance = np.eye(len(noise)) + problem.step.T @ problem.step - noise
    signals, axes = np.linalg.eigh(covariance)
    noises = np.einsum("ik,ij,jk->k", axes, noise, axes)
    # The variance of a noncentral chi-square, and that of the estimate of its central part.
    variances = noises * (4 * abs(signals) + 2 * noises) / max(len(problem.step), 1) + 2 * noises**2 / problem.df
    if not (signals > -ndtri(REFINEMENT_ALPHA / 2) * np.sqrt(abs(variances))).all():
        raise NoIntervalError(_WEAK_DIRECTION_REASON)
    return covariance


class DebiasedLoadings(NamedTuple):
    """The estimates of the flattened transposed loadings, and the directions on which to fit other links."""

    estimates: Estimates
    directions: FloatArray  # coefficients of the standardized columns, after the part of the step that is signal


def estimate_loadings(rows: Rows, sample_rows: Rows, targets: Targets, initial: FloatArray) -> DebiasedLoadings:
    """Estimate the loadings in the basis that is closest to `initial`, the directions of the standardized columns.

    For censored y, the link is selected on `sample_rows`.
    """
    p, dimension = initial.shape
    check_memory(16 * (p * dimension) ** 2, f"the covariance of {p * dimension} loadings", "use fewer columns")
    (correlations,) = rows.sum_over_chunks(lambda chunk: [chunk.X.T * chunk.weights @ chunk.X], p)
    rounding_variance = (compute_rounding_error(rows.mean) / np.where(rows.sd > 0, rows.sd, np.inf)) ** 2
    variances, axes = compute_principal_axes(correlations, rounding_variance)
    axes = axes * (rows.sd > 0)[:, None]
    whitener = axes / np.sqrt(variances)
    reference = (axes * np.sqrt(variances)).T @ initial
    start = reference @ _compute_inverse_root(reference.T @ reference)
    problem = (
        _converge_hazard(partial(HazardLinearization, rows, sample_rows, targets.hazard, whitener), start)
        if targets.hazard
        else _converge(rows, targets, whitener, start)
    )

    directions = problem.directions + problem.complement @ problem.step
    normalizer = _compute_inverse_root(_estimate_signal_covariance(problem, len(sample_rows.indices)))
    U, _, Vh = np.linalg.svd((directions @ normalizer).T @ reference)
    transform = normalizer @ U @ Vh
    directions = directions @ transform
    loadings = whitener @ directions
    null_projector = np.eye(p) - axes @ axes.T if len(variances) < p else None

    def summarize_chunk(chunk: Chunk, step_influence: FloatArray) -> list[FloatArray]:
        """Summarize the influence on the loadings through the step, the covariance of u and the column scales."""
        steps = np.tensordot(step_influence, transform, (1, 0)).mT
        u, weights = chunk.X @ loadings, chunk.weights[:, None]
        products = (u[:, :, None] * u[:, None] - directions.T @ directions).reshape(len(u), -1)
        cross_products = np.tensordot(steps, problem.complement.T @ directions, 1)
        covariance_changes = chunk.sum_by_unit(weights * products).reshape(cross_products.shape)
        covariance_changes += cross_products + cross_products.mT
        scale_changes = chunk.sum_by_unit(weights * (chunk.X**2 - 1) / 2)[:, None] * loadings.T
        if null_projector is not None:  # The loadings stay orthogonal to the null space, which moves with the scales.
            scale_changes -= 2 * np.tensordot(scale_changes, null_projector, 1)
        influence = np.tensordot(steps, problem.column_complement.T, 1) + scale_changes
        influence -= np.tensordot(covariance_changes, loadings.T / 2, 1)
        return summarize_influence(influence.reshape(len(influence), -1), chunk)

    sums = rows.sum_over_chunks(
        lambda chunk: summarize_chunk(chunk, problem.compute_step_influence(chunk)), problem.width
    )
    if isinstance(problem, HazardLinearization):  # The prior acts on the step alone, as rows of weight 0 would.
        indices = np.arange(len(prior_influence := problem.get_prior_influence()))
        ones = np.ones(len(indices))
        sums[0] += summarize_chunk(
            Chunk(np.zeros((len(ones), p)), indices, 0 * ones, ones, indices, ones), prior_influence
        )[0]
    estimates = Estimates.from_influence(loadings.T.ravel(), sums, problem.df)
    return DebiasedLoadings(estimates, whitener @ problem.compute_shrunk_directions())
