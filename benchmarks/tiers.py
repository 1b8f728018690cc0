"""Prints how much sooner a prefix is loaded from host memory than computed, and what offloading costs."""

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
_CONTEXT_TOKENS = 128  # of each stream, before it decodes


class Driven:
    """An engine that turns as a worker's loop does. Two take turns with one model and one pool."""

    def __init__(self, loaded: load.LoadedRank, wiring: HiCacheBuilder | None) -> None:
        self._reactor = Reactor()
        self._engine = load.start_engine(loaded, Ranks(), self._reactor.wake)
        self.scheduler = self._engine.scheduler
        self._tiers: HiCacheController | None = (
            wiring.start_leader(loaded, self.scheduler, self._reactor, None) if wiring else None
        )

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        """The seconds until all have their first token, and from then until the last."""
        requests = [Request("", prompt.copy(), Sampling(tokens)) for prompt in prompts]
        started_at, first_at, moved = time.perf_counter(), 0.0, True
        for request in requests:
            self.scheduler.add(request)
        while not self.scheduler.idle:
            moved = self._turn(moved)
            if not first_at and len(requests[-1].tokens) > requests[-1].prompt_length:
                first_at = time.perf_counter()
        ended_at = time.perf_counter()
        while self._tiers and self._tiers.pending_pages:
            self._turn(False)
        assert self.scheduler.pool.flush()  # the device's cache alone
        return first_at - started_at, ended_at - first_at

    def _turn(self, moved: bool) -> bool:
        engine, tiers = self._engine, self._tiers
        hurry = moved or (engine.busy and engine.executor.needs_polling)
        wait_s = min(0.5, tiers.due_at - time.monotonic()) if tiers else 0.5
        changed = self._reactor.poll(0 if hurry else wait_s) or moved
        if tiers and (changed := changed or wait_s <= 0):
            tiers.turn()
        moved = engine.turn(may_schedule=changed)
        self.scheduler.outbox.clear()
        if hurry and not (changed or moved):
            time.sleep(0)
        return moved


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
    plain, tiered = Driven(loaded, None), Driven(loaded, HiCacheBuilder(settings, Ranks(), folder))
    rng, stats = random.Random(0), tiered.scheduler.stats

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(shape.vocab), k=length) for _ in range(count)]

    rounds = []
    for _ in range(1 + arguments.rounds):  # the first warms up
        long = prompts(1, prefix + 1)  # the last token is always computed
        computed_s, _ = plain.generate(long, 1)
        tiered.generate(long, 1)
        cached = stats.prompt_tokens_cached_total
        loaded_s, _ = tiered.generate(long, 1)
        assert stats.prompt_tokens_cached_total - cached == prefix - prefix % engine.page_size
        offloaded = stats.hicache_offloaded_pages_total
        off_s, on_s = (each.generate(prompts(batch, _CONTEXT_TOKENS), tokens)[1] for each in (plain, tiered))
        assert stats.hicache_offloaded_pages_total - offloaded >= batch * (tokens // engine.page_size)
        rounds.append((computed_s, loaded_s, off_s, on_s))
    computed_s, loaded_s, off_s, on_s = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"{torch.cuda.get_device_name() if loaded.kv.is_cuda else 'CPU'}, the {shape.name} shape, "
        f"medians of {arguments.rounds}\n\n"
        "| Work | Without tiers | With them | CopyResult | Target |\n|---|---|---|---|---|\n"
        f"| First token after a prefix of {prefix} | {computed_s * 1e3:.1f} ms | {loaded_s * 1e3:.1f} ms "
        f"| {computed_s / loaded_s:.1f} times as fast | 5 |\n"
        f"| {tokens} tokens at batch {batch} | {off_s * 1e3:.1f} ms | {on_s * 1e3:.1f} ms "
        f"| {on_s / off_s - 1:+.1%} | under 3% |"
    )


def main() -> None:
    shapes = SHAPES | {TINY.name: TINY}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes, default="8B", help="`tiny` is for a CPU")
    parser.add_argument("--prefix", type=int, default=8192, help="tokens that come back")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="that each stream decodes")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(shapes[arguments.shape], Path(folder), arguments)


if __name__ == "__main__":
    main()
