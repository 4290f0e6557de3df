"""Fitted models of the distribution of one response, given the reduced predictors and any outlier indicators.

Methods take `inputs` and `draw_weights` as a `PredictFunction` does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels import mixture
from .._kernels.conditional import compute_outputs
from .._kernels.network import Layers
from .._typing import Float32Array, FloatArray, IntArray
from .decoders import ClassDecoder, restore_response_dtype
from .latent_scale import LatentScale
from .reducer import average_draws


class ConditionalNetwork(NamedTuple):
    """A network from the inputs to the parameters of a distribution. Its outputs in `softmax_range` sum to 1."""

    knots: FloatArray  # as for `write_features`
    layers: Layers
    softmax_range: IntArray  # of shape (1, 2); it ends at the last output

    def compute_outputs(self, inputs: FloatArray, applies_softmax: bool = True) -> Float32Array:
        """Return the outputs for each row of `inputs`; without `applies_softmax`, with logits for probabilities."""
        out = np.empty((len(inputs), self.softmax_range.item(1)), np.float32)
        compute_outputs(
            self.knots, self.layers, self.softmax_range[: int(applies_softmax)], np.ascontiguousarray(inputs), out
        )
        return out


@dataclass(frozen=True, eq=False)
class NumericModel:
    """The latent score of y is a mixture of logistic distributions. For dates, y is in seconds from `origin`.

    If `is_censored`, the last knot of `scale` is the horizon. A larger score is a time beyond it, of unknown size.
    """

    network: ConditionalNetwork
    scale: LatentScale
    origin: NDArray[Any] | None
    marginal_mean: float
    is_censored: bool = False

    @property
    def horizon(self) -> Any:
        """The time to which the mean is restricted, in the dtype of y's predictions; None unless `is_censored`."""
        return restore_response_dtype(self.scale.values[-1:], self.origin)[0] if self.is_censored else None

    @cached_property
    def mean_table(self) -> FloatArray:
        """The lookup table of the mean of y, for `mixture.compute_means`."""
        return self.scale.tabulate_means()

    def compute_expectations(self, inputs: FloatArray, draw_weights: FloatArray) -> FloatArray:
        """Return the conditional mean of y minus `origin`, as one column."""
        means = np.full(len(inputs), self.marginal_mean)
        if inputs.shape[1]:
            mixture.compute_means(self.network.compute_outputs(inputs), self.mean_table, means)
        return average_draws(means[:, None], draw_weights)

    def predict_values(self, inputs: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
        """Return the conditional mean, in the dtype of y if that holds dates or durations."""
        return restore_response_dtype(self.compute_expectations(inputs, draw_weights)[:, 0], self.origin)

    def predict_quantiles(
        self, inputs: FloatArray, draw_weights: FloatArray, probabilities: FloatArray
    ) -> NDArray[Any]:
        """Return the conditional quantiles, with a column for each of `probabilities`."""
        scores = np.empty((len(inputs) // len(draw_weights), len(probabilities)))
        mixture.compute_latent_quantiles(self.network.compute_outputs(inputs), draw_weights, probabilities, scores)
        quantiles = restore_response_dtype(self.scale.to_values(scores), self.origin)
        if self.is_censored:
            quantiles[scores > self.scale.scores[-1]] = "NaT" if quantiles.dtype.kind in "mM" else np.inf
        return quantiles

    def predict_cdf(self, inputs: FloatArray, draw_weights: FloatArray, thresholds: FloatArray) -> FloatArray:
        """Return P(y <= threshold), with a column for each of `thresholds`, which are measured from `origin`."""
        scores = self.scale.to_scores(thresholds)
        if self.is_censored:
            scores = np.minimum(scores, self.scale.scores[-1])
        probabilities = np.empty((len(inputs) // len(draw_weights), len(scores)))
        mixture.compute_latent_cdf(self.network.compute_outputs(inputs), draw_weights, scores, probabilities)
        return probabilities


@dataclass(frozen=True, eq=False)
class ClassModel:
    """The outputs of the network are the probabilities of the classes."""

    network: ConditionalNetwork
    decoder: ClassDecoder

    def compute_expectations(self, inputs: FloatArray, draw_weights: FloatArray) -> FloatArray:
        """Return the probability of each class, in the order of `decoder.classes`."""
        outputs = self.network.compute_outputs(inputs).astype(np.float64)
        return self.decoder.decode_probabilities(average_draws(outputs, draw_weights))

    def predict_values(self, inputs: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
        """Return the most probable class."""
        return self.decoder.classes[self.compute_expectations(inputs, draw_weights).argmax(axis=1)]


type ConditionalModel = NumericModel | ClassModel
