"""What a worker takes of a Ray cluster, and the settings that it runs with there."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...common.config.engine import DEFAULT_MEM_FRACTION
from ...common.config.lora import as_word
from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import Address
from ...common.protocol.registration import WorkerRole
from ..up.placement import worker_settings
from ..up.settings import UpSettings

_NODES_SHOWN = 6


@dataclass(frozen=True)
class Node:
    ip: str
    total: dict[str, float]
    free: dict[str, float]


@dataclass(frozen=True)
class Place:
    """Where Ray has put one host of a worker."""

    ip: str
    gpu_ids: list[str]
    node_cpus: float
    free_port: int
    version: str


@dataclass(frozen=True)
class Footprint:
    """The same for both roles, so that a place can pass from one to the other."""

    bundle: dict[str, float]
    hosts: int  # each is one bundle, on a node of its own

    def __str__(self) -> str:
        where = "one node" if self.hosts == 1 else f"each of {self.hosts} nodes"
        return f"{' and '.join(f'{amount:g} {name}' for name, amount in self.bundle.items())} on {where}"

    def room(self, supplies: Sequence[dict[str, float]]) -> int:
        """How many workers fit on nodes that have those supplies."""
        bundles = [
            min(int(supply.get(name, 0) // amount) for name, amount in self.bundle.items())
            for supply in supplies
        ]
        count = sum(bundles) // self.hosts
        while sum(min(each, count) for each in bundles) < count * self.hosts:
            count -= 1
        return count

    def shortage(self, count: int, nodes: Sequence[Node]) -> str | None:
        """What keeps that many more workers from being placed, if anything does."""
        free = [node.free for node in nodes]
        if self.room(free) >= count:
            return None
        short = [
            name for name, n in self.bundle.items() if Footprint({name: n}, self.hosts).room(free) < count
        ]
        lack = " and ".join(f"{name}s" for name in short) or "nodes with both free"
        shown = [
            f"{node.ip} has "
            + " and ".join(f"{node.free.get(n, 0):g} of {node.total.get(n, 0):g} {n}" for n in self.bundle)
            for node in nodes[:_NODES_SHOWN]
        ]
        more = f", and {len(nodes) - _NODES_SHOWN} more nodes" if len(nodes) > _NODES_SHOWN else ""
        return (
            f"Ray lacks {'nodes' if len(nodes) < self.hosts else lack} for {count} more worker(s), each of "
            f"which needs {self}. Free now: {', '.join(shown)}{more}"
        )


def plan_footprint(settings: UpSettings, nodes: Sequence[Node]) -> Footprint:
    """Raises if a node that Ray might choose could not be used."""
    engine = settings.engine
    ranks = engine.ranks_per_host * settings.dp_size
    bundle: dict[str, float] = {"CPU": engine.cpu_threads or ranks}
    if engine.device == "cuda" or (engine.device == "auto" and any(node.total.get("GPU") for node in nodes)):
        bundle = {"GPU": ranks if engine.gpu_id_step else 1} | bundle
    for node in nodes:
        if Footprint(bundle, 1).room([node.total]):
            _check_allowed(settings, node.ip)
    return Footprint(bundle, engine.nnodes)


def plan_hosts(
    settings: UpSettings, footprint: Footprint, role: WorkerRole, places: Sequence[Place]
) -> list[WorkerSettings]:
    """The settings for each host of one worker."""
    cpus, meeting = footprint.bundle["CPU"], Address(places[0].ip, places[0].free_port)
    draft, store = settings.engine.speculative_draft_model_path, settings.tiers.hicache_storage_path
    if store and settings.tiers.hicache_storage_backend != "redis":
        store = os.path.abspath(os.path.expanduser(store))  # which need not exist yet
    # A file of this machine, which a node needs only for Redis: a worker of `up` dials no https URL.
    ca_certs = settings.ssl_ca_certs if store and store.lower().startswith("rediss://") else None
    adapters = tuple(as_word(name, _from_anywhere(at)) for name, at in settings.engine.adapter_paths.items())
    hosts = []
    for rank, place in enumerate(places):
        _check_allowed(settings, place.ip)
        engine = replace(
            settings.engine,
            device="cuda",
            model_path=_from_anywhere(settings.engine.model_path),
            speculative_draft_model_path=draft and _from_anywhere(draft),
            lora_paths=adapters,
            node_rank=rank,
            dist_init_addr=meeting if footprint.hosts > 1 else None,
        )
        if "GPU" not in footprint.bundle:  # it has a node's memory in proportion to its CPUs
            share = (engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) * cpus / place.node_cpus
            engine = replace(
                engine, device="cpu", cpu_threads=int(cpus), mem_fraction_static=max(share, 0.001)
            )
        path = settings.engine.model_path  # clients know a relative path as it was given
        template, tokenizer = settings.api.chat_template, settings.tokenizer_path
        hosts.append(
            replace(
                worker_settings(settings, role, place.ip, engine),
                served_model_name=settings.served_model_name or (path if path != engine.model_path else None),
                tokenizer_path=tokenizer and _from_anywhere(tokenizer),
                api=replace(settings.api, chat_template=template and _from_anywhere(template)),
                # The router exports the traces, so a node needs no extra for them.
                telemetry=replace(settings.telemetry, enable_trace=False, otlp_traces_endpoint=None),
                tiers=replace(settings.tiers, hicache_storage_path=store),
                ssl_ca_certs=ca_certs and _from_anywhere(ca_certs),
            )
        )
    return hosts


def _check_allowed(settings: UpSettings, ip: str) -> None:
    if reason := settings.allowed_peers.refusal(ip):
        raise SetupError(f"workers on Ray are dialled at their node's address, but {reason}; add it there")


def _from_anywhere(name: str) -> str:
    """A node has a working folder of its own."""
    return os.path.abspath(name) if os.path.exists(name) else name
