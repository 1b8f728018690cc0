"""`twostroke bench --sweep`, against servers whose goodput is known by construction."""

import asyncio
import contextlib
import json
import time

import msgspec
import pytest
from aiohttp import web

from support.servers import processes
from support.servers.certificates import write_certificate
from support.servers.mock_openai import MockOpenAi
from twostroke.common.config.server import ServerSettings
from twostroke.common.errors import SetupError
from twostroke.common.net.tls import server_context
from twostroke.deploy.bench.command import print_sweep
from twostroke.deploy.bench.goodput import Run, ServerResult, SloAttainment, SweepResult, next_rate
from twostroke.deploy.bench.results import Trace
from twostroke.deploy.bench.sweep import EventLoopStalls, Sweep, empty_result
from twostroke.deploy.cli.main import parse

SMALL = "--input-len 16-32 --output-len 9 --num-requests 1 --warmup-requests 0"


class Server(MockOpenAi):
    """Sends two tokens. For a run's `n`th request, `behaviour(n)` gives their delays or an HTTP status.

    A run's size is its rate times its duration, so how many are good does not depend on this machine's speed.
    """

    def __init__(self, behaviour, run_sizes):
        self.behaviour, self.prompts = behaviour, []
        self.indices = (index for size in run_sizes for index in range(size))
        self.probe = lambda: (0, 0)  # This answers the probes between runs.

    async def complete(self, request):
        body = await request.json()
        if body["max_tokens"] < 9:
            waits_s = self.probe()
        else:
            self.prompts.append(body["prompt"])
            waits_s = self.behaviour(next(self.indices))
        if isinstance(waits_s, int):
            return web.json_response({"error": "full"}, status=waits_s)
        response = web.StreamResponse()
        await response.prepare(request)
        for wait_s, finish in zip(waits_s, (None, "length"), strict=True):
            await self.wait(wait_s)
            event = {"choices": [{"text": "a", "finish_reason": finish}]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        return response

    async def wait(self, wait_s):
        await asyncio.sleep(wait_s)


def sweep(server, flags, capsys):
    """The server shares the load generator's event loop. Returns its result, and what is printed."""
    settings = parse(["bench", "--sweep", *SMALL.split(), *flags.split()])[1]

    async def run():
        async with server.running() as url:
            await (sweep := Sweep(settings, "[one]", url)).prepare()
            async for _ in sweep.runs():
                pass
        return sweep.result

    result = empty_result(settings)
    result.servers.append(asyncio.run(run()))
    print_sweep(result)
    return result.servers[0], capsys.readouterr().out


def test_the_command_finds_the_goodput_of_each_server_at_each_limit(tmp_path):
    sizes, tls = (5, 10, 20), write_certificate(tmp_path)
    servers = {
        "stutters": Server(lambda n: (0, 1.2 * (n >= 9)), sizes),  # at 100 requests/s, just 90% are smooth
        "queues": Server(lambda n: (1.2 * (n >= 8), 0), sizes),
        "refuses": Server(lambda n: 429 if n >= 10 else (0, 0), sizes),
    }
    flags = "--rates 200 50 100 --duration-s 0.1 --first-token-limit-ms 1100 --gap-limits-ms 9000 600"
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "plot.svg"

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            context = server_context(ServerSettings(**tls))
            named = [
                f"{name}={await stack.enter_async_context(server.running(context))}"
                for name, server in servers.items()
            ]
            words = "bench", "--sweep", *SMALL.split(), *flags.split(), *files, "--servers", *named
            return await asyncio.to_thread(processes.run, *words, "--ssl-ca-certs", tls["ssl_certfile"])

    done = asyncio.run(run())
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "out.json").read_text()
    result = msgspec.json.decode(text, type=SweepResult)
    assert (json.loads(text)["version"], result.gap_limits_ms) == (1, [600, 9000])
    assert {each.name: [(at.rate, at.missed_rate) for at in each.goodput] for each in result.servers} == {
        "stutters": [(100, 200), (200, None)],
        "queues": [(50, 100), (50, 100)],
        "refuses": [(100, 200), (100, 200)],
    }
    assert [run.verdicts[1].good_share for run in result.servers[2].runs] == [1, 1, 0.5]
    printed = " ".join(done.stdout.split())
    assert "100 at least 200 queues" in printed and "commonest failure was 10 x HTTP 429: full" in printed
    assert all(name in (tmp_path / "plot.svg").read_text() for name in [*servers, "some requests failed"])

    prompts = [prompt for server in servers.values() for prompt in server.prompts]
    assert len({tuple(prompt[:16]) for prompt in prompts}) == len(prompts)
    assert len({tuple(sorted(map(len, server.prompts))) for server in servers.values()}) == 1


@pytest.mark.parametrize("truth", [(0.01, 0.3, 7.7), (1.0, 1.0, 1.02), (30, 31, 1e9)])
def test_a_search_brackets_every_limit_within_its_range(truth):
    server, rate = ServerResult("", "", ""), 1.0
    while rate:
        server.add(Run(rate, [SloAttainment(0, rate <= most, 0) for most in truth], 0, None))
        rate = next_rate(server.goodput, 1 / 8, 1000)
    for found, most in zip(server.goodput, truth, strict=True):
        if 1 / 8 < most < 1000:
            assert most / 1.05 <= found.rate <= most < found.missed_rate
        else:
            assert str(found) == ("under 0.125" if most < 1 else "at least 512")
    assert len({run.rate for run in server.runs}) == len(server.runs) <= 17


def test_a_search_finds_the_rate_at_which_a_server_starts_to_refuse(capsys):
    server = Server(lambda n: 429 if n >= 18 else (0, 0), [10, 20, 40, 28, 24, 22, 21])
    limits = "--gap-limit-ms 9000 --first-token-limit-ms 9000"
    result, _ = sweep(server, f"--rate 100 --duration-s 0.1 {limits}", capsys)
    assert [run.rate for run in result.runs] == [100, 200, 209, 218, 238, 283, 400]
    assert result.goodput[0].rate == 200


def test_a_run_waits_until_the_server_is_idle_again(capsys):
    leftovers = [(0, 0), 503, (1.5, 0), 503]  # These answer the probes before and after the first run.
    server = Server(lambda _: 503 if leftovers else (0, 0), [2, 3])
    server.probe = lambda: leftovers.pop(0) if leftovers else (0, 0)
    result, _ = sweep(server, "--rates 20 30 --duration-s 0.1", capsys)
    assert [run.result.failed for run in result.runs] == [2, 0] and result.problem is None


def test_a_server_that_does_not_recover_gets_no_more_runs(capsys):
    server = Server(lambda _: 500, [2])
    server.probe = lambda: 500 if server.prompts else (0, 0)
    result, printed = sweep(server, "--rates 20 30 --duration-s 0.1", capsys)
    assert len(result.runs) == 1 and "under 20" in printed
    assert "[one]: it did not recover from 20 requests/s: HTTP 500: full" in printed


def test_a_load_generator_that_falls_behind_is_named_as_the_limit(capsys):
    class Blocking(Server):
        async def wait(self, wait_s):
            await asyncio.sleep(0.02)
            time.sleep(wait_s)

    server = Blocking(lambda n: (0.0, 1.0 * n), [1, 2])
    result, printed = sweep(
        server, "--rates 10 20 --duration-s 0.1 --gap-limit-ms 800 --first-token-limit-ms 9000", capsys
    )
    assert result.goodput[0].generator_was_limit and result.runs[1].stalled_s > 0.9
    assert "at least 10" in printed and "at 20 requests/s (?) the load generator may have been" in printed


def test_only_the_load_generators_own_delays_and_errors_are_removed():
    stalls = EventLoopStalls()
    stalls.add(1.0, 2.0)
    stalls.add(5.0, 5.5)
    adjusted = stalls.without_stalls(Trace(1.5, 9.0, [3.0, 5.25, 8.0]))
    assert (adjusted.started_s, adjusted.token_times_s) == (1.0, [2.0, 4.0, 6.5])
    errors = "Cannot connect to host [Too many open files]", "HTTP 500: Too many open files"
    assert [stalls.without_stalls(Trace(0, error=error)).error for error in errors] == [None, errors[1]]


def test_a_server_that_cannot_answer_is_found_before_any_run(capsys):
    server = Server(None, [])
    server.probe = lambda: 400
    with pytest.raises(SetupError, match=r"a request to .* failed: HTTP 400"):
        sweep(server, "", capsys)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rates 1", "--rates needs --sweep"),
        ("--plot p.png", "--plot needs --sweep"),
        ("--sweep --plot p.txt", "ends in .png"),
        ("--sweep --concurrency 2", "--sweep or --concurrency"),
        ("--sweep --rate 1 --rates 2", "--rates or --rate"),
        ("--sweep --rates 2 0", "--rates must be at least 0.001, not 0"),
        ("--sweep --rates nan", "not a finite number"),
        ("--sweep --rates 1e9", "at most 1,000,000 requests"),
        ("--sweep --gap-limit-ms 5 --gap-limits-ms 6", "--gap-limits-ms or --gap-limit-ms"),
        ("--sweep --servers http://127.0.0.1:1", "takes NAME=URL"),
        ("--sweep --servers a=127.0.0.1", "--servers a needs an address"),
        ("--sweep --servers a=http://127.0.0.1:1 a=http://127.0.0.1:2", "a different name"),
        ("--sweep --servers a=http://127.0.0.1:1 --url http://127.0.0.1:2", "--servers or --url"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(capsys, flags, cause):
    with pytest.raises(SystemExit):
        parse(["bench", *flags.split()])
    assert cause in capsys.readouterr().err
