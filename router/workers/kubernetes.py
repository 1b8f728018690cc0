"""Discovers workers as Kubernetes pods, for `--service-discovery`.

`PodWatch` lists and watches pods on the API server, and retries for ever. `_Discovery` turns the pods that
match `--prefill-selector` and `--decode-selector` into workers of the `Registry`.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import aiohttp
import msgspec

from ...common.errors import SetupError
from ...common.net.address import Address
from ...common.net.http_client import Origin
from ...common.protocol.registration import WorkerRole
from .registration import MAX_WORKERS
from .registry import Registry
from .worker import Worker

WATCH_S = 30  # the API server ends each watch by then, so a longer silence means a dead connection
LATE_S = 10.0
_FIRST_RETRY_S, _LAST_RETRY_S = 0.2, 5.0

log = logging.getLogger(__name__)


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    uid: str = ""  # a list and a bookmark have only a resource version
    name: str = ""
    namespace: str = ""
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class _Condition(msgspec.Struct):
    type: str
    status: str


class _PodStatus(msgspec.Struct, rename={"ip": "podIP"}):
    phase: str = ""
    ip: str = ""
    conditions: list[_Condition] = []


class Pod(msgspec.Struct):
    """The few fields of a pod that matter. Parsing into the client library's classes would block the loop."""

    metadata: _Metadata
    status: _PodStatus = msgspec.field(default_factory=_PodStatus)

    def __str__(self) -> str:
        return f"pod {self.metadata.namespace}/{self.metadata.name}"

    @property
    def is_ready(self) -> bool:
        return _Condition("Ready", "True") in self.status.conditions

    @property
    def is_ending(self) -> bool:
        return bool(self.metadata.deletion_timestamp) or self.status.phase in ("Succeeded", "Failed")


class _Pods(msgspec.Struct):
    metadata: _Metadata
    items: list[Pod]


class _Event(msgspec.Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int
    message: str = ""


class _ApiServerError(Exception):
    def __init__(self, body: bytes | msgspec.Raw, status: int = 200) -> None:
        try:
            failure = msgspec.json.decode(body, type=_Failure)
        except (msgspec.DecodeError, UnicodeError):  # the answer came from a proxy
            failure = _Failure(status, repr(bytes(body)[:200]))
        super().__init__(f"status {failure.code}: {failure.message}")
        self.is_expiry = failure.code == 410


_WATCH_ERRORS = (_ApiServerError, aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError)


class PodWatch:
    """Follows pods through the Kubernetes API, with the credentials of the router's own pod."""

    def __init__(self, namespace: str | None) -> None:
        """Raises `SetupError` if the Kubernetes client is missing, or the router has no service account."""
        try:
            from kubernetes_asyncio import client, config
        except ImportError:
            raise SetupError(
                '--service-discovery needs the extra `kubernetes`: in a clone, pip install ".[kubernetes]"'
            ) from None
        self._configuration = client.Configuration()
        try:
            config.load_incluster_config(client_configuration=self._configuration)
        except (config.ConfigException, OSError) as error:
            raise SetupError(
                f"--service-discovery works only in a pod that has its service account's token: {error}"
            ) from None
        self._namespace = namespace
        self._list_pods: Any = None

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        from kubernetes_asyncio import client

        async with client.ApiClient(self._configuration) as connections:
            api = client.CoreV1Api(connections)
            self._list_pods = api.list_pod_for_all_namespaces
            if self._namespace:
                self._list_pods = partial(api.list_namespaced_pod, self._namespace)
            yield

    async def follow(
        self, selector: str, on_list: Callable[[list[Pod]], None], on_change: Callable[[Pod, bool], None]
    ) -> None:
        """Follows the pods that match a label selector, until it is cancelled.

        `on_list` gets all of them, at the start and after each failure. `on_change` gets one pod that has
        changed, and whether it was deleted.
        """
        problem, delay_s = "", _FIRST_RETRY_S
        while True:
            try:
                async with self._request_pods(selector) as body:
                    pods = msgspec.json.decode(await body.read(), type=_Pods)
                on_list(pods.items)
                log.info("%d pods have the labels %s", len(pods.items), selector)
                version = pods.metadata.resource_version
                while True:
                    version = await self._watch(selector, version, on_change)
                    problem, delay_s = "", _FIRST_RETRY_S
                    await asyncio.sleep(delay_s)  # avoids a busy loop if every watch ends at once
            except _WATCH_ERRORS as error:
                message = str(error) or type(error).__name__
                if message != problem:
                    is_routine = isinstance(error, _ApiServerError) and error.is_expiry
                    text = "the watch of pods with %s has failed, and the workers stay as they are: %s"
                    log.log(
                        logging.INFO if is_routine else logging.WARNING, text, selector, problem := message
                    )
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _LAST_RETRY_S)

    async def _watch(self, selector: str, version: str, on_change: Callable[[Pod, bool], None]) -> str:
        """Runs one watch request, and returns the resource version from which the next must continue."""
        options = {"watch": True, "allow_watch_bookmarks": True, "timeout_seconds": WATCH_S}
        async with self._request_pods(selector, resource_version=version, **options) as body:
            rest = b""
            async for chunk in body.iter_any():  # a pod's JSON may exceed aiohttp's limit on a line
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":
                        raise _ApiServerError(event.object)
                    pod = msgspec.json.decode(event.object, type=Pod)
                    version = pod.metadata.resource_version
                    if event.type != "BOOKMARK":
                        on_change(pod, event.type == "DELETED")
        return version

    @contextlib.asynccontextmanager
    async def _request_pods(self, selector: str, **options: object) -> AsyncIterator[aiohttp.StreamReader]:
        timeout = aiohttp.ClientTimeout(total=WATCH_S + LATE_S, connect=LATE_S)
        response = await self._list_pods(
            label_selector=selector, _preload_content=False, _request_timeout=timeout, **options
        )
        async with response:
            if response.status != 200:
                raise _ApiServerError(await response.read(), response.status)
            yield response.content


BOOTSTRAP_PORT_ANNOTATION = "sglang.ai/bootstrap-port"


def with_discovery(registry: Registry) -> Callable[[], Coroutine[None, None, None]]:
    """Returns the coroutine function that runs the registry, with pod discovery if that is enabled."""
    return _Discovery(registry).run if registry.settings.discovery.service_discovery else registry.run


@dataclass(frozen=True)
class _PodAddress:
    http: Origin
    bootstrap_port: str | None  # the annotation's text, not yet validated


class _Discovery:
    """Adds a pod when it first becomes ready, and removes it when it begins to terminate.

    In between, the registry judges the worker's health, because Kubernetes also marks a pod unready if its
    node has merely lost the control plane. Only a change of the pod changes the worker list, so an admin's
    changes last.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.settings.discovery
        self._watch = PodWatch(self._settings.service_discovery_namespace)
        self._joined: dict[tuple[WorkerRole, str], _PodAddress] = {}  # by the pod's uid

    async def run(self) -> None:
        async with self._watch.connected(), asyncio.TaskGroup() as tasks:
            tasks.create_task(self._registry.run())
            for role in get_args(WorkerRole):
                if labels := self._settings.labels_of(role):
                    handlers = partial(self._on_pod_list, role), partial(self._on_pod_change, role)
                    tasks.create_task(self._watch.follow(",".join(sorted(labels)), *handlers))

    def _on_pod_list(self, role: WorkerRole, pods: Iterable[Pod]) -> None:
        gone = {key for key in self._joined if key[0] == role}
        for pod in pods:
            gone.discard((role, pod.metadata.uid))
            self._on_pod_change(role, pod, False)
        for key in gone:
            self._leave(key)

    def _on_pod_change(self, role: WorkerRole, pod: Pod, is_deleted: bool) -> None:
        key, found = (role, pod.metadata.uid), None if is_deleted else self._find(role, pod)
        if key in self._joined and self._joined[key] != found:
            self._leave(key)
        if key in self._joined or not found or not pod.is_ready:
            return
        if len(self._joined) >= MAX_WORKERS:
            log.warning("%s is left out: the router has its limit of %d workers", pod, MAX_WORKERS)
            return
        if any((other, pod.metadata.uid) in self._joined for other in get_args(WorkerRole)):
            log.warning("%s matches both --prefill-selector and --decode-selector", pod)
        self._joined[key] = found
        log.info("%s is at %s", pod, found.http)
        self._registry.add(Worker(role, found.http, _parse_port(found.bootstrap_port, pod)))

    def _find(self, role: WorkerRole, pod: Pod) -> _PodAddress | None:
        if pod.is_ending or not pod.status.ip:
            return None
        address = Address(pod.status.ip, self._settings.service_discovery_port)
        port = pod.metadata.annotations.get(BOOTSTRAP_PORT_ANNOTATION) if role == "prefill" else None
        return _PodAddress(Origin.parse(address.url, str(pod)), port)

    def _leave(self, key: tuple[WorkerRole, str]) -> None:
        http = self._joined.pop(key).http
        # A pod's deletion may be reported after another pod has taken over its address.
        if all(found.http != http for found in self._joined.values()):
            self._registry.remove(http)


def _parse_port(text: str | None, pod: Pod) -> int | None:
    if text is None:
        return None
    if text.isascii() and text.isdigit() and len(text) <= 5 and 1 <= int(text) <= 65535:
        return int(text)
    message = "%s has %s: %r, which is no port; the worker is asked for its own"
    log.warning(message, pod, BOOTSTRAP_PORT_ANNOTATION, text[:20])
    return None
