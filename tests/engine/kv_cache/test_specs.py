"""What each kind of KV cache spec says about its pages, and how specs of different kinds combine."""

from msgspec.structs import replace

from twostroke.common.distributed.ranks import RankPosition
from twostroke.common.kv_layout import KvLayout
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kv_cache.prefix_lookup import PrefixLookup
from twostroke.engine.kv_cache.specs import FullAttentionSpec, KvCacheSpecs, SlidingWindowSpec
from twostroke.engine.request import Request

LAYOUT = KvLayout(layers=8, kv_heads=4, page_size=4, head_size=16, dtype="bfloat16")
MLA_LAYOUT = replace(LAYOUT, kv_heads=1)


def test_full_attention_groups_are_numbered_first():
    full, sliding = FullAttentionSpec(LAYOUT), SlidingWindowSpec(LAYOUT, 8)
    specs = KvCacheSpecs.from_layout(LAYOUT, [8, 8, None])
    assert specs == (full, sliding, sliding)
    assert specs.groups_by_spec == {full: [0], sliding: [1, 2]}


def test_tensor_parallelism_divides_kv_heads_but_replicates_the_mla_latent():
    place = RankPosition(stage=0, stages=2, rank=1, ranks=4)
    assert FullAttentionSpec(LAYOUT).rank_layout(place).page_bytes == LAYOUT.page_bytes // 8
    assert FullAttentionSpec(MLA_LAYOUT).rank_layout(place).page_bytes == MLA_LAYOUT.page_bytes // 2


def test_a_sliding_window_holds_only_what_recomputing_the_last_page_needs():
    assert FullAttentionSpec(LAYOUT).held_positions(41) == range(11)
    assert SlidingWindowSpec(LAYOUT, 8).held_positions(41) == range(8, 11)
    assert SlidingWindowSpec(LAYOUT, 8).held_positions(8) == range(2)


def test_a_prefix_hit_satisfies_windows_of_different_sizes_at_once():
    lookup = PrefixLookup(KvCacheSpecs.from_layout(LAYOUT, [4, 8]), is_enabled=True)
    names = lookup.all_page_hashes(request := Request("r", list(range(40)), Sampling(1)))
    # The wide window lacks position 8, and a prefix of 8 needs the narrow window's position 7.
    cached = set(names) - {names[2 * 8 + 1], names[2 * 7]}
    assert lookup.longest_prefix(request, 10, cached.__contains__) == 7
