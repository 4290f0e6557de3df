"""The monotone map between a numeric y and its latent score, and expectations of y under logistic scores.

The score starts as the normal score of y's rank. A tied value occupies an interval of scores, so that one likelihood
serves continuous, count and zero-inflated responses, and the mean needs no clipping of y.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr, ndtri

from .._kernels import mixture
from .._kernels.mixture import LOCATION_COUNT, LOCATION_STEP, MAX_LOCATION
from .._typing import Float32Array, FloatArray

VALUE_CELL_COUNT = 256  # No bin spans more than this fraction of the range of y, so wide spacings separate bins.
VALUE_SPAN = 3.0  # Scores that the range of y adds to the training targets, so that distant values stay distant.
UNBOUNDED_SCORE = 50.0  # Stands for infinity in the intervals of the smallest and the largest y.
_GRID = np.arange(LOCATION_COUNT) * LOCATION_STEP - MAX_LOCATION


@cache
def _get_logistic_spectra() -> NDArray[np.complex128]:
    """Return the Fourier transform of the logistic CDF at each scale of the grid, over all differences of locations."""
    differences = np.fft.ifftshift(np.arange(-LOCATION_COUNT, LOCATION_COUNT)) * LOCATION_STEP
    scales = np.exp(np.linspace(mixture.MIN_LOG_SCALE, mixture.MAX_LOG_SCALE, mixture.SCALE_COUNT))
    return np.fft.rfft(expit(differences / scales[:, None]))


class RankIntervals(NamedTuple):
    """The sorted distinct values of y. Value j occupies the normal scores from `edges[j]` to `edges[j + 1]`."""

    values: FloatArray
    edges: FloatArray

    @classmethod
    def from_response(cls, y: FloatArray, weights: FloatArray) -> Self:
        """Return the intervals of the weighted empirical distribution of `y`."""
        values, indices = np.unique(y, return_inverse=True)
        cumulative = np.bincount(indices, weights).cumsum()
        inner_edges = ndtri(cumulative[:-1] / cumulative[-1]).clip(1 - MAX_LOCATION, MAX_LOCATION - 1)
        return cls(values, np.r_[-UNBOUNDED_SCORE, inner_edges, UNBOUNDED_SCORE])

    def add_value_offsets(self) -> Self:
        """Return these intervals with y, scaled to the range `VALUE_SPAN`, added to the edges; ranks hide spacings."""
        if self.values[0] == self.values[-1]:
            return self
        halves = self.values / 2 - self.values[np.searchsorted(self.edges, 0.0) - 1] / 2
        offsets = (halves[1:] + halves[:-1]) / (halves[-1] - halves[0]) * (VALUE_SPAN / 2)
        return self._replace(edges=self.edges + np.pad(offsets, 1))

    def get_intervals(self, y: FloatArray) -> FloatArray:
        """Return the lower and upper score of each of `y`, as columns. Another value gets those of a neighbor."""
        indices = np.searchsorted(self.values, y).clip(max=len(self.values) - 1)
        lower = self.edges[indices]
        return np.c_[lower, np.maximum(self.edges[indices + 1], lower + 1e-6)]  # positive in float32 too


class LatentScale(NamedTuple):
    """y as a nondecreasing, piecewise linear function of its score, which is constant beyond the outer knots."""

    scores: FloatArray
    values: FloatArray

    @classmethod
    def from_intervals(cls, intervals: RankIntervals) -> Self:
        """Compress `intervals` into bins that are narrow in both score and value. A common value keeps its own bin."""
        values, edges = intervals
        if len(values) == 1:
            return cls(np.zeros(2), np.repeat(values, 2))
        is_wide = np.diff(edges) > LOCATION_STEP / 2
        score_cells = np.floor(edges[:-1] / LOCATION_STEP + 0.5)
        value_cells = np.floor(
            (values / 2 - values[0] / 2) / (values[-1] / 2 - values[0] / 2 or 1.0) * VALUE_CELL_COUNT
        )
        is_last = is_wide[:-1] | is_wide[1:] | (np.diff(score_cells) > 0) | (np.diff(value_cells) > 0)
        last = np.flatnonzero(is_last)
        return cls(np.repeat(edges[last + 1], 2), np.c_[values[last], values[last + 1]].ravel())

    def to_values(self, scores: FloatArray) -> FloatArray:
        """Return y at `scores`."""
        return np.interp(scores, self.scores, self.values, left=self.values[0])

    def to_scores(self, thresholds: FloatArray) -> FloatArray:
        """Return the largest score at which y is at most each of `thresholds`; infinite beyond the range of y."""
        upper = np.searchsorted(self.values, thresholds, "right").clip(1, len(self.values) - 1)
        spacings = self.values[upper] - self.values[upper - 1]
        offsets = thresholds.clip(self.values[0], self.values[-1]) - self.values[upper - 1]
        fractions = offsets / np.where(spacings > 0, spacings, np.inf)
        scores = self.scores[upper - 1] + fractions * (self.scores[upper] - self.scores[upper - 1])
        return np.select([thresholds < self.values[0], thresholds >= self.values[-1]], [-np.inf, np.inf], scores)

    def tabulate_means(self) -> FloatArray:
        """Return the mean of y under a logistic score, for each scale and location of the grid.

        y is a sum of steps, each of which adds its height times the probability of exceeding it: a convolution.
        """
        positions = ((self.scores[1:] + self.scores[:-1]) / 2 + MAX_LOCATION) / LOCATION_STEP
        cells = positions.astype(np.int64).clip(0, LOCATION_COUNT - 2)
        size = self.values[-1] - self.values[0] or 1.0
        heights = np.diff(self.values) / size
        steps = np.bincount(cells, heights * (1 + cells - positions), LOCATION_COUNT)
        steps += np.bincount(cells + 1, heights * (positions - cells), LOCATION_COUNT)
        fractions = np.fft.irfft(_get_logistic_spectra() * np.fft.rfft(steps, 2 * LOCATION_COUNT))[:, :LOCATION_COUNT]
        return self.values[0] + size * fractions.clip(0, 1)

    def match_marginal(self, outputs: Float32Array, weights: FloatArray) -> Self:
        """Move the knots so that the distributions in `outputs`, averaged with `weights`, give the empirical one.

        The knots must be normal scores. The predicted means then add up to the total of y, however heavy its tail.
        """
        grid_weights = mixture.compute_grid_weights(outputs, weights / weights.sum())
        is_used = grid_weights.any(axis=1)
        spectrum = (_get_logistic_spectra()[is_used] * np.fft.rfft(grid_weights[is_used], 2 * LOCATION_COUNT)).sum(0)
        cdf = np.maximum.accumulate(np.fft.irfft(spectrum)[:LOCATION_COUNT] / grid_weights.sum())
        return self._replace(scores=np.interp(logit(ndtr(self.scores)), logit(cdf.clip(1e-14, 1 - 1e-14)), _GRID))
