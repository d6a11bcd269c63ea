"""Plain data to bytes and back, and bytes that are not plain data."""

import contextlib
import ctypes
import random

import numpy as np

import numbacoll as nc
from numbacoll.jit.structs import PyObject
from numbacoll.pyobjects import serialization
from numbacoll.pyobjects.arena import Arena, owner_of

ATOMS = [
    *(None, True, False, 0, -1, 2**63 - 1, -(2**63), 2**63, -(10**40), 0.1, -0.0, float("inf"), 1j),
    *("", "é😀", "\ud800", b"", b"\0\xff", np.float16(1.5), np.int8(-3)),
    *(frozenset({1, (2,)}), np.dtype("M8[s]"), np.datetime64("2001-02-03")),
]


def _object(rng, depth=0):
    choice = rng.randrange(2 if depth == 4 else 6)
    if choice < 2:
        return rng.choice(ATOMS)
    if choice == 2:
        return rng.choice(
            [
                bytearray(b"ab"),
                np.arange(6, dtype="i2").reshape(2, 3).T,
                np.zeros((0, 2)),
                np.ones(2, "i1,(2,)f4"),
                {4},
            ]
        )
    items = [_object(rng, depth + 1) for _ in range(rng.randrange(5))]
    return [list, tuple, lambda items: dict(zip(rng.sample(ATOMS, 4), items))][choice - 3](items)


def test_random_objects_come_back_with_their_types():
    rng = random.Random(0)
    with nc.init() as comm:
        for _ in range(1000):
            value = _object(rng)
            assert repr(comm.allgather_object(value)) == repr([value])


def test_damaged_bytes_give_an_object_or_a_value_error():
    rng, decoded = random.Random(1), 0
    for _ in range(3000):
        value, arena = _object(rng), Arena.new()
        held = owner_of(arena)
        encoded = serialization.encode(arena, PyObject(id(value)))
        data = np.frombuffer(ctypes.string_at(encoded.data, encoded.size), np.uint8).copy()
        data[rng.randrange(len(data))] = rng.choice([0, 1, 6, 7, 9, 10, 11, 79, 127, 255])
        with contextlib.suppress(ValueError):
            decoded += bool(serialization.decode(arena, data.ctypes.data, len(data) - (rng.random() < 0.2)))
        held.clear()
    assert 300 < decoded < 2700
