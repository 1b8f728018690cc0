"""Asks a worker what it is, and checks the answer before the router admits it."""

import aiohttp
import msgspec

from ..common.challenge import Challenge
from ..common.errors import SetupError
from ..common.messages import WorkerInfo
from ..common.trust import Trust
from .workers import Worker

_MAX_INFO_BYTES = 2**20


class NotUpError(SetupError):
    """What a worker that has yet to start looks like, as opposed to a mistake that waiting will not cure."""


async def fetch_info(worker: Worker, http: aiohttp.ClientSession, trust: Trust) -> WorkerInfo:
    challenge, url = (
        Challenge(trust, "/server_info"),
        f"{worker.http.url}/server_info?dp_rank={worker.dp_rank}",
    )
    try:
        async with http.get(url, headers=challenge.headers, allow_redirects=False) as response:
            if response.status == 503:
                raise NotUpError("it is still loading (its /server_info answers with status 503)")
            if response.status != 200:
                status = f"its /server_info answers with status {response.status}"
                raise SetupError(f"{status}; is this a worker's HTTP port?")
            body = b""
            while len(body) < _MAX_INFO_BYTES and (chunk := await response.content.readany()):
                body += chunk
        challenge.check(response.headers, body)
        info = msgspec.json.decode(body, type=WorkerInfo)
    except TimeoutError:
        raise NotUpError("its /server_info does not answer") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"its /server_info is not that of a Twostroke worker: {error}") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        raise NotUpError(f"it cannot be reached: {cause}") from None
    _check(worker, info)
    return info


def _check(worker: Worker, info: WorkerInfo) -> None:
    if info.disaggregation_mode != worker.role:
        raise SetupError(f"it is given as --{worker.role}, but its role is {info.disaggregation_mode}")
    if worker.role == "prefill" and not (worker.given_bootstrap_port or info.disaggregation_bootstrap_port):
        raise SetupError("it advertises no bootstrap port")
    if info.dp_rank != worker.dp_rank:
        raise SetupError(f"it was asked for replica {worker.dp_rank}, and described replica {info.dp_rank}")
    if info.dp_size > 1 and worker.given_bootstrap_port:
        raise SetupError(
            f"each of its {info.dp_size} replicas has its own bootstrap port; "
            f"leave {worker.given_bootstrap_port} out of --prefill"
        )
