"""Normalize text labels, so that different spellings of one label are equal, and find labels that differ in case."""

import re
from collections import defaultdict
from collections.abc import Iterable
from unicodedata import normalize

MAX_LISTED_VARIANT_COUNT = 5  # Maximum number of sets of case variants named in one note.

_INTEGER_AS_FLOAT = re.compile(r"(0|-?[1-9]\d*)\.0")
_BOUND = r" ?([-+]?(?:inf|[\d.]+(?:e[-+]?\d+)?)) ?"
_INTERVAL = re.compile(rf"([\[(]){_BOUND},{_BOUND}([\])])")


def _remove_zero_fraction(text: str) -> str:
    """Return `text` without its ".0" if it is an integer formatted as a float."""
    return text[:-2] if text.endswith(".0") and _INTEGER_AS_FLOAT.fullmatch(text) else text


def normalize_text(text: str) -> str:
    """Return `text` with Unicode and whitespace normalized, and without the ".0" of an integer or an interval bound.

    Other numeric spellings stay distinct, because "01" and "1", or "1.10" and "1.1", can be different codes.
    """
    text = " ".join(normalize("NFC", text).split())
    if text.endswith(("]", ")")) and (match := _INTERVAL.fullmatch(text)):
        opening, lower, upper, closing = match.groups()
        return f"{opening}{_remove_zero_fraction(lower)}, {_remove_zero_fraction(upper)}{closing}"
    return _remove_zero_fraction(text)


def compute_label_key(label: str | bytes) -> str | bytes:
    """Return the value that all spellings of `label` share."""
    return label.strip() if isinstance(label, bytes) else normalize_text(label)


def group_by_casefold(labels: Iterable[str]) -> dict[str, list[str]]:
    """Return `labels` grouped by their normalized, case-folded text."""
    groups = defaultdict(list)
    for label in labels:
        groups[normalize_text(label).casefold()].append(label)
    return dict(groups)


def describe_case_variants(labels: Iterable[object], name: str = "y") -> list[str]:
    """Return a note if any of the distinct `labels` of `name` differ only in letter case, and otherwise no note."""
    groups = group_by_casefold(str(label) for label in labels if isinstance(label, str))
    variants = [" and ".join(map(repr, sorted(group))) for _, group in sorted(groups.items()) if len(group) > 1]
    if not variants:
        return []
    listing = "; ".join(variants[:MAX_LISTED_VARIANT_COUNT])
    if len(variants) > MAX_LISTED_VARIANT_COUNT:
        listing += f"; {len(variants) - MAX_LISTED_VARIANT_COUNT} more sets"
    return [f"{name} has labels that differ only in letter case, which are treated as distinct: {listing}"]
