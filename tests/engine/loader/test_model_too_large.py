"""A model that does not fit is refused before its weights are downloaded, with flags that would do."""

import re

import pytest

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import VOCAB_SIZE
from support.servers import processes
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.errors import SetupError
from twostroke.engine.loader import memory_plan

GIB = 2**30
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def llama(layers, hidden, mlp, heads, kv_heads):
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "max_position_embeddings": 8192,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


LLAMA_8B, LLAMA_70B = llama(32, 4096, 14_336, 32, 8), llama(80, 8192, 28_672, 64, 8)
MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "vocab_size": 32_000}
FEW_HEADS = llama(80, 8192, 28_672, 2, 2) | {"head_dim": 128}


def on(count, devices="GPUs"):
    return f"on {count} {devices} like this one for each worker"


@pytest.mark.parametrize(
    ("config", "device", "gib", "flags", "weights", "advice"),
    [
        (LLAMA_70B, "cuda", 80, {}, "bfloat16 weights take 131.41", f"--tp-size 2 {on(2)}"),
        (
            LLAMA_70B,
            "cuda",
            96,
            {"enable_pdmux": True, "max_running_requests": 8, "chunked_prefill_size": 512},
            "bfloat16 weights take 131.41",
            f"--tp-size 2 without --enable-pdmux {on(2)}, or with --quantization fp8",
        ),
        # A quarter of the weights would fit in 88% of 38 GiB, but every rank holds the whole embedding.
        (
            LLAMA_70B,
            "cuda",
            38,
            {},
            "bfloat16 weights take 131.41",
            f"--tp-size 8 {on(8)}, or with --quantization fp8 --tp-size 4 {on(4)}",
        ),
        (LLAMA_70B | FP8, "cuda", 48, {}, "FP8 and bfloat16 weights take 69.66", f"--tp-size 2 {on(2)}"),
        (LLAMA_8B, "cuda", 80, {"mem_fraction_static": 0.18}, "14.96", "--mem-fraction-static 0.2, or with"),
        (MIXTRAL, "cuda", 80, {}, "86.99", f"--tp-size 2 {on(2)}"),
        (
            MIXTRAL,
            "cuda",
            24,
            {"tp_size": 2, "ep_size": 2},
            "this one of its 2 ranks",
            f"--tp-size 8 {on(8)}",
        ),
        (FEW_HEADS, "cuda", 24, {}, "bfloat16", f"--tp-size 2 --pp-size 3 {on(6)}"),
        (
            LLAMA_8B,
            "cpu",
            32,
            {},
            "float32 weights take 29.91",
            f"--mem-fraction-static 0.97, or with --tp-size 4 --nnodes 4 {on(4, 'hosts')}, "
            "or with --dtype bfloat16",
        ),
    ],
)
def test_the_refusal_names_the_memory_and_the_flags_that_would_do(
    hub, publish, configure, config, device, gib, flags, weights, advice
):
    with pytest.raises(SetupError, match="does not fit") as refusal:
        memory_plan.plan_memory(configure(publish(config), device, gib, **flags), None, Ranks())
    problem, suggested = str(refusal.value).split("; it would fit with ")
    assert weights in problem and re.search(r"needs \d+\.\d\d GiB", problem)
    assert suggested.startswith(advice)
    assert hub.requested == {"config.json"}


def test_a_suggested_size_starts_with_a_useful_context_and_quantisation_is_offered_for_experts(
    publish, configure
):
    name = publish(MIXTRAL)
    with pytest.raises(SetupError, match=rf"fit with --tp-size 2 {on(2)}, or with --quantization fp8$"):
        memory_plan.plan_memory(configure(name, "cuda", 52), None, Ranks())
    plan, _ = memory_plan.plan_memory(configure(name, "cuda", 52, tp_size=2), None, Ranks())
    assert plan.limits.context_length >= 4096


def test_a_pool_that_the_flags_ask_for_is_counted(publish, configure):
    model = configure(publish(LLAMA_70B), "cuda", 80, max_total_tokens=400_000)
    with pytest.raises(SetupError, match="fit with --tp-size 4 on"):
        memory_plan.plan_memory(model, None, Ranks())


def test_neither_a_model_nor_its_draft_is_downloaded_unless_both_fit(hub, publish, tiny_model):
    draft = publish(llama(2, 64, 2**36, 4, 2) | {"vocab_size": VOCAB_SIZE})
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    with pytest.raises(SetupError, match="no --tp-size or --pp-size would make it fit"):
        LocalEngine(name := hub.publish(tiny_model("llama")), **flags)
    assert not hub.requested_weights
    assert LocalEngine(name).loaded.fingerprint == LocalEngine(tiny_model("llama")).loaded.fingerprint
    assert "model.safetensors.index.json" in hub.requested_weights


@pytest.mark.slow
def test_up_refuses_a_model_before_any_of_its_processes_asks_for_the_weights(hub, publish):
    name = publish(llama(2, 64, 2**36, 4, 2))
    result = processes.run("up", "--model", name, "--device", "cpu", "--port", 0, env=hub.env)
    assert result.returncode == 1
    assert re.search("does not fit on cpu: .* needs .* among 2 workers", result.stderr), result.stderr
    assert "config.json" in hub.requested and not hub.requested_weights
