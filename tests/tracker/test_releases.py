"""Workers and trackers of different releases. Those of 0.1.0 are played by the frames that they send."""

import contextlib

import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker, protocol, server
from numbacoll_tracker.client import Client
from ranks import wait_until


@contextlib.contextmanager
def _worker_of_the_first_release(tracker, size):
    with contextlib.closing(Client(tracker.address, tracker.worker_args()["token"], 5)) as client:
        terms = {"job": "default", "world_size": size, "rank": None, "backend": "auto", "exact": False}
        client.send({"op": "join", "member": ["old", 7, "old", "127.0.0.1", 1], **terms})
        yield lambda: client._receive(30)


@pytest.fixture(params=["present tracker", "tracker of 0.1.0"])
def tracker(request, monkeypatch):
    def without_release(message):
        return {name: value for name, value in message.items() if name != "release"}

    if "0.1.0" in request.param:
        send, join = server.Session.send, server.Session._on_join
        monkeypatch.setattr(server.Session, "send", lambda s, reply: send(s, without_release(reply)))
        monkeypatch.setattr(server.Session, "_on_join", lambda s, asked: join(s, without_release(asked)))
    with Tracker() as tracker:
        yield tracker


def test_workers_of_the_first_release_get_their_places(tracker):
    with (
        _worker_of_the_first_release(tracker, 2) as first,
        _worker_of_the_first_release(tracker, 2) as second,
    ):
        assert sorted([first()["rank"], second()["rank"]]) == [0, 1]
    assert protocol.VERSION == 1


def test_a_mixed_world_is_refused_with_both_releases_named(tracker):
    with _worker_of_the_first_release(tracker, 2) as reply:
        wait_until(lambda: tracker._registry.forming)
        with pytest.raises(nc.RendezvousError) as refusal:
            nc.init(**tracker.worker_args(), world_size=2)
        for text in (str(refusal.value), reply()["error"]):
            assert "0.1.0" in text and nc.__version__ in text and "old, pid 7" in text


def test_present_workers_join_through_either_tracker(tracker):
    with nc.init(**tracker.worker_args(), world_size=1) as comm:
        assert comm.allreduce(3) == 3
