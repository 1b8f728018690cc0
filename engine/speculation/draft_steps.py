"""The passes of one step of the draft model. Each takes its tokens from the one before, on the device."""

from collections.abc import Iterator

from ..scheduler.output import LAST_SAMPLED, Plan, Span


def passes_of(plan: Plan) -> Iterator[Plan]:
    yield Plan(plan.spans, plan.page_updates)
    drafting = [span for span in plan.spans if span.sampling is not None]
    for n in range(plan.draft_tokens - 1 if drafting else 0):
        yield Plan([Span(s.row, s.start + len(s.tokens) + n, [LAST_SAMPLED], s.sampling) for s in drafting])
