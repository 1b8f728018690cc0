"""The proxy's workers: which are healthy, which get a request, and the calls that are under way."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from random import Random

import aiohttp

from ...common.api.errors import ApiError
from ...common.api.gate import DRAINING
from ...common.api.handoff import ROLE_HEADER
from ...common.errors import SetupError
from ...common.guard import bearer
from ...common.http_client import CALL_ERRORS, NotUpError, explain, read_at_most
from ...common.registration import WorkerRole
from ...common.settings import RouterSettings
from ..pairing import no_pair
from ..policies import Policies
from ..registry import Registry
from ..server_info import MAX_INFO_BYTES
from ..workers import Worker
from .bodies import decoded

_PROBE_INTERVAL_S = 2.0
_RETRY_S = 0.2
_SILENT_PROBES = 3  # an SGLang worker answers /health only between steps, and a long prompt's are long
_FORWARDED = ("Authorization", "X-Request-ID", "traceparent", "tracestate")
_NO_TIMEOUT = aiohttp.ClientTimeout()

log = logging.getLogger(__name__)


class WorkerLostError(ApiError):
    """A call ended without the worker's own word, so another worker may do better."""

    def __init__(self, worker: Worker, cause: object) -> None:
        super().__init__(503, f"{worker} was lost: {cause}")


class Pool(Registry):
    def __init__(self, settings: RouterSettings) -> None:
        super().__init__(settings, keep_connections=True)
        self._policies = Policies.of(settings, Random())
        self._calls: defaultdict[Worker, set[asyncio.Timeout]] = defaultdict(set)

    def usable(self, role: WorkerRole) -> list[Worker]:
        """Raises a 503 if there is none."""
        if found := [worker for worker in self.workers if worker.role == role and not worker.obstacle]:
            return found
        raise no_pair(self.workers)

    def choose(self, role: WorkerRole) -> Worker:
        policy = self._policies.prefill if role == "prefill" else self._policies.decode
        return policy.choose(self.usable(role))

    @contextlib.asynccontextmanager
    async def call(
        self,
        worker: Worker,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        role: WorkerRole | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Takes the client's headers. Leaving the block before the reply has ended disconnects.

        Raises `WorkerLostError` if the connection fails or the worker falls silent, also within the block.
        """
        sent = {name: headers[name] for name in _FORWARDED if name in headers}
        sent |= bearer(worker.api_key) | {"Content-Type": "application/json"}
        sent |= {ROLE_HEADER: role} if role else {}
        url = f"{worker.http}{path}"
        try:
            async with asyncio.timeout(None) as patience:
                self._calls[worker].add(patience)
                async with self.http.request(
                    method, url, data=body, headers=sent, allow_redirects=False, timeout=_NO_TIMEOUT
                ) as response:
                    yield response
        except CALL_ERRORS as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._take_health(worker, explain(error))
            raise WorkerLostError(worker, explain(error)) from None
        except SetupError as error:
            raise ApiError(502, f"{worker}: {error}") from None
        finally:
            self._calls[worker].discard(patience)
            if not self._calls[worker]:
                del self._calls[worker]

    async def is_due_to_a_drain(self, error: ApiError, *workers: Worker) -> bool:
        """If so, the draining worker is not chosen again. Its partner may be the one that has refused."""

        async def is_stopping(worker: Worker) -> bool:
            try:
                self._note_drain(worker, (await self._get(worker, "/health"))[1])
            except (TimeoutError, SetupError):
                pass
            except CALL_ERRORS as failure:  # it has ended since
                self._take_health(worker, explain(failure))
                return True
            return worker.is_draining

        return error.status == 503 and any(await asyncio.gather(*map(is_stopping, workers)))

    def _is_needed(self, worker: Worker) -> bool:
        return worker.load > 0

    async def _follow(self, worker: Worker) -> None:
        silences = 0
        while True:
            try:
                await self._probe(worker)
                silences = 0
                self._take_health(worker, None)
            except TimeoutError as error:
                silences += 1
                if silences >= _SILENT_PROBES:
                    self._take_health(worker, explain(error))
                    self._end_calls(worker)
                continue
            except (*CALL_ERRORS, SetupError) as error:
                self._take_health(worker, error if isinstance(error, SetupError) else explain(error))
            for _ in range(round(_PROBE_INTERVAL_S / _RETRY_S)):
                await asyncio.sleep(_RETRY_S)
                if worker.problem:  # which a call may have found meanwhile
                    break

    async def _probe(self, worker: Worker) -> None:
        status, body = await self._get(worker, "/health")
        self._note_drain(worker, body)
        if status != 200:
            raise (NotUpError if status == 503 else SetupError)(f"its /health answers with status {status}")
        role = worker.role
        match decoded(body):
            case {"role": "prefill" | "decode" as said}:
                role = said
        if (worker.problem or role != worker.role) and role == "prefill" and not worker.given_bootstrap_port:
            worker.found_bootstrap_port = await self._ask_bootstrap_port(worker)
        if role != worker.role:
            log.info("%s is now a %s worker", worker, role)
            worker.role, worker.has_switched = role, True

    async def _ask_bootstrap_port(self, worker: Worker) -> int | None:
        """A worker need not say. Decode then goes by its own --disaggregation-bootstrap-port."""
        with contextlib.suppress(*CALL_ERRORS, SetupError):
            match decoded((await self._get(worker, "/server_info"))[1]):
                case {"disaggregation_bootstrap_port": int(port)}:
                    return port
        return None

    async def _get(self, worker: Worker, path: str) -> tuple[int, bytes]:
        headers = bearer(worker.api_key or self.settings.api_key)
        async with self.http.get(f"{worker.http}{path}", headers=headers, allow_redirects=False) as response:
            return response.status, await read_at_most(response.content, MAX_INFO_BYTES)

    def _take_health(self, worker: Worker, error: SetupError | None) -> None:
        problem = str(error) if error else None
        self._log_change(worker, problem, is_mistake=bool(error) and not isinstance(error, NotUpError))
        worker.problem = problem

    @staticmethod
    def _note_drain(worker: Worker, health: bytes) -> None:
        """SGLang's workers answer /health with no body."""
        said = fields if isinstance(fields := decoded(health), dict) else {}
        is_draining, worker.is_cordoned = said.get("status") == DRAINING, said.get("is_cordoned") is True
        if is_draining and not worker.is_draining:
            log.info("%s is draining", worker)
        worker.is_draining = is_draining

    def _end_calls(self, worker: Worker) -> None:
        for patience in self._calls.get(worker, ()):
            if not patience.expired():
                patience.reschedule(0)
