"""What the loader knows of a draft head before it loads it. `mtp.py` and `eagle3_config.py` produce it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import structs

from ...layers.base import LayerContext
from ..causal_lm import CausalLM
from ..families.llama import LlamaForCausalLM
from ..source import ModelSource
from .base import DraftHead


@dataclass(frozen=True)
class HeadSource:
    """Everything that a draft head's folder says, apart from its weights."""

    kind: str  # "MTP" or "EAGLE-3"
    layer: ModelSource  # of a model whose only layer is the head's
    build: Callable[[LayerContext, CausalLM], DraftHead]  # takes the head's context and the target model
    shares_rope: bool = False  # whether it uses the target model's RoPE tables
    options: object = None  # whatever else changes its output; the fingerprint covers its `repr`


def layer_builder(source: ModelSource, ctx: LayerContext) -> LlamaForCausalLM:
    """Returns a model of the source's family, whose `build_*` methods make a head's layer and norms.

    The model itself has no layers, and is never loaded.
    """
    config = structs.replace(ctx.sharding.config, tied_embeddings=False)
    sharding = replace(ctx.sharding, config=config, layers=range(0))
    family = source.family(replace(ctx, sharding=sharding))
    assert isinstance(family, LlamaForCausalLM)
    return family
