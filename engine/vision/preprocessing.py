"""Decodes and preprocesses images on a pool of threads, so that the engine's loop never waits for one.

The scheduler starts and polls the work, and `ImageEncoder` takes its results. Pillow and numpy release the
GIL for the long operations.
"""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ...common.images.decoding import ImageError, decode_image
from ...common.protocol.images import PromptImage
from .tower import TowerInputs, VisionTower

log = logging.getLogger(__name__)

_THREADS = 4


class Preprocessor:
    """Implements `ImagePreprocessor` of `scheduler/images.py`."""

    def __init__(self, tower: VisionTower) -> None:
        self.wake: Callable[[], None] = lambda: None  # is called, from a thread, when an image is ready
        self._tower = tower
        self._threads = ThreadPoolExecutor(_THREADS, "image", self._prepare_thread)
        self._tickets = itertools.count()
        self._results: dict[int, Future[TowerInputs | str]] = {}

    def start(self, image: PromptImage, num_tokens: int) -> int:
        ticket = next(self._tickets)
        self._results[ticket] = result = self._threads.submit(self._preprocess, image, num_tokens)
        result.add_done_callback(lambda _: self.wake())
        return ticket

    def poll(self, ticket: int) -> int | str | None:
        if not (result := self._results[ticket]).done():
            return None
        return inputs.flops if isinstance(inputs := result.result(), TowerInputs) else inputs

    def discard(self, ticket: int) -> None:
        self._results.pop(ticket).cancel()

    def take(self, ticket: int) -> TowerInputs:
        """Returns and forgets the result for which `poll` has returned a number."""
        inputs = self._results.pop(ticket).result()
        assert isinstance(inputs, TowerInputs)
        return inputs

    def _prepare_thread(self) -> None:
        torch.set_num_threads(1)  # a second OpenMP team would slow the steps down
        if self._tower.device.type == "cuda":  # pinned memory belongs to the current device's context
            torch.cuda.set_device(self._tower.device)

    def _preprocess(self, image: PromptImage, num_tokens: int) -> TowerInputs | str:
        try:
            return self._tower.preprocess(decode_image(image.data or b""), image, num_tokens)
        except Exception as error:  # an image processor has no single exception type
            return describe_error("the model's image processor", error)


def describe_error(part: str, error: Exception) -> str:
    """Returns the message for the client whose image has made a part of the model fail."""
    if isinstance(error, ImageError):
        return str(error)
    log.warning("%s failed on an image", part, exc_info=error)
    return f"{part} failed on it, with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
