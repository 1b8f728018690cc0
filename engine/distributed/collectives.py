"""Creates a worker's process groups, and the all-reduce and all-gather of tensor parallelism.

The groups use NCCL on GPUs and gloo on the CPU. The loader calls `connect_ranks` before it reads any weights.
"""

import ctypes
import ipaddress
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.nn import functional

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import RankPosition, Ranks
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT, listen
from .pipeline import Pipeline

# This can be long, because the ranks' control connection notices a dead rank much sooner.
_TIMEOUT = timedelta(hours=1)
# Newer releases of torch have renamed these two, and warn of their earlier names. A gloo group has neither.
_all_gather_single: Any = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter_single: Any = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


def _all_to_all_single(
    received: Tensor,
    sent: Tensor,
    receive_counts: list[int] | None,
    send_counts: list[int] | None,
    group: Any,
    async_op: bool = False,
) -> Any:
    """Calls torch's function of this name, which in torch 2.13 cannot take a group from `_gloo_group`."""
    if sent.is_cuda or hasattr(group, "all_to_all_single"):
        return distributed.all_to_all_single(received, sent, receive_counts, send_counts, group, async_op)
    work = group.alltoall_base(received, sent, receive_counts or [], send_counts or [])
    return work if async_op else work.wait()


class InFlight:
    """Collectives that run in the background: on NCCL's own stream, or on gloo's thread.

    A method of `Collectives` that is given one only starts its collective. The result may be read after
    `wait`, and until then this object keeps the tensors from being freed.
    """

    def __init__(self) -> None:
        self._started: list[tuple[Any, object]] = []

    def add(self, work: Any, tensors: object) -> None:
        self._started.append((work, tensors))

    def wait(self) -> None:
        """Waits for all of them. On a GPU only the current stream waits, so a CUDA graph can hold this."""
        for work, _ in self._started:
            work.wait()
        self._started.clear()


class Collectives:
    """The collectives among the tensor-parallel ranks of one pipeline stage. A lone rank has no `group`."""

    def __init__(self, group: Any = None) -> None:
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.is_alone = group is None
        self._group = group

    def all_reduce(self, part: Tensor) -> Tensor:
        """Sums over the ranks in place, and returns the tensor. Every rank gets the same bits."""
        if self._group:
            distributed.all_reduce(part, group=self._group)
        return part

    def all_reduce_max(self, part: Tensor) -> Tensor:
        """Takes the elementwise maximum over the ranks in place, and returns the tensor."""
        if self._group:
            distributed.all_reduce(part, distributed.ReduceOp.MAX, group=self._group)
        return part

    def all_gather(self, part: Tensor) -> list[Tensor]:
        """Returns every rank's tensor, in the order of the ranks."""
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part, group=self._group)
        return parts

    def all_gather_rows(self, part: Tensor, in_flight: InFlight | None = None) -> Tensor:
        """Maps each rank's [rows, width] to [ranks * rows, width], in the order of the ranks."""
        whole = part.new_empty(self.size * len(part), part.shape[1])
        if part.is_cuda:
            self._launch(_all_gather_single, in_flight, whole, part)
        else:
            distributed.all_gather(list(whole.chunk(self.size)), part, group=self._group)
        return whole

    def reduce_scatter_rows(self, whole: Tensor, in_flight: InFlight | None = None) -> Tensor:
        """Sums [ranks * rows, width] over the ranks, and returns this rank's rows. `whole` is used up."""
        if not whole.is_cuda:
            return self.all_reduce(whole).chunk(self.size)[self.rank]
        part = whole.new_empty(len(whole) // self.size, whole.shape[1])
        self._launch(_reduce_scatter_single, in_flight, part, whole)
        return part

    def exchange_counts(
        self, send_counts: Tensor, in_flight: InFlight | None = None
    ) -> tuple[list[int], list[int]]:
        """Sends each rank one number, and returns the sent and the received ones. It waits for the device."""
        receive_counts = torch.empty_like(send_counts)
        self._launch(_all_to_all_single, in_flight, receive_counts, send_counts, None, None)
        if in_flight:
            in_flight.wait()
        sent, received = torch.stack((send_counts, receive_counts)).tolist()
        return sent, received

    def all_to_all_rows(
        self,
        rows: Tensor,
        send_counts: list[int],
        receive_counts: list[int],
        in_flight: InFlight | None = None,
    ) -> Tensor:
        """Sends each rank in turn its count of `rows`, and returns the received rows in the ranks' order."""
        received = rows.new_empty(sum(receive_counts), rows.shape[1])
        self._launch(_all_to_all_single, in_flight, received, rows, receive_counts, send_counts)
        return received

    def _launch(self, collective: Callable[..., Any], in_flight: InFlight | None, *arguments: object) -> None:
        if in_flight is None:
            collective(*arguments, group=self._group)
        else:
            in_flight.add(collective(*arguments, group=self._group, async_op=True), arguments)


class InvariantCollectives(Collectives):
    """The collectives of deterministic mode, whose all-reduce adds the values in the order of the ranks.

    The order of NCCL and of gloo depends on the size of the tensor and on a value's place in it, and so on
    the batch. Here they only move bytes: each rank receives one shard from every rank, sums it, and shares
    the sum. That sends as much as a ring all-reduce does.
    """

    def all_reduce(self, part: Tensor) -> Tensor:
        if self.size <= 2 or not part.is_floating_point():  # such sums are the same in any order
            return super().all_reduce(part)
        flat, padding = part.reshape(-1), -part.numel() % self.size
        shards = functional.pad(flat, (0, padding)) if padding else flat
        received = torch.empty_like(shards).view(self.size, -1)
        distributed.all_to_all(list(received), list(shards.view_as(received)), group=self._group)
        total = received[0].float() + received[1]
        for shard in received[2:]:
            total += shard
        distributed.all_gather(list(received), total.to(part.dtype), group=self._group)
        return part.copy_(received.view(-1)[: part.numel()].view_as(part))


class ProcessGroups(NamedTuple):
    """One rank's connections to the other ranks of its worker. The defaults are those of a lone rank."""

    tensor_parallel: Collectives = Collectives()
    pipeline: Pipeline | None = None
    experts: Collectives | None = None  # among all ranks of a worker with DP attention


def connect_ranks(
    settings: EngineSettings, ranks: Ranks, place: RankPosition, device: torch.device
) -> ProcessGroups:
    """Creates this rank's process groups and proves that they work. All of the worker's `ranks` call it."""
    if ranks.size == 1:
        return ProcessGroups()
    on_gpu = device.type == "cuda"
    try:
        store = _open_store(ranks)
        if on_gpu:
            whole = _nccl_group(ranks, store, device, shares_gpu=settings.gpu_id_step == 0)
        else:
            whole = _gloo_group(ranks, store, ranks.size)
        if place.ranks == ranks.size:
            stage = whole
        elif place.ranks == 1:
            stage = None
        elif on_gpu:
            stage, _ = distributed.new_subgroups(place.ranks, timeout=_TIMEOUT)  # type: ignore[no-untyped-call]
        else:
            stage = _gloo_group(ranks, PrefixStore(f"group {ranks.rank // place.ranks}", store), place.ranks)
        collectives = (InvariantCollectives if settings.enable_deterministic_inference else Collectives)(
            stage
        )
        pipeline = Pipeline(place, whole) if place.stages > 1 else None
        groups = ProcessGroups(
            collectives, pipeline, Collectives(whole) if settings.attn_dp_size > 1 else None
        )
        _open_connections(groups, device, settings.moe_a2a_backend != "none")
    except RuntimeError as error:
        raise SetupError(_describe_failure(error, settings, ranks, on_gpu)) from None
    return groups


def _open_connections(groups: ProcessGroups, device: torch.device, has_all_to_all: bool) -> None:
    """Runs each kind of exchange once, because NCCL connects two ranks only when they first exchange data.

    A pipeline whose first exchange is a large step of the warm-up never becomes ready. Connecting here also
    shows a failure before the weights load, and allocates NCCL's buffers before the KV cache is sized.
    """
    (collectives, pipeline, experts), probe = groups, torch.zeros(1, device=device)
    if experts:
        experts.reduce_scatter_rows(experts.all_gather_rows(probe[None]))
    if experts and has_all_to_all:
        experts.exchange_counts(probe.new_zeros(experts.size, dtype=torch.int64))
    if not collectives.is_alone:
        collectives.all_gather(collectives.all_reduce(probe))
    if pipeline:
        if not pipeline.is_first:
            pipeline.recv_hidden_states(probe)
        if not pipeline.is_last:
            pipeline.send_hidden_states(probe)
        pipeline.broadcast_from_last_stage(probe)
    if probe.is_cuda:
        torch.cuda.synchronize()


def _describe_failure(error: RuntimeError, settings: EngineSettings, ranks: Ranks, on_gpu: bool) -> str:
    """Returns the error message for ranks that could not connect.

    It keeps every line of torch's message but its C++ backtrace, since the cause is often in the last.
    """
    parts = [str(error).partition("Exception raised from")[0]]
    if on_gpu:
        if (last_error := _last_nccl_error()) not in parts[0]:
            parts.append(f"NCCL's last error: {last_error}")
        parts.append("set NCCL_DEBUG=INFO for NCCL's own log")
    if settings.nnodes > 1:
        parts.append("the hosts of one worker must reach each other on every TCP port")
    details = "; ".join(" ".join(part.split()).rstrip(".") for part in parts)
    return f"rank {ranks.rank} at {ranks.host} cannot start {'NCCL' if on_gpu else 'gloo'}: {details}"


def _last_nccl_error() -> str:
    """Returns NCCL's own description of its last error.

    The NCCL back end of torch 2.16 reports only an error's class, such as "invalid usage".
    """
    try:
        get_last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
    except OSError:  # this build of torch has NCCL linked in
        return ""
    get_last_error.restype = ctypes.c_char_p
    return str(get_last_error(None).decode(errors="replace").strip())


def _open_store(ranks: Ranks) -> Store:
    """Opens the ranks' TCPStore. It is given a bound socket, or it would listen on every interface."""
    listener = listen(ranks.host, ANY_PORT, "--dist-init-addr") if ranks.rank == 0 else None
    port = ranks.gather(listener.getsockname()[1] if listener else 0, int)[0]
    return TCPStore(
        ranks.rank0_host,
        port,
        ranks.size,
        is_master=listener is not None,
        timeout=timedelta(minutes=1),
        master_listen_fd=listener.detach() if listener else None,
    )


def _gloo_group(ranks: Ranks, store: Store, size: int) -> Any:
    """Creates a group of `size` consecutive ranks. It sets the address, or gloo would use the host name."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=ranks.host)], _TIMEOUT
    return gloo(store, ranks.rank % size, size, options)


def _nccl_group(ranks: Ranks, store: Store, gpu: torch.device, shares_gpu: bool) -> Any:
    if shares_gpu:
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts, which then talk over sockets.
        os.environ["NCCL_HOSTID"] = f"twostroke-rank-{ranks.rank}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    ip = ipaddress.ip_address(ranks.host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == str(ip) for each in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ip.version == 6 else "AF_INET")
    distributed.init_process_group(
        "nccl", store=store, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT, device_id=gpu
    )
    return distributed.group.WORLD
