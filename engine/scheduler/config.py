"""The bounds within which a scheduler plans."""

from dataclasses import dataclass
from functools import cached_property

from ..kv_cache.specs import KvCacheSpecs

# Of a step on the lane of prompts. Such a step is one CUDA graph, whose launch does not keep the host from
# the streams. No graph reaches cuDNN's least length, and this is the last multiple of 256 rows below that.
TOKENS_BESIDE_STREAMS = 1792


@dataclass(frozen=True)
class SchedulerConfig:
    kv_specs: KvCacheSpecs  # one for each group of layers
    context_length: int  # never more than the pool holds, so any one request can run alone
    max_running: int
    chunk_tokens: int
    growth_tokens: int  # room that admission leaves for each running request
    prefix_cache: bool = True
    split_prompts: bool = True  # if not, a prompt longer than `chunk_tokens` has a step to itself
    gap_target_s: float = 0.025
    weight_tokens: int = 1  # whose KV takes as many bytes as the weights
    draft_tokens: int = 0  # the most that speculation drafts for a request in one step
    adapters: frozenset[str] = frozenset()  # the digests of those that a request may name

    @cached_property
    def page_size(self) -> int:
        return self.kv_specs[0].layout.page_size

    def tokens_in(self, pages: int) -> int:
        """If each has its KV in every layer."""
        return pages // len(self.kv_specs) * self.page_size

    def pages_to_read(self, tokens: int) -> int:
        """The most that a sequence holds until so many tokens are computed, with two steps in flight."""
        in_flight = 2 * self.chunk_tokens + self.draft_tokens if self.split_prompts else tokens
        return self.kv_specs.max_pages(tokens, in_flight)
