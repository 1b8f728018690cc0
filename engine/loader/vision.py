"""Sizes and loads what a rank needs for images, for `memory_plan.py` and `load.py`.

Only rank 0 has the vision tower and the cache of its outputs. Every rank has a step's image features.
"""

from ...common.distributed.ranks import Ranks
from ..distributed.pipeline import Pipeline
from ..layers.base import LayerContext
from ..runner.cuda_graphs import layer_flops, max_graph_tokens
from ..scheduler.config import PDMUX_PREFILL_TOKENS, ImageLimits
from ..vision.step_inputs import ImageInputs
from .rank_config import RankConfig


def image_limits(model: RankConfig) -> ImageLimits | None:
    if (vision := model.files.vision) is None:
        return None
    settings, config = model.settings, model.source.config
    return ImageLimits(
        vision.spec.token_id,
        vision.max_tokens,
        cache_tokens=settings.encoder_cache_size_mb
        * 2**20
        // (vision.values_per_token * model.dtype.itemsize),
        # All ranks share a token's work. One runs the tower, at about half of a prefill's FLOP/s.
        token_flops=config.layers * layer_flops(config) // (2 * settings.ranks // settings.attn_dp_size),
        has_mrope=bool(vision.mrope_axes),
        max_block_tokens=vision.max_bidirectional_tokens,
        text_only_adapters=frozenset(each.digest for each in model.adapters.values() if each.changes_tower),
    )


def image_scratch_bytes(model: RankConfig, step_tokens: int, num_streams: int) -> int:
    """Returns the memory for images in steps of `step_tokens`, which take turns on `num_streams`."""
    if (vision := model.files.vision) is None:
        return 0
    values = num_streams * step_tokens * vision.values_per_token
    if model.device.type == "cuda":
        graph_tokens = max(
            max_graph_tokens(model.source.config, model.settings.tp_size), PDMUX_PREFILL_TOKENS
        )
        values += graph_tokens * vision.values_per_token
    rope_bytes = model.source.cos_sin_bytes(step_tokens) if vision.mrope_axes else 0
    if model.place.worker_rank:
        return values * model.dtype.itemsize + rope_bytes
    # Until the next step, the cache exceeds its size by the outputs of the latest one.
    values += step_tokens * vision.values_per_token
    # The tower counts once. If a stream finds too little memory, torch frees what the others have kept.
    values += vision.peak_activations
    return values * model.dtype.itemsize + rope_bytes + model.settings.encoder_cache_size_mb * 2**20


def load_images(
    model: RankConfig,
    ctx: LayerContext,
    ranks: Ranks,
    pipeline: Pipeline | None,
    num_rows: int,
    context_length: int,
) -> ImageInputs | None:
    """Loads the tower on rank 0. All ranks call it together, and get None if only text is served."""
    if (vision := model.files.vision) is None:
        return None
    encoder = None
    if ranks.rank == 0:
        from ..vision.encoder import load_encoder  # transformers' modules are slow to import

        encoder = load_encoder(vision, ctx)
    if not ranks.gather(encoder is not None, bool)[0]:
        return None
    return ImageInputs(vision, ctx, encoder, pipeline, num_rows, context_length)
