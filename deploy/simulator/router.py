"""A simulated router: the real `Cluster` and dispatcher, without the HTTP API in front of them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import cast

from ...common.api.backend import ServedModel
from ...common.api.text.tokenizer import Tokenizer
from ...common.auth.cluster_key import NO_KEY
from ...common.config.router import RouterSettings, WorkerUrl
from ...common.net.address import Address
from ...common.protocol.worker_info import WorkerInfo
from ...router.workers.connections import Cluster
from ...router.workers.worker import Boot, Worker
from .timeline import Process, drive
from .token_link import SimulatedClient, TokenLink
from .worker import WorkerSpec, host_of_rank
from .world import PORT, World

# Simulated requests arrive as token ids, so nothing ever encodes or decodes text.
_NO_TOKENIZER = cast(Tokenizer, SimpleNamespace(vocab_size=0))


class SimulatedRouter(Cluster):
    """Connects and reconnects to the given workers by the real code. Requests go to its `dispatcher`."""

    link_type = TokenLink

    def __init__(
        self, world: World, process: Process, name: str, settings: RouterSettings, specs: Sequence[WorkerSpec]
    ) -> None:
        firsts = [spec for spec in specs if not spec.dp_rank]  # The router discovers the other ranks.
        prefill, decode = (
            tuple(WorkerUrl(url=f"http://{spec.host}:{PORT}") for spec in firsts if spec.role == role)
            for role in ("prefill", "decode")
        )
        super().__init__(
            replace(settings, prefill=prefill, decode=decode),
            NO_KEY,
            random=Random(world.random.getrandbits(64)),
            clock=world.clock,
            call_later=process.later,
            sleep=process.sleep,
            create_client=partial(SimulatedClient, self._connect),
        )
        self.world = world
        self.process = process
        self.name = name
        self._link_numbers = itertools.count(1)
        process.post(self._monitor_all)

    def __str__(self) -> str:
        return self.name

    async def allowed_ip(self, host: str) -> str:
        return host

    async def _fetch_info(self, worker: Worker) -> WorkerInfo:
        return self.world.workers_by_host[host_of_rank(worker.http.host, worker.dp_rank)].info

    async def _load_boot(self, worker: Worker, info: WorkerInfo) -> Boot:
        return Boot(info, ServedModel.of(info, _NO_TOKENIZER))

    def _monitor_all(self) -> None:
        for worker in list(self.workers):
            drive(self._monitor(worker))

    def _insert(self, worker: Worker, index: int) -> None:
        self.workers.insert(index, worker)
        self.process.post(partial(drive, self._monitor(worker)))

    def _connect(self, client: SimulatedClient, address: Address) -> TokenLink:
        name = f"{self}.{next(self._link_numbers)}"
        return self.link_type(self.process, client, self.world.workers_by_host[address.host], name)
