"""SIR for right-censored times, after the counting-process estimator of Sun, Zhu, Wang and Zeng (2019).

Slice s of the event times has d_s events. Averaged over those events,

- g_s is the event's x minus the mean of x over the rows that are at risk at its time, and
- C_s is the covariance of x over those rows.

Then b_s = C_s^-1 g_s is the least-squares slope of the hazard on x. With C = sum d_s C_s / d, the directions are the
leading eigenvectors of C (sum d_s b_s b_s' / d) C relative to C. Each C_s is regularized toward C first.

C_s must exclude the variance between the means of different risk sets. Those means drift along the directions on which
the censoring depends, and the drift would enter b_s.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from .._data import Dataset, Options, Response, SliceSpec, TooFewRowsError
from .._moments.risk_sets import RiskSets
from .._moments.sampling import MergeableSample
from .._moments.source import Source
from .._typing import FloatArray
from .analysis import Analysis, Estimator
from .compiled_solver import Directions, Spectrum
from .whitening import Whitening, compute_checked_whitening, compute_whitened_covariance

DEFAULT_SLICE_COUNT = 4
MIN_DEFAULT_EVENT_COUNT = 10  # the minimum number of events per slice under default slicing
# C_s is averaged with C, which counts as this many events per column of X. The inverse of C_s alone is unstable in late
# slices, whose risk sets are small. The bias is of order p / d_s, which is below the standard error.
PRIOR_EVENTS_PER_COLUMN = 2
# The lower bound on the eigenvalues of C_s relative to C. It applies if a column is nearly constant in the risk sets of
# one slice, as for a level whose rows all end early.
MIN_RELATIVE_VARIANCE = 0.1
# A direction is omitted if its variance under C is below this fraction of its variance over all rows.
MIN_RISK_VARIANCE = 1e-6


class HazardSlopes(NamedTuple):
    """The slopes b_s, in the coordinates `z @ basis`, in which C is the identity."""

    basis: FloatArray
    inverse_covariances: FloatArray | None  # C_s^-1 for each slice; None if all are the identity
    scaled_slopes: FloatArray  # row s is sqrt(d_s) b_s


def _estimate_slopes(risk_sets: RiskSets, whitening: Whitening) -> HazardSlopes:
    """Return the slopes of the hazard in the slices of `risk_sets`, with the shrinkage of `whitening`."""
    W, shrinkage = whitening.matrix, whitening.shrinkage
    d = risk_sets.slice_event_weights
    g = risk_sets.average_over_events(risk_sets.event_means - risk_sets.risk_means) @ W
    if shrinkage and risk_sets.moments.row_counts[1::2].sum() <= len(d) * whitening.rank:
        # A slice has too few events for its own covariance, so the shrunk covariance of all rows replaces each C_s.
        return HazardSlopes(np.eye(whitening.rank), None, np.sqrt(d)[:, None] * g)
    C = W.T @ risk_sets.compute_risk_covariances() @ W
    if shrinkage:
        C = np.eye(whitening.rank) + (1 - shrinkage) * (C - compute_whitened_covariance(whitening))

    variances, axes = np.linalg.eigh(np.tensordot(d / d.sum(), C, 1))
    is_kept = variances > MIN_RISK_VARIANCE
    if not is_kept.any():
        raise TooFewRowsError(
            "X is constant over the rows that are at risk at each event, so there is nothing to estimate"
        )
    basis = axes[:, is_kept] / np.sqrt(variances[is_kept])
    variances, axes = np.linalg.eigh(basis.T @ C @ basis)
    prior_weight = PRIOR_EVENTS_PER_COLUMN * basis.shape[1]
    variances = (d[:, None] * variances + prior_weight) / (d[:, None] + prior_weight)
    inverse_covariances = axes / np.maximum(variances, MIN_RELATIVE_VARIANCE)[:, None] @ axes.mT
    b = np.matvec(inverse_covariances, g @ basis)
    return HazardSlopes(basis, inverse_covariances, np.sqrt(d)[:, None] * b)


def _resolve_slices(options: Options, event_count: int, p: int) -> SliceSpec:
    """Return `options.slices`, or the default slice count for `event_count` events and `p` columns."""
    if options.slices.cuts is not None and len(options.slices.cuts) == 0:  # as for resamples of a fit with one slice
        return SliceSpec(slice_count=1)
    if options.slices.argument is not None:
        return options.slices
    default_count = min(DEFAULT_SLICE_COUNT, event_count // MIN_DEFAULT_EVENT_COUNT)
    return SliceSpec(slice_count=max(default_count, min(options.dimension or 0, p), 1))


class CensoredEstimator(Estimator):
    """SIR for a response with `events`. It has no compiled solver."""

    uses_slices = True

    def check_options(self, options: Options) -> None:
        """Raise ValueError for `slices="classes"`."""
        if options.slices.response_type:
            raise ValueError(
                f"with events, slices must be None, a count or cut points, not {options.slices.response_type!r}"
            )

    def make_solver(self, choose_dimension: object) -> NoReturn:
        """Raise TypeError, because only `analyze` supports events."""
        raise TypeError("SIR for censored times has no compiled solver")

    def make_slice_rule(self, y: Response, p: int, options: Options) -> None:
        """Return None, because only `analyze` supports events."""

    def analyze(
        self, source: Source, options: Options, needs_test: bool = False, whitening: Whitening | None = None
    ) -> CensoredAnalysis:
        """Slice the event times of `source`, and decompose the slopes. See `Estimator.analyze`."""
        self.check_options(options)
        if not source.metadata.event_count:  # Validated data has an event, but a sample of it may not.
            raise TooFewRowsError("the rows that were sampled to choose the dimension have no event; pass a dimension")
        slices = _resolve_slices(options, source.metadata.event_count, source.metadata.schema.p)
        risk_sets = RiskSets.from_source(source, slices, whitening.scaler if whitening else None)
        whitening = whitening or compute_checked_whitening(risk_sets.moments, options, source.is_standardized)
        return self.analyze_risk_sets(risk_sets, options, whitening)

    def analyze_risk_sets(self, risk_sets: RiskSets, options: Options, whitening: Whitening) -> CensoredAnalysis:
        """Return the analysis of `risk_sets` in the span of `whitening`."""
        slopes = _estimate_slopes(risk_sets, whitening)
        event_weight = risk_sets.slice_event_weights.sum()
        _, singular_values, right_vectors = np.linalg.svd(slopes.scaled_slopes, full_matrices=False)
        values = np.pad(singular_values**2 / event_weight, (0, whitening.rank - len(singular_values)))
        # QR keeps the span of every number of leading vectors, and makes the reduced predictors uncorrelated.
        vectors = np.ascontiguousarray(np.linalg.qr(slopes.basis @ right_vectors.T).Q)
        # The negative martingale residual increases with the time, and has variance event_weight / effective_n.
        total_score = risk_sets.event_weights @ (risk_sets.event_means - risk_sets.risk_means)
        return CensoredAnalysis(
            estimator=self,
            source=risk_sets.source,
            options=options,
            whitening=whitening,
            spectrum=Spectrum(values, vectors),
            total_weight=float(risk_sets.moments.weights.sum()),
            slice_statistics=risk_sets.get_slice_statistics(),
            trend=-total_score / np.sqrt(event_weight * whitening.effective_n),
            risk_sets=risk_sets,
            slopes=slopes,
        )


@dataclass
class CensoredAnalysis(Analysis):
    """The result of `CensoredEstimator.analyze`."""

    estimator: CensoredEstimator
    risk_sets: RiskSets
    slopes: HazardSlopes
    slope_covariance: FloatArray | None = None  # computed by the first general test

    @property
    def contrast_count(self) -> int:
        """The number of slices. Unlike the slice means of SIR, the slopes have no linear constraint."""
        return len(self.slopes.scaled_slopes)

    @property
    def max_dimension(self) -> int:
        """The number of slices, or the rank of X in the risk sets if that is lower."""
        return int(min(self.slopes.scaled_slopes.shape))

    def explain_max_dimension(self) -> str:
        """Return the reason for the value of `max_dimension`, for an error message."""
        if self.max_dimension == self.contrast_count:
            return (
                f"with events, each slice of the event times gives one direction, and there are {self.contrast_count}"
            )
        return f"X has rank {self.max_dimension} over the rows at risk"

    def get_directions(self) -> Directions:
        """Return the directions, with the eigenvalues as their importance."""
        values, vectors = self.spectrum
        return Directions(vectors, importance=values, eigenvalues=values, non_eigenvector_count=0)

    def compute_statistics(self) -> FloatArray:
        """Return d times the sum of the eigenvalues after the first m, for each m below the rank of C."""
        values = self.spectrum.values[: self.slopes.basis.shape[1]]
        return self.risk_sets.slice_event_weights.sum() * values[::-1].cumsum()[::-1]

    def compute_eigenvalue_magnitudes(self) -> FloatArray:
        """Return the first `max_dimension` eigenvalues."""
        return self.spectrum.values[: self.max_dimension]

    def get_solver_inputs(self, data: Dataset) -> NoReturn:
        """Raise ValueError, because permutations would also test whether the censoring depends on X."""
        raise ValueError(
            "with events, null must be 'general' or 'normal', not 'permutation': permuting the rows is invalid if the"
            " censoring depends on X"
        )

    def draw_balanced_sample(self, size: int) -> tuple[Dataset, SliceSpec]:
        """Return about `size` rows, and the `slices` of this analysis. The risk sets do not allow oversampling."""
        return self.source.reduce(partial(MergeableSample.from_dataset, size=size)).to_dataset(), self.options.slices
