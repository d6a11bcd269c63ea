"""`GroupCore`: a process group's communicator, with its queue and messages, for any version of PyTorch."""

import atexit
import collections

import torch.distributed as dist

from .. import errors
from ..communicator import Communicator
from ..tracing.recorder import new_job
from ..world.membership import Membership
from . import rendezvous
from .failures import Identity
from .messages import GroupMessages
from .ordering import GroupQueue

bases: list["GroupCore"] = []  # the open groups within which later ones can form, oldest first


class GroupCore:
    backend: object = None

    def __init__(self, comm: Communicator, identity: Identity, owns_comm: bool = True) -> None:
        self.comm, self.identity, self._owns_comm = comm, identity, owns_comm
        self.queue, self.messages = GroupQueue(comm._dispatcher, identity), GroupMessages(comm, identity)
        self._formed = collections.Counter[str]()  # the groups within it, by name
        comm._channel.before_goodbye.callback(self._on_close)
        atexit.register(self._end_at_exit)

    @classmethod
    def of_own_world(cls, store: dist.Store, identity: Identity, timeout: float) -> "GroupCore":
        job = bases[0].comm._channel.job if bases else new_job("torch.distributed")
        try:
            return cls(
                rendezvous.join(store, identity, timeout, job, f"group {identity.name}" * bool(bases)),
                identity,
            )
        except errors.Error as error:
            raise identity.translated(error) from None

    def part(self, store: dist.Store, identity: Identity, timeout: float) -> "GroupCore":
        """Form a group of some of this one's members."""
        self._formed[identity.name] += 1
        key = f"numbacoll/{self.comm._channel.identity}/{identity.name}/{self._formed[identity.name]}"
        rank_of, base = {own: rank for rank, own in enumerate(self.identity.ranks)}, self.comm._membership
        assert isinstance(base, Membership)
        try:
            ranks = [rank_of[own] for own in identity.ranks]
            return GroupCore(rendezvous.join_within(base, ranks, store, key, identity, timeout), identity)
        except errors.Error as error:
            raise identity.translated(error) from None

    def _on_close(self) -> None:
        atexit.unregister(self._end_at_exit)
        if self in bases:
            bases.remove(self)
        self.messages.stop()
        self.messages.fail_the_rest()

    def abort(self, reason: str) -> None:
        self.comm.abort(reason)
        if not self.queue.is_in_callback():
            self.close()

    def close(self) -> None:
        """Close the communicator once the started calls have run, unless it is the user's."""
        if not self._owns_comm or self.comm._dispatcher.unusable:
            return
        if self.queue.is_in_callback():
            raise RuntimeError("a future's callback cannot destroy its own process group")
        with self.queue.turn:
            self.messages.stop()
            try:
                try:
                    self.comm.close()
                except errors.Busy:  # another thread is waiting for a message, which will now never come
                    self.comm.abort("the group was destroyed while a message was awaited")
                    self.comm.close()
            except errors.Error as error:
                raise self.identity.translated(error) from None

    def _end_at_exit(self) -> None:
        """Have its threads out of PyTorch's code before the interpreter ends."""
        self.messages.stop()
        with self.queue.turn:
            self.comm._lifetime.end_at_exit()
