"""How much RAM a process may use under the limits of its cgroups."""

from types import SimpleNamespace

import psutil
import pytest

from twostroke.common.cgroups import host_memory

GIB = 2**30


@pytest.mark.parametrize(
    ("cgroup", "files", "free_gib", "total_gib"),
    [
        ("", {}, 500, 900),
        ("0::/", {"memory.max": "max", "memory.stat": f"anon {GIB}"}, 500, 900),
        ("0::/", {"memory.max": 64 * GIB, "memory.stat": f"anon {40 * GIB}\nfile {20 * GIB}"}, 24, 64),
        ("0::/a/b", {"a/memory.max": 64 * GIB, "a/memory.stat": f"anon {70 * GIB}"}, 0, 64),
        (
            "4:memory:/job\n2:cpu:/",
            {
                "memory/job/memory.limit_in_bytes": 800 * GIB,
                "memory/job/memory.stat": f"rss 1\ntotal_rss {400 * GIB}",
            },
            400,
            800,
        ),
    ],
)
def test_every_enclosing_cgroup_caps_the_ram(cgroup, files, free_gib, total_gib, tmp_path, monkeypatch):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB, total=900 * GIB)
    )
    contents = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    assert host_memory(tmp_path) == (free_gib * GIB, total_gib * GIB)
