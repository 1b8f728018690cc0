"""A running engine's drafts are those of the head's plain reference, whatever was accepted before them."""

import random

import pytest
import torch
from llguidance import LLMatcher

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.models.draft_heads import Eagle3Reference, reference_draft_logits, with_mtp_head
from support.models.tiny_models import random_prompts, write_model
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.engine.kernels.reference.backend import sample
from twostroke.engine.request import Request, sampling_of
from twostroke.engine.sampling.seeding import draw_table, pack_draw

LETTERS = LLMatcher.grammar_from_regex("[a-z]{99}")
SETTINGS = {"max_running_requests": 4, "chunked_prefill_size": 20, "disable_adaptive_speculation": True}


def record_and_replace_drafts(patch, runner, answers):
    """Returns a list that collects each draft, which is then replaced by a random part of the right answer.

    `answers` has each sample's tokens, by its seed. A random head would never be accepted.
    """
    drafter, state, recorded, rng = runner.speculation.drafter, runner.row_state, [], random.Random(0)

    def draft(plan, drafts, real=drafter.draft):
        real(plan, drafts)
        for span, slack in drafts:
            last, length = span.start - slack + int(state.num_kept[span.row]), span.draft_length
            recorded.append((span.sampling, last, state.drafts[:length, span.row].tolist()))
            right = answers[span.sampling.seed][last + 1 :][: rng.randint(0, length)]
            state.drafts[: len(right), span.row] = torch.tensor(right)

    patch.setattr(drafter, "draft", draft)
    return recorded


def make_masks_late(patch, engine):
    """Makes the grammar masks of a few positions late, and no others. Each is then sampled a second time."""
    engine.executor.forward_done = lambda: False
    real, seen = Request.processor_inputs, set()

    def processor_inputs(request, draft):
        position = request.serial, len(request.tokens)
        is_late = len(request.tokens) in (3, 6, 7, 32) and position not in seen
        seen.add(position)
        return [] if is_late else real(request, draft)

    patch.setattr(Request, "processor_inputs", processor_inputs)


def reference_draft(head, tokens, sampling, draft):
    """Returns what the reference samples at each position of `draft`, given the draft's earlier tokens."""
    logits = reference_draft_logits(head, tokens + draft[:-1], len(tokens) - 1)[len(tokens) - 2 :]
    draws = draw_table([pack_draw(0, sampling, len(tokens) + n, n) for n in range(len(draft))])
    return sample(logits, torch.from_numpy(draws), torch.zeros(1, dtype=torch.int32), True, False).tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["EAGLE-3", "MTP beside recurrent layers"])
def test_drafts_and_answers_through_chunks_forks_late_masks_and_the_prefix_cache(
    tiny_model, tmp_path, monkeypatch, kind, device
):
    if kind == "EAGLE-3":
        target = write_model(tmp_path / "target", "qwen3", num_hidden_layers=3)
        head = Eagle3Reference(target).write_specforge(tmp_path / "head")
    else:
        head = with_mtp_head(target := tiny_model("qwen3_5_text"), "qwen3_5_text", tmp_path)
    whole_pages, short = random_prompts(32, 3)
    first = [
        Submit("", whole_pages, Sampling(18, 1.0, top_k=20, seed=1, samples=2, grammar=LETTERS)),
        Submit("", short, Sampling(10, seed=2, presence_penalty=0.5, grammar=LETTERS)),
    ]
    with served(target) as plain:
        expected = plain.run(*first)
        second = Submit("", whole_pages + tokens_of(expected[0]), Sampling(6, seed=3))
        expected += plain.run(second)
    answers = {
        sampling_of(submit.sampling, n).seed: submit.prompt + tokens_of(events, n)
        for submit, events in zip([*first, second], expected, strict=True)
        for n in range(submit.sampling.samples)
    }
    settings = head.settings | SETTINGS
    with served(settings.pop("model_path"), device=device, **settings) as client:
        recorded = record_and_replace_drafts(monkeypatch, client.runner, answers)
        make_masks_late(monkeypatch, client.engine)
        found = client.run(*first) + client.run(second)
        assert client.status().stats.spec_accepted_tokens_total > 10
    for events, wanted in zip(found, expected, strict=True):
        assert [tokens_of(events, n) for n in range(2)] == [tokens_of(wanted, n) for n in range(2)]
    assert found[2][0].cached_tokens == (48 if kind == "EAGLE-3" else 0)
    first_drafts = {sampling.seed: last for sampling, last, _ in reversed(recorded)}
    assert sorted(first_drafts.values()) == [3, 32, 32, 50]
    for sampling, last, draft in recorded:
        assert draft == reference_draft(head, answers[sampling.seed][: last + 1], sampling, draft)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_int8_copy_of_an_lm_head_gives_nearly_its_logits(tmp_path, is_tied):
    lm_head = LocalEngine(
        write_model(tmp_path, "qwen3", tie_word_embeddings=is_tied)
    ).loaded.runner._model.lm_head
    hidden = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    exact = lm_head.forward(hidden)
    assert 0 < (lm_head.in_int8()(hidden) - exact).norm() / exact.norm() < 0.02
