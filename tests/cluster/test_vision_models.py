"""Each vision-language family gives transformers' tokens through a cluster with unequal TP and PP."""

import base64
import io

import pytest
from PIL import Image

from support.models.tiny_models import random_prompts
from support.models.vision_models import VISION_FAMILIES, is_greedy_answer, picture, prompt_of
from support.servers.clusters import CPU, SPLIT, Cluster, greedy, wait_until_empty
from support.servers.processes import open_request, stream_events

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CUDA = ("--device", "cuda", "--dtype", "float32", "--gpu-id-step", 0)
CUDA += ("--disaggregation-transfer-backend", "cuda-ipc")
TP, PP = ("--tp-size", 2), ("--pp-size", 2)
# These run on the CPU, with these flags for the prefill worker. The others would take CI too long.
CPU_FAMILIES = {"qwen3_vl": TP + PP, "qwen3_5_moe": TP, "gemma3": TP, "gemma4": TP, "smolvlm": TP}
# The decode worker admits more samples than its pool can hold, and keeps no pages of those that it retracts.
DECODE = ("--max-total-tokens", 640, "--num-reserved-decode-tokens", 1, "--disable-radix-cache")


def body_of(prompt, count, **sampling):
    files = [base64.b64encode(image.data).decode() for image in prompt.images]
    options = prompt.images[0].options
    return greedy(prompt.tokens, count, **sampling) | {"image_data": files, "mm_processor_kwargs": options}


def ask(cluster, model, prompt, count, num_samples=1):
    """Checks the greedy answer of each sample, and returns the first."""
    status, answer = cluster.router.post("/generate", body_of(prompt, count, n=num_samples))
    assert status == 200, answer
    first, *others = answer if num_samples > 1 else [answer]
    assert is_greedy_answer(model, prompt, first["output_ids"])
    assert [each["output_ids"] for each in others] == [first["output_ids"]] * (num_samples - 1)
    return first


def ask_and_kill_decode(cluster, model, prompt, count):
    """The prefill worker must then finish the answer."""
    retries = cluster.router.metric("twostroke_retries_total")
    with open_request(
        f"{cluster.router.url}/generate", body_of(prompt, count) | {"stream": True}
    ) as response:
        events = stream_events(response)
        next(events), next(events)
        cluster.decode.kill()
        *_, last = events
    assert len(last["output_ids"]) == count
    assert is_greedy_answer(model, prompt, last["output_ids"])
    assert cluster.router.metric("twostroke_retries_total") > retries
    wait_until_empty(cluster.prefill)


def encoded(worker):
    return worker.metric("twostroke_images_encoded_total")


@pytest.mark.parametrize(
    ("family", "device", "long_answer"),  # The long answer must outlast the time that killing a worker takes.
    [pytest.param(family, CPU, 60, id=f"{family}-cpu") for family in CPU_FAMILIES]
    + [pytest.param(each, CUDA, 390, id=f"{each}-cuda", marks=pytest.mark.gpu) for each in VISION_FAMILIES],
)
def test_cold_cached_retracted_and_resumed_answers_are_transformers(
    vision_model, family, device, long_answer
):
    model, (system, question) = vision_model(family), random_prompts(47, 30)
    flags = *device, "--chunked-prefill-size", 48, "--max-running-requests", 8
    prefill = *CPU_FAMILIES.get(family, TP), "--max-total-tokens", 4096
    with Cluster(model, *flags, prefill=prefill, decode=DECODE, router=SPLIT) as cluster:
        # The first chunk ends just before the first image or at its first token.
        first = prompt_of(model, system, picture(72, 40), [7], picture(33, 50), question)
        cold = ask(cluster, model, first, 8)
        second_turn = ask(cluster, model, first.followed_by(cold["output_ids"] + question), 8)
        assert (encoded(cluster.prefill), encoded(cluster.decode)) == (2, 0)
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0

        other = prompt_of(model, system, picture(72, 40, seed=1), [7], picture(33, 50), question)
        with_other_image = ask(cluster, model, other, 8)
        assert encoded(cluster.prefill) == 3
        if not family.startswith("qwen3_5"):  # A hybrid saves its state only after longer prompts.
            assert second_turn["meta_info"]["cached_tokens"] >= first.images[-1].end
            assert with_other_image["meta_info"]["cached_tokens"] == first.images[0].offset // 16 * 16

        if family == "qwen3_vl":
            ask(cluster, model, prompt_of(model, [1], picture(48, 32), [2]), 80, num_samples=8)
            assert cluster.decode.metric("twostroke_num_retractions_total") > 0
            assert cluster.router.metric("twostroke_retries_total") > 0  # Decode lacked a retracted image.
            wait_until_empty(cluster.prefill, cluster.decode)
        ask_and_kill_decode(cluster, model, other, long_answer)


def test_smolvlm_sees_what_transformers_sees():
    """One tile costs the tower 0.2 TFLOP, so the test has one image of one tile."""
    from transformers import AutoTokenizer

    tokenizer, file = AutoTokenizer.from_pretrained(SMOLVLM), io.BytesIO()
    Image.new("RGB", (64, 48), "red").save(file, "PNG")
    before, after = "<|im_start|>User:", "What colour is this image? Explain.<end_of_utterance>\nAssistant:"
    parts = tokenizer.encode(before), file.getvalue(), tokenizer.encode(after)
    prompt = prompt_of(SMOLVLM, *parts, do_image_splitting=False)
    flags = *CPU, "--max-total-tokens", 512, "--chunked-prefill-size", prompt.images[0].end
    with Cluster(SMOLVLM, *flags, decode=("--tp-size", 3), router=SPLIT) as cluster:
        cold = ask(cluster, SMOLVLM, prompt, 8)
        assert "red" in cold["text"].lower()
        ask_and_kill_decode(cluster, SMOLVLM, prompt, 16)
        assert cluster.prefill.metric("twostroke_prompt_tokens_cached_total") >= 2 * 80
        assert encoded(cluster.prefill) == 1
