"""Which pages are cached and shared if they hold a draft head's KV, which depends on the next token."""

import pytest
from msgspec.structs import replace

from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import LAYOUT, PAGE_SIZE
from twostroke.engine.kv_cache.allocator import KvAllocator
from twostroke.engine.kv_cache.page_pool import PagePool
from twostroke.engine.kv_cache.specs import KvCacheSpecs
from twostroke.engine.request import Request
from twostroke.engine.scheduler.config import SchedulerConfig
from twostroke.engine.scheduler.output import SchedulerOutput

PROMPT = list(range(3 * PAGE_SIZE))


@pytest.fixture(params=[[None], [None, 100]], ids=["one group", "two groups"])
def allocator(request):
    specs = KvCacheSpecs.from_layout(replace(LAYOUT, draft_head=LAYOUT.shapes[0]), request.param)
    return KvAllocator(SchedulerConfig(specs, 64, 4, 64, 0), PagePool(100))


def prefill(allocator, tokens, samples=1):
    """Returns a request whose prompt has been computed, and the number of pages that it found cached."""
    request = Request("r", list(tokens), Sampling(9, samples=samples))
    cached = allocator.allocate_prompt(request, request.reusable_tokens, spare_pages=0)
    request.num_computed_tokens = len(tokens)
    allocator.cache_full_pages(request)
    return request, cached


def test_a_page_is_reused_only_if_the_token_after_it_is_the_same(allocator):
    prefill(allocator, [*PROMPT, 40, 41])
    assert prefill(allocator, [*PROMPT, 40, 42])[1] == 3
    assert prefill(allocator, [*PROMPT, 43, 41])[1] == 2
    assert [prefill(allocator, [*PROMPT, token, 44])[1] for token in (40, 43)] == [3, 3]
    assert allocator.allocate_import(Request("r", [*PROMPT, 45], Sampling(9)), spare_pages=0) == 2
    assert allocator.allocate_import(Request("r", PROMPT, Sampling(9)), spare_pages=0) == 2


def test_a_full_page_is_cached_once_the_token_after_it_is_known(allocator):
    request, _ = prefill(allocator, PROMPT)
    assert request.kv.num_cached_pages == 2
    request.tokens.append(40)
    allocator.cache_full_pages(request)
    assert prefill(allocator, [*PROMPT, 40])[1] == 3


def test_each_sample_gets_its_own_copy_of_a_full_last_page(allocator):
    prompt, _ = prefill(allocator, PROMPT, samples=2)
    shared, groups = prompt.kv.pages(), len(prompt.kv.num_pages_out_of_window)
    allocator.fork(prompt, sample := prompt.fork(1), is_first=False)
    assert allocator.allocate_forked_state(sample)
    allocator.update_page_table(sample, step := SchedulerOutput([]))
    own = sample.kv.pages()
    assert own[: 2 * groups] == shared[: 2 * groups] and len(own) == 4 * groups
    assert step.page_copies == list(zip(shared[2 * groups :], own[2 * groups : 3 * groups], strict=True))
