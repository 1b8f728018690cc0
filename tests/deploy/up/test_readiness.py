"""The readiness probe with which `up` waits for its router."""

import asyncio

from aiohttp import web

from support.servers.fake_servers import FakeServers
from twostroke.common.config.server import ServerSettings
from twostroke.deploy.up.probes import wait_until_ready


def test_a_degraded_router_is_not_ready_yet(tiny_tokenizer):
    statuses = ["ready", "degraded", "degraded"]

    async def answer(request):
        return web.json_response(
            {"workers": []} if request.path == "/workers" else {"status": statuses.pop()}
        )

    with FakeServers(tiny_tokenizer) as servers:
        router = servers.sglang_worker()
        router.answer = answer
        asyncio.run(wait_until_ready(router.url, ServerSettings(), is_router=True))
    assert not statuses
