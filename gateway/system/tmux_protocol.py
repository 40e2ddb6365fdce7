"""The codec of tmux's control mode, without I/O."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_UNSAFE = re.compile(rb"[^A-Za-z0-9 _./:,=@%+-]")
_OCTAL = [b"\\%03o" % byte for byte in range(256)]


class Output(NamedTuple):
    """What a pane printed, as tmux escapes it."""

    pane: str
    escaped: bytes

    def data(self) -> bytes:
        """The bytes, unescaped. tmux writes a backslash in octal, so a last one is a cut line."""
        return codecs.escape_decode(self.escaped.rstrip(b"\\"), "ignore")[0]


class Notice(NamedTuple):
    """A notification from tmux other than output, by its name."""

    name: str


class Reply(NamedTuple):
    """tmux's answer to one request."""

    blocks: list[list[bytes]]  # The lines that each command printed.
    error: str | None


Word = str | bytes


def quote(word: Word) -> bytes:
    """One argument that tmux's parser takes literally. Options that tmux expands as formats
    afterwards, such as `-n` and `-c`, are never safe for foreign text, however it is quoted."""
    raw = word if isinstance(word, bytes) else word.encode(errors="surrogateescape")
    return b'"%s"' % _UNSAFE.sub(lambda match: _OCTAL[match[0][0]], raw)


class ControlCodec:
    """The encoder of requests to tmux, and the parser of what it sends back.

    A pane can print `%end` lines, which `capture-pane` then repeats inside its own reply. So each
    request is followed by one that prints a secret word, and a block ends at its last matching
    guard before that word. Only a request's first command may print foreign text.
    """

    def __init__(self, sentinel: str) -> None:
        self._sentinel = sentinel.encode()
        self._partial = b""
        self._reply: list[bytes] | None = None

    def encode(self, commands: Sequence[Sequence[Word]]) -> bytes:
        line = b" ; ".join(b" ".join(map(quote, command)) for command in commands)
        return b"%s\ndisplay-message -p %s\n" % (line, self._sentinel)

    def feed(self, data: bytes) -> Iterator[Output | Notice | Reply]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        at = 0
        while at < len(lines):
            line = lines[at]
            if self._reply is None and not (line.startswith(b"%begin ") and line.endswith(b" 1")):
                yield _notification(line)  # Only what we sent has the flag 1.
                at += 1
                continue
            collected = self._reply or []
            try:
                end = lines.index(self._sentinel, at)
            except ValueError:
                collected += lines[at:]
                self._reply = collected
                return
            self._reply = None
            yield from _split_reply((collected + lines[at:end])[:-1])
            at = end + 1


def _notification(line: bytes) -> Output | Notice:
    name, _, rest = line.partition(b" ")
    if name == b"%output":
        pane, _, escaped = rest.partition(b" ")
        return Output(pane.decode(errors="replace"), escaped)
    return Notice(name.decode(errors="replace"))


def _split_reply(lines: list[bytes]) -> Iterator[Output | Notice | Reply]:
    blocks: list[list[bytes]] = []
    error, at = None, 0
    while at < len(lines):
        if lines[at].startswith(b"%begin "):
            tag = lines[at].removeprefix(b"%begin")
            guards = b"%end" + tag, b"%error" + tag
            end = next((n for n in range(len(lines) - 1, at, -1) if lines[n] in guards), at)
            blocks.append(lines[at + 1 : end])
            if lines[end].startswith(b"%error"):
                error = b" ".join(blocks[-1]).decode(errors="replace")
            at = end
        else:
            yield _notification(lines[at])
        at += 1
    yield Reply(blocks, error)
