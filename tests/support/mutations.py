"""Near misses of a valid frame, for comparing a decoder with a published schema."""

import copy
import random
from typing import Any, NamedTuple

REMOVED = "<removed>"
ODD_VALUES = (None, True, -1, 0, 1, 1.0, 1.5, 2**63, "", "x", "1", "a b", "a\n", "界", [], {})


class Mutation(NamedTuple):
    where: tuple  # The keys and indexes that lead to the change.
    value: Any
    frame: Any


def places(node, where=()):
    """The location and value of everything in a JSON document, the document included."""
    yield where, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from places(child, (*where, key))


def change(frame, where, value):
    frame = node = copy.deepcopy(frame)
    for key in where[:-1]:
        node = node[key]
    if value is REMOVED:
        del node[where[-1]]
    else:
        node[where[-1]] = value
    return Mutation(where, value, frame)


def mutations(frame, values=ODD_VALUES, *, bounds=(), sample=None, seed=0):
    """Frames that differ from `frame` in one place: a key removed or added, or a value replaced.

    Each of `bounds` is tried, with its two neighbours, as a number and as the length of a string
    or array. `sample` keeps that many of the replacements by `values`; the rest are always made.
    """
    sizes = sorted({bound + step for bound in bounds for step in (-1, 0, 1)})
    replacements = []
    for where, node in places(frame):
        if isinstance(node, dict):
            yield change(frame, (*where, "unknown"), 1)
        if not where:
            continue
        yield change(frame, where, REMOVED)
        replacements += [(where, value) for value in values]
        for size in sizes:
            if type(node) is int:
                yield change(frame, where, size)
            elif isinstance(node, str | list) and node and 0 <= size <= 5000:
                yield change(frame, where, (node + node[-1:] * size)[:size])
    if sample is not None and sample < len(replacements):
        replacements = random.Random(seed).sample(replacements, sample)
    for where, value in replacements:
        yield change(frame, where, value)
