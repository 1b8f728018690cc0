"""Measures the cost and the acceptance rate of speculative decoding, on one engine without HTTP.

`cost` is meant for a GPU. It loads a shape once, with random weights and its EAGLE-3 or MTP head, and reports
a round's time in plain steps, the tokens per second at a simulated acceptance, and the throughput when no
draft is accepted. `acceptance` counts the draft tokens that a real model accepts from the n-gram drafter and
from a draft model, and also runs on the CPU.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoTokenizer

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.loader import load
from twostroke.engine.request import Request
from twostroke.engine.runner.cuda_graphs import graph_shapes
from twostroke.engine.runner.model_runner import ModelRunner
from twostroke.engine.speculation.acceptance import Acceptance
from twostroke.engine.speculation.draft_lengths import DraftLengths

from .speed.models import Model

COST_TARGETS = {1: 1.3, 32: 1.5}  # by batch size, for a round with three draft tokens
_NOTE = (
    "The library on Mill Street opens at nine on weekdays and at ten on Saturdays. Members may borrow eight "
    "books for three weeks, and may renew each book twice unless another member has asked for it."
)
_CODE = (
    "def total(prices, tax):\n    result = 0\n    for price in prices:\n        result += price * (1 + tax)\n"
)
TASKS = {
    "Writing": [
        "Explain why the sky is blue.",
        "Write a short story about a lighthouse keeper.",
        "Write a Python function that checks whether a number is prime.",
    ],
    "Editing": [
        f"Repeat this text, but change Mill Street to High Street:\n{_NOTE}",
        f"Summarise this text:\n{_NOTE}",
        f"Add type annotations to this function:\n{_CODE}    return result",
    ],
}


class _Step(NamedTuple):
    """The end of a step in which every request of the batch decoded."""

    time_s: float
    num_tokens: int  # that it produced


class _Worker:
    """An engine that the calling thread steps."""

    def __init__(self, loaded: load.LoadedRank) -> None:
        self.loaded = loaded
        self._engine = load.start_engine(loaded, Ranks(), lambda: None)
        self.scheduler = self._engine.scheduler

    @classmethod
    def start(cls, folder: Path, **settings: Any) -> "_Worker":
        return cls(load.load_rank(EngineSettings(**settings), Ranks(), folder, lambda _: None))

    def without_speculation(self) -> "_Worker":
        """Returns an engine on the same weights that runs as if it had no speculative flag.

        It overwrites this engine's KV pool, so it must finish before this engine gets its first request.
        """
        loaded, runner, limits = self.loaded, self.loaded.runner, self.loaded.limits
        layout = limits.kv_specs[0].rank_layout(loaded.place)
        row_pages = layout.pages_for(limits.context_length)
        plain = ModelRunner(runner._model, runner.kernels, runner._kv, layout, runner.max_running, row_pages)
        if loaded.kv.is_cuda:
            shapes = graph_shapes(runner.kernels, runner.max_running, max_tokens=0)
            plain.capture_graphs([shape for shape in shapes if not shape.has_prefill])
        return _Worker(replace(loaded, runner=plain, limits=replace(limits, draft_tokens=0)))

    def reset_draft_lengths(self, is_adaptive: bool) -> None:
        assert self.scheduler.speculator is not None
        self.scheduler.speculator.lengths = DraftLengths(self.loaded.limits.draft_tokens, is_adaptive)

    def run(self, requests: list[Request]) -> list[_Step]:
        """Runs the requests, and returns the steps from the end of the last prefill to the first's end."""
        scheduler, steps, made_progress = self.scheduler, [], True
        for request in requests:
            scheduler.add(request)
        while not scheduler.idle:
            made_progress = self._engine.advance(may_schedule=made_progress)
            if not (made_progress or self._engine.executor.needs_polling):
                time.sleep(0.001)
            if scheduler.outbox:
                if len({request for request, _ in scheduler.outbox}) == len(requests):
                    steps.append(_Step(time.perf_counter(), len(scheduler.outbox)))
                scheduler.outbox.clear()
        return steps


def _step_ms(steps: list[_Step]) -> float:
    return 1e3 * statistics.median(after.time_s - before.time_s for before, after in pairwise(steps))


def _tokens_per_s(steps: list[_Step]) -> float:
    return sum(step.num_tokens for step in steps[1:]) / (steps[-1].time_s - steps[0].time_s)


def measure_cost(arguments: argparse.Namespace, folder: Path) -> None:
    model, tokens, started_at = Model.from_arguments(arguments), arguments.tokens, time.perf_counter()
    settings = model.engine_settings | model.write_draft_head(folder / "head")
    if arguments.ngram:
        settings = model.engine_settings | {"speculative_algorithm": "NGRAM"}
    chance = torch.zeros(1, device=load.choose_device(EngineSettings(model_path=""), 0))

    def match_by_chance(_: Acceptance, drafts: Tensor, sampled: Tensor) -> Tensor:
        return torch.rand(drafts.shape, device=drafts.device) < chance

    # A random head guesses nothing, so chance replaces the comparison. No flag of a server can do this.
    with mock.patch.object(Acceptance, "matches", match_by_chance):
        worker = _Worker.start(
            folder,
            model_path=str(model.write(folder / "model")),
            max_running_requests=max(arguments.batch_sizes),
            context_length=arguments.context + tokens,
            speculative_num_steps=arguments.draft_tokens,
            **settings,
        )
        print(f"{model.shape}, {model.weight_format}, {settings['speculative_algorithm']}, {chance.device}")
        print(f"The engine started in {time.perf_counter() - started_at:.0f} s.", flush=True)
        _report_cost(arguments, worker, chance, tokens)


def _report_cost(arguments: argparse.Namespace, worker: _Worker, chance: Tensor, tokens: int) -> None:
    rng, vocabulary = random.Random(0), range(worker.loaded.source.config.vocab_size)
    prompts = [rng.choices(vocabulary, k=arguments.context) for _ in range(max(arguments.batch_sizes))]
    sampling = Sampling(tokens, arguments.temperature, top_p=arguments.top_p)

    def run(engine: _Worker, batch_size: int) -> list[_Step]:
        return engine.run([Request("", prompt.copy(), sampling) for prompt in prompts[:batch_size]])

    def speculate(batch_size: int, acceptance: float, is_adaptive: bool) -> list[_Step]:
        chance.fill_(acceptance)
        worker.reset_draft_lengths(is_adaptive)
        return run(worker, batch_size)

    baseline = worker.without_speculation()
    plain = {size: run(baseline, size) for size in arguments.batch_sizes}
    print(
        f"Prompts have {arguments.context:,} tokens, and a round drafts {arguments.draft_tokens}.\n"
        f"Acceptance is SIMULATED: a draft token has a chance of {arguments.acceptance} if those before it "
        "were accepted.\n\n"
        "| Batch | Plain step | Round | Round in plain steps | Target | Tokens a round | Plain tokens/s "
        "| Simulated tokens/s | Tokens/s if none is accepted |\n" + "|---" * 9 + "|"
    )
    for size, steps in plain.items():
        rounds = speculate(size, arguments.acceptance, is_adaptive=False)
        accepting = _tokens_per_s(speculate(size, arguments.acceptance, is_adaptive=True))
        rejecting, plain_rate = _tokens_per_s(speculate(size, 0, is_adaptive=True)), _tokens_per_s(steps)
        print(
            f"| {size} | {_step_ms(steps):.2f} ms | {_step_ms(rounds):.2f} ms "
            f"| {_step_ms(rounds) / _step_ms(steps):.2f} | {COST_TARGETS.get(size, '')} "
            f"| {statistics.mean(step.num_tokens for step in rounds[1:]) / size:.2f} | {plain_rate:,.0f} "
            f"| {accepting:,.0f} | {rejecting:,.0f} ({rejecting / plain_rate - 1:+.1%}) |",
            flush=True,
        )


def measure_acceptance(arguments: argparse.Namespace, folder: Path) -> None:
    settings = {"model_path": arguments.model, "dtype": "float32", "max_total_tokens": 4096}
    settings |= {"disable_adaptive_speculation": True}
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": arguments.draft}
    workers = {
        "N-gram": _Worker.start(folder, speculative_algorithm="NGRAM", **settings),
        "Draft model": _Worker.start(folder, **drafting, **settings),
    }
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)

    def answers(worker: _Worker, task: str, temperature: float) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in TASKS[task]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        stops = frozenset(worker.loaded.source.eos_token_ids)
        sampling = Sampling(arguments.tokens, temperature, stop_token_ids=stops)
        worker.run(requests := [Request("", prompt, sampling) for prompt in prompts])
        return [request.tokens[request.prompt_length :] for request in requests]

    baseline = workers["N-gram"].without_speculation()
    plain = {(task, heat): answers(baseline, task, heat) for task in TASKS for heat in (0.0, 0.7)}
    print("| Task | Temperature | Drafter | Tokens | Drafted | Accepted | Tokens per step | Same answers |")
    print("|---" * 8 + "|")
    for (task, temperature), expected in plain.items():
        for name, worker in workers.items():
            stats = worker.scheduler.stats
            stats.spec_drafted_tokens_total = stats.spec_accepted_tokens_total = 0
            found = answers(worker, task, temperature)
            tokens, accepted = sum(map(len, found)), stats.spec_accepted_tokens_total
            drafted, same = stats.spec_drafted_tokens_total, "yes" if found == expected else "NO"
            rate, per_step = accepted / (drafted or 1), tokens / (tokens - accepted)
            figures = f"{tokens} | {drafted} | {rate:.0%} | {per_step:.2f}"
            print(f"| {task} | {temperature} | {name} | {figures} | {same} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    cost, acceptance = measures.add_parser("cost"), measures.add_parser("acceptance")
    cost.set_defaults(measure=measure_cost)
    Model.add_arguments(cost)
    cost.add_argument("--ngram", action="store_true", help="draft with n-grams instead of the shape's head")
    cost.add_argument("--draft-tokens", type=int, default=3)
    cost.add_argument("--acceptance", type=float, default=0.8, help="the simulated chance for each token")
    cost.add_argument("--batch-sizes", type=int, nargs="+", default=list(COST_TARGETS))
    cost.add_argument("--context", type=int, default=1024, help="the tokens of each prompt")
    cost.add_argument("--tokens", type=int, default=200, help="the tokens of each answer")
    cost.add_argument("--temperature", type=float, default=0.0)
    cost.add_argument("--top-p", type=float, default=1.0)
    acceptance.set_defaults(measure=measure_acceptance)
    acceptance.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    acceptance.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    acceptance.add_argument("--tokens", type=int, default=64, help="the most tokens of each answer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
