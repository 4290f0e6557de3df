"""Choose the additive regression that adjusts the test of each variable for the other variables."""

from functools import cached_property

import numpy as np
from scipy.special import chdtri

from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IntArray
from .conventions import REFINEMENT_ALPHA
from .least_squares import MIN_ROWS_PER_COLUMN, ROUNDING_TOLERANCE, Design, RowStructure, orthonormalize_columns
from .ranks import compute_normal_scores
from .selection_rule import compute_effective_sample_size

ROWS_PER_OPTIONAL_COLUMN = 20  # columns that y may not need cost at most 1 / 20 of the sample size


def compute_spreads(residuals: FloatArray, weights: FloatArray) -> FloatArray:
    """Return a bounded, increasing function of the absolute `residuals`; about 0 if they are rounding error."""
    squares = residuals**2
    magnitudes = np.sqrt(squares) * (weights @ squares > ROUNDING_TOLERANCE)
    return np.asarray(magnitudes / (magnitudes + weights @ magnitudes + 1e-300))


class Variable:
    """The encoded `columns` of one predictor, and the normal scores of the first that has more than two values."""

    def __init__(self, columns: FloatArray, weights: FloatArray) -> None:
        self.columns = columns
        self._weights = weights
        numeric = (column for column in columns.T if ((column > column.min()) & (column < column.max())).any())
        self.normal_scores = next((compute_normal_scores(column) for column in numeric), None)

    def compute_nonlinear_basis(self) -> FloatArray:
        """Return smooth functions of the normal scores that are orthonormal, and uncorrelated with `columns`.

        They span the score, its square, and cosines of it. Their number grows as n ** 0.25.
        """
        if (scores := self.normal_scores) is None:
            return self.columns[:, :0]
        angles = np.pi * (scores - scores.min()) / np.ptp(scores)
        cosines = np.polynomial.chebyshev.chebvander(np.cos(angles), 2 + int(len(scores) ** 0.25))
        terms = np.column_stack([scores, scores**2, cosines[:, 1:]])
        linear = orthonormalize_columns(np.column_stack([cosines[:, 0], self.columns]), self._weights)
        return orthonormalize_columns(terms - linear @ (linear.T * self._weights @ terms), self._weights)


class Adjustment:
    """The additive designs for the `outputs` of one response, given the columns `variable_indices` of `X`.

    `linear_design` has every column of `X` if the rows allow, or else those that forward selection finds.
    `prediction_design` adds a nonlinear basis for each variable whose effect on the mean or the spread needs one.
    `test_design` adds optional bases for as many other variables as cost little power.
    """

    def __init__(
        self, X: FloatArray, variable_indices: list[IntArray], outputs: FloatArray, rows: RowStructure, rank: int
    ) -> None:
        self.X = X
        self.rows = rows
        self.variables = [Variable(X[:, indices], rows.weights) for indices in variable_indices]
        self._variable_ids = np.empty(X.shape[1], np.int64)
        for variable_id, indices in enumerate(variable_indices):
            self._variable_ids[indices] = variable_id
        self._effective_n = compute_effective_sample_size(rows.weights, rows.clusters)
        self._optional_column_count = int(self._effective_n / ROWS_PER_OPTIONAL_COLUMN)
        self.has_all_columns = len(X) >= MIN_ROWS_PER_COLUMN * rank
        self.linear_design = (
            Design(X, self._variable_ids, rows) if self.has_all_columns else self._select_linear_terms(outputs)
        )
        self.prediction_design, self.test_design = self._add_nonlinear_terms(outputs)

    def is_aliased(self, variable_id: int) -> bool:
        """Return whether the columns of `variable_id` are linear combinations of the other columns."""
        return self.has_all_columns and not self.linear_design.make_regression(variable_id).dropped_directions.size

    def get_needed_nonlinear_columns(self, variable_id: int) -> FloatArray:
        """Return the columns of `variable_id` that `prediction_design` has in addition to `linear_design`."""
        design, added = self.prediction_design, slice(len(self.linear_design.variable_ids), None)
        return design.columns[:, added][:, design.variable_ids[added] == variable_id]

    def _compute_entry_threshold(self, df: int | IntArray, output_count: int) -> FloatArray:
        """Return the chi-square statistic at which a term with `df` degrees of freedom enters the design."""
        return np.asarray(chdtri(df, REFINEMENT_ALPHA / (len(self.variables) * output_count)))

    def _compute_unit_residuals(self, design: Design, values: FloatArray) -> FloatArray:
        """Return the residuals of `values` on `design` with variance 1, or 0 if they are rounding error."""
        residuals = design.make_regression().compute_residuals(values)
        variances = self.rows.weights @ residuals**2
        return np.asarray(residuals / np.sqrt(np.where(variances > ROUNDING_TOLERANCE, variances, np.inf)))

    def _select_linear_terms(self, outputs: FloatArray) -> Design:
        """Return the design of the variables that forward selection finds for any column of `outputs`."""
        design = Design(self.X[:, :0], self._variable_ids[:0], self.rows)
        threshold = self._compute_entry_threshold(1, outputs.shape[1])
        while MIN_ROWS_PER_COLUMN * design.basis.shape[1] < self._effective_n:
            raise_if_cancelled()
            residuals = self._compute_unit_residuals(design, outputs)
            correlations = residuals.T * self.rows.weights @ self._compute_unit_residuals(design, self.X)
            statistics = (self._effective_n - design.basis.shape[1]) * (correlations**2).max(axis=0)
            if statistics.max() <= threshold:
                break
            variable_id = int(self._variable_ids[statistics.argmax()])
            design = design.add_columns([self.variables[variable_id].columns], [variable_id])
        return design

    def _add_nonlinear_terms(self, outputs: FloatArray) -> tuple[Design, Design]:
        """Return `linear_design` with the nonlinear bases that `outputs` need, and that design with optional bases."""
        design, weights = self.linear_design, self.rows.weights
        # Single precision halves the memory of the bases, which are only screened in this form.
        bases = {
            variable_id: basis.astype(np.float32)
            for variable_id, variable in enumerate(self.variables)
            if (basis := variable.compute_nonlinear_basis()).size
        }

        def add_bases(design: Design, variable_ids: list[int], max_column_count: int) -> Design:
            """Move the leading `variable_ids` that fit in `max_column_count` columns from `bases` to `design`."""
            widths = np.cumsum([bases[variable_id].shape[1] for variable_id in variable_ids])
            variable_ids = variable_ids[: np.count_nonzero(widths <= max_column_count)]
            blocks = []
            for variable_id in variable_ids:
                del bases[variable_id]
                variable = self.variables[variable_id]
                linear = variable.columns[:, : 0 if variable_id in design.variable_ids else None]
                blocks.append(np.hstack([linear, variable.compute_nonlinear_basis()]))
            return design.add_columns(blocks, variable_ids)

        def count_free_columns(design: Design) -> int:
            """Return how many more columns `design` can take."""
            linear_count = self.linear_design.basis.shape[1]
            return (len(weights) - linear_count) // MIN_ROWS_PER_COLUMN + linear_count - design.basis.shape[1]

        while bases:
            raise_if_cancelled()
            residuals = self._compute_unit_residuals(design, outputs)
            residuals = np.c_[residuals, self._compute_unit_residuals(design, compute_spreads(residuals, weights))]
            weighted = (residuals.T * weights).astype(np.float32)
            statistics = self._effective_n * np.array([((weighted @ b) ** 2).sum(axis=1).max() for b in bases.values()])
            dfs = np.array([basis.shape[1] for basis in bases.values()])
            ratios = dict(zip(bases, statistics / self._compute_entry_threshold(dfs, len(weighted))))
            needed_ids = sorted((j for j in bases if ratios[j] > 1), key=lambda j: -ratios[j])
            previous, design = design, add_bases(design, needed_ids, count_free_columns(design))
            if design is previous:
                break

        # Curvature that is too weak to detect still biases the tests of correlated variables. Ordering the variables
        # by their linear effects does not select curvature that fits the noise.
        relevance = np.zeros(len(self.variables))
        np.maximum.at(relevance, self._variable_ids, abs(outputs.T * weights @ self.X).max(axis=0))
        optional_ids = sorted((j for j in bases if j in design.variable_ids), key=lambda j: -relevance[j])
        optional_count = min(self._optional_column_count, count_free_columns(design))
        return design, add_bases(design, optional_ids, optional_count)

    @cached_property
    def _unit_columns(self) -> FloatArray:
        """The columns of X, centered and scaled so that their inner products are correlations."""
        intercept = Design(self.X[:, :0], self._variable_ids[:0], self.rows)
        return np.asarray(self._compute_unit_residuals(intercept, self.X) * np.sqrt(self.rows.weights)[:, None])

    def make_designs(self, variable_id: int) -> tuple[Design, Design]:
        """Return the prediction design and the test design, with the columns most correlated with `variable_id`.

        Selection by y alone keeps one of several correlated columns, which would then seem to be irreplaceable.
        """
        if self.has_all_columns:
            return self.prediction_design, self.test_design
        is_tested = self._variable_ids == variable_id
        statistics = self._effective_n * ((self._unit_columns[:, is_tested].T @ self._unit_columns) ** 2).max(axis=0)
        indices = np.flatnonzero((statistics > self._compute_entry_threshold(1, 1)) & ~is_tested)
        indices = indices[np.argsort(-statistics[indices])[: max(self._optional_column_count, 1)]]
        added = [self.X[:, [index]] for index in indices], self._variable_ids[indices].tolist()
        return self.prediction_design.add_columns(*added), self.test_design.add_columns(*added)
