"""The cores and memory that a process may use, under launchers and cgroups."""

from types import SimpleNamespace

import pytest

from modelkiln import cgroups, resources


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


def mount(root, point, options=""):
    kind = f"cgroup cgroup rw,{options}" if options else "cgroup2 cgroup2 rw,nsdelegate"
    return f"30 20 0:30 {root} TOP/{point} rw,relatime shared:4 - {kind}\n"


def lay_out(top, monkeypatch, membership, mounts, files):
    proc = {"proc/cgroup": membership, "proc/mountinfo": mounts.replace("TOP", str(top))}
    for name, text in (files | proc).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_PROC", top / "proc")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))


def v2(folder, limit="memory.max"):
    files = {"memory.max": "max", "memory.high": "max", limit: "1000000", "cpu.max": "150000 100000"}
    files["memory.stat"] = "anon 300000\nfile 600000\nshmem 100000"
    return {f"{folder}/{name}": text for name, text in files.items()}


def v1(memory, cpu, limit=1000000):
    stat = "shmem 100000\ntotal_rss 300000\ntotal_shmem 100000\ntotal_cache 500000\nhierarchical_memory_limit 1000000"
    return {
        f"{memory}/memory.limit_in_bytes": str(limit),
        f"{memory}/memory.stat": stat,
        f"{cpu}/cpu.cfs_quota_us": "200000",
        f"{cpu}/cpu.cfs_period_us": "100000",
    }


def v1_mounts(root):
    return mount("/", "unified") + mount(root, "memory", "memory") + mount(root, "cpu,cpuacct", "cpu,cpuacct")


LAYOUTS = {
    "slurm": ("0::/job/step", mount("/", "fs"), v2("fs/job") | {"fs/job/step/cpu.max": "max 100000"}),
    "memory.high": ("0::/a.slice/b.service", mount("/", "fs"), v2("fs/a.slice", "memory.high")),
    "namespace": ("0::/", mount("/", "fs"), v2("fs")),
    "mounted from above the namespace": ("0::/", mount("/../..", "fs"), v2("fs")),
    "mounted elsewhere": ("0::/a:b", mount("/", r"my\040fs"), v2("my fs/a:b")),
    "v1": ("4:memory:/job/0\n2:cpu,cpuacct:/job/0\n0::/", v1_mounts("/"), v1("memory/job", "cpu,cpuacct/job")),
    "v1 within a container": (
        "4:memory:/docker/1/unit\n2:cpu,cpuacct:/docker/1/unit",
        v1_mounts("/docker/1"),
        v1("memory/unit", "cpu,cpuacct/unit"),
    ),
    "v1 with a hidden parent": (
        "4:memory:/a/1\n2:cpu,cpuacct:/a/1",
        v1_mounts("/a/1"),
        v1("memory", "cpu,cpuacct", 2**62),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limits_of_every_enclosing_cgroup_count(layout, tmp_path, monkeypatch):
    lay_out(tmp_path, monkeypatch, *LAYOUTS[layout])
    assert (resources.cpu_count(), resources.memory_bytes(), resources.free_memory_bytes()) == (2, 1_000_000, 600_000)


@pytest.mark.parametrize(("membership", "mounts"), [("0::/../sibling", mount("/", "fs")), ("", "")])
def test_those_of_other_cgroups_do_not(membership, mounts, tmp_path, monkeypatch):
    lay_out(tmp_path, monkeypatch, membership, mounts, v2("fs"))
    assert resources.cpu_count() == 64
    assert resources.memory_bytes() > 1_000_000
