"""Measures the CPU time of a routing decision, and the memory of the prefix index, with up to 1,000 workers.

The real dispatcher and prefix index run in this process, and the workers exist only as their `CacheNews`
messages. A decision is the choice of a model version and of a prefill and decode pair. Hashing the prompt is
timed separately. It needs no GPU.
"""

import argparse
import gc
import random
import time
from collections import deque
from itertools import pairwise
from statistics import median, quantiles
from typing import Any, NamedTuple, cast

import psutil

from twostroke.common.api.backend import ServedModel
from twostroke.common.config.router import RouterSettings
from twostroke.common.net.address import Address
from twostroke.common.net.http_client import Origin
from twostroke.common.page_hashes import extend_page_hashes, page_keys
from twostroke.common.protocol.engine import CacheNews, EngineStats, Sampling, Status, Submit
from twostroke.common.protocol.registration import WorkerRole
from twostroke.common.protocol.worker_info import WorkerInfo
from twostroke.engine.kv_cache.events import PAGES_PER_MESSAGE
from twostroke.router.dispatch.dispatcher import Dispatcher
from twostroke.router.dispatch.request_state import RequestState
from twostroke.router.routing.prefix_index import MAX_PAGES
from twostroke.router.workers.worker import Boot, Worker

PAGE_SIZE = 16
TARGET_US = 200
MIB = 2**20
STATUS = Status(0, "", True, EngineStats())


class Cost(NamedTuple):
    deciding_s: float
    hashing_s: float
    longest_slice_s: float  # the longest slice of hashing, which blocks the event loop


def _worker(role: WorkerRole, port: int) -> Worker:
    names = dict.fromkeys(
        ("version", "model_path", "tokenizer_path", "served_model_name", "fingerprint"), "m"
    )
    sizes = dict.fromkeys(("vocab_size", "context_length", "kv_page_bytes", "max_total_num_tokens"), 2**20)
    ports = dict.fromkeys(("token_port", "disaggregation_bootstrap_port"), port)
    rest = {"boot_id": str(port), "device": "cpu", "dtype": "float32", "advertise_host": "127.0.0.1"}
    fields: dict[str, Any] = {**names, **sizes, **ports, **rest}
    info = WorkerInfo(disaggregation_mode=role, eos_token_ids=[], page_size=PAGE_SIZE, **fields)
    model = ServedModel(
        "m", cast(Any, None), info.vocab_size, info.context_length, frozenset(), fingerprint="m"
    )
    return Worker(role, Origin(Address("127.0.0.1", port)), boot=Boot(info, model), problem=None)


class Fleet:
    """A dispatcher with stand-in workers. It sends no messages."""

    def __init__(self, size: int) -> None:
        self.random = random.Random(0)
        self.workers = [_worker("decode" if port % 2 else "prefill", port + 1) for port in range(size)]
        self.dispatcher = Dispatcher(
            self.workers,
            RouterSettings(),
            lambda worker, message: None,
            self.random,
            time.monotonic,
            lambda delay_s, call: None,
        )
        self.index = self.dispatcher.placer.index
        self.longest_news_s = 0.0
        self._serials = dict.fromkeys(map(self.index.watch, self.workers), 0)
        self._open: deque[RequestState] = deque()

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(100_000), k=count)

    def report_cached(self, worker: Worker, keys: bytes) -> None:
        cache = self.index.worker_caches[worker]
        for start in range(0, len(keys), 8 * PAGES_PER_MESSAGE):
            news = CacheNews(1, self._serials[cache], keys[start : start + 8 * PAGES_PER_MESSAGE], b"")
            self._serials[cache] += 1
            start_s = time.thread_time()
            cache.on_cache_news(news)
            self.longest_news_s = max(self.longest_news_s, time.thread_time() - start_s)

    def cache(self, prompt: list[int], workers: list[Worker]) -> None:
        hashes: list[bytes] = []
        extend_page_hashes(hashes, prompt, PAGE_SIZE, len(prompt) // PAGE_SIZE)
        for worker in workers:
            self.report_cached(worker, page_keys(hashes))

    def route(self, prompt: list[int]) -> Cost:
        """Routes a prompt as `Dispatcher.submit` does, and times each part. Two requests per
        pair stay open.
        """
        placer, attempts, clock = self.dispatcher.placer, self.dispatcher.attempts, time.thread_time
        request = Submit(str(self.random.getrandbits(64)), prompt, Sampling(1))
        start = clock()
        model = placer.choose_model("m", placer.choose_model("m"))  # before and after tokenising
        state = RequestState(request, print, {0: []}, model, placer.match_prefix(request, model))
        marks = [clock()]
        while not state.prefix_match.advance():
            marks.append(clock())
        marks.append(clock())
        placement = placer.place(state)
        deciding_s = clock() - marks[-1] + marks[0] - start
        attempts.launch(state, placement)
        self._open.append(state)
        if len(self._open) > len(self.workers):
            attempts.close(self._open.popleft())
        self.dispatcher.on_status(self.random.choice(self.workers), STATUS)
        return Cost(deciding_s, marks[-1] - marks[0], max(b - a for a, b in pairwise(marks)))


def _fill(fleet: Fleet, pages: int) -> None:
    print("| Pages cached | In the index | One key kept in | Memory, MiB |\n|---|---|---|---|")
    process, told = psutil.Process(), 0
    before = process.memory_info().rss
    for share in (pages // 32, pages // 4, pages):
        for worker in fleet.workers:
            fleet.report_cached(worker, fleet.random.randbytes(8 * (share - told)))
        told, size = share, (process.memory_info().rss - before) / MIB
        print(
            f"| {told * len(fleet.workers):,} | {fleet.index.pages:,} | {fleet.index.spacing} | {size:.0f} |"
        )
    print(
        f"\nThe limit is {MAX_PAGES:,} pages. One message took at most {1e3 * fleet.longest_news_s:.1f} ms.\n"
    )


def _time_decisions(fleet: Fleet, tokens: int, requests: int) -> None:
    """Times decisions back to back, as in a busy router, for prompts that 0, 2 or all workers have cached."""
    hot, *prompts = (fleet.tokens(tokens) for _ in range(1 + requests))
    gc.freeze()  # a router does so at start-up; this also hides the prepared prompts from the collector
    costs = {"nobody": list(map(fleet.route, prompts))}
    for prompt in prompts:
        first = 2 * fleet.random.randrange(len(fleet.workers) // 2)
        fleet.cache(prompt, fleet.workers[first : first + 2])
    costs["one pair"] = list(map(fleet.route, prompts))
    fleet.cache(hot, fleet.workers)
    costs["every worker"] = [fleet.route(hot) for _ in prompts]
    for holder, found in costs.items():
        deciding, hashing, longest_slice = zip(*found, strict=True)
        figures = (
            median(deciding),
            quantiles(deciding, n=100, method="inclusive")[98],
            median(hashing),
            median(longest_slice),
        )
        cells = " | ".join(f"{1e6 * each:.0f}" for each in figures)
        print(f"| {len(fleet.workers):,} | {tokens:,} | {holder} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000, help="workers in all, half in each role")
    parser.add_argument("--pages", type=int, default=32768, help="pages in each worker's prefix cache")
    parser.add_argument("--requests", type=int, default=2000, help="requests for each row")
    arguments = parser.parse_args()
    large, small, pair = Fleet(arguments.workers), Fleet(8), Fleet(2)
    _fill(large, arguments.pages)
    print(f"Times are in µs. The target for a decision is {TARGET_US}.\n")
    print("| Workers | Prompt | Cached by | Decision | Decision, p99 | Hashing | Longest slice |")
    print("|---|---|---|---|---|---|---|")
    for fleet, tokens in (large, 2048), (large, 8192), (small, 2048), (pair, 8192):
        _time_decisions(fleet, tokens, arguments.requests)
    _time_decisions(small, 2**17, 5)


if __name__ == "__main__":
    main()
