"""The Triton back end for MLA, which builds a step's tables and launches the kernels of this package."""

from torch import Tensor

from ....common.errors import SetupError
from ..attention import metadata
from ..attention.interface import ForwardBatch, Ints, Sequences, TableShape
from ..attention.metadata import KernelConfig
from ..interface import Kernels
from . import latent
from .interface import MlaBackend, MlaHeadShape


class TritonMlaBackend(MlaBackend):
    """The `MlaBackend` of a GPU. A group of heads that shares a program counts as a KV head does in GQA."""

    rope_and_store = staticmethod(latent.rope_and_store)

    def __init__(self, kernels: Kernels, is_tuned: bool, spec: MlaHeadShape) -> None:
        if spec.kv_lora_rank not in (16, 32, 64, 128, 256, 512) or spec.rope_size not in (16, 32, 64):
            raise SetupError(
                "on a GPU kv_lora_rank and qk_rope_head_dim must be powers of two from 16 up to 512 and 64, "
                f"not {spec.kv_lora_rank} and {spec.rope_size}; use --device cpu"
            )
        self._spec, self._group_size = spec, latent.group_size(spec.num_heads)
        self.target_splits = max(1, 2 * kernels.num_sms // -(-spec.num_heads // self._group_size))
        rows = latent.HEADS_PER_PROGRAM
        self._decode = KernelConfig(32, 4, 3, rows) if is_tuned else KernelConfig(16, 4, 2, rows)
        self._prefill = KernelConfig(32, 8, 2, 64) if is_tuned else KernelConfig(16, 4, 2, 16)

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        spans = zip(*(column.tolist() for column in sequences), strict=True)
        prefills = [(first, row, start, count, 0) for first, row, start, count in spans if count > 1]
        tiles = metadata.build_prefill_tiles(prefills, self._prefill.block_rows // self._group_size)
        if len(prefills) == len(sequences.rows):
            return *metadata.NO_DECODES, tiles
        decodes = Sequences(*(column[sequences.query_lens == 1] for column in sequences))
        return *metadata.build_kv_splits(decodes, self._decode.block_keys, self.target_splits), tiles

    def graph_table_shapes(self, num_tokens: int, num_decodes: int, num_prefills: int) -> list[TableShape]:
        num_splits = min(num_decodes + self.target_splits, num_tokens * metadata.MAX_KV_SPLITS)
        num_tiles = num_tokens // (self._prefill.block_rows // self._group_size)
        return [
            (num_splits if num_decodes else 0, metadata.SPLIT_COLUMNS),
            (min(num_decodes, self.target_splits), metadata.REDUCTION_COLUMNS),
            (num_tiles + num_prefills if num_prefills else 0, metadata.TILE_COLUMNS),
        ]

    def attend(self, queries: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        tables = batch.attention_metadata[self]
        return latent.attend(
            queries, cache, batch.page_table, tables, self._spec, self._decode, self._prefill
        )
