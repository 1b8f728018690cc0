"""The GPU probe of `up`, on a mocked machine."""

import json
from types import SimpleNamespace

import pytest
import torch

from twostroke.deploy.cli.main import parse
from twostroke.deploy.process import gpu_probe
from twostroke.deploy.up.placement import GIB, pdmux_candidate_gpu, plan_workers


@pytest.mark.parametrize(
    ("flags", "count", "tried", "workers"),
    [
        ("", 1, [0], 1),
        ("--base-gpu-id 1", 2, [1], 1),
        ("", 2, [], 2),
        ("--prefill 1", 1, [], 2),
        ("--enable-pdmux", 1, [], 1),
    ],
)
def test_pdmux_is_probed_only_where_up_could_choose_it(flags, count, tried, workers, monkeypatch):
    settings, asked, reports = parse(f"up --model m {flags}".split())[1], [], []
    parent = SimpleNamespace(settings_json=json.dumps(pdmux_candidate_gpu(settings)), report=reports.append)
    for target, name, value in [
        (gpu_probe.sys, "argv", ["gpu_probe", "3"]),
        (gpu_probe, "Parent", lambda _: parent),
        (gpu_probe, "require_working_cuda", lambda: True),
        (gpu_probe, "missing_kernels", lambda _: None),
        (gpu_probe, "_can_map", lambda *_: True),
        (gpu_probe, "pci_address", str),
        (gpu_probe, "_supports_pdmux", lambda index: asked.append(index) or True),
        (torch.version, "cuda", "12.8"),
        (torch.cuda, "device_count", lambda: count),
        (torch.cuda, "get_device_name", str),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0)),
        (torch.cuda, "mem_get_info", lambda _: (80 * GIB, 80 * GIB)),
    ]:
        monkeypatch.setattr(target, name, value)
    gpu_probe.main()
    assert asked == tried
    assert all(gpu.has_tuned_kernels and "Gluon GEMM" in gpu.kernels for gpu in reports[0].gpus)
    assert len(plan_workers(settings, "::1", reports[0].gpus, 8)) == workers
