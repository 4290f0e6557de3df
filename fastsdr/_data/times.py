"""Convert dates and durations in X to days. Dates are counted from 1970-01-01, in UTC if they have a time zone."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray
from .arrays import is_missing, to_numeric
from .column_blocks import ColumnBlock, LazyBlock, to_dense
from .input_types import ColumnIndexer, RowIndexer

_EPOCH = datetime(1970, 1, 1)
_DAY = timedelta(days=1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]|$)")  # Other forms, such as "20240131", could be numbers.
_ISO_DURATION = re.compile(r"(-?)P(?=.)(?:(-?\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?")


def parse_iso_days(text: str) -> float | None:
    """Return the ISO 8601 date, time stamp or duration `text` in days, or None if it is none of those."""
    try:
        if _ISO_DATE.match(text):
            time = datetime.fromisoformat(text)
            return (time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or timedelta())) / _DAY
        if match := _ISO_DURATION.fullmatch(text):
            days, hours, minutes, seconds = (float(part or 0) for part in match.groups()[1:])
            duration = timedelta(days, seconds, minutes=minutes, hours=hours)
            return (-duration if match[1] else duration) / _DAY
    except OverflowError, ValueError:
        pass
    return None


def convert_to_days(values: NDArray[Any]) -> FloatArray:
    """Convert the datetime64 or timedelta64 array `values` to days, with NaN for NaT."""
    if np.datetime_data(values.dtype)[0] in "YM":  # These units cannot be divided by a day.
        values = values.astype(f"{values.dtype.kind}8[s]")
    elapsed = values - np.datetime64(0, "D") if values.dtype.kind == "M" else values
    return elapsed / np.timedelta64(1, "D")


def _read_days(times: ColumnBlock, rows: RowIndexer, columns: ColumnIndexer) -> FloatArray:
    """Return `rows` and `columns` of the datetime64 or timedelta64 block `times`, in days."""
    return convert_to_days(to_dense(times, rows, columns))


class TimeBlock(LazyBlock):
    """Represent `times`, a block of datetime64 or timedelta64 values, as days."""

    def __init__(self, times: ColumnBlock) -> None:
        super().__init__(times.shape, partial(_read_days, times))
        self.times = times


def to_numpy_time(value: Any) -> Any:
    """Return the date or duration `value` in a form that NumPy converts exactly, in UTC if it has a time zone."""
    if getattr(value, "tzinfo", None):
        value = value.astimezone(UTC).replace(tzinfo=None)
    return getattr(value, "asm8", value)


def to_predictor_block(values: NDArray[Any], name: str) -> ColumnBlock:
    """Convert the 1-D array `values` to a `TimeBlock` if it holds dates or durations, and otherwise to numbers."""
    if values.dtype.kind in "mM":
        return TimeBlock(values[:, None])
    if values.dtype == object:
        first_value = next((value for value in values if not is_missing(value)), None)
        for dtype, classes in (("M8[us]", (date, np.datetime64)), ("m8[us]", (timedelta, np.timedelta64))):
            if isinstance(first_value, classes) and all(isinstance(v, classes) or is_missing(v) for v in values):
                times = [None if is_missing(value) else to_numpy_time(value) for value in values]
                return TimeBlock(np.array(times, dtype)[:, None])
    return to_numeric(values, name)[:, None]


def to_numeric_predictor(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert the 1-D array `values` as `to_numeric` does, but accept dates and durations, which become days."""
    return to_dense(to_predictor_block(values, name))[:, 0]
