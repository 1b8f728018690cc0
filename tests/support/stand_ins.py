"""A model without tensors. Each token depends on all that its pages hold, so a wrong page shows."""

from collections import defaultdict, deque

from twostroke.common.messages import EngineStats, Logprobs, Scoring
from twostroke.engine.core import Engine
from twostroke.engine.limits import Limits
from twostroke.engine.pages import PagePool
from twostroke.engine.plan import LAST_SAMPLED, Detail, Outcome
from twostroke.engine.request import sampling_of
from twostroke.engine.scheduler import Scheduler

PAGE_SIZE = 4
VOCAB_SIZE = 50
BLOCKS = 3  # of one layer each


def next_token(context, seed=0, mask=None):
    start = hash((*context, seed) if seed else tuple(context))
    while mask and not int.from_bytes(mask, "little") >> start % VOCAB_SIZE & 1:
        start += 1
    return start % VOCAB_SIZE


def logprobs_of(context, token):
    return Logprobs(-(hash((*context, token)) % 1000) / 8, [], [], [])


def mask_after(output):
    """The stand-in grammar allows a third of the tokens, by the sum and the number of those before."""
    allowed = range((sum(output) + len(output)) % 3, VOCAB_SIZE, 3)
    return sum(1 << token for token in allowed).to_bytes(8, "little")


def expected_tokens(prompt, sampling, sample=0):
    output, seed = [], sampling_of(sampling, sample).seed
    for _ in range(sampling.max_new_tokens):
        output.append(next_token([*prompt, *output], seed, mask_after(output) if sampling.grammar else None))
        if output[-1] in sampling.stop_token_ids:
            break
    return output


def check_events(events, prompt, sampling, cancelled=()):
    """All of one request's. A sample may stop early only if it was cancelled, or the request failed."""
    failed = bool(events and events[-1].failure)
    events = events[: len(events) - failed]
    for sample in range(sampling.samples):
        own, expected = [e for e in events if e.sample == sample], expected_tokens(prompt, sampling, sample)
        assert [(e.position, e.token) for e in own] == list(enumerate(expected))[: len(own)]
        assert len(own) == len(expected) or failed or sample in cancelled
        for event in own:
            assert bool(event.finish) == (event.position == len(expected) - 1)
            context = [*prompt, *expected[: event.position]]
            assert event.logprobs == (sampling.scoring and logprobs_of(context, event.token))
    first = sampling.scoring and sampling.scoring.prompt_from
    scores = first and [logprobs_of(prompt[:n], prompt[n]) for n in range(first, len(prompt))]
    assert [e.prompt_logprobs for e in events] == [scores, *[None] * len(events)][: len(events)]


def random_wishes(rng, prompt):
    """Fields of a `Sampling`, for a seeded test."""
    wishes = {
        "samples": rng.choice([2, 3, 4, 9]),
        "scoring": Scoring(prompt_from=rng.choice([None, rng.randint(1, len(prompt))])),
        "grammar": "stand-in",
        "presence_penalty": 1.0,
    }
    return {name: value for name, value in wishes.items() if rng.random() < 0.3}


class StandInConstraint:
    """Each mask is ready only when the test calls the job that it left in `jobs`."""

    def __init__(self, jobs, compile=True):
        self.mask, self._jobs, self._output = None, jobs, []
        if compile:
            jobs.append(self._finish)

    def advance(self, token):
        assert self._finish not in self._jobs
        self.mask = None
        self._output.append(token)
        self._jobs.append(self._finish)

    def fork(self, sample):
        assert not self._output
        return StandInConstraint(self._jobs, compile=False)

    def _finish(self):
        self.mask = mask_after(self._output)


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
        self._choices, self._told = [], {}

    def forward(self, plan, watched):
        self.plans.append(plan)
        self._queued.append(plan)

    def forward_done(self):
        return not self.paused

    def sample(self, plan, choices):
        assert plan is self._queued[0]
        self._choices = {choice.row: choice for choice in choices}
        for choice in choices:
            self._told[choice.row] = (choice.prompt or self._told[choice.row]) + choice.new_output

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
        sampled, contexts, details = [], [], defaultdict(Detail)
        for update in plan.page_updates:
            self._tables.setdefault(update.row, [])[update.first :] = update.pages
        for source, target in plan.page_copies:
            memory[target][:] = memory[source]
        for span in plan.spans:
            pages = [memory[page] for page in self._tables[span.row]]
            for position, token in enumerate(span.tokens, span.start):
                known = last_sampled[span.row] if token == LAST_SAMPLED else token
                pages[position // PAGE_SIZE][position % PAGE_SIZE] = known
            contexts.append([token for page in pages for token in page][: span.start + len(span.tokens)])
            if span.sampling is not None:
                sampled.append(next_token(contexts[-1], span.sampling.seed))
                last_sampled[span.row] = sampled[-1]
            if choice := self._choices.get(span.row):
                details[span.row] = self._choose(choice, contexts[-1])
                last_sampled[span.row] = details[span.row].tokens[-1]
        for scored in plan.scored:
            span = plan.spans[scored.span]
            for length, token in enumerate(scored.tokens, span.start + scored.offset + 1):
                assert span.start < length <= span.start + len(span.tokens)
                details[span.row].prompt_logprobs.append(logprobs_of(contexts[scored.span][:length], token))
        for index in plan.embedded:
            details[plan.spans[index].row].embedding = contexts[index]
        return Outcome(sampled, details)

    def _choose(self, choice, context):
        assert self._told[choice.row] == context and choice.position == len(context)
        sampling = choice.sampling
        seeds = [sampling_of(sampling, sample).seed for sample in range(sampling.samples)]
        tokens = [next_token(context, seed, choice.mask) for seed in seeds]
        return Detail(tokens, [logprobs_of(context, token) for token in tokens if sampling.scoring])


def stand_in_engine(pages=64, clock=lambda: 0.0, **limits):
    limits = {"max_running": 8, "chunk_tokens": 16, "growth_tokens": 0} | limits
    limits = Limits(page_size=PAGE_SIZE, context_length=pages * PAGE_SIZE, **limits)
    return Engine(Scheduler(limits, PagePool(pages), EngineStats()), StandInLane(pages), clock)
