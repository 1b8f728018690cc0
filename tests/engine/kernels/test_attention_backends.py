"""A model can mix kinds of attention: each back end gets its own metadata through the one input buffer."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, assert_close, host_batch, padded_batch, random
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Rope
from twostroke.engine.kernels.mla.interface import MlaHeadShape, MlaRope, MlaWeights
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.cuda_graphs import graph_shapes

PAGE_SIZE, ROW_PAGES, ROWS = 16, 10, 4
MIXED, PREFILL = [(150, 1), (30, 11), (7, 1)], [(30, 11), (0, 3)]  # start, count
GQA, WINDOWED, MLA = (
    MhaHeadShape(4, 2, 16),
    MhaHeadShape(8, 1, 32),
    MlaHeadShape(1, 32, 16, 16, 16, 0.2),
)


def run_layers(kernels, specs, spans, make_batch):
    """Runs one step through a layer of each spec, and returns the layers' outputs for the real tokens."""
    attention, num_tokens = kernels.attention, sum(count for _, count in spans)
    backends = [kernels.mla(spec) if spec is MLA else attention.for_mha(spec) for spec in specs]
    torch.manual_seed(0)
    page_table = torch.randperm(ROWS * ROW_PAGES).view(ROWS, -1).int().to(DEVICE)
    batch, pages = make_batch(host_batch(kernels, spans), page_table), page_table.numel()

    def inputs(*shape):
        padding = torch.zeros(len(batch.tokens) - num_tokens, *shape, device=DEVICE)
        return torch.cat((random(num_tokens, *shape), padding))

    def cos_sin(size):
        return random(ROW_PAGES * PAGE_SIZE, size).sin()

    def mha_layer(backend, spec):
        qkv = inputs(spec.num_heads + 2 * spec.num_kv_heads, spec.head_size)
        kv = random(pages, spec.num_kv_heads, 2, PAGE_SIZE, spec.head_size)
        backend.rope_and_store(qkv, kv, batch, Rope(cos_sin(spec.head_size), None, None, 0), None)
        return backend.attend(qkv, kv, batch, None, 40 if spec is WINDOWED else None)

    def mla_layer(backend, spec):
        rank, width = spec.kv_lora_rank, spec.kv_lora_rank + spec.rope_size
        queries, cache = inputs(spec.nope_size + spec.rope_size), random(pages, PAGE_SIZE, width)
        rope = MlaRope(cos_sin(spec.rope_size), 1 + random(rank) / 8, 1e-6, True)
        weights = MlaWeights(random(spec.nope_size + spec.value_size, rank) / 8)
        return backend.attend(queries, inputs(width), cache, batch, rope, weights)

    layers = zip(backends, specs, strict=True)
    return [(mla_layer if spec is MLA else mha_layer)(backend, spec)[:num_tokens] for backend, spec in layers]


def eager_batch(host, page_table):
    return host.to_device(page_table)


@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded as for a graph"])
@pytest.mark.parametrize(
    ("specs", "spans"),
    [
        pytest.param([GQA, WINDOWED], MIXED, id="two head shapes"),
        pytest.param([MLA, GQA], PREFILL, id="MLA and GQA"),
        pytest.param([GQA, MLA, WINDOWED], MIXED, id="all three"),
    ],
)
def test_layers_of_several_kinds_in_one_step_match_the_reference(specs, spans, padded):
    kernels = TritonKernels(DEVICE, torch.float32)

    def make_batch(host, page_table):
        shape = next(each for each in graph_shapes(kernels, ROWS, 16) if each.has_prefill and host.fits(each))
        batch = padded_batch(host, shape, page_table) if padded else eager_batch(host, page_table)
        tensors = [batch.tokens, *(table for own in batch.attention_metadata.values() for table in own)]
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
        contents = {str([table.tolist() for table in own]) for own in host.tables.values()}
        assert len(contents) > 1, "the back ends could have swapped their metadata unnoticed"
        return batch

    expected = run_layers(TorchKernels(), specs, spans, eager_batch)
    for ours, theirs in zip(run_layers(kernels, specs, spans, make_batch), expected, strict=True):
        assert_close(ours, theirs)


def test_layers_with_the_same_head_shape_share_a_back_end_and_its_metadata():
    kernels = TritonKernels(DEVICE, torch.float32)
    assert kernels.attention.for_mha(GQA) is kernels.attention.for_mha(MhaHeadShape(4, 2, 16))
    assert len(host_batch(kernels, MIXED).tables) == 1
