"""The predictor of a fit: a conditional model of each response, and its stored form."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._kernels.network import Layers
from .._typing import FloatArray, IntArray
from .conditional import ClassModel, ConditionalModel, ConditionalNetwork, NumericModel
from .decoders import ClassDecoder, stack_responses
from .latent_scale import LatentScale
from .network import to_padded_float32
from .outlier_bounds import OutlierBounds

# The keys of the checkpoint format, in the order of the fields.
_BOUND_KEYS = ("outlier_bounds.low", "outlier_bounds.median", "outlier_bounds.high")
_LAYER_KEYS = ("first_layer", "second_layer", "output_layer", "linear_layer")


def _serialize_model(model: ConditionalModel) -> dict[str, Any]:
    """Return `model` as plain values and arrays."""
    knots, layers, softmax_range = model.network
    state: dict[str, Any] = {"knots": knots, "softmax_range": softmax_range} | dict(zip(_LAYER_KEYS, layers))
    if isinstance(model, ClassModel):
        return state | {"classes": model.decoder.classes, "output_indices": model.decoder.output_indices}
    scores, values = model.scale
    state |= {"is_censored": True} if model.is_censored else {}
    return state | {"scores": scores, "values": values, "origin": model.origin, "mean": model.marginal_mean}


def _restore_model(state: dict[str, Any]) -> ConditionalModel:
    """Return the model that `_serialize_model` converted to `state`."""
    layers = Layers._make(to_padded_float32(state[key], *state[key].shape) for key in _LAYER_KEYS)
    network = ConditionalNetwork(state["knots"], layers, state["softmax_range"])
    if "classes" in state:
        return ClassModel(network, ClassDecoder(state["classes"], state["output_indices"]))
    scale = LatentScale(state["scores"], state["values"])
    return NumericModel(network, scale, state["origin"], state["mean"], bool(state.get("is_censored")))


class Predictor(NamedTuple):
    """A model for each response, whose inputs come from a `Reducer` with `outlier_bounds` and `sentinels`."""

    outlier_bounds: OutlierBounds | None  # Finite only on the sides where the training data had outliers.
    sentinels: IntArray
    models: tuple[ConditionalModel, ...]

    @property
    def response_count(self) -> int:
        """The number of responses."""
        return len(self.models)

    @property
    def output_count(self) -> int:
        """The number of network outputs for one row."""
        return sum(model.network.softmax_range.item(1) for model in self.models)

    def predict_values(self, inputs: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
        """Return the mean or the most probable class, with one column per response if there are several."""
        return stack_responses([model.predict_values(inputs, draw_weights) for model in self.models])

    def compute_expectations(self, inputs: FloatArray, draw_weights: FloatArray) -> FloatArray:
        """Return a column for the mean of each numeric response, and for the probability of each class."""
        return np.concatenate([model.compute_expectations(inputs, draw_weights) for model in self.models], axis=1)

    def reorder_classes(self, permutation: IntArray) -> Self:
        """Return a predictor whose class i is class `permutation[i]` of this one."""
        (model,) = self.models
        assert isinstance(model, ClassModel)
        return self._replace(models=(replace(model, decoder=model.decoder.reorder(permutation)),))

    def to_dict(self) -> dict[str, Any]:
        """Return the predictor as a flat dictionary of plain values and arrays, for a checkpoint."""
        state = {"sentinels": self.sentinels, "response_count": len(self.models)}
        state |= dict(zip(_BOUND_KEYS, self.outlier_bounds or ()))
        for i, model in enumerate(self.models):
            state |= {f"model{i}.{key}": value for key, value in _serialize_model(model).items()}
        return state

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Create a predictor from the `state` that `to_dict` returned."""
        model_states: list[dict[str, Any]] = [{} for _ in range(state["response_count"])]
        for key, value in state.items():
            prefix, _, name = key.partition(".")
            if prefix.startswith("model"):
                model_states[int(prefix.removeprefix("model"))][name] = value
        bounds = OutlierBounds._make(state[key] for key in _BOUND_KEYS) if _BOUND_KEYS[0] in state else None
        return cls(bounds, state["sentinels"], tuple(map(_restore_model, model_states)))
