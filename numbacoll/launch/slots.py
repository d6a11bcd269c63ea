"""A launcher's lease at the tracker, which tells an elastic job whose replacements are still to come."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import ProtocolError, Refused

VARIABLE = "NUMBACOLL_SLOT"
TRACKER_ERRORS = (OSError, ProtocolError, Refused)


class LaunchSlot(NamedTuple):
    """The place of one of a launcher's processes, which its replacement has too."""

    topic: str  # the job's name before any restart
    key: str  # the launcher's lease
    job: str
    rank: int  # as the launcher numbers them
    has_own_host: bool  # so a scheduler may start that launcher again

    @classmethod
    def of_this_process(cls) -> "LaunchSlot | None":
        return cls(*json.loads(text)) if (text := os.environ.get(VARIABLE)) else None

    def is_expected(self, tracker: Client, by_a_scheduler: bool) -> bool:
        """Tell whether a process is on its way to this slot, or may be."""
        with contextlib.suppress(*TRACKER_ERRORS):
            lease = json.loads(tracker.leases(self.topic).get(self.key, b"{}"))
            return (lease.get("job") == self.job and self.rank in lease["ranks"]) or (
                by_a_scheduler and self.has_own_host
            )
        return False


class Lease:
    def __init__(self, client: Client, topic: str, key: str, facts: dict[str, Any]) -> None:
        self.client, self.topic, self.key = client, topic, key
        self.facts: dict[str, Any] = facts | {"job": topic, "ranks": []}

    def take(self) -> bool:
        """Tell whether the lease is this launcher's, which it is until its connection ends."""
        return self.client.lease(self.topic, self.key, json.dumps(self.facts).encode())

    def update(self, job: str, ranks: Iterable[int]) -> None:
        """Say which of the job's processes are running. A tracker that is gone does not matter."""
        if self.facts != (facts := self.facts | {"job": job, "ranks": sorted(ranks)}):
            self.facts = facts
            with contextlib.suppress(*TRACKER_ERRORS):
                self.take()

    def variables(self, job: str, rank: int) -> dict[str, str]:
        return {VARIABLE: json.dumps(LaunchSlot(self.topic, self.key, job, rank, "nodes" in self.facts))}


def job_states(client: Client) -> dict[str, str]:
    """Give by name the jobs that are "forming", and those that are "elastic" and running."""
    jobs = [job for job in client.status() if job["state"] == "forming" or job.get("elastic")]
    return {job["job"]: "forming" if job["state"] == "forming" else "elastic" for job in jobs}


def running_job(lease: Lease) -> str | None:
    """Give the name of the elastic job that the ranks of this launch's other hosts are still running."""
    with contextlib.suppress(*TRACKER_ERRORS):
        states, launch = job_states(lease.client), lease.key.partition("/")[0]
        for key, value in lease.client.leases(lease.topic).items():
            other = json.loads(value)
            if (
                key != lease.key
                and key.startswith(launch)
                and other["ranks"]
                and states.get(other["job"]) == "elastic"
            ):
                return other["job"]
    return None
