"""What each publisher's configuration means, which ones are refused, and dummy weights in their formats."""

import json
from typing import get_args

import pytest
import torch

from support.gpu.kernel_cases import row_errors
from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import last_logits
from support.models.fp8_models import compressed, modelopt
from twostroke.common.config.engine import Quantization
from twostroke.common.errors import SetupError
from twostroke.engine.layers.parameter import ShardRange
from twostroke.engine.loader.checkpoint import DummyWeights
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.configs.reader import choose_quant_config, read_quant_config
from twostroke.engine.quantization.formats.base import UNQUANTIZED_FORMAT, ModuleShard
from twostroke.engine.quantization.matrices import dequantize_into, weights_of

DUMMY = DummyWeights(torch.device("cpu"))
AWQ, GPTQ = {"quant_method": "awq", "group_size": 32}, {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8, MXFP4 = {"quant_method": "fp8", "weight_block_size": [32, 32]}, {"quant_method": "mxfp4"}
CHANNELS, INT = {"strategy": "channel"}, {"type": "int", "strategy": "channel"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
W4A16 = compressed(INT4, None, format="pack-quantized")
W8A8 = compressed(INT, {"type": "int", "dynamic": True}, format="int-quantized")


@pytest.fixture
def read(tmp_path):
    return lambda stated: read_quant_config({"quantization_config": stated}, tmp_path)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "with 'bitsandbytes'"),
        ({"quant_method": "gguf"}, "with 'gguf'"),
        ({"load_in_4bit": True}, "has no quant_method"),
        ("fp8", "config.json: Expected `object`"),
        (FP8 | {"fmt": "e5m2"}, "format 'e5m2'"),
        (FP8 | {"weight_block_size": [128, 0]}, "config.json.*weight_block_size"),
        (FP8 | {"activation_scheme": "often"}, "'often'.*activation_scheme"),
        (FP8 | {"moe_quant_algo": "NVFP4"}, "moe_quant_algo 'NVFP4'"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2-bit GPTQ"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "invalid regular expression"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's 'marlin' layout"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "GPTQ's adapter"),
        (AWQ | {"version": "GEMV"}, "AWQ's 'gemv' layout"),
        (AWQ | {"backend": "llm-awq"}, "AWQ's 'llm-awq' layout"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (modelopt("NVFP4_AWQ"), "ModelOpt's 'NVFP4_AWQ'"),
        (modelopt("MIXED_PRECISION"), "without quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "'NVFP4' keys and values"),
        (
            {"quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 4}},
            "float4 keys and values",
        ),
        ({"quant_method": "modelopt"}, "missing required field `quant_algo`"),
        (compressed(CHANNELS, None, kv_cache_scheme={"type": "int"}), "int8 keys and values"),
        (compressed(INT4 | {"num_bits": 3}, None, format="pack-quantized"), "int3 weights"),
        (compressed(INT, {"type": "int", "symmetric": False}), "asymmetric int8 activations"),
        (compressed(CHANNELS, {"type": "int", "symmetric": False}), "asymmetric int8 activations"),
        (compressed({"strategy": "block", "block_structure": "0x8"}, None), "block_structure '0x8'"),
        (GPTQ | {"bits": "four"}, "Expected `int`.*bits"),
        (compressed({"strategy": "group"}, None), "strategy 'group'"),
        (compressed({"num_bits": 4, "strategy": "group", "group_size": 64}, None), "group_size 64"),
        (compressed(CHANNELS, None, format="dense"), "format 'dense'"),
        (W4A16 | {"format": "marlin-24"}, "format 'marlin-24'"),
        (
            W4A16 | {"config_groups": {"a": {"targets": ["Embedding"], "weights": INT4}}},
            "quantised embedding",
        ),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(read, stated, message):
    with pytest.raises(SetupError, match=message):
        read(stated)


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ({"quant_method": "AWQ", "bits": "4", "group_size": 32.0, "version": "AWQLinearVersion.GEMM"}, AWQ),
        (GPTQ | {"sym": "false", "desc_act": "True", "format": "FORMAT.GPTQ"}, GPTQ | {"desc_act": True}),
        (FP8 | {"quant_method": "FP8", "activation_scheme": "DYNAMIC", "fmt": "E4M3"}, FP8),
        (compressed(INT4 | {"type": "INT", "group_size": "32"}, None, format="PACK-QUANTIZED"), W4A16),
        (compressed(CHANNELS, {"dynamic": "false"}), modelopt("FP8")),
        (compressed({"strategy": "BLOCK", "block_structure": "32x32"}, {"dynamic": True}), FP8),
        ({"quant_algo": "nvfp4", "group_size": "16"}, modelopt("NVFP4")),
    ],
)
def test_the_case_and_the_json_type_of_a_value_do_not_change_its_meaning(read, spelled, plain):
    assert read(spelled).formats == read(plain).formats


@pytest.mark.parametrize(
    ("stated", "accepted"),
    [
        (None, {"fp8", "modelopt_fp8"}),
        (FP8, {"fp8"}),
        (AWQ, {"awq", "moe_wna16"}),
        (GPTQ, {"gptq", "moe_wna16"}),
        (MXFP4, {"mxfp4"}),
        (W4A16, {"compressed-tensors", "moe_wna16"}),
        (W8A8, {"compressed-tensors", "w8a8_int8"}),
        (compressed(CHANNELS, None), {"compressed-tensors", "fp8"}),
        (modelopt("FP8"), {"modelopt", "modelopt_fp8", "fp8"}),
        (modelopt("NVFP4"), {"modelopt", "modelopt_fp4"}),
    ],
)
def test_the_flag_must_agree_with_the_checkpoint(read, stated, accepted):
    stored = read(stated)
    for flag in get_args(Quantization):
        if flag in accepted:
            assert choose_quant_config(flag, stored).name == (stored.name if stored else "fp8")
        else:
            with pytest.raises(
                SetupError, match=f"--quantization {flag} (does not agree|needs a checkpoint)"
            ):
                choose_quant_config(flag, stored)


def test_the_lists_of_a_multimodal_checkpoint_select_the_text_models_modules(read):
    excluded = [
        "language_model.lm_head",
        "model.language_model.layers.1.*",
        "*.mlp.shared_expert.*",
        "mlp.gate",
    ]
    config = read({"quant_algo": "NVFP4", "ignore": excluded})
    modules = ["1.mlp.up_proj", "10.mlp.gate_proj", "2.mlp.gate", "2.mlp.shared_expert.up_proj"]
    names = ["lm_head", *(f"model.layers.{module}" for module in modules)]
    quantized = [name for name in names if config.format_of(DUMMY, name) != UNQUANTIZED_FORMAT]
    assert quantized == ["model.layers.10.mlp.gate_proj"]


def test_gptq_takes_the_fields_that_config_json_lacks_from_quantize_config_json(read, tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 8, "checkpoint_format": "gptq_v2"}))
    assert read(GPTQ).name == "gptq_v2 int4 (groups of 32, zero points)"


def test_the_transformers_back_end_refuses_packed_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": AWQ}))
    with pytest.raises(SetupError, match=r"with awq as .* not implemented for the transformers back end"):
        read_model(tmp_path, "transformers")


DUMMY_FORMATS = [FP8, AWQ, GPTQ | {"desc_act": True}, MXFP4, W8A8, modelopt("NVFP4"), modelopt("FP8")]


@pytest.mark.parametrize("stated", DUMMY_FORMATS)
def test_dummy_weights_have_the_usual_spread_and_are_the_same_on_every_rank(read, stated):
    dummy = read(stated).format_of(DUMMY, module := "model.layers.0.mlp.experts.0.up_proj")

    def weights(rows, columns):
        shard = ModuleShard(module, ShardRange(64, rows), ShardRange(256, columns), torch.float32)
        matrix = dummy.allocate(torch.empty, len(rows), shard.columns)
        dummy.load(DUMMY, shard, matrix)
        assert weights_of(matrix).itemsize == 1
        dequantize_into(result := torch.empty(len(rows), len(columns)), matrix)
        return result

    whole = weights(range(64), range(256))
    assert abs(whole.mean()) < 0.001 and 0.019 < whole.std() < 0.021
    assert torch.equal(weights(range(16, 32), range(72, 200)), whole[16:32, 72:200])


@pytest.mark.parametrize("stated", [FP8, AWQ, MXFP4])
def test_a_model_with_experts_starts_with_dummy_weights_in_its_format(tmp_path, stated):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 4, "vocab_size": 320}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "head_dim": 16}
    logits = []
    for more in ({}, {"quantization_config": stated}):
        (tmp_path / "config.json").write_text(json.dumps(config | more))
        logits.append(last_logits(LocalEngine(tmp_path, load_format="dummy").loaded.runner))
    assert 1e-3 < row_errors(*logits).median() < 0.5
