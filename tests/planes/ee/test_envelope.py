import json
from itertools import pairwise

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.planes.ee import wire
from gateway.planes.ee.codec import EeCodec, encode_frame
from gateway.planes.ee.methods import METHODS
from tests.support import contracts

VALID = {"schema": "ee.daemon.request.v1", "request_id": "r", "agent_id": "a"}
KEYS = st.sampled_from([*VALID, "method", "workspace_id", "params", "extra"])
values = st.one_of(
    st.sampled_from([None, True, 1, 1.5, [], {}, {"a": 1}, *VALID.values(), *METHODS]),
    st.builds(str.__mul__, st.sampled_from("a😀"), st.sampled_from([0, 1, 128, 129, 256, 257])),
    st.text(max_size=4),
)


def accepts(frame):
    try:
        request = decode_json(msgspec.json.Decoder(wire.Request), json.dumps(frame).encode())
        METHODS.find(request.method)
        METHODS["ee.daemon.echo"].decode(request.params)
    except Invalid:
        return False
    return True


@contracts.needs_contracts
@settings(max_examples=600)
@given(st.sampled_from(list(METHODS)), st.dictionaries(KEYS, values, max_size=2), st.none() | KEYS)
def test_the_decoder_agrees_with_the_contract(method, changes, dropped):
    frame = VALID | {"method": method} | changes
    frame.pop(dropped, None)
    judged = dict(frame)
    # The one departure is the length of `workspace_id`: a real path may pass 256 characters, and a
    # blank one must get as far as `daemon_method_unauthorized`.
    if isinstance(frame.get("workspace_id"), str):
        judged["workspace_id"] = "/"
    assert accepts(frame) == contracts.validator(contracts.EE).is_valid(judged)


@given(st.lists(st.text(max_size=20), max_size=5), st.lists(st.integers(0, 150)))
def test_any_split_gives_the_same_frames(texts, cuts):
    stream, codec, frames = b"".join(map(encode_frame, texts)), EeCodec(), []
    edges = [0, *sorted(cuts), None]
    for start, end in pairwise(edges):
        codec.feed(stream[start:end])
        frames += iter(codec.next_frame, None)
    assert [json.loads(frame) for frame in frames] == texts
    assert not codec.in_frame
