"""Tests the routes that only a worker has, and how its API reacts to the health of its engines."""

import socket

import msgspec
import pytest

from support.servers.fake_servers import FakeServers, next_submit
from support.servers.processes import get_json, open_request, read_metric, read_samples, status_of, wait_until
from twostroke.common.protocol.engine import EngineStats, ExpertStats
from twostroke.common.protocol.worker_info import WorkerInfo

REQUEST = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture
def servers(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        yield servers


@pytest.mark.parametrize("role", ["null", "prefill", "decode"])
def test_a_request_without_bootstrap_fields_runs_both_phases_in_any_role(servers, role):
    worker = servers.worker(role).wait_ready()
    assert worker.post("/v1/completions", REQUEST)[1]["choices"][0]["text"] == "aa"
    assert worker.engine.submits[0].handoff is None
    info = msgspec.convert(get_json(f"{worker.url}/server_info"), WorkerInfo)
    assert (
        info.tokenizer_digest and msgspec.structs.replace(info, tokenizer_digest=None) == worker.engine.info
    )


def test_metrics_are_fresh_and_complete(servers):
    worker = servers.worker().wait_ready()
    for value, name in enumerate(set(EngineStats.__struct_fields__) - {"timings", "experts"}, 1):
        setattr(worker.engine.stats, name, value)
        assert read_metric(worker.url, f"twostroke_{name}") == value
    worker.engine.stats.experts = ExpertStats([3, 5], {}, 0)
    assert read_samples(worker.url, "twostroke_expert_tokens_total") == {'expert="0"': 3, 'expert="1"': 5}
    with open_request(f"{worker.url}/metrics") as response:
        text = response.read().decode()
    assert "# TYPE twostroke_generation_tokens_total counter" in text
    assert "# HELP twostroke_kv_pages_capacity Pages in the KV pool" in text


def test_a_metric_names_the_transport_of_a_worker_that_has_one(servers):
    worker = servers.worker(
        "decode", disaggregation_transfer_backend="nixl", disaggregation_transfer_path="rdma"
    )
    assert read_samples(worker.url, "twostroke_kv_transfer_path") == {'backend="nixl",path="rdma"': 1}
    alone = servers.worker(disaggregation_transfer_backend=None)
    assert read_samples(alone.url, "twostroke_kv_transfer_path") == {}


def test_each_replica_is_described_and_measured(servers):
    worker = servers.worker(dp_size=2)
    wait_until(lambda: status_of(f"{worker.url}/health") == 200)
    for rank, engine in enumerate(worker.engines):
        engine.stats.generation_tokens_total = 10 + rank
        info = get_json(f"{worker.url}/server_info?dp_rank={rank}")
        assert (info["dp_size"], info["dp_rank"], info["boot_id"]) == (2, rank, engine.boot_id)
    assert get_json(f"{worker.url}/server_info")["boot_id"] == worker.engine.boot_id
    assert {status_of(f"{worker.url}/server_info?dp_rank={rank}") for rank in (2, -1, "x", "")} == {400}
    assert read_samples(worker.url, "twostroke_generation_tokens_total") == {
        'dp_rank="0"': 10,
        'dp_rank="1"': 11,
    }
    worker.engine.close()
    wait_until(
        lambda: read_samples(worker.url, "twostroke_engine_up") == {'dp_rank="0"': 0, 'dp_rank="1"': 1}
    )
    assert read_samples(worker.url, "twostroke_generation_tokens_total") == {'dp_rank="1"': 11}


def test_replicas_are_used_round_robin_unless_one_is_busy_or_stuck(servers):
    worker = servers.worker(dp_size=2)
    first, second = worker.engines
    wait_until(lambda: status_of(f"{worker.url}/health") == 200)

    def submits_after(count):
        assert [worker.post("/v1/completions", REQUEST)[0] for _ in range(count)] == [200] * count
        return len(first.submits), len(second.submits)

    assert submits_after(4) == (2, 2)
    first.script = None
    with worker.begin("/v1/completions", REQUEST):
        held = next_submit(first, 2)
        assert submits_after(3) == (3, 5)
    assert wait_until(lambda: first.cancels) == [held.request_id]
    first.stepping = False
    wait_until(lambda: status_of(f"{worker.url}/health") == 503)
    assert status_of(f"{worker.url}/readiness") == 200
    assert submits_after(2) == (3, 7)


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


def test_a_frozen_engine_fails_health_and_reports_no_metrics(servers):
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


def test_a_client_that_does_not_read_delays_no_other_client(servers):
    """Its events would total 600 MB, but they are encoded only as it reads them."""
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


def test_a_client_that_disconnects_halfway_through_its_body_is_counted(servers):
    worker = servers.worker().wait_ready()
    with socket.create_connection((worker.address.host, worker.address.port)) as sock:
        sock.sendall(b"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\n{")

    def counted():
        with open_request(f"{worker.url}/metrics") as response:
            return b'twostroke_requests_total{route="/generate",status="499"} 1' in response.read()

    wait_until(counted)
