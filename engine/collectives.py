"""Sums and gathers over the ranks of a stage: NCCL where each has a GPU of its own, otherwise gloo."""

import ipaddress
import os
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ..common.address import ANY_PORT, listen
from ..common.errors import SetupError
from ..common.places import Place
from ..common.ranks import Ranks
from .pipeline import Pipeline

# A rank that has gone is noticed on the ranks' own link, much sooner.
_TIMEOUT = timedelta(hours=1)


class Collectives:
    """Without a group, those of a stage of one rank."""

    def __init__(self, group: Any = None, capturable: bool = True) -> None:
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.is_alone = group is None
        self.capturable = capturable  # in a CUDA graph
        self._group = group

    def sum(self, part: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        if self._group:
            distributed.all_reduce(part, group=self._group)
        return part

    def gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part, group=self._group)
        return parts


def connect_ranks(
    ranks: Ranks, place: Place, own_gpu: torch.device | None
) -> tuple[Collectives, Pipeline | None]:
    if ranks.size == 1:
        return Collectives(), None
    try:
        store = _open_store(ranks)
        whole = nccl_group(ranks, store, own_gpu) if own_gpu else _gloo_group(ranks, store, ranks.size)
        if place.stages == 1:
            return Collectives(whole, capturable=bool(own_gpu)), None
        pipeline = Pipeline(place, whole, through_host=not own_gpu)
        if place.ranks == 1:
            return Collectives(), pipeline
        if own_gpu:
            own, _ = distributed.new_subgroups(place.ranks, timeout=_TIMEOUT)  # type: ignore[no-untyped-call]
            return Collectives(own), pipeline
        stage = _gloo_group(ranks, PrefixStore(f"stage {place.stage}", store), place.ranks)
        return Collectives(stage, capturable=False), pipeline
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"rank {ranks.rank} at {ranks.host} cannot connect to the others: {reason}; "
            "the hosts of one worker must reach each other on every TCP port"
        ) from None


def _open_store(ranks: Ranks) -> Store:
    """Given a socket, the store does not listen on every interface."""
    listener = listen(ranks.host, ANY_PORT, "--dist-init-addr") if ranks.rank == 0 else None
    port = ranks.gather(listener.getsockname()[1] if listener else 0, int)[0]
    return TCPStore(
        ranks.first_host,
        port,
        ranks.size,
        is_master=listener is not None,
        timeout=timedelta(minutes=1),
        master_listen_fd=listener.detach() if listener else None,
    )


def _gloo_group(ranks: Ranks, store: Store, size: int) -> Any:
    """Of so many consecutive ranks. Left to itself, gloo listens where the machine's name resolves to."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=ranks.host)], _TIMEOUT
    return gloo(store, ranks.rank % size, size, options)


def nccl_group(ranks: Ranks, store: Store, gpu: torch.device) -> Any:
    ip = ipaddress.ip_address(ranks.host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == str(ip) for each in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ip.version == 6 else "AF_INET")
    distributed.init_process_group(
        "nccl", store=store, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT, device_id=gpu
    )
    return distributed.group.WORLD
