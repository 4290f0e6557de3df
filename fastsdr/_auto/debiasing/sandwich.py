"""Weighted least squares with a leverage-corrected sandwich covariance (HC2 or HC3, by cluster if there are any)."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..._kernels import whitening
from ..._typing import FloatArray
from ..conventions import RANK_TOLERANCE
from .rows import Chunk, Rows

MIN_DEGREES_OF_FREEDOM = 3  # with fewer, a t statistic has no finite variance
MAX_LINEARIZED_LEVERAGE = 0.1  # up to this leverage h, 1 / (1 - h) is within 1% of 1 + h


class NoIntervalError(ValueError):
    """Signal that the data allow no valid interval. The message is the reason."""


def count_degrees_of_freedom(rows: Rows, parameter_count: float) -> float:
    """Return the residual degrees of freedom of `rows`, or raise `NoIntervalError` if there are too few."""
    if rows.observation_count - parameter_count < MIN_DEGREES_OF_FREEDOM:
        raise NoIntervalError(
            f"an estimate without selection or shrinkage leaves {rows.observation_count:,} distinct rows fewer than "
            f"{MIN_DEGREES_OF_FREEDOM} residual degrees of freedom; use fewer columns, chosen without regard to y"
        )
    if rows.unit_count <= MIN_DEGREES_OF_FREEDOM:
        raise NoIntervalError(
            f"the rows form {rows.unit_count} clusters; at least {MIN_DEGREES_OF_FREEDOM + 1} are needed"
        )
    return min(rows.observation_count - parameter_count, rows.unit_count - 1)


class LeastSquares(NamedTuple):
    """The solution of normal equations that may be singular."""

    coefficients: FloatArray  # one column per output
    whitener: FloatArray  # maps the design to orthonormal columns
    null_space: FloatArray  # coefficient vectors that do not change the fit, as columns
    residual_variances: FloatArray

    @classmethod
    def from_gram(cls, gram: FloatArray, output_count: int) -> Self:
        """Solve for the Gram matrix `gram` of the design followed by `output_count` outputs."""
        design, outputs = slice(-output_count), slice(-output_count, None)
        norms = np.sqrt(gram.diagonal()[design])
        norms[norms == 0] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(gram[design, design] / np.outer(norms, norms))
        is_kept = eigenvalues > whitening.RANK_TOLERANCE * eigenvalues[-1]
        eigenvectors /= norms[:, None]
        whitener = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        projections = whitener.T @ gram[design, outputs]
        residual_variances = np.maximum(gram.diagonal()[outputs] - (projections**2).sum(axis=0), 0)
        return cls(whitener @ projections, whitener, eigenvectors[:, ~is_kept], residual_variances)

    @property
    def rank(self) -> int:
        """The rank of the design."""
        return int(self.whitener.shape[1])

    def compute_residuals(
        self, table: FloatArray, chunk: Chunk, df: float, exponent: float = 0.5
    ) -> tuple[FloatArray, FloatArray]:
        """Return the whitened design and the corrected residuals of `table`, the weighted rows of `chunk`.

        A unit's residuals are multiplied by (I - H)**-`exponent`, where H is its block of the hat matrix: 0.5 gives
        HC2, and 1 gives HC3. Where H has the eigenvalue 1 the residual is always 0, so the pooled standard deviation
        on `df` degrees of freedom replaces it.
        """
        design, outputs = np.hsplit(table, [len(self.coefficients)])
        whitened, residuals = design @ self.whitener, outputs - design @ self.coefficients
        unit_starts = chunk.unit_starts * (len(table) // len(chunk.X))  # A row of X can have several consecutive rows.
        sizes = np.diff(unit_starts, append=len(table))
        for size in np.unique(sizes):
            indices = unit_starts[sizes == size, None] + np.arange(size)
            blocks = whitened.reshape(len(indices), size, -1) if indices.size == len(table) else whitened[indices]
            errors, counts = residuals[indices], chunk.unit_counts[sizes == size, None, None]
            corrected = errors + exponent / counts * (blocks @ (blocks.mT @ errors))
            if (is_large := np.einsum("gij,gij->g", blocks, blocks) > MAX_LINEARIZED_LEVERAGE * counts.ravel()).any():
                axes, singular_values, _ = np.linalg.svd(blocks[is_large], full_matrices=False)
                components = axes.mT @ errors[is_large]
                remainders = 1 - singular_values[..., None] ** 2 / counts[is_large]
                rescaled = np.where(
                    remainders > RANK_TOLERANCE,
                    components / np.maximum(remainders, RANK_TOLERANCE) ** exponent,
                    np.sqrt(self.residual_variances / df),
                )
                corrected[is_large] = errors[is_large] + axes @ (rescaled - components)
            residuals[indices] = corrected
        return whitened, residuals


def find_aliased_contrasts(contrasts: FloatArray, null_space: FloatArray) -> NDArray[np.bool_]:
    """Return which rows of `contrasts` have a component in `null_space`, so that they cannot be estimated."""
    return np.asarray(((contrasts @ null_space) ** 2).sum(axis=1) > RANK_TOLERANCE * (contrasts**2).sum(axis=1))


def summarize_influence(influence: FloatArray, chunk: Chunk) -> list[FloatArray]:
    """Return the sums of outer products and of fourth powers of `influence`, of shape (..., units, parameters)."""
    scaled = influence / np.sqrt(chunk.unit_counts)[:, None]
    squares = scaled * scaled
    return [scaled.mT @ scaled, 1 / chunk.unit_counts @ (squares * squares)]


class Estimates(NamedTuple):
    """Vectors of estimates along the last axis, with the covariance within each vector."""

    values: FloatArray
    covariance: FloatArray
    df: FloatArray  # of each variance

    @classmethod
    def from_influence(cls, values: FloatArray, sums: list[FloatArray], max_df: float) -> Self:
        """Create estimates from the totals `sums` of `summarize_influence`.

        The degrees of freedom are Satterthwaite's for normal errors, so they are few if few units have influence.
        """
        covariance, fourth_powers = sums
        df = 3 * covariance.diagonal(0, -2, -1) ** 2 / np.where(fourth_powers > 0, fourth_powers, np.inf) - 2
        return cls(values, covariance, df.clip(1, max_df))

    @property
    def standard_errors(self) -> FloatArray:
        """The standard error of each of `values`."""
        return np.sqrt(self.covariance.diagonal(0, -2, -1))

    def draw_resamples(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` resamples along a new first axis.

        They have the distribution of a bootstrap that multiplies each unit's influence by a standard normal number.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance)
        root = eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :] @ eigenvectors.mT
        deviations = rng.standard_normal((*self.values.shape[:-1], count, self.values.shape[-1])) @ root
        return self.values + np.moveaxis(deviations, -2, 0)
