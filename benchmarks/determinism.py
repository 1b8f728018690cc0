"""Checks that a loaded cluster, whose workers are being killed, gives the same bits as one idle worker.

It sends 200 requests with random lengths and seeds to `twostroke serve`, one at a time and without a prefix
cache. It then sends them to `twostroke up` in two bursts with random arrivals, and kills a prefill worker and
a decode worker during each. It compares every token and logprob, and exits with status 1 if any differs.

All five workers share one GPU and have random weights. Flags that the script does not know go to both
servers. `--cluster-flags` go only to `up`, as in `--cluster-flags="--speculative-algorithm NGRAM"`.
"""

import argparse
import asyncio
import contextlib
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from .servers import SPLIT, TWOSTROKE, Server, serving
from .speed.models import Model
from .speed.rows import PROMPT_VOCAB_SIZE

BURSTS, BURST_S = 2, 1.0
# A worker of this role is killed when this share of a burst's requests has been answered.
KILLS = {"prefill": 0.02, "decode": 0.25}
_SIZES = "--context-length", "4096", "--max-total-tokens", "16384"  # five workers must fit on one GPU
_CLUSTER = "--prefill", "2", "--decode", "2", "--chunked-prefill-size", "768", *SPLIT
_FILTERS: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"top_p": 0.9},
    {"top_k": 50, "frequency_penalty": 0.5},
]

Body = dict[str, Any]


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: dict[str, Any]  # every field of logprobs in `meta_info`; JSON carries a float32 without loss
    cached_tokens: int


def random_requests(count: int, max_prompt: int, max_output: int) -> list[Body]:
    """Returns bodies for /generate. Half of the prompts start with a part of one shared text."""
    rng = random.Random(0)
    shared, bodies = rng.choices(range(PROMPT_VOCAB_SIZE), k=max_prompt), []
    for index in range(count):
        length = rng.randint(1, max_prompt)
        prefix = shared[: rng.randrange(length)] if index % 2 else []
        prompt = prefix + rng.choices(range(PROMPT_VOCAB_SIZE), k=length - len(prefix))
        sampling = {"max_new_tokens": rng.randint(2, max_output), "sampling_seed": rng.getrandbits(30)}
        bodies.append(
            {
                "input_ids": prompt,
                "sampling_params": {"temperature": 1, "ignore_eos": True} | sampling | rng.choice(_FILTERS),
                "return_logprob": True,
                "top_logprobs_num": rng.randint(0, 5),
                "logprob_start_len": max(0, length - 100) if index % 10 == 0 else -1,
            }
        )
    return bodies


async def generate(session: aiohttp.ClientSession, url: str, body: Body, delay_s: float = 0) -> Answer:
    await asyncio.sleep(delay_s)
    async with session.post(f"{url}/generate", json=body) as response:
        reply = await response.json()
    if response.status != 200:
        raise RuntimeError(f"{url} answered {response.status}: {reply}")
    logprobs = {name: value for name, value in reply["meta_info"].items() if name.endswith("_logprobs")}
    return Answer(reply["output_ids"], logprobs, reply["meta_info"]["cached_tokens"])


class Cluster(NamedTuple):
    """A running `twostroke up`, which restarts the workers that this class kills."""

    session: aiohttp.ClientSession
    server: Server

    async def run_burst(self, bodies: Sequence[Body], rng: random.Random) -> list[Answer]:
        """Waits until every worker is back, and then sends the requests and kills workers meanwhile."""
        while not all(worker["is_healthy"] for worker in await self._workers()):
            await asyncio.sleep(0.2)
        workers = await self._workers()
        victims = {
            role: self._processes_of(rng.choice([w for w in workers if w["worker_type"] == role]))
            for role in KILLS
        }
        requests = (generate(self.session, self.server.url, body, rng.uniform(0, BURST_S)) for body in bodies)
        tasks = list(map(asyncio.create_task, requests))
        for answered, task in enumerate(asyncio.as_completed(tasks), 1):
            await task
            for role in [role for role in victims if answered >= KILLS[role] * len(tasks)]:
                for process in victims.pop(role):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        return [task.result() for task in tasks]

    async def counter(self, name: str) -> int:
        """Returns the sum of one of the router's counters over its labels."""
        async with self.session.get(f"{self.server.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return int(sum(each.value for family in families for each in family.samples if each.name == name))

    async def _workers(self) -> Any:
        async with self.session.get(f"{self.server.url}/workers") as response:
            return (await response.json())["workers"]

    def _processes_of(self, worker: dict[str, Any]) -> list[psutil.Process]:
        """Returns the child of `up` that listens on the worker's port, and all that it has started."""
        port = urlsplit(worker["url"]).port
        api_server = next(
            child
            for child in self.server.process.children()
            if any(each.status == "LISTEN" and each.laddr[1:] == (port,) for each in child.net_connections())
        )
        return [api_server, *api_server.children(recursive=True)]


async def compare(bodies: Sequence[Body], flags: Sequence[str], cluster_flags: Sequence[str]) -> bool:
    """Prints the comparison, and returns whether every request was bit-identical."""
    began_s, rng, answers = time.monotonic(), random.Random(1), []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with contextlib.ExitStack() as servers:
            alone = servers.enter_context(serving(*TWOSTROKE, "serve", "--disable-radix-cache", *flags))
            print(f"`serve` is ready after {time.monotonic() - began_s:.0f} s", flush=True)
            up = serving(*TWOSTROKE, "up", *_CLUSTER, *flags, *cluster_flags)
            starting = asyncio.create_task(asyncio.to_thread(servers.enter_context, up))
            try:
                expected = [await generate(session, alone.url, body) for body in bodies]
            finally:
                cluster = Cluster(session, await starting)
            print(
                f"`serve` has answered, and `up` is ready, after {time.monotonic() - began_s:.0f} s",
                flush=True,
            )
            for burst in range(BURSTS):
                own = bodies[burst * len(bodies) // BURSTS : (burst + 1) * len(bodies) // BURSTS]
                answers += await cluster.run_burst(own, rng)
            failovers = await cluster.counter("twostroke_retries_total")
            unsplit = await cluster.counter("twostroke_unsplit_requests_total")
    pairs = list(zip(answers, expected, strict=True))
    identical = sum((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs)
    print(
        f"{identical} of {len(pairs)} requests have bit-identical tokens and logprobs, and "
        f"{sum(a.tokens == b.tokens for a, b in pairs)} have the same tokens.\n"
        f"{BURSTS * len(KILLS)} workers were killed, which caused {failovers} failovers. "
        f"{sum(each.cached_tokens > 0 for each in answers)} requests used the prefix cache, and "
        f"{unsplit} ran without a hand-off. It took {time.monotonic() - began_s:.0f} s."
    )
    return identical == len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    Model.add_arguments(parser)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--max-prompt", type=int, default=1500, help="the longest prompt, in tokens")
    parser.add_argument("--max-output", type=int, default=64, help="the longest answer, in tokens")
    parser.add_argument("--cluster-flags", type=shlex.split, default=[])
    parser.add_argument("--default-mode", action="store_true", help="leave deterministic inference off")
    options, more_flags = parser.parse_known_args()
    model = Model.from_arguments(options)
    bodies = random_requests(options.requests, options.max_prompt, options.max_output)
    mode = [] if options.default_mode else ["--enable-deterministic-inference"]
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            *model.serve_flags(model.write(Path(folder))),
            "--dtype",
            "bfloat16",
            *_SIZES,
            *mode,
            *more_flags,
        ]
        is_identical = uvloop.run(compare(bodies, flags, options.cluster_flags))
    sys.exit(0 if is_identical else 1)


if __name__ == "__main__":
    main()
