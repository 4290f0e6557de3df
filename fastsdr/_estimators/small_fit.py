"""A shortcut for a named method on a small float64 X and y, with no options but `dimension`, `slices` and `alpha`.

For a few hundred rows, building a `Dataset` and its options takes longer than the fit. The shortcut caches all that
depends on the options alone. It returns None for input that it does not recognize or cannot solve, and the caller then
takes the general path, which returns the result or raises the error.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._data import EMPTY, ColumnSchema, DataMetadata, Response, validate_options
from .._data.arrays import check_not_lazy
from .._data.column_types import make_number_types
from .._data.dataset import check_indexes
from .._data.frames import get_adapter, is_frame
from .._data.predictors import read_column_names
from .._data.response import unwrap_numeric_series
from .._decomposition.compiled_solver import fit_array, pack_slice_rule
from .._inference.dimension_tests import convert_compiled_tests
from .._jit import record_public_call
from .._moments.slicing import Slicing
from .._parallel.blas import MAX_SMALL_TABLE_SIZE, is_small_call
from .._results import Fit
from .._typing import FloatArray, IntArray
from . import NAMED_METHODS, get_named_method
from .method import NamedMethod

MAX_CACHED_PLAN_COUNT = 256
_FLOAT64 = np.dtype(np.float64)


class _Plan(NamedTuple):
    """The arguments of `fit_array` and `make_fit` that do not depend on the values of X and y."""

    method: NamedMethod
    packed_rule: IntArray
    max_row_count: float
    array_metadata: DataMetadata


@lru_cache(MAX_CACHED_PLAN_COUNT)
def _make_plan(name: str, dimension: int | None, slices: int | None, alpha: float, p: int) -> _Plan | None:
    """Validate the options, and return the plan for `p` columns; None if the method has no compiled solver for them."""
    options = validate_options(dimension=dimension, slices=slices, alpha=alpha)
    method = get_named_method(name, options)
    rule = method.estimator.make_slice_rule(Response(EMPTY), p, options)
    if rule is None or not method.has_compiled_solver(options, is_weighted=False) or (dimension or 0) > p:
        return None
    return _Plan(method, pack_slice_rule(rule), method.get_compiled_row_limit(p), DataMetadata(ColumnSchema(p, None)))


def _is_float64_array(values: object, ndim: int) -> bool:
    """Return whether `values` is an aligned, native float64 ndarray with `ndim` dimensions."""
    return type(values) is np.ndarray and values.dtype == _FLOAT64 and values.ndim == ndim and values.flags.aligned


def _read_small_frame(frame: Any) -> FloatArray | None:
    """Return `frame` as one array if it is a small data frame of numbers, and otherwise None."""
    if not is_frame(frame):
        return None
    check_not_lazy(frame)
    shape = getattr(frame, "shape", (0, 0))
    return get_adapter(frame).to_single_block(frame) if 0 < shape[0] * shape[1] <= MAX_SMALL_TABLE_SIZE else None


def try_fit_small(X: Any, y: Any, name: str, dimension: object, slices: object, alpha: object) -> Fit | None:
    """Return `fit(X, y, name, dimension=dimension, slices=slices, alpha=alpha)`, or None for unsupported arguments."""
    if not (
        type(name) is str
        and name in NAMED_METHODS
        and (dimension is None or type(dimension) is int)
        and (slices is None or type(slices) is int)
        and type(alpha) is float
    ):
        return None
    response: Any = y if type(y) is np.ndarray else unwrap_numeric_series(y)
    if not _is_float64_array(response, 1):
        return None
    array: Any = X if type(X) is np.ndarray else _read_small_frame(X)
    if not _is_float64_array(array, 2):
        return None
    n, p = array.shape
    if not (0 < p < n == len(response) and is_small_call(n, p, dimension is None)):
        return None
    plan = _make_plan(name, dimension, slices, alpha, p)
    if plan is None or n >= plan.max_row_count:
        return None
    method, packed_rule, _, metadata = plan
    if array is not X:
        metadata = DataMetadata(ColumnSchema(p, read_column_names(X), None, make_number_types(p)))
        if response is not y:
            check_indexes(X=X, y=y)

    record_public_call(n * p)
    solver, k = (method.testing_solver, -1) if dimension is None else (method.estimator.solve, dimension)
    arrays, tests = fit_array(solver, array, np.ascontiguousarray(response), packed_rule, k, alpha)
    if arrays.n == 0:
        return None
    test = convert_compiled_tests(name, tests) if dimension is None else None
    return method.make_fit(arrays, Slicing(arrays.edges) if method.estimator.uses_slices else None, metadata, test)
