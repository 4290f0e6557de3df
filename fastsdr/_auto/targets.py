"""Encode each response as the outputs that a link predicts, from which y can be decoded."""

from typing import NamedTuple

import numpy as np

from .._data import CLASS_SLICES, Response, SliceSpec, check_memory
from .._decomposition.whitening import standardize_in_place
from .._moments.slicing import CONSTANT_Y_MESSAGE, Slicing, slice_response
from .._prediction.decoders import ClassDecoder, NumericDecoder, choose_origin, number_by_first_appearance
from .._prediction.hazard import HazardLoss
from .._typing import FloatArray
from .outliers import find_isolated_values
from .ranks import compute_midranks

RANK_BIN_COUNT = 256  # number of bins in which the rank of a numeric y is computed
COARSE_SLICE_COUNT = 6  # number of slices whose moments give the initial directions


class Target(NamedTuple):
    """The encoding of one response: class indicators, or else y, its rank and its squared rank with variance 1.

    Ranks are bounded, so they are used to score the directions. The squared rank detects changes in variance.
    Censored times have the outputs of `hazard` instead.
    """

    slicing: Slicing
    decoder: NumericDecoder | ClassDecoder
    ranks: FloatArray  # for a numeric response: the rank and its square in each slice
    hazard: HazardLoss | None = None

    @property
    def width(self) -> int:
        """The number of outputs."""
        if self.hazard:
            return self.hazard.term_count + 1
        return self.slicing.size if isinstance(self.decoder, ClassDecoder) else 1 + self.ranks.shape[1]

    def compute_outputs(self, y: Response) -> FloatArray:
        """Encode `y` as an (n, width) array."""
        if self.hazard:
            return self.hazard.encode_response(y)
        labels = self.slicing.assign_slices((y,))
        if isinstance(self.decoder, ClassDecoder):
            return np.equal.outer(self.decoder.output_indices[labels], np.arange(self.width)).astype(np.float64)
        return np.concatenate([self.decoder.encode_response(y)[:, None], self.ranks.take(labels, axis=0)], axis=1)


def compute_rank_functions(proportions: FloatArray, n: int) -> FloatArray:
    """Return the rank and squared rank of ordered slices with `proportions`, uncorrelated and with variance 1.

    The square is omitted if it is 0, as for two slices, or if only a few of the `n` rows determine it: their number is
    about n / kurtosis, and must be at least sqrt(n), so that both it and the accepted kurtosis grow with `n`.
    """
    rank = 2 * compute_midranks(proportions) - 1
    square = rank**2 - rank * (proportions @ rank**3) / (proportions @ rank**2 or 1.0)
    table = np.array([rank, square - proportions @ square])[: len(proportions) - 1].T
    sd = np.sqrt(proportions @ table**2)
    table = table[:, sd > 1e-8] / sd[sd > 1e-8]
    kurtosis = (proportions @ table**4)[1:]
    return table[:, :1] if (kurtosis > np.sqrt(n)).any() else table


def _make_numeric_decoder(y: Response, weights: FloatArray) -> NumericDecoder:
    """Return the decoder that clips the isolated values of `y` and standardizes it."""
    origin = choose_origin(y)
    values = y.to_numeric(origin)[:, None].copy()
    inliers = values[~find_isolated_values(values[:, 0])]
    low, high = float(inliers.min()), float(inliers.max())
    (mean,), (sd,) = standardize_in_place(values.clip(low, high), weights / weights.sum())
    return NumericDecoder(origin, float(mean), float(sd) or 1.0, low, high)


def _make_target(y: Response, weights: FloatArray) -> Target:
    """Return the encoding of the categorical or numeric response `y`."""
    slicing = slice_response(y, weights, CLASS_SLICES if y.is_categorical else SliceSpec(slice_count=RANK_BIN_COUNT))
    labels = slicing.assign_slices((y,))
    if slicing.classes is None:
        return Target(
            slicing,
            _make_numeric_decoder(y, weights),
            compute_rank_functions(np.bincount(labels, weights) / weights.sum(), len(weights)),
            None if y.events is None else HazardLoss.from_response(y, weights),
        )
    output_indices = np.empty(slicing.size, np.int64)
    output_indices[labels] = number_by_first_appearance(labels)
    return Target(slicing, ClassDecoder(slicing.classes, output_indices), np.empty((0, 0)))


class Targets:
    """The encodings of all responses, with their outputs concatenated."""

    def __init__(self, y: tuple[Response, ...], weights: FloatArray) -> None:
        self.per_response = [_make_target(response, weights) for response in y]
        self.hazard = self.per_response[0].hazard  # a censored response is the only one
        if not self.hazard and all(target.slicing.size == 1 for target in self.per_response):
            raise ValueError(CONSTANT_Y_MESSAGE)
        offsets = np.cumsum([0, *(target.width for target in self.per_response)]).tolist()
        self.output_slices = list(map(slice, offsets, offsets[1:]))
        self.width = offsets[-1]
        check_memory(8 * len(weights) * self.width, f"{self.width} classes or targets", "use fewer, or method='sir'")
        self.is_response_output = np.ones(self.width, bool)  # y or its class indicators
        self.is_scored_output = np.ones(self.width, bool)  # the bounded outputs: ranks and class indicators
        softmax_ranges = []
        for target, output_slice in zip(self.per_response, self.output_slices):
            if isinstance(target.decoder, ClassDecoder):
                softmax_ranges.append((output_slice.start, output_slice.stop))
            elif target.hazard:
                self.is_response_output[1:] = self.is_scored_output[-1] = False
            else:
                self.is_response_output[output_slice.start + 1 : output_slice.stop] = self.is_scored_output[
                    output_slice.start
                ] = False
        self.softmax_ranges = np.array(softmax_ranges, np.int64).reshape(-1, 2)

    def compute_outputs(self, y: tuple[Response, ...]) -> FloatArray:
        """Encode the responses `y` as one (n, width) array."""
        return np.concatenate(
            [target.compute_outputs(response) for target, response in zip(self.per_response, y)], axis=1
        )

    def compute_losses(self, predictions: FloatArray, outputs: FloatArray) -> FloatArray:
        """Return two losses for each row of `outputs`: that which ranks the models, and that which `to_scores` takes.

        They are the squared errors of the scored outputs and of the response outputs; for censored y, the deviance.
        """
        if self.hazard:
            log_ratios = self.hazard.compute_log_ratios(np.broadcast_to(predictions, outputs.shape))
            return np.tile(self.hazard.compute_deviances(log_ratios, outputs), (2, 1))
        return np.array([self.is_scored_output, self.is_response_output], np.float64) @ ((predictions - outputs) ** 2).T

    def to_scores(self, mean_losses: FloatArray) -> FloatArray:
        """Convert the `mean_losses` of several models, of which the first ignores X, to R^2."""
        if self.hazard:
            return self.hazard.to_scores(mean_losses - mean_losses[0]) + 0.0
        return 1 - mean_losses / mean_losses[0] if mean_losses[0] else np.zeros(len(mean_losses))

    def assign_coarse_slices(self, outputs: FloatArray) -> list[FloatArray]:
        """Return, for each nonconstant response, the class or the coarse rank bin of each row of `outputs`."""
        slices = []
        for target, output_slice in zip(self.per_response, self.output_slices):
            if isinstance(target.decoder, ClassDecoder):
                slices.append(outputs[:, output_slice].argmax(axis=1) + 0.0)
            elif target.width > 1:  # a uniform rank of variance 1 has a range of sqrt(12)
                slices.append(np.floor(outputs[:, output_slice.start + 1] * (COARSE_SLICE_COUNT / 12**0.5) + 1e-9))
        return slices
