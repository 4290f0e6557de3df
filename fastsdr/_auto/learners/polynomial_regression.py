"""Polynomial regression of each target on the reduced predictors, and optimization of the directions."""

from bisect import bisect
from functools import cache
from math import log
from typing import NamedTuple

import numpy as np

from ..._kernels import polynomial as kernels
from ..._kernels.lbfgs import compute_lbfgs_step, orthonormalize_rows
from ..._prediction.polynomial import pad_to_batches
from ..._typing import FloatArray, IntArray
from ..selection_rule import compute_effective_sample_size

VARIANCE_FLOOR = 0.002  # added to each residual variance, so that a nearly exact target cannot dominate the loss
RIDGE = 0.01  # n times the ridge penalty on the coefficients
PARAMETER_PENALTY = 3.5  # penalty per parameter in the information criterion, in units of n * log(residual variance)
MAX_DEGREES = (12, 7, 5, 4)  # entry i is the maximum total degree of a term whose last direction is i
MAX_STEP_COUNT = 25  # maximum number of L-BFGS steps
MIN_ROWS_PER_TERM = 6  # limits the number of basis terms to n / MIN_ROWS_PER_TERM
STEP_LENGTHS = (1.0, 0.35, 0.1)  # step lengths of the backtracking line search
CONVERGENCE_TOLERANCE = 0.5  # L-BFGS stops when the predicted decrease in n * loss is smaller
MAX_REMAINING_GAIN_RATIO = 6  # assumed bound on the total remaining gain, relative to the next step's predicted gain
MAX_REFINEMENT_ROUNDS = 4  # maximum number of alternations between optimizing directions and choosing degrees


@cache
def make_basis_terms(k: int) -> tuple[IntArray, IntArray]:
    """Return the basis terms for `k` directions by increasing total degree, and the term count up to each degree.

    Terms that involve a later direction have a lower maximum degree. The basis thus stays small, and contains the basis
    for k - 1.
    """
    terms = [(0, 0, 0)]
    index_by_powers = {(0,) * k: 0}
    basis_sizes = [1]
    if k == 0:
        return np.array(terms), np.array(basis_sizes)
    for degree in range(1, MAX_DEGREES[0] + 1):
        for powers, parent_index in list(index_by_powers.items()):
            active_axes = [axis for axis in range(k) if powers[axis]]
            for axis in range(active_axes[-1] + 1 if active_axes else 0, k):
                if degree <= MAX_DEGREES[axis]:
                    index_by_powers[(*powers[:axis], degree - sum(powers), *powers[axis + 1 :])] = len(terms)
                    terms.append((parent_index, axis, degree - sum(powers)))
        basis_sizes.append(len(terms))
    return np.array(terms), np.array(basis_sizes)


class PolynomialFit(NamedTuple):
    """Orthonormal directions in z, one per row, and the polynomial regression on them."""

    directions: FloatArray
    basis_terms: IntArray
    degree: int
    term_counts: IntArray  # number of leading basis terms that each target uses
    coefficients: FloatArray
    variances: FloatArray  # of each target's residuals

    @property
    def loss(self) -> float:
        """The sum over the targets of log(residual variance + `VARIANCE_FLOOR`)."""
        return sum(log(variance + VARIANCE_FLOOR) for variance in self.variances.tolist())

    @property
    def precision(self) -> FloatArray:
        """For each target, 1 / (residual variance + `VARIANCE_FLOOR`)."""
        return 1 / (self.variances + VARIANCE_FLOOR)

    @property
    def parameter_count(self) -> int:
        """The number of coefficients, plus the number of free parameters of the subspace."""
        k, r = self.directions.shape
        return sum(self.term_counts.tolist()) + k * (r - k)


class PolynomialRegression:
    """Polynomial regression on one whitened sample. `z` and `targets` hold one observation per column."""

    def __init__(self, z: FloatArray, targets: FloatArray, weights: FloatArray) -> None:
        self.n = len(weights)
        self.variance_inflation = self.n / compute_effective_sample_size(weights)
        self.z = pad_to_batches(z)
        self.targets = pad_to_batches(targets)
        self.weights = pad_to_batches(weights / weights.sum())
        self._target_indices = np.arange(len(targets))

    def _solve_nested(self, u: FloatArray, terms: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Solve the least-squares problem on `u` for every prefix of `terms`."""
        gram = kernels.compute_basis_gram(u, self.targets, self.weights, terms)
        return kernels.solve_nested_least_squares(gram, len(terms), len(self.targets), RIDGE / self.n)

    def fit(self, directions: FloatArray, max_degree: int = MAX_DEGREES[0]) -> PolynomialFit:
        """Fit each target on fixed `directions`, with the degree up to `max_degree` of lowest information criterion."""
        terms, basis_sizes = make_basis_terms(len(directions))
        basis_sizes = basis_sizes[: min(max_degree, max(bisect(basis_sizes, self.n / MIN_ROWS_PER_TERM) - 1, 1)) + 1]
        W, projections, residual_variances = self._solve_nested(directions @ self.z, terms[: basis_sizes[-1]])
        degrees = (
            np.log(residual_variances[:, basis_sizes - 1] + VARIANCE_FLOOR)
            + basis_sizes * (PARAMETER_PENALTY * self.variance_inflation / self.n)
        ).argmin(axis=1)
        if len(directions):  # keep a linear term in the first target, so that the directions have a gradient
            degrees[0] = max(degrees[0], 1)
        term_counts = basis_sizes[degrees]
        degree = max(degrees.tolist())
        coefficients = kernels.compute_coefficients(W, projections, term_counts)[:, : basis_sizes[degree]].copy()
        return PolynomialFit(
            directions,
            terms[: basis_sizes[degree]],
            degree,
            term_counts,
            coefficients,
            residual_variances[self._target_indices, term_counts - 1],
        )

    def compute_residual_hessians(self, weighted_residuals: FloatArray) -> FloatArray:
        """Return sum_i e_i z_i z_i' for each row e of `weighted_residuals`."""
        return np.array([(self.z * e) @ self.z.T for e in weighted_residuals])

    def compute_information_criterion(self, fit: PolynomialFit) -> float:
        """Return n times the loss of `fit`, plus the penalty for its parameters."""
        return self.n * fit.loss + PARAMETER_PENALTY * self.variance_inflation * fit.parameter_count

    def compute_derivatives(
        self, fit: PolynomialFit, u: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the residuals, the negative gradient in u and the expected Hessian of `fit`, reusing `u` if given."""
        u = fit.directions @ self.z if u is None else u
        return kernels.compute_derivatives(
            u, self.targets, self.weights, fit.basis_terms, fit.coefficients, fit.precision
        )

    def _refit_coefficients(self, fit: PolynomialFit, directions: FloatArray) -> tuple[PolynomialFit, FloatArray]:
        """Refit the basis terms of `fit` on `directions`; return the new fit and its reduced predictors."""
        u, term_counts = directions @ self.z, fit.term_counts
        W, projections, residual_variances = self._solve_nested(u, fit.basis_terms)
        variances = residual_variances[self._target_indices, term_counts - 1]
        coefficients = kernels.compute_coefficients(W, projections, term_counts)
        return PolynomialFit(directions, fit.basis_terms, fit.degree, term_counts, coefficients, variances), u

    def optimize_directions(self, fit: PolynomialFit, tolerance: float, target_loss: float = np.inf) -> PolynomialFit:
        """Optimize the directions of `fit` by L-BFGS, with fixed basis terms.

        Stop after a step whose predicted gain is below `tolerance`, or when `target_loss` is unattainable.
        """
        k, r = fit.directions.shape
        if k in (0, r):
            return fit
        loss = fit.loss
        u = None
        history = np.empty((MAX_STEP_COUNT, 2, k * r))
        for step_index in range(MAX_STEP_COUNT):
            _, negative_gradient, expected_hessian = self.compute_derivatives(fit, u)
            step, predicted_gain = compute_lbfgs_step(
                fit.directions, negative_gradient @ self.z.T, expected_hessian, history, step_index
            )
            if predicted_gain < CONVERGENCE_TOLERANCE / self.n or (
                step_index > 1 and loss - MAX_REMAINING_GAIN_RATIO * predicted_gain > target_loss
            ):
                break
            for step_length in STEP_LENGTHS:
                trial_fit, u = self._refit_coefficients(fit, orthonormalize_rows(fit.directions + step_length * step))
                if trial_fit.loss < loss:
                    break
            else:
                break
            fit, loss = trial_fit, trial_fit.loss
            if predicted_gain < tolerance:
                break
        return fit

    def refine(
        self, fit: PolynomialFit, target_criterion: float = np.inf, relative_tolerance: float = 0.0
    ) -> PolynomialFit:
        """Alternate between optimizing the directions of `fit` and choosing its degrees.

        The optimization stops early if the information criterion cannot reach `target_criterion`, or if a step
        would gain less than `relative_tolerance` times the explained loss.
        """
        for _ in range(MAX_REFINEMENT_ROUNDS):
            target_loss = (target_criterion - self.compute_information_criterion(fit)) / self.n + fit.loss
            optimized = self.optimize_directions(fit, -relative_tolerance * fit.loss, target_loss)
            fit = self.fit(optimized.directions)
            if (fit.term_counts == optimized.term_counts).all():
                break
        return fit
