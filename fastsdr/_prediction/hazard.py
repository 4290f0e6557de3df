"""The likelihood of right-censored times, for a hazard that is a multiple of the Nelson-Aalen hazard of all rows.

The times are cut into slices with about equal numbers of events. In slice s, the log of row i's hazard ratio is
`predictions[i] @ basis[s]`, a polynomial in the rank of the slice. The row's number of events there is treated as
Poisson, with an exposure equal to the increase in the Nelson-Aalen cumulative hazard while it was at risk. The
likelihood is valid however censoring depends on X, provided that it is independent of the event time given X.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._data import Response
from .._kernels.training import MAX_EXPECTED_EVENTS, set_hazard_errors
from .._typing import Float32Array, FloatArray, IntArray
from .decoders import choose_origin

TIME_SLICE_COUNT = 16  # slices of the times with equal numbers of events
TIME_TERM_COUNT = 3  # terms of the polynomial: proportional hazards, a trend and a curvature


class RiskTable(NamedTuple):
    """The sorted distinct event times, the weight of the events at each, and that of the rows at risk there."""

    times: FloatArray
    event_weights: FloatArray
    risk_weights: FloatArray

    @classmethod
    def from_times(cls, times: FloatArray, events: NDArray[np.bool_], weights: FloatArray) -> Self:
        """Tabulate `times`. A row that is censored at an event time is at risk at that time.

        Without events, as in a subsample, the table has the last time with a weight of 0.
        """
        distinct_times, indices = np.unique(times, return_inverse=True)
        event_weights = np.bincount(indices, weights * events)
        risk_weights = np.bincount(indices, weights)[::-1].cumsum()[::-1]
        has_event = event_weights > 0
        has_event[-1] |= not has_event.any()
        return cls(distinct_times[has_event], event_weights[has_event], risk_weights[has_event])

    @property
    def hazards(self) -> FloatArray:
        """The fraction of the rows at risk that have their event, at each of `times`."""
        return np.minimum(self.event_weights / self.risk_weights, 1.0)

    def estimate_cdf(self, query_times: FloatArray) -> FloatArray:
        """Return the Kaplan-Meier estimate of P(time <= t), for each t in `query_times`."""
        return 1 - np.r_[1.0, np.cumprod(1 - self.hazards)][np.searchsorted(self.times, query_times, "right")]

    def find_slice_ends(self) -> IntArray:
        """Return the index in `times` after each slice, for slices of about equal event weight.

        The last of those is halved repeatedly, because it spans a long time in which the rows at risk change greatly.
        """
        cumulative = self.event_weights.cumsum()
        levels = np.arange(1, TIME_SLICE_COUNT) / TIME_SLICE_COUNT * self.event_weights.sum() * (1 - 1e-9)
        count, ends = len(cumulative), (np.searchsorted(cumulative, levels) + 1).clip(max=len(cumulative))
        remaining_counts = (count - ends[-1]) >> np.arange(1, TIME_SLICE_COUNT)
        return np.unique(np.r_[ends, count - remaining_counts[remaining_counts > TIME_TERM_COUNT], count])


def compute_expected_events(exposures: FloatArray, log_ratios: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the first term of the Poisson loss, and its derivative in `log_ratios`, the expected number of events.

    Beyond `MAX_EXPECTED_EVENTS`, the term is linear in the log ratio, which bounds the influence of a row.
    """
    expected = exposures * np.exp(np.minimum(log_ratios, 100.0))
    bounded = np.minimum(expected, MAX_EXPECTED_EVENTS)
    if not (is_large := expected > bounded).any():
        return expected, expected
    expected[is_large] = MAX_EXPECTED_EVENTS * (1 + np.log(expected[is_large] / MAX_EXPECTED_EVENTS))
    return expected, bounded


class HazardLoss(NamedTuple):
    """The encoding of a censored response as outputs, and the loss of predictions given them.

    The outputs are the martingale residuals along each column of `basis`, followed by the cumulative hazard at the
    row's time. If the event time is independent of X, the residuals have mean 0 given X, whatever the censoring, and
    variance 1 overall. Near 0, the loss is therefore the squared error of predicting them. The last column of the
    predictions is ignored.
    """

    origin: NDArray[Any] | None
    times: FloatArray  # of the events, measured from `origin`
    cumulative_hazards: FloatArray  # before the first of `times`, and at each
    edges: FloatArray  # of the slices, as cumulative hazards
    basis: FloatArray  # one row per slice; orthonormal under `event_fractions`, with a constant first column
    event_fractions: FloatArray  # the weight of each slice's events, as a fraction of that of all rows

    @classmethod
    def from_response(cls, y: Response, weights: FloatArray) -> Self:
        """Create the loss for the rows `y` with `weights`."""
        assert y.events is not None
        origin = choose_origin(y)
        risk_table = RiskTable.from_times(y.to_numeric(origin), y.events, weights / weights.sum())
        bounds = np.r_[0, risk_table.find_slice_ends()]
        cumulative_hazards = np.r_[0.0, risk_table.hazards.cumsum()]
        fractions = np.add.reduceat(risk_table.event_weights, bounds[:-1]) if y.events.any() else np.ones(1)
        ranks = (fractions.cumsum() - fractions / 2) / fractions.sum()
        powers = np.vander(ranks, min(TIME_TERM_COUNT, len(ranks)), increasing=True)
        triangle = np.linalg.qr(powers * np.sqrt(fractions)[:, None], "r")
        basis = powers @ np.linalg.inv(triangle) * np.sign(triangle.diagonal())
        return cls(origin, risk_table.times, cumulative_hazards, cumulative_hazards[bounds], basis, fractions)

    @property
    def term_count(self) -> int:
        """The number of columns of `basis`."""
        return int(self.basis.shape[1])

    def to_kernel_table(self) -> Float32Array:
        """Return `TrainingData.hazard_table`."""
        return np.array([self.edges[:-1], np.diff(self.edges), *self.basis.T], np.float32, order="C")

    def _find_slices(self, cumulative_hazards: FloatArray) -> IntArray:
        """Return the slice of each of `cumulative_hazards`."""
        return np.searchsorted(self.edges[1:-1], cumulative_hazards)

    def encode_response(self, y: Response) -> FloatArray:
        """Return the outputs for `y`."""
        assert y.events is not None
        hazards = self.cumulative_hazards[np.searchsorted(self.times, y.to_numeric(self.origin), "right")]
        slices = self._find_slices(hazards)
        increments = np.diff(self.edges)[:, None] * self.basis
        earlier_integrals = increments.cumsum(axis=0) - increments
        residuals = (y.events - (hazards - self.edges[slices]))[:, None] * self.basis.take(slices, axis=0)
        return np.c_[residuals - earlier_integrals.take(slices, axis=0), hazards]

    def compute_exposures(self, outputs: FloatArray) -> FloatArray:
        """Return the exposure of each row of `outputs` in each slice."""
        return np.minimum(np.maximum(outputs[:, -1:] - self.edges[:-1], 0.0), np.diff(self.edges))

    def count_events(self, outputs: FloatArray) -> FloatArray:
        """Return the number of events, 0 or 1, of each row of `outputs` in each slice."""
        events = (outputs[:, 0] / self.basis[0, 0] + outputs[:, -1]).round()
        return np.eye(len(self.basis)).take(self._find_slices(outputs[:, -1]), axis=0) * events[:, None]

    def compute_log_ratios(self, predictions: FloatArray) -> FloatArray:
        """Return the log hazard ratio of each row of `predictions` in each slice."""
        return predictions[:, : self.term_count] @ self.basis.T

    def compute_deviances(self, log_ratios: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return each row's deviance under `log_ratios`, minus that under ratios of 1."""
        exposures = self.compute_exposures(outputs)
        expected, _ = compute_expected_events(exposures, log_ratios)
        return 2 * (expected - exposures - self.count_events(outputs) * log_ratios).sum(axis=1)

    def compute_errors(self, predictions: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return the gradient in `predictions` of each row's negative log-likelihood."""
        predicted, observed = (np.ascontiguousarray(rows.T, np.float32) for rows in (predictions, outputs))
        errors = np.zeros_like(observed)
        set_hazard_errors(self.to_kernel_table(), predicted, observed, errors, np.empty(len(outputs), np.float32))
        return errors.T.astype(np.float64)

    def draw_errors(self, predictions: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return random errors whose covariance is the Fisher information of each row of `predictions`.

        The information is that under the same censoring for all rows.
        """

        def compute_event_probabilities(hazards: FloatArray) -> FloatArray:
            """Return the probability of an event in each slice without censoring, from the increases `hazards`."""
            return np.exp(hazards - hazards.cumsum(axis=-1)) * -np.expm1(-hazards)

        widths = np.diff(self.edges)
        _, hazards = compute_expected_events(widths, self.compute_log_ratios(predictions))
        ratios = compute_event_probabilities(hazards) / (compute_event_probabilities(widths) + 1e-300)
        signs = rng.choice(np.array([-1.0, 1.0]), ratios.shape)
        return np.c_[signs * np.sqrt(ratios * self.event_fractions) @ self.basis, np.zeros(len(signs))]

    def to_scores(self, mean_deviances: FloatArray) -> FloatArray:
        """Return 1 - exp(deviance per event), a likelihood-ratio R^2, for `mean_deviances` per row."""
        return -np.expm1(np.minimum(mean_deviances / self.event_fractions.sum(), 100.0))
