"""`python compile_kernels.py CAPABILITY` compiles all of a step's kernels without a GPU.

It prints each kernel's name and its bytes of shared memory.
"""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from twostroke.engine.kernels import launch

CAPABILITY, GPU = int(sys.argv[1]), torch.device("cuda", 0)


def compile_instead_of_running(self, *args, grid, warmup, run=triton.JITFunction.run, **kwargs):
    compiled = run(self, *args, grid=grid, warmup=True, **kwargs)
    print(compiled.name, compiled.metadata.shared)


triton.JITFunction.run = compile_instead_of_running
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    )
)
torch.cuda.get_device_capability = lambda _: divmod(CAPABILITY, 10)
torch.cuda.get_device_properties = lambda _: SimpleNamespace(
    major=CAPABILITY // 10, multi_processor_count=132, name="H200"
)
launch.pdl_options = lambda _, on_gpu=launch.pdl_options: on_gpu(GPU)  # before any kernel's module imports it
fp8 = importlib.import_module("twostroke.engine.kernels.fp8_quant")
fp8.storage_type = lambda _, on_gpu=fp8.storage_type: on_gpu(GPU)


def main():
    from twostroke.engine.kernels.attention.interface import ForwardBatch, MhaHeadShape, Rope, Sequences
    from twostroke.engine.kernels.attention.widened_cache import widen_contexts
    from twostroke.engine.kernels.delta_net.interface import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
    from twostroke.engine.kernels.gemm.split_k import sum_splits
    from twostroke.engine.kernels.interface import (
        FP8,
        AdapterStack,
        ExpertActivation,
        ExpertWeights,
        MoeSpec,
        Norm,
        PackedMatrix,
        Routing,
        ScaledMatrix,
    )
    from twostroke.engine.kernels.invariant.gpu import InvariantTritonKernels
    from twostroke.engine.kernels.invariant.gpu_log_softmax import log_softmax
    from twostroke.engine.kernels.invariant_attention import merge
    from twostroke.engine.kernels.mla.interface import (
        IndexerRope,
        IndexerShape,
        MlaHeadShape,
        MlaRope,
        MlaWeights,
    )
    from twostroke.engine.kernels.triton_backend import TritonKernels
    from twostroke.engine.runner.input_batch import HostBatch
    from twostroke.engine.sampling.seeding import DRAW_COLUMNS
    from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

    def floats(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    kernels = TritonKernels(GPU, torch.bfloat16)
    mha = kernels.attention.for_mha(MhaHeadShape(32, 8, 128))
    mla = kernels.mla(MlaHeadShape(16, 512, 64, 128, 128, 0.1))
    spans = [TokenSpan(0, 900, [0], None), TokenSpan(1, 0, [0] * 50, None)]
    batch = HostBatch.of(SchedulerOutput(spans), kernels).to_device(ints(3, 64))
    qkv, kv = floats(51, 48, 128), floats(4, 8, 9, 2, 16, 128)[:, :, 1]
    rope = Rope(torch.zeros(9, 128), floats(128), floats(128), 1e-6)
    mha.store_and_attend(qkv, kv, batch, rope, None, None)
    decodes = HostBatch.of(SchedulerOutput(spans[:1]), kernels).to_device(ints(3, 64))
    decodes.sequences = no_sequences = Sequences(*np.zeros((4, 0), np.int32))  # as in a CUDA graph
    mha.store_and_attend(qkv[:1], kv, decodes, rope, None, 1024)
    kernels.add_norm(floats(3, 4096), floats(3, 4096), Norm(floats(4096), 1e-6))
    kernels.act_and_mul(floats(3, 4096))
    kernels.act_and_mul(floats(3, 4096), "gelu")
    sum_splits(floats(2, 3, 4096), "silu")
    kernels.rotate_halves(floats(64, 2, 72), torch.zeros(64, 72), torch.zeros(64, 72))
    kernels.encoder_attention(*floats(4, 64, 2, 72), ints(2), 64, 0.1)
    kernels.sigmoid_mul(floats(3, 6144), floats(3, 56, 256)[:, 1:48:2])
    kernels.sample(floats(3, 151_936), ints(3, DRAW_COLUMNS), ints(3), True, True)
    log_softmax(floats(3, 151_936))
    kernels.resolve_spans(ints(3), ints(3), ints(3), ints(5, 4), 3)
    kernels.find_ngram(ints(3, 4096), ints(3), ints(3), 2, 8)
    kernels.sample(torch.zeros(3, 151_936), ints(3, DRAW_COLUMNS), ints(3), True, False)  # processed logits

    def mlp(gate_up, down, *rows):
        for count in rows:
            gate_up.fused_mlp(
                down, floats(2, count, 1024), floats(count, 1024), Norm(floats(1024), 1e-6), True
            )

    mlp(
        kernels.linear(floats(24_576, 1024), floats(24_576)),
        kernels.linear(floats(1024, 12_288), None),
        1,
        16,
    )
    kernels.linear(floats(24_576, 128), None).fused_mlp(
        kernels.linear(floats(16, 12_288), None), None, floats(2048, 128), Norm(floats(128), 1e-6), False
    )

    kv, scales = torch.zeros(4, 8, 9, 2, 16, 128, dtype=FP8)[:, :, 1], torch.ones(2, 8)
    mha.rope_and_store(qkv, kv, batch, Rope(torch.zeros(9, 128), None, None, 1e-6), scales)
    mha.attend(qkv, kv, batch, scales, None)
    long_chunk = HostBatch.of(SchedulerOutput([TokenSpan(0, 0, [0] * 1024, None)]), kernels)
    if CAPABILITY == 90:
        widen_contexts(kv, long_chunk.to_device(ints(3, 64)), None)

    def projection(group, quantizes_inputs=True, input_scale=None, stored=FP8, n=128):
        values, scales = torch.zeros(n, 1024, dtype=stored), torch.ones(1024 // group, n)
        matrix = ScaledMatrix(values, scales, group, quantizes_inputs, input_scale)
        return kernels.scaled_linear(matrix, floats(n), torch.bfloat16)

    mlp(projection(1024, n=2048), projection(1024, n=1024), 9)
    projection(128, input_scale=0.5).act_forward(floats(1, 2048))
    projection(64, stored=torch.int8).forward(floats(200, 1024))
    projection(1024, quantizes_inputs=False).forward(floats(2, 1024))
    projection(1024, quantizes_inputs=False, stored=torch.int8).forward(floats(1, 1024))

    # Hopper repacks this matrix. The first batch is a fused GEMM, and the second dequantises it for cuBLAS.
    codes, zero_points = torch.zeros(64, 64, dtype=torch.uint8), torch.zeros(1, 64, dtype=torch.uint8)
    int4 = kernels.packed_linear(
        PackedMatrix("int4", codes, floats(1, 64), 128, zero_points), None, torch.bfloat16
    )
    for rows in (100, 1024):
        int4.forward(floats(rows, 128))

    for rows, rank in ((3, 16), (600, 128)):
        stack = AdapterStack(floats(2, 3, rank, 1024), floats(2, 768, rank), (0, 512, 640, 768))
        kernels.add_adapters(
            floats(rows, 768), floats(rows, 1024), stack, kernels.group_by_adapter(ints(rows), 2)
        )

    def moe(routing, hidden, width, rows, biases=(), **options):
        spec = MoeSpec(routing, floats(routing.num_experts, hidden), torch.bfloat16, **options)
        experts = ExpertWeights(0, floats(2, 2 * width, hidden), floats(2, hidden, width), *biases)
        for count in rows:
            kernels.moe(spec, experts).forward(floats(count, hidden), floats(count, hidden))
        return kernels.moe(spec, experts)

    # With 520 outputs, the down GEMM of many tokens stays in plain Triton while the gate-up GEMM uses Gluon.
    layer = moe(Routing(16, 4, True, True, 2.5, 4, 2), 520, 128, (1, 8, 200), correction_bias=torch.zeros(16))
    layer.forward_chosen(floats(8, 520), layer.choose_experts(floats(8, 520)))
    # These are the shapes of gpt-oss, of Gemma 4, and of LongCat-Flash on one of eight ranks.
    routing, clamped = Routing(32, 4, renormalize=True), ExpertActivation("clamped_swiglu", 1.702, 7.0)
    moe(routing, 2880, 2880, [32], (floats(2, 5760), floats(2, 2880)), activation=clamped)
    moe(routing, 2816, 704, [32], activation=ExpertActivation("gelu"), expert_scales=torch.zeros(32))
    moe(Routing(768, 12, scale=6.0), 6144, 256, [8], correction_bias=torch.zeros(768), zero_experts=256)
    for heads, kv_heads, head, window, sinks, softcap in (
        (64, 8, 64, 128, torch.zeros(64), None),
        (16, 2, 512, None, None, None),
        (32, 16, 128, 4096, None, 50.0),  # Gemma 2 27B
    ):
        backend = kernels.attention.for_mha(MhaHeadShape(heads, kv_heads, head, softcap=softcap))
        own = HostBatch.of(SchedulerOutput(spans), kernels).to_device(ints(3, 64))
        qkv, kv = floats(51, heads + 2 * kv_heads, head), floats(4, kv_heads, 5, 2, 16, head)[:, :, 1]
        norms = torch.zeros(head), torch.zeros(head), 1e-6, True
        backend.rope_and_store(qkv, kv, own, Rope(torch.zeros(9, head), *norms), None)
        backend.attend(qkv, kv, own, None, window, sinks)
    rope, kv_up = MlaRope(torch.zeros(9, 64), floats(512), 1e-6, True), MlaWeights(floats(4096, 512))
    mla.attend(floats(51, 3072), floats(51, 576), floats(4, 9, 16, 576)[:, 1], batch, rope, kv_up)
    single = HostBatch.of(SchedulerOutput(spans[:1]), kernels).to_device(ints(3, 64))
    mla.attend(floats(1, 3072), floats(1, 576), floats(4, 9, 16, 576)[:, 1], single, rope, kv_up)

    # This is GLM-5 with an FP8 cache.
    sparse = kernels.sparse_mla(MlaHeadShape(64, 512, 64, 192, 256, 0.1, IndexerShape(32, 128, 2048)))
    batch = HostBatch.of(SchedulerOutput(spans), kernels).to_device(ints(3, 64))
    latents, keys = torch.zeros(4, 9, 16 * 768, dtype=FP8)[:, 1].split([16 * 640, 16 * 128], 1)
    key, weights = floats(51, 160).split([128, 32], 1)
    norm = IndexerRope(torch.zeros(9, 64), torch.ones(128), torch.ones(128), 1e-6, True)
    sparse.select_tokens(floats(51, 32, 128), key, weights, keys.view(4, 16, 128), batch, norm)
    kv_up = MlaWeights(floats(28_672, 512), 0.5)
    sparse.attend(floats(51, 16_384), floats(51, 576), latents.view(4, 16, 640), batch, rope, kv_up)

    # These are the shapes of Qwen3.5-27B and of Kimi Linear, with the values of a head in one page.
    for net, piece in (
        (DeltaNetShape(16, 3, 128, 128, 4), 1024),
        (DeltaNetShape(32, 1, 128, 128, 4, True), 128),
    ):
        backend = kernels.delta_net(net)
        batch = HostBatch.of(SchedulerOutput(spans), kernels).to_device(ints(3, 144))
        widths = [net.num_heads * net.channels, net.value_heads * 128, net.value_heads, net.num_decays]
        if net.is_kda:
            batch.sequences = no_sequences
        inputs = DeltaNetInputs(*floats(51, sum(widths)).split(widths, 1))
        state = torch.zeros(4, net.num_heads, 4, piece)[:, :, 1]
        backend.attend(inputs, DeltaNetWeights(*torch.zeros(4, 16), 1e-6), state, batch)

    # These two steps verify drafts, with the attention of Qwen3.5-27B and with its recurrent layers.
    def verification(backend):
        sequences = Sequences(*np.array([[0], [0], [900], [4]], np.int32), 1, 4)
        tables = {backend: [torch.tensor(table).contiguous() for table in backend.build_metadata(sequences)]}
        return ForwardBatch(ints(4), ints(4), ints(4), tables, ints(3, 144), sequences)

    backend = kernels.attention.for_mha(MhaHeadShape(24, 4, 256, is_gated=True))
    rope, kv = Rope(torch.zeros(9, 64), floats(256), floats(256), 1e-6), floats(4, 4, 2, 16, 256)
    backend.store_and_attend(floats(4, 56, 256), kv, verification(backend), rope, None, None)
    backend = kernels.delta_net(DeltaNetShape(16, 3, 128, 128, 4))
    inputs, weights = floats(4, 16_480).split([10_240, 6144, 48, 48], 1), torch.zeros(4, 16)
    state, batch = torch.zeros(4, 16, 1024), verification(backend)
    backend.attend(DeltaNetInputs(*inputs), DeltaNetWeights(*weights, 1e-6), state, batch)

    # These are deterministic mode's smallest shapes, which compile fastest. Only Hopper needs a rank of 512.
    kernels, rank = InvariantTritonKernels(GPU, torch.bfloat16), 512 if CAPABILITY == 90 else 32
    merge._AT_ONCE = 2
    mha = kernels.attention.for_mha(MhaHeadShape(4, 1, 64))
    batch = HostBatch.of(SchedulerOutput(spans), kernels).to_device(ints(3, 64))
    mha.attend(floats(51, 6, 64), floats(4, 1, 2, 16, 64), batch, None, None)
    mla = kernels.mla(MlaHeadShape(1, rank, 64, 16, 16, 0.1))
    batch = HostBatch.of(SchedulerOutput(spans[1:]), kernels).to_device(ints(3, 64))
    rope, kv_up = MlaRope(torch.zeros(9, 64), floats(rank), 1e-6, True), MlaWeights(floats(32, rank))
    mla.attend(floats(50, 80), floats(50, rank + 64), floats(4, 16, rank + 64), batch, rope, kv_up)


main()
