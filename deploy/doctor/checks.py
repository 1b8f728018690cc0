"""Checks two running workers with real hand-offs, which it sends them as a router would."""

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
from ...transfer.transports.availability import BackendStatus
from ...transfer.transports.rdma import nics
from ..process.parent import Gpu
from .handoff_check import EngineConnection, connect_engines, hand_off, with_advice
from .settings import DoctorSettings

_CAP_IPC_LOCK = 14
_DMA_BUF_KERNEL = (5, 12)
_ANSWER_TIMEOUT_S = 5.0
_CHECKED_PAGES = 8


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]  # a note limits what is possible here, and breaks nothing
    subject: str
    text: str  # unless all is well, it says what to do


@dataclass(frozen=True)
class Host:
    gpus: Sequence[Gpu]
    backends: Sequence[BackendStatus]
    default_backend: str
    root: Path = nics.ROOT
    gpu_problem: str | None = None  # why torch cannot use the GPUs that are present


def check_host(host: Host) -> Iterator[Finding]:
    has_rdma = bool(nics.usable_nics(host.root))
    yield from _gpus(host)
    yield from _nics(host.root)
    for backend, problem, rdma in host.backends:
        usable = ("usable, over RDMA" if rdma else "usable") + (
            "; the default" if backend == host.default_backend else ""
        )
        yield Finding("note" if problem else "ok", backend, problem or usable)
    if has_rdma and not any(each.rdma for each in host.backends):
        yield Finding(
            "FAIL", "RDMA", "this host has a NIC, and no library to use it; install mooncake or nixl"
        )
    yield _locked_memory(host.root, has_rdma)
    yield _gpu_direct(host.root, has_rdma and bool(host.gpus))


def _gpus(host: Host) -> Iterator[Finding]:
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


def _nics(root: Path) -> Iterator[Finding]:
    found = nics.list_nics(root)
    if not found:
        yield Finding(
            "note", "RDMA NICs", "none in /sys/class/infiniband; between hosts, pages move over TCP"
        )
    for nic in found:
        if nic.problem is None:
            yield Finding("ok", nic.name, f"{nic.link_layer}, {nic.gbit_per_s:g} Gbit/s, port {nic.port}")
        else:  # a spare port is common, and no fault
            yield Finding("note" if nics.usable_nics(root) else "FAIL", nic.name, nic.problem)


def _locked_memory(root: Path, needed: bool) -> Finding:
    subject = "Locked memory"
    limit = _find(root / "proc/self/limits", r"Max locked memory\s+(\d+)")
    if limit is None:
        return Finding("ok", subject, "unlimited")
    if int(_find(root / "proc/self/status", r"CapEff:\s+(\w+)") or "0", 16) >> _CAP_IPC_LOCK & 1:
        return Finding("ok", subject, "unlimited for this user, who has IPC_LOCK")
    text = (
        f"limited to {int(limit) // 1024} KiB, and RDMA locks the whole KV pool; "
        "run `ulimit -l unlimited`, or give the container IPC_LOCK"
    )
    return Finding("FAIL" if needed else "note", subject, text)


def _gpu_direct(root: Path, needed: bool) -> Finding:
    subject = "GPUDirect"
    if not needed:
        return Finding("note", subject, "has no use without both a GPU and an RDMA NIC")
    if (root / "sys/module/nvidia_peermem").exists():
        return Finding("ok", subject, "through nvidia-peermem")
    kernel = _find(root / "proc/sys/kernel/osrelease", r"(\d+\.\d+)") or "0.0"
    is_open = _find(root / "proc/driver/nvidia/version", "(Open Kernel Module)")
    if is_open and tuple(map(int, kernel.split("."))) >= _DMA_BUF_KERNEL:
        return Finding("ok", subject, "through DMA-BUF")
    fix = "run `modprobe nvidia-peermem`, or use NVIDIA's open kernel modules on Linux 5.12 or later"
    return Finding("FAIL", subject, f"the NICs cannot reach GPU memory; {fix}")


def _find(path: Path, pattern: str) -> str | None:
    match = re.search(pattern, path.read_text()) if path.exists() else None
    return match[1] if match else None


class PairCheck:
    def __init__(self, settings: DoctorSettings, cluster_keys: ClusterKeys) -> None:
        self._settings = settings
        self._cluster_keys = cluster_keys
        self._prefill: EngineConnection
        self._decode: EngineConnection

    async def findings(self) -> AsyncIterator[Finding]:
        """Ends at the first failure that leaves nothing more to learn."""
        settings, subject = self._settings, "Workers"
        as_router = RouterSettings(
            prefill=settings.prefill, decode=settings.decode, ssl_ca_certs=settings.ssl_ca_certs
        )
        try:
            async with connect_engines(
                as_router, self._cluster_keys, settings.api_key, _ANSWER_TIMEOUT_S, all_replicas=False
            ) as engines:
                self._prefill, self._decode = engines
                for finding in self._descriptions():
                    yield finding
                subject = "Test pages"
                tokens = min(settings.tokens, *(engine.info.context_length - 1 for engine in engines))
                await self._hand_off(min(tokens, _CHECKED_PAGES * self._decode.info.page_size), checksum=True)
                yield Finding("ok", subject, "arrived with the right checksum")
                subject = "Speed"
                yield Finding("ok", subject, await self._measure(tokens))
        except SetupError as error:
            yield Finding("FAIL", subject, with_advice(str(error)))

    def _descriptions(self) -> Iterator[Finding]:
        prefill, decode = self._prefill.info, self._decode.info
        for role, info in (("Prefill", prefill), ("Decode", decode)):
            text = (
                f"{info.model_path} in {info.precision} on {info.device}, "
                f"{info.tp_size * info.pp_size} rank(s), "
                f"{info.disaggregation_transfer_backend} over {info.disaggregation_transfer_path}"
            )
            yield Finding("ok", role, text)
        names = prefill.served_model_name, decode.served_model_name
        if names[0] != names[1] and (prefill.is_name_explicit or decode.is_name_explicit):
            advice = "a router does not pair them, so give both the same --served-model-name"
            yield Finding("FAIL", "Names", f"{names[0]!r} on prefill, {names[1]!r} on decode; {advice}")
        if prefill.fingerprint == decode.fingerprint:
            yield Finding("ok", "Fingerprints", f"both {prefill.fingerprint}")
        else:  # the hand-off's refusal will say in what they differ
            yield Finding(
                "FAIL", "Fingerprints", f"{prefill.fingerprint} on prefill, {decode.fingerprint} on decode"
            )

    async def _measure(self, tokens: int) -> str:
        """By prefill's own counters, which leave the computing out, and take any other traffic in."""
        before = await self._prefill.stats()
        await self._hand_off(tokens, checksum=False)
        after = await self._prefill.stats()
        size = after.kv_transfer_bytes_total - before.kv_transfer_bytes_total
        seconds = after.kv_transfer_seconds_total - before.kv_transfer_seconds_total
        if not size:
            raise SetupError("no page moved, as decode had them all; raise --tokens")
        amount = f"{tokens} tokens, {size / 2**20:.1f} MiB, in {seconds * 1e3:.1f} ms"
        return f"{size / seconds / 1e9:.3g} GB/s: {amount}"

    async def _hand_off(self, tokens: int, checksum: bool) -> None:
        prompt = random.choices(range(self._decode.info.vocab_size), k=tokens)
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                await hand_off(self._prefill, self._decode, prompt, checksum=checksum)
        except TimeoutError:
            limit = f"{self._settings.timeout_s:g} s"
            raise SetupError(f"no answer within {limit}; lower --tokens, or raise --timeout-s") from None
