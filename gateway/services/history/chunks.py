"""Compressing objects for the store. Small ones share a chunk.

One at a time they would take twice as long and half as much room again, and each would hand
Python's lock from one thread to another.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

CHUNK_BYTES = 128 << 10
ROW_BYTES = 80  # What an object takes in the store beyond its content.


class Placed(NamedTuple):
    """Where an object is in its chunk."""

    id: bytes
    start: int
    size: int
    stored_size: int  # Its share of the compressed chunk, and its row.


class Chunk(NamedTuple):
    compressed: bytes
    objects: list[Placed]


def pack(contents: Mapping[bytes, bytes]) -> list[Chunk]:
    """`contents` are by id."""
    groups: list[list[bytes]] = []
    room = 0
    for id, content in contents.items():
        if len(content) >= room:
            groups.append([])
            room = CHUNK_BYTES
        groups[-1].append(id)
        room -= len(content)
    return [_chunk(ids, contents) for ids in groups]


def _chunk(ids: list[bytes], contents: Mapping[bytes, bytes]) -> Chunk:
    whole = b"".join([contents[id] for id in ids])
    compressed, placed, start = zlib.compress(whole, 1), [], 0
    for id in ids:
        size = len(contents[id])
        placed.append(
            Placed(id, start, size, size * len(compressed) // (len(whole) or 1) + ROW_BYTES)
        )
        start += size
    return Chunk(compressed, placed)


def unpack(compressed: bytes) -> bytes:
    """Empty if it is damaged, which the objects' hashes then show."""
    try:
        return zlib.decompress(compressed)
    except zlib.error:
        return b""
