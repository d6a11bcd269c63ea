"""The tracker over real sockets."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import namespaces
import numbacoll as nc
from numbacoll_tracker import Tracker, protocol, server, sockets
from numbacoll_tracker.client import Client
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import HEADER, MAGIC, Refused
from ranks import wait_until


@pytest.fixture
def tracker():
    with Tracker(token="secret") as tracker:
        yield tracker


def _joined(address, token="secret", job="job", size=1):
    client = Client(address, token, 5)
    client.join(Member("host", 1, "", "", 0), 30, job=job, world_size=size, backend="auto", exact=False)
    return client


def _answer(tracker, data):
    """All that the tracker says before it hangs up."""
    reply = b""
    with socket.create_connection(sockets.parse_address(tracker.address), 20) as sock:
        sock.sendall(data)
        with contextlib.suppress(ConnectionResetError):
            while part := sock.recv(4096):
                reply += part
    return reply


def test_strangers_are_dropped_and_the_job_goes_on(tracker, monkeypatch):
    monkeypatch.setattr(server, "GREETING_SECONDS", 1)
    with contextlib.closing(_joined(tracker.address)) as client:
        assert b"does not speak" in _answer(tracker, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"malformed" in _answer(tracker, HEADER.pack(MAGIC, 2, 2) + b"\xc1\xc1")
        assert b"past the limit of 4096" in _answer(tracker, HEADER.pack(MAGIC, 2, 2**32 - 1))
        assert b"version 99 cannot talk to protocol version 2" in _answer(tracker, HEADER.pack(MAGIC, 99, 0))
        assert b"nonce" in _answer(tracker, b"")
        assert client.store("add", "n", amount=2) == 2


@contextlib.contextmanager
def _impostor(*frames):
    """A listener that answers from a script. It gives its address, and what it heard."""
    heard = []

    def serve():
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            for frame in frames:
                peer.sendall(frame)
                heard.append(peer.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heard
        thread.join()


def test_a_worker_is_told_both_protocol_versions():
    with (
        _impostor(HEADER.pack(MAGIC, 7, 0)) as (address, _),
        pytest.raises(nc.RendezvousError, match=r"version 7 .* version 2"),
    ):
        nc.init(address, world_size=1)


def test_the_tracker_must_prove_the_token_and_never_hears_it():
    frames = protocol.encode({"nonce": bytes(16)}), protocol.encode({"proof": bytes(32)})
    with _impostor(*frames) as (address, heard), pytest.raises(nc.RendezvousError, match="could not prove"):
        nc.init(address, world_size=1, token="top-secret")
    assert b"proof" in heard[0] and b"top-secret" not in b"".join(heard)


def test_too_many_strangers_are_refused_at_once(tracker):
    with contextlib.closing(_joined(tracker.address)) as client, contextlib.ExitStack() as idle:
        tracker._registry.max_unauthenticated = 5
        for _ in range(5):
            idle.enter_context(socket.create_connection(sockets.parse_address(tracker.address))).recv(1)
        assert b"limit of 5 unauthenticated" in _answer(tracker, b"")
        assert client.store("count", "") == 0
    _joined(tracker.address).close()


def test_requests_past_the_limits_are_refused(tracker):
    with pytest.raises(Refused, match="from 1 to 65536"):
        _joined(tracker.address, size=65_537)
    with pytest.raises(Refused, match="256 characters"):
        _joined(tracker.address, job="j" * 257)
    with contextlib.closing(_joined(tracker.address)) as client:
        client.store("set", "k", value=bytes(1 << 20))
        with pytest.raises(Refused, match="limit of 1048576"):
            client.store("append", "k", value=b"1")
        with pytest.raises(Refused, match="limit of 1024"):
            client.get("k" * 1025, 1)
        assert len(client.get("k", 1)) == 1 << 20


def test_each_world_has_its_own_store(tracker):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: _joined(tracker.address, size=2), range(2))
        outsider = _joined(tracker.address)
        waiting = pool.submit(first.get, "key", 30)
        second.store("set", "key", value=b"value")
        assert waiting.result() == b"value"
    with pytest.raises(Refused, match="no worker set key 'key'"):
        outsider.get("key", 0.05)
    assert [first.store("compare_set", "key", expected=e, value=b"new") for e in (b"x", b"value")] == [
        b"value",
        b"new",
    ]
    with pytest.raises(TimeoutError, match="job 'job' is running"):
        tracker.wait(0.05)
    for client in (first, second, outsider):
        client.close()
    tracker.wait(30)


def test_a_lease_is_its_holders_until_the_connection_ends(tracker):
    first, second = (Client(tracker.address, "secret", 5) for _ in range(2))
    assert (
        first.lease("job", "a", b"1") and first.lease("job", "a", b"2") and not second.lease("job", "a", b"")
    )
    assert (second.leases("job"), second.leases("other")) == ({"a": b"2"}, {})
    first.close()
    wait_until(lambda: second.lease("job", "a", b"3"))
    with pytest.raises(Refused, match="a connection may hold"):
        for key in range(10_000):
            second.lease("job", str(key), b"")
    second.close()


def _daemon(*options, **env):
    line = [sys.executable, "-m", "numbacoll_tracker", *options]
    return subprocess.run(line, env=os.environ | env, capture_output=True, text=True, timeout=60)


def test_a_taken_port_and_a_missing_token_are_named(tracker, make_hosts):
    port = tracker.address.split(":")[1]
    assert f"port {port} on 127.0.0.1 is already in use" in _daemon("--port", port).stderr
    with pytest.raises(OSError, match="already in use"):
        Tracker(port=int(port))
    line = [*make_hosts(1).prefix(0), sys.executable, "-m", "numbacoll_tracker", "--host", "0.0.0.0"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "needs a token" in result.stderr


def test_the_daemon_logs_plain_text_and_stops_cleanly():
    process, env = namespaces.start_tracker("--world-size", "1", log=subprocess.PIPE)
    with nc.init(env["NUMBACOLL_TRACKER"], token=env["NUMBACOLL_TOKEN"], job="a\nERROR \x1b[2J%s"):
        process.send_signal(signal.SIGTERM)
        log = process.communicate(timeout=30)[1]
    assert process.returncode == 0 and "stopped by SIGTERM" in log
    assert r"job 'a\nERROR \x1b[2J%s' started" in log and "Traceback" not in log


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_jobs(daemon):
    process, env = daemon
    address, token, used = env["NUMBACOLL_TRACKER"], env["NUMBACOLL_TOKEN"], []
    for number in range(10_000):
        if number % 2:
            client = _joined(address, token, f"finished {number}")
            client.store("set", "key", value=bytes(1000))
        else:
            client = Client(address, token, 5)
            client.send(
                {
                    "op": "join",
                    "release": "any",
                    "member": ["h", 1, "", "", 0],
                    "job": f"abandoned {number}",
                    "world_size": 2,
                    "backend": "",
                    "exact": False,
                }
            )
        client.close()
        if number in (1000, 9999):
            used.append(psutil.Process(process.pid).memory_info().rss)
    assert used[1] - used[0] < 1 << 20
    with contextlib.closing(Client(address, token, 5)) as client:
        wait_until(lambda: client.status() == [])
