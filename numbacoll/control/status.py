"""What `numbacoll status` shows. A tracker knows who joined; only ranks know what they do."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from numbacoll_tracker.client import Client
from numbacoll_tracker.handshake import world_key
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message

from . import dialling, host, stall_diagnosis, status_socket
from .stall_diagnosis import Activity
from .status_socket import StatusQuery
from .wire import PEER_ERRORS

Entry = dict[str, Any]
_AT_ONCE = 256


def _state(doing: Activity | None) -> str:
    if doing is None:
        return "not answering: stopped, holding the GIL, or cut off"
    if doing.failure:
        return f"failed: {doing.failure}"
    if doing.call:
        return f"waiting: {doing.wait}" if doing.needs is not None else f"waiting in {doing.wait}"
    if doing.elsewhere:
        return f"waiting in {doing.elsewhere}"
    return f"running, after {max(doing.entered, 0)} collectives"


def _rank(rank: int | None, member: Member, state: str, doing: Activity | None = None) -> Entry:
    activity = {
        "collectives": doing and doing.entered,
        "call": doing and (doing.call or doing.elsewhere),
        "algorithm": doing and doing.algorithm,
    }
    return {"rank": rank, "host": member.hostname, "pid": member.pid, "state": state, **activity}


def _absent(ranks: list[Entry], size: int | None) -> list[int]:
    given = {entry["rank"] for entry in ranks}
    return sorted(set(range(size or 0)) - given) if None not in given else []


def _world(size: int | None, ranks: list[Entry], waiting_for: list[int], left: list[int]) -> Entry:
    ranks = sorted(ranks, key=lambda entry: entry["rank"] or 0)
    return {"world_size": size, "ranks": ranks, "waiting_for": waiting_for, "left": left}


def _forming(size: int | None, workers: list[Message]) -> Entry:
    ranks = [_rank(worker["rank"], Member.parse(worker["member"]), "waiting to join") for worker in workers]
    return _world(size, ranks, _absent(ranks, size), [])


def _awaited(heard: Mapping[int, Activity | None]) -> set[int]:
    awaited: set[int] = set()
    for rank, doing in heard.items():
        if doing and doing.call and not doing.failure and (doing.needs is not None or not awaited):
            awaited.update(stall_diagnosis.culprits(heard, rank))
    return awaited


def _job(name: str, state: str, world: Entry, communicators: list[Entry], newcomers: list[Any]) -> Entry:
    waiting = [{"host": member.hostname, "pid": member.pid} for member in map(Member.parse, newcomers)]
    return {"job": name, "state": state, **world, "communicators": communicators, "newcomers": waiting}


async def _ask_all(queries: list[StatusQuery]) -> list[Message | None]:
    """Give each query's reply: None from a process that is silent, and empty from one that has gone."""
    room = asyncio.Semaphore(_AT_ONCE)

    async def ask(query: StatusQuery) -> Message | None:
        async with room:
            try:
                return await asyncio.wait_for(query({}), stall_diagnosis.ANSWER_SECONDS)
            except PEER_ERRORS as error:
                return None if isinstance(error, TimeoutError) else {}

    return await asyncio.gather(*map(ask, queries))


async def _surveyed(replies: list[tuple[StatusQuery, Message]]) -> list[Entry]:
    """Describe each communicator that these ranks are in, as one of its own finds it."""
    known = {
        identity: (label, query) for query, answer in replies for identity, label in answer["communicators"]
    }

    async def survey(identity: str, label: str, query: StatusQuery) -> Entry | None:
        with contextlib.suppress(*PEER_ERRORS):
            reply = await asyncio.wait_for(query({"survey": identity}), status_socket.ANSWER_SECONDS)
            heard = {rank: doing and Activity.parse(doing) for rank, _, doing in reply["ranks"]}
            ranks = [
                _rank(r, Member.parse(member), _state(heard[r]), heard[r]) for r, member, _ in reply["ranks"]
            ]
            size = reply["world_size"]
            return {"name": label, **_world(size, ranks, sorted(_awaited(heard)), _absent(ranks, size))}
        return None

    found = await asyncio.gather(*(survey(identity, *rest) for identity, rest in known.items()))
    return sorted(filter(None, found), key=lambda entry: entry["name"])


async def through_tracker(job: Message, tracker: Client) -> Entry:
    """Describe a job that the tracker lists. While it shrinks, its workers may be in two worlds."""
    workers, size = job["workers"], job["world_size"]
    if job["state"] == "forming":
        return _job(job["job"], "forming", _forming(size, workers), [], [])
    ranks, awaited, queries = [], set[int](), list[StatusQuery]()
    machine = host.identity()
    for world in {worker["world"] for worker in workers}:
        members, key = (
            {w["rank"]: Member.parse(w["member"]) for w in workers if w["world"] == world},
            world_key(tracker.token, world),
        )
        addresses = {
            rank: dialling.Remote.of(m, tracker.tracker_host, machine, tracker.settings)
            for rank, m in members.items()
            if m.port
        }
        heard = await stall_diagnosis.survey({r: (address, 0) for r, address in addresses.items()}, key)
        awaited |= _awaited(heard)
        for rank, member in members.items():
            ranks.append(
                _rank(rank, member, _state(heard[rank]) if rank in heard else "joined", heard.get(rank))
            )
        queries += [functools.partial(_query_remotely, addresses[rank], key) for rank in heard if heard[rank]]
    replies = [(query, answer) for query, answer in zip(queries, await _ask_all(queries)) if answer]
    others = [entry for entry in await _surveyed(replies) if entry["name"]]
    whole = _world(size, ranks, sorted(awaited), _absent(ranks, size))
    return _job(job["job"], job["state"], whole, others, job.get("newcomers", []))


async def _query_remotely(address: dialling.Address, key: bytes, request: Message) -> Message:
    return await dialling.ask(address, key, {"op": "query", **request})


async def _running_here(replies: list[tuple[StatusQuery, Message]]) -> Entry:
    communicators = await _surveyed(replies)
    wholes = [entry for entry in communicators if not entry["name"]]
    whole = (
        {key: value for key, value in wholes[0].items() if key != "name"} if wholes else _world(0, [], [], [])
    )
    return _job(replies[0][1]["job"], "running", whole, communicators[len(wholes) :], [])


async def on_this_host() -> tuple[list[Entry], list[int]]:
    """List this user's jobs; and the pids of processes that do not answer, and that none of those lists."""
    pids = status_socket.on_this_host()
    queries: list[StatusQuery] = [functools.partial(status_socket.ask, address) for address in pids]
    replies = await _ask_all(queries)
    running: dict[str, list[tuple[StatusQuery, Message]]] = {}
    outside: dict[tuple[str, str, str], list[Message]] = {}
    for query, answer in zip(queries, replies):
        if answer and answer.get("communicators"):
            running.setdefault(answer["identity"], []).append((query, answer))
        elif answer and "state" in answer:
            outside.setdefault((answer["state"], answer["job"], answer["tracker"]), []).append(answer)
    jobs = [
        _job(name, state, _forming(workers[0]["world_size"], workers), [], [])
        if state == "forming"
        else _job(name, state, _world(0, [], [], []), [], [worker["member"] for worker in workers])
        for (state, name, _), workers in sorted(outside.items())
    ]
    jobs += await asyncio.gather(*map(_running_here, running.values()))
    listed = {
        rank["pid"] for job in jobs for world in (job, *job["communicators"]) for rank in world["ranks"]
    }
    return jobs, sorted({pid for pid, answer in zip(pids.values(), replies) if answer is None} - listed)
