"""How a model's layers are divided into KV cache groups, and how large their pages are."""

import random

import pytest

from support.harness.real_engine import LocalEngine
from support.harness.real_pair import RealPair
from support.models.tiny_models import is_greedy_answer, random_prompts, write_model
from twostroke.common.errors import SetupError
from twostroke.common.kv_layout import GroupShape
from twostroke.engine.models.config import ArchConfig, ModelConfig, StateConfig
from twostroke.engine.models.sharding import Sharding


def model_of(types, kv_heads=2, head_size=256, state=(16, 128), **arch):
    """`types` has a letter for each layer: F for full attention, S for sliding and L for linear attention."""
    full, linear = (tuple(n for n, each in enumerate(types) if each == letter) for letter in "FL")
    if "S" in types:
        arch |= {"window": 1024, "full_layers": full}
    if linear:
        arch["state"] = StateConfig(linear, *state)
    return ModelConfig(
        len(types), 64, 64, 48, kv_heads, head_size, 9, 1e-6, False, ArchConfig(**arch), {}, 99
    )


def test_tp_divides_state_heads_while_it_replicates_kv_heads():
    # Qwen3.5-35B-A3B: a key head has two value heads of 128 x 128, and 512 channels with 3 earlier inputs.
    config = model_of("LLLF" * 10, state=(16, 2 * 128 * 128 + 3 * 512))
    layout = config.kv_layout(16, "bfloat16")
    assert layout.groups == (GroupShape(2, 16384), *[GroupShape(16, 2048, state_pages=67)] * 3)
    assert [shape.heads for shape in layout.per_rank(8).groups] == [1, 2, 2, 2]
    assert (layout.page_bytes, layout.per_rank(8).page_bytes) == (10 * 32768, 10 * 16384)
    assert Sharding.of(config, layout, 5, 8).split_heads(16).kept == range(10, 12)
    with pytest.raises(SetupError, match="48 heads and 2 KV heads and 16 state heads evenly"):
        Sharding.of(config, layout, 0, 6)


def test_full_layers_may_have_other_heads_than_sliding_layers():
    config = model_of("SSSSSF" * 5, kv_heads=8, full_kv_shape=(2, 512))  # Gemma 4 26B-A4B
    layout = config.kv_layout(16, "bfloat16")
    assert layout.groups == (GroupShape(2, 32768), *[GroupShape(8, 16384)] * 5)
    assert [layout.per_rank(ranks).page_bytes // 5 for ranks in (1, 4, 8)] == [131072, 32768, 32768]


def test_a_page_is_a_whole_number_of_each_attention_groups_heads():
    layout = model_of("SF", kv_heads=2, head_size=16, full_kv_shape=(1, 24)).kv_layout(4, "float32")
    assert [layout.page_bytes % shape.head_bytes for shape in layout.groups] == [0, 0]


def test_a_short_last_repeat_adds_no_groups():
    config = model_of("LLLF" * 6 + "LLF", kv_heads=1, head_size=288)  # Kimi Linear
    assert config.kv_layout(16, "bfloat16").layers == 7
    assert [config.group_at(layer) for layer in range(20, 27)] == [1, 2, 3, 0, 1, 2, 0]
    assert config.layers_of(range(4, 7)) == range(16, 27)


def test_groups_of_one_shape_keep_the_strict_pattern_of_stored_pages():
    config = model_of("SSSF" * 6 + "SSF")
    assert (len(config.pattern), config.kv_layout(16, "bfloat16").groups) == (27, ())


def test_every_layer_of_any_model_gets_a_place_of_its_own_in_a_group_of_its_type():
    rng = random.Random(0)
    for _ in range(200):
        types = "".join(rng.choices("FSL", k=rng.randrange(12))) + "F"
        config = model_of(types, full_kv_shape=(4, 64))
        layout = config.kv_layout(16, "float32")
        places = [(config.group_at(layer), config.repeat_at(layer)) for layer in range(len(types))]
        assert len(set(places)) == len(types)
        for layer, (group, repeat) in enumerate(places):
            assert layout.groups[group].heads == {"F": 4, "S": 2, "L": 16}[types[layer]]
            assert layer in config.layers_of(range(repeat, repeat + 1)) and repeat < layout.layers


def test_a_hand_off_of_unequal_groups_gives_transformers_tokens_and_counts_only_their_bytes(tmp_path):
    folder, (prompt,) = write_model(tmp_path, "gemma4_text", global_head_dim=64), random_prompts(70)
    prefill, decode = LocalEngine(folder), LocalEngine(folder)
    assert is_greedy_answer(folder, prompt, RealPair(prefill, decode).generate(prompt, 4)[0])
    # The full layers send five pages. The sliding layers send three, of which they use only half.
    expected = (5 + 3 / 2) * decode.loaded.fingerprint.layout.page_bytes
    assert prefill.stats.kv_transfer_bytes_total == decode.stats.kv_transfer_bytes_total == expected


def test_a_model_without_attention_layers_is_refused():
    with pytest.raises(SetupError, match="layer_types needs an attention layer"):
        model_of("LL").kv_layout(16, "float32")
