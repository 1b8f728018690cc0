"""How a KV pool is laid out in memory, and what two workers must share to exchange pages."""

from hashlib import sha256

import msgspec

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class KvLayout(msgspec.Struct, frozen=True):
    """A pool is a row of pages, and a page holds every layer, so one page is one range of bytes."""

    layers: int
    kv_heads: int
    page_size: int
    head_size: int
    dtype: str

    @property
    def page_shape(self) -> tuple[int, int, int, int, int]:
        """Layer, head, key or value, token, feature."""
        return self.layers, self.kv_heads, 2, self.page_size, self.head_size

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.page_size * self.head_size * _ITEM_BYTES[self.dtype]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Fingerprint(msgspec.Struct, frozen=True):
    config: str
    weights: str
    layout: KvLayout

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def parts(self) -> dict[str, object]:
        return {"config": self.config, "weights": self.weights, **msgspec.structs.asdict(self.layout)}
