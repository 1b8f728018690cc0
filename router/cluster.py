"""The router's links to its workers: finds each one, stays connected, and finds it again when it is lost."""

import asyncio
import functools
import logging
from random import Random

import aiohttp

from ..common.api.backend import ServedModel
from ..common.api.tokenizer import Tokenizer, load_tokenizer
from ..common.engine_client import EngineClient
from ..common.errors import SetupError
from ..common.messages import ToEngine, WorkerInfo
from ..common.settings import RouterSettings
from ..common.trust import Trust
from .dispatch import Dispatcher
from .pairing import misfit
from .server_info import NotUpError, fetch_info
from .workers import Life, Worker, workers_from

_RETRY_S = 0.2
_TOKENIZER_RETRY_S = 3.0  # a load may ask the model hub

log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, settings: RouterSettings, trust: Trust) -> None:
        self._settings = settings
        self._trust = trust
        self.workers = workers_from(settings)
        self.dispatcher = Dispatcher(self.workers, settings.policy, self._send, Random())
        self._clients: dict[Worker, EngineClient] = {}
        self._followers: dict[Worker, asyncio.Task[None]] = {}
        self._tasks = asyncio.TaskGroup()
        self._loading_tokenizer = asyncio.Lock()

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=self._settings.health_check_timeout_secs)
        # Nothing is kept between look-ups: a worker that returns may be at another IP address.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http, self._tasks:
            for worker in self.workers:
                self._start_following(worker, http)

    def _start_following(self, worker: Worker, http: aiohttp.ClientSession) -> None:
        self._clients[worker] = EngineClient(
            functools.partial(self.dispatcher.take_events, worker),
            functools.partial(self._take_health, worker),
            self._settings.health_check_timeout_secs,
        )
        self._followers[worker] = self._tasks.create_task(self._follow(worker, http))

    def _match_replicas(self, first: Worker, count: int, http: aiohttp.ClientSession) -> None:
        """A worker may come back with more replicas than it had, or fewer."""
        replicas = [worker for worker in self.workers if worker.http == first.http]
        for gone in replicas[count:]:
            self._take_health(gone, f"its worker has come back with --dp-size {count}")
            self._followers.pop(gone).cancel()
            self.workers.remove(gone)
            del self._clients[gone]
        for rank in range(len(replicas), count):
            replica = Worker(first.role, first.http, first.given_bootstrap_port, rank)
            self.workers.insert(self.workers.index(first) + rank, replica)
            self._start_following(replica, http)

    async def _follow(self, worker: Worker, http: aiohttp.ClientSession) -> None:
        while True:
            try:
                info = await fetch_info(worker, http, self._trust)
                credentials = self._trust.credentials_for(info.public_keys)
            except SetupError as error:
                self._take_health(worker, str(error), is_mistake=not isinstance(error, NotUpError))
                await asyncio.sleep(_RETRY_S)
                continue
            if worker.dp_rank == 0:
                self._match_replicas(worker, info.dp_size, http)
            try:
                async with self._loading_tokenizer:
                    worker.life = Life(info, ServedModel.of(info, await self._tokenizer_for(info)))
            except SetupError as error:
                self._take_health(worker, str(error), is_mistake=True)
                await asyncio.sleep(_TOKENIZER_RETRY_S)
                continue
            await self._clients[worker].run(worker.address(info.token_port), info.boot_id, credentials)
            await asyncio.sleep(_RETRY_S)

    async def _tokenizer_for(self, info: WorkerInfo) -> Tokenizer:
        """Workers of one model share a tokenizer, so one path that the router can read is enough."""
        for known in self.workers:
            if known.life and known.info.fingerprint == info.fingerprint:
                return known.model.tokenizer
        return await asyncio.to_thread(load_tokenizer, self._settings.tokenizer_path or info.tokenizer_path)

    def _send(self, worker: Worker, message: ToEngine) -> None:
        if client := self._clients.get(worker):  # a stream may outlive the prefill replica that began it
            client.send(message)

    def _take_health(self, worker: Worker, problem: str | None, *, is_mistake: bool = False) -> None:
        if problem != worker.problem:
            is_loss = not worker.problem
            level = logging.WARNING if is_loss or is_mistake else logging.INFO
            log.log(level, "%s: %s", worker, problem or "ready")
            if not problem:
                self._warn_of_misfits(worker)
        self.dispatcher.take_health(worker, problem)

    def _warn_of_misfits(self, worker: Worker) -> None:
        if cause := misfit(worker, self.workers):
            log.warning("%s has no partner: %s", worker, cause)
        given, advertised = worker.given_bootstrap_port, worker.info.disaggregation_bootstrap_port
        if given and given != advertised:
            log.warning(
                "%s is given the bootstrap port %s, but listens on %s; unless one is forwarded to the other, "
                "leave the port out of --prefill",
                worker,
                given,
                advertised,
            )
