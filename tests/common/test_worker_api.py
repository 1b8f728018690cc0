"""What only a worker's own port does, and how it follows its engine."""

import socket

import msgspec
import pytest

from support.fake_servers import FakeServers, next_submit
from support.processes import get_json, open_request, read_metric, status_of, wait_until
from twostroke.common.messages import EngineStats, WorkerInfo

REQUEST = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture
def servers(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        yield servers


@pytest.mark.parametrize("role", ["null", "prefill", "decode"])
def test_requests_run_whole_whatever_the_role(servers, role):
    worker = servers.worker(role).wait_ready()
    assert worker.post("/v1/completions", REQUEST)[1]["choices"][0]["text"] == "aa"
    assert worker.engine.submits[0].handoff is None
    assert msgspec.convert(get_json(f"{worker.url}/server_info"), WorkerInfo) == worker.engine.info


def test_metrics_are_fresh_and_complete(servers):
    worker = servers.worker().wait_ready()
    for value, name in enumerate(EngineStats.__struct_fields__, 1):
        setattr(worker.engine.stats, name, value)
        assert read_metric(worker.url, f"twostroke_{name}") == value
    with open_request(f"{worker.url}/metrics") as response:
        text = response.read().decode()
    assert "# TYPE twostroke_generation_tokens_total counter" in text
    assert "# HELP twostroke_kv_pages_capacity Pages in the pool" in text


def test_a_stuck_engine_fails_health_until_it_steps_again(servers):
    worker = servers.worker().wait_ready()
    worker.engine.script = None
    with worker.begin("/v1/completions", REQUEST) as request:
        next_submit(worker.engine)
        worker.engine.stepping = False
        status, body = request.result()
    assert (status, body["error"]["message"]) == (503, "the engine is stuck in a step")
    assert status_of(f"{worker.url}/health") == status_of(f"{worker.url}/readiness") == 503
    assert read_metric(worker.url, "twostroke_engine_up") == 1
    wait_until(lambda: not worker.engine.live)
    worker.engine.stepping = True
    wait_until(lambda: status_of(f"{worker.url}/health") == 200)


def test_a_frozen_engine_fails_health_and_has_no_figures(servers):
    worker = servers.worker().wait_ready()
    worker.engine.frozen = True
    wait_until(lambda: read_metric(worker.url, "twostroke_engine_up") == 0)
    assert status_of(f"{worker.url}/health") == 503
    worker.engine.frozen = False
    wait_until(lambda: status_of(f"{worker.url}/health") == 200)


def test_a_dead_engine_ends_its_streams(servers):
    worker = servers.worker().wait_ready()
    worker.engine.script = None
    with worker.begin("/v1/completions", REQUEST | {"stream": True}) as request:
        worker.engine.emit(next_submit(worker.engine), 64)
        request.next_event()
        worker.engine.close()
        assert request.next_event()["error"]["message"] == "the engine closed its connection"
        assert request.next_event() is None
    assert worker.post("/v1/completions", REQUEST)[0] == 503


def test_a_client_that_does_not_read_holds_up_nobody(servers):
    """Its events would come to 600 MB, but are made only as it reads them."""
    worker = servers.worker(context_length=30_000).wait_ready()
    worker.engine.script = None
    body = {"text": "Hi", "stream": True, "sampling_params": {"max_new_tokens": 20_000, "stop": "b"}}
    with worker.begin("/generate", body) as request:
        submit = next_submit(worker.engine)
        worker.engine.emit(submit, *[64] * 17_000, 65)
        wait_until(lambda: submit.request_id in worker.engine.cancels)
        worker.engine.script = [64]
        assert worker.post("/v1/completions", REQUEST)[0] == 200
        assert read_metric(worker.url, "twostroke_requests_in_flight") == 1
        assert request.next_event()["text"] == "a"
    wait_until(lambda: read_metric(worker.url, "twostroke_requests_in_flight") == 0)


def test_a_client_that_leaves_halfway_through_its_body_is_counted(servers):
    worker = servers.worker().wait_ready()
    with socket.create_connection((worker.address.host, worker.address.port)) as sock:
        sock.sendall(b"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\n{")

    def counted():
        with open_request(f"{worker.url}/metrics") as response:
            return b'twostroke_requests_total{route="/generate",status="499"} 1' in response.read()

    wait_until(counted)
