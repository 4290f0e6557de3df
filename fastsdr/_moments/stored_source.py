"""The base class of a source that stores slice moments instead of rows."""

from .source import Source


class StoredMomentsSource(Source):
    """A source without rows.

    If `has_ignorable_weights` is true, the row weights are unequal only because of forgetting or merged duplicates. A
    test then assumes that they are independent of X within a slice, and needs no pass over the rows.
    """

    has_ignorable_weights = False
    has_unequal_weights = False  # whether the caller passed unequal weights
