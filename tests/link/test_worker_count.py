"""How many workers run when the settings do not say."""

import pytest

from proxy.config import Settings
from proxy.policy.workers import default_workers
from proxy.runtime.cpus import usable_cpus


def engines(count):
    return {"backends": [f"engine-{number}:8000" for number in range(count)]}


@pytest.mark.parametrize(
    ("settings", "cpus", "expected"),
    [
        (engines(2), 64, 1),
        (engines(5), 64, 3),
        (engines(40), 64, 8),
        (engines(40), 7, 3),
        (engines(40), 0.5, 1),
        ({"backends": ["dns+engines:8000"]}, 64, 8),
        ({"kubernetes": {"selector": "app=vllm"}}, 8, 4),
    ],
)
def test_the_default_follows_the_backends_and_the_cpus(settings, cpus, expected):
    assert default_workers(Settings(**settings), cpus) == expected


def test_a_sidecar_has_one(tmp_path):
    sidecar = Settings(**engines(1), sidecar={"dir": tmp_path}).sidecar
    assert default_workers(Settings(**engines(8)).model_copy(update={"sidecar": sidecar}), 64) == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
    ],
)
def test_a_quota_lowers_the_usable_cpus(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected
