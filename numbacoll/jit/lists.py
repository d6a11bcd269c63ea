"""`LinkedList`: structs that wait their turn, each linked to the next. An item is in one line at a time."""

from .functions import inline
from .structs import Struct


class ListItem(Struct):
    next: "ListItem"


class LinkedList(Struct):
    first: ListItem
    last: ListItem


@inline
def append(line: LinkedList, item: ListItem) -> None:
    item.next = ListItem(0)
    if line.first:
        line.last.next = item
    else:
        line.first = item
    line.last = item


@inline
def remove(line: LinkedList, item: ListItem) -> None:
    before, place = ListItem(0), line.first
    while place != item:
        before, place = place, place.next
    if before:
        before.next = item.next
    else:
        line.first = item.next
    if line.last == item:
        line.last = before
