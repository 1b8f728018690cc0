"""Tests the FP8 kernels against their reference kernels. The interpreter takes FP8 as bytes, like Ampere."""

import pytest
import torch

from support.gpu.kernel_cases import (
    DEVICE,
    DTYPES,
    LONG_CONTEXTS,
    RAGGED,
    REFERENCE_MHA,
    assert_close,
    paged_batch,
    random,
    row_errors,
    triton_mha,
    with_libraries,
)
from twostroke.common.errors import SetupError
from twostroke.engine.kernels import activation_quant
from twostroke.engine.kernels.attention.interface import Rope
from twostroke.engine.kernels.gemm import scaled as scaled_gemm
from twostroke.engine.kernels.interface import FP8, Norm, ScaledMatrix
from twostroke.engine.kernels.reference import scaled as reference_fp8
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

HEAD_SHAPES = [(4, 1, 128, 16), (6, 2, 64, 4), (2, 1, 16, 16)]  # heads, KV heads, head size, page size
EVERY_VALUE = torch.arange(256, dtype=torch.uint8).view(FP8).float().to(DEVICE)


@pytest.fixture(autouse=True, params=["as the device does", pytest.param("as bytes", marks=pytest.mark.gpu)])
def storage(request, monkeypatch):
    """Runs Ampere's path, which takes FP8 as bytes, on newer GPUs too."""
    torch.manual_seed(0)
    if request.param == "as bytes":
        for module in ("activation_quant", "fp8_quant", "attention.decode"):
            monkeypatch.setattr(f"twostroke.engine.kernels.{module}.storage_type", lambda _: torch.uint8)
    return request.param


def assert_rounds_alike(actual, expected):
    """Allows a few values to land on the neighbouring FP8 number, because of earlier rounding errors."""
    actual, expected = actual.float(), expected.float()
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = actual[~actual.isnan()], expected[~expected.isnan()]
    assert (~torch.isclose(actual, expected, rtol=0.02, atol=1e-3)).float().mean() < (
        0.06 if actual.is_cuda else 1e-3
    )
    torch.testing.assert_close(actual, expected, rtol=0.15, atol=0.05)


def dequantise(values, scales):
    return values.view(FP8).float() * scales


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_value_and_tie_rounds_as_in_torch_and_none_overflows():
    values = EVERY_VALUE[~EVERY_VALUE.isnan()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    extremes = torch.tensor([465, 1e30, torch.inf, -torch.inf, torch.nan, 1e-30], device=DEVICE)
    x = torch.cat((values, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), extremes))[None]
    ours, reference = (dequantise(*each.quantise_rows(x, 1.0)) for each in (activation_quant, reference_fp8))
    torch.testing.assert_close(ours, reference, rtol=0, atol=0, equal_nan=True)
    assert ours[0, -6:].nan_to_num(7).tolist() == [448, 448, 448, -448, 7, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_value_is_widened_exactly():
    values = EVERY_VALUE.to(FP8)[:, None].expand(-1, 32).contiguous()
    matrix = ScaledMatrix(values, torch.ones(1, 256, device=DEVICE), 32, False, None)
    out = scaled_gemm.ScaledLinear(None, matrix, None, torch.float32, False).forward(
        torch.eye(1, 32, device=DEVICE)
    )
    torch.testing.assert_close(out[0], EVERY_VALUE, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fixed_scale", [None, 0.013])
def test_quantisation_alone_and_fused_with_the_norm_or_the_activation(dtype, fixed_scale):
    x, residual, weight = (random(*shape, dtype=dtype) for shape in ((4, 1150), (4, 1150), (1150,)))
    uneven, reference = (
        x * torch.tensor([[0], [1e-6], [1], [3e4]], device=DEVICE, dtype=dtype),
        TorchKernels(),
    )
    assert torch.equal(
        *(dequantise(*each.quantise_rows(uneven, fixed_scale)) for each in (activation_quant, reference_fp8))
    )

    def expected(x, normed=False):
        return dequantise(*reference_fp8.quantise_rows(x.to(dtype), fixed_scale, normed))

    assert_rounds_alike(
        dequantise(*activation_quant.act_quantise(x, fixed_scale)), expected(reference.act_and_mul(x.float()))
    )
    for update in (None, x, torch.stack((x, -x / 2))):
        reference_residual = residual.float().clone()
        normed = reference.add_norm(update, reference_residual, Norm(weight, 1e-6))
        assert_rounds_alike(
            dequantise(*activation_quant.norm_quantise(update, residual, Norm(weight, 1e-6), fixed_scale)),
            expected(normed, True),
        )
        assert_close(residual, reference_residual)


def gemm_error(dtype, rows, n, k, group, inputs, tuned):
    scales = (torch.rand(-(-k // group), n, device=DEVICE) + 0.5) / 2000
    fixed_scale = 0.013 if inputs == "static" else None
    values = (random(n, k) * 48).clamp(-127, 127).to(torch.int8 if inputs == "int8 LM head" else FP8)
    matrix = ScaledMatrix(values, scales, group, inputs in ("dynamic", "static"), fixed_scale)
    x, bias = random(rows, k, dtype=dtype), random(n, dtype=dtype) if n % 32 else None
    rounded = (
        dequantise(*reference_fp8.quantise_rows(x, fixed_scale)) if matrix.quantizes_inputs else x.float()
    )
    expected = rounded @ reference_fp8.dequantised(matrix).T + (0 if bias is None else bias)
    ours = scaled_gemm.ScaledLinear(None, matrix, bias, dtype, tuned).forward(x)
    return row_errors(ours, expected).max()


@pytest.mark.parametrize(
    ("inputs", "rows", "n", "k", "group", "tuned"),
    [
        ("dynamic", 1, 128, 512, 512, True),
        ("static", 19, 70, 200, 200, False),
        ("dynamic", 17, 70, 352, 128, True),
        ("W8A16", 600, 80, 64, 32, False),
        ("int8 LM head", 130, 130, 200, 200, True),
    ],
)
def test_the_fp8_gemm(inputs, rows, n, k, group, tuned):
    error = gemm_error(torch.float32, rows, n, k, group, inputs, tuned and DEVICE.type == "cpu")
    assert error < (1e-6 if DEVICE.type == "cpu" else 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", ["dynamic", "W8A16", "int8 LM head"])
@pytest.mark.parametrize("rows", [1, 32, 64, *with_libraries(65, 2051)])
@pytest.mark.parametrize(
    ("n", "k", "group"), [(24_576, 4096, 4096), (4112, 12_288, 12_288), (4096, 4096, 128)]
)
def test_the_fp8_gemm_at_full_size(storage, inputs, rows, n, k, group):
    tuned = storage != "as bytes" and torch.cuda.get_device_capability()[0] == 9
    assert gemm_error(torch.bfloat16, rows, n, k, group, inputs, tuned) < 1e-2


@pytest.mark.parametrize("quantizes_inputs", [False, True])
def test_an_fp8_linear_fused_with_its_norm_or_activation(quantizes_inputs):
    matrix = ScaledMatrix(
        random(48, 96).to(FP8), torch.rand(1, 48, device=DEVICE), 96, quantizes_inputs, None
    )
    bias, x, residual, weight, gate_up = random(48), random(3, 96), random(3, 96), random(96), random(3, 192)
    results = []
    for kernels, to in ((TritonKernels(DEVICE, torch.float32), DEVICE), (TorchKernels(), "cpu")):
        moved = matrix._replace(values=matrix.values.to(to), scales=matrix.scales.to(to))
        linear = kernels.scaled_linear(moved, bias.to(to), torch.float32)
        normed = linear.norm_forward(x.to(to), residual.to(to, copy=True), Norm(weight.to(to), 1e-6))
        results.append(torch.cat((normed, linear.act_forward(gate_up.to(to)))).cpu())
    assert torch.dist(*results) < (1e-6 if DEVICE.type == "cpu" else 2e-3) * results[1].norm()


def test_blocks_too_narrow_for_the_tensor_cores_are_refused():
    matrix = ScaledMatrix(random(16, 48).to(FP8), random(3, 16), 16, True, None)
    with pytest.raises(SetupError, match="leave 16; use another --tp-size"):
        scaled_gemm.ScaledLinear(None, matrix, None, torch.float32, False)


def paged_case(dtype, heads, kv_heads, head, page_size, spans):
    kernels, backend = triton_mha(dtype, heads, kv_heads, head)
    batch, pool = paged_batch(kernels, spans, kv_heads, head, page_size, dtype, padding=2)
    qkv, length = random(len(batch.tokens), heads + 2 * kv_heads, head, dtype=dtype), max(map(sum, spans))
    rope, scales = (
        Rope(random(length, head).sin(), None, None, 0),
        (torch.rand(2, kv_heads, device=DEVICE) + 1) / 64,
    )
    return backend, qkv, (pool * 32).to(FP8), batch, rope, scales


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", HEAD_SHAPES)
def test_the_kv_write_saturates(dtype, shape):
    backend, qkv, pool, batch, rope, scales = paged_case(dtype, *shape, [(0, 1), (70, 1), (13, 9)])
    heads, _, _, page_size = shape
    qkv[0, -1, 0], qkv[1, -1, 0] = 1e4, -1e4
    reference_qkv, reference_pool = qkv.clone(), pool.clone()
    REFERENCE_MHA.rope_and_store(reference_qkv, reference_pool[:, :, 1], batch, rope, scales)
    backend.rope_and_store(qkv, pool[:, :, 1], batch, rope, scales)
    assert_close(qkv[:, :heads], reference_qkv[:, :heads])
    assert_rounds_alike(pool.float() / 32, reference_pool.float() / 32)
    pages = batch.page_table[batch.rows, batch.positions // page_size]
    written = pool.float()[pages, :, 1, :, batch.positions % page_size].transpose(1, 2)
    assert written[:2, 1, -1, 0].tolist() == [448, -448]


def check_attention(dtype, shape, spans):
    backend, qkv, pool, batch, rope, scales = paged_case(dtype, *shape, spans)
    REFERENCE_MHA.rope_and_store(qkv, pool[:, :, 1], batch, rope, scales)
    expected = REFERENCE_MHA.attend(qkv.float(), pool[:, :, 1], batch, scales, None)
    assert_close(backend.attend(qkv, pool[:, :, 1], batch, scales, None), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", HEAD_SHAPES)
def test_attention_on_a_ragged_batch(dtype, shape):
    check_attention(
        dtype, shape, [(0, 1), (130, 1), (0, 7), (37, 13), (63, 1)] if DEVICE.type == "cpu" else RAGGED
    )


@pytest.mark.gpu
@pytest.mark.parametrize("num_decodes", [3, 40])
def test_decode_attention_on_contexts_of_many_lengths(num_decodes):
    spans = [(1500 // n, 1) for n in range(1, num_decodes + 1)]
    check_attention(torch.bfloat16, (32, 8, 128, 16), spans)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spans", [[(9000, 1)], [(5, 1), (0, 2500), (1000, 1100)], [(0, 2048)], LONG_CONTEXTS]
)
def test_attention_on_long_contexts(spans):
    check_attention(torch.bfloat16, (32, 8, 128, 16), spans)
