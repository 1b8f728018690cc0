"""A worker's sides of the hand-off, put together as `handoff_wiring.py` does it."""

from functools import partial

from ...common.kv_layout import Fingerprint
from ...common.net.address import Address
from ...common.protocol.engine import Export, Import, WorkerRole
from ...decode.peer import LocalWorker
from ...engine.handoff_accounting import HandoffAccounting
from ...engine.scheduler.scheduler import Scheduler
from ...prefill.peers import DecodePeers
from ...transfer.bootstrap import Route
from ...transfer.control import ControlClient
from ...transfer.protocol import PROTOCOL_VERSIONS, Endpoint, Identity, Target, Witness
from ...transfer.rank_coordinator import RankCoordinator
from ..worker.role_switch import Added
from .model import LAYOUT, VOCAB_SIZE
from .network import Node
from .scenario import WorkerPlan
from .sides import WatchedExporter, WatchedImporter

IDENTITY = Identity(PROTOCOL_VERSIONS, "stand-in", Fingerprint("config", "weights", LAYOUT))
PORT = 1  # of every listener, since a host has one worker

_KINDS = {"prefill": Export, "decode": Import}


class SimulatedHandoff:
    def __init__(
        self,
        node: Node,
        plan: WorkerPlan,
        scheduler: Scheduler,
        shards: RankCoordinator,
        endpoints: list[Endpoint],
        dialer: ControlClient,
    ) -> None:
        self.sides: dict[type, WatchedExporter | WatchedImporter] = {}
        self._node, self._plan, self._scheduler = node, plan, scheduler
        self._shards, self._endpoints, self._dialer = shards, endpoints, dialer
        self._accounting = HandoffAccounting(
            scheduler, node.world.clock, plan.settings.disaggregation_timeout
        )
        self._add(plan.role, lambda error: None)

    def add_side(self, role: WorkerRole, done: Added) -> None:
        if role == "decode" and Import not in self.sides and self._plan.ranks > 1:  # each rank must answer
            world = self._node.world
            self._node.later(world.about(world.scenario.job_s), partial(self._add, role, done))
        else:
            self._add(role, done)

    def ports(self) -> dict[str, int | None]:
        return {"disaggregation_bootstrap_port": PORT if Export in self.sides else None}

    def _add(self, role: WorkerRole, done: Added) -> None:
        if _KINDS[role] not in self.sides:
            side = self._new_side(role)
            side.node = self._node
            self.sides[_KINDS[role]] = side
        done(None)

    def _new_side(self, role: WorkerRole) -> WatchedExporter | WatchedImporter:
        node, shards, clock, settings = self._node, self._shards, self._node.world.clock, self._plan.settings
        timeout_s, checksum = settings.disaggregation_timeout, settings.disaggregation_enable_kv_checksum
        witness = Witness(Address(node.host, PORT), node.boot_id)  # its ranks end together
        if role == "decode":
            targets = [Target(endpoint, witness) for endpoint in self._endpoints]
            local = LocalWorker(IDENTITY, targets, self._shards.stages, self._dialer, clock)
            return WatchedImporter(
                self._scheduler, self._accounting, shards, local, VOCAB_SIZE, timeout_s, checksum
            )
        peers = DecodePeers(IDENTITY, shards, self._dialer, node.send, clock, timeout_s)
        exporter = WatchedExporter(
            self._scheduler, self._accounting, shards, peers, clock, timeout_s, checksum
        )
        witnesses = [witness] * (self._plan.ranks - 1)
        node.route = Route(node.boot_id, IDENTITY, node.host, PORT, witnesses=witnesses)
        node.receive = exporter.receive
        return exporter
