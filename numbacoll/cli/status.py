"""`numbacoll status`."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator

import click

from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import name_ranks, plain

from .. import errors
from ..control.status import Entry, on_this_host, through_tracker
from ..world import joining


def _of_tracker(address: str) -> list[Entry]:
    token = os.environ.get("NUMBACOLL_TOKEN", "")
    with joining.tracker_errors(address, "ask"), contextlib.closing(Client(address, token, 0)) as client:
        return [asyncio.run(through_tracker(job, client)) for job in client.status()]


def _lines_of_world(world: Entry) -> Iterator[str]:
    for entry in world["ranks"]:
        rank = "?" if entry["rank"] is None else entry["rank"]
        yield f"  rank {rank} ({entry['host']}, pid {entry['pid']}): {entry['state']}"
    for key, label in (("waiting_for", "not arrived"), ("left", "left")):
        if world[key]:
            yield f"  {label}: {name_ranks(world[key])}"


def _count(world: Entry) -> str:
    return f", {len(world['ranks'])} of {world['world_size']} ranks" if world["world_size"] else ""


def _lines_of_job(job: Entry) -> Iterator[str]:
    yield f"job {job['job']!r}: {job['state']}{_count(job)}"
    yield from _lines_of_world(job)
    for newcomer in job["newcomers"]:
        yield f"  a newcomer ({newcomer['host']}, pid {newcomer['pid']}): waiting to be let in"
    for communicator in job["communicators"]:
        yield f"  {communicator['name']}{_count(communicator)}"
        yield from (f"  {line}" for line in _lines_of_world(communicator))


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("address", metavar="[HOST:PORT]", required=False)
def status(address: str | None, as_json: bool) -> None:
    """Show your jobs on this host, or a tracker's, and for a stuck one, who has not arrived.

    A tracker's token is NUMBACOLL_TOKEN.
    """
    try:
        jobs, silent = asyncio.run(on_this_host()) if address is None else (_of_tracker(address), [])
    except (ValueError, errors.Error) as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps({"jobs": jobs, "not_answering": silent}, indent=2))
        return
    lines = [line for job in jobs for line in _lines_of_job(job)]
    lines += [f"pid {pid} is not answering: stopped, or holding the GIL" for pid in silent]
    click.echo("\n".join(map(plain, lines)) or "no jobs")
