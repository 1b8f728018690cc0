"""Tests real hand-offs between running workers. `up` does so at start-up, and `doctor` on request.

The requests go straight to the engines' token sockets. No router takes part, so no retry, single-role
fallback or local prefill can hide a failure.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from ...common.auth.cluster_key import ClusterKeys
from ...common.config.router import RouterSettings, WorkerUrl
from ...common.engine_client import EngineClient
from ...common.errors import SetupError
from ...common.net.address import Address, reachable_host
from ...common.net.http_client import open_session
from ...common.protocol.engine import EngineStats, Export, Import, ResetStats, Sampling, Submit, TokenEvent
from ...common.protocol.worker_info import WorkerInfo
from ...router.workers.server_info import fetch_info
from ...router.workers.worker import Worker, workers_from
from ...transfer.transports.rdma.base import RAIL_ADVICE
from ..process.environment import read_cluster_keys
from ..process.signals import first_of, until_one_fails
from ..up.settings import UpSettings

# Maps a fragment of a hand-off's error message to advice for the operator. The first match applies.
_ADVICE = {
    RAIL_ADVICE: "",  # The TCP ports work, and the message already has its own advice.
    "do not match": (
        "start both with the same model, --dtype, --quantization, --kv-cache-dtype, --page-size "
        "and transfer backend"
    ),
    "the bootstrap server": "decode must reach prefill's --advertise-host on --disaggregation-bootstrap-port",
    "no heartbeat from": "decode must reach prefill's --advertise-host on --disaggregation-control-port",
    "for a heartbeat": "decode must reach prefill's --advertise-host on --disaggregation-control-port",
    "cuda-ipc needs": "use --disaggregation-transfer-backend tcp",
    "transfer failed": "prefill must reach decode's --advertise-host on --disaggregation-transfer-port",
    "damaged": "something on the path changes bytes; do not serve from this pair, and try another backend",
}


def with_advice(failure: str) -> str:
    """Returns the error message, followed by advice if there is any for it."""
    advice = next((text for fragment, text in _ADVICE.items() if fragment in failure), "")
    return f"{failure}; {advice}" if advice else failure


class EngineConnection:
    """A connection to the engine of one replica of a worker. It carries one hand-off at a time."""

    def __init__(self, worker: Worker, info: WorkerInfo, silence_s: float) -> None:
        self.worker, self.info = worker, info
        self.client = EngineClient(self._on_events, self._on_health, silence_s)
        self.in_use = asyncio.Lock()
        self.has_answered = asyncio.Event()
        self._outcomes: asyncio.Queue[str | None] = asyncio.Queue()  # an error, or None for a token

    def address(self, port: int) -> Address:
        return Address(reachable_host(self.info.advertise_host, self.worker.http.host), port)

    async def stats(self) -> EngineStats:
        if (stats := await self.client.fresh_stats()) is None:
            raise SetupError(f"{self.worker} stopped answering")
        return stats

    async def next_outcome(self) -> None:
        """Returns when a decode engine sends a token. Raises when a request or the connection fails."""
        if failure := await self._outcomes.get():
            raise SetupError(failure)

    def _on_events(self, events: list[TokenEvent]) -> None:
        for event in events:
            if event.failure or self.worker.role == "decode":
                self._outcomes.put_nowait(event.failure.message if event.failure else None)

    def _on_health(self, problem: str | None) -> None:
        if problem is None:
            self.has_answered.set()
        else:
            hint = "" if self.has_answered.is_set() else "; is its --token-port open?"
            self._outcomes.put_nowait(f"{self.worker}: {problem}{hint}")


@contextlib.asynccontextmanager
async def connect_engines(
    workers: RouterSettings, keys: ClusterKeys, api_key: str | None, timeout_s: float, *, all_replicas: bool
) -> AsyncIterator[list[EngineConnection]]:
    """Connects to the engines of the workers that these router settings list, prefill workers first."""
    engines: list[EngineConnection] = []
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(open_session(workers, timeout_s))

        async def connect(worker: Worker) -> EngineConnection:
            try:
                info = await fetch_info(worker, http, keys, api_key)
                credentials = keys.credentials_for(info.public_keys)
            except SetupError as error:
                raise SetupError(f"{worker}: {error}") from None
            engine = EngineConnection(worker, info, timeout_s)
            running = engine.client.run(engine.address(info.token_port), info.boot_id, credentials)
            stack.callback(asyncio.create_task(running).cancel)
            await first_of(engine.has_answered.wait(), engine.next_outcome())
            return engine

        for worker in workers_from(workers):
            engines.append(first := await connect(worker))
            for dp_rank in range(1, first.info.dp_size if all_replicas else 1):
                engines.append(await connect(replace(worker, dp_rank=dp_rank)))
        yield engines


async def hand_off(
    prefill: EngineConnection, decode: EngineConnection, prompt: list[int], *, checksum: bool
) -> None:
    """Sends one prompt to both engines, and returns once the decode engine has its KV pages.

    A random cache salt keeps real requests from reusing those pages.
    """
    port = prefill.worker.given_bootstrap_port or prefill.info.disaggregation_bootstrap_port
    assert port is not None
    room, salt = secrets.randbits(63), secrets.token_bytes(16)
    for engine, handoff in ((decode, Import(room, prefill.address(port), checksum)), (prefill, Export(room))):
        engine.client.send(Submit(str(room), prompt, Sampling(1), handoff, hash_seed=salt, is_probe=True))
    await first_of(prefill.next_outcome(), decode.next_outcome())


async def check_handoffs(urls: Mapping[str, Sequence[WorkerUrl]], settings: UpSettings) -> None:
    """Hands off a one-token prompt, with a checksum, from every prefill engine to every decode engine.

    The workers must not have served any request yet, because their counters are reset afterwards.
    """
    if not urls["prefill"] or settings.engine.debug_tensor_dump_output_folder:
        return  # One worker has no hand-off, and a tensor dump must begin with the user's first request.
    workers = RouterSettings(prefill=tuple(urls["prefill"]), decode=tuple(urls["decode"]))
    timeout_s = settings.frozen_after_s

    async def check(prefill: EngineConnection, decode: EngineConnection) -> None:
        async with prefill.in_use, decode.in_use:
            try:
                async with asyncio.timeout(timeout_s):
                    await hand_off(prefill, decode, [0], checksum=True)
            except (SetupError, TimeoutError) as error:
                cause = with_advice(str(error)) or f"no answer came within {timeout_s:g} s"
                raise SetupError(
                    f"a test hand-off over {prefill.info.disaggregation_transfer_backend} from the "
                    f"{prefill.worker} on {prefill.info.device} to the {decode.worker} on "
                    f"{decode.info.device} failed: {cause}"
                ) from None

    connecting = connect_engines(workers, read_cluster_keys(), settings.api_key, timeout_s, all_replicas=True)
    async with connecting as engines:
        prefills, decodes = ([e for e in engines if e.worker.role == role] for role in ("prefill", "decode"))
        await until_one_fails(*itertools.starmap(check, itertools.product(prefills, decodes)))
        for engine in engines:
            engine.client.send(ResetStats())
            await engine.stats()  # An engine handles messages in order, so this reply confirms the reset.
