"""The `X-Request-Id` header, in responses and in the request log."""

import re

import pytest

from support.servers.processes import wait_until
from support.servers.replies import CHAT, COMPLETIONS, GENERATE

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def reply_headers(server, path, body, request_id=None):
    with server.begin(path, body, {} if request_id is None else {"X-Request-Id": request_id}) as request:
        request.response.read()
        return request.response.status, request.response.headers


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, HELLO, 200),
        (CHAT, HELLO | {"stream": True}, 200),
        (COMPLETIONS, {"prompt": "a", "top_p": 2}, 400),
        (GENERATE, b"{", 400),
        ("/v1/embeddings", {"input": "a"}, 200),
        ("/v1/embeddings", {"input": "a", "dimensions": 9}, 400),
        ("/tokenize", {"prompt": "a"}, 200),
        ("/nowhere", {}, 404),
    ],
)
def test_every_response_repeats_the_header_once(server, path, body, status):
    actual, headers = reply_headers(server, path, body, "gateway-7")
    assert (actual, headers.get_all("X-Request-Id")) == (status, ["gateway-7"])


@pytest.mark.parametrize("sent", [None, ""])
def test_a_request_without_an_id_gets_a_new_one(server, sent):
    first, second = (reply_headers(server, CHAT, HELLO, sent)[1]["X-Request-Id"] for _ in range(2))
    assert first != second and re.fullmatch("[0-9a-f]{32}", first)


@pytest.mark.parametrize(("path", "body"), [(CHAT, HELLO), ("/v1/embeddings", {"input": "a"})])
@pytest.mark.parametrize(
    ("sent", "expected"),
    [(b'%s "a"\tb\xff\xc2\x85', '%s "a"%09b%FF%C2%85'), (b"x" * 20_000, "x" * 256)],
    ids=["unprintable", "long"],
)
def test_an_unusual_value_becomes_short_printable_text(server, path, body, sent, expected):
    status, headers = reply_headers(server, path, body, sent)
    assert (status, headers["X-Request-Id"]) == (200, expected)


def test_the_messages_routes_also_use_anthropics_header_name(server):
    assert reply_headers(server, "/v1/messages", {}, "mine")[1]["request-id"] == "mine"


def test_the_proxy_and_both_workers_log_the_same_id(servers, caplog):
    request_id = reply_headers(servers.proxy, CHAT, HELLO)[1]["X-Request-Id"]

    def logged():
        return [getattr(record, "fields", {}).get("x_request_id") for record in caplog.records]

    wait_until(lambda: logged().count(request_id) == 3, what="three log lines")
