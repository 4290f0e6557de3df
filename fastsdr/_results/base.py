"""The base class of the result types."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._optional import import_optional
from .serialization import Serializable

if TYPE_CHECKING:
    import pandas as pd


class Result(Serializable):
    """Base class of frozen dataclasses whose arrays are read-only and whose values form a table."""

    def _make_table(self) -> dict[str, Any]:
        """Return the columns of the printed table by heading. The first column labels the rows."""
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """Return the table of this result as a pandas DataFrame.

        Returns
        -------
        pandas.DataFrame
            All rows and columns of the table that `print` truncates, indexed by its first column.
        """
        columns = self._make_table()
        return import_optional("pandas", "pandas").DataFrame(columns).set_index(next(iter(columns)))

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if type(value) is np.ndarray:
                value.setflags(write=False)
