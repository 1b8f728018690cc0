"""The page pool's eviction order and its reference counts."""

import pytest

from twostroke.engine.kv_cache.page_pool import PageAccountingError, PagePool


def test_the_prefix_cache_evicts_a_continuation_before_its_prefix():
    pool = PagePool(3)
    pages = pool.allocate(3)
    pool.add_to_cache(pages, [b"a", b"b", b"c"])
    pool.release(pages)
    assert pool.held == 0
    assert pool.allocate(1) == pages[2:]
    assert pool.match([b"a", b"b", b"c"]) == pages[:2]


def test_a_double_free_and_a_leak_are_detected():
    pool = PagePool(4)
    kept, freed = pool.allocate(2)
    pool.release([freed])
    with pytest.raises(PageAccountingError, match="freed twice"):
        pool.release([freed])
    pool.audit([kept])
    with pytest.raises(PageAccountingError, match=rf"miscounted: \[{kept}\]"):
        pool.audit([])
