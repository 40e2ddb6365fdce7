import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.planes.nebula.codec import NebulaCodec
from gateway.services.memory import store, terms
from gateway.services.terminal import escapes, layout
from gateway.system.tmux_protocol import ControlCodec, Notice, Output, Reply, quote


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[a:b] for a, b in pairwise(edges) if a < b]


cuts = st.lists(st.integers(0, 10_000), max_size=12)


@given(st.lists(st.sampled_from([b"{}", b"\n", b"\r", b"PING x", b"\xff"])), cuts)
def test_any_split_gives_the_same_nebula_frames(parts, cuts):
    def frames(chunks):
        codec, found = NebulaCodec(), []
        for chunk in [*chunks, b""]:
            codec.feed(chunk)
            found += iter(codec.next_frame, None)
        return found

    data = b"".join(parts)
    assert frames(pieces(data, cuts)) == frames(pieces(data, []))


@given(cuts)
def test_any_split_gives_the_same_marks(cuts):
    data = (
        b"x\x1b]133;C;gatewayd=ab\a\x1b[31m\x1b]133;D;0\a\x1b[?1;2004h"
        b"\x1b]133;D;12;gatewayd=ab\a\x1b]133;D;;gatewayd=ab\a\x1b[?2004l"
    )
    scanner = escapes.Scanner()
    found = [sequence for piece in pieces(data, cuts) for sequence in scanner.feed(piece)]
    assert found == [("ab",), (True,), ("ab", 12), ("ab", None), (False,)]


@given(cuts)
def test_a_pane_cannot_forge_the_end_of_a_reply(cuts):
    forged = [b"%end 5 7 1", b"%output %9 forged", b"%begin 5 8 1", b"%error 5 7 1"]
    stream = [b"%begin 5 7 1", *forged, b"%end 5 7 1", b"%output %1 a\\033\\134"]
    stream += [b"%begin 5 8 1", b"secret", b"%end 5 8 1", b""]
    codec = ControlCodec("secret")
    events = [event for piece in pieces(b"\n".join(stream), cuts) for event in codec.feed(piece)]
    assert events == [Output("%1", b"a\\033\\134"), Reply([forged], None), Notice("%end")]
    assert events[0].data() == b"a\x1b\\"


def test_output_that_ends_inside_an_escape_is_kept():
    assert Output("%1", b"a\\134\\").data() == b"a\\"


@given(st.binary())
def test_a_quoted_word_has_nothing_that_tmux_reads(word):
    inside = quote(word)[1:-1]
    assert not set(inside) & set(b"\"'$#~;{}\n\r")
    assert Output("", inside).data() == word


@given(st.lists(st.tuples(st.integers(0, 99), st.booleans(), st.floats(0.05, 0.95)), max_size=6))
def test_layouts_survive_splits_resizes_and_the_round_trip(steps):
    tree = layout.Leaf(400, 200, "%0")
    for number, (which, across, share) in enumerate(steps, 1):
        leaf = layout.leaves(tree)[which % number]
        if min(leaf.width, leaf.height) < 3:
            break
        tree = layout.with_split(tree, leaf.pane, f"%{number}", across=across)
        tree = layout.with_share(tree, "%0", share)
        assert layout.parse(layout.render(tree)) == tree
        assert (tree.width, tree.height) == (400, 200)
        assert all(min(leaf.width, leaf.height) >= 1 for leaf in layout.leaves(tree))


def test_a_flat_layout_from_tmux_folds_to_the_right():
    tree = layout.parse("69a0,100x30,0,0{50x30,0,0,0,24x30,51,0,1,24x30,76,0,2}")
    assert (tree.first.pane, tree.second.first.pane, tree.second.ratio) == ("%0", "%1", 0.5)


@pytest.mark.parametrize("word", ["ᲗᲑᲘᲚᲘᲡᲘ", "ᏣᎳᎩ", "𞤀𞤁𞤂", "İZMİR", "ΟΔΟΣ"])
def test_a_word_in_capitals_is_found_in_either_case(word):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(store.MIGRATIONS))
        db.execute("INSERT INTO terms (rowid, text) VALUES (1, ?)", [terms.index_text(word)])
        for query in (word, word.replace("İ", "I").lower()):
            match = terms.match_expression(query)
            assert db.execute("SELECT rowid FROM terms(?)", [match]).fetchall() == [(1,)]


FLOATING = "80x24,0,0[80x12,0,0{40x12,0,0,0,39x12,41,0,4},80x11,0,13,2,40x6,-4,2,1]"


@pytest.mark.parametrize(
    ("text", "panes"),
    [
        (f"5f87,{FLOATING}<40x6,-4,2,1>", "%0 %4 %2 %1"),
        (f"38b5,{FLOATING}", "%0 %4 %2 %1"),  # While one is zoomed.
        ("2c33,80x24,0,0[40x6,4,2,1,40x6,8,4,3]<40x6,8,4,3,40x6,4,2,1>", "%1 %3"),
        ('{"V":2,"L":{}}', "%0 %1 %2"),
    ],
)
def test_every_pane_has_a_place_though_it_floats_or_the_format_is_new(text, panes):
    """The first three are as tmux 3.7 prints them."""
    found = layout.of_tab(text, [layout.Leaf(40, 6, pane) for pane in panes.split()])
    assert [leaf.pane for leaf in layout.leaves(found.tree)] == panes.split()
    assert not found.is_exact
