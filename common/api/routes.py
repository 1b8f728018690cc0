"""The routes that use the model or its tokenizer. A request enters a router or a worker here.

A generation route reads and parses the body, picks the model, loads any images, and builds an `ApiRequest`,
which validates the fields and tokenises the prompts. The route then returns a `RequestHandler`, which submits
the prompts and writes the response. Slow steps run on a thread, because work on the event loop delays every
open stream.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request, Response

from ..protocol.engine import Failure, Refuse
from .anthropic.body import CountTokensBody, MessagesBody
from .anthropic.messages import MessagesRequest, count_tokens
from .backend import Backend, ServedModel
from .errors import ApiError, internal_error
from .generation import GenerationBody
from .http.body import Fields, Schema, openapi_body, parse
from .http.body_budget import check_text_size
from .http.drain import draining_error
from .http.json_encoding import json_slices
from .http.middleware import ARRIVED_BEFORE_DRAIN, REQUEST_ID, body_lease, read_body
from .http.request_log import RequestLog, RequestRecord
from .images.sources import ImageSource
from .inputs.bootstrap_fields import first_handoff, handoff_role
from .inputs.request import ApiRequest
from .openai.chat import ChatBody, ChatRequest
from .openai.completions import CompletionBody, CompletionRequest
from .openai.embeddings import EmbeddingBody, EmbeddingRequest
from .request_handler import RequestHandler
from .responses.body import ResponsesBody
from .responses.request import ResponsesRequest, count_input_tokens
from .responses.routes import load_body
from .sglang.generate import GenerateBody, GenerateRequest
from .sglang.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize
from .structured_output.sandbox import MAX_SLOW_CHECKS

_COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
_MAX_INLINE_BYTES = 4096  # a larger body takes over a millisecond to tokenise, so a thread handles it
# A body of up to this size is parsed on the event loop, because a thread would take longer than the work. A
# prompt of token ids needs no tokenising, so it does not count towards `_MAX_INLINE_BYTES`.
_MAX_INLINE_PARSE_BYTES = 32_768
_MAX_INLINE_SEARCH_BYTES = (
    2**20
)  # a larger body may have so many parts that a thread must look for its images
_BYTES_PER_TOKEN_ID = 8  # six digits, a comma and a space

# These bodies are the examples in the OpenAPI document.
_CHAT = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 64}
_COMPLETION = {"prompt": "Three rivers:", "max_tokens": 16}
_EMBEDDING = {"input": "A river"}
_RESPONSE = {"input": "Name three rivers.", "max_output_tokens": 64}
_GENERATE = {"text": "Three rivers:", "sampling_params": {"max_new_tokens": 16}}

# Requests with a grammar have their own threads, so that they never delay the tokenising of a long prompt.
# Grammars that are slow to check can occupy only half of these threads.
_grammar_threads = ThreadPoolExecutor(2 * MAX_SLOW_CHECKS, "grammar")

T = TypeVar("T")


class _ParsedBody(NamedTuple):
    body: Any
    num_bytes: int
    is_large: bool  # whether it is too large to process on the event loop


class _Inputs(NamedTuple):
    """A request's body with everything that it refers to, and the model version that can take it."""

    loaded: Any  # the body, or for the Responses API a `LoadedBody`
    model: ServedModel
    is_large: bool
    has_images: bool


class AbortBody(Fields):
    rid: str = ""
    abort_all: bool = False


def add_model_routes(app: FastAPI, backend: Backend, request_log: RequestLog) -> None:
    """Adds the generation, embedding and tokenizer routes, and `/abort_request`."""
    running: set[RequestHandler] = set()

    def add_engine_route(
        route: str, schema: type[Fields], request_type: type[ApiRequest], summary: str, example: object
    ) -> None:
        method, path = route.split()

        async def answer(request: Request) -> Response:
            with _recording(request_log, request, path) as record:
                api_request = await _prepare(request, backend, schema, request_type)
            record.on_tokenized(api_request)
            return RequestHandler(backend, record, running, api_request)

        extra = openapi_body(schema, example, streams="stream" in schema.__struct_fields__)
        app.add_api_route(path, answer, methods=[method], summary=summary, openapi_extra=extra)

    def add_text_route(
        path: str, schema: type[Fields], run: Callable[[Any, ServedModel], Any], summary: str, example: Any
    ) -> None:
        async def answer(request: Request) -> Response:
            return await _answer_from_tokenizer(request, backend, schema, run)

        app.post(path, summary=summary, openapi_extra=openapi_body(schema, example))(answer)

    add_engine_route("POST /v1/chat/completions", ChatBody, ChatRequest, "Answer a chat", _CHAT)
    add_engine_route(
        "POST /v1/completions", CompletionBody, CompletionRequest, "Continue prompts", _COMPLETION
    )
    add_engine_route("POST /v1/responses", ResponsesBody, ResponsesRequest, "Create a response", _RESPONSE)
    add_text_route("/v1/responses/input_tokens", ResponsesBody, count_input_tokens, "Count input", _RESPONSE)
    add_engine_route("POST /v1/messages", MessagesBody, MessagesRequest, "Answer as Anthropic does", _CHAT)
    for route in ("POST /generate", "PUT /generate"):
        add_engine_route(route, GenerateBody, GenerateRequest, "Generate, as SGLang does", _GENERATE)
    add_engine_route("POST /v1/embeddings", EmbeddingBody, EmbeddingRequest, "Embed texts", _EMBEDDING)
    for v1 in ("", "/v1"):
        add_text_route(f"{v1}/tokenize", TokenizeBody, tokenize, "Text to token ids", {"prompt": "A river"})
        add_text_route(f"{v1}/detokenize", DetokenizeBody, detokenize, "Ids to text", {"tokens": [64, 65]})

    @app.post(
        _COUNT_TOKENS_PATH,
        summary="Count the prompt of a Messages request",
        openapi_extra=openapi_body(CountTokensBody, {"messages": _CHAT["messages"]}),
    )
    async def count_message_tokens(request: Request) -> Response:
        with _recording(request_log, request, _COUNT_TOKENS_PATH) as record:
            response = await _answer_from_tokenizer(request, backend, CountTokensBody, count_tokens)
        record.end(200)
        return response

    @app.post(
        "/abort_request", summary="End requests early", openapi_extra=openapi_body(AbortBody, {"rid": "mine"})
    )
    async def abort(request: Request) -> Response:
        body = (await _parse_body(request, AbortBody)).body
        for handler in running:
            handler.abort(None if body.abort_all else body.rid)
        return Response()


@contextlib.contextmanager
def _recording(request_log: RequestLog, request: Request, route: str) -> Iterator[RequestRecord]:
    """Begins a request's record, and ends it only if the block raises an exception."""
    record = RequestRecord(request_log, request.method, route, request.headers, request.scope[REQUEST_ID])
    try:
        yield record
    except ApiError as error:
        record.end(error.status, error)
        raise
    except Exception as error:
        record.end(500, internal_error(error))
        raise


async def _answer_from_tokenizer(
    request: Request, backend: Backend, schema: type[Fields], run: Callable[[Any, ServedModel], Any]
) -> Response:
    """Answers a request that needs no engine with the JSON of what `run` returns."""
    body = (parsed := await _parse_body(request, schema)).body
    loaded, model, is_large, _ = await _load_inputs(request, backend, parsed, backend.model(body.model))
    reply = await _run(lambda: b"".join(json_slices(run(loaded, model))), body, is_large)
    return Response(reply, media_type="application/json")


async def _prepare(
    request: Request, backend: Backend, schema: type[Fields], request_type: type[ApiRequest]
) -> ApiRequest:
    """Turns an HTTP request into a validated and tokenised `ApiRequest`, or raises an `ApiError`."""
    role = handoff_role(backend.role, request.headers)
    body = (parsed := await _parse_body(request, schema)).body
    model = backend.choose_model(body.model)

    def build() -> ApiRequest:
        return request_type(loaded, model, role)

    try:
        if not request.scope[ARRIVED_BEFORE_DRAIN]:  # checked this late so that the peer can be told below
            raise draining_error()
        loaded, model, is_large, has_images = await _load_inputs(request, backend, parsed, model)
        api_request = await _run(build, body, is_large)
        # While the request was built, its model version may have left, or may turn out to lack its adapter.
        # It is then built again, with the tokenizer and chat template of another version.
        while (
            latest := backend.choose_model(body.model, model, api_request.adapters, has_images)
        ) is not model:
            model = latest
            api_request = await _run(build, body, is_large=True)
    except ApiError as error:
        # Behind a proxy, another worker has the other half of the hand-off, and must not wait for this one.
        if handoff := first_handoff(body, role, model.options.default_bootstrap_port):
            backend.refuse(Refuse(handoff, Failure(error.status, str(error))))
        raise
    return api_request


async def _parse_body(request: Request, schema: type[Schema]) -> _ParsedBody:
    raw = await read_body(request)
    if len(raw) > _MAX_INLINE_PARSE_BYTES:
        return _ParsedBody(await asyncio.to_thread(parse, raw, schema), len(raw), True)
    body = parse(raw, schema)
    is_large = len(raw) - _BYTES_PER_TOKEN_ID * body.num_plain_token_ids > _MAX_INLINE_BYTES
    return _ParsedBody(body, len(raw), is_large)


async def _load_inputs(
    request: Request, backend: Backend, parsed: _ParsedBody, model: ServedModel
) -> _Inputs:
    """Loads any images, and the stored items that a Responses body refers to, which add to its size."""
    loaded, num_bytes, is_large = parsed
    body, num_copies = parsed.body, 1
    if isinstance(body, ResponsesBody):
        loaded, num_copies = await load_body(request, body), 2  # the request keeps its items as JSON too
        num_bytes += loaded.stored.num_bytes
        is_large = is_large or loaded.stored.num_bytes > _MAX_INLINE_BYTES
    sources: list[ImageSource] = []
    if isinstance(body, GenerationBody | GenerateBody):
        sources = (
            await asyncio.to_thread(loaded.image_sources)
            if num_bytes > _MAX_INLINE_SEARCH_BYTES
            else loaded.image_sources()
        )
    image_chars = sum(len(source.location) for source in sources)
    check_text_size(num_bytes - image_chars)
    if sources:
        if (model := backend.choose_model(body.model, model, (), True)).images is None:
            raise sources[0].error(f"the model {model.name!r} takes no images")
        (lease := body_lease(request)).charge_images(num_copies * image_chars, from_body_bytes=image_chars)
        body.images.by_marker = await request.app.state.image_loader.load(sources, lease)
    return _Inputs(loaded, model, is_large or bool(sources), bool(sources))


async def _run(work: Callable[[], T], body: Fields, is_large: bool) -> T:
    """Runs `work` on a thread if the body is large or has a grammar, and otherwise on the event loop."""
    if not (is_large or body.needs_grammar_check):
        return work()
    return await asyncio.get_running_loop().run_in_executor(
        _grammar_threads if body.needs_grammar_check else None, work
    )
