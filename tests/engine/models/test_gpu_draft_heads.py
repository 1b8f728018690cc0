"""Draft heads of published widths on the GPU's kernels, against the reference kernels on the same weights.

The targets have few layers, experts and tokens, so that two copies load quickly.
"""

import gc
import json

import pytest

from support.harness.draft_head import HeadOnRank, configure
from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts
from twostroke.benchmarks.speed.models import CONFIGS, Model
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.interface import TorchLinear
from twostroke.engine.kernels.reference.backend import TorchKernels

pytestmark = pytest.mark.gpu

SMALL = {"num_hidden_layers": 4, "vocab_size": 20_000, "max_position_embeddings": 4096, "dtype": "bfloat16"}
FEW_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_hidden_layers": 1,
}
TARGETS = {
    "Qwen3-8B": SMALL | CONFIGS["Qwen3-8B"] | {"num_hidden_layers": 3},  # Its head needs its vocabulary.
    "Qwen3.5-27B": CONFIGS["Qwen3.5-27B"] | SMALL,
    # transformers' defaults have the other sizes of these models.
    "GLM-4.7-Flash": SMALL | FEW_EXPERTS | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse"]},
    "DeepSeek-V3.2": SMALL | FEW_EXPERTS | {"model_type": "deepseek_v32", "first_k_dense_replace": 0},
}


class ReferenceKernels(TorchKernels):
    """The reference kernels, with cuBLAS in place of the CPU's GEMMs."""

    def linear(self, weight, bias, shared=False):
        return TorchLinear(self, weight, bias)


def median_errors(logits, expected):
    """Returns the median relative error of the prompt's rows, and that of the last three draft passes.

    Rounding sends a few tokens to other experts, so the largest errors have no bound.
    """
    known = expected[0].isfinite()
    assert (logits.isfinite() == known).all()
    errors = (logits - expected)[:, known].norm(dim=1) / expected[:, known].norm(dim=1)
    return float(errors.median()), float(errors[-3:].median())


@pytest.mark.parametrize("shape", TARGETS)
def test_a_head_matches_the_reference_kernels_in_bf16_and_fp8(tmp_path, shape):
    """Two FP8 runs round different values, so each is compared with bf16 and not with the other."""
    (tmp_path / "config.json").write_text(json.dumps(TARGETS[shape]))

    def logits(weight_format, **context):
        gc.collect()
        model = Model(shape, weight_format)
        settings = model.engine_settings | model.write_draft_head(tmp_path / "head")
        rank = HeadOnRank(configure("cuda", model_path=str(tmp_path), **settings), **context)
        return rank.draft_logits(random_prompts(203)[0], (1, 100, 199, 200))

    expected = logits("bf16", kernels=ReferenceKernels())
    prompt_error, chain_error = median_errors(logits("bf16"), expected)
    assert prompt_error < 0.05 and chain_error < 0.1
    ours, reference = (
        median_errors(logits("fp8", **each), expected) for each in ({}, {"kernels": ReferenceKernels()})
    )
    print(f"{shape}: bf16 {prompt_error:.3f}, FP8 {ours[0]:.3f}, reference FP8 {reference[0]:.3f}")
    assert ours[0] < 1.2 * reference[0] and ours[1] < 1.5 * reference[1]


def test_an_mla_head_drafts_in_cuda_graphs(tmp_path):
    """At this temperature the seed decides most tokens, so even a random head's drafts are often accepted."""
    (tmp_path / "config.json").write_text(json.dumps(TARGETS["GLM-4.7-Flash"]))
    limits = {"max_running_requests": 4, "chunked_prefill_size": 128, "disable_adaptive_speculation": True}
    engine = LocalEngine(
        tmp_path, device="cuda", load_format="dummy", speculative_algorithm="NEXTN", **limits
    )
    answers = engine.generate(random_prompts(5, 64, 200), Sampling(60, 8.0, seed=1))
    assert list(map(len, answers)) == [60] * 3
    assert engine.stats.spec_accepted_tokens_total > engine.stats.spec_drafted_tokens_total / 2
