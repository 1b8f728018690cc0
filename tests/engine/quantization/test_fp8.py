"""Compares each FP8 checkpoint format with transformers under the same quantisation, with and without TP."""

from pathlib import Path

import pytest
import torch

from support.gpu.kernel_cases import row_errors
from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, last_logits, logits_on_ranks, planned_bytes
from support.models.fp8_models import ALL, FP8, LAYOUTS, Layout, Reference, rounded
from support.models.tiny_models import write_model
from twostroke.common.errors import SetupError
from twostroke.engine.quantization.online import ONLINE_FP8, least_error_scales
from twostroke.transfer.protocol import Identity, describe_mismatch

QUANTISED_ONLINE = Layout({}, (1, ALL), "dynamic")
USUAL_BLOCKS = LAYOUTS["fp8 blocks"]._replace(
    config=LAYOUTS["fp8 blocks"].config | {"weight_block_size": [128, 128]}, block=(128, 128)
)
FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}


def assert_matches(logits, expected):
    """Allows a few outliers: float32 error can round one activation of a prompt to the next FP8 value."""
    errors = row_errors(logits, expected).sort().values
    assert errors[-4] < 1e-5 and errors[-1] < 0.25, errors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_matches_its_dequantised_reference(model, tmp_path, name, device):
    reference = Reference(model, LAYOUTS[name])
    settings = {"device": device, "dtype": "float32", "disable_cuda_graph": True} | FP8_KV
    logits = last_logits(LocalEngine(reference.write(tmp_path), **settings).loaded.runner)
    expected = reference.last_logits(PROMPTS, fp8_kv=True)
    if device == "cpu":
        assert_matches(logits, expected)
    else:  # the tensor cores' accumulation changes the rounding of far more activations
        assert row_errors(logits, expected).median() < 0.15


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "layout",
    [LAYOUTS["modelopt"], LAYOUTS["compressed-tensors channels with the head"], USUAL_BLOCKS],
    ids=["tensors", "channels", "blocks"],
)
def test_each_scale_granularity_works_in_bf16_at_sizes_for_the_hopper_gemm(tmp_path, layout, device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "head_dim": 32}
    reference = Reference(write_model(tmp_path / "source", "llama", spread=0.05, **sizes), layout)
    settings = {"device": device, "dtype": "bfloat16", "max_running_requests": len(PROMPTS)}
    logits = last_logits(LocalEngine(reference.write(tmp_path), **settings).loaded.runner)
    expected = reference.last_logits(PROMPTS, fp8_kv=False)
    errors = row_errors(logits, expected)
    assert errors.max() < 0.12  # in bf16 many activations round to the next FP8 value, an error of about 6%


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_online_quantisation_matches_its_reference(tiny_model, family):
    runner = LocalEngine(tiny_model(family), quantization="fp8").loaded.runner
    assert_matches(
        last_logits(runner),
        Reference(tiny_model(family), QUANTISED_ONLINE).last_logits(PROMPTS, fp8_kv=False),
    )


def varied_rows():
    rows = torch.randn(64, 576, generator=torch.Generator().manual_seed(0))
    rows[::4, 0] = 100
    return (rows * torch.logspace(-12, 12, 64)[:, None]).bfloat16()


def test_online_quantisation_picks_the_scale_with_the_least_error():
    rows = varied_rows().float()

    def errors(scales):
        return (rounded(rows, scales) - rows).double().square().sum(1)

    scales = least_error_scales(rows)
    others = [errors(2 ** scales.log2().floor() * mantissa / 128) for mantissa in range(128, 256)]
    assert (errors(scales) <= 1.001 * torch.stack(others).amin(0)).all()
    assert (errors(scales) / errors(rows.abs().amax(1, keepdim=True) / 448)).median() < 0.9
    assert not rounded(torch.zeros(1, 8), least_error_scales(torch.zeros(1, 8))).any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_depend_on_neither_the_device_nor_the_order_of_a_sum(device):
    rows = varied_rows()
    assert torch.equal(least_error_scales(rows.flip(1).to(device)).cpu(), least_error_scales(rows))


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "name", ["online", "fp8 blocks", "compressed-tensors channels with the head", "modelopt"]
)
def test_tp_shards_that_split_blocks_and_rows_quantise_like_one_rank(model, tmp_path, name, ranks):
    reference = Reference(model, LAYOUTS.get(name, QUANTISED_ONLINE))
    folder = reference.write(tmp_path) if name in LAYOUTS else Path(model)
    logits = logits_on_ranks(folder, ranks, ONLINE_FP8, **FP8_KV)
    assert_matches(logits, reference.last_logits(PROMPTS, fp8_kv=True))


def test_pipeline_stages_quantise_like_one_rank(model):
    logits = logits_on_ranks(model, 1, ONLINE_FP8, stages=2, **FP8_KV)
    assert_matches(logits, Reference(model, QUANTISED_ONLINE).last_logits(PROMPTS, fp8_kv=True))


def test_the_planned_size_equals_that_of_the_checkpoint(model, tmp_path):
    reference = Reference(model, LAYOUTS["compressed-tensors channels with the head"])
    stored = sum(tensor.nbytes for tensor in reference.tensors.values() if tensor.dim() == 2)
    assert stored == planned_bytes(reference.write(tmp_path)) == planned_bytes(tmp_path, ONLINE_FP8)


def test_an_fp8_kv_cache_holds_twice_the_tokens_and_does_not_pair_with_bf16(model):
    settings = {"dtype": "bfloat16", "max_total_tokens": None, "mem_fraction_static": 0.001}
    plain, fp8 = (
        LocalEngine(model, **settings, **more).loaded
        for more in ({"kv_cache_dtype": "bfloat16"}, {"quantization": "fp8"} | FP8_KV)
    )
    assert len(fp8.kv) // 2 == len(plain.kv)
    assert describe_mismatch(*(Identity((1,), "tcp", each.fingerprint) for each in (plain, fp8))) == (
        "the workers do not match: quantization is none on prefill and fp8 on decode; "
        "kv_cache_dtype is auto on prefill and fp8_e4m3 on decode"
    )
    with pytest.raises(SetupError, match="needs --dtype bfloat16, and the model runs in float32"):
        LocalEngine(model, kv_cache_dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mlp.up_proj.weight_scale", None, "no tensor '.*up_proj.weight_scale'"),
        (
            "mlp.up_proj.weight_scale",
            torch.ones(3, 2),
            r"is \[3, 2\], which is not a per-tensor, per-channel or block scale",
        ),
        ("mlp.up_proj.weight_scale", torch.tensor(torch.nan), "must hold finite"),
        ("mlp.up_proj.weight_scale", torch.tensor(127, dtype=torch.uint8), "floating-point"),
        ("mlp.up_proj.weight", torch.ones(96, 64).to(torch.float8_e5m2), "stored as float8_e5m2"),
        ("mlp.up_proj.weight_zero_point", torch.ones(1), "weight_zero_point' is not zero"),
        ("mlp.up_proj.input_scale", torch.ones(2), "holds 2 scales, and should hold 1"),
        ("self_attn.k_proj.k_scale", torch.tensor(0.0), "k_scale' must be positive, not 0"),
        ("input_layernorm.weight", torch.ones(64).to(FP8), "stored as float8_e4m3fn"),
    ],
)
def test_a_damaged_tensor_is_named(model, tmp_path, name, tensor, message):
    reference = Reference(model, LAYOUTS["modelopt"])
    reference.tensors[f"model.layers.1.{name}"] = tensor
    reference.tensors = {name: each for name, each in reference.tensors.items() if each is not None}
    with pytest.raises(SetupError, match=message):
        LocalEngine(reference.write(tmp_path), **FP8_KV)


@pytest.mark.parametrize("flag", [None, "fp8"])
def test_fp8_weights_are_not_read_without_the_file_that_describes_them(model, tmp_path, flag):
    Reference(model, LAYOUTS["modelopt"]).write(tmp_path).joinpath("hf_quant_config.json").unlink()
    with pytest.raises(SetupError, match="stored as float8_e4m3fn, and no stated quantisation"):
        LocalEngine(tmp_path, quantization=flag)
