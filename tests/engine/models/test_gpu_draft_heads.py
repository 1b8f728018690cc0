"""Draft heads of published widths on the GPU's kernels, against the reference kernels on the same weights.

The targets have few layers, experts and tokens, so that two copies load quickly.
"""

import json

import pytest

from support.harness.draft_head import HeadOnRank, configure
from support.models.tiny_models import random_prompts
from twostroke.benchmarks.speed.models import CONFIGS, Model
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


@pytest.mark.parametrize(("weight_format", "tolerance"), [("bf16", 0.05), ("fp8", 0.2)])
@pytest.mark.parametrize("shape", TARGETS)
def test_a_head_matches_the_reference_kernels(tmp_path, shape, weight_format, tolerance):
    (tmp_path / "config.json").write_text(json.dumps(TARGETS[shape]))
    model, tokens = Model(shape, weight_format), random_prompts(203)[0]
    settings = model.engine_settings | model.write_draft_head(tmp_path / "head")
    config = configure("cuda", model_path=str(tmp_path), **settings)
    ours, expected = (
        HeadOnRank(config, **context).draft_logits(tokens, (1, 100, 199, 200))
        for context in ({}, {"kernels": ReferenceKernels()})
    )
    known = expected[0].isfinite()
    assert (ours.isfinite() == known).all()
    errors = (ours - expected)[:, known].norm(dim=1) / expected[:, known].norm(dim=1)
    print(f"{shape} {weight_format}: median error {errors.median():.4f}, last {errors[-3:].tolist()}")
    # Rounding sends a few tokens to other experts, so the largest errors are not bounded.
    assert errors.median() < tolerance and errors[-3:].median() < 2 * tolerance
