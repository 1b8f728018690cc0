"""On a GPU, quantised weights take about their checkpoint's bytes, and are sized before the download."""

import math
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from twostroke.common.distributed.ranks import Ranks
from twostroke.engine.loader import memory_plan

H200_GIB = 139
QWEN3_32B = {
    "model_type": "qwen3",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
# transformers' defaults for these two types are the published gpt-oss-120b and DeepSeek V3.
GPT_OSS_120B = {"model_type": "gpt_oss"}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "max_position_embeddings": 163_840}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
PROJECTIONS, EXPERTS = r"_proj(_with_mqa)?(\.weight)?$", r"\.experts\.\w+_proj$"


def compressed(layout, weights, inputs=None, ignore=("lm_head",)):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ignore}


NOT_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
KIMI_INT4 = compressed("pack-quantized", {"num_bits": 4, "group_size": 32}, ignore=NOT_EXPERTS)
W8A8 = compressed("int-quantized", {"strategy": "channel"}, {"dynamic": True})


def checkpoint_bytes(config, quantized_names, bits):
    """Counts `bits` for each weight of the matching tensors, scales included, and 16 for all others."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    sizes = (
        p.numel() * (bits if re.search(quantized_names, name) else 16) for name, p in model.named_parameters()
    )
    return sum(sizes) / 8


@pytest.mark.parametrize(
    ("config", "stated", "quantized_names", "bits"),
    [
        (QWEN3_32B, {"quant_method": "awq", "group_size": 128}, PROJECTIONS, 4 + 20 / 128),
        (
            QWEN3_32B,
            {"quant_method": "gptq", "bits": 4, "desc_act": True, "group_size": 32},
            PROJECTIONS,
            4 + 20 / 32,
        ),
        (QWEN3_32B, W8A8, PROJECTIONS, 8),
        (QWEN3_30B_A3B, BLOCK_FP8, PROJECTIONS, 8),
        (QWEN3_30B_A3B, {"quant_method": "gptq", "bits": 8, "sym": True}, PROJECTIONS, 8 + 24 / 128),
        (QWEN3_30B_A3B, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, PROJECTIONS, 4 + 8 / 16),
        (GPT_OSS_120B, {"quant_method": "mxfp4"}, EXPERTS, 4 + 8 / 32),
        (DEEPSEEK_V3, BLOCK_FP8, PROJECTIONS, 8),
        (DEEPSEEK_V3, KIMI_INT4, EXPERTS, 4 + 16 / 32),
    ],
)
def test_weights_take_at_most_five_percent_more_than_their_checkpoint(
    hub, publish, configure, config, stated, quantized_names, bits
):
    model = configure(publish(config | {"quantization_config": stated}), "cuda", H200_GIB)
    assert 0.99 < model.weight_bytes / checkpoint_bytes(config, quantized_names, bits) <= 1.05
    assert hub.requested == {"config.json"}


def test_the_cpu_is_sized_for_dequantised_weights(publish, configure):
    model = configure(publish(QWEN3_32B | {"quantization_config": {"quant_method": "awq"}}), "cpu", 512)
    assert math.isclose(model.weight_bytes, 2 * checkpoint_bytes(QWEN3_32B, PROJECTIONS, 16), rel_tol=1e-3)


def test_deepseek_v3_in_fp8_fits_eight_h200s_with_room_for_100000_tokens(publish, configure):
    model = configure(publish(DEEPSEEK_V3 | {"quantization_config": BLOCK_FP8}), "cuda", H200_GIB, tp_size=8)
    plan, _ = memory_plan.plan_memory(model, None, Ranks())
    assert plan.limits.tokens_in(plan.pages) >= 100_000


@pytest.mark.parametrize(("tp_size", "widths"), [(4, {704, 736}), (8, {352, 384})])
def test_tensor_parallelism_cuts_gpt_oss_between_its_groups(publish, configure, tp_size, widths):
    name = publish(GPT_OSS_120B | {"quantization_config": {"quant_method": "mxfp4"}})
    model = configure(name, "cuda", H200_GIB, tp_size=tp_size)
    slices = [
        model.resized(model.settings, rank).ctx.sharding.split_experts(128, 2880)[1]
        for rank in range(tp_size)
    ]
    assert {len(each.kept) for each in slices} == widths
    assert [column for each in slices for column in each.kept] == list(range(2880))
