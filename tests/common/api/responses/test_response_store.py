"""Stored responses: continuing, reading and deleting them, in a server's memory and in a shared Valkey."""

import asyncio
import secrets
import signal

import openai
import pytest
import zmq
from openai.types.responses import ResponseItemList

from support.servers.fake_servers import next_submit
from support.servers.processes import wait_until
from support.servers.replies import assert_error
from support.servers.responses import RESPONSES, create, read_events
from support.system import namespaces
from support.system.valkey import PASSWORD, PORT, valkey
from twostroke.common.api.responses.store import redis as redis_backend
from twostroke.common.api.responses.store import responses as store_module
from twostroke.common.api.responses.store.memory import MemoryBackend
from twostroke.common.config.response_store import ResponseStoreSettings
from twostroke.common.errors import SetupError

TOOL = {"type": "function", "name": "clock"}
CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
HI = {"role": "user", "content": "Hi"}
VALKEY_URL = f"redis://127.0.0.1:{PORT}"

both_routers = pytest.mark.parametrize("mini_lb", [False, True], ids=["router", "mini-lb"])


def get(server, response):
    return server.call("GET", f"{RESPONSES}/{response['id']}")


def after(response, **fields):
    return {"previous_response_id": response["id"], "input": "Hi"} | fields


def test_a_continued_response_has_the_prompt_of_the_whole_history(pair, server, stream):
    pair.say(f"<think>Hm</think>Wait.{CALL}")
    first = create(server, {"instructions": "Old.", "input": "Hi", "tools": [TOOL]}, stream)
    assert (first["store"], get(server, first)) == (True, (200, first))
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Noon"}
    pair.say("At noon.")
    second = create(server, after(first, input=[result]), stream)
    assert second["previous_response_id"] == first["id"]

    # The history outlives the responses that it came from, and has none of their instructions.
    assert server.call("DELETE", f"{RESPONSES}/{first['id']}")[1]["deleted"] is True
    body = after(second, instructions="New.")
    create(server, body, stream)
    continued = pair.last_prompt()
    create(server, {"instructions": "New.", "input": [HI, *first["output"], result, *second["output"], HI]})
    assert continued == pair.last_prompt()
    assert server.post(f"{RESPONSES}/input_tokens", body)[1]["input_tokens"] == len(continued)


def test_an_item_reference_stands_for_a_stored_output_item(pair, server):
    pair.say("<think>Hm</think>So.")
    first = create(server, {"input": "Hi"})
    reasoning, message = first["output"]
    references = [{"type": "item_reference", "id": reasoning["id"]}, {"id": message["id"]}]
    second = create(server, {"input": [HI, *references, HI]})
    create(server, after(first))
    assert pair.engine.submits[-1].prompt == pair.engine.submits[-2].prompt

    server.call("DELETE", f"{RESPONSES}/{first['id']}")
    assert_error(server.post(RESPONSES, {"input": [HI, *references]}), 404, "not found", "input[1].id")
    create(server, after(second))


def test_deleted_unstored_and_unknown_responses_are_openais_errors(server, client_of):
    responses = client_of(server).responses
    deleted, unstored = (responses.create(model="tiny", input="Hi", store=each) for each in (True, False))
    assert responses.retrieve(deleted.id) == deleted
    responses.delete(deleted.id)
    for response_id in (deleted.id, unstored.id, "resp_é *"):
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match="Response with id"):
                call(response_id)
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(model="tiny", input="Hi", previous_response_id=response_id)
        error = caught.value
        assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")


def test_rid_does_not_choose_the_id(server):
    first = create(server, {"input": "Hi", "rid": "mine"})
    second = create(server, {"input": "Other", "rid": first["id"]})
    assert len({"mine", first["id"], second["id"]}) == 3
    assert get(server, first) == (200, first)
    assert get(server, {"id": "mine"})[0] == 404


def test_input_items_are_listed_in_pages(pair, server, client_of):
    pair.say(f"<think>Hm</think>Wait.{CALL}")
    twins = [HI | {"id": "same"}, {"role": "assistant", "content": "Yes", "id": "same"}]
    first = create(server, {"input": twins, "tools": [TOOL]})
    result = {"type": "function_call_output", "call_id": "c", "output": [{"type": "text", "text": "Noon"}]}
    second = create(server, after(first, input=[result]))
    path = f"{RESPONSES}/{second['id']}/input_items"
    page = ResponseItemList.model_validate(server.call("GET", path)[1], strict=True)
    kinds = ["message", "message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in page.data] == kinds[::-1]
    listed = client_of(server).responses.input_items.list(second["id"], order="asc", limit=4)
    assert (listed.has_more, [item.id for item in listed]) == (True, [item.id for item in page.data[::-1]])
    for query in ("limit=0", "limit=x", "order=up", "after=none"):
        param = query.partition("=")[0]
        assert_error(server.call("GET", f"{path}?{query}"), 400, param, param)


def test_a_stored_response_has_no_stream_and_no_logprobs(server):
    path = f"{RESPONSES}/{create(server, {'input': 'Hi'})['id']}"
    assert_error(server.call("GET", f"{path}?stream=true"), 400, "not supported", "stream")
    logprobs = "include%5B%5D=message.output_text.logprobs"
    assert_error(server.call("GET", f"{path}?{logprobs}"), 400, "not stored", "include")


def test_an_error_counts_items_from_the_clients_own_input(server):
    body = after(create(server, {"input": "Hi"}), input=[HI, {"type": "web_search_call"}])
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        assert_error(server.post(path, body), 400, "`input[1].type`", "input[1].type")


def test_stored_items_count_towards_a_requests_limits(pair, server, monkeypatch):
    first = create(server, {"input": "Hi"})
    monkeypatch.setattr(store_module, "MAX_MESSAGES", 2)
    assert_error(server.post(RESPONSES, after(first)), 400, "limit of 2 items", "input")
    monkeypatch.setattr(store_module, "MAX_BODY_BYTES", 300)
    references = [{"id": first["output"][0]["id"]}] * 2
    assert_error(server.post(RESPONSES, {"input": references}), 400, "limit of 300 bytes", "input")


def test_a_large_history_is_charged_to_the_body_budget_and_released(pair, server):
    padded = HI | {"id": "x" * 2**18}  # an id is stored, and adds no tokens
    first = create(server, {"input": [padded]})
    for own_item in (HI, padded):
        assert create(server, after(first, input=[own_item]))["status"] == "completed"


def test_a_worker_stores_whole_requests_and_decode_halves_but_no_prefill_half(pair):
    whole = create(pair.prefill, {"input": "Hi", "max_output_tokens": 1})
    assert get(pair.prefill, whole) == (200, whole)
    body = {"input": "Hi", "bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": 7}
    for worker, status in ((pair.prefill, 404), (pair.decode, 200)):
        half = create(worker, body)
        assert (half["store"], get(worker, half)[0]) == (status == 200, status)
    assert get(pair.decode, create(pair.fronts["mini-lb"], {"input": "Hi"}))[0] == 404


@both_routers
def test_a_small_store_evicts_old_responses_and_refuses_what_cannot_fit(pair, mini_lb):
    small = ResponseStoreSettings(response_store_size_mb=0.012)
    server = pair.router(mini_lb=mini_lb, response_store=small)
    chain = [create(server, {"input": "Hi"})]
    for _ in range(7):
        chain.append(create(server, after(chain[-1])))
    assert get(server, chain[0])[0] == 404
    assert len(server.call("GET", f"{RESPONSES}/{chain[-1]['id']}/input_items")[1]["data"]) == 15

    num_submits = len(pair.engine.submits)
    assert_error(server.post(RESPONSES, {"input": "a " * 6000}), 413, "`store: false`", "store")
    assert len(pair.engine.submits) == num_submits
    fits_until_answered = {"input": "Hi", "instructions": "a " * 6000}
    assert_error(server.post(RESPONSES, fits_until_answered), 413, "--response-store-size-mb", "store")
    pair.engine.script = None
    with server.begin(RESPONSES, fits_until_answered | {"stream": True}) as request:
        submit = next_submit(pair.engine, num_submits + 1)
        pair.engine.emit(submit, 64)
        events = read_events(request.response)
        pair.engine.emit(submit, 64, finish="length")
        kinds = [event["type"] for event in events]
    assert kinds[-3:] == ["response.output_item.done", "error", "response.failed"]
    assert get(server, chain[-1])[0] == 200


@both_routers
def test_a_store_of_no_size_keeps_nothing_and_its_routes_need_the_api_key(pair, mini_lb):
    off = ResponseStoreSettings(response_store_size_mb=0)
    server = pair.router(mini_lb=mini_lb, response_store=off, api_key="secret")
    response = server.call("POST", RESPONSES, {"input": "Hi"}, key="secret")[1]
    assert response["store"] is False
    path = f"{RESPONSES}/{response['id']}"
    assert_error(server.call("GET", path, key="secret"), 404, "stores no responses")
    routes = [("POST", RESPONSES), ("POST", f"{RESPONSES}/input_tokens"), ("GET", f"{path}/input_items")]
    for method, route in (*routes, ("GET", path), ("DELETE", path)):
        assert server.call(method, route)[0] == 401


def test_records_in_memory_share_their_history_and_expire():
    now = [0.0]
    backend = MemoryBackend(10**9, ttl_s=100, clock=lambda: now[0])

    async def run():
        history = []
        for turn in range(50):
            now[0] = turn
            history = [*map(bytearray, history), secrets.token_bytes(10_000)]
            record = {"response": [b"%d" % turn], "input": list(map(bytes, history)), "output": []}
            await backend.write(str(turn), record)
        assert backend.num_bytes < 1.2 * 50 * 10_000
        now[0] = 148.5
        assert await backend.read("48", "input") is None
        assert list(await backend.read("49", "input")) == history
        now[0] = 149
        assert not await backend.delete("49")
        assert backend.num_bytes == 0

    asyncio.run(run())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"response_store_url": "http://host"}, "must be redis://"),
        ({"response_store_url": "redis://:secret@host"}, "set TWOSTROKE_RESPONSE_STORE_PASSWORD"),
        ({"response_store_url": "redis://host", "response_store_size_mb": 1}, "its own maxmemory"),
    ],
)
def test_invalid_settings_are_refused(settings, cause):
    with pytest.raises(SetupError, match=cause):
        ResponseStoreSettings(**settings)


@pytest.mark.system
def test_routers_share_a_valkey_server_and_report_its_failures(start_pair, monkeypatch):
    def settings(password):
        return ResponseStoreSettings(response_store_url=VALKEY_URL, response_store_password=password)

    def assert_unusable(cause):
        num_submits = len(pair.engine.submits)
        for server in (one, other):
            assert_error(server.post(RESPONSES, {"input": "Hi"}), 503, cause)
        assert len(pair.engine.submits) == num_submits
        create(one, {"input": "Hi", "store": False})

    # On a busy machine, compressing a large record could outlast the store's usual timeout.
    monkeypatch.setattr(redis_backend, "_TIMEOUT_S", 60)
    # A new ZeroMQ context starts its I/O thread inside the namespace, where the fake engines listen.
    monkeypatch.setattr(zmq.Context, "_instance", None)
    with namespaces.private() as namespace, valkey(namespace) as (process, client), start_pair() as pair:
        with pytest.raises(SetupError, match="TWOSTROKE_RESPONSE_STORE_PASSWORD"):
            pair.router(response_store=settings("wrong"))
        one, other = (pair.router(response_store=settings(PASSWORD), mini_lb=each) for each in (False, True))
        pair.say("<think>Hm</think>So.")
        first = create(one, {"input": "Hi"}, stream=True)
        second = create(other, after(first, input=[HI | {"status": None}]), stream=True)
        assert get(other, first) == (200, first)
        assert other.call("DELETE", f"{RESPONSES}/{first['id']}")[0] == 200
        assert get(one, first)[0] == 404
        create(one, after(second, store=False))
        create(one, {"input": [HI, *first["output"], HI, *second["output"], HI], "store": False})
        assert pair.engine.submits[-1].prompt == pair.engine.submits[-2].prompt
        (key,) = client.keys("twostroke:response:*")
        assert 86_000 < client.ttl(key) <= 86_400

        # Valkey must finish evicting before each command, and the record's random bytes alone fill it.
        client.config_set("lazyfree-lazy-eviction", "no")
        client.config_set("maxmemory-eviction-tenacity", 100)
        client.config_set("maxmemory", 2**21)
        too_large = {"input": [HI | {"id": secrets.token_hex(2**21)}]}
        assert_error(one.post(RESPONSES, too_large), 503, "maxmemory")
        client.config_set("maxmemory-policy", "noeviction")
        client.config_set("maxmemory", 1)
        assert_unusable("it is full")
        client.config_set("maxmemory", 0)

        monkeypatch.setattr(redis_backend, "_TIMEOUT_S", 0.2)
        process.send_signal(signal.SIGSTOP)
        assert_unusable("has not answered")
        process.send_signal(signal.SIGCONT)
        monkeypatch.setattr(redis_backend, "_TIMEOUT_S", 60)
        wait_until(lambda: one.post(RESPONSES, {"input": "Hi"})[0] == 200)
        process.kill()
        process.wait()
        assert_unusable("unreachable")
        assert_error(get(one, second), 503, "unreachable")
