import subprocess
import sys

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamloc
from streamloc.wire.messages import SENDER_MESSAGE_TYPES, VERSION, End, Frames, Hello, ProtocolError, decode_message

CAMERA = streamloc.Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5)
HELLO = Hello(version=VERSION, run="abcdefgh", name="µ", camera=CAMERA, height=3, width=4, dtype="uint16")
MESSAGES = [HELLO, Frames(first=7, count=2, times=[1.5, 2.5]), End(offered=9)]

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
keys = st.sampled_from(["type", "self", "camera", "version", "first", "times", "offset", "run", b"count"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


def pack_header(message, **changes):
    return msgpack.packb(msgpack.unpackb(message.encode()) | changes)


def assert_valid_or_rejected(header):
    try:
        message = decode_message(header, SENDER_MESSAGE_TYPES)
    except ProtocolError as error:
        assert 0 < len(str(error)) < 1000
    else:
        assert decode_message(message.encode(), SENDER_MESSAGE_TYPES) == message


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.type)
def test_message_round_trips(message):
    assert decode_message(message.encode(), SENDER_MESSAGE_TYPES) == message


def test_integral_floats_from_matlab_are_accepted_as_integers():
    assert decode_message(
        msgpack.packb({"type": "frames", "first": 3.0, "count": 2.0}), SENDER_MESSAGE_TYPES
    ) == Frames(first=3, count=2)


@pytest.mark.parametrize(
    ("header", "code", "pattern"),
    [
        (b"", "malformed", "msgpack map"),
        (b"\x91" * 5000, "malformed", "msgpack map"),
        (b"\xdd\xff\xff\xff\xff", "malformed", "msgpack map"),
        (bytes(100_000), "malformed", "over the limit"),
        (msgpack.packb({"type": "ack"}), "malformed", "one of hello, frames, laser, end"),
        (pack_header(HELLO, version=2, novelty=1), "version", "version 2 and the analyzer 1"),
        (pack_header(HELLO, camera={"offset": 1, "electrons_per_adu": 1}), "malformed", "pixel_size_nm"),
        (pack_header(HELLO, run="../../etc"), "malformed", "run"),
        (pack_header(HELLO, run="abcdefgh\n"), "malformed", "run"),
        (pack_header(HELLO, width=10**6), "malformed", "width"),
        (pack_header(MESSAGES[1], times=[float("nan"), 1]), "malformed", "times"),
        (pack_header(MESSAGES[1], frist=1), "malformed", "frist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_header_raises_with_code_and_cause(header, code, pattern):
    with pytest.raises(ProtocolError, match=pattern) as error_info:
        decode_message(header, SENDER_MESSAGE_TYPES)
    assert error_info.value.code == code


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(MESSAGES), keys, values)
def test_arbitrary_field_value_is_valid_or_rejected(message, key, value):
    assert_valid_or_rejected(msgpack.packb(msgpack.unpackb(message.encode()) | {key: value}))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(MESSAGES), st.integers(0, 200), st.binary(max_size=8), st.integers(0, 8))
def test_corrupted_header_is_valid_or_rejected(message, start, replacement, removed_count):
    header = message.encode()
    assert_valid_or_rejected(header[:start] + replacement + header[start + removed_count :])


def test_client_does_not_import_slow_packages():
    code = (
        "import sys, streamloc; streamloc.Client; print(*{'numba', 'pyarrow', 'fastapi', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
