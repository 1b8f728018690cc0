"""The interface between a model and `ModelRunner`, which native and transformers models both implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..layers.base import Layer, LayerContext
from ..layers.linear import Linear
from ..lora.bank import AdapterBank
from .heads.base import DraftHead
from .heads.target_states import TargetStates
from .tensor_dump import HiddenStates, TensorDump


class CausalLM(Layer, ABC):
    """One rank's part of a causal LM. `Decoder` and `TransformersDecoder` implement it."""

    can_be_captured = True  # in a CUDA graph; the transformers back end finds out during the warm-up

    def __init__(self, ctx: LayerContext) -> None:
        self.ctx, self.config = ctx, ctx.sharding.config
        self.collectives, self.dtype = ctx.collectives, ctx.dtype
        self.adapters: AdapterBank | None = None
        self.draft_head: DraftHead | None = None  # the loader sets it, and loads it by itself
        self.dump: TensorDump | None = None
        self._kv_groups = [self.config.group_at(index) for index in ctx.sharding.layers]

    def linears(self) -> list[Linear]:
        """Returns the linear layers inside the decoder layers that LoRA adapters can target."""
        linears = (layer for layer in self.walk() if isinstance(layer, Linear))
        return [layer for layer in linears if layer.takes_adapters and not layer.is_lm_head]

    def only_representative_layers(self) -> AbstractContextManager[None]:
        """Returns a context in which `forward` may skip layers that launch the same kernels as others do.

        Its results then have no meaning. The warm-up uses it to reach a step's kernels in less time.
        """
        return nullcontext()

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the first pipeline stage's input to `forward`."""

    @abstractmethod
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
        """Runs this pipeline stage's layers. `Decoder.forward` describes the arguments."""

    @abstractmethod
    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Maps the last stage's hidden states to [tokens, vocabulary], on every rank of that stage."""
