"""Limits how many prompts of one batch request wait in the workers' queues at a time.

A batch may have more prompts than a worker's queue holds. `RequestHandler` therefore submits the prompts in
order, and submits another when an earlier one gets its first token. That also bounds the memory that a batch
takes in the engines, and other clients' requests wait behind one window instead of the whole batch.
"""

import asyncio

from .prompt import Prompt
from .request import ApiRequest

MAX_WAITING_SAMPLES = 512
MAX_WAITING_VALUES = 2**20  # prompt tokens and prompt logprobs


class BatchWindow:
    """The prompts of a batch that have been submitted, and have no token yet."""

    def __init__(self, request: ApiRequest) -> None:
        """Sizes the window to half of a worker's queue, unless a proxy has named the batch's hand-offs.

        Behind a proxy, the prefill and the decode worker each run their own window over the same batch. Both
        must have the same size whatever the workers' flags, or one would hold prompts that the other has not
        submitted.
        """
        has_handoffs = any(prompt.submit.handoff for prompt in request.prompts)
        share = MAX_WAITING_SAMPLES if has_handoffs else request.model.max_queued_requests // 2
        self._free_samples = min(share, MAX_WAITING_SAMPLES)
        self._free_values = MAX_WAITING_VALUES
        self._waiting: set[str] = set()  # by request id
        self._was_freed = asyncio.Event()

    async def wait_for_capacity(self, prompt: Prompt) -> None:
        """Waits until the prompt fits in the window. An empty window takes any prompt."""
        while self._waiting and (
            prompt.samples > self._free_samples or _count_values(prompt) > self._free_values
        ):
            self._was_freed.clear()
            await self._was_freed.wait()

    def add(self, prompt: Prompt) -> None:
        self._waiting.add(prompt.submit.request_id)
        self._free_samples -= prompt.samples
        self._free_values -= _count_values(prompt)

    def remove(self, prompt: Prompt) -> None:
        """Frees the space of a prompt that got its first token or was aborted.

        Repeated calls are harmless.
        """
        if prompt.submit.request_id in self._waiting:
            self._waiting.remove(prompt.submit.request_id)
            self._free_samples += prompt.samples
            self._free_values += _count_values(prompt)
            self._was_freed.set()


def _count_values(prompt: Prompt) -> int:
    scoring = prompt.submit.sampling.scoring
    scored_tokens = len(prompt.tokens) - scoring.prompt_from if scoring and scoring.prompt_from else 0
    return len(prompt.tokens) + scored_tokens * prompt.values_per_token
