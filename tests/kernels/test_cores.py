"""Each rank's share of the cores."""

import os

import pytest

from numbacoll.system import cores


@pytest.fixture
def host(tmp_path, monkeypatch):
    """16 cores, in the cgroup `/job/step`. It gives a function that writes the cgroups' files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_cgroups_of", lambda process: "1:cpu,cpuacct:/job/step\n0::/job/step\n")
    monkeypatch.setattr(cores, "_quota", cores._quota.__wrapped__)
    monkeypatch.setattr(cores, "_share_in_world", None)
    monkeypatch.setattr(cores, "allowed", lambda: 16)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    return write


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "150000 100000"}, 2),
        ({"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        (
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"},
            3,
        ),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_a_quota_anywhere_above_the_process_counts(host, monkeypatch, files, expected):
    host(files)
    assert cores.threads() == expected and cores.thread_settings(2)["NUMBACOLL_NUM_THREADS"] == str(
        expected // 2
    )
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")
    assert cores.threads() == max(1, expected // 4)


@pytest.mark.parametrize(
    ("affinities", "quota", "expected"),
    [([range(12)] * 3, "max", 4), ([range(6), range(6, 16)], "max", 6), ([range(16)] * 2, "6", 3)],
)
def test_ranks_divide_the_cores_that_they_share(host, monkeypatch, affinities, quota, expected):
    host({"cpu.max": f"{quota} 1"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinities[pid]))
    cores.share_with(range(len(affinities)))
    assert cores.threads() == expected


def test_init_finds_the_share_whatever_started_the_ranks(start_ranks):
    assert start_ranks(lambda comm: cores.threads(), 2).results() == [max(1, cores.available() // 2)] * 2
