"""Measures what SSE streaming costs in the router and the API servers, over fake engines that run no model.

`cpu` compares the CPU time per token of our router and of SGLang's Rust router, with 256 streams. `apis`
compares that of our router's chat, Responses and Messages APIs. `pauses` holds 2,000 streams on our router,
and reports the longest ITL while it tokenises long prompts. It needs no GPU, but needs root for a private
network namespace.
"""

import argparse
import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
import uvloop
from tokenizers import Tokenizer

from twostroke.deploy.process.signals import allow_many_connections
from twostroke.engine.loader.hub import model_folder

from .readers import APIS, streaming
from .servers import SPLIT, TWOSTROKE, Server, rerun_in_private_network, serving
from .stand_in_worker import BOOTSTRAP_PORT

CPU_STREAMS, HELD_STREAMS = 256, 2000
PROMPT_TOKENS, ANSWER_TOKENS, LONG_PROMPT_TOKENS = 64, 256, 100_000
STEP_MS = {"cpu": 25, "apis": 25, "pauses": 50}
_WINDOW_S = 2.0  # the longest ITL is taken over windows of this length


def prose(folder: Path, tokens: int) -> str:
    """Returns that many tokens of English text, from a page of the manual that is repeated as needed."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(Path(__file__).parents[1].joinpath("docs", "concepts.md").read_text()).ids
    return str(tokenizer.decode((ids * (tokens // len(ids) + 1))[:tokens]))


@contextmanager
def workers(folder: Path, step_ms: float) -> Iterator[tuple[Server, Server]]:
    command = sys.executable, "-m", f"{__package__}.stand_in_worker", "--model", str(folder)
    with (
        serving(*command, "--step-ms", str(step_ms), "prefill") as prefill,
        serving(*command, "--step-ms", str(step_ms), "decode") as decode,
    ):
        yield prefill, decode


@contextmanager
def router(name: str, prefill: Server, decode: Server) -> Iterator[Server]:
    pair = "--prefill", prefill.url, str(BOOTSTRAP_PORT), "--decode", decode.url, "--policy", "round_robin"
    rust = sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--log-level", "warn"
    rust_flags = (
        "--host",
        "127.0.0.1",
        "--prometheus-host",
        "127.0.0.1",
        "--worker-startup-check-interval",
        "1",
    )
    with serving(
        *((*TWOSTROKE, "router", *SPLIT) if name == "Twostroke" else (*rust, *rust_flags)), *pair
    ) as server:
        yield server


def cpu_s(server: Server) -> float:
    """Returns a server's user and system CPU time. A worker's engine is another process, and is left out."""
    times = server.process.cpu_times()
    return times.user + times.system


def other_work_s() -> float:
    """Returns the CPU time that the machine has spent on anything but this benchmark."""
    machine, own = psutil.cpu_times(), psutil.Process()
    times = [process.cpu_times() for process in (own, *own.children(recursive=True))]
    busy_s = machine.user + machine.nice + machine.system + machine.softirq + machine.steal
    return busy_s - sum(each.user + each.system for each in times)


async def show_costs(
    name: str, servers: Sequence[Server], prompt: str, answer_s: float, api: str = "Chat"
) -> float:
    """Streams through the first server, prints a row, and returns all the servers' CPU seconds per token."""
    async with streaming(servers[0].url, CPU_STREAMS, prompt, ANSWER_TOKENS, answer_s, APIS[api]) as stats:
        others_s, before = other_work_s(), list(map(cpu_s, servers))
        start, tokens = time.perf_counter(), stats.tokens
        await asyncio.sleep(answer_s)
        elapsed_s, tokens = time.perf_counter() - start, stats.tokens - tokens
        costs = [(cpu_s(server) - was) / tokens for server, was in zip(servers, before, strict=True)]
        others = max(0, other_work_s() - others_s) / elapsed_s
    cells = " | ".join(f"{1e6 * cost:.1f} µs" for cost in (*costs, sum(costs)))
    print(f"| {name} | {tokens / elapsed_s:,.0f} | {cells} | {others:.1f} cores |", flush=True)
    return sum(costs)


def show_cpu(folder: Path, step_ms: float, runs: int) -> None:
    load = prose(folder, PROMPT_TOKENS), ANSWER_TOKENS * step_ms / 1e3
    print("| Router | Tokens/s | Router's time | Prefill's API | Decode's API | Total | Other work |")
    print("|---|---|---|---|---|---|---|")
    with (
        workers(folder, step_ms) as pair,
        router("Twostroke", *pair) as ours,
        router("sglang-router", *pair) as theirs,
    ):
        ratios = [  # the two alternate, so that other load on the machine slows both alike
            uvloop.run(show_costs("Twostroke", [ours, *pair], *load))
            / uvloop.run(show_costs("sglang-router", [theirs, *pair], *load))
            for _ in range(runs)
        ]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"\nRatios: {each}. Their median is {statistics.median(ratios):.2f}, and the target at most 0.6.")


def show_apis(server: Server, folder: Path, step_ms: float, runs: int) -> None:
    load = prose(folder, PROMPT_TOKENS), ANSWER_TOKENS * step_ms / 1e3
    print("| API | Tokens/s | Router's time | Total | Other work |\n|---|---|---|---|---|")
    rounds = [{api: uvloop.run(show_costs(api, [server], *load, api)) for api in APIS} for _ in range(runs)]
    print("\n| API | Median | Median ratio to chat; the target is at most 1.3 |\n|---|---|---|")
    for api in APIS:
        cost_s = statistics.median(costs[api] for costs in rounds)
        ratio = statistics.median(costs[api] / costs["Chat"] for costs in rounds)
        print(f"| {api} | {1e6 * cost_s:.1f} µs | {ratio:.2f} |")


async def long_prompt_s(http: aiohttp.ClientSession, url: str, text: str) -> float:
    start, body = time.perf_counter(), {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        assert (await response.json())["usage"]["prompt_tokens"] >= LONG_PROMPT_TOKENS
    return time.perf_counter() - start


async def show_pauses(server: Server, folder: Path, step_ms: float, runs: int) -> None:
    prompt, long_prompt = prose(folder, PROMPT_TOKENS), prose(folder, LONG_PROMPT_TOKENS)
    max_itls_s: dict[str, list[float]] = {"Streams alone": [], "With a long prompt": []}
    prompts_s = []
    async with (
        aiohttp.ClientSession() as http,
        streaming(server.url, HELD_STREAMS, prompt, 20_000, ramp_s=5) as stats,
    ):
        await asyncio.sleep(_WINDOW_S)
        start, tokens, before, others_s = time.perf_counter(), stats.tokens, cpu_s(server), other_work_s()
        for _ in range(runs):
            for is_loaded, itls in enumerate(max_itls_s.values()):
                stats.max_itl_s = 0
                window = asyncio.create_task(asyncio.sleep(_WINDOW_S))
                if is_loaded:
                    prompts_s.append(await long_prompt_s(http, server.url, long_prompt))
                await window
                itls.append(stats.max_itl_s)
        elapsed_s = time.perf_counter() - start
        print(
            f"{HELD_STREAMS:,} streams got {(stats.tokens - tokens) / elapsed_s:,.0f} of "
            f"{HELD_STREAMS * 1e3 / step_ms:,.0f} tokens per second. The router used "
            f"{(cpu_s(server) - before) / elapsed_s:.2f} cores and {server.process.memory_info().rss >> 20} "
            f"MiB, and answered a long prompt in {statistics.median(prompts_s):.2f} s. "
            f"Other work used {max(0, other_work_s() - others_s) / elapsed_s:.1f} cores.\n"
        )
    print("| Window | Longest ITL, median of windows | Longest ITL of all |\n|---|---|---|")
    for name, itls in max_itls_s.items():
        print(f"| {name} | {1e3 * statistics.median(itls):.0f} ms | {1e3 * max(itls):.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=STEP_MS)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model whose tokenizer is used"
    )
    parser.add_argument("--step-ms", type=float, help=f"the engines' step time (default: {STEP_MS})")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder = model_folder(arguments.model, with_weights=False)
    if not arguments.inside:  # SGLang's router opens ports of its own
        rerun_in_private_network("--model", str(folder))
    allow_many_connections()
    gc.freeze()  # a garbage collection in this client would count as the router's ITL
    step_ms = arguments.step_ms or STEP_MS[arguments.table]
    if arguments.table == "cpu":
        show_cpu(folder, step_ms, arguments.runs)
        return
    with workers(folder, step_ms) as pair, router("Twostroke", *pair) as server:
        if arguments.table == "apis":
            show_apis(server, folder, step_ms, arguments.runs)
        else:
            uvloop.run(show_pauses(server, folder, step_ms, arguments.runs))


if __name__ == "__main__":
    main()
