"""Connects the router to its workers' engines, and feeds their messages to the dispatcher.

For each worker, a task fetches `/server_info`, loads the worker's tokenizer, and keeps a connection to the
engine's token socket. If any of that fails, the task reports the worker as lost and starts again. `Cluster`
also exports the router's metrics.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from random import Random
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...common.api.backend import EngineView, ServedModel
from ...common.api.errors import ApiError
from ...common.api.http.request_log import RequestLog
from ...common.auth.cluster_key import ClusterKeys
from ...common.config.router import RouterSettings
from ...common.engine_client import EngineClient
from ...common.errors import SetupError
from ...common.net.address import Address, reachable_host
from ...common.net.http_client import NotUpError
from ...common.protocol.engine import EngineStats, Status, ToEngine
from ...common.protocol.registration import WorkerRole
from ...common.protocol.worker_info import WorkerInfo
from ..dispatch.attempts import AttemptLog
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.failover import RetryCause
from ..routing.pairing import adapter_mismatch, pairing_mismatch, text_handling_mismatch
from .registry import Registry
from .server_info import fetch_info, fetch_tokenizer
from .tokenizers import WorkerTokenizers
from .worker import Boot, ServedName, Worker

_RETRY_S = 0.2
_TOKENIZER_RETRY_S = 3.0  # is longer, because loading a tokenizer may call the model hub
_METRIC_HELP = {
    "twostroke_unsplit_requests_total": "Requests that ran both phases on one worker, for lack of a pair",
    "twostroke_local_prefills_total": "Prompts that a decode worker prefilled, under --local-prefill-tokens",
    "twostroke_cache_index_pages": "Cached pages in the router's prefix index",
    "twostroke_pairs_benched": "Pairs whose circuit breaker is open or half-open after a failed hand-off",
    "twostroke_retry_queue_reqs": "Requests that are waiting for a retry",
    "twostroke_degraded": "1 if some model has no pair that takes new requests",
}

log = logging.getLogger(__name__)


def _later(delay_s: float, call: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(delay_s, call)


class Cluster(Registry):
    """The router's workers, with an `EngineClient` for each, and the `Dispatcher` that uses them."""

    reads_bootstrap_ports = True

    def __init__(
        self,
        settings: RouterSettings,
        cluster_keys: ClusterKeys,
        *,
        random: Random | None = None,
        clock: Callable[[], float] = time.monotonic,
        call_later: Callable[[float, Callable[[], None]], None] = _later,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
        create_client: Callable[..., EngineClient] = EngineClient,
    ) -> None:
        """The simulator passes the keyword arguments, to run this class on its virtual clock and network."""
        super().__init__(settings, keep_connections=False)
        self._cluster_keys, self._sleep, self._create_client = cluster_keys, sleep, create_client
        self.dispatcher = Dispatcher(
            self.workers, settings, self._send, random or Random(), clock, call_later
        )
        self.request_log = RequestLog(settings.telemetry, "router")
        self.dispatcher.attempts.attempt_log = AttemptLog(self.request_log)
        self._clients: dict[Worker, EngineClient] = {}
        self._tokenizers = WorkerTokenizers(self.workers)

    def engines(self, role: WorkerRole | None = None, among: list[Worker] | None = None) -> list[EngineView]:
        """Returns the reachable engines, optionally only those of one role or among some workers."""
        return [
            EngineView(worker.name, worker.info, self._clients[worker])
            for worker in (self.workers if among is None else among)
            if not worker.problem and role in (None, worker.role)
        ]

    def stats_of(self, worker: Worker) -> EngineStats | None:
        """Returns the engine's latest statistics, or None if it is unreachable."""
        return None if worker.problem else self._clients[worker].stats

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        dispatcher, placer, attempts = self.dispatcher, self.dispatcher.placer, self.dispatcher.attempts
        retries = CounterMetricFamily("twostroke_retries_total", "Requests moved, by cause", labels=["cause"])
        for cause in get_args(RetryCause):
            retries.add_metric([cause], dispatcher.failover.retries[cause])
        yield retries
        try:
            is_degraded = bool(placer.degradation())
        except ApiError:
            is_degraded = True
        for name, value in {
            "twostroke_unsplit_requests_total": attempts.num_unsplit,
            "twostroke_local_prefills_total": attempts.num_local_prefills,
            "twostroke_cache_index_pages": placer.index.pages,
            "twostroke_pairs_benched": len(placer.breaker),
            "twostroke_retry_queue_reqs": dispatcher.count_unplaced(),
            "twostroke_degraded": int(is_degraded),
        }.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(name, _METRIC_HELP[name], value)

    async def validate(self, worker: Worker) -> None:
        await super().validate(worker)
        with contextlib.suppress(NotUpError):
            await self._fetch_info(worker)

    async def assign(
        self, worker: Worker, role: WorkerRole | None, is_cordoned: bool | None
    ) -> Status | None:
        """Orders a role switch or a cordon.

        Returns None if the engine is unreachable or does not answer in time.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.health_check_timeout_secs):
                if client := self._clients.get(worker):
                    return await client.assign(role, is_cordoned)
        return None

    async def _fetch_info(self, worker: Worker) -> WorkerInfo:
        return await fetch_info(
            worker, self.http, self._cluster_keys, self.settings.api_key, self.settings.unsplit
        )

    async def _load_boot(self, worker: Worker, info: WorkerInfo) -> Boot:
        """Returns the worker's `Boot`, and loads its tokenizer if the worker has restarted."""
        if worker.boot and worker.info.boot_id == info.boot_id:  # only the connection was lost
            return replace(worker.boot, info=info)
        tokenizers, names = self._tokenizers, self.dispatcher.placer.names
        path = None if names.has_several_models() else self.settings.tokenizer_path
        given = await tokenizers.read(path) if path else None
        if info.tokenizer_digest:
            fetch = functools.partial(
                fetch_tokenizer, worker, self.http, self._cluster_keys, self.settings.api_key
            )
            own = await tokenizers.download(info.tokenizer_digest, fetch)
        else:
            own = given or await tokenizers.read_reported_path(worker, info)
        if given is None or given is own:
            return Boot(info, ServedModel.of(info, own))
        boot = Boot(info, ServedModel.of(info, given), ServedModel.of(info, own))
        log.warning("--tokenizer-path %r replaces the different tokenizer or template of %s", path, worker)
        return boot

    def _stop_overriding_tokenizers(self) -> None:
        """Gives each worker its own tokenizer back once the router serves several models.

        One `--tokenizer-path` cannot be right for all of them.
        """
        if not (self.settings.tokenizer_path and self.dispatcher.placer.names.has_several_models()):
            return
        for worker in self.workers:
            if worker.boot and worker.boot.own_model:
                log.warning("the router has several models, so --tokenizer-path does not hold for %s", worker)
                worker.boot = Boot(worker.info, worker.boot.own_model)

    def _is_needed(self, worker: Worker) -> bool:
        return self.dispatcher.is_needed(worker)

    def _drop(self, worker: Worker, reason: str) -> None:
        self.dispatcher.on_health(worker, reason)
        self.dispatcher.placer.index.forget(worker)
        self._clients.pop(worker, None)
        super()._drop(worker, reason)

    def _sync_replicas(self, first: Worker, info: WorkerInfo) -> None:
        """Adds or drops replicas, because a worker may restart with another `--dp-size`."""
        replicas, count = self.replicas_at(first.http), info.dp_size
        for gone in replicas[count:]:
            self._drop(gone, f"its worker has come back with --dp-size {count}")
        for rank in range(len(replicas), count):
            replica = Worker(first.role, first.http, dp_rank=rank, api_key=first.api_key)
            replica.has_switched = first.has_switched
            self._insert(replica, self.workers.index(first) + rank)
        replicas = self.replicas_at(first.http)
        for replica in replicas:
            replica.attention_ranks = tuple(replicas) if info.attn_dp_size > 1 else ()

    async def _monitor(self, worker: Worker) -> None:
        client = self._clients[worker] = self._create_client(
            functools.partial(self.dispatcher.on_events, worker),
            functools.partial(self._on_health, worker),
            self.settings.health_check_timeout_secs,
            functools.partial(self._on_status, worker),
        )
        client.holds_drain = functools.partial(self.dispatcher.is_needed_by_batch, worker)
        client.on_spans = lambda spans: self.request_log.on_spans(worker.role, worker.name, spans)
        while True:
            delay_s = _RETRY_S
            try:
                info = await self._fetch_info(worker)
                credentials = self._cluster_keys.credentials_for(info.public_keys)
                ip = await self.allowed_ip(reachable_host(info.advertise_host, worker.http.host))
                if worker.dp_rank == 0 and not worker.is_leaving:
                    self._sync_replicas(worker, info)
                delay_s = _TOKENIZER_RETRY_S
                worker.reported_name = ServedName.of(info)
                self.dispatcher.placer.names.on_worker_change()
                worker.boot = await self._load_boot(worker, info)
            except SetupError as error:
                self._on_health(worker, str(error), is_mistake=not isinstance(error, NotUpError))
                await self._sleep(delay_s)
                continue
            client.watcher = self.dispatcher.placer.index.watch(worker)
            await client.run(Address(ip, info.token_port), info.boot_id, credentials)
            self.dispatcher.placer.index.forget(worker)
            await self._sleep(_RETRY_S)

    def _send(self, worker: Worker, message: ToEngine) -> None:
        if client := self._clients.get(worker):  # a request may outlive the replica that prefilled it
            client.send(message)

    def _on_health(self, worker: Worker, problem: str | None, *, is_mistake: bool = False) -> None:
        if worker not in self._clients:  # it was dropped, and its connection is still closing
            return
        if self._log_change(worker, problem, is_mistake=is_mistake) and not problem:
            self._warn_of_mismatches(worker)
        self.dispatcher.on_health(worker, problem)
        self._stop_overriding_tokenizers()

    def _on_status(self, worker: Worker, is_draining: bool) -> None:
        if is_draining and not worker.is_draining:
            log.info("%s is draining", worker)
        if (client := self._clients.get(worker)) and client.status:
            self.dispatcher.on_status(worker, client.status)

    def _warn_of_mismatches(self, worker: Worker) -> None:
        """Logs the configuration differences that keep a worker from pairing with the others."""
        placer = self.dispatcher.placer
        peers = placer.names.workers_of(placer.group_of(worker))
        if cause := pairing_mismatch(worker, peers):
            log.warning("%s has no partner: %s", worker, cause)
        if cause := text_handling_mismatch(worker, peers):
            log.warning("%s has no partner with the same text handling: %s", worker, cause)
        if cause := adapter_mismatch(worker, peers):
            log.warning("%s has other adapters, so not every request can use it: %s", worker, cause)
        given, advertised = worker.given_bootstrap_port, worker.info.disaggregation_bootstrap_port
        if given and advertised and given != advertised:
            log.warning(
                "%s is given the bootstrap port %s, but listens on %s; unless one is forwarded to the other, "
                "leave the port out of --prefill",
                worker,
                given,
                advertised,
            )
