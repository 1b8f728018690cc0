"""DeepSeek V3.2 and GLM-5: DeepSeek V3's layers, in which an indexer limits attention to the top-k tokens."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from ....common.errors import SetupError
from ...kernels.mla.interface import IndexerShape
from ...layers.indexer import Indexer
from ...layers.mla import MlaAttention
from ...layers.norm import RmsNorm
from ..config import ArchConfig, IndexerConfig, require
from .deepseek import DeepseekV3ForCausalLM

_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")  # earlier transformers wrote the second


class DeepseekV32ForCausalLM(DeepseekV3ForCausalLM):
    """Every layer of DeepSeek V3.2 has an indexer."""

    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v32",)
    interleaves_indexer_rope: ClassVar[bool] = False

    @classmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        # Other engines honour other values and transformers does not, so no test could check them.
        require(hf, rope_interleave=(True,), indexer_rope_interleave=(cls.interleaves_indexer_rope,))
        require(hf, index_group_size=(1,))
        _per_layer(hf, "layer_types", _LAYER_TYPES)
        for name in ("q_lora_rank", "index_n_heads", "index_topk"):
            if (getattr(hf, name) or 0) < 1:
                raise SetupError(f"sparse attention needs a positive {name}, not {getattr(hf, name)}")
        if hf.index_head_dim < hf.qk_rope_head_dim or hf.index_head_dim % 2:
            raise SetupError(
                f"index_head_dim must be even and at least qk_rope_head_dim ({hf.qk_rope_head_dim}), "
                f"not {hf.index_head_dim}"
            )
        shape = IndexerShape(hf.index_n_heads, hf.index_head_dim, hf.index_topk)
        indexer = IndexerConfig(tuple(cls.read_indexer_layers(hf)), shape, cls.interleaves_indexer_rope)
        arch = super().read_arch(hf)
        assert arch.mla
        return replace(arch, mla=replace(arch.mla, interleaved=True, indexer=indexer))

    @classmethod
    def read_moe_layers(cls, hf: Any) -> Sequence[int]:
        types = _per_layer(hf, "mlp_layer_types", ("dense", "sparse"))
        return [layer for layer, mlp_type in enumerate(types) if mlp_type == "sparse"]

    @classmethod
    def read_indexer_layers(cls, hf: Any) -> Sequence[int]:
        return range(hf.num_hidden_layers)

    def build_attention(self, index: int, prefix: str, norm: RmsNorm) -> MlaAttention:
        attention = super().build_attention(index, prefix, norm)
        assert attention.mla.indexer
        if index in attention.mla.indexer.layers:
            attention.indexer = Indexer(self.ctx, f"{prefix}.indexer", attention.head_shape)
        elif index == self.ctx.sharding.layers.start:
            raise SetupError(
                f"with this --pp-size a stage starts at layer {index}, which reuses the top-k tokens of an "
                "earlier stage (indexer_types); use another --pp-size, or --tp-size instead"
            )
        return attention


class GlmMoeDsaForCausalLM(DeepseekV32ForCausalLM):
    """GLM-5 has V3.2's layers. From GLM-5.2 on, most of them reuse the selection of an earlier layer."""

    model_types = ("glm_moe_dsa",)
    interleaves_indexer_rope = True

    @classmethod
    def read_indexer_layers(cls, hf: Any) -> Sequence[int]:
        types = _per_layer(hf, "indexer_types", ("full", "shared"))
        if types[0] != "full":
            raise SetupError(
                "indexer_types must start with 'full'; the first layer has no selection to reuse"
            )
        return [layer for layer, indexer_type in enumerate(types) if indexer_type == "full"]


def _per_layer(hf: Any, name: str, allowed: tuple[str, ...]) -> list[str]:
    """Returns a field that must list one of the `allowed` values for each layer."""
    values = list(getattr(hf, name))[: hf.num_hidden_layers]
    if len(values) < hf.num_hidden_layers or set(values) - set(allowed):
        raise SetupError(f"{name} must be {' or '.join(map(repr, allowed))} for each of the layers")
    return values
