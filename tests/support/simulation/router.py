"""A simulated router that records what it sends for each request, and checks cancels and retries."""

from array import array
from collections.abc import Sized
from dataclasses import dataclass, field
from functools import partial

from twostroke.common.net.http_client import NotUpError
from twostroke.common.page_hashes import indexed_hashes, page_keys
from twostroke.common.protocol.engine import Export, Submit, ToEngine
from twostroke.deploy.simulator.router import SimulatedRouter
from twostroke.deploy.simulator.worker import host_of_rank
from twostroke.router.workers.worker import Worker

from .links import FaultyTokenLink
from .oracle import Violation
from .worker import api_request_id, open_requests
from .world import FaultyProcess, FaultyWorld


@dataclass
class History:
    """What has happened to one request, as far as the messages on the wire show it."""

    attempts: set[int] = field(default_factory=set)
    num_lost_workers: int = 0  # among those that it was sent to
    hosts: set[str] = field(default_factory=set)  # those that it was sent to, and that were not lost since
    sent: list[tuple[FaultyTokenLink, Submit]] = field(default_factory=list)  # in its latest attempt


class CheckedRouter(SimulatedRouter):
    link_type = FaultyTokenLink

    def __init__(self, world: FaultyWorld, name: str) -> None:
        scenario = world.scenario
        super().__init__(world, FaultyProcess(world), name, scenario.router_settings, scenario.workers)
        self.links: dict[str, FaultyTokenLink] = {}  # the latest one to each host, whether open or not
        self.histories: dict[str, History] = {}  # for the open requests
        self.is_ready = False  # It has been connected to all workers at once.
        self.num_queue_full_refusals = 0
        on_events = self.dispatcher.on_events

        def count_refusals(worker, events):
            self.num_queue_full_refusals += sum(e.failure.status == 429 for e in events if e.failure)
            on_events(worker, events)

        self.dispatcher.on_events = count_refusals

    def require_ended(self, history: History, sample: int | None = None) -> None:
        """Checks that the workers have dropped the request or sample, once they have read what was sent."""
        for link, submit in history.sent:
            if sample is None or not isinstance(submit.handoff, Export):  # All samples share one prefill.
                link.after_delivery(partial(_require_dropped, link, submit.request_id, sample))

    def leftovers(self) -> dict[str, Sized]:
        """Returns the collections that must be empty when the router is idle, by description."""
        dispatcher = self.dispatcher
        linked = {w: self.links[_host(w)].worker for w in self.workers if _host(w) in self.links}
        return {
            "requests": [
                *dispatcher._requests,
                *dispatcher.attempts.by_engine_id,
                *dispatcher.failover.retrying,
            ],
            "suspects": [*filter(None, [dispatcher.failover.isolated_request])],
            "workers with a load": [
                worker for worker in self.workers if worker.load or worker.pending_prompt_tokens
            ],
            "workers out of use": [worker for worker in self.workers if worker.unavailable_reason],
            "workers in the wrong role": [w for w, engine in linked.items() if w.role != engine.role],
            "prefix caches indexed wrongly": [w for w in linked if self._is_misindexed(w, linked[w])],
        }

    def _is_misindexed(self, worker: Worker, engine) -> bool:
        index, pool = self.dispatcher.placer.index, engine.scheduler.pool
        cached = array("Q", page_keys(indexed_hashes(pool.cached_hashes())) if index.is_enabled() else b"")
        return worker not in index.worker_caches or index.worker_caches[worker].keys.keys() != set(cached)

    async def _fetch_info(self, worker):
        if not all(rank.is_alive for rank in self.world.workers_by_host[worker.http.host].ranks):
            raise NotUpError("it does not answer")
        return await super()._fetch_info(worker)

    def _connect(self, client, address):
        link = self.links[address.host] = super()._connect(client, address)
        return link

    def _send(self, worker: Worker, message: ToEngine) -> None:
        if isinstance(message, Submit):
            history = self.histories[api_request_id(message.request_id)]
            if message.attempt not in history.attempts:
                self.require_ended(history)
                self._require_settled(history)
                history.sent.clear()
            history.attempts.add(message.attempt)
            history.hosts.add(_host(worker))
            history.sent.append((self.links[_host(worker)], message))
            if any(rank.problem for rank in self.replicas_at(worker.http)):
                raise Violation(f"{message.request_id} was sent to {worker}, which has lost a rank")
        super()._send(worker, message)

    def _require_settled(self, history: History) -> None:
        """Checks that no worker that has stayed connected still runs a step of the previous attempt."""
        connected = [self.links[host] for host in history.hosts]
        for link, submit in history.sent:
            for batch in link.worker.scheduler._in_flight if link in connected else ():
                if (link.name, submit.request_id) in ((r.client, r.request_id) for r in batch.requests):
                    raise Violation(f"{submit.request_id} was moved before {link.worker} had settled")

    def _on_health(self, worker: Worker, problem: str | None, **options) -> None:
        self.world.log(self, f"{worker}: {problem or 'ready'}")
        for history in self.histories.values():
            if problem and _host(worker) in history.hosts:  # The ranks of one worker are one loss.
                history.hosts -= set(map(_host, self.replicas_at(worker.http)))
                history.num_lost_workers += 1
        super()._on_health(worker, problem, **options)
        self.is_ready = self.is_ready or not any(each.problem for each in self.workers)


def _host(worker: Worker) -> str:
    return host_of_rank(worker.http.host, worker.dp_rank)


def _require_dropped(link: FaultyTokenLink, request_id: str, sample: int | None) -> None:
    for request in open_requests(link.worker):
        is_same = (request.client, request.request_id) == (link.name, request_id)
        if is_same and (request.samples if sample is None else sample in request.samples):
            raise Violation(f"a cancel was lost: {link.worker} still works on {request_id}")
