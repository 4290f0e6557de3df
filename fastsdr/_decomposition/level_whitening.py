"""Partial SIR for levels whose covariances differ (Wen and Cook 2007).

In a level with covariance S of z, the slice means m_s span S times the reduction. So S^-1 m_s replaces m_s.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._data import Dataset
from .._kernels.chi_square_tail import compute_weighted_chi_square_tail
from .._moments.map_reduce import Projection
from .._typing import FloatArray
from .sliced import SlicedAnalysis
from .whitening import Whitening

HOMOGENEITY_ALPHA = 0.01  # The significance level of the test that the levels share one covariance.
# A level's own covariance is used only if its effective sample size reaches both of these.
MIN_LEVEL_SIZE = 30
MIN_LEVEL_ROWS_PER_COLUMN = 5
MIN_RELATIVE_VARIANCE = 1e-9  # A level is singular if a direction has less than this fraction of the pooled variance.


class LevelCovariance(NamedTuple):
    """The covariance S of the pooled whitened predictors z in one level."""

    proportion: float  # the level's fraction of the total weight
    variances: FloatArray  # the eigenvalues of S, in ascending order
    axes: FloatArray  # its eigenvectors
    sampling_variance: float  # the sum of the sampling variances of its entries

    def compute_power(self, exponent: float) -> FloatArray:
        """Return S raised to `exponent`."""
        return self.axes * self.variances**exponent @ self.axes.T

    def compute_scaled_inverse(self) -> FloatArray:
        """Return S^-1, scaled so that it preserves the total variance of z.

        The factor does not change the span. Without it, the noise of a level with small variances would dominate.
        """
        return self.compute_power(-1.0) / np.sqrt(np.mean(1 / self.variances))


def has_enough_rows(effective_n: float, rank: int) -> bool:
    """Return whether a level of `effective_n` rows can estimate its own covariance of `rank` columns."""
    return effective_n >= max(MIN_LEVEL_SIZE, MIN_LEVEL_ROWS_PER_COLUMN * rank)


def compute_level_covariance(
    batches: Iterable[Dataset], mean: FloatArray, proportion: float, whitening: Whitening
) -> LevelCovariance | None:
    """Return the covariance of the `batches` of one level about their scaled `mean`, or None if it is singular."""
    projection = Projection(whitening.scaler, whitening.matrix, mean @ whitening.matrix)
    gram = np.zeros((whitening.rank, whitening.rank))
    total_weight = deviation_sum = 0.0
    for batch in batches:
        z, weights = projection(batch.X, batch.threads), batch.get_full_weights()
        squared_norms = np.einsum("ij,ij->i", z, z)
        gram += z.T * weights @ z
        total_weight += float(weights.sum())
        squared_weights = batch.weight_norms**2 if batch.has_frequencies else weights**2
        deviation_sum += float(squared_weights @ ((squared_norms - 1) ** 2 + whitening.rank - 1))  # |zz' - I|^2
    variances, axes = np.linalg.eigh(gram / total_weight)
    if variances[0] < MIN_RELATIVE_VARIANCE:
        return None
    return LevelCovariance(proportion, variances, axes, deviation_sum / total_weight**2)


def compute_homogeneity_p_value(covariances: list[LevelCovariance], level_count: int) -> float:
    """Test that `covariances`, of some of `level_count` levels, all equal the pooled covariance I.

    The Wald statistic, the sum of proportion * |S - I|^2, is compared with a chi-square. Its scale comes from the
    fourth moments of the rows, because the normal-theory scale would mistake heavy tails for unequal covariances.
    """
    if not covariances or level_count == 1:
        return 1.0
    rank = len(covariances[0].variances)
    df = min(len(covariances), level_count - 1) * rank * (rank + 1) // 2
    statistic = sum(level.proportion * float(((level.variances - 1) ** 2).sum()) for level in covariances)
    null_mean = sum(level.proportion * (1 - level.proportion) * level.sampling_variance for level in covariances)
    return compute_weighted_chi_square_tail(df * statistic / null_mean, np.ones(1), float(df)) if null_mean > 0 else 1.0


@dataclass
class LevelWhitenedAnalysis(SlicedAnalysis):
    """An analysis in which the levels in `level_covariances` were multiplied by their scaled inverse covariances."""

    level_covariances: dict[int, LevelCovariance] = field(default_factory=dict)

    def compute_general_statistics(self) -> FloatArray:
        """Return, for each m, the effective row count times the sum of the trailing eigenvalues."""
        return super().compute_statistics()

    def compute_statistics(self) -> FloatArray:
        """Return, for each m, the squared distance of the slice means from m directions, in each level's own metric.

        Unlike the sum of the trailing eigenvalues, this has the normal-theory null distribution.
        """
        vectors = self.spectrum.vectors
        terms = np.zeros(vectors.shape[1])
        for level in np.unique(np.asarray(self.slice_levels)).tolist():
            is_in_level = self.slice_levels == level
            means, basis = self.slices.means[is_in_level], vectors
            if covariance := self.level_covariances.get(level):
                root = covariance.compute_power(0.5)
                means = means @ root * np.sqrt(np.mean(1 / covariance.variances))
                basis = np.linalg.qr(root @ vectors).Q
            terms += self.slices.proportions[is_in_level] @ (means @ basis) ** 2
        return self.whitening.effective_n * np.cumsum(terms[::-1])[::-1]
