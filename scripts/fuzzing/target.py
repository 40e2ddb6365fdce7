"""A target takes any bytes, and raises if they break one of its properties."""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

Check = Callable[[bytes], None]


class Target(NamedTuple):
    check: Check
    seeds: Sequence[bytes]
    words: Sequence[bytes]  # The fuzzer cannot see what C code compares, so it is told.


TARGETS: dict[str, Target] = {}


def target(seeds: Sequence[bytes], words: Sequence[bytes]) -> Callable[[Check], Check]:
    def add(check: Check) -> Check:
        TARGETS[check.__name__] = Target(check, seeds, words)
        return check

    return add


def pieces(data: bytes) -> list[bytes]:
    """`data`, cut at places that depend only on it, so that a finding can be replayed."""
    cuts = random.Random(data).choices(range(len(data) + 1), k=12)
    return [data[start:end] for start, end in pairwise(sorted({0, *cuts, len(data)}))]
