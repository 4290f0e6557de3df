"""Messages about the rows and the response, which the automatic method reports in `Fit.notes`."""

import numpy as np
from numpy.typing import NDArray

from .._data import Response
from .._results.summaries import format_count, format_list
from .._typing import IntArray
from .preprocessing import SearchSample
from .response_type import may_be_class_codes
from .selection_rule import compute_effective_sample_size

MIN_INFORMATIVE_ROW_COUNT = 50  # with fewer rows, a direction that explains 25% of the variance of y is usually missed
MIN_MINORITY_ROW_COUNT = 8  # minimum number of rows in which y differs from its most frequent value
MAX_LISTED_COLUMNS = 5  # maximum number of column names in one note


def describe_response_types(original: tuple[Response, ...], resolved: tuple[Response, ...]) -> list[str]:
    """Return a note for each integer response in `original`, stating its type in `resolved`."""
    notes = []
    for j, (before, after) in enumerate(zip(original, resolved)):
        if may_be_class_codes(before):
            prefix = f"The integers in {'y' if len(original) == 1 else f'column {j} of y'} were interpreted as"
            if after.is_categorical:
                notes.append(f"{prefix} class codes; slices='numbers' treats them as numeric.")
            else:
                notes.append(f"{prefix} numeric; slices='classes' treats them as class codes.")
    return notes


def describe_outliers(outlier_counts: IntArray, excluded_count: int, names: tuple[str, ...] | None) -> list[str]:
    """Return a note that names the columns with outliers and their treatment, or no note if there are none."""
    columns = [names[j] if names else f"x{j}" for j in np.flatnonzero(outlier_counts.any(axis=0))]
    if not columns:
        return []
    column_list = ", ".join(columns[:MAX_LISTED_COLUMNS]) + (
        f" and {len(columns) - MAX_LISTED_COLUMNS} more" if len(columns) > MAX_LISTED_COLUMNS else ""
    )
    if excluded_count:
        return [f"Excluded {format_count(excluded_count, 'row')} with an outlier in {column_list} from the search."]
    return [f"Replaced {format_count(int(outlier_counts.sum()), 'outlier')} in {column_list} with the column median."]


def describe_excluded_responses(excluded_values: list[NDArray[np.generic]]) -> list[str]:
    """Return a note for each response from whose model isolated values were excluded."""
    return [
        f"Excluded {format_count(len(values), 'isolated value')} of"
        f" {'y' if len(excluded_values) == 1 else f'column {j} of y'} that X does not explain:"
        f" {format_list(list(values))}."
        for j, values in enumerate(excluded_values)
        if len(values)
    ]


def describe_horizon(horizon: object, censored_values: NDArray[np.generic]) -> list[str]:
    """Return the notes on the `horizon` of a censored response, and on the isolated event times beyond it."""
    notes = [f"predict gives the mean time restricted to the horizon, the last event time: {format_list([horizon])}."]
    if len(censored_values):
        count = format_count(len(censored_values), "isolated event time")
        notes.append(f"Treated {count} as censored at the horizon: {format_list(list(censored_values))}.")
    return notes


def describe_row_dependence(sample: SearchSample, is_subsample: bool) -> list[str]:
    """Return notes on the duplicate rows of `sample`, and on which units are assumed independent."""
    notes = []
    if sample.duplicate_count:
        subject = "Some rows" if is_subsample else format_count(sample.duplicate_count, "row")
        notes.append(f"{subject} duplicated other rows; each distinct row counts as one observation.")
    if sample.clusters is None:
        return [
            *notes,
            f"Rows are {'otherwise ' if notes else ''}assumed independent; if some are not, pass clusters.",
        ]
    if sample.dependence_type == "serial":
        return [
            *notes,
            "Adjacent rows are serially dependent, so contiguous folds were held out, and variances treat"
            f" {sample.clusters.max() + 1} blocks of rows as clusters; pass clusters to override this.",
        ]
    if sample.dependence_type == "replicates":
        groups = "Groups" if is_subsample else f"{sample.clusters.max() + 1:,} groups"
        return [
            *notes,
            f"{groups} of adjacent rows are replicates with nearly equal X, so each group was treated as a cluster;"
            " pass clusters to override this.",
        ]
    return [*notes, "Rows of one cluster were held out together; clusters are assumed independent."]


def describe_fallback(method: str, sample_size: int) -> str:
    """Return the note that `method` detected a dependence that a sample of `sample_size` rows did not show."""
    return f"The dependence is too weak to detect in a sample of {sample_size:,} rows; {method!r} found it in all rows."


def describe_null_result(sample: SearchSample) -> str:
    """Return the note for dimension 0, with the reason if `sample` is too small to detect a direction."""
    effective_n = round(compute_effective_sample_size(*sample.weights_and_clusters))
    minority_count = max(len(y.values) - np.unique(y.values, return_counts=True)[1].max() for y in sample.y)
    event_count = np.inf if (events := sample.y[0].events) is None else np.count_nonzero(events)
    if sample.dependence_type == "serial":  # the test uses the prewhitened rows, so the block count is not its size
        return "No direction was found that predicts held-out parts of the series."
    if effective_n < MIN_INFORMATIVE_ROW_COUNT or len(sample.X) <= np.count_nonzero(sample.sd):
        unit = "independent row" if sample.clusters is None else "cluster"
        reason = f"{format_count(effective_n, unit)} for {format_count(len(sample.sd), 'column')}"
    elif event_count < MIN_MINORITY_ROW_COUNT:
        reason = format_count(int(event_count), "event")
    elif np.isinf(event_count) and minority_count < MIN_MINORITY_ROW_COUNT:
        reason = f"all but {minority_count} share one value of y"
    else:
        return "No direction was found."
    return f"Too few rows to determine whether y depends on X: {reason}."
