"""`numbacoll status`."""

import asyncio
import contextlib
import json
import os
from typing import Any

import click

from numbacoll_tracker.client import Client
from numbacoll_tracker.handshake import world_key
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, name_ranks, plain

from .. import errors
from ..control import stall_diagnosis
from ..world import joining


def _state(doing: stall_diagnosis.Activity | None) -> str:
    if doing is None:
        return "not answering: stopped, holding the GIL, or cut off"
    if doing.failure:
        return f"failed: {doing.failure}"
    if doing.call:
        return (
            f"waiting: {doing.call}"
            if doing.needs is not None
            else f"waiting in #{doing.entered}: {doing.call}"
        )
    return f"running, after {max(doing.entered, 0)} collectives"


def _describe(job: Message, tracker_host: str, token: str) -> dict[str, Any]:
    """The tracker knows who joined. What they are doing, only the ranks themselves know."""
    members = [(worker, Member.parse(worker["member"])) for worker in job["workers"]]
    answers: dict[Any, dict[int, stall_diagnosis.Activity | None]] = {}
    for world in {worker["world"] for worker, _ in members if "world" in worker}:
        listening = {
            w["rank"]: (m.address or tracker_host, m.port)
            for w, m in members
            if w["world"] == world and m.port
        }
        answers[world] = asyncio.run(stall_diagnosis.survey(listening, world_key(token, world)))
    ranks = []
    awaited: set[int] = set()
    for worker, member in members:
        rank, heard = worker["rank"], answers.get(worker.get("world"), {})
        doing = heard.get(rank)
        if doing and doing.call and not doing.failure and (doing.needs is not None or not awaited):
            awaited.update(stall_diagnosis.culprits(heard, rank))
        state = (
            _state(doing) if rank in heard else "waiting to join" if job["state"] == "forming" else "joined"
        )
        activity = {"collectives": doing and doing.entered, "call": doing and doing.call}
        ranks.append({"rank": rank, "host": member.hostname, "pid": member.pid, "state": state, **activity})
    given = {entry["rank"] for entry in ranks}
    absent = sorted(set(range(job["world_size"])) - given) if None not in given else []
    return {
        "job": job["job"],
        "state": job["state"],
        "world_size": job["world_size"],
        "ranks": sorted(ranks, key=lambda entry: entry["rank"] or 0),
        "waiting_for": absent if job["state"] == "forming" else sorted(awaited),
        "left": [] if job["state"] == "forming" else absent,
    }


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("address", metavar="HOST:PORT")
def status(address: str, as_json: bool) -> None:
    """Show a tracker's jobs, and for a stuck one, who has not arrived. The token is NUMBACOLL_TOKEN."""
    token = os.environ.get("NUMBACOLL_TOKEN", "")
    try:
        with joining.tracker_errors(address, "ask"), contextlib.closing(Client(address, token, 0)) as client:
            jobs = [_describe(job, client.tracker_host, token) for job in client.status()]
    except (ValueError, errors.Error) as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps({"jobs": jobs}, indent=2))
        return
    for job in jobs:
        click.echo(f"job {job['job']!r}: {job['state']}, {len(job['ranks'])} of {job['world_size']} ranks")
        for entry in job["ranks"]:
            rank = "?" if entry["rank"] is None else entry["rank"]
            click.echo(plain(f"  rank {rank} ({entry['host']}, pid {entry['pid']}): {entry['state']}"))
        for key, label in (("waiting_for", "not arrived"), ("left", "left")):
            if job[key]:
                click.echo(f"  {label}: {name_ranks(job[key])}")
    if not jobs:
        click.echo("no jobs")
