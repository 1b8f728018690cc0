"""Compares one engine's LoRA adapters with PEFT."""

import copy

import pytest
import torch

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.models.tiny_adapters import (
    ATTENTION,
    adapted_model,
    is_pefts_answer,
    lora_paths,
    peft_logits,
    write_adapter,
)
from support.models.tiny_models import random_prompts, reference_model, write_draft_of
from support.servers.processes import wait_until
from twostroke.common.errors import SetupError
from twostroke.common.page_hashes import chain_seed
from twostroke.common.protocol.engine import Sampling, Scoring, Submit, unpack_logprobs
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

TIGHT = {"max_total_tokens": 256, "num_reserved_decode_tokens": 0, "chunked_prefill_size": 24}
PROMPT = random_prompts(20)[0]


def submit(client, name, prompt, sampling, **more):
    digest = name and client.loaded.adapters[name]
    return Submit("", prompt, sampling, hash_seed=chain_seed(adapter=digest), adapter=digest, **more)


def logits_of(engine, names):
    """Returns the logits after `PROMPT` for each of these adapters, computed in one batch."""
    loaded, rows = engine.loaded, range(len(names))
    spans = [TokenSpan(row, 0, PROMPT, Sampling(1)) for row in rows]
    digests = {row: loaded.adapters[name] for row, name in enumerate(names) if name}
    pages = [PageUpdate(row, 0, [2 * row, 2 * row + 1]) for row in rows]
    loaded.runner.forward(SchedulerOutput(spans, pages, adapters=digests))
    return loaded.runner.logits


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def client(request, model, tiny_adapters):
    paths = lora_paths(tiny_adapters)
    with served(model, device=request.param, lora_paths=paths, max_running_requests=8, **TIGHT) as client:
        yield client


def test_a_batch_mixes_adapters_and_a_row_can_change_its_adapter(model, tiny_adapters):
    engine = LocalEngine(model, lora_paths=lora_paths(tiny_adapters))
    expected = {
        name: peft_logits(model, tiny_adapters.get(name), PROMPT)[-1] for name in (None, *tiny_adapters)
    }
    assert torch.pdist(torch.stack([*expected.values()])).min() > 1
    for names in (["plain", None, "uneven", "late", "plain"], [None, "late", "plain", None], [None]):
        for name, ours in zip(names, logits_of(engine, names), strict=True):
            torch.testing.assert_close(ours, expected[name], atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_bf16_logits_are_within_twice_the_error_of_peft(model, tiny_adapters):
    engine = LocalEngine(model, device="cuda", dtype="bfloat16", lora_paths=lora_paths(tiny_adapters))
    for adapter, ours in zip(tiny_adapters.values(), logits_of(engine, [*tiny_adapters]), strict=True):
        exact = peft_logits(model, adapter, PROMPT)[-1]
        with torch.no_grad():
            theirs = copy.deepcopy(adapted_model(model, adapter)).to("cuda", torch.bfloat16)
            rounded = theirs(torch.tensor([PROMPT]).cuda()).logits[0, -1]
        assert (ours.cpu() - exact).norm() <= 2 * (rounded.cpu() - exact).norm()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3", "all-linear"),
        ("qwen3_moe", ATTENTION),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("longcat_flash", ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_adapters_of_other_families_give_pefts_logits(tiny_model, tmp_path, family, targets):
    adapter = write_adapter(model := tiny_model(family), tmp_path, target_modules=targets)
    (ours,) = logits_of(LocalEngine(model, lora_paths=(adapter,)), [adapter])
    torch.testing.assert_close(ours, peft_logits(model, adapter, PROMPT)[-1], atol=1e-4, rtol=0)


def test_an_adapter_does_not_add_to_the_error_of_fp8_weights(model, tiny_adapters):
    names = [None, *tiny_adapters]
    ours = logits_of(LocalEngine(model, lora_paths=lora_paths(tiny_adapters), quantization="fp8"), names)
    exact = torch.stack([peft_logits(model, tiny_adapters.get(name), PROMPT)[-1] for name in names])
    errors = torch.cdist(ours, exact)
    assert errors.argmin(1).tolist() == [0, 1, 2, 3] and errors.diag().max() < 2 * errors[0, 0]


def test_a_worker_without_adapters_launches_nothing_for_them(model, monkeypatch):
    for name in ("group_by_adapter", "add_adapters"):
        monkeypatch.delattr(TorchKernels, name)
    assert is_pefts_answer(model, None, PROMPT, *LocalEngine(model).generate([PROMPT], 3))


def test_chunks_retractions_and_samples_keep_their_adapters(model, tiny_adapters, client):
    names, (prompt,) = [None, *tiny_adapters], random_prompts(37, seed=1)
    answers = client.run(*(submit(client, name, prompt, Sampling(30, samples=2)) for name in names))
    for name, events in zip(names, answers, strict=True):
        assert tokens_of(events) == tokens_of(events, 1)
        assert is_pefts_answer(model, tiny_adapters.get(name), prompt, tokens_of(events))
    assert client.status().stats.num_retractions_total


def test_prompt_logprobs_and_embeddings_use_the_adapter(model, tiny_adapters, client):
    scored, (embedded,), (of_the_base,), _ = client.run(
        submit(client, "uneven", PROMPT, Sampling(1, scoring=Scoring(prompt_from=1))),
        submit(client, "plain", PROMPT, Sampling(1), embed=True),
        submit(client, None, PROMPT, Sampling(1), embed=True),
        submit(client, "late", PROMPT, Sampling(3)),
    )
    expected = peft_logits(model, tiny_adapters["uneven"], PROMPT).log_softmax(1)[range(19), PROMPT[1:]]
    assert [unpack_logprobs(each).logprob for each in scored[0].prompt_logprobs] == pytest.approx(
        expected.tolist(), abs=1e-4
    )
    for event, adapter in ((embedded, tiny_adapters["plain"]), (of_the_base, None)):
        logits = reference_model(model).lm_head(torch.tensor(event.embedding))
        torch.testing.assert_close(logits, peft_logits(model, adapter, PROMPT)[-1], atol=1e-4, rtol=0)


def test_an_unknown_digest_fails_only_its_request(client):
    ((event,),) = client.run(Submit("", PROMPT, Sampling(1), adapter="abc"))
    assert event.failure.status == 400 and "no adapter with the digest 'abc'" in event.failure.message


@pytest.mark.parametrize("feature", ["draft", "pdmux"])
def test_adapters_work_with_speculation_and_with_pd_multiplexing(model, tiny_adapters, tmp_path, feature):
    settings = {"enable_pdmux": True, "cpu_threads": 2}
    if feature == "draft":
        draft = write_draft_of(model, tmp_path)
        settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    names, prompts = ["plain", "late", None], random_prompts(5, 60, 90)
    with served(model, lora_paths=lora_paths(tiny_adapters), chunked_prefill_size=24, **settings) as client:

        def has_answered_with_the_feature():
            """On a busy machine, speculation may back off before it has kept a token."""
            asked = list(zip(names, prompts, strict=True))
            answers = client.run(*(submit(client, *each, Sampling(40)) for each in asked))
            for (name, prompt), events in zip(asked, answers, strict=True):
                assert is_pefts_answer(model, tiny_adapters.get(name), prompt, tokens_of(events))
            return bool(client.status().stats.spec_accepted_tokens_total) == (feature == "draft")

        wait_until(has_answered_with_the_feature)


def test_an_adapter_for_a_module_that_the_checkpoint_names_otherwise_is_refused(tiny_model, tmp_path):
    """transformers saves Kimi Linear's dense MLP as `block_sparse_moe`, and PEFT calls it `mlp`."""
    model = tiny_model("kimi_linear")
    adapter = write_adapter(model, tmp_path, target_modules=r".*layers\.0\.mlp\.up_proj")
    with pytest.raises(SetupError, match="this checkpoint has another name for that module"):
        LocalEngine(model, lora_paths=lora_paths({"tuned": adapter}))
