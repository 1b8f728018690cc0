"""`twostroke bench` against a mock server with a known schedule."""

import asyncio
import base64
import json
import socket
import statistics
import sys
from itertools import pairwise

import pytest
from aiohttp import web

from support.servers import processes
from support.servers.mock_openai import MockOpenAi
from twostroke.common.errors import SetupError
from twostroke.common.images.decoding import read_size
from twostroke.deploy.bench.client import run_bench
from twostroke.deploy.bench.results import Trace, summarise
from twostroke.deploy.bench.settings import BenchSettings, ImageSize, Lengths
from twostroke.deploy.bench.workload import plan_requests


class MockServer(MockOpenAi):
    """Streams `max_tokens` events on a known schedule. `faults` says what goes wrong with which request."""

    ends_with_client = True

    def __init__(self, ttft_s=0.0, itl_s=0.0, faults=None, hold_until=0):
        self.ttft_s, self.itl_s, self.faults = ttft_s, itl_s, faults or {}
        self.hold_until = hold_until  # nothing is answered until this many requests have arrived
        self.enough = asyncio.Event()
        self.bodies, self.keys = [], set()
        self.in_flight = self.most_in_flight = 0

    async def complete(self, request):
        body = await request.json()
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        if fault == "refuse":
            return web.json_response({"error": {"message": "too\nbusy"}}, status=429)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        if len(self.bodies) >= self.hold_until:
            self.enough.set()
        await self.enough.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for event in self.events(body, fault, request):
            await response.write(f": comment\r\ndata: {json.dumps(event)}\r\n\r\n".encode())
        self.in_flight -= 1
        await response.write(b"data: [DONE]\n\n")
        return response

    async def events(self, body, fault, request):
        chat = "messages" in body
        if chat:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        for index in range(body["max_tokens"]):
            await asyncio.sleep(self.itl_s if index else self.ttft_s)
            yield {"choices": [{"delta": {"content": "a"}} if chat else {"text": "a"}]}
        if fault == "error":
            yield {"error": {"message": "a worker died"}}
        elif fault == "garble":
            yield {"choices": 7}
        elif fault == "stall":
            await asyncio.Event().wait()
        elif fault == "disconnect":
            request.transport.abort()
            await asyncio.Event().wait()
        elif fault != "truncate":
            yield {"choices": [({"delta": {}} if chat else {"text": ""}) | {"finish_reason": "length"}]}
            if fault != "no usage":
                yield {
                    "choices": [],
                    "usage": {"prompt_tokens": 7, "completion_tokens": 2 * body["max_tokens"]},
                }


def bench(server, **settings):
    async def run():
        async with server.running() as url:
            defaults = {"url": url, "warmup_requests": 0, "output_len": Lengths(3, 3)}
            return await run_bench(BenchSettings(**defaults | settings))

    return asyncio.run(run())


def bench_command(server, *flags, command=processes.COMMAND):
    async def run():
        async with server.running() as url:
            return await asyncio.to_thread(
                processes.run, "bench", "--url", f"{url}/v1/", *flags, command=command
            )

    return asyncio.run(run())


def test_known_traces_give_the_expected_latencies_and_throughput():
    steady = Trace(10.0, 10.5, [10.1 + 0.01 * index for index in range(11)], 100, 20, 11)
    slow_start = Trace(10.0, 12.0, [11.5, 11.51], 100, 0, 2)
    stutter = Trace(11.0, 12.0, [11.2, 11.21, 11.31], 100, 0, 3)
    failed = Trace(11.0, 11.1, [11.05], error="HTTP 500")
    result = summarise(BenchSettings(), "m", [steady, slow_start, stutter, failed])

    assert (result.completed, result.failed, result.errors) == (3, 1, {"HTTP 500": 1})
    assert (result.duration_s, result.requests_per_s) == (2.0, 1.5)
    assert (result.output_tokens_per_s, result.prompt_tokens_per_s, result.cached_prompt_tokens) == (
        8,
        150,
        20,
    )
    first = result.first_token_ms
    assert [first.mean, first.p50, first.p90, first.max] == pytest.approx([600, 200, 1240, 1500])
    assert [result.gap_ms.p50, result.gap_ms.max] == pytest.approx([10, 100])
    assert result.requests[2].gap_p99_ms == pytest.approx(99.1)
    assert (result.good_share, result.goodput_per_s) == (0.25, 0.5)
    assert [request.is_good(2000, 100) for request in result.requests] == [True, True, True, False]


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_times_match_the_servers_schedule(endpoint):
    server = MockServer(ttft_s=0.4, itl_s=0.1)
    result = bench(server, endpoint=endpoint, num_requests=4, concurrency=4, output_len=Lengths(6, 6))
    assert 395 < result.first_token_ms.p50 < 800
    assert 90 < result.gap_ms.mean < 200  # an opening or closing event, if counted, would pull these down
    assert (result.model, result.prompt_tokens, result.output_tokens) == ("mock", 28, 48)
    assert result.good_share == 0


def test_concurrency_is_reached_and_not_exceeded():
    server = MockServer(hold_until=3)
    assert bench(server, num_requests=10, concurrency=3).completed == 10
    assert server.most_in_flight == 3


def test_arrivals_at_a_rate_do_not_wait_for_answers():
    settings = {"num_requests": 150, "rate": 300.0, "warmup_requests": 0, "output_len": Lengths(3, 3)}
    result = bench(MockServer(hold_until=150), **settings)
    planned = plan_requests(BenchSettings(**settings), "mock")[1]
    assert result.completed == 150
    starts = [request.start_s for request in result.requests]
    assert starts == pytest.approx([request.arrival_s for request in planned], abs=0.02)


def test_arrivals_are_poisson():
    planned = plan_requests(BenchSettings(num_requests=4000, rate=10.0, input_len=Lengths(4, 4)), "m")[1]
    waits = [later.arrival_s - earlier.arrival_s for earlier, later in pairwise(planned)]
    assert [statistics.mean(waits), statistics.stdev(waits)] == pytest.approx([0.1, 0.1], rel=0.08)


def test_prompts_are_seeded_distinct_and_within_their_ranges():
    def bodies(**settings):
        shape = {
            "num_requests": 200,
            "vocab_size": 10,
            "input_len": Lengths(1, 3),
            "output_len": Lengths(5, 6),
        }
        warmup, measured = plan_requests(BenchSettings(**shape | settings), "m")
        return [json.loads(request.body) for request in warmup + measured]

    assert bodies() == bodies(rate=2.0) != bodies(seed=1)
    prompts = {tuple(body["prompt"]) for body in bodies()}
    assert len(prompts) == 201
    assert {len(prompt) for prompt in prompts} == {1, 2, 3}
    assert {token for prompt in prompts for token in prompt} == set(range(10))
    assert {body["max_tokens"] for body in bodies()} == {5, 6}
    with pytest.raises(SetupError, match="too short for 201 different prompts"):
        bodies(input_len=Lengths(2, 2))


def test_ignore_eos_and_token_ids_can_be_left_out_for_a_strict_server():
    usual, strict = MockServer(), MockServer()
    bench(usual, num_requests=1)
    bench(strict, num_requests=1, prompt_format="text", disable_ignore_eos=True, api_key="k", model="other")
    assert (usual.bodies[0]["ignore_eos"], len(usual.bodies[0]["prompt"]), usual.keys) == (True, 128, {None})
    assert "ignore_eos" not in strict.bodies[0]
    assert len(strict.bodies[0]["prompt"].split()) == 128
    assert (strict.bodies[0]["model"], strict.keys) == ("other", {"Bearer k"})


def test_events_are_counted_where_the_server_gives_no_usage():
    assert bench(MockServer(faults={0: "no usage"}), num_requests=1).output_tokens == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refuse", "HTTP 429: too busy"),
        ("error", "a worker died"),
        ("garble", "malformed event"),
        ("truncate", "without a finish reason"),
        ("stall", "timed out"),
        ("disconnect", "not completed"),
    ],
)
def test_a_failure_is_counted_and_named(fault, cause):
    result = bench(MockServer(faults={1: fault}), num_requests=3, timeout_s=2.0, gap_limit_ms=2000.0)
    ((error, count),) = result.errors.items()
    assert (result.completed, result.failed, count, result.output_tokens) == (2, 1, 1, 12)
    assert cause in error
    assert not result.requests[1].is_good(1e9, 1e9)


def test_warm_up_is_not_measured_and_its_failure_ends_the_run():
    server = MockServer()
    assert bench(server, num_requests=2, warmup_requests=3).completed == 2
    assert len(server.bodies) == 5
    with pytest.raises(SetupError, match=r"warm-up request .* HTTP 429"):
        bench(MockServer(faults={0: "refuse"}), warmup_requests=1)


def test_the_command_prints_a_table_writes_json_and_needs_no_torch(tmp_path):
    without_torch = (
        "import sys; sys.modules['torch'] = None; from twostroke.deploy.cli.main import main; main()"
    )
    flags = ("--num-requests", 4, "--api-key", "secret", "--json", tmp_path / "out.json")
    run = bench_command(
        MockServer(faults={2: "refuse"}), *flags, command=(sys.executable, "-c", without_torch)
    )
    assert (run.returncode, run.stderr) == (1, "")
    for expected in ("TTFT", "ITL", "Goodput", "3 completed, 1 failed", "1 x HTTP 429: too busy"):
        assert expected in run.stdout
    written = (tmp_path / "out.json").read_text()
    assert json.loads(written)["errors"] == {"HTTP 429: too busy": 1}
    assert "secret" not in written + run.stdout


def test_an_unwritable_result_is_found_before_the_run(tmp_path):
    server = MockServer()
    run = bench_command(server, "--json", tmp_path / "absent" / "out.json")
    assert (run.returncode, len(run.stderr.splitlines()), server.bodies) == (1, 1, [])


def test_a_run_that_cannot_begin_leaves_the_result_file_as_it_was(tmp_path):
    (tmp_path / "old.json").write_text("{}")
    for name in ("old.json", "new.json"):
        assert bench_command(MockServer(faults={0: "refuse"}), "--json", tmp_path / name).returncode == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "{}"}


def test_a_url_with_a_route_is_refused():
    with pytest.raises(SetupError, match="--endpoint picks the route"):
        BenchSettings(url="http://127.0.0.1:8000/v1/chat/completions")


def test_an_unreachable_server_gives_a_one_line_error():
    with socket.socket() as silent:  # bound, so that the port is ours, but not listening
        silent.bind(("127.0.0.1", 0))
        run = processes.run("bench", "--url", f"http://127.0.0.1:{silent.getsockname()[1]}")
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert line.startswith("twostroke bench: error: cannot reach")


def test_each_request_has_its_own_images_before_its_text():
    settings = BenchSettings(
        endpoint="chat", num_requests=3, num_images=2, image_size=ImageSize.parse("40x24")
    )
    warmup, measured = plan_requests(settings, "m")
    contents = [json.loads(each.body)["messages"][0]["content"] for each in warmup + measured]
    assert all([part["type"] for part in each] == ["image_url", "image_url", "text"] for each in contents)
    files = {
        base64.b64decode(part["image_url"]["url"].split(",")[1]) for each in contents for part in each[:2]
    }
    assert [read_size(file) for file in files] == [(40, 24)] * 8
    assert plan_requests(settings, "m") == (warmup, measured)
    with pytest.raises(SetupError, match="--endpoint chat"):
        BenchSettings(num_images=1)
