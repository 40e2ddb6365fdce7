"""Telling which new files are old ones that have moved. Their old findings then stay old."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable

MAX_PAIRS = 1000 * 1000  # Past either limit only identical files are paired, much as in Git.
MAX_BYTES = 32 << 20
_MAX_HOLDERS = 64  # A line that more of the old files have tells none from another.


def identical(gone: dict[str, str], added: dict[str, str]) -> dict[str, str]:
    """The old path for each new one that has its blob id."""
    holders = defaultdict(list)
    for path, blob in sorted(gone.items(), reverse=True):
        holders[blob].append(path)
    return {path: holders[blob].pop() for path, blob in sorted(added.items()) if holders[blob]}


def similar(gone: dict[str, bytes], added: dict[str, bytes]) -> dict[str, str]:
    """The old path for each new one that shares half of its content, which is Git's measure."""
    holders = defaultdict(list)
    for path, content in gone.items():
        for line, count in Counter(content.splitlines()).items():
            holders[line].append((path, count))
    pairs = []
    for path, content in added.items():
        shared: Counter[str] = Counter()
        for line, count in Counter(content.splitlines()).items():
            if len(holders[line]) <= _MAX_HOLDERS:
                for source, old_count in holders[line]:
                    shared[source] += (len(line) + 1) * min(count, old_count)
        for source, size in shared.items():
            if (share := size / max(len(content), len(gone[source]))) >= 0.5:
                same_name = os.path.basename(path) == os.path.basename(source)
                pairs.append((share, same_name, path, source))
    return _one_to_one((path, source) for *_, path, source in sorted(pairs, reverse=True))


def _one_to_one(best_first: Iterable[tuple[str, str]]) -> dict[str, str]:
    sources: dict[str, str] = {}
    taken = set()
    for path, source in best_first:
        if path not in sources and source not in taken:
            sources[path] = source
            taken.add(source)
    return sources
