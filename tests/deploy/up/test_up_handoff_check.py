"""`up` chooses a transport that works, and is ready only after a real hand-off."""

import os
from types import SimpleNamespace

import pytest
import torch

from support.servers.clusters import STRICT, free_port
from support.servers.processes import get_json, read_metric, start, status_of, wait_until
from twostroke.common.errors import SetupError
from twostroke.deploy.cli.main import parse
from twostroke.deploy.doctor.checks import Host, check_host
from twostroke.deploy.process import gpu_probe
from twostroke.deploy.process.parent import Gpu
from twostroke.deploy.up.placement import GIB, plan_workers

# Runs first in every process of a cluster. Engines lose every write over the backend that is named in
# BROKEN_BACKEND. `up` prefers that backend, as it prefers cuda-ipc on GPUs that claim to have peer access.
BROKEN_TRANSPORT = """
import os, sys
import import_shortcuts

broken = os.environ["BROKEN_BACKEND"]
if "up" in sys.orig_argv:
    from twostroke.deploy.up import placement

    placement._choose_backend = lambda settings, *_: settings.disaggregation_transfer_backend or broken
elif "twostroke.deploy.worker.main" in sys.orig_argv:
    from twostroke.transfer.transports import tcp
    from twostroke.transfer.transports.rdma import writer

    def refuse(*_):
        raise OSError("this path is broken")

    if broken == "tcp":
        tcp.connect_to_listener = refuse
    else:
        writer.RdmaWriter.write = lambda *_: True  # it reports success, and moves nothing
"""


def planned_backend(monkeypatch, flags, count, *, linked=(), addresses=None, has_handles=True):
    """Probes a made-up machine on which only the `linked` groups of GPUs have peer access."""
    for target, name, value in [
        (gpu_probe, "require_working_cuda", lambda: True),
        (gpu_probe, "missing_kernels", lambda _: None),
        (gpu_probe, "pci_address", (addresses or [f"0000:0{n}:00.0" for n in range(count)]).__getitem__),
        (gpu_probe, "_allocations_have_ipc_handles", lambda _: has_handles),
        (torch, "version", SimpleNamespace(cuda="13.0")),
        (torch.cuda, "device_count", lambda: count),
        (torch.cuda, "get_device_name", str),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=8, minor=9)),
        (torch.cuda, "mem_get_info", lambda _: (24 * GIB, 24 * GIB)),
        (torch.cuda, "can_device_access_peer", lambda *pair: any({*pair} <= group for group in linked)),
    ]:
        monkeypatch.setattr(target, name, value)
    settings = parse(f"up --model m {flags}".split())[1]
    workers = plan_workers(settings, "::1", gpu_probe.find_gpus(None).gpus, 8)
    (backend,) = {worker.disaggregation_transfer_backend for worker in workers.values()}
    return backend


@pytest.mark.parametrize(
    ("flags", "count", "machine", "backend"),
    [
        ("", 2, {}, "tcp"),
        ("", 2, {"linked": [{0, 1}]}, "cuda-ipc"),
        ("", 3, {"linked": [{0, 1}]}, "cuda-ipc"),  # the third GPU is not used
        ("--decode 2", 3, {"linked": [{0, 1}]}, "tcp"),
        ("--base-gpu-id 1", 2, {}, "cuda-ipc"),  # both workers share one GPU
        ("--tp-size 2", 4, {"linked": [{0, 1}, {2, 3}]}, "tcp"),
        ("--tp-size 2", 4, {"linked": [{0, 1, 2, 3}]}, "cuda-ipc"),
        ("--dp-size 2", 2, {}, "tcp"),  # either prefill replica may write to either decode replica
        ("", 2, {"linked": [{0, 1}], "addresses": ["0000:01:00.0"] * 2}, "tcp"),  # two MIG instances
        ("", 1, {"has_handles": False}, "tcp"),
    ],
)
def test_cuda_ipc_is_chosen_only_where_it_can_work(monkeypatch, flags, count, machine, backend):
    assert planned_backend(monkeypatch, flags, count, **machine) == backend


def test_naming_cuda_ipc_without_peer_access_is_an_error(monkeypatch):
    with pytest.raises(SetupError, match="GPU 0 has no peer access to GPU 1; leave the flag out, or use tcp"):
        planned_backend(monkeypatch, "--disaggregation-transfer-backend cuda-ipc", 2)


@pytest.fixture
def break_backend(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_TRANSPORT)
    return lambda name: {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}", "BROKEN_BACKEND": name}


@pytest.mark.slow
def test_up_is_never_ready_with_a_named_transport_that_fails(long_model, break_backend):
    flags = "--disaggregation-transfer-backend", "tcp", "--port", (port := free_port())
    with start("up", *long_model, *flags, env=break_backend("tcp")) as up:
        statuses = set()

        def has_ended_or_is_ready():
            statuses.add(status_of(f"http://127.0.0.1:{port}/readiness"))
            return up.process.poll() is not None or 200 in statuses

        wait_until(has_ended_or_is_ready, 240)
        assert 200 not in statuses and up.wait_exit() == 1 and "Serving" not in up.log
        last_line = up.log.splitlines()[-1]
        assert last_line.startswith("twostroke up: error: a test hand-off over tcp from the prefill worker")
        assert "this path is broken" in last_line


@pytest.mark.system
def test_up_falls_back_to_tcp_and_its_test_hand_off_changes_no_metric(long_model, break_backend):
    with start("up", *long_model, *STRICT, env=break_backend("mooncake")) as up:
        urls = [worker["url"] for worker in get_json(f"{up.url}/workers")["workers"]]
        assert "a test hand-off over mooncake" in up.log and "damaged" in up.log
        for url in urls:
            assert get_json(f"{url}/server_info")["disaggregation_transfer_backend"] == "tcp"
            for name in ("kv_transfer_bytes", "prompt_tokens_computed", "generation_tokens"):
                assert read_metric(url, f"twostroke_{name}_total") == 0
            assert read_metric(url, "twostroke_stage_seconds_count") == 0
        status, answer = up.post("/v1/completions", {"prompt": [0] * 40, "max_tokens": 2})
        assert status == 200 and answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert read_metric(urls[1], "twostroke_kv_transfer_bytes_total") > 0


def test_doctor_says_which_gpus_cuda_ipc_cannot_reach():
    findings = check_host(Host([Gpu("a card", GIB, GIB, unreachable_by_ipc=(1, 2))], [], "tcp"))
    assert any("cuda-ipc cannot reach GPU 1, 2" in finding.text for finding in findings)


@pytest.mark.gpu
@pytest.mark.parametrize(("allocator", "backend"), [("", "cuda-ipc"), ("expandable_segments:True", "tcp")])
def test_up_on_a_real_gpu_passes_its_test_at_the_first_try(long_model, allocator, backend):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "CUDA_VISIBLE_DEVICES": "0"}
    with start("up", *long_model, "--device", "cuda", "--prefill", 1, *STRICT, env=environment) as up:
        assert up.post("/v1/completions", {"prompt": [1] * 40, "max_tokens": 2})[0] == 200
        assert f"of memory, {backend}, pid" in up.log and "a test hand-off" not in up.log
