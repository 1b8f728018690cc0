"""Runs the vision tower as each step asks, and keeps its outputs. Only rank 0 has an encoder.

The scheduler decides what is encoded, kept and evicted (see `scheduler/images.py`), and this module holds the
tensors. The loader calls `load_encoder`, and `ImageInputs` calls the encoder in each step with images.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from ...common.images.decoding import Size
from ...common.images.layouts import image_layout
from ...common.protocol.images import PromptImage
from ..layers.base import LayerContext
from ..scheduler.output import EncoderSlice, ImageStep
from .config import GEMMA_TYPES, QWEN_TYPES, VisionConfig, warn_of_text_only
from .preprocessing import Preprocessor, describe_error
from .qwen import QwenTower
from .sliced_call import SlicedCall
from .tower import Gemma3Tower, Gemma4Tower, VisionTower

_TOWERS = {"gemma3": Gemma3Tower, "gemma4": Gemma4Tower} | dict.fromkeys(QWEN_TYPES, QwenTower)
# The tests cover these models. So they need no trial at start-up, which can take a minute on the CPU.
_TESTED_TYPES = (*QWEN_TYPES, *GEMMA_TYPES, "idefics3", "smolvlm", "llava", "mistral3", "internvl")
# The attention kernel may run only on a multiple of 64 patches. The first size gives one with Qwen's patches
# of 14 or 16 pixels, and the second with Gemma 4's.
_TRIAL_SIZES = (Size(512, 448), Size(448, 448))


class ImageEncoder:
    """The tower and its cached outputs. Steps with images never overlap, not even with pdmux."""

    def __init__(self, tower: VisionTower, is_batch_invariant: bool) -> None:
        self.tower = tower
        self.preprocessor = Preprocessor(tower)
        self.features: dict[bytes, Tensor] = {}  # [1 + DeepStack layers, tokens, hidden size], by key
        self.errors: dict[bytes, str] = {}  # of the images that have failed, until they are evicted
        self._paused: dict[bytes, SlicedCall] = {}
        self._needs_one_thread = is_batch_invariant and tower.device.type == "cpu"

    def run(self, step: ImageStep) -> None:
        """Applies the step's evictions, and then runs its slices of the tower."""
        for key in step.evicted:
            self.features.pop(key, None)
            self.errors.pop(key, None)
            if call := self._paused.pop(key, None):
                call.cancel()
        for each in step.slices:
            try:
                with self._fixed_threads():
                    self._run_slice(each)
            except Exception as error:  # the tower may raise anything, also for lack of memory
                self.errors[each.key] = describe_error("the model's vision tower", error)

    def _run_slice(self, work: EncoderSlice) -> None:
        if (call := self._paused.pop(work.key, None)) is None:
            encode = partial(self.tower.encode, self.preprocessor.take(work.ticket))
            if work.total_flops is None:
                self.features[work.key] = encode()
                return
            call = SlicedCall(encode, self.tower.device)
        if work.total_flops is None:
            self.features[work.key] = call.finish()
        else:
            call.advance(work.total_flops)
            self._paused[work.key] = call

    @contextlib.contextmanager
    def _fixed_threads(self) -> Iterator[None]:
        """In deterministic mode, keeps the number of CPU threads from deciding the order of a sum."""
        threads = torch.get_num_threads()
        if self._needs_one_thread:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if self._needs_one_thread:
                torch.set_num_threads(threads)


def load_encoder(config: VisionConfig, ctx: LayerContext) -> ImageEncoder | None:
    """Loads the tower. Returns None, with a warning, if the checkpoint lacks it or if it fails its trial."""
    model_type = config.hf.model_type
    try:
        tower = _TOWERS.get(model_type, VisionTower)(config, ctx)
        if ctx.device.type == "cuda":
            for size in _TRIAL_SIZES:
                encode_blank_image(tower, size)
        elif model_type not in _TESTED_TYPES:
            encode_blank_image(tower)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's code has no single exception type
        warn_of_text_only(model_type, error)
        return None
    return ImageEncoder(tower, ctx.kernels.is_batch_invariant)


@torch.inference_mode()
def encode_blank_image(tower: VisionTower, size: Size = _TRIAL_SIZES[0]) -> None:
    """Encodes a small image, which shows that the tower works and compiles its kernels."""
    layout, spec = image_layout(tower.config.spec), tower.config.spec
    options = layout.options({}, is_low_detail=False)
    text, grid = layout.expand(size, options)
    num_tokens = text.count(spec.special_tokens.get("image_token", layout.placeholder))
    image = PromptImage(0, num_tokens, bytes(32), grid, options)
    tower.encode(tower.preprocess(Image.new("RGB", size, "teal"), image, num_tokens))
