"""Works out the Ray resources of one worker, and the settings of each of its hosts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...common.config.engine import DEFAULT_MEM_FRACTION
from ...common.config.lora import format_lora_entry
from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import Address
from ...common.protocol.registration import WorkerRole
from ..up.placement import worker_settings
from ..up.settings import UpSettings

_NODES_SHOWN = 6


@dataclass(frozen=True)
class Node:
    """A Ray node, with its total and its free resources by name."""

    ip: str
    total: dict[str, float]
    free: dict[str, float]


@dataclass(frozen=True)
class Placement:
    """The node and the GPUs that Ray has given to one host of a worker."""

    ip: str
    gpu_ids: list[str]
    node_cpus: float
    free_port: int
    version: str


@dataclass(frozen=True)
class WorkerResources:
    """The placement group of one worker. Both roles need the same, so a group can pass between roles."""

    bundle: dict[str, float]
    hosts: int  # Each host is one bundle, on a separate node.

    def __str__(self) -> str:
        where = "one node" if self.hosts == 1 else f"each of {self.hosts} nodes"
        return f"{' and '.join(f'{amount:g} {name}' for name, amount in self.bundle.items())} on {where}"

    def num_fitting(self, per_node: Sequence[dict[str, float]]) -> int:
        """Returns how many workers fit on nodes that have these resources."""
        bundles = [
            min(int(available.get(name, 0) // amount) for name, amount in self.bundle.items())
            for available in per_node
        ]
        count = sum(bundles) // self.hosts
        while sum(min(each, count) for each in bundles) < count * self.hosts:
            count -= 1
        return count

    def shortage(self, count: int, nodes: Sequence[Node]) -> str | None:
        """Explains why `count` more workers do not fit on these nodes, or returns None if they do."""
        free = [node.free for node in nodes]
        if self.num_fitting(free) >= count:
            return None
        short = [
            name
            for name, n in self.bundle.items()
            if WorkerResources({name: n}, self.hosts).num_fitting(free) < count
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


def worker_resources(settings: UpSettings, nodes: Sequence[Node]) -> WorkerResources:
    """Returns the resources that the flags ask for: by default one CPU and one GPU for each rank.

    It raises `SetupError` if Ray could choose a node that `--allowed-peers` excludes.
    """
    engine = settings.engine
    ranks = engine.ranks_per_host * settings.dp_size
    bundle: dict[str, float] = {"CPU": engine.cpu_threads or ranks}
    if engine.device == "cuda" or (engine.device == "auto" and any(node.total.get("GPU") for node in nodes)):
        bundle = {"GPU": ranks if engine.gpu_id_step else 1} | bundle
    for node in nodes:
        if WorkerResources(bundle, 1).num_fitting([node.total]):
            _check_allowed(settings, node.ip)
    return WorkerResources(bundle, engine.nnodes)


def settings_for_hosts(
    settings: UpSettings, resources: WorkerResources, role: WorkerRole, placements: Sequence[Placement]
) -> list[WorkerSettings]:
    """Returns the settings for each host of one worker, once Ray has placed them."""
    cpus, rendezvous = resources.bundle["CPU"], Address(placements[0].ip, placements[0].free_port)
    draft, store = settings.engine.speculative_draft_model_path, settings.hicache.hicache_storage_path
    if store and settings.hicache.hicache_storage_backend != "redis":
        store = os.path.abspath(os.path.expanduser(store))  # The folder need not exist yet.
    # The nodes may lack this file. They need it only for Redis, since a worker of `up` dials no https URL.
    ca_certs = settings.ssl_ca_certs if store and store.lower().startswith("rediss://") else None
    adapters = tuple(
        format_lora_entry(name, _absolute_if_local(at)) for name, at in settings.engine.adapter_paths.items()
    )
    hosts = []
    for rank, placement in enumerate(placements):
        _check_allowed(settings, placement.ip)
        engine = replace(
            settings.engine,
            device="cuda",
            model_path=_absolute_if_local(settings.engine.model_path),
            speculative_draft_model_path=draft and _absolute_if_local(draft),
            lora_paths=adapters,
            node_rank=rank,
            dist_init_addr=rendezvous if resources.hosts > 1 else None,
        )
        if "GPU" not in resources.bundle:  # A CPU worker's share of memory equals its share of CPUs.
            share = (engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) * cpus / placement.node_cpus
            engine = replace(
                engine, device="cpu", cpu_threads=int(cpus), mem_fraction_static=max(share, 0.001)
            )
        path = settings.engine.model_path  # Clients use the path as it was given, as the model's name.
        template, tokenizer = settings.api.chat_template, settings.tokenizer_path
        hosts.append(
            replace(
                worker_settings(settings, role, placement.ip, engine),
                served_model_name=settings.served_model_name or (path if path != engine.model_path else None),
                tokenizer_path=tokenizer and _absolute_if_local(tokenizer),
                api=replace(settings.api, chat_template=template and _absolute_if_local(template)),
                # The router exports the traces, so the nodes do not need the tracing packages.
                telemetry=replace(settings.telemetry, enable_trace=False, otlp_traces_endpoint=None),
                # Only the router uses a shared response store, so the nodes need no access to it.
                response_store=replace(
                    settings.response_store, response_store_url=None, response_store_password=None
                ),
                hicache=replace(settings.hicache, hicache_storage_path=store),
                ssl_ca_certs=ca_certs and _absolute_if_local(ca_certs),
            )
        )
    return hosts


def _check_allowed(settings: UpSettings, ip: str) -> None:
    if reason := settings.allowed_peers.refusal(ip):
        raise SetupError(f"workers on Ray are dialled at their node's address, but {reason}; add it there")


def _absolute_if_local(name: str) -> str:
    """Makes a local path absolute, because each node has its own working directory. A hub id is unchanged."""
    return os.path.abspath(name) if os.path.exists(name) else name
