"""The benchmarks of starting, failing and the tracker."""

import asyncio
import contextlib
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE

import numpy as np

import namespaces
import numbacoll as nc
from environment import ROOT
from numbacoll.control.wire import Wire
from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import Responder
from numbacoll_tracker.membership import neighbours

from .report import table

_START = """
import time; began = time.perf_counter()
import numpy as np, numbacoll as nc
with nc.init() as comm:
    assert comm.allreduce(np.ones(1 << 18, np.float32))[-1] == 2
    print(time.perf_counter() - began)
"""

_README = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0]

_FAIL = """
import time, numpy as np, numbacoll as nc
comm = nc.init()
x = comm.allreduce(np.zeros(1000, np.float32))
print("ready", flush=True)
try:
    while True:
        comm.allreduce(x)
except nc.RankFailedError as error:
    print(time.monotonic(), flush=True)
    assert error.ranks == [comm.world_size - 1] or comm.rank == comm.world_size - 1
input()
rest = comm.shrink()
print(time.monotonic(), flush=True)
input()
assert rest.allreduce(1) == comm.world_size - 1
"""

_GLOO_FAIL = """
import os, time, torch, torch.distributed as dist
rank, size = int(os.environ["NUMBACOLL_RANK"]), int(os.environ["NUMBACOLL_WORLD_SIZE"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=size)
dist.all_reduce(x := torch.zeros(1000))
print("ready", flush=True)
try:
    while True:
        dist.all_reduce(x)
except RuntimeError:
    print(time.monotonic(), flush=True)
os._exit(0)  # Gloo's other ranks learn of a failure only as their own peers go
"""


def _ranks(
    program: str, env: dict[str, str], prefixes: Sequence[list[str]], stack: contextlib.ExitStack
) -> list[subprocess.Popen[str]]:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | env
    processes = []
    for rank, prefix in enumerate(prefixes):
        own = {"NUMBACOLL_RANK": str(rank), "NUMBACOLL_WORLD_SIZE": str(len(prefixes))}
        line = [*prefix, sys.executable, "-c", program]
        processes.append(
            stack.enter_context(subprocess.Popen(line, env=env | own, stdin=PIPE, stdout=PIPE, text=True))
        )
        stack.callback(processes[-1].kill)
    return processes


def _tracker(stack: contextlib.ExitStack) -> tuple[subprocess.Popen[str], dict[str, str]]:
    process, env = namespaces.start_tracker()
    stack.enter_context(process)
    stack.callback(process.kill)
    return process, env


def _extra_memory(comm: nc.Communicator) -> list[float]:
    def resident() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    x, out = (
        np.ones((comm.world_size, 16 << 20), np.float32),
        np.ones((comm.world_size, 16 << 20), np.float32),
    )
    before = resident()
    comm.allreduce(x), comm.allreduce(x[:, ::2])
    after_allreduce = resident()
    (
        comm.alltoall(x, out=out),
        comm.allgather(x[0], out=out),
        comm.reduce_scatter(x, out=out[:1]),
        comm.broadcast(x),
    )
    comm.allreduce_scaled_add(out, x)
    return [after_allreduce - before, resident() - before]


def _readme_example() -> float:
    """The whole command, from its start to its exit."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(_README, file=script, flush=True)
        began = time.perf_counter()
        line = [sys.executable, "-m", "numbacoll", "run", "-n", "2", script.name]
        subprocess.run(line, env=env, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began


def start(options: Namespace) -> None:
    times: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(options.rounds):
        with contextlib.ExitStack() as stack:
            env = _tracker(stack)[1] | {
                "NUMBACOLL_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())
            }
            for samples in times.values():
                samples.append(max(float(p.communicate()[0]) for p in _ranks(_START, env, [[], []], stack)))
    labelled = {
        f"Import, `init` and the first allreduce, {cache} cache": samples for cache, samples in times.items()
    }
    labelled["`numbacoll run` of the README's example, warm"] = [
        _readme_example() for _ in range(options.rounds + 1)
    ][1:]
    table("On two ranks", ["Case", "Seconds"], ([name, statistics.median(s)] for name, s in labelled.items()))
    # The first run of each fills the cache, since a compiler's memory is not the call's.
    used = {b: [nc.spawn(_extra_memory, 4, backend=b) for _ in range(2)][1] for b in ("shm", "tcp")}
    rows = ([backend, *map(max, zip(*ranks))] for backend, ranks in used.items())
    table(
        "Growth of a rank's resident memory in MiB, with four ranks and 256 MiB arrays",
        ["Back end", "allreduce", "Six calls"],
        rows,
    )


def _latest(processes: list[subprocess.Popen[str]]) -> float:
    return max(float(process.stdout.readline()) for process in processes if process.stdout)


def _go_on(processes: list[subprocess.Popen[str]]) -> None:
    for process in processes:
        print(file=process.stdin, flush=True)


def _failure(size: int, silent: bool = False, gloo: bool = False) -> list[float]:
    """In ms: from the fault until the last survivor has its error; and then, from one start, to shrink."""
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(namespaces.Hosts(3)) if silent else None
        env = (hosts.tracker() if hosts else _tracker(stack))[1]
        env["STORE"] = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        prefixes = [hosts.prefix(h) for h in (0, 0, 1, 2)] if hosts else [[]] * size
        *survivors, victim = _ranks(_GLOO_FAIL if gloo else _FAIL, env, prefixes, stack)
        for process in (*survivors, victim):
            assert process.stdout and process.stdout.readline() == "ready\n"
        time.sleep(0.5)
        began = time.monotonic()
        hosts.cut(2) if hosts else victim.send_signal(signal.SIGKILL)
        figures = [1000 * (_latest(survivors) - began)]
        if not gloo:
            began = time.monotonic()
            _go_on(survivors)
            figures.append(1000 * (_latest(survivors) - began))
            _go_on(survivors)
        assert not any(process.wait() for process in survivors)
        return figures


def failures(options: Namespace) -> None:
    def medians(rounds: int, size: int, **how: bool) -> list[float]:
        samples = [_failure(size, **how) for _ in range(min(rounds, options.rounds))]
        return list(map(statistics.median, zip(*samples)))

    rows = [
        [f"One of {size} ranks is killed", *medians(9, size), medians(3, size, gloo=True)[0]]
        for size in (3, 8)
    ]
    rows.append(["One of 128 ranks is killed", *medians(3, 128), ""])
    if not (reason := namespaces.unavailable()):
        rows.append(["One of 3 hosts falls silent", *medians(2, 4, silent=True), ""])
    columns = ["Until the last survivor names it", "`shrink()`, until it has returned on all"]
    table("Milliseconds", ["Fault", *columns, "Until Gloo's last survivor raises"], rows)
    if reason:
        print(f"No silent host: {reason}")


async def _join_all(env: dict[str, str], count: int, pid: int) -> list[float]:
    """Simulated workers: each makes the real handshake and join, and checks its place."""
    address, token = sockets.parse_address(env["NUMBACOLL_TRACKER"]), env["NUMBACOLL_TOKEN"].encode()
    wires: list[Wire] = []
    greeting = asyncio.Semaphore(500)  # or this one process would be too slow to answer the tracker in time

    async def join(number: int) -> tuple[int, int]:
        async with greeting:
            wires.append(wire := Wire(sockets.socket.socket()))
            await asyncio.get_running_loop().sock_connect(wire.sock, address)
            heard = [await wire.receive()]
            responder = Responder(token, "tracker", heard[0], encrypts=True)
            await wire.send(responder.response | {"silence": 10.0})
            heard.append(await wire.receive())
            responder.verify(heard[1])
            wire.session = responder.session
        member = [f"node{number // 8}", number, f"machine{number // 8}", "127.0.0.1", 1, []]
        await wire.send(
            {
                "op": "join",
                "release": "any",
                "member": member,
                "job": "j",
                "world_size": count,
                "backend": "auto",
                "exact": False,
            }
        )
        heard.append(place := await wire.receive())
        assert [rank for rank, _ in place["neighbours"]] == neighbours(number, count)
        return place["rank"], sum(len(protocol.encode(message)) for message in heard)

    def resident() -> int:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()

    before, began = resident(), time.perf_counter()
    ranks, sent = zip(*await asyncio.gather(*map(join, range(count))))
    figures = [time.perf_counter() - began, (resident() - before) / 2**20, sum(sent) / 2**20]
    assert ranks == tuple(range(count))
    for wire in wires:
        wire.close()
    return figures


def tracker(options: Namespace) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    for count in (1000, 3000, 10_000):
        samples = []
        for _ in range(min(options.rounds, 3)):
            with contextlib.ExitStack() as stack:
                process, env = _tracker(stack)
                samples.append(asyncio.run(_join_all(env, count, process.pid)))
        rows.append([f"{count:,}", *map(statistics.median, zip(*samples))])
    table(
        "One tracker joining simulated workers",
        ["Workers", "Seconds", "Memory growth, MiB", "Sent, MiB"],
        rows,
    )
