"""How a worker divides its devices among its DP replicas."""

import pytest

from twostroke.deploy.cli.main import parse
from twostroke.deploy.server.replicas import plan_replicas


@pytest.mark.parametrize(
    ("flags", "on_gpus", "name", "values"),
    [
        ("", True, "device", ["cuda"] * 3),
        ("", False, "device", ["cpu"] * 3),
        ("", True, "base_gpu_id", [0, 1, 2]),
        ("--base-gpu-id 1 --tp 2 --gpu-id-step 2", True, "base_gpu_id", [1, 5, 9]),
        ("--base-gpu-id 1 --tp 2 --gpu-id-step 0", True, "base_gpu_id", [1, 1, 1]),
        ("--tp 2 --pp 3", True, "base_gpu_id", [0, 6, 12]),
        ("", False, "cpu_threads", [3, 3, 2]),
        ("--cpu-threads 6", False, "cpu_threads", [2, 2, 2]),
        ("--cpu-threads 1", False, "cpu_threads", [1, 1, 1]),
        ("", False, "mem_fraction_static", [0.5 / 3] * 3),
        ("--mem-fraction-static 0.75", False, "mem_fraction_static", [0.25] * 3),
        ("--max-total-tokens 4096", False, "mem_fraction_static", [None] * 3),
        ("--mem-fraction-static 0.75", True, "mem_fraction_static", [0.75] * 3),
        ("--gpu-id-step 0", True, "mem_fraction_static", [0.88 / 3] * 3),
    ],
)
def test_replicas_divide_the_workers_devices(flags, on_gpus, name, values):
    replicas = plan_replicas(parse(f"serve --model m --dp-size 3 {flags}".split())[1], on_gpus, 8)
    assert [getattr(replica.engine, name) for replica in replicas] == values
    assert {replica.dp_size for replica in replicas} == {1}
