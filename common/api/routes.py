"""The routes that put the model or its tokenizer to work, and the one that stops them.

Describes a route's body for OpenAPI. Routes read their bodies themselves, so FastAPI cannot.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from ..protocol.engine import Failure, Refuse
from .backend import Backend, ServedModel
from .errors import ApiError, client_left, internal_error
from .http.body import Fields, Schema, parse
from .http.drain import draining_error
from .http.json_encoding import json_slices
from .http.middleware import read_body
from .http.request_log import RequestLog, RequestRecord
from .inputs.bootstrap_fields import first_handoff, handoff_role
from .inputs.request import ApiRequest
from .openai.chat import ChatBody, ChatRequest
from .openai.completions import CompletionBody, CompletionRequest
from .openai.embeddings import EmbeddingBody, EmbeddingRequest
from .request_handler import RequestHandler
from .sglang.generate import GenerateBody, GenerateRequest
from .sglang.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize
from .structured_output.sandbox import MAX_SLOW_CHECKS

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": "integer"},
            },
        }
    },
}


def openapi_body(schema: type, example: object, *, streams: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    (root,), definitions = msgspec.json.schema_components([schema], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        node = definitions[node["$ref"]] if "$ref" in node else node
        return {name: inlined(value) for name, value in node.items()}

    def error(description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": _ERROR}}}

    body = {"required": True, "content": {"application/json": {"schema": inlined(root), "example": example}}}
    responses = {"4XX": error("The request is refused"), "5XX": error("It cannot be served now")}
    if streams:
        responses["200"] = {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
    return {"requestBody": body, "responses": responses}


ARRIVED_BEFORE_DRAIN = "twostroke.is_in_time"  # in a scope: whether the request came before a drain began
_MAX_INLINE_BYTES = 4096  # a larger body takes over a millisecond to tokenise, so a thread does it
_CHAT = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 64}
_COMPLETION = {"prompt": "Three rivers:", "max_tokens": 16}
_GENERATE = {"text": "Three rivers:", "sampling_params": {"max_new_tokens": 16}}

# Their own, so that slow grammars never keep a long prompt waiting. Slow ones can hold only half of them.
_grammar_threads = ThreadPoolExecutor(2 * MAX_SLOW_CHECKS, "grammar")

T = TypeVar("T")


class AbortBody(Fields):
    rid: str = ""
    abort_all: bool = False


def add_model_routes(app: FastAPI, backend: Backend, request_log: RequestLog) -> None:
    running: set[RequestHandler] = set()

    def add_job_route(
        method: str, path: str, schema: type[Fields], kind: type[ApiRequest], summary: str, example: object
    ) -> None:
        async def output(request: Request) -> Response:
            entry, body, model = RequestRecord(request_log, method, path, request.headers), None, None

            def build(body: Fields) -> ApiRequest:
                assert model
                if not request.scope[ARRIVED_BEFORE_DRAIN]:  # only now, since the body names whom to tell
                    raise draining_error()
                return kind(body, model, role)

            try:
                role = handoff_role(backend.role, request.headers)
                body, is_large = await _read(request, schema)
                name = _model_named_in(body)
                model = backend.choose_model(name)
                job = await _work_on(body, is_large, build)
                while (model := backend.choose_model(name, model, job.adapters)) is not job.model:
                    job = await _on_a_thread(body, build)  # its version has left, or lacks an adapter
            except ApiError as error:
                entry.end(error.status, error)
                if (
                    body
                    and model
                    and (handoff := first_handoff(body, role, model.options.default_bootstrap_port))
                ):
                    backend.refuse(Refuse(handoff, Failure(error.status, str(error))))
                raise
            except Exception as error:
                entry.end(500, internal_error(error))
                raise
            entry.on_tokenized(job)
            return RequestHandler(backend, entry, running, job)

        extra = openapi_body(schema, example, streams="stream" in schema.__struct_fields__)
        app.add_api_route(path, output, methods=[method], summary=summary, openapi_extra=extra)

    def add_text_route(
        path: str,
        schema: type[Schema],
        work: Callable[[Schema, ServedModel], Any],
        summary: str,
        example: object,
    ) -> None:
        async def output(request: Request) -> Response:
            body, is_large = await _read(request, schema)
            model = backend.model(_model_named_in(body))
            reply = await _work_on(body, is_large, lambda body: b"".join(json_slices(work(body, model))))
            return Response(reply, media_type="application/json")

        app.add_api_route(
            path, output, methods=["POST"], summary=summary, openapi_extra=openapi_body(schema, example)
        )

    add_job_route("POST", "/v1/chat/completions", ChatBody, ChatRequest, "Answer a chat", _CHAT)
    add_job_route(
        "POST", "/v1/completions", CompletionBody, CompletionRequest, "Continue prompts", _COMPLETION
    )
    for method in ("POST", "PUT"):
        add_job_route(
            method, "/generate", GenerateBody, GenerateRequest, "Generate, as SGLang does", _GENERATE
        )
    add_job_route(
        "POST", "/v1/embeddings", EmbeddingBody, EmbeddingRequest, "Embed texts", {"input": "A river"}
    )
    for prefix in ("", "/v1"):
        add_text_route(
            f"{prefix}/tokenize", TokenizeBody, tokenize, "Text to token ids", {"prompt": "A river"}
        )
        add_text_route(
            f"{prefix}/detokenize", DetokenizeBody, detokenize, "Ids to text", {"tokens": [64, 65]}
        )

    @app.post(
        "/abort_request", summary="End requests early", openapi_extra=openapi_body(AbortBody, {"rid": "mine"})
    )
    async def abort(request: Request) -> Response:
        body, _ = await _read(request, AbortBody)
        for exchange in running:
            exchange.abort(None if body.abort_all else body.rid)
        return Response()


def _model_named_in(body: Any) -> str | None:
    """Every body that needs a model has the field `model`."""
    name: str | None = body.model
    return name


async def _read(request: Request, schema: type[Schema]) -> tuple[Schema, bool]:
    """Returns the parsed body, and whether it is too large to work on in the event loop."""
    try:
        raw = await read_body(request)
    except ClientDisconnect:
        raise client_left() from None
    is_large = len(raw) > _MAX_INLINE_BYTES
    body = await asyncio.to_thread(parse, raw, schema) if is_large else parse(raw, schema)
    return body, is_large


async def _work_on(body: Schema, is_large: bool, work: Callable[[Schema], T]) -> T:
    """Keeps slow work off the event loop, where it would pause every stream."""
    return await _on_a_thread(body, work) if is_large or body.is_slow else work(body)


async def _on_a_thread(body: Schema, work: Callable[[Schema], T]) -> T:
    threads = _grammar_threads if body.is_slow else None
    return await asyncio.get_running_loop().run_in_executor(threads, work, body)
