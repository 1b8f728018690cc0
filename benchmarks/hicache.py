"""Measures HiCache's host tier on one GPU: the TTFT that it saves, and what offloading costs in decode time.

It compares loading a long prefix from host memory with computing it, and a batch's decode time with and
without offloading. It drives the engine without HTTP, with random weights. `--shape tiny` runs on the CPU.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.hicache import HiCacheSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.net.reactor import Reactor
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.worker.build_hicache import HiCacheBuilder
from twostroke.engine.hicache.controller import HiCacheController
from twostroke.engine.loader import load
from twostroke.engine.request import Request

from .shapes import SHAPES, ModelShape

TINY = ModelShape("tiny", layers=2, hidden=256, mlp=512, heads=8, tied=True, vocab=1024)
_CONTEXT_TOKENS = 128  # the prompt length of each decode request


class EngineDriver:
    """Runs an engine as a worker's event loop does. Two drivers take turns on one model and one KV pool."""

    def __init__(self, loaded: load.LoadedRank, builder: HiCacheBuilder | None) -> None:
        self._reactor = Reactor()
        self._engine = load.start_engine(loaded, Ranks(), self._reactor.wake)
        self.scheduler = self._engine.scheduler
        self._hicache: HiCacheController | None = (
            builder.start_leader(loaded, self.scheduler, self._reactor, None) if builder else None
        )

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        """Returns the seconds until all requests have their first token, and from then until they finish."""
        requests = [Request("", prompt.copy(), Sampling(tokens)) for prompt in prompts]
        started_at, first_at, made_progress = time.perf_counter(), 0.0, True
        for request in requests:
            self.scheduler.add(request)
        while not self.scheduler.idle:
            made_progress = self._turn(made_progress)
            if not first_at and len(requests[-1].tokens) > requests[-1].prompt_length:
                first_at = time.perf_counter()
        ended_at = time.perf_counter()
        while self._hicache and self._hicache.pending_pages:
            self._turn(False)
        assert self.scheduler.pool.flush()  # empties only the prefix cache on the device
        return first_at - started_at, ended_at - first_at

    def _turn(self, made_progress: bool) -> bool:
        engine, hicache = self._engine, self._hicache
        must_poll = made_progress or (engine.busy and engine.executor.needs_polling)
        wait_s = min(0.5, hicache.due_at - time.monotonic()) if hicache else 0.5
        changed = self._reactor.poll(0 if must_poll else wait_s) or made_progress
        if hicache and (changed := changed or wait_s <= 0):
            hicache.advance()
        made_progress = engine.advance(may_schedule=changed)
        self.scheduler.outbox.clear()
        if must_poll and not (changed or made_progress):
            time.sleep(0)
        return made_progress


def measure(shape: ModelShape, folder: Path, arguments: argparse.Namespace) -> None:
    prefix, batch, tokens = arguments.prefix, arguments.batch, arguments.tokens
    pool_tokens = 2 * max(prefix + 1, batch * (_CONTEXT_TOKENS + tokens))
    engine = EngineSettings(
        model_path=str(shape.write(folder)),
        load_format="dummy",
        max_total_tokens=pool_tokens,
        num_reserved_decode_tokens=tokens,
    )
    settings = WorkerSettings(engine=engine, hicache=HiCacheSettings(enable_hierarchical_cache=True))
    loaded = load.load_rank(engine, Ranks(), folder, lambda _: None)
    plain, with_hicache = (
        EngineDriver(loaded, None),
        EngineDriver(loaded, HiCacheBuilder(settings, Ranks(), folder)),
    )
    rng, stats = random.Random(0), with_hicache.scheduler.stats

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(shape.vocab), k=length) for _ in range(count)]

    rounds = []
    for _ in range(1 + arguments.rounds):  # the first warms up
        long = prompts(1, prefix + 1)  # the last token is always computed
        computed_s, _ = plain.generate(long, 1)
        with_hicache.generate(long, 1)
        cached = stats.prompt_tokens_cached_total
        loaded_s, _ = with_hicache.generate(long, 1)
        assert stats.prompt_tokens_cached_total - cached == prefix - prefix % engine.page_size
        offloaded = stats.hicache_offloaded_pages_total
        off_s, on_s = (
            each.generate(prompts(batch, _CONTEXT_TOKENS), tokens)[1] for each in (plain, with_hicache)
        )
        assert stats.hicache_offloaded_pages_total - offloaded >= batch * (tokens // engine.page_size)
        rounds.append((computed_s, loaded_s, off_s, on_s))
    computed_s, loaded_s, off_s, on_s = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"{torch.cuda.get_device_name() if loaded.kv.is_cuda else 'CPU'}, the {shape.name} shape, "
        f"medians of {arguments.rounds}\n\n"
        "| Work | Without HiCache | With HiCache | Change | Target |\n|---|---|---|---|---|\n"
        f"| TTFT after a prefix of {prefix} | {computed_s * 1e3:.1f} ms | {loaded_s * 1e3:.1f} ms "
        f"| {computed_s / loaded_s:.1f} times as fast | 5 |\n"
        f"| {tokens} tokens at batch {batch} | {off_s * 1e3:.1f} ms | {on_s * 1e3:.1f} ms "
        f"| {on_s / off_s - 1:+.1%} | under 3% |"
    )


def main() -> None:
    shapes = SHAPES | {TINY.name: TINY}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes, default="8B", help="`tiny` is for a CPU")
    parser.add_argument("--prefix", type=int, default=8192, help="the length of the cached prefix")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="output tokens of each decode request")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(shapes[arguments.shape], Path(folder), arguments)


if __name__ == "__main__":
    main()
