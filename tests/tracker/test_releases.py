"""Workers of different releases, or with different bytes on the wire, refuse each other."""

import concurrent.futures

import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker, client, release
from ranks import wait_until


@pytest.mark.parametrize("other", ["0.2.0", f"{nc.__version__}, data format {release.DATA_FORMAT + 1}"])
def test_a_mixed_world_is_refused_with_both_releases_named(monkeypatch, other):
    with Tracker(world_size=2) as tracker, concurrent.futures.ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(client, "RELEASE", other)
            first = pool.submit(nc.init, **tracker.worker_args())
            wait_until(lambda: tracker._registry.forming)
        with pytest.raises(nc.RendezvousError) as refusal:
            nc.init(**tracker.worker_args())
        for error in (refusal.value, first.exception()):
            assert repr(other) in str(error) and repr(release.RELEASE) in str(error)
