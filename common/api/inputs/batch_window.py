"""Limits how many prompts of one batch wait on the workers at a time.

A batch may have more prompts than a worker's queue holds. The API therefore submits them in order, and the
next when an earlier one has its first token. That also bounds what the batch makes the engines hold, and
other clients' requests wait behind one window of it instead of all of it.
"""

import asyncio

from .prompt import Prompt

MAX_WAITING_SAMPLES = 512
MAX_WAITING_VALUES = 2**20  # prompt tokens and prompt logprobs


class BatchWindow:
    def __init__(self, max_queued_requests: int, has_handoffs: bool) -> None:
        """A batch takes at most half of a worker's queue, unless a proxy has named its hand-offs.

        The prefill and the decode worker then each run their own window over the same batch. Those must have
        the same size, whatever the workers' flags, or one would hold prompts that the other has not begun.
        """
        share = MAX_WAITING_SAMPLES if has_handoffs else max_queued_requests // 2
        self._free_samples = min(share, MAX_WAITING_SAMPLES)
        self._free_values = MAX_WAITING_VALUES
        self._waiting: set[str] = set()  # by request id
        self._has_news = asyncio.Event()

    async def wait_for_capacity(self, prompt: Prompt) -> None:
        """An empty window has room for any prompt."""
        while self._waiting and (prompt.samples > self._free_samples or _values(prompt) > self._free_values):
            self._has_news.clear()
            await self._has_news.wait()

    def add(self, prompt: Prompt) -> None:
        self._waiting.add(prompt.submit.request_id)
        self._free_samples -= prompt.samples
        self._free_values -= _values(prompt)

    def remove(self, prompt: Prompt) -> None:
        """Called when a prompt has begun or was aborted. It is harmless for one that is not in the window."""
        if prompt.submit.request_id in self._waiting:
            self._waiting.remove(prompt.submit.request_id)
            self._free_samples += prompt.samples
            self._free_values += _values(prompt)
            self._has_news.set()


def _values(prompt: Prompt) -> int:
    scoring = prompt.submit.sampling.scoring
    scored_tokens = len(prompt.tokens) - scoring.prompt_from if scoring and scoring.prompt_from else 0
    return len(prompt.tokens) + scored_tokens * prompt.values_per_token
