"""A worker's `Backend`: sends requests from the worker's own HTTP port to its engines.

A worker has one engine for each replica or attention rank. An engine runs a whole request, or its prefill or
its decode if a proxy has set the bootstrap fields (`bootstrap_host`, `bootstrap_port` and `bootstrap_room`).
Nothing is retried here; a request fails if its engine does.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from prometheus_client.core import Metric

from ...auth.cluster_key import ClusterKeys
from ...engine_client import EngineClient
from ...net.address import Address
from ...observability.metrics import engine_metrics, model_metric, sglang_engine_metrics
from ...observability.request_timing import StageSpan
from ...protocol.engine import PING_INTERVAL_S, Cancel, Export, Failure, Refuse, Role, Submit, TokenEvent
from ...protocol.worker_info import WorkerInfo
from ..backend import EngineView, Listener, OpenRequest, ServedModel
from ..errors import ApiError
from ..http.request_log import RequestLog
from ..text.tokenizer import Tokenizer

_SILENCE_S = 5.0  # an engine that answers no ping for this long counts as failed
_DRAIN_NOTICE_S = 0.3  # lets a request arrive that a router sent before it heard of the drain


class _Replica:
    """The connection to one engine, and the requests that are open on it."""

    def __init__(self, info: WorkerInfo, host: str, cluster_keys: ClusterKeys, log: RequestLog) -> None:
        self.info = info
        self.client = EngineClient(self._on_events, self._on_health, _SILENCE_S)
        self.client.on_spans = self._on_spans
        self._request_log = log
        self.problem: str | None = "the engine has not answered yet"
        self.requests: dict[str, OpenRequest] = {}
        self._address = Address(info.advertise_host if info.node_rank else host, info.token_port)
        self._credentials = cluster_keys.credentials_for(cluster_keys.public_keys)

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        if (request := self.requests.get(request_id)) is None:
            return
        if request.ends_with(sample):
            del self.requests[request_id]
            self.client.send(Cancel(request_id))
        elif sample in request.samples:
            request.samples.remove(sample)
            self.client.send(Cancel(request_id, sample))

    async def stay_connected(self) -> None:
        while True:
            await self.client.run(self._address, self.info.boot_id, self._credentials)
            await asyncio.sleep(PING_INTERVAL_S)

    def _on_events(self, events: list[TokenEvent]) -> None:
        for event in events:
            request = self.requests.get(event.request_id)
            if request is not None and request.on_event(event):
                if not request.samples:
                    del self.requests[event.request_id]
                request.listener(event)

    def _on_spans(self, spans: list[StageSpan]) -> None:
        mode = self.info.disaggregation_mode
        self._request_log.on_spans(
            "worker" if mode == "null" else mode, f"replica {self.info.dp_rank}", spans
        )

    def _on_health(self, problem: str | None) -> None:
        self.problem = problem
        if problem:
            for request_id, request in list(self.requests.items()):
                if request_id in self.requests:  # the listener of an earlier request may have cancelled it
                    self.cancel(request_id)
                    request.listener(TokenEvent(request_id, 0, 0, None, failure=Failure(503, problem)))


class EngineBackend:
    """Implements the API's `Backend` over the engines of one worker.

    Each request goes to the healthy replica with the fewest open requests. Ties go round-robin.
    """

    def __init__(
        self,
        infos: Sequence[WorkerInfo],
        host: str,
        tokenizer: Tokenizer,
        cluster_keys: ClusterKeys,
        log: RequestLog,
    ) -> None:
        context_length = min(info.context_length for info in infos)
        self._model = replace(ServedModel.of(infos[0], tokenizer), context_length=context_length)
        self._replicas = [_Replica(info, host, cluster_keys, log) for info in infos]
        self.role: Role | None = infos[0].disaggregation_mode
        self.engines = [
            EngineView(f"replica {rank}", each.info, each.client) for rank, each in enumerate(self._replicas)
        ]
        self._order = deque(self._replicas)  # the least recently used comes first
        self._may_stop_at = math.inf  # is set once the engines have told their routers of the drain

    def models(self) -> list[ServedModel]:
        return [self.model()]

    def model(self, name: str | None = None) -> ServedModel:
        """Returns the worker's one model, whatever the name. Raises a 503 if every replica has failed."""
        if all(replica.problem for replica in self._replicas):
            self.check_health()
        return self._model

    def choose_model(
        self,
        name: str | None = None,
        chosen: ServedModel | None = None,
        adapters: Collection[str] = (),
        has_images: bool = False,
    ) -> ServedModel:
        return self.model()

    def check_health(self) -> None:
        """Raises a 503 unless every replica is healthy."""
        for rank, replica in enumerate(self._replicas):
            if replica.problem:
                name = f"replica {rank}: " if len(self._replicas) > 1 else ""
                raise ApiError(503, name + replica.problem)

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        """Does nothing, because a batch needs no protection on a worker.

        The worker's weights never change, and a drain waits for the batch's whole HTTP request.
        """

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        self.model()
        if isinstance(request.handoff, Export) and len(self._replicas) > 1:
            raise ApiError(
                400,
                f"this prefill worker has --dp-size {len(self._replicas)}, and a request's one bootstrap "
                "port cannot say which replica to ask; put `twostroke router` without --mini-lb in front, "
                "or start each replica as a worker of its own",
                "bootstrap_room",
            )
        replica = min((each for each in self._order if not each.problem), key=lambda each: len(each.requests))
        self._order.remove(replica)
        self._order.append(replica)
        replica.requests[request.request_id] = OpenRequest(request, listener)
        replica.client.send(request)

    def refuse(self, refusal: Refuse) -> None:
        self._replicas[0].client.send(refusal)

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        for replica in self._replicas:
            replica.cancel(request_id, sample)

    async def stay_connected(self) -> None:
        await asyncio.gather(*(replica.stay_connected() for replica in self._replicas))

    async def drain(self) -> bool:
        """Tells the engines to drain, and returns whether the worker can stop without failing a request."""
        has_waited = time.monotonic() > self._may_stop_at
        drained = await asyncio.gather(*(each.client.drain() for each in self._replicas if not each.problem))
        self._may_stop_at = min(self._may_stop_at, time.monotonic() + _DRAIN_NOTICE_S)
        return has_waited and all(drained)

    async def metrics(self) -> Iterable[Metric]:
        stats = await asyncio.gather(*(replica.client.fresh_stats() for replica in self._replicas))
        answered = [
            (replica.info, replica_stats, replica.client.tokens_per_s)
            for replica, replica_stats in zip(self._replicas, stats, strict=True)
            if replica_stats is not None
        ]
        ours = engine_metrics([replica.info for replica in self._replicas], stats)
        return [model_metric({self._model.name: True}), *ours, *sglang_engine_metrics(answered)]
