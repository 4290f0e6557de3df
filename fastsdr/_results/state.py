"""The stored state of an object: a flat dictionary, in which the keys of a component share a prefix."""

from typing import Any

type State = dict[str, Any]


def add_prefix(prefix: str, state: State) -> State:
    """Return `state` with `prefix` and a dot before each key."""
    return {f"{prefix}.{key}": value for key, value in state.items()}


def select_prefix(prefix: str, state: State) -> State:
    """Return the entries of `state` whose keys start with `prefix` and a dot, with that start removed."""
    start = f"{prefix}."
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
