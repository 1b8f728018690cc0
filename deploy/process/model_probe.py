"""A short-lived process that tells `twostroke plan` how DP attention divides a model's weights.

It sizes the model's layers as a worker does, from config.json alone. That needs torch, which `plan` does not
import.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ...engine.loader.rank_config import build_rank_config
from .parent import Fatal, MoeSizes, Parent


def find_moe_sizes(settings: EngineSettings) -> MoeSizes:
    """Compares a rank of this worker with a rank of a worker that is only one of its attention ranks."""
    settings = replace(settings, load_format="dummy", dtype="bfloat16")
    plain = replace(settings, tp_size=settings.attn_tp_size, attn_dp_size=1, ep_size=1)
    with tempfile.TemporaryDirectory() as cache_folder:
        alone = build_rank_config(plain, Ranks(), torch.device("cpu"), Path(cache_folder))
    shared = alone.resized(settings, 0)
    # `weight_bytes` would count quantised weights as the CPU's kernels hold them.
    alone_bytes, shared_bytes = (each.source.family(each.ctx).total_bytes() for each in (alone, shared))
    config, size = alone.source.config, settings.attn_dp_size
    assert config.arch.moe
    expert_bytes = (alone_bytes - shared_bytes) * size // (size - 1)
    token_bytes = config.hidden_size * alone.dtype.itemsize
    embedding_bytes = 0 if config.tied_embeddings else config.vocab_size * token_bytes // plain.tp_size
    return MoeSizes(
        expert_bytes=expert_bytes,
        dense_bytes=alone_bytes - expert_bytes - embedding_bytes,
        num_layers=len(config.arch.moe.layers),
        num_experts=config.arch.moe.routing.num_experts,
        top_k=config.arch.moe.routing.top_k,
        token_bytes=token_bytes,
        kv_share=alone.layout.page_bytes / alone.kv_specs[0].layout.page_bytes,
    )


def main() -> None:
    parent = Parent(int(sys.argv[1]))
    try:
        parent.report(find_moe_sizes(EngineSettings(**msgspec.json.decode(parent.settings_json))))
    except SetupError as error:
        parent.report(Fatal(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    main()
