"""The list of a router's workers, with one background task that monitors each worker.

`Registry` is the base of both `Cluster` and the `Pool` of `--mini-lb`. Registration, Kubernetes discovery and
Ray all add and remove workers through it.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator

import aiohttp
from prometheus_client.core import GaugeMetricFamily, Metric

from ...common.config.router import RouterSettings
from ...common.errors import SetupError
from ...common.net.address import resolve
from ...common.net.http_client import Origin, open_session
from .worker import Worker, workers_from

_DRAIN_POLL_S = 0.05

log = logging.getLogger(__name__)


class Registry(ABC):
    """Adds, monitors and removes workers.

    `Cluster` monitors them over their token sockets, and the `Pool` of `--mini-lb` over HTTP.
    """

    http: aiohttp.ClientSession  # exists while `run` runs
    reads_bootstrap_ports = False  # if True, it asks each replica for its port and ignores a registered one

    def __init__(self, settings: RouterSettings, *, keep_connections: bool) -> None:
        """Raises `SetupError` for an invalid worker URL."""
        self.settings = settings
        self.workers = workers_from(settings)
        self._keep_connections = keep_connections
        self._monitors: dict[Worker, asyncio.Task[None]] = {}
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Monitors the workers until it is cancelled."""
        self.http = open_session(
            self.settings, self.settings.health_check_timeout_secs, keep_connections=self._keep_connections
        )
        async with self.http, self._tasks:
            for worker in self.workers:
                self._monitors[worker] = self._tasks.create_task(self._monitor(worker))
            await asyncio.Event().wait()

    def replicas_at(self, origin: Origin) -> list[Worker]:
        return [worker for worker in self.workers if worker.http == origin]

    async def allowed_ip(self, host: str) -> str:
        """Resolves a host. Raises `SetupError` if `--allowed-peers` forbids its address."""
        ip = await asyncio.to_thread(resolve, host)
        if reason := self.settings.allowed_peers.refusal(ip):
            raise SetupError(reason)
        return ip

    async def validate(self, worker: Worker) -> None:
        """Raises `SetupError` if the worker must not be added.

        A worker that is still starting is accepted.
        """
        await self.allowed_ip(worker.http.host)

    def add(self, worker: Worker) -> None:
        """Adds a worker, which replaces any worker at the same address."""
        for replica in self.replicas_at(worker.http):
            self._drop(replica, "another worker has taken its address")
        log.info("%s has joined", worker)
        self._insert(worker, len(self.workers))

    def remove(self, origin: Origin) -> None:
        """Stops sending new requests to the worker at this address, and drops it once it is idle."""
        replicas = self.replicas_at(origin)
        if replicas and not replicas[0].is_leaving:
            for replica in replicas:
                replica.is_leaving = True
            if not self._drop_if_idle(replicas):
                self._tasks.create_task(self._drain(replicas[0]))

    def listing(self) -> dict[str, object]:
        """Returns the body of `GET /workers`."""
        roles = [worker.role for worker in self.workers]
        stats = {f"{role}_count": roles.count(role) for role in ("prefill", "decode")} | {"regular_count": 0}
        return {"workers": [each.describe() for each in self.workers], "total": len(roles), "stats": stats}

    def metrics(self) -> Iterator[Metric]:
        labels = ["worker", "role"]
        healthy = GaugeMetricFamily("twostroke_worker_healthy", "1 if the worker is usable", labels=labels)
        load = GaugeMetricFamily("twostroke_worker_load", "Our requests on the worker", labels=labels)
        for worker in self.workers:
            healthy.add_metric([worker.name, worker.role], int(not worker.unavailable_reason))
            load.add_metric([worker.name, worker.role], worker.load)
        yield from (healthy, load)

    @abstractmethod
    async def _monitor(self, worker: Worker) -> None:
        """Keeps `worker.problem` up to date, until the task is cancelled."""

    @abstractmethod
    def _is_needed(self, worker: Worker) -> bool:
        """Returns whether a request still depends on the worker."""

    def _insert(self, worker: Worker, index: int) -> None:
        self.workers.insert(index, worker)
        self._monitors[worker] = self._tasks.create_task(self._monitor(worker))

    def _drop(self, worker: Worker, reason: str) -> None:
        log.info("%s has left: %s", worker, reason)
        self.workers.remove(worker)
        self._monitors.pop(worker).cancel()

    async def _drain(self, first: Worker) -> None:
        """Drops a leaving worker when it is idle. Returns early if the worker is added again or replaced."""
        while first.is_leaving and first in self.workers:
            if not self._drop_if_idle(self.replicas_at(first.http)):
                await asyncio.sleep(_DRAIN_POLL_S)

    def _drop_if_idle(self, replicas: list[Worker]) -> bool:
        if any(map(self._is_needed, replicas)):
            return False
        for replica in replicas:
            self._drop(replica, "it was removed")
        return True

    @staticmethod
    def _log_change(worker: Worker, problem: str | None, *, is_mistake: bool) -> bool:
        """Logs a change of the worker's health, and returns whether there was one."""
        if problem == worker.problem:
            return False
        is_loss = not worker.problem
        log.log(
            logging.WARNING if is_loss or is_mistake else logging.INFO, "%s: %s", worker, problem or "ready"
        )
        return True


def flush_reply(problems: dict[str, str | None]) -> tuple[dict[str, object], int]:
    """Returns the body and status for `/flush_cache`, given each worker's name and its error, if any."""
    failed = [{"worker": name, "error": problem} for name, problem in problems.items() if problem]
    flushed = len(problems) - len(failed)
    status, word = (
        (400, "failed") if not flushed else (206, "partial_success") if failed else (200, "success")
    )
    return {
        "status": word,
        "message": f"flushed the caches of {flushed} of {len(problems)} workers",
        "workers_flushed": flushed,
        "total_workers": len(problems),
        "failed": failed,
    }, status
