"""Fetches a worker's `/server_info` and `/tokenizer` over HTTP, and validates them before they are used."""

import aiohttp
import msgspec

from ...common.auth.cluster_key import ClusterKeys
from ...common.auth.route_access import bearer
from ...common.auth.signed_http import Challenge
from ...common.errors import SetupError
from ...common.net.http_client import CALL_ERRORS, NotUpError, read_at_most, to_setup_error
from ...common.protocol.worker_info import WorkerInfo
from .worker import Worker

MAX_INFO_BYTES = 4 * 2**20
MAX_TOKENIZER_BYTES = 256 * 2**20
_TOKENIZER_TIMEOUT = aiohttp.ClientTimeout(total=120, sock_connect=10, sock_read=10)


async def fetch_info(
    worker: Worker,
    http: aiohttp.ClientSession,
    cluster_keys: ClusterKeys,
    api_key: str | None = None,
    unsplit: bool = False,
) -> WorkerInfo:
    """Returns the worker's description. Raises `NotUpError` if it is not up yet, or else `SetupError`."""
    challenge, url = (
        Challenge(cluster_keys, "/server_info"),
        f"{worker.http}/server_info?dp_rank={worker.dp_rank}",
    )
    headers = _credentials(worker, challenge, cluster_keys, api_key)
    try:
        async with http.get(url, headers=headers, allow_redirects=False) as response:
            status = f"its /server_info answers with status {response.status}"
            if response.status == 503:
                raise NotUpError(f"it is still loading ({status})")
            if response.status == 401:
                raise SetupError(
                    f"{status}; give it the router's {'cluster' if cluster_keys.keys else 'API'} key"
                )
            if response.status != 200:
                raise SetupError(f"{status}; is this a worker's HTTP port?")
            body = await read_at_most(response.content, MAX_INFO_BYTES)
        # The body is parsed first, so that a server that is not a worker causes no error about keys.
        info = msgspec.json.decode(body, type=WorkerInfo)
        challenge.check(response.headers, body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SetupError(
            f"its /server_info is not that of a Twostroke worker ({error}); SGLang's workers need --mini-lb"
        ) from None
    except CALL_ERRORS as error:
        raise to_setup_error(error) from None
    _check(worker, info, unsplit)
    info.api.check_parser_names()
    return info


async def fetch_tokenizer(
    worker: Worker, http: aiohttp.ClientSession, cluster_keys: ClusterKeys, api_key: str | None
) -> bytes:
    """Downloads a `Tokenizer.snapshot`. The caller checks it against the digest in `/server_info`."""
    headers = _credentials(worker, Challenge(cluster_keys, "/tokenizer"), cluster_keys, api_key)
    try:
        async with http.get(
            f"{worker.http}/tokenizer", headers=headers, allow_redirects=False, timeout=_TOKENIZER_TIMEOUT
        ) as response:
            if response.status != 200:
                raise SetupError(f"its /tokenizer answers with status {response.status}")
            return await read_at_most(response.content, MAX_TOKENIZER_BYTES)
    except CALL_ERRORS as error:
        raise to_setup_error(error) from None


def _credentials(
    worker: Worker, challenge: Challenge, cluster_keys: ClusterKeys, api_key: str | None
) -> dict[str, str]:
    # With a cluster key, a signature replaces the API key, so an impostor at this address never sees that
    # key.
    return challenge.headers | ({} if cluster_keys.keys else bearer(worker.api_key or api_key))


def _check(worker: Worker, info: WorkerInfo, unsplit: bool) -> None:
    """Raises `SetupError` if the worker is not what the router was told it is."""
    role = info.role or info.disaggregation_mode
    if unsplit:
        if (role, worker.role) != ("null", "decode"):
            raise SetupError("this router has no pools; for those, start `up` with --prefill and --decode")
    elif role == "null" or not (worker.has_switched or worker.role in (role, info.disaggregation_mode)):
        raise SetupError(f"it is given as --{worker.role}, but its role is {role}")
    if role == "prefill" and not (worker.given_bootstrap_port or info.disaggregation_bootstrap_port):
        raise SetupError("it advertises no bootstrap port")
    if info.dp_rank != worker.dp_rank:
        raise SetupError(f"it was asked for replica {worker.dp_rank}, and described replica {info.dp_rank}")
    if info.dp_size > 1 and worker.given_bootstrap_port:
        raise SetupError(
            f"each of its {info.dp_size} replicas has its own bootstrap port; "
            f"leave {worker.given_bootstrap_port} out of --prefill"
        )
