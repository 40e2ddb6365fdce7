"""The JSON Lines form of memories. `import` needs only `content`."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta

from gateway.core.errors import invalid_params
from gateway.services.memory.model import Content, Forgotten, Kind, Label, Place, Tags

MemoryId = Annotated[str, Meta(pattern=r"^[\w-]{1,64}$(?!\n)")]
Timestamp = Annotated[datetime, Meta(tz=True)]


class LineAnchor(Place):
    fingerprint: Annotated[str, Meta(max_length=128)] = ""


class Line(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    content: Content
    id: MemoryId | None = None
    kind: Kind = "fact"
    tags: Tags = []
    anchors: Annotated[list[LineAnchor], Meta(max_length=64)] = []
    created_at: Timestamp | None = None
    agent_id: Label = "import"
    grant: Label | None = None
    generation: Annotated[int, Meta(ge=0, le=2**53)] = 0
    superseded_by: MemoryId | None = None
    forgotten: Forgotten | None = None
    parents: Annotated[tuple[Label, ...], Meta(max_length=16)] = ()


def read_lines(text: Iterable[str]) -> dict[int, Line]:
    """By line number. Blank lines are passed over."""
    lines, decoder = {}, msgspec.json.Decoder(Line)
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                lines[number] = decoder.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise invalid_params(
                    f"line {number}: {error}; each line is one JSON object"
                ) from None
    return lines
