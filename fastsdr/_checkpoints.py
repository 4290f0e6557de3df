"""The stored state of each public type, and `load`.

Every key below is part of the checkpoint format. It is a string constant, so that renaming a class or an attribute
changes no file. Changing a key needs a new `FORMAT_VERSION` and a step in `_results/migrations.py`.
"""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from ._batched import Fits
from ._batched.solver_loop import SolutionArrays
from ._batched.solving import Solutions
from ._data import ColumnSchema, DataMetadata, Encoding, TooFewRowsError
from ._data.column_types import ColumnTypes
from ._data.encoding_statistics import EncodingStatistics
from ._data.factors import Factor, LevelCounts
from ._data.splines import Spline
from ._decomposition.compiled_solver import ReductionStack
from ._kernels.moments import SliceMoments
from ._kernels.rows import ColumnScaler
from ._moments.slice_statistics import SliceStatistics
from ._moments.slicing import Slicing
from ._prediction.link_predictor import LinkPredictor
from ._prediction.predictor import Predictor
from ._results import Bootstrap, CoordinateTest, DimensionTest, DropOne, Fit, Result, Selection
from ._results.bootstrap import DebiasedEstimates
from ._results.serialization import Codec, PathOrFile, describe_file, read_checkpoint, register_codec
from ._results.state import State, add_prefix, select_prefix
from ._streaming.duplicate_counter import DuplicateCounter, DuplicateCounts
from ._streaming.moments import Moments, ResponseType
from ._streaming.moments_source import compute_slice_ranges
from ._streaming.response_histogram import ResponseHistogram
from ._streaming.sample_masking import mask_samples

type AttributeNames = dict[str, str]  # Maps each stored key to the attribute that holds its value.

# The value of the key "predictor.type" for each predictor class. A class provides `to_dict` and `from_dict`.
_PREDICTOR_TYPES: dict[str, type[LinkPredictor | Predictor]] = {"link": LinkPredictor, "conditional": Predictor}

_TEST_ATTRIBUTES = {"method": "method", "null": "null", "statistic": "statistic", "p_value": "p_value"}
_DIMENSION_TEST_ATTRIBUTES = _TEST_ATTRIBUTES | {"df": "df", "is_approximate": "approximate"}
_COORDINATE_TEST_ATTRIBUTES = _TEST_ATTRIBUTES | {"dropped_columns": "dropped", "is_approximate": "approximate"}
_DROP_ONE_ATTRIBUTES = _TEST_ATTRIBUTES | {"columns": "predictors"}
_SELECTION_ATTRIBUTES = _TEST_ATTRIBUTES | {"kept_columns": "kept", "dropped_columns": "dropped"}
_BOOTSTRAP_ATTRIBUTES = {"fit": "fit", "loadings": "loadings", "distances": "distances"}
_DEBIASED_ATTRIBUTES = {"debiased_loadings": "_debiased_loadings", "debiased_effects": "_debiased_effects"}
_REDUCTION_ATTRIBUTES = {
    "method": "method",
    "mean": "mean",
    "sd": "sd",
    "directions": "directions",
    "importance": "importance",
    "eigenvalues": "eigenvalues",
}
_FIT_ATTRIBUTES = _REDUCTION_ATTRIBUTES | {
    "row_count": "n",
    "event_count": "event_count",
    "rank": "rank",
    "correlations": "_correlations",
    "feature_names": "feature_names",
    "cut_points": "cut_points",
    "classes": "classes",
    "slice_sizes": "slice_sizes",
    "direction_sources": "found_by",
    "shrinkage": "shrinkage",
    "validation_scores": "scores",
    "marginal_effects": "_marginal_effects",
    "notes": "notes",
    "title": "title",
    "assumptions": "assumes",
    "dropped_row_count": "dropped",
    "drops_incomplete_rows": "_drops_incomplete_rows",
}
_FITS_ATTRIBUTES = _REDUCTION_ATTRIBUTES | {
    "correlations": "correlations",
    "dimensions": "dimension",
    "is_fitted": "ok",
    "test": "test",
    "groups": "groups",
}

# The keys of each record type, in the order of its fields.
_ENCODING_KEYS = (
    "column_count",
    "column_names",
    "factors",
    "imputed_values",
    "missing_indicator_columns",
    "unobserved_columns",
    "splines",
)
_DEBIASED_KEYS = ("values", "standard_errors", "df", "resamples")
_SCALER_KEYS = ("scaler.shift", "scaler.scale")
_SLICE_MOMENT_KEYS = ("row_counts", "weights", "weight_norms", "means", "covariances")
_SLICING_KEYS = ("slicing.edges", "slicing.classes")
_SOLUTION_KEYS = (
    "row_counts",
    "ranks",
    "non_eigenvector_counts",
    "slice_counts",
    "dimensions",
    "test_counts",
    "tests",
    "reductions",
    "importance",
    "eigenvalues",
    "statistics",
    "edges",
    "slice_sizes",
)


def _convert_to_tuples(value: Any) -> Any:
    """Return `value` with its nested lists converted to tuples, which JSON stores as lists."""
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value


def _serialize_attributes(attributes: AttributeNames, result: Result) -> State:
    """Return the `attributes` of `result` under their stored keys."""
    return {key: getattr(result, name) for key, name in attributes.items()}


def _restore_attributes(attributes: AttributeNames, result: Result, state: State) -> None:
    """Set the `attributes` of `result` from `state`, and make its arrays read-only."""
    vars(result).update({name: _convert_to_tuples(state[key]) for key, name in attributes.items()})
    result.__post_init__()


def _serialize_encoding(encoding: Encoding | None) -> State:
    """Return `encoding` as plain values under the prefix "encoding", or nothing if it is None."""
    if encoding is None:
        return {}
    state = dict(zip(_ENCODING_KEYS, astuple(encoding), strict=True))
    state["factors"] = tuple(map(tuple, encoding.factors))
    state["splines"] = tuple(map(tuple, encoding.splines))
    return add_prefix("encoding", state)


def _restore_encoding(state: State) -> Encoding | None:
    """Return the encoding in `state`, or None if it has none."""
    if not (stored := select_prefix("encoding", state)):
        return None
    stored = {"unobserved_columns": (), "splines": ()} | stored  # A factor's `neutral_levels` are optional too.
    p, names, factors, *other_fields, splines = (_convert_to_tuples(stored[key]) for key in _ENCODING_KEYS)
    other_fields.append(tuple(map(Spline._make, splines)))
    return Encoding(p, names, tuple(Factor(*factor) for factor in factors), *other_fields)


def _serialize_schema(schema: ColumnSchema | None) -> State:
    """Return `schema` as plain values, or nothing if it is None."""
    if schema is None:
        return {}
    state: State = {"column_count": schema.p, "column_names": schema.names, "column_types": schema.column_types}
    return state | _serialize_encoding(schema.encoding)


def _restore_column_types(state: State, names: Sequence[str] | None, encoding: Encoding | None) -> ColumnTypes:
    """Return the column types in `state`. Formats 1 and 2 store none, since they have no dates or durations."""
    input_names = encoding.names if encoding else names
    return _convert_to_tuples(state.get("column_types", ["number"] * len(input_names) if input_names else None))


def _restore_schema(state: State) -> ColumnSchema:
    """Return the column schema in `state`."""
    names, encoding = _convert_to_tuples(state["column_names"]), _restore_encoding(state)
    return ColumnSchema(state["column_count"], names, encoding, _restore_column_types(state, names, encoding))


def _serialize_fit(fit: Fit) -> State:
    """Return the state of `fit`. It omits the cached projection, whose memory layout depends on the CPU."""
    state = _serialize_attributes(_FIT_ATTRIBUTES, fit) | _serialize_encoding(fit._encoding)
    state["column_types"] = fit._column_types
    if fit.test:
        state |= add_prefix("test", _serialize_attributes(_DIMENSION_TEST_ATTRIBUTES, fit.test))
    if fit._predictor:
        type_tag = {cls: tag for tag, cls in _PREDICTOR_TYPES.items()}[type(fit._predictor)]
        state |= add_prefix("predictor", {"type": type_tag} | fit._predictor.to_dict())
    return state


def _restore_fit(fit: Fit, state: State) -> None:
    """Set the attributes of `fit` from `state`."""
    test = predictor = None
    if test_state := select_prefix("test", state):
        test = object.__new__(DimensionTest)
        _restore_attributes(_DIMENSION_TEST_ATTRIBUTES, test, test_state)
    if predictor_state := select_prefix("predictor", state):
        type_tag = predictor_state.pop("type")
        if type_tag not in _PREDICTOR_TYPES:
            raise ValueError(f"the checkpoint has the unknown predictor type {type_tag!r}; upgrade fastsdr to read it")
        predictor = _PREDICTOR_TYPES[type_tag].from_dict(predictor_state)
    encoding = _restore_encoding(state)
    column_types = _restore_column_types(state, state["feature_names"], encoding)
    vars(fit).update(test=test, _predictor=predictor, _encoding=encoding, _column_types=column_types)
    _restore_attributes(_FIT_ATTRIBUTES, fit, state)


def _serialize_fits(fits: Fits) -> State:
    """Return the state of `fits`. Nested results and built-in exceptions stay objects, so only pickle can store it."""
    state = _serialize_attributes(_FITS_ATTRIBUTES, fits) | _serialize_schema(fits._metadata.schema)
    state["class_order"] = fits._metadata.class_order
    state["dropped_row_count"] = fits._metadata.dropped_count
    state["drops_incomplete_rows"] = fits._metadata.drops_incomplete_rows
    # `TooFewRowsError` has no public import path, so only its arguments are stored.
    state["fallback_results"] = {
        i: {"too_few_rows": result.args} if isinstance(result, TooFewRowsError) else result
        for i, result in fits._fallback_results.items()
    }
    if fits._solutions:
        arrays, cut_points, are_classes = fits._solutions
        solutions = dict(zip(_SOLUTION_KEYS, arrays, strict=True))
        solutions |= {"reductions": tuple(arrays.reductions), "cut_points": cut_points, "are_classes": are_classes}
        state |= add_prefix("solutions", solutions)
    return state


def _restore_fits(fits: Fits, state: State) -> None:
    """Set the attributes of `fits` from `state`, which needs no solutions if every problem has a fallback result."""
    solutions = None
    if stored := select_prefix("solutions", state):
        stored["reductions"] = ReductionStack._make(stored["reductions"])
        arrays = SolutionArrays._make(stored[key] for key in _SOLUTION_KEYS)
        solutions = Solutions(arrays, stored["cut_points"], stored["are_classes"])
    vars(fits).update(
        _solutions=solutions,
        _fallback_results={
            i: TooFewRowsError(*result["too_few_rows"]) if isinstance(result, dict) else result
            for i, result in state["fallback_results"].items()
        },
        _metadata=DataMetadata(
            _restore_schema(state), state["class_order"], state["dropped_row_count"], state["drops_incomplete_rows"]
        ),
    )
    _restore_attributes(_FITS_ATTRIBUTES, fits, state)


def _serialize_moments(moments: Moments) -> State:
    """Return the state of `moments`, with its buffered rows included in the statistics."""
    statistics, duplicate_counts = moments._take_snapshot()
    state: State = {
        "slices": moments._slices.argument,
        "halflife": moments._halflife,
        "threads": moments._threads,
        "missing": moments._missing,
        "dropped_row_count": moments._dropped_count,
        "class_order": moments._class_order,
    }
    if not (statistics and moments._response_type):
        return state
    state |= _serialize_schema(moments._schema)
    state["response.value_type"], state["response.is_categorical"] = moments._response_type
    if counts := moments._encoding_statistics:
        state["levels.row_count"] = counts.row_count
        state["levels.counts"] = [
            [column, levels.row_counts, levels.weights, levels.is_declared]
            for column, levels in counts.level_counts.items()
        ]
    if moments._row_weight is not None:
        state["row_weight"] = np.array([moments._row_weight])  # It can be NaN, which JSON cannot represent.
    if duplicate_counts:
        state |= add_prefix("duplicates", mask_samples(duplicate_counts, compute_slice_ranges(statistics)).to_dict())
    scaler, *arrays = statistics.moments
    state.update(zip(_SCALER_KEYS, scaler, strict=True))
    state.update(zip(_SLICE_MOMENT_KEYS, arrays, strict=True))
    if isinstance(statistics, ResponseHistogram):
        return state | {"histogram.bins": statistics.bins, "histogram.origin": statistics.origin}
    return state | dict(zip(_SLICING_KEYS, statistics.slicing, strict=True))


def _restore_moments(moments: Moments, state: State) -> None:
    """Initialize `moments` from `state`. The keys "halflife", "row_weight" and "duplicates.*" are optional."""
    Moments.__init__(moments, state["slices"], halflife=state.get("halflife"), threads=state["threads"])
    moments._missing = state["missing"]
    moments._dropped_count = state["dropped_row_count"]
    moments._class_order = _convert_to_tuples(state["class_order"])
    if "column_count" not in state:
        return
    moments._schema = schema = _restore_schema(state)
    moments._response_type = ResponseType(state["response.value_type"], state["response.is_categorical"])
    if "levels.counts" in state:
        level_counts = {column: LevelCounts(*counts) for column, *counts in state["levels.counts"]}
        moments._encoding_statistics = EncodingStatistics(schema.input_schema, state["levels.row_count"], level_counts)
    if "row_weight" in state:
        moments._row_weight = state["row_weight"].item()
    if duplicate_state := select_prefix("duplicates", state):
        moments._duplicate_counter = DuplicateCounter(DuplicateCounts.from_dict(duplicate_state))
    scaler = ColumnScaler._make(state[key] for key in _SCALER_KEYS)
    slice_moments = SliceMoments(scaler, *(state[key] for key in _SLICE_MOMENT_KEYS))
    if "histogram.bins" in state:
        moments._state = ResponseHistogram(state["histogram.bins"], slice_moments, state["histogram.origin"])
    else:
        moments._state = SliceStatistics(Slicing._make(state[key] for key in _SLICING_KEYS), slice_moments)


def _serialize_bootstrap(bootstrap: Bootstrap) -> State:
    """Return the state of `bootstrap`. Debiased estimates have a prefix; a message in their stead has a plain key."""
    state = _serialize_attributes(_BOOTSTRAP_ATTRIBUTES, bootstrap)
    for key, value in _serialize_attributes(_DEBIASED_ATTRIBUTES, bootstrap).items():
        is_estimated = isinstance(value, DebiasedEstimates)
        state |= add_prefix(key, dict(zip(_DEBIASED_KEYS, value))) if is_estimated else {key: value}
    return state


def _restore_bootstrap(bootstrap: Bootstrap, state: State) -> None:
    """Set the attributes of `bootstrap` from `state`, in which the debiased estimates are optional."""
    for key, name in _DEBIASED_ATTRIBUTES.items():
        stored = select_prefix(key, state)
        vars(bootstrap)[name] = (
            DebiasedEstimates(*map(stored.__getitem__, _DEBIASED_KEYS)) if stored else state.get(key)
        )
    _restore_attributes(_BOOTSTRAP_ATTRIBUTES, bootstrap, state)


def _make_attribute_codec(type_tag: str, attributes: AttributeNames) -> Codec:
    """Return the codec of a result type whose whole state is its `attributes`."""
    return Codec(type_tag, partial(_serialize_attributes, attributes), partial(_restore_attributes, attributes))


_FIT_CODEC = Codec("fit", _serialize_fit, _restore_fit)
_MOMENTS_CODEC = Codec("moments", _serialize_moments, _restore_moments)


def register_codecs() -> None:
    """Register the codec of each public type, which saving and pickling require."""
    register_codec(Fit, _FIT_CODEC)
    register_codec(Moments, _MOMENTS_CODEC)
    register_codec(Fits, Codec("fits", _serialize_fits, _restore_fits))
    register_codec(Bootstrap, Codec("bootstrap", _serialize_bootstrap, _restore_bootstrap))
    register_codec(CoordinateTest, _make_attribute_codec("coordinate_test", _COORDINATE_TEST_ATTRIBUTES))
    register_codec(DimensionTest, _make_attribute_codec("dimension_test", _DIMENSION_TEST_ATTRIBUTES))
    register_codec(DropOne, _make_attribute_codec("drop_one", _DROP_ONE_ATTRIBUTES))
    register_codec(Selection, _make_attribute_codec("selection", _SELECTION_ATTRIBUTES))


def load(path: PathOrFile) -> Fit | Moments:
    """Read a checkpoint written by `Fit.save` or `Moments.save`, of this or any earlier release.

    A checkpoint contains no pickle, so reading it cannot execute code.

    Parameters
    ----------
    path : str, path-like or binary file object
        The checkpoint. A file object is left open.

    Returns
    -------
    Fit or Moments
        The object that was saved.

    Raises
    ------
    ValueError
        If the file is not a checkpoint, is damaged, or has a newer format version.

    Examples
    --------
    >>> import io
    >>> import fastsdr
    >>> file = io.BytesIO()
    >>> fastsdr.Moments().update([[1.0], [2.0], [4.0]], [0.5, 1.5, 2.5]).save(file)
    >>> _ = file.seek(0)
    >>> fastsdr.load(file).n
    3
    """
    type_tag, state = read_checkpoint(path)
    if type_tag == _FIT_CODEC.type_tag:
        fit = object.__new__(Fit)
        _restore_fit(fit, state)
        return fit
    if type_tag == _MOMENTS_CODEC.type_tag:
        moments = object.__new__(Moments)
        _restore_moments(moments, state)
        return moments
    raise ValueError(f"{describe_file(path)} has the unknown checkpoint type {type_tag!r}; upgrade fastsdr to read it")
