"""An engine gives transformers' answers for each vision-language family."""

import copy
import re
import shutil
from functools import partialmethod
from itertools import starmap

import pytest
import torch

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.models.quantized_models import awq, tensors_of, write_checkpoint, write_quantized
from support.models.tiny_models import random_prompts
from support.models.vision_models import (
    VISION_FAMILIES,
    is_greedy_answer,
    picture,
    prompt_of,
    reference_logits,
    reference_vision_model,
    submit_of,
    write_vision_model,
)
from twostroke.benchmarks.images import write_model
from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Scoring, unpack_logprobs
from twostroke.engine.loader.memory_plan import _scratch_bytes
from twostroke.engine.loader.rank_config import build_rank_config

WIDE, TALL, SMALL = picture(72, 40, 1), picture(33, 70, 2), picture(24, 24, 3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_answers_are_transformers(vision_model, family, device):
    """The chunks of 23 tokens end inside images, or beside them where an image cannot be cut."""
    model, (before, between, after) = vision_model(family), random_prompts(21, 3, 30)
    first = prompt_of(model, before, WIDE, between, TALL, after)
    prompts = [first, prompt_of(model, SMALL), prompt_of(model, after)]
    with served(model, device=device, dtype="float32", chunked_prefill_size=23) as client:
        answers = [tokens_of(events) for events in client.run(*map(submit_of, prompts))]
        assert all(is_greedy_answer(model, *each) for each in zip(prompts, answers, strict=True))
        assert client.status().stats.images_encoded_total == 3

        (events,) = client.run(submit_of(first, 1, scoring=Scoring(prompt_from=1)))
        expected = reference_logits(model, first).log_softmax(-1)[
            range(len(first.tokens) - 1), first.tokens[1:]
        ]
        logprobs = [unpack_logprobs(each).logprob for each in events[0].prompt_logprobs]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-4, rtol=0)

        # This prompt's cached prefix ends inside its first image.
        branch = prompt_of(model, before, WIDE, between[:1], SMALL, after)
        (events,) = client.run(submit_of(branch))
        assert is_greedy_answer(model, branch, tokens_of(events))
        assert client.status().stats.images_encoded_total == 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_tuned_kernels_err_at_most_twice_as_much_as_transformers_in_bf16(family, tmp_path):
    """The heads are large enough for Hopper's attention, and the tower's have 72 features."""
    tiny = VISION_FAMILIES[family]
    text = tiny.text | {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    if family == "qwen3_vl":
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [24, 20, 20]}
    larger = tiny._replace(text=text, vision=tiny.vision | {"hidden_size": 144})
    model, (before, after) = write_vision_model(tmp_path, family, larger, spread=0.08), random_prompts(21, 30)
    prompt = prompt_of(model, before, WIDE, [7], TALL, after)

    def logprobs_of(reference):
        logits = reference_logits(model, prompt, reference).float()
        return logits.log_softmax(-1)[range(len(prompt.tokens) - 1), prompt.tokens[1:]]

    with served(
        model, device="cuda", dtype="bfloat16", chunked_prefill_size=96, max_running_requests=2
    ) as client:
        (events,) = client.run(submit_of(prompt, 1, scoring=Scoring(prompt_from=1)))
    ours = torch.tensor([unpack_logprobs(each).logprob for each in events[0].prompt_logprobs])
    exact, theirs = logprobs_of(None), logprobs_of(copy.deepcopy(reference_vision_model(model)).bfloat16())
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_the_transformers_back_end_attends_both_ways_within_an_image(vision_model):
    model, (before, after) = vision_model("gemma3"), random_prompts(9, 9)
    prompt = prompt_of(
        model, before, picture(100, 30), after, do_pan_and_scan=True, pan_and_scan_min_crop_size=9
    )
    engine = LocalEngine(model, model_impl="transformers", chunked_prefill_size=50)
    assert prompt.images[0].length > 4 * 36  # the image, its crops, and the text between them
    assert is_greedy_answer(model, prompt, *engine.generate([prompt], 8))


def test_a_checkpoint_loads_under_its_published_names(vision_model, tmp_path):
    """Qwen3-VL's experts are published transposed, and Gemma 3's tower has a further prefix."""

    def publish(name, tensor):
        if ".experts." in name and tensor.shape[1:] in ((48, 64), (64, 24)):
            return name, tensor.mT
        return re.sub(
            r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name
        ), tensor

    for family in ("qwen3_vl_moe", "gemma3"):
        model = vision_model(family)
        published = write_checkpoint(
            model, tmp_path / family, dict(starmap(publish, tensors_of(model).items()))
        )
        prompt = prompt_of(model, [5, 6], WIDE, [7])
        assert is_greedy_answer(model, prompt, *LocalEngine(published).generate([prompt], 8))


def test_a_quantised_checkpoint_with_an_unquantised_tower(vision_model, tmp_path):
    scheme = awq(32)
    text_only = scheme._replace(
        quantize=lambda name, weight: "language_model" in name and scheme.quantize(name, weight)
    )
    quantized, dequantized = write_quantized(vision_model("qwen3_vl"), tmp_path, text_only)
    prompt = prompt_of(dequantized, [5, 6], WIDE, [7])
    assert any(name.endswith("qweight") for name in tensors_of(quantized))
    assert is_greedy_answer(dequantized, prompt, *LocalEngine(quantized).generate([prompt], 8))


def test_stacked_fp8_experts_load_as_qwen3_vl_publishes_them(vision_model, tmp_path):
    """The reference has the same FP8 matrices, with a module for each expert."""
    model, stacked, separate = vision_model("qwen3_vl_moe"), {}, {}
    for name, tensor in tensors_of(model).items():
        if ".experts." not in name:
            stacked[name] = separate[name] = tensor
            continue
        weights = (tensor if tensor.shape[1:] in ((48, 64), (64, 24)) else tensor.mT).to(torch.float8_e4m3fn)
        scales = torch.rand(8, weights.shape[1] // 8, -(-weights.shape[2] // 32)) + 0.5
        stacked |= {name: weights.mT, f"{name}_scale_inv": scales.mT}
        prefix, _, stack = name.rpartition(".")
        projections = ["gate", "up"] if stack == "gate_up_proj" else ["down"]
        for suffix, values in (("weight", weights), ("weight_scale_inv", scales)):
            for projection, part in zip(projections, values.chunk(len(projections), 1), strict=True):
                separate |= {f"{prefix}.{n}.{projection}_proj.{suffix}": each for n, each in enumerate(part)}
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 32]}
    first, second = (
        LocalEngine(write_checkpoint(model, tmp_path / str(n), tensors, stated))
        for n, tensors in enumerate((stacked, separate))
    )
    prompts = [prompt_of(model, [5, 6], WIDE, [7])]
    assert first.generate(prompts, 12) == second.generate(prompts, 12)


def test_a_model_whose_images_cannot_be_served_still_serves_text(vision_model, tmp_path, caplog):
    model = vision_model("qwen3_vl")
    no_tower = {name: tensor for name, tensor in tensors_of(model).items() if "visual" not in name}
    no_tower = write_checkpoint(model, tmp_path / "no tower", no_tower)
    no_processor = shutil.copytree(model, tmp_path / "no processor")
    (no_processor / "preprocessor_config.json").unlink()
    text, with_image = prompt_of(model, [5, 6, 7]), prompt_of(model, SMALL)
    for folder, flags, reason in [
        (no_tower, {}, "the checkpoint has no tensor 'model.visual"),
        (no_processor, {}, "has no preprocessor_config.json"),
        (model, {"language_model_only": True}, None),
    ]:
        caplog.clear()
        with served(folder, **flags) as client:
            answer, (refusal,) = client.run(submit_of(text), submit_of(with_image))
        assert client.loaded.image_spec is None
        assert is_greedy_answer(model, text, tokens_of(answer))
        assert refusal.failure.status == 400 and "serves only text" in refusal.failure.message
        assert reason in caplog.text and "this 'qwen3_vl' model" in caplog.text if reason else not caplog.text


def test_a_model_that_does_more_than_replace_embeddings_is_refused_by_name(vision_model, monkeypatch, caplog):
    """Such as PaliGemma, whose language model also gets a mask."""
    from transformers import LlavaNextModel

    model, forward = vision_model("llava_next"), LlavaNextModel.forward
    monkeypatch.setattr(LlavaNextModel, "forward", partialmethod(forward, attention_mask=torch.ones(1, 1)))
    assert LocalEngine(model).loaded.image_spec is None
    assert (
        "'llava_next' model, so it serves only text: its language model takes attention_mask" in caplog.text
    )


def test_the_memory_plan_counts_the_tower(tmp_path):
    def rank(**flags):
        settings = EngineSettings(model_path=str(tmp_path), load_format="dummy", dtype="bfloat16", **flags)
        return build_rank_config(settings, Ranks(), torch.device("cpu"), tmp_path)

    write_model(tmp_path, "8B")
    with_tower, without = rank(), rank(language_model_only=True)
    assert with_tower.weight_bytes - without.weight_bytes == 2 * 576_388_336  # as published
    largest_mlp_activation = 2 * 65536 * 4304
    assert _scratch_bytes(with_tower) - _scratch_bytes(without) > 2**28 + 2 * largest_mlp_activation
