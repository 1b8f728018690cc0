"""A model without tensors. Each token depends on all that its pages hold, so a wrong page shows."""

from collections import deque

from twostroke.common.messages import EngineStats
from twostroke.engine.core import Engine
from twostroke.engine.pages import PagePool
from twostroke.engine.plan import LAST_SAMPLED
from twostroke.engine.scheduler import Limits, Scheduler

PAGE_SIZE = 4
VOCAB_SIZE = 50


def next_token(context):
    return hash(tuple(context)) % VOCAB_SIZE


def expected_tokens(prompt, sampling):
    tokens = list(prompt)
    for _ in range(sampling.max_new_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


class StandInLane:
    """Runs a step only when its result is asked for, as late as a real device could."""

    needs_polling = True

    def __init__(self, pages):
        self.memory = [[-7] * PAGE_SIZE for _ in range(pages)]
        self.plans = []
        self.paused = False
        self._queued = deque()
        self._tables, self._last_sampled = {}, {}

    def forward(self, plan):
        self.plans.append(plan)
        self._queued.append(plan)

    def sample(self, plan):
        assert plan is self._queued[0]

    def result(self):
        if self.paused:
            return None
        plan, sampled = self._queued.popleft(), []
        for update in plan.page_updates:
            self._tables.setdefault(update.row, [])[update.first :] = update.pages
        for span in plan.spans:
            pages = [self.memory[page] for page in self._tables[span.row]]
            for position, token in enumerate(span.tokens, span.start):
                known = self._last_sampled[span.row] if token == LAST_SAMPLED else token
                pages[position // PAGE_SIZE][position % PAGE_SIZE] = known
            if span.sampling is not None:
                context = [token for page in pages for token in page][: span.start + len(span.tokens)]
                sampled.append(next_token(context))
                self._last_sampled[span.row] = sampled[-1]
        return sampled


def stand_in_engine(pages=64, clock=lambda: 0.0, **limits):
    limits = {"max_running": 8, "chunk_tokens": 16, "growth_tokens": 0} | limits
    limits = Limits(page_size=PAGE_SIZE, context_length=pages * PAGE_SIZE, **limits)
    return Engine(Scheduler(limits, PagePool(pages), EngineStats()), StandInLane(pages), clock)
