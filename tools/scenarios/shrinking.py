"""Scenarios whose ranks call `shrink` after each failure."""

import contextlib
import functools
import os
import random
import signal
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import numbacoll as nc
import shortages
from numbacoll.control.node import Node

from . import calls
from .stage import Stage, holdings

AILMENTS = ("signal", *shortages.KINDS)  # a rank survives these, and takes part in the `shrink`


class Fault(NamedTuple):
    kind: str  # kill, stop (until it is named), pause (briefly), cut (its host), tracker, or an ailment
    rank: int
    moment: str  # joining, running, or shrinking
    delay: float


class Scenario(NamedTuple):
    seed: int
    homes: list[int]
    backend: str
    timeout: float
    faults: list[Fault]
    delays: list[float]  # of each rank, once the tracker has given it its place

    @classmethod
    def draw(cls, seed: int, hosts: int) -> "Scenario":
        rng = random.Random(seed)
        size = rng.randint(4, 6)
        homes = (
            [rank * hosts // size for rank in range(size)]
            if rng.random() < 0.7
            else [r % hosts for r in range(size)]
        )
        faults: list[Fault] = []
        if hosts > 2 and rng.random() < 0.2:
            faults = [
                Fault(
                    "cut",
                    rng.choice([r for r in range(size) if 2 * homes.count(homes[r]) < size]),
                    "running",
                    rng.random() / 5,
                )
            ]
            if rng.random() < 0.5:
                faults.insert(0, Fault("tracker", 0, "running", 0))
        else:
            for victim in rng.sample(range(size), size - 2):
                kind = rng.choices(["kill", "stop", "pause", "tracker", *AILMENTS], [6, 1, 2, 1, 3, 3, 1, 1])[
                    0
                ]
                moment = (
                    "shrinking" if faults and faults[-1].kind == "kill" and rng.random() < 0.6 else "running"
                )
                moment = "joining" if not faults and kind not in AILMENTS and rng.random() < 0.15 else moment
                faults.append(
                    Fault(
                        kind,
                        victim,
                        moment,
                        rng.random() * {"joining": 0.05, "running": 0.2, "shrinking": 0.02}[moment],
                    )
                )
        timeout = 30.0 if faults[-1].kind == "cut" and rng.random() < 0.5 else 5.0
        backend, is_slow = rng.choice(["auto", "auto", "tcp"]), rng.random() < 0.25
        delays = [
            rng.choice([0, rng.uniform(1.1, 2.5)]) * (is_slow and faults[0].moment != "joining")
            for _ in homes
        ]
        return cls(seed, homes, backend, timeout, faults, delays)


class Interrupt(Exception):
    pass


class Ailment:
    """What SIGUSR1 does to a rank, until its next error."""

    def __init__(self, scenario: Scenario, me: int) -> None:
        self.kind = next((f.kind for f in scenario.faults if f.rank == me and f.kind in AILMENTS), None)
        self.is_stepping = self.has_struck = False
        self._spare, self._cure = random.Random(scenario.seed + me).randrange(16), contextlib.ExitStack()
        signal.signal(signal.SIGUSR1, self._strike)

    def _strike(self, *_: Any) -> None:
        self.has_struck = True
        if self.kind != "signal":
            self._cure.enter_context(shortages.short_of(self.kind, self._spare))
        elif self.is_stepping:
            raise Interrupt("from a signal handler")

    def cure(self) -> None:
        self._cure.close()


def _late_by(seconds: float) -> contextlib.AbstractContextManager[Any]:
    """Hold a rank up just as the world forms, as a busy host would."""
    place = Node.place
    return mock.patch.object(Node, "place", lambda *args: (time.sleep(seconds), place(*args)))


def _rank(scenario: Scenario, me: int, stage: Stage) -> None:
    def blame(error: Any, ids: list[int]) -> None:
        ailment.cure()
        blamed = [ids[rank] for rank in getattr(error, "ranks", [])]
        if "the two ends of a message" in str(error):  # that names both, and this is the other end
            blamed.remove(me)
        stage.tell("error", blamed=blamed, text=f"{type(error).__name__}: {error}")

    def compute() -> None:
        rng, shared = random.Random(scenario.seed), comm.empty(calls.LONGEST, np.float32)
        stage.tell("running", ids=ids)
        try:
            ailment.is_stepping = True
            while not comm.allreduce(stage.is_finishing(), "max"):
                calls.make_one(comm, ids, shared, rng)
        finally:
            ailment.is_stepping = False

    def compute_despite_refusals() -> None:
        try:
            compute()
        except nc.MismatchError as error:  # a rank has refused a call, and is on its way to `shrink`
            blame(error, ids)
            comm.barrier()

    ailment = Ailment(scenario, me)
    before, ids = holdings(), list(range(len(scenario.homes)))
    cut = scenario.faults[-1].kind == "cut"
    try:
        with _late_by(scenario.delays[me]):
            comm = nc.init(rank=me, world_size=len(ids), backend=scenario.backend, timeout=scenario.timeout)
    except nc.RendezvousError as error:
        blame(error.__cause__, ids)
        return stage.tell("end", how="not joined", leaked=sorted(holdings() - before))
    how = None
    while how is None:
        try:
            compute_despite_refusals()
            how = "finished"
        except (nc.Error, Interrupt, OSError, MemoryError, RuntimeError) as error:
            if not (hasattr(error, "ranks") or ailment.has_struck):
                raise
            blame(error, ids)
            while how is None:
                try:
                    comm = comm.shrink(min_size=None if cut else 1)
                    ids = [ids[rank] for rank in comm.parent_ranks or []]
                    break
                except (nc.CollectiveTimeoutError, nc.AbortedError, MemoryError) as again:
                    blame(again, ids)
                except nc.RankFailedError:
                    how = "outvoted"
    comm.close()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    ailment.cure()
    was_interrupted = ailment.kind == "signal"  # perhaps just as `split` gave it a communicator
    stage.tell("end", how=how, ids=ids, leaked=[] if was_interrupted else sorted(holdings() - before))


class Run:
    def __init__(self, seed: int, hosts: int, stage: Stage) -> None:
        self.scenario, self._stage, self._ailing = Scenario.draw(seed, hosts), stage, set[int]()
        for rank, home in enumerate(self.scenario.homes):
            stage.fork(home, functools.partial(_rank, self.scenario, rank, stage))

    def _is_settled(self) -> bool:
        """Every innocent rank is computing with exactly the others, or has ended."""
        stage = self._stage
        running = {e["rank"] for e in stage.events("running") if e["ids"] == stage.innocent}
        return running | {e["rank"] for e in stage.events("end")} == set(stage.innocent)

    def _inject(self, fault: Fault) -> None:
        stage, seen = self._stage, len(self._stage.events("error"))
        if fault.moment == "running":
            stage.wait(self._is_settled)
        elif fault.moment == "shrinking":
            stage.wait(lambda: len(stage.events("error")) > seen or self._is_settled())
        if stage.events("end"):
            return
        time.sleep(fault.delay)
        stage.injected.append(f"{fault.kind} while {fault.moment}")
        if fault.kind == "tracker":
            stage.tracker.kill()
        elif fault.kind == "cut":
            stage.cut(stage.homes[fault.rank])
        elif fault.kind in AILMENTS:
            self._ailing.add(fault.rank)
            os.kill(stage.pids[fault.rank], signal.SIGUSR1)
            time.sleep(0.1)
        elif fault.kind == "pause":
            stage.pause(fault.rank)
        elif fault.kind == "stop":
            stage.stop(
                fault.rank,
                lambda: any(fault.rank in e["blamed"] for e in stage.events("error")) or self._is_settled(),
            )
        else:
            stage.kill(fault.rank)

    def play(self) -> None:
        stage, faults = self._stage, self.scenario.faults
        stage.injected += ["delay while joining" for delay in self.scenario.delays if delay]
        for fault in faults:
            self._inject(fault)
        stage.wait(self._is_settled)
        stage.finish()
        for event in stage.events("error"):
            assert (stage.victims | self._ailing).issuperset(event["blamed"]), (
                f"rank {event['rank']} blamed an innocent: {event['text']}"
            )
        disturbed = any(fault.moment == "joining" and fault.kind != "pause" for fault in faults)
        for event in stage.events("end"):
            assert disturbed or (event["how"], event["ids"]) == ("finished", stage.innocent), (
                f"survivors differ: {event}"
            )
