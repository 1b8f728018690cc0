"""Multi-token prediction (MTP) heads, which DeepSeek, GLM and Qwen3.5 publish inside their checkpoints.

The head is one more decoder layer of the model's own family, with full attention. It shares the model's
embedding and LM head. The families differ only in the names of the tensors around that layer.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from ....common.errors import SetupError
from ...layers.base import LayerContext
from ...layers.linear import Linear
from ...layers.parameter import MatrixShard, ShardRange, TensorSource
from ...loader.hub import read_json
from ..causal_lm import CausalLM
from ..config import ModelConfig
from ..source import ModelSource
from .base import DraftHead
from .source import HeadSource, layer_builder


class MtpModules(NamedTuple):
    """The names of an MTP head's modules in a checkpoint."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


_DEEPSEEK_TYPES = ("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
_QWEN_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
_QWEN_MODULES = MtpModules(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
)
_LAYER_COUNT_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_MISSING_HEAD_ADVICE = (
    "fine-tuned and quantised copies often leave the head out, so name a checkpoint that has it with "
    "--speculative-draft-model-path"
)


class MtpHead(DraftHead):
    """Projects the next token's embedding and the model's final hidden state to the input of one layer.

    Every rank computes the whole projection, which saves a collective.
    """

    def __init__(self, source: ModelSource, modules: MtpModules, ctx: LayerContext, target: CausalLM) -> None:
        super().__init__(ctx, target)
        family, inputs = layer_builder(source, ctx), ShardRange.whole(2 * self.hidden_size)
        self.embedding_norm = family.build_norm(modules.embedding_norm)
        self.hidden_norm = family.build_norm(modules.hidden_norm)
        self.projection = Linear(ctx, MatrixShard({modules.projection: ctx.sharding.hidden}, inputs))
        self.layer = family.build_layer(0, modules.layer)
        self.final_norm = family.build_norm(modules.final_norm)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._target.compute_logits(hidden)

    def _combine(self, next_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.embedding_norm.forward(None, self._target.embed(next_tokens))
        residual = self.projection.forward(torch.cat((embedded, self.hidden_norm.forward(None, hidden)), 1))
        return residual, residual

    def _output(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return self.final_norm.forward(update, residual)


def read_mtp_fields(folder: Path) -> dict[str, Any]:
    """Returns the text model's fields in config.json. Refuses a model that can have no supported MTP head."""
    whole = read_json(folder / "config.json")
    fields = text if isinstance(text := whole.get("text_config"), dict) else whole
    if (model_type := fields.get("model_type")) not in _DEEPSEEK_TYPES + _QWEN_TYPES:
        raise SetupError(
            f"the served model's model_type={model_type!r} has no supported MTP head; DeepSeek V3, GLM and "
            "Qwen3.5 have. For an EAGLE-3 head, use --speculative-algorithm EAGLE3; EAGLE-1 and EAGLE-2 "
            "heads are not supported"
        )
    if fields.get("mtp_use_dedicated_embeddings"):
        raise SetupError("mtp_use_dedicated_embeddings is not supported; the head must share the embedding")
    return fields


def read_mtp_head(target: ModelSource, folder: Path, tensors: TensorSource | None) -> HeadSource:
    """Describes the MTP head of the model in `folder`. `tensors` is None if no weights can be read yet.

    If a checkpoint has several MTP layers, the first one drafts every token, as in SGLang.
    """
    fields = read_mtp_fields(folder)
    # A head that is published by itself, such as DeepSeek-R1-NextN, is layer 0 of its checkpoint.
    deepseek_layouts = [_deepseek_modules(target.config.layers), _deepseek_modules(0)]
    layouts = [_QWEN_MODULES] if fields["model_type"] in _QWEN_TYPES else deepseek_layouts
    stored = [each for each in layouts if tensors is None or tensors.has_matrix(each.projection)]
    count_field = next((name for name in _LAYER_COUNT_FIELDS if fields.get(name) == 0), None)
    if count_field and not (tensors and stored):
        raise SetupError(f"config.json has {count_field}=0; {_MISSING_HEAD_ADVICE}")
    if not stored:
        raise SetupError(
            f"the checkpoint has no tensor '{layouts[0].projection}.weight'; {_MISSING_HEAD_ADVICE}"
        )
    source = replace(target, config=_config_of_layer(target.config))
    return HeadSource("MTP", source, partial(MtpHead, source, stored[0]), shares_rope=True)


def _deepseek_modules(index: int) -> MtpModules:
    layer = f"model.layers.{index}"
    norms = f"{layer}.enorm", f"{layer}.hnorm"
    return MtpModules(*norms, f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm")


def _config_of_layer(config: ModelConfig) -> ModelConfig:
    """Returns the configuration of a model whose only layer is the head's.

    That layer has full attention, and it has experts and an indexer if any of the model's layers has.
    """
    moe, mla = config.arch.moe, config.arch.mla
    if mla and mla.indexer:
        mla = structs.replace(mla, indexer=structs.replace(mla.indexer, layers=(0,)))
    moe = moe and structs.replace(moe, layers=(0,))
    arch = structs.replace(config.arch, moe=moe, mla=mla, state=None, delta_net=None)
    return structs.replace(config, layers=1, arch=arch)
