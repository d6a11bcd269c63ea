"""`Executor`: carries checked requests out on the right back end, and explains disagreements."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import msgpack
import numpy as np

from . import errors
from .arrays import intake
from .arrays.intake import Array
from .backends import mismatch
from .backends.cpu import CpuBackend, Plan, arrays_of, remember
from .backends.routing import Router
from .calls.messages import Message
from .calls.request import Request, Uneven
from .transport.channel import Channel
from .transport.native import words as w


class Repetition(NamedTuple):
    """How to make a call again on plain NumPy arrays of the same layout; see `ENTRY_SCHEDULE`."""

    arrays: list[Any]
    fresh: tuple[Any, ...] | None  # the arguments of `np.empty`, if the result is new
    result: int
    cuts: tuple[slice, ...]

    @classmethod
    def of(cls, request: Request, args: Sequence[Any]) -> "Repetition | None":
        """None unless the tasks touch only the arguments themselves, and the result."""
        given = [request.stand_ins.get(i, arg) for i, arg in enumerate(args)]
        if (
            request.scalars
            or request.copies
            or any(a is not None and type(a) is not np.ndarray for a in given)
        ):
            return None
        result, fresh = request.finish(), None
        if type(result) is np.ndarray and not any(result is array for array in given):
            given, fresh = [*given, result], (result.shape, result.dtype)
        places = {id(None): w.RESULT_NONE} | {id(a): i for i, a in enumerate(given) if a is not None}
        if any(id(array) not in places for array in (result, *arrays_of([request.tasks]))):
            return None
        return cls(given, fresh, places[id(result)], request.cuts)


class Prepared:
    """A request with everything compiled and allocated, so that nothing can fail on one rank alone."""

    def __init__(
        self,
        executor: "Executor",
        request: Request,
        detail: str = "",
        counts: bool = True,
        args: Sequence[Any] | None = None,
    ) -> None:
        """With the call's `args`, the plan is made so that it can be repeated, where it can."""
        self.request, self._cpu = request, executor.cpu
        stages = [request.copies, request.tasks]
        driver = executor.router.driver(arrays_of(stages))
        self.work = driver.prepare(request.text + detail, stages) if driver else None
        stages = [request.numbers] if driver else [*stages, request.numbers]
        self.repetition = None if driver or args is None else Repetition.of(request, args)
        self.arrays = self.repetition.arrays if self.repetition else arrays_of(stages)
        make = self._cpu.build if request.unique else self._cpu.plan
        self.plan = make(request.text, stages, self.arrays, detail, counts)

    def run(self) -> bool:
        if not self._cpu.run(self.plan, self.arrays):
            return False
        if self.work:
            self.work()
        return True


class Executor:
    def __init__(self, channel: Channel, cpu: CpuBackend, router: Router) -> None:
        self.channel, self.cpu, self.router = channel, cpu, router
        self._claims: dict[str, list[Any]] = {}

    # After a check has failed, every rank gives one account of its call.

    def _accounts(self, text: str, claim: Any = None, refused: bool = False) -> list[list[Any]]:
        blobs = self.cpu.share(
            "accounts", msgpack.packb([text, claim, refused], unicode_errors="replace"), counts=False
        )
        assert blobs is not None
        return [msgpack.unpackb(blob) for blob in blobs]

    def _mismatch(self, accounts: Sequence[Sequence[Any]]) -> errors.MismatchError:
        refused = [rank for rank, account in enumerate(accounts) if account[2]]
        texts = [account[0] for account in accounts]
        return mismatch.explain(self.channel.context[w.ENTERED], texts, refused, self.channel.node.name)

    def disagree(self, text: str) -> NoReturn:
        raise self._mismatch(self._accounts(text))

    def refuse(self, name: str, error: Exception, counts: bool = True) -> None:
        """Tell the other ranks why this one cannot make its call."""
        self.cpu.dissent(name, counts)
        self._accounts(f"{name}: {type(error).__name__}: {error}", refused=True)

    def checked(self, name: str, prepare: Callable[[], Any], counts: bool = True) -> Any:
        """`prepare()`. If that raises, the other ranks hear of it first."""
        try:
            return prepare()
        except Exception as error:
            self.refuse(name, error, counts)
            raise

    def agree(self, text: str) -> None:
        if not self.cpu.run(self.cpu.plan(text, [], [])):
            self.disagree(text)

    def share(self, text: str, blob: bytes, counts: bool = True) -> list[bytes]:
        return self.cpu.share(text, blob, counts) or self.disagree(text)

    def collective(
        self, name: str, request: Request | Uneven, args: Sequence[Any] | None = None, failed: bool = False
    ) -> Prepared:
        """Carry the request out. If its check has `failed` already, go on from there."""
        if isinstance(request, Uneven):
            return self._uneven(name, request, args, failed)
        if not failed:
            prepared = self.checked(name, lambda: Prepared(self, request, args=args))
            if prepared.run():
                return prepared
        self.disagree(request.text)

    def _uneven(self, name: str, call: Uneven, args: Sequence[Any] | None, failed: bool) -> Prepared:
        """Bet that the sizes are as last time. The check covers them, and its accounts bring the new ones."""

        def prepare(claims: list[Any], counts: bool) -> Prepared:
            return self.checked(
                name, lambda: Prepared(self, call.resolve(claims), str(claims), counts, args), counts
            )

        if not failed:
            claims = self._claims.get(call.text)
            if claims is None or claims[self.channel.rank] != call.claim:
                self.cpu.dissent(call.text)
            elif (prepared := prepare(claims, True)).run():
                return prepared
        accounts = self._accounts(call.text, call.claim)
        if any(text != call.text for text, *_ in accounts):
            raise self._mismatch(accounts)
        claims = [claim for _, claim, _ in accounts]
        remember(self._claims, call.text, claims)
        prepared = prepare(claims, False)
        return prepared if prepared.run() else self.disagree(call.text)

    # Messages

    def refuse_message(self, error: Exception, dst: int | None, src: int | None) -> None:
        if dst is not None or src is not None:
            self.cpu.run(
                self.cpu.message_plan(f"{type(error).__name__}: {error}", None, dst, None, src, False)
            )

    def message(self, message: Message, failed: Plan | None = None) -> Plan | None:
        """Carry a message out, or go on from a round that `failed`. Gives the plan if it can be repeated."""
        text, source, dst, target, src, copies = message
        arrays: list[Array] = [array for array in (source, target) if array is not None]
        driver = self.router.driver(arrays)
        if source is not None and target is not None and dst == self.channel.rank:
            if intake.describe(source) != intake.describe(target):
                raise errors.MismatchError(f"{self.channel.node.name(dst)} {text}", [dst])
            self.router.copy([*copies, (source, target)])
            return None
        self.router.copy(copies)
        rounds = 0
        while dst is not None or src is not None:
            plan = failed or self.cpu.message_plan(text, source, dst, target, src, driver is None)
            if not failed and self.cpu.run(plan, () if driver else (source, target)):
                met, error = [dst is not None, src is not None], None
            else:
                met, error = self.cpu.unmatched(plan, source, dst, target, src)
            if driver and any(met):
                driver.message(source if met[0] else None, dst, target if met[1] else None, src)()
            if error:
                raise error
            source, dst = (None, None) if met[0] else (source, dst)
            target, src = (None, None) if met[1] else (target, src)
            rounds, failed = rounds + 1, None
        return plan if rounds == 1 and not copies and not driver else None
