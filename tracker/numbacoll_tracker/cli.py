"""The `numbacoll-tracker` daemon."""

import logging
import os
import resource
import signal

import click

from .protocol import MAX_WORLD
from .service import Tracker


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", default=0, type=click.IntRange(0, 65535), help="Port; any free one by default.")
@click.option("--world-size", type=click.IntRange(1, MAX_WORLD), help="For workers that give none.")
@click.option("--advertise", metavar="HOST", help="Host that workers dial, if it is not --host.")
def main(host: str, port: int, world_size: int | None, advertise: str | None) -> None:
    """Hand out ranks to any number of jobs, until SIGTERM or Ctrl-C.

    The token is read from NUMBACOLL_TOKEN. Beyond loopback one is required.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))  # one for each worker
    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        token = os.environ.get("NUMBACOLL_TOKEN", "")
        tracker = Tracker(host, port, world_size, advertise=advertise, token=token)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot listen on {host}: {error}") from error
    with tracker:
        print(f"listening on {tracker.address}", flush=True)
        received = signal.sigwait(stops)
    logging.getLogger("numbacoll_tracker").info("stopped by %s", signal.Signals(received).name)
