"""Registering the back end, and meeting through a store."""

import concurrent.futures
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import numbacoll as nc
from numbacoll.pytorch import rendezvous
from numbacoll.pytorch.core import GroupCore
from numbacoll.pytorch.failures import Identity
from numbacoll.pytorch.group import Group


def _meet(store, ranks, size=2, seconds=20):
    """Threads, since only a process group's making is tested. It gives each one's sum or error."""

    def one(rank):
        threading.current_thread().name = str(rank)
        group = Group(GroupCore.of_own_world(store, Identity("0", list(range(size)), rank), seconds), store)
        try:
            return group.allreduce([torch.ones(1)]).result()[0].item()
        finally:
            group.shutdown()

    with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
        return [future.exception() or future.result() for future in [pool.submit(one, r) for r in ranks]]


def test_importing_torch_loads_nothing_of_ours_and_changes_no_other_group():
    program = """
import sys, torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), dist.Backend.NUMBACOLL, [m for m in sys.modules if m.startswith("numba")])
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "gloo numbacoll ['numbacoll_torch']", result.stderr


def test_an_unknown_library_to_stand_for_is_refused(monkeypatch):
    monkeypatch.setenv("NUMBACOLL_AS", "gloo,nccl")
    with pytest.raises(ValueError, match="NUMBACOLL_AS may name gloo and mpi4py, but not 'nccl'"):
        dist.init_process_group("numbacoll", store=dist.HashStore(), rank=0, world_size=1)
    assert not dist.is_initialized()


def test_a_store_serves_again_after_meetings_that_failed_or_ended_and_leaves_no_thread():
    store, before = dist.HashStore(), threading.active_count()
    for rank in (0, 1, 2):
        (error,) = _meet(store, [rank], 3, seconds=0.2)
        assert isinstance(error, nc.RendezvousError) and isinstance(error, RuntimeError)
        assert rank or "ranks 1-2 had not joined" in str(error)
    for _ in range(2):
        assert _meet(store, [2, 1, 0], 3) == [3, 3, 3]
    assert "rank 0 had not joined" in str(_meet(store, [1], 3, seconds=0.2)[0])
    assert threading.active_count() == before


def test_the_token_is_not_in_the_store_and_must_be_the_same(monkeypatch):
    monkeypatch.setenv("NUMBACOLL_TOKEN", "a secret")
    assert _meet(store := dist.HashStore(), [0, 1]) == [2, 2]
    assert not any(b"a secret" in store.get(key) for key in store.list_keys())
    monkeypatch.setattr(
        rendezvous, "world_key", lambda token, world: threading.current_thread().name.encode()
    )
    assert all("ranks 0 and 1 differ in token" in str(error) for error in _meet(store, [0, 1]))


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_no_key_can_be_read_from_the_store(monkeypatch, hosts):
    tokens, real = [], rendezvous.world_key
    monkeypatch.setenv("NUMBACOLL_INTERFACE", "lo")
    monkeypatch.setattr(rendezvous.host, "identity", lambda: hosts[int(threading.current_thread().name)])
    monkeypatch.setattr(
        rendezvous, "world_key", lambda token, world: tokens.append(token) or real(token, world)
    )
    store = dist.HashStore()
    assert _meet(store, [0, 1, 2], 3) == [3, 3, 3]
    (token,), stored = set(tokens), b"".join(map(store.get, store.list_keys()))
    assert len(token) == 64 and bytes.fromhex(token) not in stored and token.encode() not in stored


def test_hosts_that_differ_in_token_are_named(monkeypatch):
    real = rendezvous.secret.through_tls
    monkeypatch.setenv("NUMBACOLL_INTERFACE", "lo")
    monkeypatch.setattr(rendezvous.host, "identity", lambda: threading.current_thread().name)
    monkeypatch.setattr(rendezvous.secret, "through_tls", lambda *a: real(*a[:5], f"of {a[1] // 2}", a[6]))
    assert all("ranks 0 and 2 differ in token" in str(e) for e in _meet(dist.HashStore(), [0, 1, 2], 3))


def test_another_user_is_not_handed_the_secret(monkeypatch):
    with rendezvous.handoff.offering(name := os.urandom(8).hex(), b"secret"):
        assert rendezvous.handoff.fetch(name, 5) == b"secret"
        is_caller = lambda: threading.current_thread() is threading.main_thread()  # noqa: E731
        monkeypatch.setattr("numbacoll.control.wire.user_of_peer", lambda _: os.geteuid() + (not is_caller()))
        assert rendezvous.handoff.fetch(name, 5) == b""


def test_ranks_of_two_releases_are_refused_with_both_named(monkeypatch):
    def hello(release, *rest):
        return [release if threading.current_thread().name == "0" else "9.9", *rest, "a later field"]

    monkeypatch.setattr(rendezvous, "_Hello", hello)
    for error in _meet(dist.HashStore(), [0, 1]):
        assert f"differ in release: '{rendezvous.RELEASE}' and '9.9'" in str(error)


def test_a_rank_that_cannot_listen_is_named_by_all(monkeypatch):
    real = rendezvous.joining.where_to_listen

    def elsewhere(*args):
        return ("192.0.2.1", range(1)) if threading.current_thread().name == "1" else real(*args)

    monkeypatch.setattr(rendezvous.joining, "where_to_listen", elsewhere)
    assert all("rank 1 cannot listen" in str(error) for error in _meet(dist.HashStore(), [0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "raise KeyError('why')"])
def test_a_script_that_does_not_destroy_its_group_ends_cleanly(make_hosts, script, ending):
    path = script(f"""
import torch, torch.distributed as dist
dist.init_process_group("numbacoll")
assert nc.init().rank == dist.get_rank()
if dist.get_rank():
    {ending or "pass"}
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().{"wait()" if ending else "then(print)"}
""")
    line = [*make_hosts(1).prefix(0), sys.executable, "-m", "numbacoll", "run", "-n", "2", path]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == bool(ending) and "terminate called" not in result.stderr, result.stderr
    assert not ending or "aborted: KeyError: 'why'" in result.stderr


@pytest.mark.slow
def test_launchers_on_two_hosts_give_pytorch_one_store(make_hosts, script):
    hosts = make_hosts(2)
    path = script("""
import torch, torch.distributed as dist
dist.init_process_group("numbacoll")
dist.all_reduce(x := torch.ones(1))
print("sum", x.item(), os.environ["LOCAL_RANK"])
""")
    _, env = hosts.tracker()
    line = [sys.executable, "-m", "numbacoll", "run", "-n", "1", "--nodes", "2", path]
    launchers = [
        subprocess.Popen([*hosts.prefix(h), *line], env=os.environ | env, stdout=subprocess.PIPE, text=True)
        for h in (0, 1)
    ]
    assert sorted(p.communicate()[0] for p in launchers) == ["[0] sum 2.0 0\n", "[1] sum 2.0 0\n"]
