"""Maximize the likelihood of `HazardLoss` over log hazard ratios that are linear in their coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._parallel import raise_if_cancelled
from .._prediction.hazard import compute_expected_events
from .._typing import FloatArray, IntArray
from .conventions import MAX_ITERATION_COUNT, RANK_TOLERANCE


class HazardRegression(NamedTuple):
    """A Poisson regression of the events in each row and slice of time.

    The coefficients are an intercept for each slice, those of `fixed`, which have the same effect in all slices, and
    those of `varying`, whose effect on row i in slice s is `basis[s] @ varying[i]`.
    """

    exposures: FloatArray  # (rows, slices)
    events: FloatArray  # (rows, slices)
    weights: FloatArray  # with sum 1 over all rows
    fixed: FloatArray  # (rows, columns)
    varying: FloatArray  # (rows, terms, columns)
    basis: FloatArray  # (slices, terms)

    @property
    def block_starts(self) -> tuple[int, int]:
        """The indices of the first coefficients of `fixed` and of `varying`."""
        return len(self.basis), len(self.basis) + self.fixed.shape[1]

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.block_starts[1] + int(self.varying.shape[2])

    def take(self, indices: IntArray) -> HazardRegression:
        """Return the rows at `indices`."""
        return HazardRegression._make([*(values[indices] for values in self[:-1]), self.basis])

    def compute_log_ratios(self, coefficients: FloatArray) -> FloatArray:
        """Return the log hazard ratio of each row in each slice."""
        intercepts, fixed, varying = np.split(coefficients, self.block_starts)
        return intercepts + (self.fixed @ fixed)[:, None] + (self.varying @ varying) @ self.basis.T

    def compute_row_gradients(self, values: FloatArray) -> FloatArray:
        """Return, for each row, the gradient in the coefficients of the sum of `values` times the log ratios."""
        varying = np.einsum("ik,ikj->ij", values @ self.basis, self.varying)
        return np.c_[values, self.fixed * values.sum(axis=1, keepdims=True), varying]

    def compute_gradient(self, values: FloatArray) -> FloatArray:
        """Return the weighted sum of `compute_row_gradients`."""
        values = values * self.weights[:, None]
        varying = np.tensordot(values @ self.basis, self.varying, 2)
        return np.r_[values.sum(axis=0), values.sum(axis=1) @ self.fixed, varying]

    def compute_row_information(self, expected: FloatArray) -> FloatArray:
        """Return each row's weighted Hessian in the terms of `basis`, given its `expected` events in each slice."""
        return np.tensordot(expected * self.weights[:, None], self.basis[:, :, None] * self.basis[:, None], 1)

    def compute_information(self, expected: FloatArray) -> FloatArray:
        """Return the Hessian of the negative log-likelihood, given the `expected` events in each row and slice."""
        fixed_start, varying_start = self.block_starts
        slices, fixed, varying = slice(fixed_start), slice(fixed_start, varying_start), slice(varying_start, None)
        row_information = self.compute_row_information(expected)
        expected = expected * self.weights[:, None]
        upper = np.zeros((self.size, self.size))
        upper[slices, slices] = np.diag(expected.sum(axis=0))
        upper[slices, fixed] = expected.T @ self.fixed
        scaled = self.fixed * np.sqrt(expected.sum(axis=1, keepdims=True))
        upper[fixed, fixed] = scaled.T @ scaled
        if self.varying.size:
            upper[slices, varying] = np.einsum("sk,skj->sj", self.basis, np.tensordot(expected.T, self.varying, 1))
            upper[fixed, varying] = self.fixed.T @ np.einsum("ik,ikj->ij", expected @ self.basis, self.varying)
            upper[varying, varying] = np.tensordot(self.varying, row_information @ self.varying, ((0, 1), (0, 1)))
        return np.triu(upper) + np.triu(upper, 1).T

    def compute_expected_events(self, coefficients: FloatArray) -> FloatArray:
        """Return the expected number of events in each row and slice."""
        return compute_expected_events(self.exposures, self.compute_log_ratios(coefficients))[1]

    def compute_loss(self, log_ratios: FloatArray) -> float:
        """Return the weighted sum of the negative log-likelihoods under `log_ratios`, apart from a constant."""
        terms, _ = compute_expected_events(self.exposures, log_ratios)
        return float((self.weights @ (terms - self.events * log_ratios)).sum())

    def compute_derivatives(self, coefficients: FloatArray) -> list[FloatArray]:
        """Return the loss of `compute_loss`, its gradient and its Hessian."""
        log_ratios = self.compute_log_ratios(coefficients)
        terms, expected = compute_expected_events(self.exposures, log_ratios)
        loss = (self.weights @ (terms - self.events * log_ratios)).sum(keepdims=True)
        return [loss, self.compute_gradient(expected - self.events), self.compute_information(expected)]

    def fit_coefficients(self, penalties: FloatArray, initial: FloatArray | None = None) -> FloatArray:
        """Return the coefficients of `minimize_loss`."""
        initial = np.zeros(self.size) if initial is None else initial
        return minimize_loss(self.compute_derivatives, penalties, initial, len(self.weights))[0]


def minimize_loss(
    compute_derivatives: Callable[[FloatArray], list[FloatArray]], penalties: FloatArray, initial: FloatArray, n: float
) -> tuple[FloatArray, float, FloatArray]:
    """Minimize a mean loss over `n` rows plus `penalties @ coefficients**2 / 2`, by Newton steps from `initial`.

    Return the coefficients, and the value and the Hessian of that objective.
    """
    penalties = penalties + RANK_TOLERANCE  # keeps the Hessian invertible if columns are aliased
    coefficients, step, objective = initial, np.zeros(len(initial)), np.inf
    for _ in range(MAX_ITERATION_COUNT):
        raise_if_cancelled()
        trial = coefficients + step
        (loss,), gradient, information = compute_derivatives(trial)
        if (trial_objective := float(loss + penalties @ trial**2 / 2)) > objective:
            step = step / 2
            continue
        coefficients, objective = trial, trial_objective
        gradient, hessian = gradient + penalties * trial, information + np.diag(penalties)
        step = -np.linalg.solve(hessian, gradient)
        if -step @ gradient * n < 0.1:  # the step is a fraction of a standard error
            return coefficients + step, objective + float(step @ gradient) / 2, hessian
    return coefficients, objective, hessian
