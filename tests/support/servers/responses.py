"""Calls the Responses API, and checks each object and event strictly against the `openai` client's types."""

import functools
import json
import typing

from openai.types.responses import Response, ResponseStreamEvent

from .processes import open_request

RESPONSES = "/v1/responses"
_EVENT_CLASSES = typing.get_args(typing.get_args(ResponseStreamEvent)[0])


@functools.cache
def _event_class(kind):
    (found,) = (each for each in _EVENT_CLASSES if kind in typing.get_args(each.__annotations__["type"]))
    return found


def check_response(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    return response


def check_event(event):
    _event_class(event["type"]).model_validate_json(json.dumps(event), strict=True)
    return event


def read_events(reply):
    """Yields the events of a stream. It checks their names, types and numbers, and the final `[DONE]`."""
    assert reply.status == 200, reply.read()
    number = 0
    while (name := reply.readline()) != b"data: [DONE]\n":
        event = check_event(json.loads(reply.readline().removeprefix(b"data: ")))
        assert (name, reply.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
        assert event["sequence_number"] == number
        number += 1
        yield event
    assert reply.read() == b"\n"


def stream_events(server, body):
    with open_request(server.url + RESPONSES, body | {"stream": True}, timeout_s=30) as reply:
        return list(read_events(reply))


def create(server, body, stream=False):
    """Returns the response object. A stream's deltas and finished items must agree with it."""
    if not stream:
        status, response = server.post(RESPONSES, body)
        assert status == 200, response
        return check_response(response)
    events = stream_events(server, body)
    response = events[-1]["response"]
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{response['status']}"
    for name in ("id", "store", "previous_response_id"):
        assert events[0]["response"][name] == response[name]
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == response[
        "output"
    ]
    for item in response["output"]:
        deltas = [event for event in events if event.get("item_id") == item["id"] and "delta" in event]
        assert "".join(event["delta"] for event in deltas) == text_of(item)
        if item["type"] == "message":
            assert [each for event in deltas for each in event["logprobs"]] == item["content"][0]["logprobs"]
    return response


def text_of(item):
    """Returns an output item's text, or its arguments."""
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
