"""One transformer layer: an attention block and an MLP or MoE block, each followed by an all-reduce.

The hidden state travels as a pair. `residual` is the residual stream, and `update` is the previous block's
output, which has not been added to it yet. The next block's norm kernel does that addition, which saves a
launch. `update` is None when a GEMM has already added its output to `residual`.
"""

from dataclasses import dataclass

from torch import Tensor

from .attention import Attention
from .base import Layer, LayerContext
from .delta_net import DeltaNet
from .mla import MlaAttention
from .mlp import Mlp
from .moe import FusedMoe
from .norm import RmsNorm


@dataclass(eq=False)
class DecoderLayer(Layer):
    """One transformer layer, which runs as `attention.forward`, `project_attention` and `forward_mlp`.

    `Decoder.forward` calls them in turn. Between them it drops unneeded tokens and reports written KV.
    """

    ctx: LayerContext
    attention: Attention | MlaAttention | DeltaNet
    mlp: Mlp | FusedMoe
    # These apply to a block's output before it joins the residual stream, as in Gemma.
    post_attention_norm: RmsNorm | None = None
    post_mlp_norm: RmsNorm | None = None

    def __post_init__(self) -> None:
        # With neither an all-reduce nor a norm after it, a block's last GEMM may add to the residual itself.
        has_post_norm = self.post_attention_norm or self.post_mlp_norm
        self._add_residual = self.ctx.collectives.is_alone and not has_post_norm

    def project_attention(self, attended: Tensor, residual: Tensor) -> Tensor | None:
        """Applies the output projection to the attention output, and returns the next `update`."""
        if self._add_residual:
            return self.attention.o_proj.forward_add_residual(attended, residual)
        return self._reduce(self.attention.o_proj.forward(attended), self.post_attention_norm)

    def forward_mlp(self, update: Tensor | None, residual: Tensor) -> Tensor | None:
        """Runs the MLP or MoE block, and returns the next `update`."""
        output = self.mlp.forward(update, residual, self._add_residual)
        return output if output is None or self._add_residual else self._reduce(output, self.post_mlp_norm)

    @property
    def moe_block(self) -> FusedMoe | None:
        """The layer's MoE block. Two-batch overlap runs it in phases, in place of `forward_mlp`."""
        return self.mlp if isinstance(self.mlp, FusedMoe) else None

    def finish_moe(self, output: Tensor, residual: Tensor) -> Tensor | None:
        """Takes this rank's part of the output of `moe_block`, and returns the next `update`."""
        return self._reduce(output, self.post_mlp_norm)

    def _reduce(self, output: Tensor, norm: RmsNorm | None) -> Tensor:
        output = self.ctx.collectives.all_reduce(output)
        return norm.forward(None, output) if norm else output


class ShortcutMoeLayer(DecoderLayer):
    """One of the two layers that LongCat-Flash's shortcut-connected MoE spans.

    The routed experts read the input of the first layer's MLP, and their output joins that of the second
    layer's MLP. So they run in the second layer, whose MLP takes the place of shared experts. That saves an
    all-reduce, and in the model's last layer they run only for the tokens that need logits.
    """

    def forward_with_shortcut(
        self, update: Tensor | None, residual: Tensor, shortcut: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Replaces `forward_mlp`. It returns the next `update`, and the next layer's `shortcut`."""
        if isinstance(self.mlp, FusedMoe):
            return self._reduce(self.mlp.forward_unfused(update, residual, shortcut), None), None
        x = self.mlp.norm.forward(update, residual)
        return self._reduce(self.mlp.down_proj.act_forward(self.mlp.gate_up_proj.forward(x)), None), x
