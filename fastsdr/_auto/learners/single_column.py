"""The single-column learner: one heavy-tailed column as the direction, with a link that is fitted on its ranks.

If a column spans many orders of magnitude, the other links cannot resolve its small values, and correlated columns
then appear to be further directions.
"""

from typing import NamedTuple

import numpy as np

from ..._moments.slicing import assign_slices
from ..._typing import FloatArray, IntArray
from ..models import Learner, Model, TrainingSet


class PiecewiseLinearLink(NamedTuple):
    """For each output, linear interpolation between its `values` at the `knots` of one reduced predictor."""

    knots: FloatArray
    values: FloatArray  # one row per output

    @property
    def name(self) -> str:
        """The value of `Fit.found_by`."""
        return "piecewise linear"

    def compute_outputs(self, u: FloatArray) -> FloatArray:
        """Predict the outputs for each row of `u`."""
        return np.column_stack([np.interp(u[:, 0], self.knots, values) for values in self.values])

    def compute_negative_gradient(self, u: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return zeros, because the direction is constrained to one column."""
        return np.zeros_like(u)

    def compute_expected_hessian(self, u: FloatArray, weights: FloatArray) -> FloatArray:
        """Return a unit matrix, because the scale of a single direction's Hessian has no effect."""
        return np.ones((1, 1))


def _fit_link(column: FloatArray, training: TrainingSet) -> tuple[PiecewiseLinearLink, float]:
    """Return the link through the means of about 2 n^(1/3) quantile bins, and the sum of squares that it explains."""
    weights = training.normalized_weights
    bin_count = round(2 * len(column) ** (1 / 3))
    edges = np.unique(np.sort(column)[np.arange(1, bin_count) * len(column) // bin_count])
    labels = assign_slices(column, edges).astype(np.intp)
    bin_weights = np.bincount(labels, weights)
    is_used = bin_weights > 0
    sums = np.array([np.bincount(labels, weights * values)[is_used] for values in (column, *training.outputs.T)])
    means = sums / bin_weights[is_used]
    return PiecewiseLinearLink(means[0], means[1:]), float((sums * means)[1:][training.targets.is_scored_output].sum())


def _find_heavy_tailed_columns(training: TrainingSet) -> IntArray:
    """Return the indices of the columns whose variance comes from a few rows, except for those with two values."""
    if training.columns.is_dual or training.shrinkage:
        return np.empty(0, np.int64)
    return training.columns.heavy_tailed_indices


def _fit_model(training: TrainingSet) -> Model:
    """Return the model of the heavy-tailed column that explains the most."""
    values = training.columns.values
    fits = {j: _fit_link(values[training.row_indices, j], training) for j in _find_heavy_tailed_columns(training)}
    best_index = max(fits, key=lambda j: fits[j][1])
    return Model(np.eye(values.shape[1], 1, -best_index), fits[best_index][0])


SINGLE_COLUMN = Learner(
    is_applicable=lambda training, dimension: (dimension or 1) == 1 and len(_find_heavy_tailed_columns(training)) > 0,
    fit_path=lambda training, dimension: [_fit_model(training)],
    refit=lambda training, model: _fit_model(training),
)
