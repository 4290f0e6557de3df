"""Partition the rows into slices by their response values, and validate the slice sizes."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data import (
    EMPTY,
    Dataset,
    Response,
    SliceSpec,
    TooFewRowsError,
    check_complete_responses,
    check_memory,
    format_label,
)
from .._kernels import slicing as kernels
from .._kernels.slicing import MAX_HASHED_CLASS_COUNT, SliceRequirements, SliceRule
from .._kernels.weights import compute_effective_n
from .._typing import FloatArray, IntArray
from .parallel_quantiles import find_untied_cut_points

CONSTANT_Y_MESSAGE = "y is constant, so there is nothing to estimate"
# For callers whose `slices` argument alone determines the slicing.
NO_SLICE_REQUIREMENTS = SliceRequirements(default_count=2, min_default_size=1)


def require_slice_count(count: int, min_default_size: int) -> SliceRequirements:
    """Return requirements for `count` slices regardless of the row count."""
    return SliceRequirements(default_count=count, min_count=count, min_default_size=min_default_size)


def assign_slices(values: FloatArray, cuts: FloatArray) -> NDArray[np.uint32]:
    """Return the slice index of each of `values`: the number of `cuts` below it."""
    slice_indices = np.empty(len(values), np.uint32)
    kernels.write_slice_indices(values, cuts, slice_indices)
    return slice_indices


def count_observations(data: Dataset, slice_indices: NDArray[np.uint32], slice_count: int = 0) -> IntArray:
    """Return the number of observations with positive weight in each slice, given the slice of each row of `data`."""
    row_counts = data.row_counts if data.has_frequencies else data.weights > 0 if len(data.weights) else None
    return np.bincount(slice_indices, row_counts, slice_count).astype(np.int64)


class Slicing(NamedTuple):
    """A partition of one response: slice s is `edges[s - 1] < y <= edges[s]`, in the original dtype of y."""

    edges: NDArray[Any]
    classes: NDArray[Any] | None = None  # the label of each slice, if the slices are classes

    @property
    def size(self) -> int:
        """The number of slices."""
        return len(self.edges) + 1

    @property
    def cut_points(self) -> NDArray[Any] | None:
        """The edges, or None if the slices are classes."""
        return self.edges if self.classes is None else None

    def get_keys_and_cuts(self, y: tuple[Response, ...]) -> tuple[FloatArray, FloatArray]:
        """Return the float64 key of each row of `y` and the cut points by which kernels slice those keys."""
        response = y[0].match_classes(self.classes)
        return response.values, response.convert_cut_points(self.edges)

    def assign_slices(self, y: tuple[Response, ...]) -> NDArray[np.uint32]:
        """Return the slice index of each row of `y`."""
        return assign_slices(*self.get_keys_and_cuts(y))

    def describe_slice(self, s: int) -> str:
        """Return the class label or the interval of slice `s`, for an error message."""
        if self.classes is not None:
            return f"class {format_label(self.classes[s])!r}"
        lower_bound = f"{self.edges[s - 1]} < " if s else ""
        upper_bound = f" <= {self.edges[s]}" if s < len(self.edges) else ""
        return f"slice {s} ({lower_bound}y{upper_bound})"


class GridSlicing(NamedTuple):
    """A partition whose slices are sets of grid cells, rather than intervals of one response."""

    margins: tuple[Slicing, ...]  # one slicing per response; the grid is their Cartesian product
    cell_slices: FloatArray  # the slice index of each cell, in row-major order
    size: int  # the number of slices
    classes: NDArray[Any] | None = None
    cut_points: None = None

    def get_keys_and_cuts(self, y: tuple[Response, ...]) -> tuple[FloatArray, FloatArray]:
        """Return the float64 key of each row of `y` and the cut points by which kernels slice those keys."""
        check_complete_responses(y)
        return self.cell_slices.take(_assign_grid_cells(self.margins, y)), np.arange(self.size - 1.0)

    def assign_slices(self, y: tuple[Response, ...]) -> NDArray[np.uint32]:
        """Return the slice index of each row of `y`."""
        return assign_slices(*self.get_keys_and_cuts(y))

    def describe_slice(self, s: int) -> str:
        """Return the name of slice `s`, for an error message."""
        return f"slice {s} of the responses' grid"


def _assign_grid_cells(margins: tuple[Slicing, ...], y: tuple[Response, ...]) -> NDArray[np.uint32]:
    """Return the row-major cell index of each row of `y` in the grid of `margins`."""
    cell_indices = np.zeros(len(y[0].values), np.uint32)
    for margin, response in zip(margins, y):
        cell_indices *= margin.size
        cell_indices += margin.assign_slices((response,))
    return cell_indices


def make_index_slicing(h: int) -> GridSlicing:
    """Return the slicing of a y whose values are already the slice indices 0, ..., h - 1."""
    return GridSlicing((Slicing(np.arange(h - 1.0)),), np.arange(float(h)), h)


def make_class_slicing(classes: NDArray[Any]) -> Slicing:
    """Return the slicing with one slice for each of the sorted `classes`."""
    return Slicing(classes[:-1], classes)


def argsort_classes(classes: NDArray[Any], order: tuple[str, ...] | None) -> IntArray:
    """Return the indices that arrange `classes` in the `order` of an ordered categorical. Unlisted classes go last."""
    label_ranks = {label: rank for rank, label in enumerate(order or ())}
    return np.argsort([label_ranks.get(format_label(label), len(label_ranks)) for label in classes], kind="stable")


def make_slice_rule(y: Response, slices: SliceSpec, requirements: SliceRequirements) -> SliceRule:
    """Convert the `slices` argument and a method's `requirements` to the rule by which kernels slice `y`."""
    if slices.cuts is not None:
        if y.is_categorical:
            raise ValueError("y is categorical, so slices must be None or 'classes', not cut points")
        return SliceRule(requirements, cuts=y.convert_cut_points(slices.cuts), max_class_count=0, slice_count=0)
    if y.is_categorical or slices.response_type == "classes":
        max_class_count = min(slices.slice_count or MAX_HASHED_CLASS_COUNT, MAX_HASHED_CLASS_COUNT)
        return SliceRule(requirements, cuts=EMPTY, max_class_count=max_class_count, slice_count=0)
    return SliceRule(requirements, cuts=EMPTY, max_class_count=0, slice_count=slices.slice_count or 0)


def make_slicing(edges: FloatArray, y: Response, slices: SliceSpec, rule: SliceRule) -> Slicing:
    """Convert the float64 `edges` from `compute_slice_edges` to a slicing in the original dtype of `y`."""
    if slices.cuts is not None:
        return Slicing(slices.cuts)
    if rule.max_class_count:
        return make_class_slicing(y._replace(values=edges).to_original())
    return Slicing(edges if y.levels is None else y._replace(values=edges).to_original())


def slice_response(
    y: Response,
    weights: FloatArray,
    slices: SliceSpec,
    requirements: SliceRequirements = NO_SLICE_REQUIREMENTS,
    row_counts: FloatArray = EMPTY,
    threads: int | None = 1,
) -> Slicing:
    """Return the slicing of the single response `y` that `slices` and `requirements` specify, under `weights`.

    `weights` and `row_counts` are as in `Dataset`.
    """
    rule = make_slice_rule(y, slices, requirements)
    if not len(weights) and not len(row_counts):
        cut_points = find_untied_cut_points(y.values, rule, threads)
        if cut_points is not None:
            return make_slicing(cut_points, y, slices, rule)
    weight_norms = weights
    if len(row_counts):
        weights = weights if len(weights) else np.ones(len(row_counts))
        weight_norms = weights / np.sqrt(np.maximum(row_counts, 1))
    n = compute_effective_n(weights, weight_norms) if len(weights) else len(y.values)
    edges = kernels.compute_slice_edges(y.values, weights, row_counts, n, rule)
    if rule.max_class_count and len(edges) == 0:  # There are too many classes for the kernel's hash table.
        edges = np.unique(y.values[weights > 0] if len(weights) else y.values) + 0.0
    return make_slicing(edges, y, slices, rule)


def _make_per_value_slicing(
    data: Dataset, slices: SliceSpec, requirements: SliceRequirements, default: Slicing
) -> Slicing | None:
    """Return one slice per value if y may contain class codes that the `default` slicing merges; otherwise None."""
    y = data.y[0]
    if slices.argument is not None or y.is_categorical or y.levels is not None or y.values[0] % 1:
        return None
    rule = make_slice_rule(y, slices, requirements)
    cuts = kernels.compute_per_value_cuts(y.values, data.weights, data.row_counts, rule, default.edges)
    return Slicing(cuts) if len(cuts) else None


def check_class_count(slicing: Slicing | GridSlicing, slices: SliceSpec) -> None:
    """Raise ValueError if `slicing` has more classes than the slice count requested in `slices`."""
    if slicing.classes is not None and slices.slice_count and slices.slice_count < slicing.size:
        raise ValueError(
            f"y has {slicing.size} classes, which cannot be put into {slices.slice_count} slices; omit slices to use"
            " one slice per class, or pass a numeric y to slice it by value"
        )


def check_class_sizes(slicing: Slicing | GridSlicing, sizes: list[int]) -> None:
    """Raise TooFewRowsError if more than half of the rows are in classes of size 1, which suggests a continuous y."""
    if slicing.classes is not None and 2 * sizes.count(1) > sum(sizes):
        raise TooFewRowsError(
            f"{slicing.describe_slice(sizes.index(1))} has 1 row, like {sizes.count(1)} of the {len(sizes)} classes;"
            " for a continuous y, pass numeric values and omit slices='classes'"
        )


def _make_grid_slicing(data: Dataset, slices: SliceSpec, requirements: SliceRequirements) -> GridSlicing:
    """Return a slicing of several responses: each large grid cell is a slice, and the small cells share one slice."""
    check_complete_responses(data)
    k, n = len(data.y), data.n
    if slices.cuts is not None:
        raise ValueError("with several responses, slices must be None, 'classes' or a count for each response")
    if 2**k * requirements.min_size > n or k > 16:
        raise ValueError(f"{k} responses make {2**k} slices or more, too many for {n} rows; use method='auto'")
    target_cell_count = kernels.compute_default_slice_count(
        data.effective_n, requirements._replace(default_count=2 * requirements.default_count)
    )
    slices_per_margin = max(2, round(target_cell_count ** (1 / k)))
    min_margin_slice_size = max(requirements.min_default_size, n // (2 * slices_per_margin))
    margin_requirements = require_slice_count(slices_per_margin, min_margin_slice_size)
    margins = tuple(slice_response(y, data.weights, slices, margin_requirements, data.row_counts) for y in data.y)
    cell_count = prod(margin.size for margin in margins)
    check_memory(4 * cell_count, f"a grid of {cell_count} slices", "use fewer slices or responses, or method='auto'")

    sizes = count_observations(data, _assign_grid_cells(margins, data.y))
    nonempty_cells = np.flatnonzero(sizes)
    sizes = sizes[nonempty_cells]
    is_small = sizes < (requirements.min_default_size if slices.argument is None else requirements.min_size)
    if 0 < sizes[is_small].sum() < requirements.min_default_size and not is_small.all():
        is_small[np.where(is_small, n, sizes).argmin()] = True  # The shared slice needs the next smallest cell too.
    if is_small.all() or (is_small.any() and sizes[is_small].sum() > n / 2):
        raise ValueError(
            f"the {len(nonempty_cells)} slices of these {k} responses contain too few of the {n} rows;"
            " use method='auto'"
        )
    large_cells = nonempty_cells[~is_small]
    slice_count = int((~is_small).sum() + is_small.any())
    cell_slices = np.full(cell_count, slice_count - 1.0)  # The small cells share the last slice.
    cell_slices[large_cells] = np.arange(len(large_cells))
    return GridSlicing(margins, cell_slices, slice_count)


def choose_slicing(
    data: Dataset, slices: SliceSpec, requirements: SliceRequirements
) -> tuple[Slicing | GridSlicing, Slicing | None]:
    """Return the default slicing of `data.y`, and a per-value slicing if y may contain class codes that it merges."""
    if len(data.y) > 1:
        return _make_grid_slicing(data, slices, requirements), None
    slicing = slice_response(data.y[0], data.weights, slices, requirements, data.row_counts, data.threads)
    if slicing.size > max(data.X.n / 2, MAX_HASHED_CLASS_COUNT):  # Fail before allocating moments for so many slices.
        check_class_sizes(slicing, count_observations(data, slicing.assign_slices(data.y)).tolist())
    return slicing, _make_per_value_slicing(data, slices, requirements, slicing)


def check_slice_sizes(slicing: Slicing | GridSlicing, sizes: IntArray, min_size: int) -> None:
    """Raise TooFewRowsError if there is one slice, most rows are singleton classes, or a size is below `min_size`."""
    row_counts = sizes.tolist()
    if len(row_counts) < 2:
        raise TooFewRowsError(CONSTANT_Y_MESSAGE)
    check_class_sizes(slicing, row_counts)
    if (smallest_size := min(row_counts)) < min_size:
        description = slicing.describe_slice(row_counts.index(smallest_size))
        raise TooFewRowsError(
            f"{description} has {smallest_size} row{'' if smallest_size == 1 else 's'}, and this method needs at least"
            f" {min_size} in each slice; use fewer slices, or merge or drop rare values of y"
        )
