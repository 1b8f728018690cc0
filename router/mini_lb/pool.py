"""The proxy's workers: monitors their health over HTTP, chooses a pair for a request, and calls them.

The workers may be SGLang's, which report less about themselves than ours. So everything that the pool reads
from `/health` and `/server_info` is optional.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Mapping
from random import Random
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from weakref import WeakKeyDictionary

import aiohttp
import msgspec

from ...common.api.errors import ApiError
from ...common.api.http.body_budget import LARGE_BODY_BYTES
from ...common.api.http.drain import DRAINING
from ...common.api.http.json_decoding import INVALID_JSON
from ...common.api.inputs.bootstrap_fields import MODEL_HEADER, ROLE_HEADER
from ...common.auth.route_access import bearer
from ...common.config.router import RouterSettings
from ...common.errors import SetupError
from ...common.net.http_client import CALL_ERRORS, NotUpError, read_at_most, to_setup_error
from ...common.protocol.engine import WorkerRole
from ..routing.model_names import ModelNames, Scope, combined_degradation
from ..routing.pairing import no_pair_error
from ..routing.policies import Policies
from ..workers.registry import Registry
from ..workers.server_info import MAX_INFO_BYTES
from ..workers.worker import ServedName, Worker
from .bodies import BodyParts, decoded

_PROBE_INTERVAL_S = 2.0
_RETRY_S = 0.2
_SILENT_PROBES = 3  # SGLang answers /health only between steps, which are long for a long prompt
_FORWARDED = ("Authorization", "X-Api-Key", "X-Request-ID", "traceparent", "tracestate")
_NO_TIMEOUT = aiohttp.ClientTimeout()

log = logging.getLogger(__name__)


class WorkerLostError(ApiError):
    """A call ended without a response from the worker, so the request may be retried on another."""

    def __init__(self, worker: Worker, cause: object) -> None:
        super().__init__(503, f"{worker} was lost: {cause}")


class _Reply(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str]


class Pool(Registry):
    """The `Registry` of `--mini-lb`. It polls each worker's `/health`."""

    def __init__(self, settings: RouterSettings) -> None:
        super().__init__(settings, keep_connections=True)
        self.names = ModelNames(self.workers, self._servable_weights)
        self._policies = Policies.of(settings, Random())
        # This has each worker's model header from /health, as it was when its /server_info was last read.
        self._model_headers: WeakKeyDictionary[Worker, str | None] = WeakKeyDictionary()
        self._calls: defaultdict[Worker, set[asyncio.Timeout]] = defaultdict(set)

    def usable(self, role: WorkerRole, scope: Scope) -> list[Worker]:
        """Returns the scope's usable workers of one role. Raises a 503 if there is none."""
        workers = self.names.workers_of(scope)
        if found := [worker for worker in workers if worker.role == role and not worker.unavailable_reason]:
            return found
        raise self._unavailable(scope)

    def choose_pair(self, scope: Scope) -> tuple[Worker, Worker]:
        """Chooses a prefill and a decode worker. Raises a 503 if the model lacks a role."""
        scope = self.names.current_scope(scope)
        prefills, decodes = self.usable("prefill", scope), self.usable("decode", scope)
        partners = self._partners(scope)
        # Workers that do not match are still tried, because their own error says how they differ.
        prefill = self._policies.prefill.choose(list(partners) or prefills)
        return prefill, self._policies.decode.choose(partners.get(prefill, decodes))

    def choose_prefill(self, scope: Scope) -> Worker:
        """Chooses the worker for a request that needs no hand-off. Raises a 503 if the model has none."""
        scope = self.names.current_scope(scope)
        own = [each for each in self.usable("prefill", scope) if scope in (None, _served_name_of(each).name)]
        if candidates := own or list(self._partners(scope)):
            return self._policies.prefill.choose(candidates)
        raise self._unavailable(scope)

    def would_refuse_path(self, asked: str | None, *workers: Worker) -> bool:
        """Returns whether these workers would refuse `asked`, although it is another path of their model.

        Only a worker with adapters checks model names. The caller then sends `default`, which any worker
        accepts.
        """
        is_checked = any(served.adapters and served.name != asked for served in map(_served_name_of, workers))
        return is_checked and asked in self.names.default_names()

    def degradation(self, name: str | None = None) -> str | None:
        """Returns which models lack a role, or None. Raises a 503 if all do, or if the named model does."""

        def check_both_roles(scope: Scope) -> None:
            self.usable("prefill", scope), self.usable("decode", scope)

        scopes = [self.names.resolve(name)] if name else self.names.groups()
        return combined_degradation(scopes, check_both_roles)

    @contextlib.asynccontextmanager
    async def call(
        self,
        worker: Worker,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: BodyParts = (),
        role: WorkerRole | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request to a worker, with some of the client's `headers`, and yields the response.

        Leaving the block early disconnects, which cancels the request on the worker. If the connection fails
        or the worker falls silent, also during the block, `WorkerLostError` is raised.
        """
        sent = {name: headers[name] for name in _FORWARDED if name in headers}
        sent |= bearer(worker.api_key) | {"Content-Type": "application/json"}
        sent |= {ROLE_HEADER: role} if role else {}
        url = f"{worker.http}{path}"
        data: bytes | AsyncIterator[bytes] | None
        if (num_bytes := sum(map(len, body))) > LARGE_BODY_BYTES:
            data, sent["Content-Length"] = _in_slices(body), str(num_bytes)
        else:
            data = b"".join(body) or None
        try:
            async with asyncio.timeout(None) as timeout:
                self._calls[worker].add(timeout)
                async with self.http.request(
                    method, url, data=data, headers=sent, allow_redirects=False, timeout=_NO_TIMEOUT
                ) as response:
                    yield response
        except CALL_ERRORS as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._on_health(worker, to_setup_error(error))
            raise WorkerLostError(worker, to_setup_error(error)) from None
        except SetupError as error:
            raise ApiError(502, f"{worker}: {error}") from None
        finally:
            self._calls[worker].discard(timeout)
            if not self._calls[worker]:
                del self._calls[worker]

    async def is_caused_by_drain(self, error: ApiError, *workers: Worker) -> bool:
        """Returns whether the error is a 503 and one of the workers is draining or has stopped.

        Either worker may have sent the error, so both are probed. A draining worker is not chosen again.
        """

        async def is_stopping(worker: Worker) -> bool:
            try:
                self._on_health_reply(worker, (await self._get(worker, "/health")).body)
            except (TimeoutError, SetupError):
                pass
            except CALL_ERRORS as failure:  # the worker has stopped since
                self._on_health(worker, to_setup_error(failure))
                return True
            return worker.is_draining

        return error.status == 503 and any(await asyncio.gather(*map(is_stopping, workers)))

    def _unavailable(self, scope: Scope) -> ApiError:
        return ApiError(
            503, self.names.with_model_name(scope, str(no_pair_error(self.names.workers_of(scope))))
        )

    def _partners(self, scope: Scope) -> dict[Worker, list[Worker]]:
        """Maps each usable prefill worker to the decode workers with the same weights, if it has any.

        Both workers tokenise the prompt, so pairs that also have the same text handling are preferred.
        """
        usable = [worker for worker in self.names.workers_of(scope) if not worker.unavailable_reason]
        weights = self._weights_of(usable)
        alike = {worker: (weights[worker], _served_name_of(worker).text_handling) for worker in usable}
        return _pair_by(alike) or _pair_by(weights)

    def _weights_of(self, workers: list[Worker]) -> dict[Worker, str]:
        """Returns the workers' fingerprints.

        For SGLang's, which have none, a name with both roles stands in.
        """
        roles = {(worker.served.name, worker.role) for worker in self.workers if worker.served}

        def weights(served: ServedName) -> str:
            has_both_roles = {(served.name, "prefill"), (served.name, "decode")} <= roles
            return served.fingerprint or (served.name if has_both_roles else UNKNOWN)

        return {worker: weights(_served_name_of(worker)) for worker in workers}

    def _servable_weights(self, name: str) -> set[str]:
        return set(self._weights_of(list(self._partners(name))).values())

    def _is_needed(self, worker: Worker) -> bool:
        return worker.load > 0

    async def _monitor(self, worker: Worker) -> None:
        silences = 0
        while True:
            try:
                await self._probe(worker)
                silences = 0
                self._on_health(worker, None)
            except TimeoutError as error:
                silences += 1
                if silences >= _SILENT_PROBES:
                    self._on_health(worker, to_setup_error(error))
                    self._abort_calls(worker)
                continue
            except (*CALL_ERRORS, SetupError) as error:
                self._on_health(worker, error if isinstance(error, SetupError) else to_setup_error(error))
            for _ in range(round(_PROBE_INTERVAL_S / _RETRY_S)):
                await asyncio.sleep(_RETRY_S)
                if worker.problem:  # a call may have found the problem meanwhile
                    break

    async def _probe(self, worker: Worker) -> None:
        status, body, headers = await self._get(worker, "/health")
        self._on_health_reply(worker, body)
        if status != 200:
            raise (NotUpError if status == 503 else SetupError)(f"its /health answers with status {status}")
        role = worker.role
        match decoded(body):
            case {"role": "prefill" | "decode" as reported}:
                role = reported
        is_known = worker in self._model_headers and self._model_headers[worker] == headers.get(MODEL_HEADER)
        if worker.problem or role != worker.role or not is_known:
            await self._read_server_info(worker, headers)
        if role != worker.role:
            log.info("%s is now a %s worker", worker, role)
            worker.role, worker.has_switched = role, True

    async def _read_server_info(self, worker: Worker, health_headers: Mapping[str, str]) -> None:
        """Learns the worker's served name and bootstrap port, if it reports them.

        Without the port, the decode worker uses its own `--disaggregation-bootstrap-port`.
        """
        reply = await self._get(worker, "/server_info")
        if reply.status == 404:  # each release of SGLang has at least one of the two routes
            reply = await self._get(worker, "/get_server_info")
        match decoded(reply.body):
            case {"disaggregation_bootstrap_port": int(port)}:
                worker.found_bootstrap_port = port
            case _:
                worker.found_bootstrap_port = None
        worker.reported_name = served_name(reply.body if reply.status == 200 else None, health_headers)
        if reply.status >= 500:  # the next probe then asks again
            self._model_headers.pop(worker, None)
            return
        self._model_headers[worker] = health_headers.get(MODEL_HEADER)
        if worker.reported_name.name == UNKNOWN:
            log.warning("%s does not say which model it serves; does this router lack its --api-key?", worker)

    async def _get(self, worker: Worker, path: str) -> _Reply:
        headers = bearer(worker.api_key or self.settings.api_key)
        async with self.http.get(f"{worker.http}{path}", headers=headers, allow_redirects=False) as response:
            return _Reply(
                response.status, await read_at_most(response.content, MAX_INFO_BYTES), response.headers
            )

    def _on_health(self, worker: Worker, error: SetupError | None) -> None:
        problem = str(error) if error else None
        self._log_change(worker, problem, is_mistake=bool(error) and not isinstance(error, NotUpError))
        worker.problem = problem
        self.names.on_worker_change()

    @staticmethod
    def _on_health_reply(worker: Worker, health: bytes) -> None:
        """Reads whether the worker is draining or cordoned. SGLang's `/health` has no body."""
        reported = fields if isinstance(fields := decoded(health), dict) else {}
        is_draining = reported.get("status") == DRAINING
        worker.is_cordoned = reported.get("is_cordoned") is True
        if is_draining and not worker.is_draining:
            log.info("%s is draining", worker)
        worker.is_draining = is_draining

    def _abort_calls(self, worker: Worker) -> None:
        for timeout in self._calls.get(worker, ()):
            if not timeout.expired():
                timeout.reschedule(0)


def _served_name_of(worker: Worker) -> ServedName:
    assert worker.served  # a worker is usable only once it has been asked
    return worker.served


def _pair_by(keys: Mapping[Worker, Hashable]) -> dict[Worker, list[Worker]]:
    """Maps each prefill worker to the decode workers with an equal key, if it has any."""
    decodes: dict[Hashable, list[Worker]] = {}
    for worker, key in keys.items():
        if worker.role == "decode":
            decodes.setdefault(key, []).append(worker)
    return {each: decodes[key] for each, key in keys.items() if each.role == "prefill" and key in decodes}


async def _in_slices(body: BodyParts) -> AsyncIterator[bytes]:
    """Yields a large body in slices.

    Given it whole, aiohttp would hold a copy until the worker has read it.
    """
    for part in body:
        for start in range(0, len(part), LARGE_BODY_BYTES):
            yield bytes(part[start : start + LARGE_BODY_BYTES])


UNKNOWN = "unknown"  # the served name of workers that report none


class _ServerInfo(msgspec.Struct):
    model_path: str = UNKNOWN
    served_model_name: str | None = None
    has_explicit_name: bool = False
    fingerprint: str = ""
    adapters: dict[str, str] = {}
    lora_paths: list[Any] | dict[str, Any] | None = None
    tokenizer_digest: str | None = None
    api: dict[str, Any] = {}


def served_name(server_info: bytes | None, health_headers: Mapping[str, str]) -> ServedName:
    """Parses what a worker serves. `server_info` is None if the worker withheld it for lack of an API key."""
    try:
        if server_info is None:
            fields = dict(parse_qsl(health_headers.get(MODEL_HEADER, "")))
            info = msgspec.convert(fields, _ServerInfo, strict=False)
        else:
            info = msgspec.json.decode(server_info, type=_ServerInfo)
    except INVALID_JSON:
        info = _ServerInfo()
    name = info.served_model_name or info.model_path
    is_explicit = info.has_explicit_name or info.model_path not in (name, UNKNOWN)
    sglang_adapters = [each.get("lora_name") for each in info.lora_paths or () if isinstance(each, dict)]
    adapters = frozenset(each for each in (*info.adapters, *sglang_adapters) if isinstance(each, str))
    info.api.pop("default_bootstrap_port", None)
    text_handling = msgspec.json.encode([info.tokenizer_digest, info.api])
    return ServedName(name, is_explicit, info.fingerprint, adapters, text_handling)
