"""Concatenate batches of rows."""

import numpy as np

from .dataset import EMPTY, Dataset
from .response import Response, read_response


def concatenate_responses(columns: list[np.ndarray], categorical: bool) -> Response:
    """Concatenate `columns`, the original values of one response in several batches, into a `Response`."""
    dtypes = {column.dtype for column in columns}
    if len({"f" if dtype.kind in "iub" else dtype.kind for dtype in dtypes}) > 1:
        raise TypeError(f"y has incompatible dtypes in different batches: {sorted(map(str, dtypes))}")
    # Prefer an integer dtype, since promotion to float64 would round large integers.
    if integer_dtype := next((dtype for dtype in dtypes if dtype.kind in "iu"), None):
        limits = np.iinfo(integer_dtype)
        if all(
            limits.min <= column.min().item() and column.max().item() <= limits.max and not (column % 1).any()
            for column in columns
            if len(column)
        ):
            columns = [column.astype(integer_dtype) for column in columns]
    return read_response(np.concatenate(columns), "y", categorical)


def _concatenate_response_batches(responses: tuple[Response, ...]) -> Response:
    """Concatenate one response of several batches, and impute its missing values from all observed values."""
    observed = [response.get_observed() for response in responses]
    observed = [response for response in observed if len(response.values)] or observed[:1]  # An empty one has no dtype.
    merged = concatenate_responses([response.to_original() for response in observed], observed[0].is_categorical)
    if any(response.events is not None for response in responses):
        events = [np.ones(len(y.values), bool) if y.events is None else y.events for y in responses]
        merged = merged._replace(events=np.concatenate(events))
    if all(response.is_missing is None for response in responses):
        return merged
    masks = [
        np.zeros(len(response.values), bool) if response.is_missing is None else response.is_missing
        for response in responses
    ]
    return merged.insert_missing(np.concatenate(masks))


def concatenate_datasets(batches: list[Dataset]) -> Dataset:
    """Concatenate X, y, the weights and numeric clusters of `batches`, as a dense `Dataset` of one weight scale."""
    weight_scale = max(batch.weight_scale for batch in batches)
    weights = EMPTY
    if any(len(batch.weights) or batch.weight_scale != weight_scale for batch in batches):
        weights = np.concatenate([batch.rescale_weights(weight_scale).get_full_weights() for batch in batches])
    X = batches[0].X.replace_blocks([np.concatenate([batch.X.take(slice(None)) for batch in batches])])
    y = tuple(map(_concatenate_response_batches, zip(*(batch.y for batch in batches))))
    frequencies = EMPTY
    if any(batch.has_frequencies for batch in batches):
        frequencies = np.concatenate(
            [batch.frequencies if batch.has_frequencies else np.ones(batch.X.n) for batch in batches]
        )
    cluster_values = [batch.clusters.values for batch in batches if batch.clusters is not None]
    clusters = Response(np.concatenate(cluster_values)) if len(cluster_values) == len(batches) else None
    return Dataset(X, y, weights, weight_scale, batches[0].threads, clusters, frequencies=frequencies)
