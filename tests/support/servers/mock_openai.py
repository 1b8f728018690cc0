"""The base of the mock OpenAI servers in the tests of `twostroke bench`. A subclass defines `complete`."""

import contextlib

from aiohttp import web


class MockOpenAi:
    ends_with_client = False  # whether an answer stops when its client has gone

    @contextlib.asynccontextmanager
    async def running(self, tls=None):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
        runner = web.AppRunner(app, handler_cancellation=self.ends_with_client)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024, ssl_context=tls).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def models(self, request):
        return web.json_response({"data": [{"id": "mock"}]})
