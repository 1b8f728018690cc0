"""An HTTP server on loopback that serves image files, redirects and stalls."""

import asyncio

from aiohttp import web

from .fake_servers import AppServer


class ImageServer(AppServer):
    """Serves `files` by name. `paths` lists what was asked for, as it was sent."""

    def __init__(self, host="127.0.0.1", settings=None, **files):
        self.files, self.paths = files, []
        app = web.Application()
        app.router.add_get("/{name}", self._answer)
        super().__init__(app, host, settings=settings)

    def redirect_to(self, url):
        self.files[name := f"redirect{len(self.files)}"] = url
        return f"{self.url}/{name}"

    async def _answer(self, request):
        self.paths.append(request.raw_path)
        name = request.match_info["name"]
        if name == "stall":
            await asyncio.Future()
        if name == "endless":
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(bytes(2**16))
        if isinstance(file := self.files.get(name), str):
            return web.Response(status=302, headers={"Location": file})
        return (
            web.Response(status=404) if file is None else web.Response(body=file, content_type="text/plain")
        )
