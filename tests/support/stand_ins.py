"""A model without tensors. Each token depends on all that its pages hold, so a wrong page shows."""

from collections import deque

from twostroke.common.messages import EngineStats
from twostroke.engine.core import Engine
from twostroke.engine.pages import PagePool
from twostroke.engine.plan import LAST_SAMPLED
from twostroke.engine.scheduler import Limits, Scheduler

PAGE_SIZE = 4
VOCAB_SIZE = 50
BLOCKS = 3  # of one layer each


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
    """Runs a step only when its result is asked for, as late as a real device could.

    A step that marks its blocks takes a turn for each.
    """

    needs_polling = True

    def __init__(self, pages):
        self.memory = [[-7] * PAGE_SIZE for _ in range(pages)]
        self.plans = []
        self.paused = False
        self._queued = deque()
        self._blocks, self._ahead = 0, {}  # the pages as the blocks that are done have them
        self._tables, self._last_sampled = {}, {}

    def forward(self, plan):
        self.plans.append(plan)
        self._queued.append(plan)

    def sample(self, plan):
        assert plan is self._queued[0]

    def blocks_done(self):
        return self._blocks

    def page_at_block(self, page, block):
        return self._ahead.get(page, self.memory[page]) if block < self._blocks else self.memory[page]

    def result(self):
        if self.paused:
            return None
        if self._queued[0].marks_blocks and self._blocks < BLOCKS - 1:
            self._blocks += 1
            memory = [list(page) for page in self.memory]
            self._run(self._queued[0], memory, dict(self._last_sampled))
            self._ahead = dict(enumerate(memory))
            return None
        self._blocks = 0
        return self._run(self._queued.popleft(), self.memory, self._last_sampled)

    def _run(self, plan, memory, last_sampled):
        sampled = []
        for update in plan.page_updates:
            self._tables.setdefault(update.row, [])[update.first :] = update.pages
        for span in plan.spans:
            pages = [memory[page] for page in self._tables[span.row]]
            for position, token in enumerate(span.tokens, span.start):
                known = last_sampled[span.row] if token == LAST_SAMPLED else token
                pages[position // PAGE_SIZE][position % PAGE_SIZE] = known
            if span.sampling is not None:
                context = [token for page in pages for token in page][: span.start + len(span.tokens)]
                sampled.append(next_token(context))
                last_sampled[span.row] = sampled[-1]
        return sampled


def stand_in_engine(pages=64, clock=lambda: 0.0, **limits):
    limits = {"max_running": 8, "chunk_tokens": 16, "growth_tokens": 0} | limits
    limits = Limits(page_size=PAGE_SIZE, context_length=pages * PAGE_SIZE, **limits)
    return Engine(Scheduler(limits, PagePool(pages), EngineStats()), StandInLane(pages), clock)
