"""The cores and memory that a process may use, under launchers and cgroups."""

import pytest

from modelkiln import resources


@pytest.mark.parametrize(
    ("variables", "usable", "expected"),
    [
        ({}, 128, 128),
        ({"LOCAL_WORLD_SIZE": "8"}, 128, 16),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 32, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 16, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "8", "LOCAL_WORLD_SIZE": "8"}, 16, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 128, 32),
        ({"LOCAL_WORLD_SIZE": "8"}, 2, 1),
        ({"LOCAL_WORLD_SIZE": "0", "MPI_LOCALNRANKS": "many"}, 4, 4),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(variables, usable, expected, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr(resources, "cpu_count", lambda: usable)
    assert resources.rank_cpu_count() == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "1000000",
                "job/memory.stat": "anon 300000\nfile 600000\nshmem 100000",
                "job/cpu.max": "50000 100000",
                "job/step/memory.max": "max",
                "job/step/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/outside/the/container\n2:cpu,cpuacct:/\n0::/",
            {
                "memory/memory.limit_in_bytes": "1000000",
                "memory/memory.stat": "total_rss 400000\ntotal_cache 500000",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_every_enclosing_cgroup_count(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    assert (resources.cpu_count(), resources.memory_bytes(), resources.free_memory_bytes()) == (1, 1_000_000, 600_000)
