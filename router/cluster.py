"""The router's links to its workers: finds each one, stays connected, and finds it again when it is lost."""

import asyncio
import functools
import logging
from random import Random

import aiohttp
import msgspec

from ..common.api.backend import ServedModel
from ..common.api.tokenizer import Tokenizer, load_tokenizer
from ..common.challenge import Challenge
from ..common.engine_client import EngineClient
from ..common.errors import SetupError
from ..common.messages import ToEngine, WorkerInfo
from ..common.settings import RouterSettings
from ..common.trust import Trust
from .dispatch import Dispatcher
from .pairing import misfit
from .workers import Life, Worker, workers_from

_RETRY_S = 0.2
_TOKENIZER_RETRY_S = 3.0  # a load may ask the model hub
_MAX_INFO_BYTES = 2**20

log = logging.getLogger(__name__)


class _NotUpError(SetupError):
    """What a worker that has yet to start looks like, as opposed to a mistake that waiting will not cure."""


class Cluster:
    def __init__(self, settings: RouterSettings, trust: Trust) -> None:
        self._settings = settings
        self._trust = trust
        self.workers = workers_from(settings)
        self.dispatcher = Dispatcher(self.workers, settings.policy, self._send, Random())
        self._clients = {
            worker: EngineClient(
                functools.partial(self.dispatcher.take_events, worker),
                functools.partial(self._take_health, worker),
                settings.health_check_timeout_secs,
            )
            for worker in self.workers
        }
        self._loading_tokenizer = asyncio.Lock()

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=self._settings.health_check_timeout_secs)
        # Nothing is kept between look-ups: a worker that returns may be at another IP address.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            await asyncio.gather(*(self._follow(worker, http) for worker in self.workers))

    async def _follow(self, worker: Worker, http: aiohttp.ClientSession) -> None:
        while True:
            try:
                info = await _fetch_info(worker, http, self._trust)
                credentials = self._trust.credentials_for(info.public_keys)
            except SetupError as error:
                self._take_health(worker, str(error), is_mistake=not isinstance(error, _NotUpError))
                await asyncio.sleep(_RETRY_S)
                continue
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
        self._clients[worker].send(message)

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


async def _fetch_info(worker: Worker, http: aiohttp.ClientSession, trust: Trust) -> WorkerInfo:
    challenge, url = Challenge(trust, "/server_info"), f"{worker.http.url}/server_info"
    try:
        async with http.get(url, headers=challenge.headers, allow_redirects=False) as response:
            if response.status == 503:
                raise _NotUpError("it is still loading (its /server_info answers with status 503)")
            if response.status != 200:
                status = f"its /server_info answers with status {response.status}"
                raise SetupError(f"{status}; is this a worker's HTTP port?")
            body = b""
            while len(body) < _MAX_INFO_BYTES and (chunk := await response.content.readany()):
                body += chunk
        challenge.check(response.headers, body)
        info = msgspec.json.decode(body, type=WorkerInfo)
    except TimeoutError:
        raise _NotUpError("its /server_info does not answer") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"its /server_info is not that of a Twostroke worker: {error}") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        raise _NotUpError(f"it cannot be reached: {cause}") from None
    if info.disaggregation_mode != worker.role:
        raise SetupError(f"it is given as --{worker.role}, but its role is {info.disaggregation_mode}")
    if worker.role == "prefill" and not (worker.given_bootstrap_port or info.disaggregation_bootstrap_port):
        raise SetupError("it advertises no bootstrap port")
    return info
