"""`LinkedList` is a queue of structs, each of which points to the next. An item is in one list at a time."""

from .functions import inline
from .structs import Struct


class ListItem(Struct):
    next: "ListItem"


class LinkedList(Struct):
    first: ListItem
    last: ListItem


@inline
def append(items: LinkedList, item: ListItem) -> None:
    item.next = ListItem(0)
    if items.first:
        items.last.next = item
    else:
        items.first = item
    items.last = item


@inline
def remove(items: LinkedList, item: ListItem) -> None:
    """Take an item out of the list, in a time that grows with its place there."""
    before, place = ListItem(0), items.first
    while place != item:
        assert place
        before, place = place, place.next
    if before:
        before.next = item.next
    else:
        items.first = item.next
    if items.last == item:
        items.last = before
