"""How the launchers on several hosts divide a job's ranks, and how one that comes back finds its place."""

import contextlib
import json
import os
import socket
import time
from typing import Any, NamedTuple

from numbacoll_tracker import sockets
from numbacoll_tracker.client import Client, Reminder
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Refused

from ..control import host
from .slots import Lease, job_states

_TIMEOUT = 600.0


class Place(NamedTuple):
    ranks: range
    world_size: int
    node: int
    first_host: str  # these two are for PyTorch's store
    first_port: int
    job: str  # the name under which its ranks are to join
    lease: Lease


def _place(lease: Lease, node: int, job: str) -> Place:
    counts, first_host = lease.facts["counts"], lease.facts["host"] or lease.client.tracker_host
    ranks = range(sum(counts[:node]), sum(counts[: node + 1]))
    return Place(ranks, sum(counts), node, first_host, lease.facts["port"], job, lease)


def _take_vacancy(client: Client, job: str, nodes: int, count: int) -> Place | bool:
    """Take the place of a launcher that is gone. Failing that, tell whether one may yet be on offer."""
    launches: dict[str, dict[int, Any]] = {}
    for key, value in client.leases(job).items():
        if "nodes" in (facts := json.loads(value)):
            launches.setdefault(key.partition("/")[0], {})[int(key.partition("/")[2])] = facts
    states, is_worth_waiting = job_states(client) if launches else {}, False
    for launch, held in launches.items():
        facts = next((own for own in held.values() if own["job"] in states), next(iter(held.values())))
        vacant, state = sorted(set(range(facts["nodes"])) - held.keys()), states.get(facts["job"])
        if facts["nodes"] != nodes or count not in facts["counts"]:
            if state == "elastic":
                counts = " or ".join(map(str, dict.fromkeys(facts["counts"])))
                raise Refused(f"job {job!r} is running with --nodes {facts['nodes']} -n {counts}")
            continue
        for node in vacant if state else ():
            if (
                facts["counts"][node] == count
                and (lease := Lease(client, job, f"{launch}/{node}", facts)).take()
            ):
                return _place(lease, node, facts["job"])
        # A host that fell silent keeps its lease for some seconds; and a job that failed may be restarted.
        is_worth_waiting |= state == "elastic" or bool(vacant and facts["restarts"])
    return is_worth_waiting


def meet_launchers(client: Client, job: str, nodes: int, count: int, restarts: bool, port: int) -> Place:
    """Give this host's place: one that is vacant in a running launch, or else by natural order in a new one.

    This host has `count` ranks, and may have another number than the others.
    """
    deadline, reminder = time.monotonic() + _TIMEOUT, Reminder()
    while (place := _take_vacancy(client, job, nodes, count)) is True:
        if time.monotonic() > deadline:
            raise Refused(
                f"after {_TIMEOUT:g} s, job {job!r} is still running, and has no place for this host"
            )
        if reminder.is_due():
            reminder.say(f"job {job!r} is running, and has no place for this host yet")
        time.sleep(0.1)
    if isinstance(place, Place):
        return place
    with contextlib.closing(Client(client.address, client.token, _TIMEOUT)) as meeting:
        member = Member(socket.gethostname(), os.getpid(), host.identity(), client.local_host, 0)
        terms = {"job": f"{job}-launchers", "world_size": nodes, "rank": None, "exact": None}
        node, _, world, _ = meeting.join(member, _TIMEOUT, backend="run --nodes", **terms)
        meeting.store("set", f"count/{node}", value=str(count).encode())
        if node == 0:
            counts = [int(meeting.get(f"count/{other}", _TIMEOUT)) for other in range(nodes)]
            own = "" if sockets.is_loopback(client.local_host) else client.local_host  # as beside the tracker
            meeting.store(
                "set", "facts", value=json.dumps({"counts": counts, "host": own, "port": port}).encode()
            )
        facts = json.loads(meeting.get("facts", _TIMEOUT)) | {"nodes": nodes, "restarts": restarts}
    (lease := Lease(client, job, f"{world.hex()}/{node}", facts)).take()
    return _place(lease, node, job)
