"""The vision encoder in a real engine: its cache, budget and failures, and the engine's other features."""

import threading

import pytest
import torch
from msgspec.structs import replace

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.models.draft_heads import with_mtp_head
from support.models.quantized_models import tensors_of, write_checkpoint
from support.models.tiny_models import random_prompts
from support.models.vision_models import is_greedy_answer, picture, prompt_of, reference_logits, submit_of
from twostroke.common.protocol.engine import Cancel, Flush, Scoring
from twostroke.engine.vision import operations, preprocessing

SYSTEM, QUESTION = random_prompts(40, 20)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("qwen3_vl")


@pytest.fixture(scope="module")
def client(model):
    with served(model, chunked_prefill_size=64) as client:
        yield client


def asking_about(model, *seeds, size=(64, 48)):
    return prompt_of(model, SYSTEM, *(part for n in seeds for part in (picture(*size, n), [7])), QUESTION)


def counts(client):
    stats = client.status().stats
    return stats.images_encoded_total, stats.encoder_cache_hits_total


def ask(client, model, prompt):
    """Returns the cached tokens of a right answer, and how many images it encoded and found in the cache."""
    before, (events,) = counts(client), client.run(submit_of(prompt))
    assert is_greedy_answer(model, prompt, tokens_of(events))
    return events[0].cached_tokens, *(new - old for new, old in zip(counts(client), before, strict=True))


def test_what_requests_share(client, model):
    first = asking_about(model, 1)
    assert ask(client, model, first) == (0, 1, 0)
    assert ask(client, model, asking_about(model, 2)) == (32, 1, 0)  # only the whole pages before the image
    assert ask(client, model, first.followed_by(QUESTION)) == (96, 0, 0)
    assert ask(client, model, prompt_of(model, [9], picture(64, 48, 1), QUESTION)) == (0, 0, 1)
    assert ask(client, model, asking_about(model, 3, 3)) == (32, 1, 1)

    before = counts(client)
    client.run(replace(submit_of(first), hash_seed=b"another tenant"))
    assert counts(client) == (before[0] + 1, before[1])
    assert client.status(Flush).flushed
    assert ask(client, model, first) == (0, 1, 0)
    assert len(client.runner.images.encoder.features) == 1


def test_a_prompt_may_end_one_token_after_a_chunk_and_inside_an_image(client, model):
    assert ask(client, model, prompt_of(model, random_prompts(17, seed=5)[0], picture(64, 48, 4))) == (
        0,
        1,
        0,
    )


def test_a_bad_image_fails_only_its_own_request(client, model, monkeypatch):
    good, two = asking_about(model, 10), asking_about(model, 11, 12)
    tower, too_large = client.runner.images.encoder.tower, asking_about(model, 13, size=(40, 40))

    def encode(inputs, real=tower.encode):
        if inputs.num_tokens == too_large.images[0].length:
            raise torch.OutOfMemoryError("no room")
        return real(inputs)

    def with_second(**fields):
        return submit_of(two._replace(images=(two.images[0], replace(two.images[1], **fields))))

    monkeypatch.setattr(tower, "encode", encode)
    cases = {
        "image 1: the image file is damaged": with_second(data=two.images[1].data[:200], hash=bytes(32)),
        "image 1: its 48 tokens do not form a grid of 5 by 5": with_second(grid=(5, 5)),
        "image 1: its tokens are not where": with_second(offset=41),
        "image 0: the model's vision tower failed on it, with OutOfMemoryError": submit_of(too_large),
    }
    *failed, answer = client.run(*cases.values(), submit_of(good))
    for message, (event,) in zip(cases, failed, strict=True):
        assert event.failure.status == 400 and event.failure.message.startswith(message)
    assert is_greedy_answer(model, good, tokens_of(answer))
    monkeypatch.undo()
    assert ask(client, model, too_large) == (32, 1, 0)  # The failure has left nothing in either cache.


def test_an_image_without_its_file_is_served_only_from_a_cache(client, model):
    prompt = asking_about(model, 20)
    no_file = submit_of(prompt._replace(images=(replace(prompt.images[0], data=None),)))
    ((event,),) = client.run(no_file)
    assert event.failure.status == 503 and event.failure.needs_images
    assert len({tuple(tokens_of(*client.run(each))) for each in (submit_of(prompt), no_file)}) == 1


def test_other_requests_run_while_an_image_is_decoded(client, model, monkeypatch):
    may_decode, prompt = threading.Event(), asking_about(model, 30)

    def decode_image(data, real=preprocessing.decode_image):
        assert may_decode.wait(60)
        return real(data)

    monkeypatch.setattr(preprocessing, "decode_image", decode_image)
    cancelled, waiting = client.submit(submit_of(asking_about(model, 31))), client.submit(submit_of(prompt))
    assert len(tokens_of(*client.run(submit_of(prompt_of(model, QUESTION))))) == 8
    client.send(Cancel(cancelled.request_id))
    client.status()
    may_decode.set()
    assert is_greedy_answer(model, prompt, tokens_of(client.wait_for(waiting)))
    assert not client.runner.images.encoder.preprocessor._results


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pdmux", [False, True], ids=["paced", "pdmux"])
def test_an_image_is_encoded_in_slices_beside_a_stream(model, pdmux, device, monkeypatch):
    """No step can meet this ITL target, so each slice is the smallest that there is."""
    monkeypatch.setitem(operations._MAX_ATTENTION_FLOPS, device, 1)
    flags = {"gap_target_ms": 1, "enable_pdmux": pdmux, "device": device, "dtype": "float32"}
    prompt, dropped, slices = asking_about(model, 1, size=(96, 96)), asking_about(model, 2, size=(96, 96)), []
    with served(model, **flags) as client:
        encoder, images = client.runner.images.encoder, client.engine.scheduler.images
        monkeypatch.setattr(images._itl_budget, "record_step", lambda *_: None)

        def run(step, real=encoder.run):
            slices.append(len(step.slices))
            real(step)

        monkeypatch.setattr(encoder, "run", run)
        client.submit(submit_of(prompt_of(model, QUESTION), 1000))
        client.receive()
        cancelled = client.submit(replace(submit_of(dropped), paced=True))
        while not any(slices):
            client.receive()
        client.send(Cancel(cancelled.request_id))
        (events,) = client.run(replace(submit_of(prompt), paced=True))
        assert is_greedy_answer(model, prompt, tokens_of(events))
        assert sum(slices) >= 10 and max(slices) == 1
        assert not encoder._paused


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_retraction_and_forks_with_a_cache_that_holds_one_image(vision_model, family):
    model = vision_model(family)
    prompts = [prompt_of(model, [n], picture(40, 32, n), [n], picture(32, 32, n + 9), [n]) for n in range(4)]
    pool = {"max_total_tokens": 320 if family == "gemma3" else 800, "num_reserved_decode_tokens": 0}
    with served(model, **pool, chunked_prefill_size=16, encoder_cache_size_mb=0) as client:
        results = client.run(*(submit_of(prompt, 60, samples=2) for prompt in prompts))
        assert client.status().stats.num_retractions_total
        assert len(client.runner.images.encoder.features) <= 2
    for prompt, events in zip(prompts, results, strict=True):
        assert tokens_of(events, 0) == tokens_of(events, 1)
        assert is_greedy_answer(model, prompt, tokens_of(events))


def test_lora(model, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText

    torch.manual_seed(0)
    adapted = {}
    for name, targets in {"text": ["q_proj", "down_proj"], "tower": ["q_proj", "qkv"]}.items():
        config = LoraConfig(target_modules=targets, init_lora_weights=False)
        adapted[name] = get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config)
        adapted[name].save_pretrained(tmp_path / name)
    prompt = asking_about(model, 1)
    with served(model, lora_paths=tuple(f"{name}={tmp_path / name}" for name in adapted)) as client:
        digests = client.loaded.adapters.values()
        answer, (refusal,) = client.run(
            *(replace(submit_of(prompt), adapter=each, hash_seed=each.encode()) for each in digests)
        )
    assert "has weights for the vision tower" in refusal.failure.message
    logits = reference_logits(
        model, prompt.followed_by(tokens_of(answer)), adapted["text"].merge_and_unload()
    )
    assert logits[len(prompt.tokens) - 1 : -1].argmax(-1).tolist() == tokens_of(answer)
    assert not is_greedy_answer(model, prompt, tokens_of(answer))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "algorithm"), [("qwen3_vl", "STANDALONE"), ("qwen3_5", "NEXTN")])
def test_speculation(vision_model, tiny_model, tmp_path, family, algorithm, device):
    """The draft model is the target without its images, so some drafts are accepted."""
    model = draft = vision_model(family)
    if algorithm == "NEXTN":
        with_head = with_mtp_head(tiny_model("qwen3_5_text"), "qwen3_5_text", tmp_path / "text").path
        head = {name: each for name, each in tensors_of(with_head).items() if name.startswith("mtp.")}
        model = draft = write_checkpoint(model, tmp_path / "model", tensors_of(model) | head)
    flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft}
    engine = LocalEngine(model, **flags, chunked_prefill_size=30, device=device, dtype="float32")
    prompts = [prompt_of(model, QUESTION), asking_about(model, 1)]
    assert all(map(is_greedy_answer, [model] * 2, prompts, engine.generate(prompts, 20)))
    assert engine.stats.spec_drafted_tokens_total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_deterministic_mode_gives_the_same_bits_alone_and_in_a_batch(vision_model, family, device):
    model = vision_model(family)
    submits = [submit_of(asking_about(model, seed), 4, scoring=Scoring(top=3)) for seed in range(3)]

    def logprobs(submits, chunk):
        flags = {"enable_deterministic_inference": True, "device": device, "chunked_prefill_size": chunk}
        with served(model, **flags) as client:
            return [event.logprobs for event in client.run(*submits)[-1]]

    assert logprobs(submits[-1:], 512) == logprobs(submits, 13)
