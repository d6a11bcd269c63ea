"""Seeded fuzzing of the frame and object parsers: an error or a valid message, in bounded memory."""

import contextlib
import ctypes
import importlib
import logging
import random
import tracemalloc

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.jit.structs import PyObject
from numbacoll.pyobjects import serialization
from numbacoll.pyobjects.arena import Arena, owner_of
from numbacoll_tracker import Tracker, protocol
from numbacoll_tracker.client import Client

JOIN = {
    "op": "join",
    "release": "any",
    "member": ["h", 1, "m", "", 1],
    "job": "j",
    "world_size": 1,
    "rank": 0,
    "backend": "",
    "exact": False,
}
REQUESTS = [
    JOIN,
    {"op": "store", "action": "add", "key": "k", "amount": 1},
    {"op": "store", "action": "compare_set", "key": "k", "expected": b"", "value": b"v"},
    {"op": "get", "key": "k", "milliseconds": 0},
    {"op": "moved", "rank": 0, "world_size": 1, "world": b"w", "member": JOIN["member"]},
    {"op": "give_up"},
    {"op": "status"},
]
ODD = [
    None,
    True,
    -1,
    2**64 - 1,
    -(2**63),
    1.5,
    "",
    "²" * 300,
    b"\xff",
    [],
    [[]] * 5,
    {},
    {"op": 1},
    "store",
    "set",
]
SAMPLE = {
    "numbers": [None, True, -(2**200), 1.5, 2j, np.float32(1), np.str_("é")],
    (1, b"key"): ("text \ud800", bytearray(b"x"), {}),
    "arrays": [
        np.eye(3)[::2],
        np.array(["ab"]),
        np.zeros((0, 2), ">i2"),
        np.ones(2, "M8[s]"),
        np.ones(2, nc.bfloat16),
    ],
}


def _mutations(data, seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        mutated = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(mutated) + 1)
            mutated[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.choice(
                [rng.randbytes(1), rng.randbytes(1), b"", b"\xdd\xff\xff\xff\xff", b"\xff" * 8]
            )
        yield bytes(mutated)


@contextlib.contextmanager
def _at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def test_mutated_frames_give_a_message_or_an_error():
    bombs = [b"\x91" * 5000, b"\xdd\x00\x00\x40\x00" * 4000, b"\xdf\x00\x00\x20\x00\xa1k" * 3000]
    frames = [protocol.HEADER.pack(protocol.MAGIC, 1, len(body)) + body for body in bombs]
    outcomes = set()
    with _at_most(8 << 20):
        for data in (*frames, *_mutations(protocol.encode(JOIN), 0, 20_000)):
            reader = protocol.FrameReader(protocol.MAX_REQUEST)
            reader.feed(data)
            try:
                outcomes.add(type(reader.next()))
            except protocol.ProtocolError:
                outcomes.add("error")
    assert outcomes == {dict, type(None), "error"}


def test_the_tracker_survives_requests_with_odd_fields(caplog):
    rng = random.Random(1)
    with Tracker(token="t") as tracker:
        for _ in range(600):
            with contextlib.closing(Client(tracker.address, "t", 5)) as client, contextlib.suppress(OSError):
                for request in [JOIN, *rng.sample(REQUESTS, 3)]:
                    client.send(
                        request | {rng.choice(list(request)): rng.choice(ODD)}
                        if rng.random() < 0.4
                        else request
                    )
        with nc.init(**tracker.worker_args(), world_size=1) as comm:
            assert comm.allreduce(1) == 1
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR] == []


def _encode(value):
    _held = owner_of(arena := Arena.new())
    encoded = serialization.encode(arena, PyObject(id(value)))
    return ctypes.string_at(encoded.data, encoded.size)


def _decode(data):
    _held = owner_of(arena := Arena.new())
    return serialization.decode(arena, ctypes.cast(data, ctypes.c_void_p).value, len(data)).value


def test_objects_come_back_with_their_types():
    copy = _decode(_encode(SAMPLE))
    assert repr(copy) == repr(SAMPLE)
    for array, original in zip(copy["arrays"], SAMPLE["arrays"]):
        assert array.flags.writeable and array.dtype == original.dtype
    model.assert_same(copy["arrays"][-1], SAMPLE["arrays"][-1])


def test_mutated_objects_give_a_value_or_an_error():
    decoded, sample = 0, _encode(SAMPLE)
    _decode(sample)  # compiling is not decoding
    importlib.import_module("torch")  # nor is this, which a tag that has become a tensor's would do
    with _at_most(8 << 20):
        for data in (
            b"\x91" * 9999,
            *_mutations(sample, 2, 10_000),
        ):
            with contextlib.suppress(ValueError):
                _decode(data)
                decoded += 1
    assert 0 < decoded < 10_000


def test_an_object_past_the_limit_is_refused_before_it_is_copied():
    _encode(SAMPLE)
    with _at_most(1 << 20), pytest.raises(ValueError, match="past the limit"):
        _encode(np.broadcast_to(0.0, 1 << 40))
    with pytest.raises(TypeError, match="dtype object"):
        _encode(np.array([print]))
