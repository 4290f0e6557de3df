"""The predictor of a fit from a format 2 checkpoint, which uses the link that the search fitted."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, IntArray
from .decoders import ClassDecoder, NumericDecoder, stack_responses
from .link import Link
from .network import NetworkLink
from .outlier_bounds import OutlierBounds
from .polynomial import PolynomialLink
from .reducer import NO_SENTINELS, average_draws

# For each type tag in a checkpoint: the component's class, and its stored keys in field order. Tags and keys are part
# of the checkpoint format.
_COMPONENT_TYPES: dict[str, tuple[type, tuple[str, ...]]] = {
    "outlier_bounds": (OutlierBounds, ("low", "median", "high")),
    "network": (
        NetworkLink,
        (
            "first_layer",
            "second_layer",
            "output_layer",
            "linear_layer",
            "softmax_ranges",
            "output_count",
            "low",
            "high",
        ),
    ),
    "polynomial": (PolynomialLink, ("basis_terms", "coefficients", "precision", "low", "high")),
    "class_decoder": (ClassDecoder, ("classes", "output_indices")),
    "numeric_decoder": (NumericDecoder, ("origin", "mean", "sd", "low", "high")),
}
_TYPE_TAGS = {cls: type_tag for type_tag, (cls, _) in _COMPONENT_TYPES.items()}


def _serialize_component(prefix: str, component: Any) -> dict[str, Any]:
    """Return the type tag and the fields of the named tuple `component` under `prefix`, or nothing if it is None."""
    if component is None:
        return {}
    type_tag = _TYPE_TAGS[type(component)]
    values = (value.item() if isinstance(value, np.number) else value for value in component)
    entries = zip(_COMPONENT_TYPES[type_tag][1], values)  # Later fields of a link serve only the search.
    return {f"{prefix}.type": type_tag} | {f"{prefix}.{key}": value for key, value in entries}


def _restore_component(prefix: str, state: dict[str, Any]) -> Any:
    """Return the component stored under `prefix` in `state`, or None if there is none."""
    if f"{prefix}.type" not in state:
        return None
    cls, keys = _COMPONENT_TYPES[state[f"{prefix}.type"]]
    return cls(*(state[f"{prefix}.{key}"] for key in keys))


class LinkPredictor(NamedTuple):
    """A link applied to `reduced @ matrix + offset`, and one decoder of its outputs per response."""

    outlier_bounds: OutlierBounds | None  # None unless the training data had outliers.
    matrix: FloatArray
    offset: FloatArray
    link: Link | None  # None at dimension 0, where the outputs equal `offset`.
    decoders: tuple[NumericDecoder | ClassDecoder, ...]
    output_starts: tuple[int, ...]  # The index of the first output of each response.

    @property
    def sentinels(self) -> IntArray:
        """No outliers have their own prediction."""
        return NO_SENTINELS

    @property
    def response_count(self) -> int:
        """The number of responses."""
        return len(self.decoders)

    @property
    def output_count(self) -> int:
        """The number of inputs or outputs of the link."""
        return self.offset.size

    def _compute_outputs(self, reduced: FloatArray, draw_weights: FloatArray) -> FloatArray:
        """Return the outputs of the link for the reduced predictors `reduced`."""
        u = reduced @ self.matrix + self.offset
        return average_draws(self.link.compute_outputs(u) if self.link else u, draw_weights)

    def predict_values(self, reduced: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
        """Return the predicted y for `reduced`, with one column per response if there are several."""
        outputs = self._compute_outputs(reduced, draw_weights)
        return stack_responses(
            [decoder.decode_values(outputs[:, start:]) for decoder, start in zip(self.decoders, self.output_starts)]
        )

    def compute_expectations(self, reduced: FloatArray, draw_weights: FloatArray) -> FloatArray:
        """Return the class probabilities of the single categorical response for `reduced`."""
        (decoder,) = self.decoders
        assert isinstance(decoder, ClassDecoder)
        return decoder.decode_probabilities(self._compute_outputs(reduced, draw_weights))

    def reorder_classes(self, permutation: IntArray) -> LinkPredictor:
        """Return a predictor whose class i is class `permutation[i]` of this one."""
        (decoder,) = self.decoders
        assert isinstance(decoder, ClassDecoder)
        return self._replace(decoders=(decoder.reorder(permutation),))

    def to_dict(self) -> dict[str, Any]:
        """Return the predictor as a flat dictionary of plain values and arrays, for a checkpoint."""
        state = {"matrix": self.matrix, "offset": self.offset, "output_starts": tuple(map(int, self.output_starts))}
        state |= _serialize_component("outlier_bounds", self.outlier_bounds)
        state |= _serialize_component("link", self.link)
        for i, decoder in enumerate(self.decoders):
            state |= _serialize_component(f"decoder{i}", decoder)
        return state

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> LinkPredictor:
        """Create a predictor from the `state` that `to_dict` returned."""
        return cls(
            outlier_bounds=_restore_component("outlier_bounds", state),
            matrix=state["matrix"],
            offset=state["offset"],
            link=_restore_component("link", state),
            decoders=tuple(_restore_component(f"decoder{i}", state) for i in range(len(state["output_starts"]))),
            output_starts=tuple(state["output_starts"]),
        )
