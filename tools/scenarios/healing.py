"""Scenarios whose ranks run `nc.elastic`, and are replaced, joined by newcomers, and stopped as a whole."""

import functools
import logging
import os
import random
import re
import signal
import time
from typing import Any

import numpy as np

import numbacoll as nc
from numbacoll_tracker import client

from . import calls, states
from .stage import Stage, holdings

_SIZE = 5  # so that a majority outlives two deaths
_EPISODES = 5
_MISFITS = {"token": "token", "release": "differ in release"}  # with their reasons


class _Blame(logging.Handler):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def emit(self, record: logging.LogRecord) -> None:
        if re.search(r"': \w+Error: ", text := record.getMessage()):
            blamed = text.partition(" cannot be reached from ")[0]
            self._stage.tell("error", pids=list(map(int, re.findall(r"pid (\d+)", blamed))), text=text)


def _worker(stage: Stage, seed: int, scenario: dict[str, Any], place: dict[str, int], oddity: str) -> None:
    world, members, started, owner = None, [], -1, None if place else len(stage.pids)
    features = (settings := scenario | place).pop("features")
    program = states.Program(features, len(stage.pids), place, oddity == "state")

    def step(comm: nc.Communicator, state: dict[str, Any]) -> bool:
        nonlocal world, members, started, owner
        done = state["steps"]
        if comm is world:
            assert done == started + 1, f"step {done} follows {started}"
        else:  # lost rows take the job back to its checkpoint
            assert done >= started or "sharded" in features, f"step {done} follows {started}"
            members, world = comm.allgather(len(stage.pids)).tolist(), comm
            stage.tell("running", ids=sorted(members), step=done)
        if "local" in features:
            assert owner in (None, state["own"]["of"]), "a local entry is now another rank's"
            owner = state["own"]["of"]
        started = stage.progress[0] = done
        program.check(comm)
        program.first_half(comm)
        calls.make_one(comm, members, scratch, random.Random(seed + done))
        program.second_half(comm)
        time.sleep(0.002)
        return stage.is_finishing()

    logging.getLogger("numbacoll").addHandler(_Blame(stage))
    before, scratch = holdings(), np.empty(calls.LONGEST, np.float32)
    if oddity == "token":
        os.environ["NUMBACOLL_TOKEN"] = "wrong"
    elif oddity == "release":
        client.RELEASE = "another"
    try:
        state = nc.elastic(step, program.state, **settings, **states.arguments(features))
        states.check(state, [feature for feature in features if feature != "sharded"])
        how = f"finished after {state['steps']} steps"
    except nc.Error as error:
        how = f"{type(error).__name__}: {error}"
    stage.tell("end", how=how, leaked=sorted(holdings() - before))


class Run:
    def __init__(self, seed: int, hosts: int, stage: Stage) -> None:
        self._stage, self._seed, self._hosts, self._rng = stage, seed, hosts, random.Random(seed)
        self._features = states.draw_features(self._rng)
        self.scenario: dict[str, Any] = {"backend": self._rng.choice(["auto", "auto", "tcp"]), "timeout": 5.0}
        self.scenario["features"] = self._features
        if "sharded" in self._features or self._rng.random() < 0.5:  # at 0, a write is always under way
            every = self._rng.choice([0, 0, 0.1])
            self.scenario |= {"checkpoint": stage.folder / "checkpoints", "checkpoint_every": every}
        self._misfits: dict[int, str] = {}
        self._start_job(_SIZE)

    def _start_job(self, size: int) -> None:
        self.scenario["job"] = f"job-{len(self._stage.pids)}"
        self._members = [self._start(rank % self._hosts, rank=rank, world_size=size) for rank in range(size)]

    def _start(self, home: int, oddity: str = "", **place: int) -> int:
        work = functools.partial(_worker, self._stage, self._seed, self.scenario, place, oddity)
        return self._stage.fork(home, work)

    def _saved_step(self) -> int:
        """Check the latest checkpoint, and give its step."""
        states.check(state := nc.load_checkpoint(self.scenario["checkpoint"]), self._features)
        return state["steps"]

    def _is_settled(self) -> bool:
        """All members are making steps in one world, which has nobody else."""
        for event in self._stage.events("end"):
            assert event["rank"] in self._misfits, f"a rank has ended: {event}"
        latest = {event["rank"]: event["ids"] for event in self._stage.events("running")}
        has_saved = "checkpoint" not in self.scenario or any(self.scenario["checkpoint"].glob("step-*"))
        return has_saved and all(latest.get(member) == self._members for member in self._members)

    def _note(self, fault: str, longest_delay: float) -> None:
        time.sleep(self._rng.random() * longest_delay)
        self._stage.injected.append(f"elastic: {fault}")

    def _victim(self) -> int:
        """Often rank 0, which has the most to do."""
        self._members.remove(victim := self._rng.choice([self._members[0], *self._members]))
        return victim

    def _kill(self, moment: str, longest_delay: float) -> int:
        self._note(f"kill while {moment}", longest_delay)
        self._stage.kill(victim := self._victim())
        return victim

    def _replace(self, victim: int) -> None:
        self._members.append(self._start(self._stage.homes[victim]))

    def _one_death(self) -> None:
        self._replace(self._kill("running", 0.05))

    def _two_deaths(self) -> None:
        for victim in (self._kill("running", 0.05), self._kill("recovering", 0.04)):
            self._replace(victim)

    def _death_while_growing(self) -> None:
        first = self._kill("running", 0.05)
        self._stage.wait(self._is_settled)
        self._replace(first)
        self._replace(self._kill("growing", 0.15))

    def _newcomer(self) -> None:
        self._note("newcomer" + " with another state" * (is_odd := self._rng.random() < 0.3), 0.05)
        self._members.append(newcomer := self._start(self._rng.randrange(self._hosts), "state" * is_odd))
        if len(self._members) > _SIZE + 1 or self._rng.random() < 0.5:
            self._note("kill of a newcomer", 0.15)
            self._stage.kill(self._members.pop(self._members.index(newcomer)))

    def _misfit(self) -> None:
        self._note(f"newcomer with a wrong {(kind := self._rng.choice(list(_MISFITS)))}", 0.05)
        self._misfits[number := self._start(self._rng.randrange(self._hosts), kind)] = _MISFITS[kind]
        self._stage.wait(lambda: any(event["rank"] == number for event in self._stage.events("end")))

    def _end_all(self, number: signal.Signals, least: int) -> None:
        """Signal every rank, not all at one moment, and start the job again on any number of ranks."""
        stage, spread = self._stage, self._rng.choice([0, 0.002, 0.03])
        stage.victims.update(self._members)
        for member in self._rng.sample(self._members, len(self._members)):
            os.kill(stage.pids[member], number)
            time.sleep(self._rng.random() * spread)
        stage.wait(lambda: all(map(stage.has_ended, self._members)))
        saved = self._saved_step()
        assert saved >= least, f"step {least} is lost, and the checkpoint is of {saved}"
        most = stage.progress[0] + 1  # a draft that lacked only its renaming counts too
        self._start_job(self._rng.randrange(_SIZE, _SIZE + 3))
        stage.wait(self._is_settled)
        steps = {event["step"] for event in stage.events("running")}
        assert len(steps) == 1 and saved <= min(steps) <= most, f"it went on from {steps}, and not {saved}"

    def _kill_all(self) -> None:
        saved = self._saved_step()
        if self._rng.random() < 0.3:
            self._kill("running", 0.05)
        self._note("kill of the whole job", 0.05)
        self._end_all(signal.SIGKILL, saved)

    def _preempt(self) -> None:
        self._note("pre-emption of the whole job", 0.05)
        self._end_all(signal.SIGTERM, self._stage.progress[0])

    def _pause(self) -> None:
        self._one_death()
        self._note("pause while healing", 0.15)
        self._stage.pause(self._rng.choice(self._members))

    def _stop(self) -> None:
        self._note("stop while running", 0.05)
        stage, victim = self._stage, self._victim()
        stage.stop(
            victim, lambda: any(stage.pids[victim] in event["pids"] for event in stage.events("error"))
        )
        self._replace(victim)

    def _tracker(self) -> None:
        self._note("tracker while running", 0.05)
        self._stage.tracker.kill()
        self._kill("the tracker is gone", 0.05)

    def _cut(self) -> None:
        """Of the host with the fewest ranks. They must end, and never go on as a world of their own."""
        stage, homes = self._stage, [self._stage.homes[member] for member in self._members]
        self._note("cut while running", 0.05)
        stage.cut(home := min(sorted(set(homes)), key=homes.count))
        cut_off = {member for member in self._members if stage.homes[member] == home}
        self._members = [member for member in self._members if member not in cut_off]
        self._members.append(self._start((home + 1) % self._hosts))
        stage.wait(lambda: cut_off <= {event["rank"] for event in stage.events("end", of_victims_too=True)})
        for event in stage.events("running", of_victims_too=True):
            assert not cut_off >= set(event["ids"]), f"a second world has gone on: {event}"

    def play(self) -> None:
        stage, rng = self._stage, self._rng
        weights = {self._one_death: 3, self._two_deaths: 5, self._death_while_growing: 7, self._newcomer: 4}
        weights |= {self._misfit: 2, self._pause: 2, self._stop: 0.3}
        weights |= {self._kill_all: 4, self._preempt: 4} if "checkpoint" in self.scenario else {}
        episodes = rng.choices(list(weights), list(weights.values()), k=_EPISODES)
        episodes += rng.choices([[], [self._tracker], [self._cut]], [5, 3, 2 * (self._hosts > 2)])[0]
        for episode in episodes:
            stage.wait(self._is_settled)
            if episode == self._cut:
                self.scenario["timeout"] = 30.0  # for its newcomer, which waits until the silence is noticed
            episode()
        stage.wait(self._is_settled)
        stage.finish()
        guilty = {stage.pids[victim] for victim in stage.victims}
        for event in stage.events("error"):
            assert guilty.issuperset(event["pids"]), (
                f"process {event['rank']} blamed an innocent: {event['text']}"
            )
        endings = {event["rank"]: event["how"] for event in stage.events("end", of_victims_too=True)}
        for misfit, reason in self._misfits.items():  # its host may have been cut off since
            assert reason in endings[misfit], f"process {misfit} was not told why it is refused"
        ends = {endings[member] for member in self._members}
        assert len(ends) == 1 and "finished" in min(ends), f"{endings}"
        assert "checkpoint" not in self.scenario or ends == {f"finished after {self._saved_step()} steps"}
