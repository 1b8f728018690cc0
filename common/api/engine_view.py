"""What a server asks of the engines behind it, apart from tokens: their load, and to flush their caches."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from ..engine_client import EngineClient
from ..protocol.engine import WorkerInfo

_FLUSH_RETRY_S = 0.05


@dataclass(frozen=True)
class EngineView:
    name: str
    info: WorkerInfo
    client: EngineClient

    @property
    def present_info(self) -> WorkerInfo:
        """With what has changed since its start."""
        return replace(self.info, **asdict(self.client.duty)) if self.client.duty else self.info

    async def load(self) -> dict[str, int | float | str] | None:
        """Under SGLang's names, or None if the engine is out of reach."""
        if (stats := await self.client.fresh_stats()) is None:
            return None
        used_tokens = stats.kv_pages_held * self.info.page_size // self.info.kv_groups
        return {
            "worker": self.name,
            "dp_rank": self.info.dp_rank,
            "num_reqs": stats.num_running_reqs + stats.num_queue_reqs,
            "num_running_reqs": stats.num_running_reqs,
            "num_waiting_reqs": stats.num_queue_reqs,
            "num_tokens": used_tokens,
            "num_used_tokens": used_tokens,
            "max_total_num_tokens": self.info.max_total_num_tokens,
            "token_usage": used_tokens / self.info.max_total_num_tokens,
            "gen_throughput": self.client.tokens_per_s,
        }

    async def flush(self, patience_s: float) -> str | None:
        """Returns why the cache was not emptied."""
        deadline = time.monotonic() + patience_s
        while (flushed := await self.client.flush()) is False and time.monotonic() < deadline:
            await asyncio.sleep(_FLUSH_RETRY_S)
        if flushed is None:
            return "it is out of reach"
        return None if flushed else "requests hold pages; try again when it is idle, or with ?timeout=SECONDS"


async def count_tokens(engines: Sequence[EngineView], *, with_prompts: bool) -> int:
    stats = await asyncio.gather(*(engine.client.fresh_stats() for engine in engines))
    return sum(
        each.generation_tokens_total + with_prompts * each.prompt_tokens_computed_total
        for each in stats
        if each is not None
    )


def internal_states(engines: Sequence[EngineView]) -> list[dict[str, float]]:
    """What SGLang's benchmarks read from `/server_info`."""
    return [{"last_gen_throughput": engine.client.last_busy_tokens_per_s} for engine in engines]
