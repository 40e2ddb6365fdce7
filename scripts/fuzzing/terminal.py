"""What tmux says, and what a program in a pane prints."""

import re

from fuzzing.target import pieces, target
from gateway.services.terminal import layout as layouts
from gateway.services.terminal.escapes import BracketedPaste, Scanner
from gateway.system.tmux_protocol import ControlCodec, Notice, Output, Reply, quote

SECRET = b"secret"
MAX_TMUX_SIZE = 10_000
MAX_PANES = 200  # With its splits, the most that a rendered layout can hold.


def _events(chunks: list[bytes]) -> list[Output | Notice | Reply]:
    codec = ControlCodec(SECRET.decode())
    return [event for chunk in chunks for event in codec.feed(chunk)]


@target(
    [b"%output %1 a\\033\\134\n%begin 5 7 1\nx\n%error 5 7 1\n%begin 5 8 1\nsecret\n%end 5 8 1\n"],
    [b"%begin 5 7 1\n", b"%end 5 7 1\n", b"%error 5 7 1\n", b"%output %1 ", b"secret\n", b"\\777"],
)
def control(data: bytes) -> None:
    events = _events([data])
    assert _events(pieces(data)) == events
    for event in events:
        if isinstance(event, Output):
            event.data()

    escaped = re.sub(rb"[\0-\x1f\\]", lambda match: b"\\%03o" % match[0][0], data)
    (printed,) = _events(pieces(b"%%output %%1 %s\n" % escaped))
    assert isinstance(printed, Output) and printed.data() == data

    inside = quote(data)[1:-1]
    assert not set(inside) & set(b"\"'$#~;{}\n\r") and Output("", inside).data() == data

    # Whatever a captured screen holds, short of the secret, it stays inside its own reply.
    screen = [line for line in data.split(b"\n") if line != SECRET]
    reply = [b"%begin 5 7 1", *screen, b"%end 5 7 1", b"%begin 5 8 1", SECRET, b"%end 5 8 1", b""]
    assert _events(pieces(b"\n".join(reply))) == [Reply([screen], None), Notice("%end")]


@target(
    [b"69a0,100x30,0,0{50x30,0,0,0,24x30,51,0[24x9,51,0,1,24x20,51,10,3],24x30,76,0,2}"],
    [b"9x9,0,0{", b"9x9,0,0[", b",9x9,0,0,4", b"}", b"]"],
)
def layout(data: bytes) -> None:
    try:
        tree = layouts.parse(data.decode(errors="replace"))
    except ValueError:
        return
    panes = [leaf.pane for leaf in layouts.leaves(tree)]
    rendered = layouts.render(tree)
    sizes = [(leaf.width, leaf.height) for leaf in layouts.leaves(tree)]
    if len(panes) <= MAX_PANES and sum(map(sum, sizes)) <= 2 * MAX_TMUX_SIZE:
        assert layouts.render(layouts.parse(rendered)) == rendered
    resized = layouts.with_share(tree, panes[-1], 0.3)
    assert [leaf.pane for leaf in layouts.leaves(resized)] == panes
    split = layouts.with_split(tree, panes[0], "%new", across=len(data) % 2 == 0)
    assert [leaf.pane for leaf in layouts.leaves(split) if leaf.pane != "%new"] == panes


@target(
    [b"x\x1b]133;C;gatewayd=ab\a\x1b[31m\x1b[?1;2004h\x1b]133;D;12;gatewayd=ab\a\x1bc\x1b]2;t\a"],
    [b"\x1b]133;D;", b";gatewayd=", b"\a", b"\x1b[?", b"2004", b"1;" * 15, b"\x1b", b"a" * 31],
)
def escapes(data: bytes) -> None:
    whole, scanner = list(Scanner().feed(data)), Scanner()
    found = [sequence for piece in pieces(data) for sequence in scanner.feed(piece)]
    assert repr(found) == repr(whole)  # As tuples, sequences of two types can be equal.
    # Nothing that came before hides a sequence, or keeps the scanner waiting for ever.
    assert list(scanner.feed(b"\x1b[?2004h")) == [BracketedPaste(True)]
    list(scanner.feed(data + b" " * 128))
    assert not scanner.in_sequence
