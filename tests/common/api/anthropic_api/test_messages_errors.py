"""Errors, keys, headers and monitoring on the paths of the Messages API."""

import json
import logging

import anthropic
import pytest
from anthropic.types import ErrorResponse, ModelInfo

from support.servers.fake_servers import FakeServers
from support.servers.processes import read_samples, wait_until
from twostroke.common.api.anthropic import messages
from twostroke.common.api.http.body_budget import MAX_BODY_BYTES
from twostroke.common.protocol.engine import Failure

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
KEY = {"x-api-key": "user"}


def error_of(status, body):
    return status, ErrorResponse.model_validate_json(json.dumps(body), strict=True).error.type


def send(server, path, body, headers):
    with server.begin(path, body, headers) as pending:
        return pending.result()


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        (MESSAGES, b"{", KEY, (400, "invalid_request_error")),
        (f"{COUNT}?beta=true", {}, KEY, (400, "invalid_request_error")),
        (MESSAGES, REQUEST, {}, (401, "authentication_error")),
        (f"{MESSAGES}/batches", REQUEST, KEY, (404, "not_found_error")),
        (MESSAGES, REQUEST | {"model": "tiny:nothing"}, KEY, (404, "not_found_error")),
        (MESSAGES, b"", KEY | {"content-length": str(MAX_BODY_BYTES + 1)}, (413, "invalid_request_error")),
        (f"{MESSAGES}?beta=true", b"", {f"h{n}": "" for n in range(300)}, (431, "invalid_request_error")),
    ],
)
def test_a_refusal_has_anthropics_shape(api, path, body, headers, expected):
    assert error_of(*send(api.router, path, body, headers)) == expected


def test_a_wrong_method_has_anthropics_shape(api):
    assert error_of(*api.router.call("GET", MESSAGES, key="user")) == (405, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "kind"),
    [(429, "rate_limit_error"), (500, "api_error"), (503, "overloaded_error"), (504, "timeout_error")],
)
def test_an_engines_failure_has_anthropics_shape(api, status, kind, stream):
    api.engine.failure = Failure(status, "no")
    assert error_of(*send(api.decode, MESSAGES, REQUEST | {"stream": stream}, {})) == (status, kind)


def test_a_bug_has_anthropics_shape(api, monkeypatch):
    monkeypatch.setattr(messages, "count_prompt_tokens", None)
    assert error_of(*send(api.router, COUNT, REQUEST, KEY)) == (500, "api_error")


def test_a_draining_server_is_overloaded(chat_tokenizer):
    with FakeServers(chat_tokenizer) as servers:
        worker = servers.worker().wait_ready()
        worker.drain().result()
        assert error_of(*send(worker, MESSAGES, REQUEST, {})) == (503, "overloaded_error")


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/chat/completions", KEY, 200),
        (MESSAGES, {"x-api-key": "admin"}, 200),
        (MESSAGES, {"Authorization": "Bearer user"}, 200),
        (MESSAGES, {"Authorization": "Bearer user", "x-api-key": "placeholder"}, 200),
        (MESSAGES, {"Authorization": "Bearer placeholder"} | KEY, 200),
        (MESSAGES, {"Authorization": "Bearer wrong", "x-api-key": "usér"}, 401),
        (MESSAGES, {"x-api-key": ""}, 401),
        ("/flush_cache", KEY, 403),
        ("/flush_cache", {"x-api-key": "admin"}, 401),
    ],
)
def test_x_api_key_opens_what_the_api_key_opens(api, path, headers, status):
    assert send(api.router, path, REQUEST, headers)[0] == status


def test_the_client_reads_the_request_id_and_the_models(api):
    assert api.client.messages.create(**REQUEST, extra_headers={"X-Request-Id": "mine"})._request_id == "mine"
    with pytest.raises(anthropic.AuthenticationError) as raised:
        api.client.with_options(api_key="wrong").messages.create(**REQUEST)
    assert raised.value.request_id
    (model,) = api.client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).display_name == "tiny"
    assert api.client.models.retrieve("tiny") == model


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_metrics_and_the_log_count_a_request(api, path, caplog):
    def counted():
        return read_samples(api.router.url, "twostroke_requests_total").get(f'route="{path}",status="200"', 0)

    before = counted()
    with caplog.at_level(logging.INFO):
        send(api.router, path, REQUEST, KEY)
        wait_until(lambda: any(getattr(each, "fields", {}).get("route") == path for each in caplog.records))
    assert counted() == before + 1
