"""`Line`: structs that wait their turn, each linked to the next. An item is in one line at a time."""

from .functions import inline
from .structs import Struct


class Item(Struct):
    next: "Item"


class Line(Struct):
    first: Item
    last: Item


@inline
def append(line: Line, item: Item) -> None:
    item.next = Item(0)
    if line.first:
        line.last.next = item
    else:
        line.first = item
    line.last = item


@inline
def remove(line: Line, item: Item) -> None:
    before, place = Item(0), line.first
    while place != item:
        before, place = place, place.next
    if before:
        before.next = item.next
    else:
        line.first = item.next
    if line.last == item:
        line.last = before
