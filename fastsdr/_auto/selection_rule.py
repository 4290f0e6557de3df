"""Choose a dimension and a candidate from their losses on held-out rows."""

from typing import NamedTuple

import numpy as np

from .._kernels import weights as kernels
from .._typing import FloatArray, IntArray

MIN_RELATIVE_GAIN = 0.01  # minimum gain from more directions, as a fraction of the explained loss
DIMENSION_MARGIN_SE = 0.7  # standard errors by which one more dimension must reduce the loss
CANDIDATE_MARGIN_SE = 1.0  # candidates within this many standard errors are tied
ELIMINATION_MARGIN_SE = 2.0  # a candidate is eliminated if its loss is higher by more than this many standard errors


def compute_effective_sample_size(weights: FloatArray, clusters: IntArray | None = None) -> float:
    """Return Kish's sum(w)**2 / sum(w**2). If `clusters` is given, sum `weights` per cluster first."""
    sums: FloatArray = np.ascontiguousarray(weights) if clusters is None else np.bincount(clusters, weights)
    return kernels.compute_effective_n(sums, sums)


class ValidationWeights(NamedTuple):
    """The weights of the held-out rows, which sum to 1, and their clusters."""

    normalized_weights: FloatArray
    clusters: IntArray | None

    def estimate_mean_variance(self, values: FloatArray) -> float:
        """Return the cluster-robust variance of the weighted mean of `values`."""
        deviations = (values - values @ self.normalized_weights) * self.normalized_weights
        sums = deviations if self.clusters is None else np.bincount(self.clusters, deviations)
        return float(sums @ sums)

    def is_gain_significant(self, gains: FloatArray, margin_se: float) -> bool:
        """Return whether the weighted mean of `gains` exceeds `margin_se` standard errors."""
        return bool(gains @ self.normalized_weights > margin_se * self.estimate_mean_variance(gains) ** 0.5)


class CandidateKey(NamedTuple):
    """A dimension, and a candidate's index in the order of preference."""

    dimension: int
    candidate_index: int


class CandidateRanking(NamedTuple):
    """The result of comparing candidates and dimensions by held-out loss."""

    selected: CandidateKey
    lowest_loss: CandidateKey  # may have a larger dimension than `selected`
    surviving_candidates: list[int]  # indices of the candidates that are not eliminated
    is_decisive: bool  # whether all smaller dimensions are eliminated, and no larger one gains MIN_RELATIVE_GAIN


def rank_candidates(
    losses: dict[CandidateKey, FloatArray], baseline: FloatArray, validation: ValidationWeights, is_serial: bool = False
) -> CandidateRanking:
    """Select the smallest dimension with near-minimal loss, and the first candidate tied for the lowest loss there.

    `losses` and `baseline` hold one loss per held-out row; `baseline` is that of dimension 0. If `is_serial`, a
    smaller dimension must be eliminated, because the learners' penalties assume independent rows and stop too late.
    """
    means = {key: float(row_losses @ validation.normalized_weights) for key, row_losses in sorted(losses.items())}

    def standardize_loss_difference(key: CandidateKey, reference: CandidateKey) -> float:
        """Return the mean loss of `key` minus that of `reference`, in standard errors."""
        standard_error = validation.estimate_mean_variance(losses[key] - losses[reference]) ** 0.5
        return (means[key] - means[reference]) / (standard_error or 1.0)

    best = min(means, key=means.__getitem__)
    explained_loss = max(float(baseline @ validation.normalized_weights) - means[best], 0.0)
    loss_threshold = means[best] + MIN_RELATIVE_GAIN * explained_loss
    differences = {key: standardize_loss_difference(key, best) for key in means}
    # The minimum over many dimensions is biased low, so the margin grows with the number of extra dimensions.
    margins = {key: DIMENSION_MARGIN_SE * max(best.dimension - key.dimension, 0) ** 0.5 for key in means}
    if is_serial:
        margins = {key: max(margin, ELIMINATION_MARGIN_SE) for key, margin in margins.items()}
    dimension = next(key.dimension for key in means if means[key] <= loss_threshold or differences[key] <= margins[key])
    keys_at_dimension = [key for key in means if key.dimension == dimension]
    best_at_dimension = min(keys_at_dimension, key=means.__getitem__)
    selected = next(
        key for key in keys_at_dimension if standardize_loss_difference(key, best_at_dimension) <= CANDIDATE_MARGIN_SE
    )
    survivors = {key.candidate_index for key in means if differences[key] <= ELIMINATION_MARGIN_SE or key == selected}
    is_decisive = means[selected] <= loss_threshold and all(
        differences[key] > ELIMINATION_MARGIN_SE for key in means if key.dimension < dimension
    )
    return CandidateRanking(selected, best, sorted(survivors), is_decisive)
