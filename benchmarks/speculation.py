"""Measures the cost and the acceptance rate of speculative decoding, on one engine without HTTP.

`cost` compares a step that verifies four draft tokens with a plain decode step, at batch 1 with random
weights. It is meant for a GPU. `acceptance` counts the draft tokens that a real model accepts from the n-gram
drafter and from a draft model, and also runs on the CPU.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.loader import load
from twostroke.engine.request import Request
from twostroke.engine.speculation.auto_disable import AutoDisable
from twostroke.engine.speculation.ngram import NgramDrafter
from twostroke.engine.speculation.speculator import Drafter

from .shapes import SHAPES

COST_TARGET = 1.25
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


class _NeverDisable(AutoDisable):
    def allows(self, batch_size: int) -> bool:
        return True


class _WrongDrafter(NgramDrafter):
    """Drafts tokens that will be rejected, so every step verifies a full draft and yields one token."""

    def may_draft(self, request: Request, count: int) -> bool:
        return True

    def draft(self, request: Request, count: int) -> list[int]:
        request.speculation.misses = 0
        return list(range(1, count + 1))


class _Worker:
    """An engine that never pauses speculation, and can run with any drafter or with none."""

    def __init__(self, folder: Path, **settings: Any) -> None:
        self.loaded = load.load_rank(EngineSettings(**settings), Ranks(), folder, lambda _: None)
        self._engine = load.start_engine(self.loaded, Ranks(), lambda: None)
        self.scheduler = self._engine.scheduler
        assert self.scheduler.speculator is not None
        self.speculator = self.scheduler.speculator
        self.speculator.auto_disable = _NeverDisable()

    def run(self, requests: list[Request], drafter: Drafter | None) -> float:
        """Returns the seconds from the first token to the last."""
        scheduler, first_at, made_progress = self.scheduler, None, True
        scheduler.speculator = self.speculator if drafter else None
        self.speculator.drafter = drafter or self.speculator.drafter
        for request in requests:
            scheduler.add(request)
        while not scheduler.idle:
            if (
                not (made_progress := self._engine.advance(may_schedule=made_progress))
                and not self._engine.executor.needs_polling
            ):
                time.sleep(0.001)
            first_at = first_at or (time.perf_counter() if scheduler.outbox else None)
            scheduler.outbox.clear()
        return time.perf_counter() - (first_at or 0)


def measure_cost(arguments: argparse.Namespace, folder: Path) -> None:
    path, tokens = arguments.model or str(SHAPES["8B"].write(folder)), arguments.tokens or 256
    worker = _Worker(folder, model_path=path, load_format="dummy", speculative_algorithm="NGRAM")
    vocabulary = range(worker.loaded.source.config.vocab_size)

    def step_s(context: int, drafter: Drafter | None) -> float:
        requests = [
            Request("", random.choices(vocabulary, k=context), Sampling(tokens + 1)) for _ in range(3)
        ]
        return statistics.median(worker.run([request], drafter) for request in requests) / tokens

    print(f"{worker.loaded.kv.device}, batch 1; the target is a ratio of at most {COST_TARGET}\n")
    print("| Context | Plain decode step | Verifying four draft tokens | Ratio |\n|---|---|---|---|")
    for context in arguments.contexts:
        plain_s, verify_s = step_s(context, None), step_s(context, _WrongDrafter())
        times = f"{plain_s * 1e3:.2f} ms | {verify_s * 1e3:.2f} ms"
        print(f"| {context:,} | {times} | {verify_s / plain_s:.2f} |")
    if worker.scheduler.stats.spec_accepted_tokens_total:
        print("\nSome draft tokens were accepted, so these ratios are too low.")


def measure_acceptance(arguments: argparse.Namespace, folder: Path) -> None:
    model = arguments.model or "HuggingFaceTB/SmolLM2-360M-Instruct"
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": arguments.draft}
    worker = _Worker(folder, model_path=model, dtype="float32", max_total_tokens=4096, **drafting)
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    stats, stops = worker.scheduler.stats, frozenset(worker.loaded.source.eos_token_ids)
    drafters = {"N-gram": NgramDrafter(), "Draft model": worker.speculator.drafter}

    def answers(texts: list[str], temperature: float, drafter: Drafter | None) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        sampling = Sampling(arguments.tokens or 64, temperature, stop_token_ids=stops)
        worker.run(requests := [Request("", prompt, sampling) for prompt in prompts], drafter)
        return [request.tokens[request.prompt_length :] for request in requests]

    print("| Task | Temperature | Drafter | Tokens | Drafted | Accepted | Tokens per step | Same answers |")
    print("|---" * 8 + "|")
    for task, texts in TASKS.items():
        for temperature in (0.0, 0.7):
            plain = answers(texts, temperature, None)
            for name, drafter in drafters.items():
                stats.spec_drafted_tokens_total = stats.spec_accepted_tokens_total = 0
                found = answers(texts, temperature, drafter)
                tokens, accepted = sum(map(len, found)), stats.spec_accepted_tokens_total
                drafted, same = stats.spec_drafted_tokens_total, "yes" if found == plain else "NO"
                rate, per_step = accepted / (drafted or 1), tokens / (tokens - accepted)
                figures = f"{tokens} | {drafted} | {rate:.0%} | {per_step:.2f}"
                print(f"| {task} | {temperature} | {name} | {figures} | {same} |", flush=True)


def main() -> None:
    measures = {"cost": measure_cost, "acceptance": measure_acceptance}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument(
        "--model", help="default: the 8B shape for cost, SmolLM2-360M-Instruct for acceptance"
    )
    parser.add_argument(
        "--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft model, for acceptance"
    )
    parser.add_argument(
        "--tokens", type=int, help="tokens per answer; default: 256 for cost, 64 for acceptance"
    )
    parser.add_argument(
        "--contexts", type=int, nargs="+", default=[1024, 8192, 32_000], help="context lengths, for cost"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.measure](arguments, Path(folder))


if __name__ == "__main__":
    main()
