"""The costliest requests that the API's limits allow, for `request_cost.py` to send.

A case builds its request from a function `size`, which returns its argument at full size, and a tenth of it
for the small request. Each case scales one dimension, so that the small request is a tenth of the work.
"""

import contextlib
import http.client
import json
import resource
import socket
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

CONTEXT_LENGTH = 32_768
VOCAB_SIZE = 8192
_LONGEST_TOKEN = 265  # 256 spaces

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SERVED = frozenset({200})
SERVED_OR_REFUSED = frozenset({200, 400, 404, 413, 431})
_LARGE = 15 * 10**6  # bytes that fit in a body
_MAX_TEXT = 2**21
_MAX_BATCH = 2048
_MANY_VALUES = 500_000  # just within the limit on JSON values, as the next is for token ids
_MANY_TOKEN_IDS = 4_000_000
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"

# Fields whose value has a small, fixed bound, and changes the work by no more than a constant factor.
FIXED_SIZE_FIELDS = frozenset(
    {
        *("temperature", "top_k", "top_p", "min_p", "seed", "sampling_seed", "priority", "best_of"),
        *("max_completion_tokens", "min_new_tokens"),  # other names of fields that have a case
        *("ignore_eos", "no_stop_trim", "skip_special_tokens", "add_special_tokens", "abort_all"),
        *("stream_options", "include_usage", "continuous_usage_stats", "dimensions", "encoding_format"),
        *("continue_final_message", "separate_reasoning", "stream_reasoning", "parallel_tool_calls"),
        *("role", "type", "strict"),
        *("add_generation_prompt", "prefix", "enabled", "exclude", "include_reasoning", "mode", "request_id"),
        *("include_stop_str_in_output", "return_tokens_as_token_ids", "truncation_side", "json_object"),
        *("disable_any_whitespace", "disable_additional_properties", "thinking_token_budget"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern"),
        *("is_error", "status", "media_type", "citations", "caller", "clear_at", "defer_loading", "effort"),
        *("disable_parallel_tool_use", "budget_tokens", "display", "keep", "value"),
        *("stop_sequences", "output_format"),  # the Messages API's other names of fields that have a case
        *("store", "phase", "summary", "generate_summary", "prompt_cache_options"),
    }
)

Size = Callable[[int], int]
Body = dict[str, Any]


class Traffic(NamedTuple):
    statuses: frozenset[int]
    sent_bytes: int
    received_bytes: int
    reply_end: bytes = b""


Sender = Callable[[str], Traffic]  # takes the router's URL


@dataclass(frozen=True)
class Case:
    name: str
    make_sender: Callable[[Size], Sender]
    statuses: frozenset[int] = SERVED
    is_attention_bound: bool = False  # the model's own work grows with the square of one sequence's length
    decoded_pixels: int = 0  # the most pixels that the engine decodes at one time
    path: str = ""
    make_body: Callable[[Size], Body] | None = None

    @classmethod
    def of_json(cls, name: str, path: str, make_body: Callable[[Size], Body], **more: Any) -> Self:
        def make_sender(size: Size) -> Sender:
            return partial(post, path=path, body=_json(make_body(size)))

        return cls(name, make_sender, path=path, make_body=make_body, **more)

    def prepare(self, scale: float) -> Sender:
        """Builds the request beforehand, so that building it is not measured."""
        return self.make_sender(lambda full: max(1, int(full * scale)))


def post(url: str, path: str, body: bytes, headers: dict[str, str] | None = None) -> Traffic:
    """Reads the reply without keeping it. An error event in a stream counts as the status 500."""
    headers = {"Content-Type": "application/json"} | (headers or {})
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as client:
        with contextlib.suppress(ConnectionError):  # a server may refuse a request before it has all of it
            client.request("POST", path, body, headers)
        response, received, end = client.getresponse(), 0, b""
        while data := response.read1(2**20):
            received, end = received + len(data), (end + data[-2048:])[-2048:]
    status = 500 if b'data: {"error"' in end or b"event: error\n" in end else response.status
    return Traffic(frozenset({status}), len(body) + sum(map(len, headers.values())), received, end)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


_case = Case.of_json


def _refusable(name: str, path: str, make_body: Callable[[Size], Body]) -> Case:
    """A request that a limit or the context length may refuse, perhaps only after costly work."""
    return _case(name, path, make_body, statuses=SERVED_OR_REFUSED)


def _ids(count: int, first: int = 300) -> list[int]:
    """Python shares the objects of integers up to 256, so these take more memory than smaller ids."""
    return [first + index % 600 for index in range(count)]


def _completion(**fields: Any) -> Body:
    return {"prompt": "a", "max_tokens": 1, "ignore_eos": True} | fields


def _batch(size: Size, **fields: Any) -> Body:
    return _completion(prompt=["a"] * size(_MAX_BATCH), max_tokens=2) | fields


def _chat(**fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "ignore_eos": True} | fields


def _generate(params: Body, **fields: Any) -> Body:
    prompt = {} if "input_ids" in fields else {"text": "a"}
    return prompt | {"sampling_params": {"max_new_tokens": 1, "ignore_eos": True} | params} | fields


def _schema(properties: int) -> Body:
    names = [f"property_{index:04}_{'x' * 80}" for index in range(properties)]
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names}


def _tools(count: int, **function: Any) -> list[Body]:
    return [{"type": "function", "function": {"name": f"f{index}"} | function} for index in range(count)]


def _called_with(arguments: object, calls: int = 1) -> Body:
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return _chat(messages=[{"role": "assistant", "tool_calls": [call] * calls}])


def _structures(count: int) -> Body:
    tags = [{"begin": f"<f{index}>", "schema": {"type": "object"}, "end": "</f>"} for index in range(count)]
    return {"structures": tags, "triggers": ["<f"]}


def _lists_for_each_prompt(size: Size) -> Body:
    count = size(_MAX_BATCH)
    params = {"max_new_tokens": 2, "ignore_eos": True, "stop_token_ids": _ids(64), "stop": ["Ω" * 16] * 64}
    return {
        "text": ["a"] * count,
        "sampling_params": [params | {"logit_bias": dict.fromkeys(map(str, _ids(64)), 1)}] * count,
        "rid": [f"{index:0256}" for index in range(count)],
        "lora_path": [None] * count,
        "return_logprob": [True] * count,
        "logprob_start_len": [0] * count,
        "top_logprobs_num": [128] * count,
        "token_ids_logprob": [_ids(128)] * count,
        "cache_salt": "s" * 1024,
    }


_LOGIT_BIAS = {str(token): 0.5 for token in range(4096)}
# The model's tokens keep beginning these strings, and never finish one.
_STOP_STRINGS = [f"{chr(97 + index % 26)}{index:Ω>255}" for index in range(64)]
# Together these just fit `regex_automaton.MAX_SIZE`. The first keeps nearly every transition active. The
# second remembers the last 24 characters, so almost every character misses the automaton's step cache.
_LARGEST_STOP_PATTERNS = ["(?s)(?:.?){126}Ω", "(?s)[a-m].{24}Ω"]
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1}
_SCORED = {"return_logprob": True, "top_logprobs_num": 128, "return_text_in_logprobs": True}

_PROMPT_CASES = [
    _case(
        "prompt-longest",
        COMPLETIONS,
        lambda size: _completion(prompt=_ids(size(CONTEXT_LENGTH - 2)), n=16, max_tokens=2, **_PENALTIES),
        is_attention_bound=True,
    ),
    _case(
        "prompt-samples",
        COMPLETIONS,
        lambda size: _completion(prompt=_ids(8192), n=size(128), max_tokens=2, **_PENALTIES),
    ),
    _refusable("prompt-text", COMPLETIONS, lambda size: _completion(prompt="a." * size(_MAX_TEXT // 2))),
    _refusable("prompt-ids", COMPLETIONS, lambda size: _completion(prompt=_ids(size(_MANY_TOKEN_IDS)))),
    _case("batch-of-ids", GENERATE, lambda size: _generate({}, input_ids=[_ids(7500)] * size(500))),
    _case("batch-of-texts", COMPLETIONS, lambda size: _completion(prompt=["zebras " * 1070] * size(2000))),
    _case("batch-of-samples", COMPLETIONS, lambda size: _completion(prompt=["a"] * size(32), n=128)),
    _case("batch-logit-bias", COMPLETIONS, lambda size: _batch(size, logit_bias=_LOGIT_BIAS)),
    _case(
        "batch-stops",
        COMPLETIONS,
        lambda size: _batch(size, stop=_STOP_STRINGS, stop_token_ids=list(range(1024)), min_tokens=2),
    ),
    _case(
        "batch-json-schema",
        COMPLETIONS,
        lambda size: _batch(size, json_schema=_schema(1000), max_tokens=1),
    ),
    _case("batch-lists", GENERATE, _lists_for_each_prompt),
    _case(
        "batch-grammars",
        GENERATE,
        lambda size: {
            "text": ["a"] * size(256),
            "sampling_params": [{"max_new_tokens": 1, "regex": f"a{index}"} for index in range(size(256))],
        },
    ),
    _case("embeddings", "/v1/embeddings", lambda size: {"input": ["a river"] * size(_MAX_BATCH)}),
    _case("tokenize", "/tokenize", lambda size: {"prompt": ["a." * size(_MAX_TEXT // 2)] * 2}),
    _case("tokenize-one-word", "/tokenize", lambda size: {"prompt": "🦩" * size(_MAX_TEXT // 4)}),
    _case(
        "detokenize-longest-tokens", "/detokenize", lambda size: {"tokens": [_LONGEST_TOKEN] * size(2**20)}
    ),
    _case("detokenize", "/detokenize", lambda size: {"tokens": _ids(size(2**20), first=258)}),
]

_ANSWER_CASES = [
    _case(
        "max-tokens",
        CHAT,
        lambda size: _chat(max_tokens=size(3000), stream=True, stop=_STOP_STRINGS, **_PENALTIES),
    ),
    _case(
        "samples",
        CHAT,
        lambda size: _chat(n=128, max_tokens=size(100), logit_bias=_LOGIT_BIAS, stop=_STOP_STRINGS),
    ),
    _case(
        "logprobs-chat",
        CHAT,
        lambda size: _chat(n=128, max_tokens=size(500), logprobs=True, top_logprobs=128),
    ),
    _case(
        "logprobs-completions",
        COMPLETIONS,
        lambda size: _completion(n=128, max_tokens=size(250), logprobs=128),
    ),
    _case(
        "logprobs-echo",
        COMPLETIONS,
        lambda size: _completion(prompt=[_ids(6400)] * size(10), echo=True, logprobs=128),
    ),
    _case(
        "logprobs-echo-stream",
        COMPLETIONS,
        lambda size: _completion(prompt=_ids(8000), n=size(8), echo=True, logprobs=128, stream=True),
    ),
    _case(
        "logprobs-generate",
        GENERATE,
        lambda size: _generate(
            {"n": size(10)}, input_ids=_ids(3200), logprob_start_len=0, token_ids_logprob=_ids(128), **_SCORED
        ),
    ),
    _case("echo", COMPLETIONS, lambda size: _completion(prompt=[_ids(8000)] * size(100), n=10, echo=True)),
    _case(
        "generate-cumulative",
        GENERATE,
        lambda size: _generate({"max_new_tokens": size(400)}, stream=True, **_SCORED),
    ),
    _case(
        "stream-interval",
        GENERATE,
        lambda size: _generate(
            {"n": 32, "max_new_tokens": size(500), "stream_interval": 2**20}, stream=True, **_SCORED
        ),
    ),
]

_PATTERN_CASES = [
    _refusable(
        "stop-regex-nested",
        COMPLETIONS,
        lambda size: _completion(stop_regex="(?:" * size(24) + "ab" + ")+" * size(24), max_tokens=100),
    ),
    _refusable(
        "stop-regex-repeats",
        COMPLETIONS,
        lambda size: _completion(stop_regex=f"(?:{'(a|bc)' * 40}){{{size(20_000)}}}", max_tokens=100),
    ),
    _case(
        "stop-regex-slowest-build",
        COMPLETIONS,
        lambda size: _completion(stop_regex=f"Ω(){{{size(86_000)}}}", max_tokens=100),
    ),
    _case(
        "stop-regex-largest",
        COMPLETIONS,
        lambda size: _completion(stop_regex=_LARGEST_STOP_PATTERNS, n=16, max_tokens=size(400)),
    ),
    _refusable(
        "stop-regex-largest-samples",
        COMPLETIONS,
        lambda size: _completion(stop_regex=_LARGEST_STOP_PATTERNS, n=128, max_tokens=size(50)),
    ),
    _refusable(
        "stop-regex-samples",
        COMPLETIONS,
        lambda size: _completion(
            stop_regex=[f"(.|\\s)*Ω{index}" for index in range(16)], n=32, max_tokens=size(300)
        ),
    ),
    _refusable(
        "regex-batch",
        COMPLETIONS,
        lambda size: _completion(prompt=["a"] * size(100), regex=".* .{1000}", max_tokens=200),
    ),
    _case(
        "regex-samples", COMPLETIONS, lambda size: _completion(n=size(40), regex=".* .{1000}", max_tokens=60)
    ),
    _refusable(
        "regex-longest",
        COMPLETIONS,
        lambda size: _completion(regex="|".join(f"w{n:06}" for n in range(size(8000))), max_tokens=8),
    ),
    _refusable(
        "ebnf",
        COMPLETIONS,
        lambda size: _completion(
            ebnf="root ::= r0\n"
            + "".join(f'r{n} ::= ("a" | "{"b" * 90}") r{n + 1}\n' for n in range(size(498)))
            + f'r{size(498)} ::= "."',
            max_tokens=100,
        ),
    ),
    _case(
        "response-format",
        CHAT,
        lambda size: _chat(
            response_format={"type": "json_schema", "json_schema": {"schema": _schema(size(1100))}},
            max_tokens=100,
        ),
    ),
    _refusable(
        "structural-tag", CHAT, lambda size: _chat(structural_tag=_structures(size(512)), max_tokens=20)
    ),
]

_CHAT_CASES = [
    _refusable(
        "messages",
        CHAT,
        lambda size: _chat(
            messages=[
                {"role": "tool", "content": "a." * 40, "name": "n", "tool_call_id": "i"},
                {"role": "assistant", "content": "a." * 40, "reasoning_content": "r"},
            ]
            * size(8192)
        ),
    ),
    _refusable(
        "message-parts",
        CHAT,
        lambda size: _chat(
            messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * size(130_000)}]
        ),
    ),
    _refusable(
        "message-content",
        CHAT,
        lambda size: _chat(messages=[{"role": "user", "content": "🦩" + "a" * size(_LARGE)}]),
    ),
    _refusable("tool-calls", CHAT, lambda size: _called_with("{}", calls=size(65_000))),
    _refusable("tool-arguments", CHAT, lambda size: _called_with(f'{{"a":[{"[]," * size(_LARGE // 3)}[]]}}')),
    _refusable(
        "tool-arguments-object",
        CHAT,
        lambda size: _called_with({"a": [1 / 3] * size(130_000), "b": [1] * size(380_000)}),
    ),
    _refusable(
        "tools",
        CHAT,
        lambda size: _chat(tools=_tools(size(512), description="d" * 4000, parameters=_schema(90))),
    ),
    _refusable(
        "tools-required",
        CHAT,
        lambda size: _chat(
            tools=_tools(size(512), parameters={"type": "object"}, strict=True),
            tool_choice="required",
            max_tokens=20,
        ),
    ),
    _refusable(
        "chat-template-kwargs",
        CHAT,
        lambda size: _chat(chat_template_kwargs={f"k{index}": 0 for index in range(size(260_000))}),
    ),
    _refusable(
        "chat-template-documents",
        CHAT,
        lambda size: _chat(chat_template_kwargs={"documents": [{"text": "a"}] * size(250_000)}),
    ),
    _refusable(
        "chat-template-loop",
        CHAT,
        lambda size: _chat(
            messages=[{"role": "user", "content": ""}] * size(16_384),
            chat_template_kwargs={"is_quadratic": True},
        ),
    ),
    _refusable("reasoning-effort", CHAT, lambda size: _chat(reasoning_effort="a" * size(_LARGE))),
]


def _blocks(role: str, blocks: list[Body]) -> Body:
    return _chat(messages=[{"role": role, "content": blocks}])


_TEXT_BLOCKS = [{"type": "text", "text": "a."}]
_DOCUMENT_BLOCKS: list[Body] = [
    {"type": "document", "source": {"type": "text", "data": "a."}, "title": "t", "context": "c"},
    {"type": "search_result", "source": "s", "title": "t", "content": _TEXT_BLOCKS},
]
_RESULT_BLOCK = {
    "type": "tool_result",
    "tool_use_id": "i",
    "content": [{"type": "tool_reference", "tool_name": "f"}],
}
_ASSISTANT_BLOCKS: list[Body] = [
    {"type": "thinking", "thinking": "a.", "signature": "s"},
    {"type": "tool_use", "id": "i", "name": "f", "input": {}},
]
_EXAMPLES = {"input_schema": {}, "input_examples": [{}] * 250, "allowed_callers": ["direct"] * 250}

_MESSAGES_CASES = [
    _refusable("anthropic-system", MESSAGES, lambda size: _chat(system=_TEXT_BLOCKS * size(130_000))),
    _refusable(
        "anthropic-documents", MESSAGES, lambda size: _blocks("user", _DOCUMENT_BLOCKS * size(20_000))
    ),
    _refusable("anthropic-results", MESSAGES, lambda size: _blocks("user", [_RESULT_BLOCK] * size(16_384))),
    _refusable(
        "anthropic-calls", MESSAGES, lambda size: _blocks("assistant", _ASSISTANT_BLOCKS * size(36_000))
    ),
    _refusable(
        "anthropic-tools",
        MESSAGES,
        lambda size: _chat(tools=[{"name": f"f{index}"} | _EXAMPLES for index in range(size(512))]),
    ),
    _refusable(
        "anthropic-edits",
        MESSAGES,
        lambda size: _chat(
            context_management={"edits": [{"type": "clear_thinking_20251015"}] * size(250_000)}
        ),
    ),
    _case(
        "anthropic-format",
        MESSAGES,
        lambda size: _chat(
            output_config={"format": {"type": "json_schema", "schema": _schema(size(1100))}}, max_tokens=100
        ),
    ),
    _case(
        "anthropic-count",
        f"{MESSAGES}/count_tokens",
        lambda size: _chat(system="a." * size(_MAX_TEXT // 2 - 100)),
    ),
]

_AGENT_MESSAGES = [
    {
        "role": "assistant",
        "refusal": "a.",
        "function_call": {"name": "f"},
        "tool_calls": [{"custom": {"name": "g", "input": "a."}}],
        "reasoning_details": [{"summary": "a."}],
        "thinking_blocks": [],
        **dict.fromkeys(("reasoning", "reasoning_text", "thinking"), ""),
    }
]

_VLLM_CASES = [
    _refusable("agent-messages", CHAT, lambda size: _chat(messages=_AGENT_MESSAGES * size(16_384))),
    _refusable(
        "allowed-tools",
        CHAT,
        lambda size: _chat(
            tools=_tools(512),
            tool_choice={
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": _tools(size(512))},
            },
        ),
    ),
    _refusable("verbosity", CHAT, lambda size: _chat(verbosity="a" * size(_LARGE))),
    _case(
        "truncated-text",
        COMPLETIONS,
        lambda size: _completion(prompt=["a." * (_MAX_TEXT // 20)] * size(70), truncate_prompt_tokens=100),
    ),
    _case(
        "prompt-logprobs",
        COMPLETIONS,
        lambda size: _completion(prompt=[_ids(3200)] * size(10), prompt_logprobs=128),
    ),
    _case(
        "token-ids",
        COMPLETIONS,
        lambda size: _completion(
            prompt=[_ids(6000)] * size(10),
            n=128,
            return_token_ids=True,
            logprobs=0,
            logprob_token_ids=_ids(128),
        ),
    ),
    _refusable(
        "choices",
        CHAT,
        lambda size: _chat(
            structured_outputs={"choice": [f"{n * 7919 % 99991} {'ab' * 20}" for n in range(size(16_384))]},
            max_tokens=20,
        ),
    ),
    _refusable(
        "whitespace-pattern",
        CHAT,
        lambda size: _chat(
            structured_outputs={"json": _schema(size(1100)), "whitespace_pattern": r"((\s?){1,99} ?){1,99}"},
            max_tokens=100,
        ),
    ),
    _refusable(
        "lark-grammar",
        CHAT,
        lambda size: _chat(structured_outputs={"grammar": "start: " + '"ab" | ' * size(9000) + '"c"'}),
    ),
    _case(
        "tokenize-chat",
        "/tokenize",
        lambda size: _chat(
            messages=[{"role": "user", "content": "a." * size(_MAX_TEXT // 2 - 100)}], return_token_strs=True
        ),
    ),
]


def _response(**fields: Any) -> Body:
    return {"input": "a", "max_output_tokens": 1, "ignore_eos": True} | fields


def _truncated(**fields: Any) -> Body:
    """A large token limit leaves the model only a short prompt, and a forced stop token ends the answer."""
    ends_at_once = {"stop_token_ids": [300], "logit_bias": {"300": 100}}
    return _response(truncation="auto", max_output_tokens=CONTEXT_LENGTH - 1000, **ends_at_once, **fields)


def _continued_response(size: Size) -> Sender:
    """Stores a long history, and then continues it with a small body."""
    first = _json(_truncated(input=_TURN * size(8000)))

    def send(url: str) -> Traffic:
        stored = post(url, RESPONSES, first)
        response_id = json.loads(stored.reply_end)["id"]
        body = _json(_truncated(previous_response_id=response_id))
        return stored._replace(statuses=stored.statuses | post(url, RESPONSES, body).statuses)

    return send


_TURN = [{"role": "user", "content": "a." * 40}, {"role": "assistant", "content": "a." * 40}]
_ASSISTANT_ITEMS = [
    {"type": "reasoning", "encrypted_content": "twostroke.YQ==", "summary": []},
    {"type": "function_call", "id": "i", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
]
_RESULT_ITEM = {"type": "function_call_output", "output": [{"type": "refusal", "refusal": "a."}]}
_ECHOED_FIELDS = ("user", "safety_identifier", "prompt_cache_key")

_RESPONSES_CASES = [
    _refusable("responses-calls", RESPONSES, lambda size: _response(input=_ASSISTANT_ITEMS * size(8192))),
    _refusable("responses-results", RESPONSES, lambda size: _response(input=[_RESULT_ITEM] * size(16_384))),
    _refusable("responses-instructions", RESPONSES, lambda size: _response(instructions="a" * size(_LARGE))),
    _refusable(
        "responses-previous-id", RESPONSES, lambda size: _response(previous_response_id="a" * size(_LARGE))
    ),
    _case("responses-truncation", RESPONSES, lambda size: _truncated(input=_TURN * size(8192))),
    Case("responses-history", _continued_response),
    _case(
        "responses-echo",
        RESPONSES,
        lambda size: _response(
            **dict.fromkeys(_ECHOED_FIELDS, "a" * size(_LARGE // 4)),
            metadata={f"k{index}": "v" * 3000 for index in range(size(1024))},
            include=["reasoning.encrypted_content"] * size(10_000),
            max_tool_calls=1,
            stream=True,
        ),
    ),
    _case(
        "responses-logprobs",
        RESPONSES,
        lambda size: _response(top_logprobs=128, max_output_tokens=size(2000), stream=True),
    ),
    _case(
        "responses-count",
        f"{RESPONSES}/input_tokens",
        lambda size: _response(input="a." * size(_MAX_TEXT // 2 - 100)),
    ),
]

_BODY_CASES = [
    _refusable("json-integers", COMPLETIONS, lambda size: _completion(metadata=_ids(size(_LARGE // 4)))),
    _refusable("json-floats", COMPLETIONS, lambda size: _completion(prompt=[1.0] * size(130_000))),
    _refusable(
        "json-strings", COMPLETIONS, lambda size: _completion(metadata=["a" * 27] * size(_MANY_VALUES))
    ),
    _refusable("json-arrays", COMPLETIONS, lambda size: _completion(metadata=[[]] * size(260_000))),
    _refusable(
        "json-keys", COMPLETIONS, lambda size: _completion(**{f"k{n}": "" for n in range(size(260_000))})
    ),
    _refusable("model", COMPLETIONS, lambda size: _completion(model="m" * size(_LARGE))),
    _refusable("lora-path", COMPLETIONS, lambda size: _completion(lora_path=[None] * size(_MANY_VALUES))),
    _refusable(
        "bootstrap-fields",
        GENERATE,
        lambda size: _generate(
            {},
            bootstrap_host=["127.0.0.1"] * size(250_000),
            bootstrap_port=[None] * size(250_000),
            bootstrap_room=list(range(size(500_000))),
        ),
    ),
    _refusable("abort", "/abort_request", lambda size: {"rid": "r" * size(_LARGE)}),
    _refusable("admin-body", "/workers", lambda size: {"url": "?" * size(_LARGE), "worker_type": "decode"}),
]


def _connect(url: str) -> socket.socket:
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=300)


def _raw_case(name: str, make_rest: Callable[[Size], bytes], status: int) -> Case:
    """`make_rest` gives what follows the first header.

    http.client would hold this process's GIL while it checks a huge header, and that would count as a pause.
    """

    def make_sender(size: Size) -> Sender:
        request = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\n".encode() + make_rest(size)

        def send(url: str) -> Traffic:
            with _connect(url) as sock, contextlib.closing(http.client.HTTPResponse(sock)) as response:
                sock.sendall(request)
                response.begin()
                reply = response.read()
            return Traffic(frozenset({response.status}), len(request), len(reply), reply)

        return send

    return Case(name, make_sender, frozenset({status}))


def _pipelined_requests(size: Size) -> Sender:
    """One client sends requests for as long as the router takes them, and reads no reply."""
    requests = b"GET /status HTTP/1.1\r\nHost: x\r\n\r\n" * size(300_000)

    def send(url: str) -> Traffic:
        with _connect(url) as sock:
            sock.settimeout(1)
            with contextlib.suppress(TimeoutError):
                sock.sendall(requests)
            return post(url, COMPLETIONS, _json(_completion()))

    return send


def _many_large_bodies(size: Size) -> Sender:
    """The traffic is that of one body, because the memory must not grow with the number of clients."""
    body, count = _json(_completion(user="u" * _LARGE)), size(100)

    def send(url: str) -> Traffic:
        with ThreadPoolExecutor(count) as threads:
            replies = list(threads.map(lambda _: post(url, COMPLETIONS, body), range(count)))
        return replies[0]._replace(statuses=frozenset().union(*(reply.statuses for reply in replies)))

    return send


def _silent_connections(size: Size) -> Sender:
    """Half of the connections send nothing, and half a part of a header. A new client must be served."""

    def send(url: str) -> Traffic:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with contextlib.ExitStack() as connections:
            for index in range(size(1100)):
                sock = connections.enter_context(_connect(url))
                sock.sendall(b"POST /generate HTTP/1.1\r\nX-Pad: a" * (index % 2))
            time.sleep(0.5)
            return post(url, COMPLETIONS, _json(_completion()))

    return send


_CONNECTION_CASES = [
    _raw_case("header", lambda size: b"X-Pad: " + b"a" * size(10**8) + b"\r\n\r\n", 431),
    _raw_case("many-headers", lambda size: b"A: b\r\n" * size(10**7) + b"\r\n", 431),
    _raw_case("chunk-extension", lambda size: _CHUNKED + b"0;" + b"a" * size(10**8) + b"\r\n\r\n", 431),
    _raw_case("trailers", lambda size: _CHUNKED + b"0\r\n" + b"A: b\r\n" * size(10**7) + b"\r\n", 431),
    _raw_case("tiny-chunks", lambda size: _CHUNKED + b"1\r\n \r\n" * size(10**7) + b"0\r\n\r\n", 413),
    Case("pipelined-requests", _pipelined_requests),
    Case("many-large-bodies", _many_large_bodies, SERVED | {429, 503}),
    Case("silent-connections", _silent_connections),
]

CASES: Collection[Case] = [
    *_PROMPT_CASES,
    *_ANSWER_CASES,
    *_PATTERN_CASES,
    *_CHAT_CASES,
    *_MESSAGES_CASES,
    *_RESPONSES_CASES,
    *_VLLM_CASES,
    *_BODY_CASES,
    *_CONNECTION_CASES,
]
