"""Images for the stand-in model: the workload's, and a worker's preprocessor and encoder.

An image's file holds its features, one byte for each token. The stand-in model writes a feature to the KV
page in place of the image token, so a page of the wrong image gives a wrong token.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from random import Random

from msgspec import structs

from twostroke.common.protocol.engine import Submit
from twostroke.common.protocol.images import PromptImage
from twostroke.deploy.simulator.worker import WorkerSpec
from twostroke.engine.scheduler.config import ImageLimits
from twostroke.engine.scheduler.output import RunnerOutput, SchedulerOutput, TokenSpan

from .model import FIRST_FEATURE, IMAGE_TOKEN
from .oracle import Violation

_MAX_TOKENS = 10
_UNDECODABLE, _FAILS_IN_TOWER = 254, 255  # as the first byte of a file
_FLOPS_PER_TOKEN = 5


def taking_images(workers: list[WorkerSpec], random: Random) -> list[WorkerSpec]:
    """Returns the workers with a model that has M-RoPE, and perhaps bidirectional attention."""
    block = 0 if workers[0].config.kv_specs.state else random.choice([0, _MAX_TOKENS])
    specs = []
    for spec in workers:
        limits = ImageLimits(IMAGE_TOKEN, _MAX_TOKENS, random.choice([0, 12, 100]), 1, True, block)
        config = replace(spec.config, images=limits)
        specs.append(replace(spec, config=config, num_pages=config.max_prefill_pages(config.context_length)))
    return specs


def with_images(request: Submit, random: Random) -> Submit:
    """Puts images over parts of the prompt. Few files and places are drawn, so that prompts share them."""
    prompt, images, offset = request.prompt.copy(), [], random.choice([0, 1, 5])
    while offset + (length := random.choice([4, 6, _MAX_TOKENS])) < len(prompt) + 1 and random.random() < 0.7:
        first = random.choices([0, 20, _UNDECODABLE, _FAILS_IN_TOWER], [20, 20, 1, 1])[0]
        file = bytes([first, *range(length - 1)])
        images.append(PromptImage(offset, length, sha256(file).digest(), (2, length // 2), data=file))
        prompt[offset : offset + length] = [IMAGE_TOKEN] * length
        offset += length + random.choice([0, 1, 4])
    return structs.replace(request, prompt=prompt, images=tuple(images))


def has_broken_image(request: Submit) -> bool:
    return any(image.data[0] in (_UNDECODABLE, _FAILS_IN_TOWER) for image in request.images)


def context_of(request: Submit) -> list[int]:
    """Returns the prompt as the KV pages must hold it."""
    context = request.prompt.copy()
    for image in request.images:
        context[image.offset : image.end] = (FIRST_FEATURE + byte for byte in image.data)
    return context


class StandInImages:
    """Implements `ImagePreprocessor`, and does for the stand-in executor what `ImageInputs` does."""

    def __init__(self, limits: ImageLimits, later: Callable[[Callable[[], None]], None]) -> None:
        self.files: dict[int, bytes] = {}  # by ticket, until the encoder takes them
        self._limits, self._later, self._tickets = limits, later, itertools.count()
        self._decoded: set[int] = set()
        self._paused: dict[bytes, bytes] = {}
        self._outputs: dict[bytes, bytes] = {}
        self._rope_offsets: dict[int, int] = {}
        self._begun: SchedulerOutput | None = None

    def start(self, image: PromptImage, num_tokens: int) -> int:
        self.files[ticket := next(self._tickets)] = image.data
        self._later(lambda: self._decoded.add(ticket))
        return ticket

    def poll(self, ticket: int) -> int | str | None:
        if ticket not in self._decoded:
            return None
        return (
            "broken" if self.files[ticket][0] == _UNDECODABLE else _FLOPS_PER_TOKEN * len(self.files[ticket])
        )

    def discard(self, ticket: int) -> None:
        del self.files[ticket]

    def begin_step(self, plan: SchedulerOutput) -> None:
        if (step := plan.images) is None or plan is self._begun:
            return
        self._begun = plan
        for key in step.evicted:
            if not (self._outputs.pop(key, None) or self._paused.pop(key, None)):
                raise Violation(f"the encoder was told to evict {key!r}, which it does not hold")
        if sum(map(len, self._outputs.values())) > max(self._limits.cache_tokens, _MAX_TOKENS):
            raise Violation(f"the encoder's cache exceeds its size: {self._outputs}")
        for key, ticket, total_flops in map(structs.astuple, step.slices):
            file = self._paused.pop(key, None) or self.files.pop(ticket)
            (self._outputs if total_flops is None else self._paused)[key] = file
        self._rope_offsets |= step.rope_offsets

    def with_features(self, plan: SchedulerOutput, span: TokenSpan, output: RunnerOutput) -> TokenSpan:
        tokens = span.tokens.copy()
        for image in (each for each in (plan.images.spans if plan.images else ()) if each.row == span.row):
            file, first = self._outputs[image.key], image.start - span.start
            if self._limits.max_block_tokens and image.first_feature + image.length < len(file):
                raise Violation(f"{span} ends inside an image whose tokens all see each other")
            if file[0] == _FAILS_IN_TOWER:
                output.image_errors[image.key] = "broken"
            features = file[image.first_feature : image.first_feature + image.length]
            tokens[first : first + image.length] = (FIRST_FEATURE + byte for byte in features)
        return structs.replace(span, tokens=tokens)

    def check_position(self, row: int, context: list[int]) -> None:
        """An image has two rows of tokens, so M-RoPE gives it half as many positions."""
        offset, num_features = self._rope_offsets.get(row, 0), sum(each >= FIRST_FEATURE for each in context)
        if context[-1] < FIRST_FEATURE and offset != -num_features // 2:
            raise Violation(f"wrong M-RoPE offset: {offset} after {context}")
