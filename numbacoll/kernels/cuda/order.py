"""`Order`: one order of launches for each GPU, over all communicators, which is the program's own.

Two ranks that give their GPUs the same two collectives in opposite orders wait for each other for ever. A
blocking call has been launched before its thread can make another, so only started calls can be overtaken.
Each of those takes a ticket, and every call waits for the tickets that were out when it was made.
"""

import threading
from concurrent.futures import Future
from typing import Any

Ticket = Future[None]  # it is done once its call has been launched, or never will be


class Order:
    def __init__(self) -> None:
        self.newest: dict[object, Ticket] = {}  # by communicator, whose own calls are in order anyway
        self._lock = threading.Lock()

    def tickets(self) -> list[tuple[Any, Ticket]]:
        """Give those that are out, each with its owner."""
        with self._lock:
            return list(self.newest.items())

    def take(self, owner: object) -> Ticket:
        with self._lock:
            ticket = self.newest[owner] = Future()
        return ticket

    def give_back(self, owner: object, ticket: Ticket) -> None:
        """Let later calls go ahead. It may be repeated."""
        with self._lock:
            if self.newest.get(owner) is ticket:
                del self.newest[owner]
            if not ticket.done():
                ticket.set_result(None)


_orders: dict[int, Order] = {}


def of_device(device: int) -> Order:
    return _orders.setdefault(device, Order())
