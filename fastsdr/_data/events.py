"""Validate the event indicators of a right-censored response."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import find_missing, is_number, make_missing_value_error, to_array_with_missing, validate_row_vector
from .input_types import DenseInput
from .response import Response

MAX_LISTED_VALUE_COUNT = 6  # The number of distinct invalid values that an error message lists.
EVENT_CODING = "True or 1 if the time in y was observed, and False or 0 if it is censored"


def has_records(y: object) -> bool:
    """Return whether `y` has a structured NumPy dtype."""
    return bool(getattr(getattr(y, "dtype", None), "names", None))


def split_survival_records(y: DenseInput, events: DenseInput | None) -> tuple[DenseInput, DenseInput | None]:
    """Return the times and the events of `y` if it is a NumPy array of records, and otherwise `y` and `events`.

    The records must have one boolean field and one other field, in either order.
    """
    if not (isinstance(y, np.ndarray) and (names := y.dtype.names)):
        return y, events
    boolean_names = [name for name in names if y.dtype[name].kind == "b"]
    if len(names) != 2 or len(boolean_names) != 1:
        raise TypeError(
            f"y holds records of dtype {y.dtype}, but survival records must have one boolean field for the event and"
            " one field for the time; pass the times as y with events=, or several responses as the columns of a frame"
        )
    (event_name,) = boolean_names
    if events is not None:
        raise ValueError(f"y holds records whose field {event_name!r} gives the events, so events must be None")
    return y[names[1 - names.index(event_name)]], y[event_name]


def _make_coding_error(values: NDArray[Any]) -> ValueError:
    """Return the error that the non-missing `values` of `events` are not all 0 or 1."""
    distinct = list(dict.fromkeys(values.tolist()))
    if is_numeric := all(map(is_number, distinct)):
        distinct.sort()
    listed = ", ".join(f"{value!r:.40}" for value in distinct[:MAX_LISTED_VALUE_COUNT])
    listed += ", ..." if len(distinct) > MAX_LISTED_VALUE_COUNT else ""
    if is_numeric and set(distinct) <= {1, 2}:
        advice = "if 2 marks an event, as in R's survival package, pass events == 2"
    else:
        advice = "compare it with the value that marks an event, as in events == value"
    return ValueError(f"events must be {EVENT_CODING}, but it has the values {listed}; {advice}")


def validate_events(events: DenseInput, n: int) -> NDArray[np.bool_]:
    """Validate `n` event indicators, which are booleans or the numbers 0 and 1, and return them as booleans."""
    values = validate_row_vector(to_array_with_missing(events, "events"), n, "events")
    if values.dtype.kind == "b":
        return np.ascontiguousarray(values)
    if (is_missing := find_missing(values, "events")).any():
        raise make_missing_value_error("events", int(is_missing.argmax()))
    if n and (values.dtype.kind not in "fiuO" or not ((values == 0) | (values == 1)).all()):
        raise _make_coding_error(values)
    return values.astype(bool)


def attach_events(responses: tuple[Response, ...], events: DenseInput) -> tuple[Response]:
    """Validate `events`, and return `responses`, which must be one column of times, with them."""
    if len(responses) > 1:
        raise ValueError(f"events requires one column of times as y, but y has {len(responses)} columns")
    (y,) = responses
    if y.is_categorical and len(y.values):
        examples = ", ".join(map(repr, np.unique(y.to_original())[:MAX_LISTED_VALUE_COUNT].tolist()))
        raise TypeError(
            f"events requires times as y, but y holds class labels, such as {examples}; pass numbers or durations as y"
        )
    return (y._replace(events=validate_events(events, len(y.values))),)


def check_has_events(event_count: float, n: int) -> None:
    """Raise ValueError if `event_count`, the number of events among `n` observations of positive weight, is 0."""
    if not event_count:
        raise ValueError(
            f"events is False for all {n:,} rows with positive weight, so there is no event to estimate from; events"
            f" must be {EVENT_CODING}"
        )
