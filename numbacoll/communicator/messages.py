"""The calls that send to one rank, or receive from one."""

from typing import Any, Literal, overload

from ..calls.background import Handle
from ..calls.bind.addressing import ANY
from ..calls.operations import (
    IRECV,
    IRECV_OBJECT,
    ISEND,
    ISEND_OBJECT,
    PROBE,
    RECV,
    RECV_OBJECT,
    SEND,
    SEND_OBJECT,
    SENDRECV,
)
from ..p2p.descriptions import Envelope
from .base import Base, Out, Rank, Tag


class Messages(Base):
    def send(self, x: Any, dst: Rank | None, *, tag: Tag = 0) -> None:
        """Send an array, and wait until it has been received, whatever its size.

        Args:
            x: An array or a number.
            dst: The receiver, or None for none.
            tag: From 0 to 2**31 - 1.

        Raises:
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            comm.send(row, 1)
        """
        self._call(SEND, x, dst, tag)

    @overload
    def recv(self, out: None, src: Rank | None, *, tag: Tag = ...) -> Any: ...
    @overload
    def recv(self, out: Out, src: Rank | None, *, tag: Tag = ...) -> Out: ...
    def recv(self, out: Any, src: Rank | None, *, tag: Tag = 0) -> Any:
        """Receive the oldest array that has this source and tag.

        Args:
            out: An array like the sender's, or None for a new NumPy array.
            src: The sender, `nc.ANY`, or None for none.
            tag: The tag to receive, or `nc.ANY`.

        Returns:
            `out`, or the new array.

        Raises:
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            row = comm.recv(None, 0)
        """
        return self._call(RECV, out, src, tag)

    @overload
    def sendrecv(self, x: Any, dst: Rank | None, out: None, src: Rank | None, *, tag: Tag = ...) -> Any: ...
    @overload
    def sendrecv(self, x: Any, dst: Rank | None, out: Out, src: Rank | None, *, tag: Tag = ...) -> Out: ...
    def sendrecv(self, x: Any, dst: Rank | None, out: Any, src: Rank | None, *, tag: Tag = 0) -> Any:
        """Send one array and receive another at once, so that a chain or ring cannot deadlock.

        Args:
            x: The array to send.
            dst: The receiver, or None for none.
            out: The array to receive into, or None for a new NumPy array.
            src: The sender, `nc.ANY`, or None for none.
            tag: From 0 to 2**31 - 1.

        Returns:
            `out`, or the new array.

        Raises:
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            comm.sendrecv(u[-2], right, u[0], left)
        """
        return self._call(SENDRECV, x, dst, out, src, tag)

    def isend(self, x: Any, dst: Rank | None, *, tag: Tag = 0) -> Handle[None]:
        """Post a send, from any thread. Leave `x` alone until it has finished.

        Args:
            x: An array or a number.
            dst: The receiver, or None for none.
            tag: From 0 to 2**31 - 1.

        Returns:
            A handle, whose `wait` raises what `send` would.

        Raises:
            Error: If the communicator has failed or is closed.

        Example:
            comm.isend(row, 1).wait()
        """
        send = self._dispatcher.send
        return send(ISEND, x, dst, tag, self)

    @overload
    def irecv(self, out: None, src: Rank | None, *, tag: Tag = ...) -> Handle[Any]: ...
    @overload
    def irecv(self, out: Out, src: Rank | None, *, tag: Tag = ...) -> Handle[Out]: ...
    def irecv(self, out: Any, src: Rank | None, *, tag: Tag = 0) -> Handle[Any]:
        """Post a receive, from any thread. Leave `out` alone until it has finished.

        Args:
            out: An array like the sender's; or None for a new one, and then dropping the handle cancels it.
            src: The sender, `nc.ANY`, or None for none.
            tag: The tag to receive, or `nc.ANY`.

        Returns:
            A handle, whose `wait` gives or raises what `recv` would.

        Raises:
            Error: If the communicator has failed or is closed, or 65,536 receives are unfinished.

        Example:
            row = comm.irecv(None, 0).wait()
        """
        post = self._dispatcher.post
        return post(IRECV, out, src, tag, self)

    @overload
    def probe(self, src: Rank = ..., *, tag: Tag = ..., wait: Literal[True] = ...) -> Envelope: ...
    @overload
    def probe(self, src: Rank = ..., *, tag: Tag = ..., wait: bool) -> Envelope | None: ...
    def probe(self, src: Rank = ANY, *, tag: Tag = ANY, wait: bool = True) -> Envelope | None:
        """Look at the next such message from any thread, and leave it to be received.

        Args:
            src: The sender, or `nc.ANY`.
            tag: The tag to receive, or `nc.ANY`.
            wait: Whether to wait for one.

        Returns:
            Its `Envelope`; or without `wait`, None if none has come yet.

        Raises:
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            row = comm.recv(None, comm.probe().src)
        """
        return self._call(PROBE, src, tag, wait)

    def send_object(self, obj: Any, dst: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> None:
        """Send plain data. A small object does not wait for its receive.

        Args:
            obj: See `broadcast_object`.
            dst: The receiver, or None for none.
            tag: From 0 to 2**31 - 1.
            pickle: Whether any object may go, which all ends must ask for.

        Raises:
            TypeError: If it is not plain data.
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            comm.send_object({"task": 7}, 1)
        """
        self._call(SEND_OBJECT, obj, dst, tag, pickle)

    def recv_object(self, src: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> Any:
        """Receive the oldest object that has this source and tag.

        Args:
            src: The sender, `nc.ANY`, or None for none.
            tag: The tag to receive, or `nc.ANY`.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A copy of the object.

        Raises:
            Error: If the two ends differ, or a rank fails; see `Communicator`.

        Example:
            task = comm.recv_object(0)
        """
        return self._call(RECV_OBJECT, src, tag, pickle)

    def isend_object(self, obj: Any, dst: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> Handle[None]:
        """Post the send of an object from any thread. It is copied now, so it may change at once.

        Args:
            obj: See `broadcast_object`.
            dst: The receiver, or None for none.
            tag: From 0 to 2**31 - 1.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A handle, whose `wait` raises what `send_object` would.

        Raises:
            TypeError: If it is not plain data.
            Error: If the communicator has failed or is closed.

        Example:
            handle = comm.isend_object({"task": 7}, 1)
        """
        return self._dispatcher.post(ISEND_OBJECT, obj, dst, tag, pickle, self)

    def irecv_object(self, src: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> Handle[Any]:
        """Post the receive of an object from any thread. Dropping the handle cancels it.

        Args:
            src: The sender, `nc.ANY`, or None for none.
            tag: The tag to receive, or `nc.ANY`.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A handle, whose `wait` gives or raises what `recv_object` would.

        Raises:
            Error: As for `irecv`.

        Example:
            task = comm.irecv_object(0).wait()
        """
        return self._dispatcher.post(IRECV_OBJECT, src, tag, pickle, self)
