"""The likelihood of a right-censored response: the interval of a censored row has no upper bound."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr, ndtri

from .._data import Response
from .._kernels import mixture
from .._kernels.mixture import MAX_LOCATION
from .._typing import Float32Array, FloatArray
from .conditional import ConditionalModel, ConditionalNetwork, NumericModel
from .hazard import HazardLoss, RiskTable
from .latent_scale import UNBOUNDED_SCORE, LatentScale, RankIntervals
from .likelihoods import LOGISTIC_SCALE, HeldOutLoss, IntervalLikelihood, ReducedRows
from .reducer import SINGLE_DRAW

# The resolution of the matching in risk sets.
MAX_RISK_SET_SIZE = 4096  # a larger risk set is represented by a systematic sample
_SCORE_OFFSETS = np.arange(9) / 16  # the scores at which the survival function is evaluated in one call
_MIN_PROBABILITY = 1e-12
_MARGINAL_OUTPUTS = np.repeat([0.0, np.log(LOGISTIC_SCALE), 0.0], mixture.COMPONENT_COUNT)  # mean 0 and variance 1


def _compute_cumulative_hazards(probabilities: FloatArray) -> FloatArray:
    """Return -log(1 - `probabilities`), bounded so that it is finite."""
    return -np.log(np.maximum(1 - probabilities, _MIN_PROBABILITY))


def _get_intervals(intervals: RankIntervals, y: Response, origin: NDArray[Any] | None) -> FloatArray:
    """Return the lower and upper score of each row of `y`. A censored row has all scores after those of its time."""
    assert y.events is not None
    times = y.to_numeric(origin)
    scores = intervals.get_intervals(times)
    scores[~y.events, 0] = intervals.edges[np.searchsorted(intervals.values[:-1], times[~y.events], "right")]
    scores[~y.events, 1] = UNBOUNDED_SCORE
    return scores


def _find_scores(outputs: Float32Array, weights: FloatArray, start: float, hazards: FloatArray) -> FloatArray:
    """Return the scores at which the rows `outputs`, at risk at the score `start`, reach the cumulative `hazards`."""
    scores, curve, initial_survival = np.full(1, start), np.zeros(1), np.ones((len(outputs), 1))
    cdf = np.empty((len(outputs), len(_SCORE_OFFSETS)))
    while curve[-1] < hazards[-1] and scores[-1] < MAX_LOCATION:
        # The steps are wider while the rows have almost no hazard, as they do far in the lower tail.
        grid = scores[-1] + _SCORE_OFFSETS * (4 if scores[-1] < -3 else 1)
        mixture.compute_latent_cdf(outputs, SINGLE_DRAW, grid, cdf)
        if len(scores) == 1 and start > -MAX_LOCATION:
            initial_survival = np.maximum(1 - cdf[:, :1], _MIN_PROBABILITY)
        probabilities = 1 - weights @ ((1 - cdf[:, 1:]) / initial_survival) / weights.sum()
        scores, curve = np.r_[scores, grid[1:]], np.r_[curve, _compute_cumulative_hazards(probabilities)]
    return np.interp(hazards, np.maximum.accumulate(curve), scores).clip(max=MAX_LOCATION)


class CensoredLikelihood(IntervalLikelihood):
    """The event times occupy the intervals of their Kaplan-Meier distribution, and all later times one more interval.

    That interval has the value of the last event time, the horizon, so the mean of y is the restricted mean.
    """

    def __init__(self, y: Response, weights: FloatArray) -> None:
        assert y.events is not None
        self.hazard = HazardLoss.from_response(y, weights)
        self.origin = self.hazard.origin
        risk_table = RiskTable.from_times(y.to_numeric(self.origin), y.events, weights)
        # If every row at risk has its event at the horizon, that does not show that the censored rows had theirs.
        if risk_table.hazards[-1] > 1 - 1e-9:
            risk_table.risk_weights[-1] += weights.mean()
        cdf = risk_table.estimate_cdf(risk_table.times)
        edges = ndtri(cdf).clip(1 - MAX_LOCATION, MAX_LOCATION - 1)
        values = np.r_[risk_table.times, risk_table.times[-1]]
        self.marginal_intervals = RankIntervals(values, np.r_[-UNBOUNDED_SCORE, edges, UNBOUNDED_SCORE])
        self.intervals = self.marginal_intervals.add_value_offsets()
        self.scale = LatentScale.from_intervals(self.marginal_intervals)
        self.mean = float(values @ np.diff(cdf, prepend=0.0, append=1.0))
        self.slice_scores = edges[risk_table.find_slice_ends() - 1]  # at the end of each slice of `hazard`

    def encode_targets(self, y: Response) -> FloatArray:
        """Return the lower and upper latent score of each row."""
        return _get_intervals(self.intervals, y, self.origin)

    def _match_risk_sets(self, outputs: Float32Array, rows: ReducedRows) -> LatentScale:
        """Move the knots so that the rows at risk in each slice of time are expected to have the observed hazard.

        The average of the distributions in `outputs` need not be the Kaplan-Meier curve, which is biased if the
        censoring depends on X. A row that is censored within a slice counts by the fraction for which it was at risk.
        """
        encoded = self.hazard.encode_response(rows.y)
        order = np.argsort(encoded[:, -1], kind="stable")
        knot_hazards = _compute_cumulative_hazards(ndtr(self.scale.scores))
        slice_hazards = np.r_[0.0, _compute_cumulative_hazards(ndtr(self.slice_scores))]
        knot_slices = np.searchsorted(self.slice_scores[:-1], self.scale.scores)
        scores, start = np.empty(len(knot_slices)), -MAX_LOCATION
        edges = self.hazard.edges
        for s, first in enumerate(np.searchsorted(encoded[order, -1], edges[:-1], "right").clip(max=len(order) - 1)):
            step = (len(order) - first - 1) // MAX_RISK_SET_SIZE + 1
            indices = order[first + step // 2 :: step]
            fractions = ((encoded[indices, -1] - edges[s]) / (edges[s + 1] - edges[s] or 1.0)).clip(1e-9, 1)
            assert rows.y.events is not None
            weights = rows.weights[indices] * np.where(rows.y.events[indices], 1.0, fractions)
            hazards = np.r_[knot_hazards[knot_slices == s], slice_hazards[s + 1]] - slice_hazards[s]
            *scores[knot_slices == s], start = _find_scores(outputs[indices], weights, start, hazards)
        return self.scale._replace(scores=scores)

    def make_model(self, network: ConditionalNetwork, rows: ReducedRows) -> NumericModel:
        """Return the model that expects the observed number of events in each risk set of `rows`."""
        outputs = network.compute_outputs(rows.inputs)
        if rows.inputs.shape[1]:
            scale = self._match_risk_sets(outputs, rows)
        else:  # all rows have the Kaplan-Meier distribution
            scale = self.scale.match_marginal(outputs, rows.weights)
        return NumericModel(network, scale, self.origin, self.mean, is_censored=True)

    def compute_log_ratios(self, model: ConditionalModel, rows: ReducedRows) -> FloatArray:
        """Return the log of each row's likelihood under `model`, relative to that under the Kaplan-Meier curve."""
        assert isinstance(model, NumericModel)
        intervals = _get_intervals(self.marginal_intervals, rows.y, self.origin)
        knots, matched_knots = (
            np.r_[-UNBOUNDED_SCORE, scale.scores, UNBOUNDED_SCORE] for scale in (self.scale, model.scale)
        )
        locations, log_scales, weights = np.hsplit(model.network.compute_outputs(rows.inputs).astype(np.float64), 3)
        distances = np.interp(intervals, knots, matched_knots).T[:, :, None] - locations.clip(
            -MAX_LOCATION, MAX_LOCATION
        )
        lower, upper = expit(distances / np.exp(log_scales.clip(mixture.MIN_LOG_SCALE, mixture.MAX_LOG_SCALE)))
        likelihoods = (weights * (upper - lower)).sum(axis=1)
        return np.log((likelihoods + _MIN_PROBABILITY) / (np.diff(ndtr(intervals))[:, 0] + _MIN_PROBABILITY))

    def compute_held_out_loss(self, models: list[ConditionalModel], folds: list[ReducedRows]) -> HeldOutLoss:
        """Return 1 minus the likelihood-ratio R^2 of each of `models` on its fold, with a baseline of 1."""
        deviances = -2 * np.concatenate(list(map(self.compute_log_ratios, models, folds)))
        mean_deviance = np.average(deviances, weights=np.concatenate([rows.weights for rows in folds]), keepdims=True)
        return HeldOutLoss(1 - self.hazard.to_scores(mean_deviance).item(), 1.0)


class TemperedLikelihood(CensoredLikelihood):
    """The likelihood of a censored response whose reduced predictors are strongly overfitted."""

    def get_dispersion_map(self, log_dispersion: float) -> tuple[FloatArray, FloatArray]:
        """Divide the outputs by the temperature exp(`log_dispersion`), about those of the marginal distribution.

        Wider components alone would change the marginal distribution, and matching the risk sets would then undo them.
        """
        factor = np.exp(-log_dispersion)
        return np.full(mixture.OUTPUT_COUNT, factor), (1 - factor) * _MARGINAL_OUTPUTS

    def compute_dispersion_gradients(self, outputs: Float32Array, targets: FloatArray) -> FloatArray:
        """Return the derivative along the line from `outputs` to those of the marginal distribution."""
        return (self._compute_errors(outputs, targets).T * (_MARGINAL_OUTPUTS - outputs)).sum(axis=1)
