"""Stand-ins for the drafters of `engine/speculation/`, which a `StandInExecutor` calls before a step."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import VOCAB_SIZE
from twostroke.engine.scheduler.output import SchedulerOutput, Speculation, TokenSpan
from twostroke.engine.speculation.draft_model_planner import DraftModelPlanner
from twostroke.engine.speculation.ngram import NgramPlanner
from twostroke.engine.speculation.speculator import Speculator

from .executor import StandInExecutor
from .model import drafted_token
from .oracle import Violation


class StandInDraftModel:
    """A draft model that reads its context from a KV pool of its own, as `DraftModelPlanner` fills it."""

    def __init__(self, config, pages: int, draw: Callable[[Sequence[int], int], int] = drafted_token) -> None:
        self.planner = DraftModelPlanner(config, pages, VOCAB_SIZE)
        self.prefill_sizes: list[int] = []
        self._model = StandInExecutor(pages, config.kv_specs.paged)
        self._draw = draw
        self._contexts: dict[int, list[int]] = {}  # from which each row's latest draft started

    def prepare(self, plan: Speculation) -> None:
        self._model.run_now(SchedulerOutput(plan.draft_model_prefill or [], plan.draft_model_pages))
        if plan.draft_model_prefill:
            self.prefill_sizes.append(sum(len(span.tokens) for span in plan.draft_model_prefill))

    def draft(self, plan: Speculation, span: TokenSpan, length: int, last_accepted: int | None) -> list[int]:
        """`span` has the request's last token at its true position."""
        row, previous = plan.draft_model_rows[span.row]
        tokens = [previous if last_accepted is None else last_accepted, *span.tokens]
        for index in range(length):
            context = self._model.context_after(TokenSpan(row, span.start + index - 1, tokens[-2:], None))
            tokens.append(self._draw(context, span.sampling.seed))
            if not index:
                self._contexts[span.row] = context
        return tokens[2:]

    def observe(self, index: int, span: TokenSpan, context: list[int]) -> None:
        check_context(self._contexts.pop(span.row, None), span, context)


class StandInLookup:
    """A drafter that keeps each row's tokens as the n-gram drafter does, and drafts with `propose`."""

    def __init__(self, propose: Callable[[list[int], Sampling, int], list[int]] | None = None) -> None:
        self.planner = NgramPlanner()
        self.propose = propose or propose_drafted_tokens
        self._histories: dict[int, dict[int, int]] = defaultdict(dict)
        self._contexts: dict[int, list[int]] = {}

    def prepare(self, plan: Speculation) -> None:
        for row, tokens in plan.histories:
            self._histories[row].update(enumerate(tokens))

    def draft(self, plan: Speculation, span: TokenSpan, length: int, last_accepted: int | None) -> list[int]:
        context = [*map(self._histories[span.row].get, range(span.start)), *span.tokens]
        self._contexts[span.row] = context
        return self.propose(context, span.sampling, length)

    def observe(self, index: int, span: TokenSpan, context: list[int]) -> None:
        check_context(self._contexts.pop(span.row, None), span, context)
        self._histories[span.row].update(enumerate(span.tokens, span.start))


def check_context(drafted_from: list[int] | None, span: TokenSpan, context: list[int]) -> None:
    """A drafter with a wrong context would only lower the acceptance, which no token shows."""
    if drafted_from is not None and drafted_from != context[: span.start + 1]:
        raise Violation(f"wrong pages: the drafter read {drafted_from}, and the model {context}")


def propose_drafted_tokens(context: list[int], sampling: Sampling, length: int) -> list[int]:
    tokens = context.copy()
    for _ in range(length):
        tokens.append(drafted_token(tokens, sampling.seed))
    return tokens[len(context) :]


def add_drafter(scheduler, executors: Sequence[StandInExecutor], drafter, clock: Callable[[], float]) -> None:
    """Turns on speculative decoding for a scheduler whose `draft_tokens` is set."""
    scheduler.speculator = Speculator(scheduler.config, drafter.planner, scheduler.stats, clock)
    for executor in executors:
        executor.drafter = drafter
