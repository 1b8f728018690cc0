"""A stand-in for an MTP or EAGLE-3 head, whose KV at a position depends on the token after it.

The head's part of each page is in `StandInExecutor.head_memory`. Wrong KV there would only lower the
acceptance, so the head checks every earlier position in each step.
"""

from dataclasses import replace
from itertools import accumulate

from msgspec import structs

from twostroke.deploy.simulator.model import LAYOUT, PAGE_SIZE
from twostroke.deploy.simulator.worker import WorkerSpec
from twostroke.engine.kv_cache.specs import KvCacheSpecs
from twostroke.engine.scheduler.output import Speculation, TokenSpan

from .model import drafted_token, next_state
from .oracle import Violation

# The head has more KV heads than the model, so that ranks divide the two differently.
_LAYOUT = structs.replace(LAYOUT, draft_head=structs.replace(LAYOUT.shapes[0], heads=4))
_STATE_BYTES = 64  # A hidden state is the tokens up to its position, padded to this size.
_PADDING = b"\xff"


def with_draft_head(workers: list[WorkerSpec]) -> list[WorkerSpec]:
    """Gives every worker the head. Their draft lengths still differ."""
    specs = KvCacheSpecs(replace(spec, layout=_LAYOUT) for spec in workers[0].config.kv_specs)
    head = {"kv_specs": specs, "draft_state_bytes": _STATE_BYTES}
    return [
        replace(each, config=replace(each.config, draft_tokens=each.config.draft_tokens or 3, **head))
        for each in workers
    ]


class StandInHead:
    """Keeps the head's KV and hidden states as `HeadDrafter` does, from what the scheduler's plan says."""

    planner = None

    def __init__(self, executor) -> None:
        self._executor = executor
        self._plan = Speculation(0)
        self._latest: dict[int, tuple[int, list[int]]] = {}  # each row's latest span's start, and its context

    def prepare(self, plan: Speculation) -> None:
        self._plan = plan
        for row, state in plan.restored_states:
            self._latest[row] = len(context := list(state.rstrip(_PADDING))) - 1, context

    def draft(self, plan: Speculation, span: TokenSpan, length: int, last_accepted: int | None) -> list[int]:
        tokens = [*self._state_before(span), *span.tokens]
        for _ in range(length):
            tokens.append(drafted_token(tokens, span.sampling.seed))
        return tokens[-length:]

    def observe(self, index: int, span: TokenSpan, context: list[int]) -> None:
        """Writes the head's KV for the step's span at `index`, and checks its KV before that span."""
        next_token, first = self._plan.next_tokens[index], span.start
        if next_token is None:
            tokens, first = [*self._state_before(span), *span.tokens], first - 1
        else:
            tokens = [*context, next_token]
        for position, value in enumerate(_head_kv(tokens)[first:], first):
            self._executor.head_page(span.row, position)[position % PAGE_SIZE] = value
        for position, value in enumerate(_head_kv(context)[: span.start]):
            if self._executor.head_page(span.row, position)[position % PAGE_SIZE] != value:
                raise Violation(f"wrong pages: the draft head's KV is wrong at token {position} of {context}")
        self._latest[span.row] = span.start, context

    def returned_states(self) -> dict[int, bytes]:
        rows = self._plan.returned_states
        return {row: bytes(self._latest[row][1]).ljust(_STATE_BYTES, _PADDING) for row in rows}

    def _state_before(self, span: TokenSpan) -> list[int]:
        """Returns the hidden state at the position before the span, which only the latest span has left."""
        start, context = self._latest.get(span.row, (0, []))
        if not start < span.start <= len(context):
            raise Violation(f"wrong pages: the draft head has no hidden state for {span}")
        return context[: span.start]


def _head_kv(tokens: list[int]) -> list[int]:
    """Returns the head's KV at each position but the last: a hash of the tokens up to the next one."""
    return list(accumulate(tokens, lambda state, token: next_state(state, [token]), initial=0))[2:]
