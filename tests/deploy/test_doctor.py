"""The host checks of `twostroke doctor`. `tests/cluster` tests its check of a pair of workers."""

import pytest

from support.servers.processes import run
from twostroke.deploy.doctor.checks import Host, check_host
from twostroke.deploy.process.parent import Gpu
from twostroke.transfer.transports.availability import BackendStatus

GPU = Gpu("H100", 70 * 2**30, 80 * 2**30, "0000:1b:00.0", kernels="the tuned kernels")
HEALTHY = {
    "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
    "sys/class/infiniband/mlx5_0/ports/1/link_layer": "InfiniBand",
    "sys/class/infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)",
    "sys/class/infiniband_verbs/uverbs0/ibdev": "mlx5_0",
    "dev/infiniband/uverbs0": "",
    "sys/module/nvidia_peermem": "",
    "proc/self/limits": "Max locked memory         unlimited            unlimited            bytes",
    "proc/self/status": "CapEff:\t00000000a80425fb",
    "proc/sys/kernel/osrelease": "6.8.0-45-generic",
}
LIMITED = {"proc/self/limits": "Max locked memory         65536                65536                bytes"}
OPEN_DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64"}
NO_PEERMEM = {"sys/module/nvidia_peermem": None}


def report(root, changes, mooncake=None):
    for name, text in (HEALTHY | changes).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    backends = [BackendStatus("tcp", None, False), BackendStatus("mooncake", mooncake, not mooncake)]
    return {each.subject: each for each in check_host(Host([GPU], backends, "mooncake", root))}


def test_a_healthy_host_passes_every_check(tmp_path):
    assert {subject: (verdict, text) for verdict, subject, text in report(tmp_path, {}).values()} == {
        "GPU 0": ("ok", "H100, 70 of 80 GiB free, nearest to mlx5_0"),
        "GPU 0 kernels": ("ok", "a 16-bit model runs the tuned kernels"),
        "mlx5_0": ("ok", "InfiniBand, 400 Gbit/s, port 1"),
        "tcp": ("ok", "usable"),
        "mooncake": ("ok", "usable, over RDMA; the default"),
        "Locked memory": ("ok", "unlimited"),
        "GPUDirect": ("ok", "through nvidia-peermem"),
    }


@pytest.mark.parametrize(
    ("changes", "subject", "verdict", "words"),
    [
        (LIMITED, "Locked memory", "FAIL", "limited to 64 KiB"),
        (LIMITED | {"proc/self/status": "CapEff:\t0000000000004000"}, "Locked memory", "ok", "IPC_LOCK"),
        (NO_PEERMEM, "GPUDirect", "FAIL", "modprobe nvidia-peermem"),
        (NO_PEERMEM | OPEN_DRIVER, "GPUDirect", "ok", "DMA-BUF"),
        (
            NO_PEERMEM | OPEN_DRIVER | {"proc/sys/kernel/osrelease": "5.4.0"},
            "GPUDirect",
            "FAIL",
            "Linux 5.12",
        ),
        ({"dev/infiniband/uverbs0": None}, "mlx5_0", "FAIL", "give the container that folder"),
        ({"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}, "mlx5_1", "note", "check its cable"),
    ],
)
def test_each_fault_is_reported_with_its_remedy(tmp_path, changes, subject, verdict, words):
    finding = report(tmp_path, changes)[subject]
    assert finding.verdict == verdict and words in finding.text


def test_an_rdma_nic_without_a_transfer_library_fails(tmp_path):
    found = report(tmp_path, {}, mooncake="it needs the extra")
    assert (found["mooncake"].text, found["RDMA"].verdict) == ("it needs the extra", "FAIL")


@pytest.mark.system
def test_the_command_lists_this_host():
    lines = [line.split(None, 2) for line in run("doctor").stdout.splitlines()]
    verdicts = {subject: verdict for verdict, subject, _ in lines}
    assert [verdicts[backend] for backend in ("tcp", "mooncake", "nixl")] == ["ok"] * 3
    assert {"cuda-ipc", "Locked", "GPUDirect"} <= set(verdicts)


def test_a_prefill_url_without_a_decode_url_is_refused():
    result = run("doctor", "--prefill", "http://127.0.0.1:1")
    assert result.returncode == 2 and "give one --prefill and one --decode" in result.stderr
