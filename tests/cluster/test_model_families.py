"""Each family with its own layers or caches gives transformers' tokens through a cluster with unequal TP."""

import json
import shutil

import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.clusters import CPU, SPLIT, Cluster, generate_together, stream, wait_until_empty

pytestmark = pytest.mark.slow

FLAGS = ("--chunked-prefill-size", 40, "--disaggregation-enable-kv-checksum")
CUDA = ("--device", "cuda", "--dtype", "float32", "--gpu-id-step", 0)
CUDA += ("--disaggregation-transfer-backend", "cuda-ipc")
PREFILL = ("--max-running-requests", 16, "--tp-size", 2, "--max-total-tokens", 8192)
# The decode worker admits more requests than its pool can hold once they have grown.
DECODE = ("--max-total-tokens", 512, "--num-reserved-decode-tokens", 1, "--max-running-requests", 16)
# One family for each kind of cache runs on the CPU. The others would take CI too long, and need a GPU.
CPU_FAMILIES = ["qwen3_5_moe_text", "kimi_linear", "gpt_oss", "gemma4_text", "glm_moe_dsa"]
OTHER_FAMILIES = ["qwen3_5_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "longcat_flash", "deepseek_v32"]
OTHER_FAMILIES += ["kimi_k2"]


@pytest.mark.parametrize(
    ("family", "device", "long_answer"),  # The long answer must outlast the time that killing a worker takes.
    [pytest.param(family, CPU, 100, id=f"{family}-cpu") for family in CPU_FAMILIES]
    + [
        pytest.param(family, CUDA, 390, id=f"{family}-cuda", marks=pytest.mark.gpu)
        for family in CPU_FAMILIES + OTHER_FAMILIES
    ],
)
def test_cold_cached_retracted_and_resumed_answers_are_transformers(
    tiny_model, tmp_path, family, device, long_answer
):
    served = model = tiny_model("deepseek_v3" if family == "kimi_k2" else family)
    if family == "kimi_k2":  # transformers has no such type, and Moonshot's own code is DeepSeek V3's
        config = (served := shutil.copytree(model, tmp_path / family)) / "config.json"
        own_code = {
            "model_type": family,
            "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        }
        config.write_text(json.dumps(json.loads(config.read_text()) | own_code))

    def ask(prompts, count):
        answers = generate_together(cluster.router, prompts, count)
        assert all(is_greedy_answer(model, *each) for each in zip(prompts, answers, strict=True))
        return answers

    with Cluster(served, *device, *FLAGS, prefill=PREFILL, decode=DECODE, router=SPLIT) as cluster:
        prompts = random_prompts(1, 48, 300)
        answers = ask(prompts, 12)
        assert ask(prompts, 12) == answers
        assert cluster.prefill.metric("twostroke_prompt_tokens_cached_total") >= 256
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0

        ask(random_prompts(*[40] * 8, seed=1), 110)
        assert cluster.decode.metric("twostroke_num_retractions_total") > 0
        assert cluster.router.metric("twostroke_retries_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)

        with stream(cluster.router, prompts[1], long_answer) as events:
            next(events), next(events)
            cluster.decode.kill()
            *_, last = events
        assert len(last["output_ids"]) == long_answer
        assert is_greedy_answer(model, prompts[1], last["output_ids"])
        assert cluster.router.metric("twostroke_retries_total") > 0
        wait_until_empty(cluster.prefill)
