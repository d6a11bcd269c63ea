"""Fixtures. `run_ranks` comes from the package's own plug-in."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading

import pytest

import namespaces
from numbacoll.control import host
from numbacoll.jit.functions import compiled
from numbacoll.launch import processes
from numbacoll.transport.tcp import records  # noqa: F401
from ranks import Ranks
from workers import Workers


@pytest.fixture(autouse=True)
def no_inherited_world(monkeypatch):
    for name in ("TRACKER", "TOKEN", "RANK", "WORLD_SIZE", "JOB", "NUM_THREADS", "TRACE", "SILENCE"):
        monkeypatch.delenv(f"NUMBACOLL_{name}", raising=False)


@pytest.fixture(scope="session", autouse=True)
def compiled_functions():
    """So that no test with a short timeout spends it on compiling. Workers start at different ends."""
    worker = os.environ.get("PYTEST_XDIST_WORKER", "0")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("numbacoll.")]
    found = {thing.name: thing for m in modules for thing in vars(m).values() if isinstance(thing, compiled)}
    return {name: found[name].load() for name in sorted(found, reverse=worker[-1] in "13579")}


@pytest.fixture
def on_hosts(run_ranks, monkeypatch):
    """`on_hosts("aab", fn)`: thread ranks that take each letter for a host, with TCP between them."""

    def run(layout, fn, *args, **options):
        monkeypatch.setattr(host, "identity", lambda: layout[int(threading.current_thread().name.split()[1])])
        return run_ranks(fn, len(layout), *args, threads=True, **options)

    return run


@pytest.fixture
def start_ranks(request):
    """Process ranks that go on when one of them dies."""
    processes.send_by_value(request.module)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Ranks(*args, **options))


@pytest.fixture
def make_hosts():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(namespaces.Hosts(count))


@pytest.fixture
def sshd(make_hosts, tmp_path):
    """Give two hosts with a real sshd each, and the command that logs in to them, given `-i tmp_path/key`."""
    if not (program := shutil.which("sshd", path="/usr/sbin")):
        pytest.skip("OpenSSH's server is not installed")
    hosts = make_hosts(2)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    settings = [f"AuthorizedKeysFile={tmp_path}/key.pub", "StrictModes=no", "PidFile=none", "UsePAM=no"]
    line = [program, "-De", "-f", "/dev/null", "-h", tmp_path / "key", *(f"-o{text}" for text in settings)]
    private_run = ["sh", "-c", 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"', "sh"]
    with contextlib.ExitStack() as stack:
        for number in range(2):
            server = subprocess.Popen([*hosts.prefix(number), *private_run, *line], stderr=subprocess.PIPE)
            stack.enter_context(server)
            stack.callback(server.kill)
            assert b"listening" in server.stderr.readline()
        login = (
            f"ssh -F none -oStrictHostKeyChecking=no -oUserKnownHostsFile={tmp_path}/known -oLogLevel=error"
        )
        yield hosts, login


@pytest.fixture
def daemon():
    """The tracker daemon's process, and its workers' environment."""
    process, env = namespaces.start_tracker()
    yield process, env
    process.kill()
    process.communicate()


@pytest.fixture
def workers(request, tmp_path, daemon):
    processes.send_by_value(request.module)
    with contextlib.closing(Workers(tmp_path, daemon[1])) as started:
        yield started


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).write_text(
            "import os, sys, time\nimport numpy as np\nimport numbacoll as nc\n" + text
        )
        return os.fspath(tmp_path / name)

    return write
