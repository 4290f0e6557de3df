"""Remove the values of individual rows from the samples of `DuplicateCounts`, before they are stored in a checkpoint.

The duplicate correction needs only each row's fingerprint, slice and approximate sampling key, and which values are
equal. Everything else is replaced by pseudorandom surrogates that are derived from the fingerprints. A value that many
sampled rows share is kept, so that discrete data is still recognized after more rows are added.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._moments.duplicates import MIN_HASH
from .._typing import FloatArray, IntArray
from .duplicate_counter import DuplicateCounts, RowSample
from .row_sampling import KEY, PREDICTOR_HASH, RESPONSE, ROW_HASH, TIE_BREAK_MASK

MIN_SHARED_ROW_COUNT = 10  # A value is kept if at least this many distinct sampled rows have it.
KEY_PRECISION = 4  # The number of leading significant bits of a sampling key that are kept.


def _find_rare_values(values: NDArray[Any], is_first_draw: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], IntArray]:
    """Return a mask of the `values` that few distinct rows share, and the index of each one's first occurrence."""
    _, first_indices, value_indices = np.unique(values, return_index=True, return_inverse=True)
    row_counts = np.bincount(value_indices, is_first_draw)
    return row_counts[value_indices] < MIN_SHARED_ROW_COUNT, first_indices[value_indices]


def _draw_keys(sample: RowSample, precision: int, rng: np.random.Generator) -> IntArray:
    """Return random keys up to `sample.max_key` that share `precision` significant bits with the keys of `sample`."""
    sign_bit, max_offset = np.uint64(-MIN_HASH), np.uint64(sample.max_key - MIN_HASH)
    offsets = sample.hashes[:, KEY].astype(np.uint64) ^ sign_bit
    if precision:
        random_bit_counts = np.clip(np.frexp(offsets.astype(float))[1] - precision, 0, 63).astype(np.uint64)
        low = offsets >> random_bit_counts << random_bit_counts
        high = np.minimum(low + ((1 << random_bit_counts) - 1), max_offset)
        offsets = rng.integers(low, high, dtype=np.uint64, endpoint=True)
    else:
        offsets = rng.integers(0, max_offset, len(offsets), dtype=np.uint64, endpoint=True)
    return (offsets ^ sign_bit).astype(np.int64)


def _mask_sample(sample: RowSample, slice_ranges: FloatArray | None, is_by_value: bool) -> RowSample:
    """Return `sample` with surrogates in place of its rare values, and its entries in the order of the fingerprints."""
    if len(sample.hashes) == 0:
        return sample
    sample = sample.take(np.argsort(sample.hashes[:, ROW_HASH], kind="stable"))
    _, hashes, values, column_codes = sample
    count, fingerprints = len(hashes), hashes[:, ROW_HASH]
    rng = np.random.default_rng([int(fingerprints.sum()), count])
    is_first_draw = np.r_[True, fingerprints[1:] != fingerprints[:-1]]

    # A key is a hash of y and sometimes of the first column, with low bits that come from the fingerprint.
    is_rare = _find_rare_values(hashes[:, KEY] & ~TIE_BREAK_MASK, is_first_draw)[0] | (not is_by_value)
    hashes[is_rare, KEY] = _draw_keys(sample, KEY_PRECISION if is_by_value else 0, rng)[is_rare]

    is_rare, first_indices = _find_rare_values(hashes[:, PREDICTOR_HASH], is_first_draw)
    hashes[is_rare, PREDICTOR_HASH] = fingerprints[first_indices[is_rare]]

    if slice_ranges is not None:
        is_rare, first_indices = _find_rare_values(values[:, RESPONSE], is_first_draw)
        low, high = slice_ranges[np.searchsorted(slice_ranges[:-1, 1], values[:, RESPONSE])].T
        fractions = rng.random(count)[first_indices]
        values[is_rare, RESPONSE] = np.clip((1 - fractions) * low + fractions * high, low, high)[is_rare]

    for codes in column_codes.T:  # Only each column's distribution is used, so the codes are detached from the rows.
        is_rare, first_indices = _find_rare_values(codes, is_first_draw)
        surrogates = rng.choice(2**16, count, replace=False).astype(np.uint16)[first_indices]
        codes[:] = rng.permutation(np.sort(np.where(is_rare, surrogates, codes)))
    return sample


def mask_samples(counts: DuplicateCounts, slice_ranges: FloatArray | None) -> DuplicateCounts:
    """Return a copy of `counts` that gives the same correction, without the values of individual rows.

    `slice_ranges` has the smallest and largest y of each slice as a row, or is None if each slice is a class.
    """
    return counts._replace(
        by_value=_mask_sample(counts.by_value, slice_ranges, is_by_value=True),
        by_index=_mask_sample(counts.by_index, slice_ranges, is_by_value=False),
    )
