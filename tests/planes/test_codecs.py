from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.core.lines import FrameTooLarge, Lines
from gateway.planes.ee.codec import EeCodec
from gateway.planes.framing import salvage
from gateway.planes.pi.codec import PiCodec

LIMIT = 12
TOO_LARGE = "too large"
cuts = st.sets(st.integers(0, 120))
text = st.lists(st.sampled_from([b"\n", b"\r", b"a", b"{}", b"\xff", "界".encode()]), max_size=50)


def decode(codec, stream, cuts=()):
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < len(stream)), len(stream)]
    frames = []
    try:
        for start, end in pairwise(edges):
            codec.feed(stream[start:end])
            frames.extend(iter(codec.next_frame, None))
    except FrameTooLarge:
        frames.append(TOO_LARGE)
    return frames


def lines_of(stream):
    *whole, rest = stream.split(b"\n")
    for line in whole:
        if len(line) >= LIMIT:
            yield TOO_LARGE
            return
        if line := line.removesuffix(b"\r"):
            yield line
    if len(rest) >= LIMIT:
        yield TOO_LARGE


@pytest.mark.parametrize("codec", [Lines, PiCodec])
@given(stream=text.map(b"".join), cuts=cuts)
def test_any_split_gives_the_same_lines(codec, stream, cuts):
    expected = list(lines_of(stream))
    for split in ((), cuts, range(len(stream))):
        assert decode(codec(LIMIT), stream, split) == expected


@given(bodies=st.lists(st.binary(max_size=LIMIT + 2), max_size=8), cuts=cuts)
def test_any_split_gives_the_same_ee_frames(bodies, cuts):
    stream = b"".join(len(body).to_bytes(4, "big") + body for body in bodies)
    large = [at for at, body in enumerate(bodies) if len(body) > LIMIT]
    expected = [*bodies[: large[0]], TOO_LARGE] if large else bodies
    for split in ((), cuts, range(len(stream))):
        assert decode(EeCodec(LIMIT), stream + b"\0\0", split) == expected


def test_oversize_input_is_refused_before_its_end_arrives():
    assert decode(Lines(4), b"abc\n") == [b"abc"]
    assert decode(Lines(4), b"abcd") == [TOO_LARGE]
    assert decode(EeCodec(4), b"\0\0\0\4abcd") == [b"abcd"]
    assert decode(EeCodec(4), b"\0\0\0\5") == [TOO_LARGE]


@pytest.mark.parametrize("data", [b"[" * 100_000, b'"\xff"', b'"\\ud83d"', b"{", b"", b"NaN"])
def test_bad_json_is_an_ordinary_error(data):
    with pytest.raises(Invalid):
        decode_json(msgspec.json.Decoder(), data)
    assert salvage(b'{"id":' + data + b"}", "id") == {}


def test_the_id_of_an_invalid_frame_is_salvaged():
    assert salvage(b'{"id":"a","other":[1]}', "id", "method") == {"id": "a"}
