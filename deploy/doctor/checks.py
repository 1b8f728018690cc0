"""The checks of `twostroke doctor`. Each yields findings, which `command.py` prints.

`check_host` examines this host's GPUs, RDMA NICs and transfer backends. `check_pair` examines two workers.
"""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ...common.auth.cluster_key import ClusterKeys
from ...common.config.router import RouterSettings
from ...common.errors import SetupError
from ...common.protocol.engine import EngineStats
from ...common.protocol.worker_info import WorkerInfo
from ...transfer.transports.availability import BackendStatus
from ...transfer.transports.rdma import nics
from ..process.parent import Gpu
from .handoff_check import connect_engines, hand_off, with_advice
from .settings import DoctorSettings

_CAP_IPC_LOCK = 14
_MIN_DMA_BUF_KERNEL = (5, 12)
_ANSWER_TIMEOUT_S = 5.0
_CHECKED_PAGES = 8


class Finding(NamedTuple):
    """One line of the report."""

    verdict: Literal["ok", "note", "FAIL"]  # A note describes a limitation, and is not a failure.
    subject: str
    text: str  # For a failure, this says what to do.


@dataclass(frozen=True)
class Host:
    """The probed facts about a host. `root` is where `/sys` and `/proc` are found, so tests can fake them."""

    gpus: Sequence[Gpu]
    backends: Sequence[BackendStatus]
    default_backend: str
    root: Path = nics.ROOT
    gpu_problem: str | None = None  # why torch cannot use the GPUs that are present


def check_host(host: Host) -> Iterator[Finding]:
    """Checks everything on a host that KV transfer depends on."""
    has_rdma = bool(nics.usable_nics(host.root))
    yield from _check_gpus(host)
    yield from _check_nics(host.root)
    for backend, problem, rdma in host.backends:
        usable = "usable" + ", over RDMA" * rdma + "; the default" * (backend == host.default_backend)
        yield Finding("note" if problem else "ok", backend, problem or usable)
    if has_rdma and not any(each.rdma for each in host.backends):
        yield Finding("FAIL", "RDMA", "this host has a NIC, but no library for it; install mooncake or nixl")
    yield _check_locked_memory(host.root, has_rdma)
    yield _check_gpu_direct(host.root, has_rdma and bool(host.gpus))


def _check_gpus(host: Host) -> Iterator[Finding]:
    if host.gpu_problem:
        yield Finding("FAIL", "GPUs", host.gpu_problem)
    elif not host.gpus:
        yield Finding("note", "GPUs", "no NVIDIA GPU is visible, so workers here run on the CPU")
    for number, gpu in enumerate(host.gpus):
        if gpu.problem:
            yield Finding("FAIL", f"GPU {number}", gpu.problem)
            continue
        text = f"{gpu.name}, {gpu.free_bytes / 2**30:.0f} of {gpu.total_bytes / 2**30:.0f} GiB free"
        if nearest := nics.choose_nics(None, nics.Gpu(number, gpu.pci_address), host.root):
            text += f", nearest to {', '.join(nic.name for nic in nearest)}"
        yield Finding("ok", f"GPU {number}", text)
        verdict: Literal["ok", "note"] = "ok" if gpu.has_tuned_kernels else "note"
        yield Finding(verdict, f"GPU {number} kernels", f"a 16-bit model runs {gpu.kernels}")
        if gpu.unreachable_by_ipc:
            owners = ", ".join(map(str, gpu.unreachable_by_ipc))
            text = f"cuda-ipc cannot reach GPU {owners} from here, so `up` uses tcp between such workers"
            yield Finding("note", f"GPU {number} peers", text)


def _check_nics(root: Path) -> Iterator[Finding]:
    found = nics.list_nics(root)
    if not found:
        yield Finding("note", "RDMA NICs", "none in /sys/class/infiniband; hosts exchange KV pages over TCP")
    for nic in found:
        if nic.problem is None:
            yield Finding("ok", nic.name, f"{nic.link_layer}, {nic.gbit_per_s:g} Gbit/s, port {nic.port}")
        else:  # An unused port is common, so it fails only if no NIC is usable.
            yield Finding("note" if nics.usable_nics(root) else "FAIL", nic.name, nic.problem)


def _check_locked_memory(root: Path, needed: bool) -> Finding:
    subject = "Locked memory"
    limit = _search_file(root / "proc/self/limits", r"Max locked memory\s+(\d+)")
    if limit is None:
        return Finding("ok", subject, "unlimited")
    if int(_search_file(root / "proc/self/status", r"CapEff:\s+(\w+)") or "0", 16) >> _CAP_IPC_LOCK & 1:
        return Finding("ok", subject, "unlimited for this user, who has IPC_LOCK")
    text = (
        f"limited to {int(limit) // 1024} KiB, and RDMA locks the whole KV pool; "
        "run `ulimit -l unlimited`, or give the container IPC_LOCK"
    )
    return Finding("FAIL" if needed else "note", subject, text)


def _check_gpu_direct(root: Path, needed: bool) -> Finding:
    subject = "GPUDirect"
    if not needed:
        return Finding("note", subject, "is not needed without both a GPU and an RDMA NIC")
    if (root / "sys/module/nvidia_peermem").exists():
        return Finding("ok", subject, "through nvidia-peermem")
    kernel = _search_file(root / "proc/sys/kernel/osrelease", r"(\d+\.\d+)") or "0.0"
    is_open = _search_file(root / "proc/driver/nvidia/version", "(Open Kernel Module)")
    if is_open and tuple(map(int, kernel.split("."))) >= _MIN_DMA_BUF_KERNEL:
        return Finding("ok", subject, "through DMA-BUF")
    fix = "run `modprobe nvidia-peermem`, or use NVIDIA's open kernel modules on Linux 5.12 or later"
    return Finding("FAIL", subject, f"the NICs cannot reach GPU memory; {fix}")


def _search_file(path: Path, pattern: str) -> str | None:
    """Returns the first group of the pattern's first match in the file, or None."""
    match = re.search(pattern, path.read_text()) if path.exists() else None
    return match[1] if match else None


async def check_pair(settings: DoctorSettings, keys: ClusterKeys) -> AsyncIterator[Finding]:
    """Checks two running workers with real hand-offs. Stops at a failure that makes later checks useless."""
    subject = "Workers"
    pair = RouterSettings(
        prefill=settings.prefill, decode=settings.decode, ssl_ca_certs=settings.ssl_ca_certs
    )
    connecting = connect_engines(pair, keys, settings.api_key, _ANSWER_TIMEOUT_S, all_replicas=False)
    try:
        async with connecting as (prefill, decode):
            for finding in _compare_workers(prefill.info, decode.info):
                yield finding

            async def send_prompt(length: int, *, checksum: bool) -> None:
                prompt = random.choices(range(decode.info.vocab_size), k=length)
                try:
                    async with asyncio.timeout(settings.timeout_s):
                        await hand_off(prefill, decode, prompt, checksum=checksum)
                except TimeoutError:
                    advice = "lower --tokens, or raise --timeout-s"
                    raise SetupError(f"no answer within {settings.timeout_s:g} s; {advice}") from None

            subject = "Test pages"
            tokens = min(settings.tokens, prefill.info.context_length - 1, decode.info.context_length - 1)
            await send_prompt(min(tokens, _CHECKED_PAGES * decode.info.page_size), checksum=True)
            yield Finding("ok", subject, "arrived with the right checksum")
            subject = "Speed"
            before = await prefill.stats()
            await send_prompt(tokens, checksum=False)
            yield Finding("ok", subject, _describe_bandwidth(tokens, before, await prefill.stats()))
    except SetupError as error:
        yield Finding("FAIL", subject, with_advice(str(error)))


def _compare_workers(prefill: WorkerInfo, decode: WorkerInfo) -> Iterator[Finding]:
    for role, info in (("Prefill", prefill), ("Decode", decode)):
        model = f"{info.model_path} in {info.precision} on {info.device}"
        transport = f"{info.disaggregation_transfer_backend} over {info.disaggregation_transfer_path}"
        yield Finding("ok", role, f"{model}, {info.tp_size * info.pp_size} rank(s), {transport}")
    names = prefill.served_model_name, decode.served_model_name
    if names[0] != names[1] and (prefill.is_name_explicit or decode.is_name_explicit):
        advice = "a router does not pair them, so give both the same --served-model-name"
        yield Finding("FAIL", "Names", f"{names[0]!r} on prefill, {names[1]!r} on decode; {advice}")
    if prefill.fingerprint == decode.fingerprint:
        yield Finding("ok", "Fingerprints", f"both {prefill.fingerprint}")
    else:  # The error of the test hand-off will name the fields that differ.
        text = f"{prefill.fingerprint} on prefill, {decode.fingerprint} on decode"
        yield Finding("FAIL", "Fingerprints", text)


def _describe_bandwidth(tokens: int, before: EngineStats, after: EngineStats) -> str:
    """Uses the prefill worker's counters, which exclude compute time but include any other traffic."""
    size = after.kv_transfer_bytes_total - before.kv_transfer_bytes_total
    seconds = after.kv_transfer_seconds_total - before.kv_transfer_seconds_total
    if not size:
        raise SetupError("no page moved, because the decode worker had them all cached; raise --tokens")
    amount = f"{tokens} tokens, {size / 2**20:.1f} MiB, in {seconds * 1e3:.1f} ms"
    return f"{size / seconds / 1e9:.3g} GB/s: {amount}"
