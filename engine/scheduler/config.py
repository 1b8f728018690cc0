"""The scheduler's limits, which the loader derives from the flags, the model and the memory plan."""

from dataclasses import dataclass
from functools import cached_property

from ..kv_cache.specs import KvCacheSpecs

# With pdmux, the most tokens of a prefill batch while other requests decode. Such a batch is one CUDA graph,
# so launching it does not keep the host from the decode batches. Larger batches measured no faster, and the
# SMs can be divided anew only between two of them.
PDMUX_PREFILL_TOKENS = 1792


@dataclass(frozen=True)
class ImageLimits:
    """What the scheduler knows of a model that takes images."""

    token_id: int  # of the image token
    max_tokens: int  # of one image
    cache_tokens: int  # the size of the encoder's cache
    token_flops: (
        int  # the language model's arithmetic for one token, which is the unit of the encoder's budget
    )
    has_mrope: bool = False
    # If an image's tokens all see each other, one step computes them all. This is the most that there may be.
    max_block_tokens: int = 0
    text_only_adapters: frozenset[str] = frozenset()  # the digests of adapters that would change the tower


@dataclass(frozen=True)
class SchedulerConfig:
    kv_specs: KvCacheSpecs  # one for each group of layers
    context_length: int  # never more than the pool holds, so any one request can run alone
    max_running: int
    chunk_tokens: int  # the budget of prefill tokens in one step
    growth_tokens: int  # per running request, the output tokens that admission keeps pages free for
    prefix_cache: bool = True
    chunked_prefill: bool = True  # if False, a longer prompt gets a step to itself
    itl_target_s: float = 0.025  # see prefill_budget.py
    weight_tokens: int = 1  # the number of tokens whose KV takes as many bytes as the weights
    draft_tokens: int = 0  # the most that speculation drafts for a request in one step
    draft_state_bytes: int = 0  # the size of `Request.draft_state`
    adapts_drafts: bool = True  # whether a draft's length follows the acceptance and the step times
    adapters: frozenset[str] = frozenset()  # the digests of the loaded LoRA adapters
    has_lm_head: bool = True  # if False, only embeddings and health checks are served
    images: ImageLimits | None = None  # None if only text is served

    @cached_property
    def page_size(self) -> int:
        return self.kv_specs[0].layout.page_size

    @property
    def has_draft_head(self) -> bool:
        """Whether every step must also write the KV of an MTP or EAGLE-3 head."""
        return self.kv_specs[0].layout.draft_head is not None

    @property
    def max_chunk_tokens(self) -> int:
        """The most prefill tokens in one step. An image that cannot be cut may exceed the budget."""
        return max(self.chunk_tokens, self.images.max_block_tokens if self.images else 0)

    def tokens_in(self, pages: int) -> int:
        """Returns how many tokens fit in `pages`, if every group of attention layers keeps every token."""
        return pages // len(self.kv_specs.paged) * self.page_size

    def max_prefill_pages(self, tokens: int) -> int:
        """Returns the most pages that a request holds while prefilling `tokens`, two steps at a time."""
        return self.kv_specs.max_pages(tokens, self._tokens_in_flight(tokens))

    def max_prefill_kv_pages(self, tokens: int) -> int:
        """Returns `max_prefill_pages` without the pages of recurrent state."""
        return self.kv_specs.paged.max_pages(tokens, self._tokens_in_flight(tokens))

    def _tokens_in_flight(self, tokens: int) -> int:
        return 2 * (self.max_chunk_tokens + self.draft_tokens) if self.chunked_prefill else tokens
