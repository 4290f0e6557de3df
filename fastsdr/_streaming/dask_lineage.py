"""Find the tasks of a Dask graph that determine the row order of a collection."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

lazy from dask.core import get_dependencies, istask

# Names of the tasks whose output row order depends on the order in which their inputs arrive.
_UNORDERED_TASK = re.compile(r"diskshuffle|p2pshuffle|hashjoinp2p")
# A persisted partition has no graph, but its name lists the operations that were fused into its last task.
_FUSED_READER = re.compile(r"read|from|array")
_FUSED_SHUFFLING_MERGE = re.compile(r"getitem-getitem-blockwisemerge")


class RowLineage(NamedTuple):
    """The names of the tasks that determine the row order of a collection."""

    unordered_tasks: frozenset[str]
    persisted_tasks: frozenset[str]  # of unknown origin: those that were read directly from a source are excluded
    has_frame_conversion: bool  # whether a DataFrame was converted to an array

    @property
    def has_persisted_merge(self) -> bool:
        """Whether the name of a persisted task shows that it is the output of a shuffling merge."""
        return any(map(_FUSED_SHUFFLING_MERGE.match, self.persisted_tasks))


def get_task_name(key: Hashable) -> str:
    """Return the name in `key`, which all partitions of one operation share."""
    return str(key[0] if isinstance(key, tuple) else key)


def _is_stored_value(node: Any) -> bool:
    """Return whether the graph `node`, which has no dependencies, is a value or a future and not a computation."""
    return not istask(node) or type(node).__name__ in ("Alias", "DataNode")


def trace_row_lineage(graph: Mapping[Any, Any], keys: Iterable[Hashable]) -> RowLineage:
    """Return the lineage of the partitions with `keys` in `graph`.

    An input that is broadcast to all partitions, such as a mean or a lookup table, does not determine the row order.
    """
    partition_counts = Counter(map(get_task_name, graph))
    unordered_tasks, persisted_tasks = set(), set()
    pending = list(keys)
    visited = set(pending)
    while pending:
        key = pending.pop()
        name = get_task_name(key)
        if _UNORDERED_TASK.match(name):
            unordered_tasks.add(name)
            continue
        dependencies = {item for item in get_dependencies(graph, key) if item in graph and item != key}
        if not dependencies and isinstance(key, tuple) and _is_stored_value(graph[key]):
            persisted_tasks.add(name)
        partitioned = {item for item in dependencies if partition_counts[get_task_name(item)] > 1}
        unvisited = (partitioned or dependencies) - visited
        visited |= unvisited
        pending += unvisited
    return RowLineage(
        frozenset(unordered_tasks),
        frozenset(name for name in persisted_tasks if not _FUSED_READER.match(name)),
        any("values-" in name for name in set(map(get_task_name, visited))),
    )
