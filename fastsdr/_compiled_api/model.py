"""Pack a fit into a buffer, and transform or predict one row from that buffer.

The buffer holds a header, the vectors with one entry per column of X, and the arrays of the conditional model.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

from .._jit import empty, inline_jitable, internal_kernel, jitable, view_as
from .._jit.numba_internals import BaseContext, Signature, impl_ret_borrowed
from .._jit.simd import LANES, load, splat, sum_lanes
from .._kernels.conditional import KNOT_COUNT, compute_outputs
from .._kernels.mixture import LOCATION_COUNT, SCALE_COUNT, compute_means
from .._kernels.network import Layers
from .._prediction.conditional import ClassModel, ConditionalModel
from .._prediction.link_predictor import LinkPredictor
from .._prediction.reducer import SINGLE_DRAW
from .._results import Fit
from .._typing import Float32Array, FloatArray, MutableVector, Vector
from .buffers import (
    BUFFER_SIZE,
    COLUMN_COUNT,
    COMMON_FIELD_COUNT,
    FORMAT_TAG,
    MutableStridedVector,
    StridedVector,
    check_buffer,
    check_row,
)
from .entry_points import entry_point

MODEL_FORMAT = 7_100_001.0

# Fields of the header. Y_OFFSET is added to a conditional mean, or is the whole of a constant prediction.
DIMENSION, HAS_BOUNDS, PREDICTION_TYPE, Y_OFFSET, OUTPUT_COUNT, HIDDEN_WIDTH, ARRAY_OFFSETS = range(
    COMMON_FIELD_COUNT, COMMON_FIELD_COUNT + 7
)
NO_PREDICTION, CONSTANT_PREDICTION, MEAN_PREDICTION, CLASS_PREDICTION = range(4)
# The arrays of the conditional model. Array i extends from entry i to entry i + 1 of the offsets in the header.
SENTINELS, KNOTS, SOFTMAX_RANGE, MEAN_TABLE, CLASSES, OUTPUT_INDICES = range(6)
FIRST_LAYER, SECOND_LAYER, LAST_LAYER, LINEAR_LAYER = range(6, 10)
ARRAY_COUNT = 10
HEADER_SIZE = ARRAY_OFFSETS + ARRAY_COUNT + 1
# The vectors with one entry per column. Direction c is vector DIRECTIONS + c.
MEAN, LOW, MEDIAN, HIGH, DIRECTIONS = range(5)


def _check_columns(fit: Fit) -> None:
    """Raise ValueError if `fit` encodes the columns of X before it projects them."""
    if not (encoding := fit._encoding):
        return
    if encoding.factors:
        names = [encoding.get_column_name(factor.column) for factor in encoding.factors]
        raise ValueError(f"export_model needs numeric columns, but {names} are factors; encode them before fitting")
    if encoding.splines:
        raise ValueError("export_model does not support splines=True; fit with splines=False")
    if encoding.imputed_values is not None:
        raise ValueError("export_model does not support a fit that imputes missing values; impute them before fitting")


def _make_prediction_error(reason: str) -> ValueError:
    """Return the error for a fit whose predictions cannot be exported for `reason`."""
    return ValueError(f"predict_row returns one float, but {reason}; pass transform_only=True to export the directions")


def _get_conditional_model(fit: Fit) -> ConditionalModel | None:
    """Return the model of y in `fit`, or None if it has none. Raises ValueError unless it predicts one float."""
    if not (predictor := fit._predictor):
        return None
    if isinstance(predictor, LinkPredictor):
        raise ValueError(
            "the checkpoint of this fit has no conditional model of y; fit again, or pass transform_only=True"
        )
    if predictor.response_count > 1:
        raise _make_prediction_error(f"the fit has {predictor.response_count} responses")
    (model,) = predictor.models
    if isinstance(model, ClassModel):
        labels = model.decoder.classes.tolist()
        if model.decoder.classes.dtype.kind in "mM" or not all(
            isinstance(label, int | float) and float(label) == label for label in labels
        ):
            raise _make_prediction_error(f"float64 cannot represent the class labels, such as {labels[-1]!r}")
    elif model.origin is not None and model.origin.dtype.kind in "mM":
        raise _make_prediction_error(f"y has dtype {model.origin.dtype}")
    return model


def _pack_conditional_model(model: ConditionalModel, sentinels: NDArray[Any], header: FloatArray) -> list[FloatArray]:
    """Set the fields of `header` that describe `model`, and return its arrays as float64 vectors."""
    knots, layers, softmax_range = model.network
    arrays: dict[int, NDArray[Any]] = {SENTINELS: sentinels, KNOTS: knots, SOFTMAX_RANGE: softmax_range}
    arrays |= {index: layer.view(np.float64) for index, layer in enumerate(layers, FIRST_LAYER)}
    header[OUTPUT_COUNT], header[HIDDEN_WIDTH] = softmax_range.item(1), len(layers.last)
    if len(knots) + len(sentinels) == 0:
        header[PREDICTION_TYPE] = CONSTANT_PREDICTION
        header[Y_OFFSET] = model.predict_values(np.empty((1, 0)), SINGLE_DRAW)[0]
    elif isinstance(model, ClassModel):
        header[PREDICTION_TYPE] = CLASS_PREDICTION
        arrays[CLASSES], arrays[OUTPUT_INDICES] = model.decoder
    else:
        header[PREDICTION_TYPE] = MEAN_PREDICTION
        header[Y_OFFSET] = 0 if model.origin is None else model.origin[0]
        arrays[MEAN_TABLE] = model.mean_table
    return [np.asarray(arrays.get(index, ()), np.float64).ravel() for index in range(ARRAY_COUNT)]


def pack_fit(fit: Fit, transform_only: bool) -> FloatArray:
    """Return the read-only buffer for `fit`, without its conditional model if `transform_only`."""
    _check_columns(fit)
    model = None if transform_only else _get_conditional_model(fit)
    # As in `Fit.transform`, the outlier bounds of a `LinkPredictor` do not apply to the reduced predictors.
    bounds = None if isinstance(fit._predictor, LinkPredictor) else fit._reducer.outlier_bounds
    p = len(fit.mean)
    vectors = np.concatenate([fit.mean, *(bounds or np.zeros((3, p))), *fit.directions.T])
    header = np.zeros(HEADER_SIZE)
    arrays = _pack_conditional_model(model, fit._reducer.sentinels, header) if model else [np.empty(0)] * ARRAY_COUNT
    header[ARRAY_OFFSETS:] = np.cumsum([HEADER_SIZE + len(vectors), *map(len, arrays)])
    header[FORMAT_TAG], header[BUFFER_SIZE], header[COLUMN_COUNT] = MODEL_FORMAT, header[-1], p
    header[DIMENSION], header[HAS_BOUNDS] = fit.dimension, bounds is not None
    buffer = np.concatenate([header, vectors, *arrays])
    buffer.setflags(write=False)
    return buffer


def _cast_to_mutable(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` with a mutable Numba type. `Layers` has such fields, although prediction only reads them."""
    return array


type_callable(_cast_to_mutable)(lambda context: lambda array: array.copy(readonly=False))


@lower_builtin(_cast_to_mutable, types.Array)
def _lower_mutable_cast(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a new reference to the array `arguments[0]`."""
    return impl_ret_borrowed(context, builder, signature.return_type, arguments[0])


@jitable
def _get_array(model: Vector, index: int) -> FloatArray:
    """Return a flat view of array `index` of the conditional model in `model`."""
    return model[int(model[ARRAY_OFFSETS + index]) : int(model[ARRAY_OFFSETS + index + 1])]


@jitable
def _get_layer(model: Vector, index: int, row_count: int) -> Float32Array:
    """Return a view of array `index` of `model` as a float32 matrix with `row_count` rows."""
    weights = view_as(_cast_to_mutable(_get_array(model, index)), np.float32)
    return weights.reshape((row_count, len(weights) // row_count))


@jitable
def _get_column_value(model: Vector, p: int, vector_index: int, j: int) -> float:
    """Return entry `j` of the vector `vector_index` in `model`, which has `p` columns."""
    return model[np.uint64(HEADER_SIZE + vector_index * p + j)]


@jitable
def _is_outlier(model: Vector, p: int, j: int, value: float) -> bool:
    """Return whether `value` is finite and outside the bounds of column `j` in `model`, which has `p` columns."""
    low, high = _get_column_value(model, p, LOW, j), _get_column_value(model, p, HIGH, j)
    return ((value < low) | (value > high)) & (abs(value) < np.inf)


@internal_kernel
def _has_outlier(model: Vector, row: StridedVector) -> bool:
    """Return whether any value of `row` is an outlier under `model`."""
    has_outlier = False
    for j in range(len(row)):
        has_outlier |= _is_outlier(model, len(row), j, row[j])
    return has_outlier


@inline_jitable
def _project_row(model: Vector, row: StridedVector, out: MutableStridedVector) -> bool:
    """Set `out` to the reduced predictors of `row` as `Reducer` defines them, and return whether they are finite."""
    p, is_finite = len(row), True
    has_outlier = model[HAS_BOUNDS] != 0 and _has_outlier(model, row)
    is_vectorizable = row.strides[0] == 8 and not has_outlier
    for c in range(len(out)):
        sums, total, j = splat(0.0), 0.0, 0
        # One loop, which LLVM does not unroll. The setup of unrolled loops costs more than a short row.
        while j < p:
            if is_vectorizable and j + LANES <= p:
                deviations = load(row, j) - load(model, HEADER_SIZE + MEAN * p + j)
                sums = sums + deviations * load(model, HEADER_SIZE + (DIRECTIONS + c) * p + j)
                j += LANES
            else:
                value = row[np.uint64(j)]
                if has_outlier and _is_outlier(model, p, j, value):
                    value = _get_column_value(model, p, MEDIAN, j)
                value -= _get_column_value(model, p, MEAN, j)
                total += value * _get_column_value(model, p, DIRECTIONS + c, j)
                j += 1
        total += sum_lanes(sums)
        out[c] = total
        is_finite &= abs(total) < np.inf
    return is_finite


@entry_point
def get_model_dimension(model: Vector) -> int:
    """Return the number of directions of `model`."""
    check_buffer(model, MODEL_FORMAT)
    return int(model[DIMENSION])


@entry_point
def write_reduced_row(model: Vector, row: StridedVector, out: MutableStridedVector) -> None:
    """Set `out` to the reduced predictors of `row` under `model`, or to NaN if any is not finite."""
    check_row(model, MODEL_FORMAT, row)
    if len(out) != model[DIMENSION]:
        raise ValueError("the length of out must equal the dimension of the model")
    if not _project_row(model, row, out):
        for c in range(len(out)):
            out[c] = np.nan


@jitable
def _write_inputs(model: Vector, row: StridedVector, inputs: MutableVector) -> bool:
    """Set `inputs` to the reduced predictors and sentinel indicators of `row`, and return whether all is finite."""
    p, dimension, sentinels = len(row), int(model[DIMENSION]), _get_array(model, SENTINELS)
    for j in range(p):
        if not abs(row[j]) < np.inf:
            return False
    for i in range(len(sentinels)):
        j = int(sentinels[i]) % p
        if sentinels[i] < p:
            inputs[dimension + i] = row[j] < _get_column_value(model, p, LOW, j)
        else:
            inputs[dimension + i] = row[j] > _get_column_value(model, p, HIGH, j)
    return _project_row(model, row, inputs[:dimension])


@entry_point
def compute_row_prediction(model: Vector, row: StridedVector) -> float:
    """Return the conditional mean or the most probable class for `row` under `model`, or NaN if it is not finite."""
    check_row(model, MODEL_FORMAT, row)
    if model[PREDICTION_TYPE] == NO_PREDICTION:
        raise ValueError("predict_row needs a model of a fit with method='auto', exported with transform_only=False")
    dimension, hidden_width = int(model[DIMENSION]), int(model[HIDDEN_WIDTH])
    inputs = empty((1, dimension + len(_get_array(model, SENTINELS))))
    if not _write_inputs(model, row, inputs[0]):
        return np.nan
    if model[PREDICTION_TYPE] == CONSTANT_PREDICTION:
        return model[Y_OFFSET]

    input_width = 2 * len(_get_array(model, FIRST_LAYER)) // hidden_width
    layers = Layers(
        _get_layer(model, FIRST_LAYER, input_width),
        _get_layer(model, SECOND_LAYER, hidden_width),
        _get_layer(model, LAST_LAYER, hidden_width),
        _get_layer(model, LINEAR_LAYER, input_width),
    )
    softmax_range = empty((1, 2), np.int64)
    for i in range(2):
        softmax_range[0, i] = int(_get_array(model, SOFTMAX_RANGE)[i])
    outputs = empty((1, int(model[OUTPUT_COUNT])), np.float32)
    compute_outputs(
        _get_array(model, KNOTS).reshape((dimension, 3, KNOT_COUNT)), layers, softmax_range, inputs, outputs
    )

    if model[PREDICTION_TYPE] == MEAN_PREDICTION:
        mean = empty(1)
        compute_means(outputs, _get_array(model, MEAN_TABLE).reshape((SCALE_COUNT, LOCATION_COUNT)), mean)
        return mean[0] + model[Y_OFFSET]
    output_indices, best = _get_array(model, OUTPUT_INDICES), 0
    for i in range(len(output_indices)):
        if outputs[0, int(output_indices[i])] > outputs[0, int(output_indices[best])]:
            best = i
    return _get_array(model, CLASSES)[best]
