"""Sends requests to any generation route, and converts the replies, streamed or not, to one shape."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from .processes import open_request, post_json, stream_events

CHAT, COMPLETIONS, GENERATE = ROUTES = "/v1/chat/completions", "/v1/completions", "/generate"


def body_of(route, **fields):
    """Translates the fields of a /v1/completions request into a body for the route."""
    if route == COMPLETIONS:
        return fields
    prompt, top, echo = fields.pop("prompt"), fields.pop("logprobs", None), fields.pop("echo", False)
    if route == CHAT:
        scoring = {"logprobs": top is not None, "top_logprobs": top}
        partial_reply = (
            [{"role": "assistant", "content": "4 5"}] if "continue_final_message" in fields else []
        )
        return fields | scoring | {"messages": [{"role": "user", "content": prompt}, *partial_reply]}
    token_ids = fields.pop("token_ids_logprob", None)
    names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
    return {
        "text": prompt,
        "sampling_params": {names.get(name, name): value for name, value in fields.items()},
        "return_logprob": echo or top is not None or bool(token_ids),
        "token_ids_logprob": token_ids,
        "top_logprobs_num": top,
        "logprob_start_len": 0 if echo else -1,
    }


def ask(server, route, body, stream=False, watch=iter):
    """Sends a request, and returns its `choices` and `usage` without ids and times.

    A streamed reply is joined as a client would join it. Its events pass through `watch` as they arrive.
    """
    if not stream:
        status, reply = post_json(server.url + route, body)
        assert status == 200, reply
        events = reply if isinstance(reply, list) else [reply]
    else:
        usage = {} if route == GENERATE else {"stream_options": {"include_usage": True}}
        with open_request(server.url + route, usage | body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            events = list(watch(stream_events(response)))
        assert not any("error" in event for event in events), events
    return _join_generate_events(events, stream) if route == GENERATE else _join_openai_events(events)


def agreed_by(servers, route, body):
    """Checks that all the servers give the same reply, streamed and not, and returns it."""
    ways = list(itertools.product(servers, (False, True)))
    with ThreadPoolExecutor(len(ways)) as threads:
        first, *others = threads.map(lambda way: ask(way[0], route, body, way[1]), ways)
    for other in others:
        assert_close(other, first)
    return first


def assert_close(actual, expected):
    """Compares replies, with a tolerance for floats.

    It ignores `cached_tokens`, which depends on earlier requests.
    """
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected.keys() - {"cached_tokens"}:
            assert_close(actual[name], expected[name])
    elif isinstance(expected, list):
        assert len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


def assert_error(result, status, cause, param=None):
    """Checks the status, the shape and the message of an error reply."""
    assert result[0] == status, result
    error = result[1]["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert result[1] == {"error": error, "object": "error"} | error
    assert cause in error["message"]
    assert error["param"] == param


def _join_generate_events(events, stream):
    outputs = {}
    for position, event in enumerate(events):
        index = event.get("index", 0) if stream else position
        if earlier := outputs.get(index):
            assert earlier["finish_reason"] is None
            assert event["text"].startswith(earlier["text"])
        meta = {
            name: value for name, value in event["meta_info"].items() if name not in ("id", "e2e_latency")
        }
        outputs[index] = {"text": event["text"], "output_ids": event["output_ids"], **meta}
    return {"choices": [outputs[index] for index in range(len(outputs))], "usage": None}


def _join_openai_events(events):
    choices = {}
    for part in (part for event in events for part in event["choices"]):
        choice = choices.setdefault(part["index"], {"text": "", "reasoning": "", "calls": [], "logprobs": {}})
        assert not choice.get("finish_reason")
        message = part.get("message") or part.get("delta") or {"content": part.get("text")}
        choice["text"] += message.get("content") or ""
        choice["reasoning"] += message.get("reasoning_content") or ""
        for call in message.get("tool_calls") or ():
            if "id" in call:
                choice["calls"].append([call["function"]["name"], ""])
            choice["calls"][call["index"]][1] += call["function"]["arguments"]
        for name, values in (part["logprobs"] or {}).items():
            if values is not None:
                choice["logprobs"].setdefault(name, []).extend(values)
        choice |= {"finish_reason": part["finish_reason"], "matched_stop": part.get("matched_stop")}
    return {"choices": [choices[index] for index in range(len(choices))], "usage": events[-1]["usage"]}
