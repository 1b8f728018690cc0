"""4-bit checkpoints give their dequantised weights' tokens in a cluster with unequal TP, with LoRA too."""

import pytest

from support.models import quantized_models as formats
from support.models.tiny_adapters import ATTENTION, is_pefts_answer, write_adapter
from support.models.tiny_models import random_prompts, write_model
from support.servers.clusters import CPU, Cluster, greedy, info_of, wait_until_empty

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "targets", "flag"),
    [
        (
            "qwen3_moe",
            {"moe_intermediate_size": 96},
            lambda: formats.compressed(*formats.GROUPS),
            ATTENTION,
            "compressed-tensors",
        ),
        (
            "llama",
            {},
            lambda: formats.gptq(bits=4, group_size=32, sym=False, desc_act=True),
            "all-linear",
            "gptq_marlin",
        ),
    ],
    ids=["every compressed-tensors format with experts", "gptq with activation order"],
)
def test_the_tokens_match_the_dequantised_model(tmp_path, family, sizes, scheme, targets, flag):
    source = write_model(tmp_path / "source", family, **sizes)
    quantized, dequantized = formats.write_quantized(source, tmp_path, scheme())
    adapter = write_adapter(dequantized, tmp_path / "adapter", r=4, target_modules=targets)
    flags = ("--quantization", flag, "--max-total-tokens", 2048, "--lora-paths", f"tuned={adapter}")
    with Cluster(quantized, *CPU, *flags, prefill=("--tp-size", 2)) as cluster:
        for prompt in random_prompts(17, 100):
            body = greedy([prompt] * 2, 12) | {"lora_path": [None, "tuned"]}
            status, answers = cluster.router.post("/generate", body)
            assert status == 200, answers
            base, tuned = (answer["output_ids"] for answer in answers)
            assert base != tuned and is_pefts_answer(dequantized, None, prompt, base)
            assert is_pefts_answer(dequantized, adapter, prompt, tuned)
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        assert "int4" in info_of(cluster.decode)["quantization"]
        wait_until_empty(cluster.prefill, cluster.decode)
