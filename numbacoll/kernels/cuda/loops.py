"""The body of every elementwise GPU kernel: one thread's share of a grid-stride loop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...numerics import scalar
from ...numerics.elements import inlined
from .access import Access
from .plans import EDGES, GROUPS, HEAD, Variant


def _over_lanes(function: Callable[..., Any], lanes: int) -> Callable[[Any], Any]:
    if lanes == 1:
        return inlined(lambda values: function(*values))
    half = _over_lanes(function, lanes // 2)
    return inlined(lambda pair: (half(pair[0]), half(pair[1])))


def body_of(variant: Variant) -> Callable[[int, int, Any], None]:
    function, lanes = scalar.function_of(variant.formula), variant.lanes
    groups, edges = Access(variant, lanes), Access(variant, 1)
    locate, fetch, put, compute = groups.locate(), groups.fetch(), groups.put(), _over_lanes(function, lanes)
    locate_one, fetch_one, put_one = edges.locate(), edges.fetch(), edges.put()
    index = np.int64 if variant.wide else np.int32
    has_edges = lanes > 1 and variant.axes == 1

    @inlined
    def body(thread: int, threads: int, words: Any) -> None:
        group, count = index(thread), index(words[GROUPS])
        while group < count:
            place = locate(words, group)
            put(place, compute(fetch(words, place)))
            group = index(group + threads)
        # The pointers are those of the first group, so the head's elements have negative numbers.
        if has_edges and thread < words[EDGES]:
            element = thread - words[HEAD]
            place = locate_one(words, element if element < 0 else element + words[GROUPS] * lanes)
            put_one(place, function(*fetch_one(words, place)))

    return body
