"""Finds, sizes and loads a worker's MTP or EAGLE-3 head, for `rank_config.py` and `load.py`.

A head is sharded over the same ranks as the model. It has a `LayerContext` of its own, because it may differ
from the model in its shape, its checkpoint and its quantisation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ...common.kv_layout import GroupShape, KvLayout
from ..layers.base import LayerContext
from ..layers.parameter import WeightSource
from ..models.causal_lm import CausalLM
from ..models.heads.base import DraftHead
from ..models.heads.eagle3_config import read_eagle3_head
from ..models.heads.mtp import read_mtp_fields, read_mtp_head
from ..models.heads.source import HeadSource
from ..models.sharding import Sharding
from ..models.source import ModelSource, is_head_config
from ..quantization.base import UNQUANTIZED, QuantConfig
from ..quantization.configs.reader import read_quant_config
from ..quantization.online import ONLINE_FP8
from .checkpoint import Checkpoint, open_head_checkpoint
from .hub import head_folder, read_json


@dataclass(frozen=True)
class HeadFiles:
    """A draft head as its folder describes it."""

    source: HeadSource
    path: str | None  # None if the head is in the model's own checkpoint
    checkpoint: WeightSource | None  # None if the weights are random, or are still to be downloaded

    def layout(self, model: KvLayout) -> KvLayout:
        """Returns the layout of a page that would hold only the head's layer."""
        return self.source.layer.config.kv_layout(model.page_size, model.dtype, model.kv_cache_dtype)

    def kv_shape(self, model: KvLayout) -> GroupShape:
        return self.layout(model).shapes[0]


@dataclass(frozen=True)
class HeadConfig:
    """One rank's part of a draft head, before it is loaded."""

    files: HeadFiles
    sharding: Sharding
    quant: QuantConfig
    weight_bytes: int
    target_values: int  # the values of the model's hidden states that the head reads for each token

    def load(self, model: CausalLM, context_length: int) -> DraftHead:
        """Loads the head of `model`, which need not be loaded yet."""
        source, ctx = self.files.source, replace(model.ctx, sharding=self.sharding, quant=self.quant)
        if self.files.path and self.files.checkpoint:
            ctx = replace(ctx, checkpoint=self.files.checkpoint)
        if not source.shares_rope:
            ctx = replace(
                ctx, cos_sin=[table.to(ctx.device) for table in source.layer.cos_sin(context_length)]
            )
        with _head_errors(source.kind, self.files.path):
            head = source.build(ctx, model)
            head.load_weights(ctx.checkpoint)
        return head

    def describe(self) -> str:
        """Names the head for the fingerprint. The model's own digests cover a head in its checkpoint."""
        source, checkpoint = self.files.source, self.files.checkpoint
        if self.files.path is None:
            return source.kind
        parts = (
            source.layer.config.digest(),
            source.options,
            self.quant.name,
            checkpoint and checkpoint.digest(),
        )
        return f"{source.kind} {sha256(repr(parts).encode()).hexdigest()[:16]}"


def find_head(
    settings: EngineSettings,
    model: ModelSource,
    folder: Path,
    checkpoint: Checkpoint | None,
    cache_folder: Path,
) -> HeadFiles | None:
    """Returns the head that the flags ask for, if any. `folder` and `checkpoint` are the model's.

    A separate head is downloaded now, because only its tensors say how it is wired.
    """
    if not settings.uses_draft_head:
        return None
    if model.config.arch.transformers:
        raise SetupError(
            f"--speculative-algorithm {settings.speculative_algorithm} is not implemented for the "
            "transformers back end; use NGRAM or STANDALONE"
        )
    is_eagle3, path = settings.speculative_algorithm == "EAGLE3", settings.speculative_draft_model_path
    if not is_eagle3 and path in (None, settings.model_path):
        with _head_errors("MTP", None):
            return HeadFiles(read_mtp_head(model, folder, checkpoint), None, checkpoint)
    assert path is not None
    if not is_eagle3:
        _check_can_be_mtp(settings, path, folder)
    with _head_errors("EAGLE-3" if is_eagle3 else "MTP", path):
        has_weights = settings.load_format != "dummy"
        own_folder = head_folder(path, has_weights)
        quant = read_quant_config(read_json(own_folder / "config.json"), own_folder)
        tensors = open_head_checkpoint(own_folder, cache_folder) if has_weights else None
        if is_eagle3:
            source = read_eagle3_head(model, own_folder, tensors)
        else:
            source = read_mtp_head(model, folder, tensors)
        return HeadFiles(replace(source, layer=replace(source.layer, quant=quant)), path, tensors)


def _check_can_be_mtp(settings: EngineSettings, path: str, folder: Path) -> None:
    """Refuses an EAGLE-3 head, or a model without MTP, before the weights in `path` are downloaded."""
    with _head_errors("MTP", path):
        fields = read_json(head_folder(path, with_weights=False) / "config.json")
    if is_head_config(fields) and fields.get("speculators_model_type") in (None, "eagle3"):
        raise SetupError(
            f"{path!r} is an EAGLE-3 head, and --speculative-algorithm {settings.speculative_algorithm} "
            "takes an MTP head; use --speculative-algorithm EAGLE3"
        )
    with _head_errors("MTP", path):
        read_mtp_fields(folder)


def configure_head(
    files: HeadFiles, settings: EngineSettings, model: CausalLM, ctx: LayerContext, layout: KvLayout
) -> HeadConfig:
    """Checks that the ranks can split the head, and sizes this rank's part.

    `ctx` and `layout` are the model's. A quantised head is served as it is stored, and so is an unquantised
    head of a quantised checkpoint. If `--quantization fp8` quantises the model, it quantises the head too.
    """
    source, split = files.source, (ctx.sharding.tp_rank, ctx.sharding.tp_size, settings.ep_size)
    config = source.layer.config
    quant = source.layer.quant or (ONLINE_FP8 if ctx.quant is ONLINE_FP8 else UNQUANTIZED)
    with _head_errors(source.kind, files.path):
        split = split if config.arch.moe else (*split[:2], 1)
        attn_dp = ctx.sharding.attn_dp_rank, ctx.sharding.attn_dp_size
        sharding = Sharding.of(config, files.layout(layout), *split, quant.has_scale_groups, *attn_dp)
        ctx = replace(ctx, sharding=sharding, quant=quant, checkpoint=files.checkpoint or ctx.checkpoint)
        head = source.build(ctx, model)  # refuses a head shape that the kernels lack, or a format's split
        if ctx.device.type == "cpu":  # The CPU kernels dequantise the weights.
            head = source.build(replace(ctx, quant=UNQUANTIZED), model)
    target_values = max(1, len(head.target_layers)) * model.config.hidden_size
    return HeadConfig(files, sharding, quant, head.total_bytes(), target_values)


@contextmanager
def _head_errors(kind: str, path: str | None) -> Iterator[None]:
    """Names the head in a `SetupError`, which would otherwise seem to be about the model."""
    try:
        yield
    except SetupError as error:
        name = f"the {kind} head {path!r}" if path else f"the model's {kind} head"
        raise SetupError(f"cannot use {name}: {error}") from None
