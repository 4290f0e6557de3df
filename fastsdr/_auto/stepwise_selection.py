"""Select columns by stepwise regression of the targets on the columns, their squares and their products.

A term enters only if its gain exceeds the largest gain expected among the candidate terms under the null hypothesis.
The basis columns of a spline are not candidate terms; they enter as a group.
Several weak columns can each miss that threshold until the others are in the model, so the search can start from a
larger set of columns and eliminate backward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from .._parallel import raise_if_cancelled
from .._typing import Float32Array, FloatArray, IntArray
from .conventions import MAX_TARGET_COUNT, MIN_ROWS_PER_TERM, RANK_TOLERANCE
from .selection_rule import compute_effective_sample_size
from .sparse_columns import SampleMatrix, SparseColumns

EXPECTED_FALSE_TERMS = 0.1  # expected number of false selections per round
MAX_SELECTED_COLUMNS = 40  # maximum size of a selection within a fold, and of the terms that one round compares
INTERACTION_COLUMN_COUNT = 6  # number of most recently selected columns whose interactions are candidates
CHUNK_SIZE = 2**15  # approximate number of values transposed at a time


class _Term(NamedTuple):
    """A regression term: its column indices, and its values times the square roots of the weights."""

    columns: tuple[int, ...]
    values: FloatArray
    multiplier: FloatArray | None = None  # the other factor of an interaction with the last column; otherwise None


def _make_term(partners: list[_Term], partner_index: int, column: int, values: FloatArray) -> _Term:
    """Return the term with `values` that is the product of `column` and one of `partners`, or else its square."""
    if partner_index == len(partners):
        return _Term((column, column), values)
    partner = partners[partner_index]
    return _Term((*partner.columns, column), values, partner.values if partner_index else None)


def _take_rows(X: SampleMatrix, row_indices: IntArray) -> Float32Array | SparseColumns:
    """Return `X[row_indices]`. If it is dense, it is in float32 and has contiguous columns."""
    if isinstance(X, SparseColumns):
        return SparseColumns(X.stored[row_indices], X.offsets)
    values = np.empty((len(row_indices), X.shape[1]), np.float32, order="F")
    chunk_length = max(CHUNK_SIZE // X.shape[1], 16)  # 16 values of a column fill a cache line
    for start in range(0, len(row_indices), chunk_length):
        values[start : start + chunk_length] = X[row_indices[start : start + chunk_length]]
    return values


def _compute_whitening(gram: FloatArray, reference_sum_of_squares: float = 0.0) -> FloatArray:
    """Return the matrix whose rows combine vectors with Gram matrix `gram` into an orthonormal basis.

    Components that are negligible relative to the largest one, or to `reference_sum_of_squares`, are omitted.
    """
    eigenvalues, axes = np.linalg.eigh(gram)
    is_kept = eigenvalues > RANK_TOLERANCE * max(eigenvalues[-1], reference_sum_of_squares)
    return (axes[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T


def _orthonormalize_rows(rows: FloatArray) -> FloatArray:
    """Return an orthonormal basis of `rows`, as rows in order of increasing eigenvalue."""
    return _compute_whitening(rows @ rows.T) @ rows


def _whiten_targets(targets: FloatArray) -> FloatArray:
    """Return up to `MAX_TARGET_COUNT` leading orthonormal combinations of the rows of `targets`."""
    if len(targets) > 2 * MAX_TARGET_COUNT:
        targets = np.random.default_rng(0).normal(size=(len(targets), 2 * MAX_TARGET_COUNT)).T @ targets
    return _orthonormalize_rows(targets)[-MAX_TARGET_COUNT:]


def _whiten_residuals(rows: FloatArray, basis: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the whitening of the residuals of `rows` from the orthonormal `basis`, and the coefficients on `basis`."""
    gram, coefficients = rows @ rows.T, rows @ basis.T
    return _compute_whitening(gram - coefficients @ coefficients.T, gram.trace()), coefficients


def _is_group_significant(projections: FloatArray, threshold: float) -> bool:
    """Return whether `projections` of the standardized errors on an orthonormal group of columns improve the fit.

    Each parameter raises `threshold` by 2: it gains 1 under the null hypothesis, and adds 1 to the loss on new rows.
    """
    parameter_count = max(len(projections) - 1, 0) * projections.shape[1]
    return bool((projections**2).sum() > threshold + 2 * parameter_count + 2 * np.sqrt(2 * parameter_count))


def _improves_fit(rows: FloatArray, basis: FloatArray, errors: FloatArray, threshold: float) -> bool:
    """Return whether the group of terms in `rows` explains a significant part of the `errors` from `basis`."""
    return _is_group_significant(_whiten_residuals(rows, basis)[0] @ (rows @ errors.T), threshold)


def _eliminate_backward(design: FloatArray, targets: FloatArray, n: float, threshold: float) -> NDArray[np.bool_]:
    """Return which columns of the centered `design` remain once every Wald statistic exceeds `threshold`.

    Each removal is a rank-one update of the inverse Gram matrix. `n` is the effective sample size.
    """
    inverse_gram = np.linalg.inv(design.T @ design)
    coefficients = inverse_gram @ (design.T @ targets)
    residual_sums = ((targets - design @ coefficients) ** 2).sum(axis=0) + 1e-6
    is_kept = np.ones(len(inverse_gram), bool)
    for count in range(len(is_kept), 0, -1):
        increases = coefficients**2 / np.where(is_kept, inverse_gram.diagonal(), 1.0)[:, None]
        wald_statistics = np.where(is_kept, increases @ (max(n - count - 1, 1) / residual_sums), np.inf)
        j = wald_statistics.argmin()
        if wald_statistics[j] > threshold:
            break
        is_kept[j] = False
        residual_sums += increases[j]
        multipliers = inverse_gram[:, j, None] / inverse_gram[j, j]
        coefficients -= multipliers * coefficients[j]
        inverse_gram -= multipliers * inverse_gram[j]
    return is_kept


class _StepwiseRegression:
    """The state of a weighted stepwise regression: its terms, their orthonormal basis, and the residuals.

    `targets`, `basis` and `residuals` hold one vector per row, multiplied by the square roots of the weights.
    """

    def __init__(self, X: Float32Array | SparseColumns, targets: FloatArray, weights: FloatArray) -> None:
        self.X = X
        self.squares = X * X
        self.sqrt_weights = np.sqrt(weights / weights.sum())
        self.n = compute_effective_sample_size(weights)
        self.targets = _whiten_targets(
            np.multiply(targets.T - (weights @ targets / weights.sum())[:, None], self.sqrt_weights, order="C")
        )
        self.terms: list[_Term] = []
        self.basis, self.residuals = self.sqrt_weights[None], self.targets
        self._shortlist_buffer = np.empty((MAX_SELECTED_COLUMNS, len(X)))
        self._square_variances = self._compute_square_variances()

    def _compute_square_variances(self) -> FloatArray:
        """Return the variance of each squared column, plus its rounding error, because a square can be constant."""
        squares, weights = self.squares, (self.sqrt_weights**2).astype(np.float32)
        fourth_moments = (
            weights @ (squares * squares)
            if isinstance(squares, SparseColumns)
            else np.einsum("ij,ij,i->j", squares, squares, weights)
        )
        return np.asarray(
            (fourth_moments - (weights @ squares) ** 2).clip(0) + np.sqrt(RANK_TOLERANCE) * (fourth_moments + 1)
        )

    def _get_weighted_columns(self, column_indices: int | IntArray) -> FloatArray:
        """Return the columns `column_indices` times the square roots of the weights, as rows."""
        return np.asarray(self.X[:, column_indices].T * self.sqrt_weights)

    def get_selected_columns(self) -> list[int]:
        """Return the indices of the columns in the selected terms, in order of entry."""
        return list(dict.fromkeys(j for term in self.terms for j in term.columns))

    def _compute_precisions(self, residual_sums: FloatArray, term_count: int) -> FloatArray:
        """Return the inverse error variance of each target, from its `residual_sums` of squares after `term_count`."""
        return max(self.n - term_count, 0) / (residual_sums + 1e-6)

    def _standardize_residuals(self, residuals: FloatArray, basis: FloatArray) -> FloatArray:
        """Scale the `residuals` from `basis` so that their product with an irrelevant unit vector is N(0, 1)."""
        return residuals * np.sqrt(self._compute_precisions(np.vecdot(residuals, residuals), len(basis)))[:, None]

    def _extend_basis(self, added_basis: FloatArray) -> None:
        """Append `added_basis`, which is orthonormal and orthogonal to `basis`, and update the residuals."""
        self.basis = np.concatenate([self.basis, added_basis])
        self.residuals = self.residuals - self.residuals @ added_basis.T @ added_basis

    def initialize_terms(self, column_indices: IntArray, marginal_gains: FloatArray, threshold: float) -> None:
        """Start from those of the leading `column_indices` that survive backward elimination at `threshold`.

        Add no term if all of their `marginal_gains` exceed `threshold`, because forward steps then find them.
        """
        column_indices = column_indices[: int(self.n / MIN_ROWS_PER_TERM)]
        values = self._get_weighted_columns(column_indices)
        is_independent = np.linalg.qr(np.r_[self.basis, values].T, "r").diagonal()[1:] ** 2 > RANK_TOLERANCE
        column_indices, values = column_indices[is_independent], values[is_independent]
        centered = values - values @ self.basis.T @ self.basis
        is_kept = _eliminate_backward(centered.T, self.targets.T, self.n, threshold)
        if (marginal_gains[column_indices[is_kept]] <= threshold).any():
            self.terms = [_Term((int(column_indices[i]),), values[i]) for i in np.flatnonzero(is_kept)]
            self._extend_basis(np.linalg.qr(centered[is_kept].T).Q.T)

    def screen_terms(self) -> tuple[FloatArray, list[_Term]]:
        """Return the approximate gains of all candidate terms, and the partners that the columns are multiplied by.

        The gains have one column per column of X, one row per partner, and a last row for the squares.
        """
        errors = self._standardize_residuals(self.residuals, self.basis).astype(np.float32)
        partners = [_Term((), self.sqrt_weights)]
        if self.terms:
            fitted = self.targets - self.residuals
            partners.append(_Term((), np.linalg.eigh(fitted @ fitted.T).eigenvectors[:, -1] @ fitted))
            partners += [
                _Term((j,), self._get_weighted_columns(j))
                for j in self.get_selected_columns()[-INTERACTION_COLUMN_COUNT:]
            ]
        partner_values = np.array([partner.values for partner in partners], np.float32)
        products = (partner_values[:, None] * errors).reshape(-1, len(self.X))
        square_sums = np.concatenate([partner_values**2, products[: len(errors)]]) @ self.squares
        gains = np.empty((len(partners) + 1, self.X.shape[1]))
        gains[:-1] = ((products @ self.X) ** 2).reshape(len(partners), len(errors), -1).sum(axis=1)
        gains[:-1] /= square_sums[: len(partners)] + 1e-12
        gains[-1] = (square_sums[len(partners) :] ** 2).sum(axis=0) / self._square_variances
        return gains, partners

    def add_terms(self, gains: FloatArray, partners: list[_Term], threshold: float, max_count: int) -> bool:
        """Add shortlisted terms greedily while their gain exceeds `threshold`; return whether any was added.

        The steps are those of a pivoted Cholesky factorization of the Gram matrix of the shortlist, so they read no
        rows. Once more than `max_count` columns are selected, return at once and leave the basis incomplete.
        """
        indices = np.flatnonzero(~(gains < np.sort(gains, axis=None)[-MAX_SELECTED_COLUMNS:][0]))
        indices = indices[np.argsort(-gains.flat[indices], kind="stable")[:MAX_SELECTED_COLUMNS]]
        partner_indices, columns = np.unravel_index(indices, gains.shape)
        values = self._shortlist_buffer[: len(indices)]
        for partner_index, j, out in zip(partner_indices.tolist(), columns.tolist(), values):
            column = self.X[:, j]
            is_square = partner_index == len(partners)
            np.multiply(column * self.sqrt_weights if is_square else partners[partner_index].values, column, out)
        gram, coefficients = values @ values.T, values @ self.basis.T
        min_squared_norms = RANK_TOLERANCE * gram.diagonal() + 1e-300
        gram -= coefficients @ coefficients.T
        covariances = values @ self.residuals.T
        residual_sums = np.vecdot(self.residuals, self.residuals)
        inflation = self._compute_inflation(partners)[partner_indices]
        selected_columns = set(self.get_selected_columns())
        pivots: list[int] = []
        factor_columns = []
        while len(self.terms) < self.n / MIN_ROWS_PER_TERM:
            squared_norms = gram.diagonal()
            precisions = self._compute_precisions(residual_sums, len(self.basis) + len(pivots))
            exact_gains = (covariances**2 / inflation) @ precisions
            exact_gains /= np.where(squared_norms > min_squared_norms, squared_norms, np.inf)
            pivot = int(exact_gains.argmax())
            if exact_gains[pivot] <= threshold:
                break
            term = _make_term(partners, int(partner_indices[pivot]), int(columns[pivot]), values[pivot].copy())
            self.terms.append(term)
            selected_columns.update(term.columns)
            if len(selected_columns) > max_count:
                return True
            norm = np.sqrt(squared_norms[pivot])
            factor_column, projections = gram[pivot] / norm, covariances[pivot] / norm
            gram -= factor_column[:, None] * factor_column
            covariances -= factor_column[:, None] * projections
            residual_sums = (residual_sums - projections**2).clip(0)
            pivots.append(pivot)
            factor_columns.append(factor_column)
        if pivots:
            whitening = np.linalg.inv(np.array(factor_columns)[:, pivots].T)
            self._extend_basis(whitening @ (values[pivots] - coefficients[pivots] @ self.basis))
        return bool(pivots)

    def _compute_inflation(self, partners: list[_Term]) -> FloatArray:
        """Return the null variance of a term for each target, by partner and then for a square; at least 1.

        An interaction has a larger null variance if its partner is large where the residuals are large.
        """
        squared_partners = np.array([partner.values for partner in partners]) ** 2
        variances = squared_partners @ (self._standardize_residuals(self.residuals, self.basis) ** 2).T
        variances /= squared_partners.sum(axis=1, keepdims=True) + 1e-300
        return np.concatenate([variances.clip(1), np.ones((1, len(self.targets)))])

    def prune_terms(self, threshold: float) -> None:
        """Remove terms by backward elimination until every Wald statistic exceeds `threshold`.

        Interactions are heavy-tailed, so they use the sandwich variance, which has power once the fit is complete.
        """
        design = np.array([self.sqrt_weights, *(term.values for term in self.terms)])
        gram, covariances = design @ design.T, design @ self.targets.T
        while self.terms:
            inverse_gram = np.linalg.inv(gram)
            coefficients = inverse_gram @ covariances
            residuals = self.targets - coefficients.T @ design
            squares = (residuals**2 + 1e-6 / len(self.X)) * (self.n / max(self.n - len(design), 1))
            variances = np.outer(inverse_gram.diagonal(), squares.sum(axis=1) / self.n)
            if any(is_interaction := [False, *(term.multiplier is not None for term in self.terms)]):
                influence = inverse_gram @ design
                residual_fractions = (1 - np.einsum("ij,ij->j", influence, design)).clip(RANK_TOLERANCE)
                sandwich = influence[is_interaction] ** 2 @ (squares / residual_fractions**2).T
                variances[is_interaction] = np.maximum(variances[is_interaction], sandwich)
            wald_statistics = (coefficients**2 / variances).sum(axis=1)[1:]
            weakest_index = int(wald_statistics.argmin())
            if wald_statistics[weakest_index] > threshold:
                break
            del self.terms[weakest_index]
            is_kept = np.arange(len(design)) != weakest_index + 1
            design, gram, covariances = design[is_kept], gram[is_kept][:, is_kept], covariances[is_kept]

    def _fit_terms(self, terms: list[FloatArray]) -> tuple[FloatArray, FloatArray]:
        """Return an orthonormal basis of the constant and `terms`, and the standardized residuals from it."""
        basis = _orthonormalize_rows(np.array([self.sqrt_weights, *terms]))
        return basis, self._standardize_residuals(self.targets - self.targets @ basis.T @ basis, basis)

    def find_significant_factors(self, factors: list[IntArray], threshold: float) -> list[bool]:
        """Return whether each of `factors` improves the fit, as a main effect or in a selected product."""
        full_fit = None  # shared by the factors that are in no term
        results = []
        for level_columns in factors:
            levels = set(level_columns.tolist())
            other_terms = [term.values for term in self.terms if levels.isdisjoint(term.columns)]
            if len(other_terms) < len(self.terms):
                basis, errors = self._fit_terms(other_terms)
            else:
                basis, errors = full_fit = full_fit or self._fit_terms(other_terms)
            partners = [
                self.sqrt_weights,
                *(term.multiplier for term in self.terms if term.multiplier is not None and term.columns[-1] in levels),
                *(
                    self._get_weighted_columns(term.columns[-1])
                    for term in self.terms
                    if not levels.isdisjoint(term.columns[:-1])
                ),
            ]
            indicators = self.X[:, level_columns].T
            results.append(any(_improves_fit(indicators * partner, basis, errors, threshold) for partner in partners))
        return results

    def add_spline(self, column: int, values: Float32Array, threshold: float) -> bool:
        """Add the fitted functions of `column`, if its spline columns `values` are significant; return whether so."""
        weighted = values.T * self.sqrt_weights
        whitening, coefficients = _whiten_residuals(weighted, self.basis)
        projections = whitening @ (weighted @ self._standardize_residuals(self.residuals, self.basis).T)
        if len(self.terms) >= self.n / MIN_ROWS_PER_TERM or not _is_group_significant(projections, threshold):
            return False
        combinations = _orthonormalize_rows(projections.T) @ whitening
        functions = combinations @ weighted
        self.terms += [_Term((column,), function) for function in functions]
        self._extend_basis(functions - combinations @ coefficients @ self.basis)
        return True

    def is_basis_significant(self, column: int, basis_values: Float32Array, threshold: float) -> bool:
        """Return whether `basis_values` improve on the linear term of `column`, given the terms with other columns."""
        other_terms = [term.values for term in self.terms if set(term.columns) != {column}]
        basis, errors = self._fit_terms([self._get_weighted_columns(column), *other_terms])
        return _improves_fit(basis_values.T * self.sqrt_weights, basis, errors, threshold)


def select_columns(
    X: SampleMatrix,
    row_indices: IntArray,
    targets: FloatArray,
    weights: FloatArray,
    factors: list[IntArray],
    min_count: int,
    max_count: int,
    splines: Sequence[IntArray] = (),
    initial_indices: IntArray | None = None,
) -> IntArray | None:
    """Return the indices of at least `min_count` columns of `X` that predict `targets` on `row_indices`.

    Return None if the search selects more than `max_count`. The columns of each of `factors` are selected together.
    Each of `splines` lists a linear term and its basis columns, which must be the last columns of `X`. A basis is
    selected as a whole, only if it improves on its linear term, and does not count toward `max_count`.
    The search starts from the columns `initial_indices`, which are sorted by decreasing importance.
    """
    basis_start = int(splines[0][1]) if splines else X.shape[1]
    factors = [columns[columns < basis_start] for columns in factors if columns[1] < basis_start]
    values = _take_rows(X, row_indices)
    regression = _StepwiseRegression(values[:, :basis_start] if splines else values, targets, weights)
    df = len(regression.targets)
    if df == 0:
        return np.flatnonzero(X.any(axis=0))[:min_count]
    gains, partners = regression.screen_terms()
    marginal_gains = gains.max(axis=0)
    if initial_indices is not None:
        regression.initialize_terms(
            initial_indices[initial_indices < basis_start], gains[0], chdtri(df, EXPECTED_FALSE_TERMS / gains.size)
        )
    threshold = chdtri(df, EXPECTED_FALSE_TERMS / (2 * basis_start))
    remaining_splines = list(splines)
    while len(regression.get_selected_columns()) <= max_count:
        raise_if_cancelled()
        if regression.terms:
            gains, partners = regression.screen_terms()
        if not regression.add_terms(gains, partners, chdtri(df, EXPECTED_FALSE_TERMS / gains.size), max_count):
            term_count = len(regression.terms)
            remaining_splines = [
                columns
                for columns in remaining_splines
                if not regression.add_spline(columns[0], values[:, columns], threshold)
            ]
            if len(regression.terms) == term_count:
                break
    if len(regression.get_selected_columns()) > max_count:
        return None
    regression.prune_terms(threshold)
    selected_columns = regression.get_selected_columns()
    is_selected = np.isin(np.arange(X.shape[1]), selected_columns)
    for level_columns, is_significant in zip(factors, regression.find_significant_factors(factors, threshold)):
        is_selected[level_columns] = is_significant
    factor_by_column = {j: level_columns for level_columns in factors for j in level_columns.tolist()}
    for columns in splines:
        j = int(columns[0])
        if j in selected_columns and regression.is_basis_significant(j, values[:, columns[1:]], threshold):
            is_selected[columns] = is_selected[factor_by_column.get(j, j)] = True
    is_varying = X.any(axis=0)
    ranking = np.argsort(np.where(is_varying[:basis_start], -marginal_gains, np.inf), kind="stable")
    for j in [*ranking.tolist(), *range(basis_start, X.shape[1])]:
        if np.count_nonzero(is_selected & is_varying) >= min_count:
            break
        is_selected[factor_by_column.get(j, j)] = True
    return np.flatnonzero(is_selected & is_varying)
