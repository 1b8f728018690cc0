"""The routes that read and delete stored responses, and the step that loads a request's stored input.

`common/api/app.py` adds these routes on routers and on workers. `POST /v1/responses` is among the generation
routes in `common/api/routes.py`, which calls `load_body`.
"""

import asyncio

from fastapi import FastAPI, Request, Response

from ..http.middleware import body_lease
from .body import ResponsesBody
from .items import ItemReference
from .request import LoadedBody
from .store.responses import ResponseStore

_MAX_INLINE_BYTES = 32_768  # more stored items than this are parsed on a thread


async def load_body(request: Request, body: ResponsesBody) -> LoadedBody:
    """Reads the stored items that a body refers to, and checks that its response could be stored."""
    store: ResponseStore = request.app.state.response_store
    references = {index: item.id for index, item in enumerate(body.items) if isinstance(item, ItemReference)}
    stored = await store.load_input(body.previous_response_id, references)
    if body.store and request.scope["path"] == "/v1/responses":
        await store.check_writable()
    await body_lease(request).charge_stored_input(stored.num_bytes)
    if stored.num_bytes > _MAX_INLINE_BYTES:
        return await asyncio.to_thread(LoadedBody.of, body, stored, store)
    return LoadedBody.of(body, stored, store)


def add_store_routes(app: FastAPI, store: ResponseStore) -> None:
    """Adds the routes, and gives the app the store that `load_body` reads."""
    app.state.response_store = store

    @app.get("/v1/responses/{response_id}", summary="Get a stored response")
    async def retrieve(response_id: str, request: Request) -> Response:
        query = request.query_params
        includes = query.getlist("include[]") + query.getlist("include")
        return Response(await store.retrieve(response_id, query, includes), media_type="application/json")

    @app.delete("/v1/responses/{response_id}", summary="Delete a stored response")
    async def delete(response_id: str) -> Response:
        return Response(await store.delete(response_id), media_type="application/json")

    @app.get("/v1/responses/{response_id}/input_items", summary="List a stored response's input")
    async def list_input_items(response_id: str, request: Request) -> Response:
        page = await store.list_input_items(response_id, request.query_params)
        return Response(page, media_type="application/json")
