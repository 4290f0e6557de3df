"""Harrell's concordance index, in O(n log n) time."""

import numpy as np

from .._data import Response
from .._typing import FloatArray, IntArray


def _sum_increasing_pairs(ranks: IntArray, first_weights: FloatArray, second_weights: FloatArray) -> float:
    """Return the sum of `first_weights[i] * second_weights[j]` over all i < j with `ranks[i] < ranks[j]`.

    A pair is counted at the highest bit in which its ranks differ. Stable partitioning by each bit keeps the rows that
    share all higher bits adjacent and in their original order.
    """
    total = 0.0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        is_set = (ranks >> bit & 1).astype(bool)
        is_group_start = np.diff(ranks >> (bit + 1), prepend=-1) != 0
        earlier_weights = np.r_[0.0, (first_weights * ~is_set).cumsum()[:-1]]
        earlier_weights -= np.maximum.accumulate(earlier_weights * is_group_start)
        total += float((second_weights * is_set) @ earlier_weights)
        order = np.argsort(is_set, kind="stable")
        ranks, first_weights, second_weights = ranks[order], first_weights[order], second_weights[order]
    return total


def compute_concordance(ranks: IntArray, y: Response, weights: FloatArray) -> float:
    """Return the fraction of comparable pairs of `y` that the `ranks` of predicted times order correctly.

    An event is comparable with each later time, and with each equal time that is censored. A pair has the product of
    its `weights`, and counts as half correct if its ranks are equal. Raises ValueError if no pair is comparable.
    """
    events = np.ones(len(ranks), bool) if y.events is None else y.events
    keys = 2 * np.unique(y.values, return_inverse=True)[1] + ~events
    key_weights = np.bincount(keys, weights)
    later_weights = np.r_[key_weights[:0:-1].cumsum()[::-1], 0.0]
    event_weights = weights * events
    pair_weight = float(event_weights @ later_weights[keys])
    if pair_weight == 0:
        raise ValueError(f"the concordance is undefined: none of the {len(ranks)} rows is at risk after an event")

    def sum_ordered_pairs(ranks: IntArray) -> float:
        order = np.lexsort([-ranks, keys])  # Rows of equal keys are in decreasing order, so they add no pair.
        return _sum_increasing_pairs(ranks[order], event_weights[order], weights[order])

    return 0.5 + (sum_ordered_pairs(ranks) - sum_ordered_pairs(ranks.max() - ranks)) / (2 * pair_weight)
