"""Each 4-bit and INT8 format gives the logits of its dequantised weights, in every family and under TP."""

import re
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization.lifecycle import forward as library_forward
from transformers import AutoModelForCausalLM

from support.gpu.kernel_cases import row_errors
from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, last_logits, logits_on_ranks, rank_of, runners_on_ranks
from support.models import quantized_models as formats
from support.models.quantized_models import GROUPS, write_checkpoint, write_published_gpt_oss, write_quantized
from support.models.tiny_models import FAMILIES, reference_model, write_model
from twostroke.benchmarks.perplexity import write_compressed
from twostroke.common.config.engine import EngineSettings
from twostroke.engine.layers.parameter import MatrixShard, Parameter, ScatteredRange, ShardRange
from twostroke.engine.loader import rank_config
from twostroke.engine.loader.checkpoint import Checkpoint
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.base import WeightContext
from twostroke.engine.quantization.methods import LinearMethod
from twostroke.engine.quantization.online import ONLINE_FP8, least_error_scales

OVERRIDES = {r"+:.*\.mlp\.down_proj": {"bits": 8, "group_size": 16}, r"-:.*0\.self_attn\.k_proj": {}}
OLD_AWQ = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
OLD_GPTQ = {"bits": 4, "group_size": 32, "sym": True}
SCHEMES = {
    "awq": lambda: formats.awq(64),
    "awq in quant_config.json": lambda: formats.awq(32)._replace(config=OLD_AWQ, file="quant_config.json"),
    "gptq in quantize_config.json": lambda: formats.gptq(**OLD_GPTQ)._replace(
        config=OLD_GPTQ, file="quantize_config.json"
    ),
    "gptq with activation order": lambda: formats.gptq(bits=4, group_size=16, sym=False, desc_act=True),
    "gptq with overrides and the head": lambda: formats.gptq(
        True, OVERRIDES, bits=4, group_size=8, sym=False
    ),
    "gptq v2 with 8 bits": lambda: formats.gptq(
        bits=8, group_size=-1, sym=False, checkpoint_format="gptq_v2"
    ),
    "symmetric gptq v2 that is labelled v1": lambda: formats.gptq(
        **OLD_GPTQ, checkpoint_format="gptq_v2"
    )._replace(config=OLD_GPTQ | {"quant_method": "gptq"}),
    "modelopt nvfp4": formats.modelopt_nvfp4,
    "modelopt mixed": formats.modelopt_mixed,
} | {f"compressed-tensors {group}": lambda group=group: formats.compressed(group) for group in GROUPS}


def expected_logits(folder):
    with torch.no_grad():
        return reference_model(str(folder))(torch.tensor(PROMPTS)).logits[:, -1]


def assert_logits_match(logits, expected):
    torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)


def write_dynamic_int8(source, folder):
    def quantize(module, weight):
        scales = weight.abs().amax(1, keepdim=True) / 127
        values = (weight / scales).round().to(torch.int8)
        return {"weight": values, "weight_scale": scales}, values * scales

    group = {"weights": {"strategy": "channel"}, "input_activations": {"dynamic": True}}
    stated = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"a": group}}
    return write_quantized(source, folder, formats.Scheme(stated, quantize))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """A model with one MoE layer and one dense layer, whose sizes all formats can store."""
    sizes = {"moe_intermediate_size": 96, "num_experts": 4, "attention_bias": True}
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **sizes)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_format_matches_its_dequantised_weights_where_four_ranks_cut_its_groups(moe, tmp_path, name):
    """Each rank has 16 inputs of `o_proj` and 24 of `down_proj`, and the two KV heads are replicated."""
    quantized, dequantized = write_quantized(moe, tmp_path, SCHEMES[name]())
    assert_logits_match(logits_on_ranks(quantized, 4), expected_logits(dequantized))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_a_checkpoint_that_mixes_all_formats(tiny_model, tmp_path, family):
    quantized, dequantized = write_quantized(tiny_model(family), tmp_path, formats.compressed(*GROUPS))
    assert_logits_match(logits_on_ranks(quantized, 2), logits_on_ranks(dequantized, 1))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_next", "awq"), ("qwen3_5_moe_text", "gptq with activation order"), ("deepseek_v3", "awq")],
)
def test_formats_that_pack_outputs_load_scattered_rows_and_split_by_expert(
    tiny_model, tmp_path, family, scheme
):
    quantized, dequantized = write_quantized(tiny_model(family), tmp_path, SCHEMES[scheme]())
    assert_logits_match(logits_on_ranks(quantized, 4, ep_size=2), logits_on_ranks(dequantized, 1))


def test_gpt_oss_runs_as_published_where_the_ranks_get_unequal_slices(tmp_path):
    source = write_model(tmp_path / "source", "gpt_oss", intermediate_size=160, num_hidden_layers=2)
    quantized, dequantized = write_published_gpt_oss(source, tmp_path)
    slices = [rank_of(quantized, rank, 4)[1].split_experts(6, 160)[1].kept for rank in range(4)]
    assert list(map(len, slices)) == [32, 32, 32, 64]
    for ranks, ep_size in ((4, 1), (4, 2)):
        assert_logits_match(logits_on_ranks(quantized, ranks, ep_size=ep_size), expected_logits(dequantized))


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8"])
def test_a_whole_checkpoint_from_compressed_tensors_matches_that_librarys_logits(
    model, tmp_path, monkeypatch, preset
):
    """In W8A8 a token's lowest activation can be exactly -127.5 steps, and float32 error then decides how the
    library rounds it. A slightly smaller scale makes that -128, as in the engine.
    """
    exact_scales = library_forward.compute_dynamic_scales_and_zp

    def smaller_scales(*args, **options):
        scale, zero_point = exact_scales(*args, **options)
        return scale * (1 - 3e-7), zero_point

    monkeypatch.setattr(library_forward, "compute_dynamic_scales_and_zp", smaller_scales)
    write_compressed(model, preset, 32, tmp_path)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(PROMPTS)).logits[:, -1]
    errors = row_errors(logits_on_ranks(tmp_path, 2), expected)
    assert errors.median() < 1e-5 and errors.max() < (0.05 if preset == "W8A8" else 1e-5)


@pytest.mark.parametrize(("ranks", "ep_size"), [(2, 1), (4, 2)])
def test_dynamic_int8_experts_round_alike_at_every_tp_size(moe, tmp_path, ranks, ep_size):
    """The median leaves room for a prompt in which float32 error tips a value to the next integer."""
    quantized, _ = write_dynamic_int8(moe, tmp_path)
    errors = row_errors(logits_on_ranks(quantized, ranks, ep_size=ep_size), logits_on_ranks(quantized, 1))
    assert errors.median() < 1e-5 and errors.max() < 0.05


def test_experts_that_differ_in_their_format_are_dequantised_with_a_warning(moe, tmp_path, caplog):
    scheme = formats.gptq(dynamic={r"+:.*experts\.3\.up_proj": {"bits": 8}}, bits=4, group_size=32, sym=True)
    quantized, dequantized = write_quantized(moe, tmp_path, scheme)
    assert_logits_match(logits_on_ranks(quantized, 2, ep_size=2), expected_logits(dequantized))
    assert "the experts of model.layers.0.mlp.experts differ in their formats" in caplog.text


def test_a_quantised_head_is_not_replaced_by_the_tied_embedding(tiny_model, tmp_path):
    tensors = formats.tensors_of(source := tiny_model("qwen3"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    source = write_checkpoint(source, tmp_path / "source", tensors)
    quantized, dequantized = write_quantized(source, tmp_path, SCHEMES["gptq with overrides and the head"]())
    assert_logits_match(logits_on_ranks(quantized, 1), expected_logits(dequantized))


def test_a_quantised_model_can_be_loaded_again(moe, tmp_path):
    tensors = {name: tensor.flip(0) for name, tensor in formats.tensors_of(moe).items()}
    sources = moe, write_checkpoint(moe, tmp_path / "source", tensors)
    first, second = (
        write_quantized(source, tmp_path / str(index), formats.compressed(*GROUPS))
        for index, source in enumerate(sources)
    )
    (runner,) = runners_on_ranks(first.quantized, 1)
    assert runner._model.layers[0].mlp.parameters is None  # so the packed experts have been freed
    runner._model.load_weights(Checkpoint(Path(second.quantized), tmp_path))
    assert_logits_match(last_logits(runner), expected_logits(second.dequantized))


def write_fp8(source, folder, activation_scheme):
    """Writes what `--quantization fp8` computes. The static input scale of expert `n` is `n / 50`."""

    def quantize(module, weight):
        if ".experts." not in module:
            return None
        scales, expert = least_error_scales(weight), int(re.findall(r"\d+", module)[1])
        values = (weight * scales.reciprocal()).to(torch.float8_e4m3fn)
        tensors = {"weight": values, "weight_scale": scales, "input_scale": torch.tensor(expert / 50)}
        return tensors, values.float() * scales

    stated = {"quant_method": "fp8", "activation_scheme": activation_scheme}
    return write_quantized(source, folder, formats.Scheme(stated, quantize))


@pytest.mark.parametrize("activation_scheme", ["dynamic", "static"])
def test_fp8_experts_quantise_their_inputs_alike_under_tp_and_ep(moe, tmp_path, activation_scheme):
    quantized, dequantized = write_fp8(moe, tmp_path, activation_scheme)
    logits = logits_on_ranks(quantized, 1)
    assert 1e-3 < row_errors(logits, expected_logits(dequantized)).median() < 0.15
    assert row_errors(logits_on_ranks(quantized, 4, ep_size=2), logits).median() < 1e-5


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text", "gpt_oss"])
def test_online_fp8_quantises_experts_in_each_of_their_layouts(tiny_model, tmp_path, monkeypatch, family):
    stacks = []
    monkeypatch.setattr(
        "twostroke.engine.kernels.reference.backend.TorchKernels.moe",
        lambda _, spec, experts: stacks.append(experts) or type("Kernel", (), {"is_repacked": False}),
    )
    runners_on_ranks(tiny_model(family), 1, ONLINE_FP8)
    runners_on_ranks(write_fp8(tiny_model(family), tmp_path, "dynamic").quantized, 1)
    online, stored = stacks[0], stacks[len(stacks) // 2]
    for ours, theirs in ((online.gate_up, stored.gate_up), (online.down, stored.down)):
        assert ours.values.dtype == torch.float8_e4m3fn and ours.quantizes_inputs
        assert torch.equal(ours.values.float(), theirs.values.float()) and torch.equal(
            ours.scales, theirs.scales
        )


def test_fp8_experts_do_not_pair_with_a_release_that_dequantised_them(moe, tmp_path):
    fingerprint = LocalEngine(write_fp8(moe, tmp_path, "dynamic").quantized).loaded.fingerprint
    assert fingerprint.quantization == "fp8 as stored (dynamic activations), experts included"


def test_the_log_says_that_fp4_activations_are_not_quantised(moe, tmp_path, caplog):
    LocalEngine(
        write_quantized(moe, tmp_path, formats.modelopt_nvfp4()).quantized, quantization="modelopt_fp4"
    )
    assert "keeps activations in float32 where the checkpoint asks for float4" in caplog.text


@pytest.fixture(scope="module")
def wide_moe(tmp_path_factory):
    """Like `moe`, with sizes that the tuned kernels take. Every token uses all experts, so none can flip."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 4, "attention_bias": True}
    return write_model(tmp_path_factory.mktemp("wide"), "qwen3_moe", spread=0.05, **sizes)


def assert_gpu_logits_match(checkpoints, limit=0.04):
    settings = {"device": "cuda", "dtype": "bfloat16", "max_running_requests": len(PROMPTS)}
    engine = LocalEngine(checkpoints.quantized, chunked_prefill_size=64, **settings)
    assert (
        row_errors(last_logits(engine.loaded.runner), expected_logits(checkpoints.dequantized)).max() < limit
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_each_format_loads_the_same_slice_on_a_gpu(moe, tmp_path, name):
    """The slice has scattered rows, and its columns start inside a group and inside a word."""
    quantized, dequantized = map(Path, write_quantized(moe, tmp_path, SCHEMES[name]()))
    shards = ScatteredRange.of(64, [range(40, 50), range(3, 9)]), ShardRange(96, range(20, 84))
    loaded, name = (
        Parameter(torch.empty(16, 64, device="cuda"), shards),
        "model.layers.1.mlp.down_proj.weight",
    )
    read_model(quantized).quant.load_dequantized(Checkpoint(quantized, tmp_path), name, loaded)
    expected = formats.tensors_of(dequantized)[name][shards[0].slice, shards[1].slice]
    torch.testing.assert_close(loaded.data.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_each_format_runs_in_cuda_graphs_within_the_error_of_bf16(wide_moe, tmp_path, name):
    assert_gpu_logits_match(write_quantized(wide_moe, tmp_path, SCHEMES[name]()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name", ["awq", "gptq with activation order", "modelopt nvfp4", "compressed-tensors mxfp4"]
)
def test_the_kernels_run_a_row_parallel_slice_that_starts_inside_a_group(wide_moe, tmp_path, name, device):
    quantized, dequantized = map(Path, write_quantized(wide_moe, tmp_path, SCHEMES[name]()))
    device, module, dtype = torch.device(device), "model.layers.1.mlp.down_proj", torch.bfloat16
    checkpoint = Checkpoint(quantized, tmp_path)
    kernels = rank_config._choose_kernels(EngineSettings(model_path=str(quantized)), device, dtype)
    ctx = WeightContext(checkpoint, read_model(quantized).quant, dtype, device, kernels)
    weight = formats.tensors_of(dequantized)[f"{module}.weight"]
    for columns in (ShardRange(384, range(96, 288)), ShardRange(384, range(120, 240))):
        method = LinearMethod(ctx, MatrixShard({module: ShardRange.whole(256)}, columns))
        for tensor, parameter in method.create().items():
            parameter.load(checkpoint, tensor)
        method.finish(None, None)
        x = torch.randn(5, len(columns.kept), generator=torch.Generator().manual_seed(0)).to(dtype)
        assert (
            row_errors(method.apply(x.to(device)).float().cpu(), x.float() @ weight[:, columns.slice].T).max()
            < 0.02
        )


@pytest.mark.gpu
@pytest.mark.parametrize("activation_scheme", ["dynamic", "static"])
def test_fp8_experts_run_in_cuda_graphs(wide_moe, tmp_path, activation_scheme):
    assert_gpu_logits_match(write_fp8(wide_moe, tmp_path, activation_scheme), limit=0.1)


@pytest.mark.gpu
def test_int8_linear_layers_and_experts_with_int8_activations_run_in_cuda_graphs(wide_moe, tmp_path):
    assert_gpu_logits_match(write_dynamic_int8(wide_moe, tmp_path), limit=0.06)


@pytest.mark.gpu
def test_gpt_oss_runs_as_published_in_cuda_graphs(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 160, "head_dim": 64, "num_experts_per_tok": 6}
    source = write_model(tmp_path / "source", "gpt_oss", spread=0.05, num_hidden_layers=2, **sizes)
    assert_gpu_logits_match(write_published_gpt_oss(source, tmp_path))
