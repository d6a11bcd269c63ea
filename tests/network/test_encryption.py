"""What crosses between hosts cannot be read or changed on the way."""

import os
import socket
import ssl
import subprocess
import sys
import threading

import numpy as np
import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker, handshake, protocol, tls
from numbacoll_tracker.client import Client
from numbacoll_tracker.settings import NetworkSettings
from ranks import command
from relay import Relay
from scenarios import tampering

MARK = b"a private record"


def _job(comm):
    text, other = np.frombuffer(MARK * 9000, np.uint8).copy(), (comm.rank + 1) % comm.world_size
    assert (comm.allgather(text) == text).all()
    assert (comm.sendrecv(text[:32], other, None, (comm.rank - 1) % comm.world_size) == text[:32]).all()
    assert comm.broadcast_object({"note": MARK}) == {"note": MARK}


@pytest.mark.parametrize(
    ("layout", "options", "is_readable"),
    [
        ("abc", {}, False),
        ("ab", {"encrypt": False}, True),
        ("aa", {"backend": "tcp"}, True),
        ("aa", {"backend": "tcp", "encrypt": True}, False),
    ],
)
def test_a_relay_reads_only_what_the_setting_allows(on_hosts, layout, options, is_readable):
    with Relay().installed() as relay:
        on_hosts(layout, _job, **options)
    assert sum(map(len, relay.streams)) > 9000 * len(MARK)
    assert any(MARK in stream for stream in relay.streams) == is_readable


_SNIFFER = """
import socket, sys
packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
with open(sys.argv[1], "wb", 0) as file:
    packets.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
    print(flush=True)
    while b"the end" not in (packet := packets.recv(1 << 17)):
        file.write(packet)
"""


@pytest.mark.slow
@pytest.mark.parametrize("encrypt", [None, False])
def test_a_record_of_all_packets_holds_nothing_of_the_job(make_hosts, start_ranks, tmp_path, encrypt):
    def work(comm):
        _job(comm)
        tracker = comm._membership.tracker
        tracker.store("set", "key", value=b"a stored value")
        assert tracker.get("key", 5) == b"a stored value"
        comm.barrier()
        return comm._channel.node.world

    hosts = make_hosts(2)
    _, env = hosts.tracker()
    line = [*hosts.prefix(None), sys.executable, "-c", _SNIFFER, tmp_path / "packets"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as sniffer:
        try:
            sniffer.stdout.readline()
            prefixes = [hosts.prefix(0), hosts.prefix(1)]
            world, _ = start_ranks(
                work, 2, env=env, prefixes=prefixes, encrypt=encrypt, job="a name"
            ).results()
        finally:
            end = f"import socket; socket.socket(type=2).sendto(b'the end', ('{hosts.SWITCH}', 9))"
            subprocess.run([*hosts.prefix(0), sys.executable, "-c", end], check=True)
    packets = (tmp_path / "packets").read_bytes()
    assert len(packets) > 18000 * len(MARK) and env["NUMBACOLL_TOKEN"].encode() not in packets
    assert {secret in packets for secret in (MARK, b"a stored value", b"a name", world)} == {encrypt is False}


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_changed_bytes_give_no_wrong_value_and_an_error_names_the_link(seed):
    injected, problem = tampering.play(seed, timeout=4)
    assert injected and not problem, problem


def test_keys_are_renewed_while_both_directions_are_busy(on_hosts, monkeypatch):
    def work(comm):
        rng, other = np.random.default_rng(0), 1 - comm.rank
        for _ in range(40):
            x = rng.integers(99, size=(rng.choice([1, 1900, 2100, 70_000]), 2))[:, :: rng.integers(1, 3)]
            posted = comm.irecv(np.empty_like(x), other)
            sender = threading.Thread(target=lambda x=x: comm.isend(x + comm.rank, other).wait())
            sender.start()
            assert (comm.allreduce(x.copy()) == 2 * x).all() and (posted.wait() == x + other).all()
            sender.join()
        return min(
            layer.records_left for *_, layer in comm._dispatcher.connections.fabric.connector._open.values()
        )

    monkeypatch.setattr(tls, "RECORDS_FOR_A_KEY", 3)
    assert all(-9 < left <= 3 for left in on_hosts("ab", work))


def test_a_job_on_one_host_loads_none_of_it(script):
    job = script("nc.init(backend='tcp').allreduce(1)\nprint([m for m in sys.modules if 'tls' in m])")
    assert sorted(command("run", "-n", 2, job).stdout.splitlines()) == ["[0] []", "[1] []"]


def test_a_wrong_token_is_named_with_encryption_too():
    with Tracker() as tracker, pytest.raises(nc.RendezvousError, match=f"{tracker.address}: wrong token"):
        nc.init(tracker.address, token="another", world_size=1, encrypt=True)


def test_ranks_that_differ_in_encrypt_are_all_refused():
    def join(encrypt):
        with pytest.raises(
            nc.RendezvousError, match=r"differ in encrypt: .*pid.*NUMBACOLL_ENCRYPT"
        ) as caught:
            nc.init(**tracker.worker_args(), encrypt=encrypt)
        errors.append(caught)

    with Tracker(world_size=2) as tracker:
        errors, thread = [], threading.Thread(target=join, args=(False,))
        thread.start()
        join(None)
        thread.join()
    assert len(errors) == 2


def test_a_missing_library_names_the_host_and_the_remedy(monkeypatch):
    monkeypatch.setattr(tls, "LIBRARY", "libssl.so.none")
    monkeypatch.setattr(tls, "library", tls.library.__wrapped__)
    with Tracker(world_size=1) as tracker, pytest.raises(nc.RendezvousError) as caught:
        nc.init(**tracker.worker_args(), encrypt=True)
    assert f"host {socket.gethostname()} cannot encrypt" in str(caught.value) and "OpenSSL 3" in str(
        caught.value
    )


def test_a_relay_cannot_turn_encryption_off():
    challenger = handshake.Challenger()
    response = handshake.Responder(b"token", "tracker", challenger.challenge, encrypts=True).response
    with pytest.raises(handshake.WrongKey):
        challenger.verify(b"token", "tracker", response | {"tls": None})
    responder = handshake.Responder(b"token", "tracker", challenger.challenge, encrypts=True)
    with pytest.raises(protocol.ProtocolError):
        responder.verify(challenger.verify(b"token", "tracker", responder.response) | {"tls": None})


def test_another_worker_of_the_world_cannot_pass_for_the_one_that_is_dialled():
    challenger = handshake.Challenger()
    response = handshake.Responder(b"key", "worker", challenger.challenge, True, b"rank 1").response
    with pytest.raises(handshake.WrongKey):
        challenger.verify(b"key", "worker", response, b"rank 2")


def test_a_listener_with_a_certificate_and_no_key_is_refused(tmp_path):
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out certificate".split()  # noqa: SIM905
    subprocess.run(["openssl", *options], cwd=tmp_path, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
        tmp_path / "certificate", tmp_path / "key"
    )
    incoming, outgoing, dialler = ssl.MemoryBIO(), ssl.MemoryBIO(), tls.Session(os.urandom(32), dials=True)
    incoming.write(dialler.greet())
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(incoming, outgoing, server_side=True).do_handshake()
    with pytest.raises(protocol.Damaged, match="certificate verify failed"):
        dialler.accept(outgoing.read())


def test_a_large_value_passes_through_an_encrypted_store():
    from numbacoll_tracker.membership import Member

    with Tracker() as tracker:
        client = Client(tracker.address, tracker.worker_args()["token"], 5, NetworkSettings(encrypt=True))
        client.join(Member("", 0, "", "", 0), 5, "store", job="a", world_size=1)
        client.store("set", "key", value=(value := os.urandom(1 << 20)))
        assert client.get("key", 5) == value
        client.close()


def test_a_library_that_cannot_encrypt_is_refused_if_all_must_be(on_hosts):
    with pytest.raises(nc.Error, match="'gloo' cannot encrypt"):
        on_hosts("ab", _job, backend="gloo", encrypt=True)


@pytest.mark.parametrize(
    ("options", "variables", "kind", "text"),
    [
        ({"encrypt": "0"}, {}, TypeError, "encrypt must be True, False or None"),
        ({}, {"NUMBACOLL_ENCRYPT": "maybe"}, ValueError, "NUMBACOLL_ENCRYPT must be"),
        ({"silence": 0}, {}, ValueError, "silence must be from 2"),
        ({"silence": float("nan")}, {}, ValueError, "silence must be from 2"),
        ({}, {"NUMBACOLL_SILENCE": "30s"}, ValueError, "NUMBACOLL_SILENCE must be"),
    ],
)
def test_bad_settings_are_named(monkeypatch, options, variables, kind, text):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=text):
        nc.init(**options)


@pytest.mark.parametrize("call", ["allreduce", "sendrecv"])
def test_the_last_bytes_that_a_proxy_swallows_are_missed_long_before_the_timeout(on_hosts, call):
    def work(comm):
        x, other = np.ones(1234), 1 - comm.rank
        joined.wait(60)  # or the relay may take the end of the joining along with the array
        with pytest.raises(nc.RankFailedError, match=r"link between .* dropped") as caught:
            comm.allreduce(x) if call == "allreduce" else comm.sendrecv(x, other, None, other)
        return list(caught.value.ranks)

    joined = threading.Barrier(2)
    with Relay(lambda data: data * (len(data) < 5000)).installed():
        assert on_hosts("ab", work, silence=2, timeout=600) == [[0, 1]] * 2
