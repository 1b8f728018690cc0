"""The `CausalLM` that runs transformers' own modules. The loader builds it, and `ModelRunner` calls it.

The *trunk* is transformers' base model, such as `LlamaModel`, which maps tokens to final hidden states. It
runs on every token of a step. The rest of the model runs only on the tokens that need logits.
"""

import copy
import logging
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....common.errors import SetupError
from ...kernels.attention.interface import ForwardBatch
from ...layers.base import LayerContext
from ...layers.parameter import WeightSource
from ..causal_lm import CausalLM
from ..heads.target_states import TargetStates
from ..tensor_dump import HiddenStates
from .attention import CURRENT_STEP, PagedAttention, Step
from .fusion import fuse_modules, use_engine_gemms
from .probe import ModelProbe, build_on_meta, is_experts
from .self_check import InFloat32, ScratchCache, check_against_eager
from .source import refusal
from .tensor_parallel import plan_tensor_parallelism
from .weights import load_weights

log = logging.getLogger(__name__)


class TransformersDecoder(CausalLM):
    """One rank's part of a transformers model, in which every attention call uses the paged KV cache."""

    def __init__(self, found: ModelProbe, ctx: LayerContext) -> None:
        super().__init__(ctx)
        self._found, self._plan = found, plan_tensor_parallelism(found, ctx.sharding)
        self._attention = [PagedAttention(ctx, call) for call in found.calls]
        self._must_look_for_syncs = ctx.device.type == "cuda"

    def size_bytes(self) -> int:
        model, ranks = self._found.model, self.ctx.sharding.tp_size
        return self.dtype.itemsize * sum(
            weight.numel() // (ranks if name in self._plan.splits else 1)
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name not in model.all_tied_weights_keys
        )

    @torch.no_grad()
    def load_weights(self, checkpoint: WeightSource, before_read: Callable[[], None] = lambda: None) -> None:
        """Loads the model, compares paged with eager attention, and then swaps in the engine's kernels."""
        ctx, found = self.ctx, self._found
        model = build_on_meta(found.hf, self.dtype)
        load_weights(model, ctx, self._plan.splits, before_read)
        self._plan.add_collectives(model, self.collectives)
        for module in model.modules():
            _avoid_host_syncs(module)
        self._trunk = model.get_submodule(found.trunk)
        self._head = _without_trunk(model, found.trunk.split("."), type(found.trunk_output))
        cache = ScratchCache(ctx, found.calls)
        try:
            with InFloat32():
                check_against_eager(model, cache, lambda step: self.compute_logits(self._run_trunk(step)))
            self.fused_modules = fuse_modules(self._trunk, ctx, cache, self._run_trunk)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's code has no single exception type
            raise refusal(found.hf, error) from error
        use_engine_gemms(model, ctx)
        model.get_input_embeddings().register_forward_hook(_replace_image_embeddings)
        fused = ", ".join(["linear layers", *self.fused_modules])
        log.info("%s has passed the self-check; the engine's kernels run its %s", type(model).__name__, fused)

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the tokens themselves, because the model's own forward pass embeds them."""
        return tokens

    def forward(
        self,
        residual: Tensor,
        batch: ForwardBatch,
        kv: Sequence[Tensor],
        logits_indices: Tensor | None,
        after_layer: Callable[[int], None],
        check_for_nan: Callable[[Tensor], None],
        capture: HiddenStates | None = None,
        target_states: TargetStates | None = None,
    ) -> Tensor:
        batches = batch.by_group(len(self.config.pattern))
        step = Step(self._attention, kv, [batches[group] for group in self._kv_groups], after_layer)
        hidden = self._run_trunk(step, residual).to(self.dtype)
        if self._must_look_for_syncs:
            self._look_for_host_syncs(Step(self._attention, kv, step.batches), residual)
        after_layer(len(self._attention) - 1)
        if logits_indices is None:
            return hidden
        check_for_nan(hidden)
        return hidden.index_select(0, logits_indices)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Runs all that the model does after its trunk, which includes any scale or cap on the logits."""
        logits: Tensor = self._head(inputs_embeds=hidden[:, None], use_cache=False, return_dict=True).logits
        return logits[:, 0].contiguous()

    def _look_for_host_syncs(self, step: Step, tokens: Tensor) -> None:
        """Repeats the warm-up's first step, with torch set to raise where the host would wait for the GPU."""
        self._must_look_for_syncs = False
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._run_trunk(step, tokens)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            self.can_be_captured = False
            place = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.line][-1]
            log.warning("the model runs without CUDA graphs, because `%s` waits for the GPU", place.line)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def _run_trunk(self, step: Step, tokens: Tensor | None = None) -> Tensor:
        batch = step.batches[0]
        tokens = batch.tokens if tokens is None else tokens
        inputs = {"input_ids": tokens.long()[:, None], "position_ids": batch.positions.long()[:, None]}
        hidden: Tensor = step.run(self._trunk, **inputs, use_cache=False, return_dict=True).last_hidden_state
        if step.calls_made != len(step.layers):
            raise SetupError("the number of the model's attention calls depends on its input")
        return hidden[:, 0].contiguous()


def _replace_image_embeddings(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
    """Gives image tokens the vision tower's features. `embeddings` is [tokens, 1, hidden size]."""
    images = step.batches[0].images if (step := CURRENT_STEP.get(None)) else None
    return images.replace_embeddings(embeddings[:, 0])[:, None] if images else embeddings


def _avoid_host_syncs(module: Any) -> None:
    """Turns off the code paths that read device values on the host, which a CUDA graph cannot capture."""
    # These two RoPE types read the largest position on the host, and change their frequencies if it is beyond
    # a limit. `_context_limit` in `source.py` keeps every context within that limit.
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
        module.rope_type = "default"
    if is_experts(module):  # the grouped GEMM needs rows that are a multiple of 16 bytes long
        is_aligned = not any(size % 8 for size in module.down_proj.shape[1:])
        module.config._experts_implementation = "grouped_mm" if is_aligned else "eager"


def _without_trunk(module: nn.Module, path: Sequence[str], output_type: Any) -> nn.Module:
    """Returns a shallow copy of a model, whose module at `path` only returns its `inputs_embeds`."""
    other = copy.copy(module)
    if path:
        other._modules = module._modules | {
            path[0]: _without_trunk(module.get_submodule(path[0]), path[1:], output_type)
        }
    else:
        other.forward = lambda *_, inputs_embeds, **__: output_type(last_hidden_state=inputs_embeds)
    return other
