"""The dimensions of the tiny model that every simulated worker claims to serve."""

from msgspec.structs import replace

from ...common.kv_layout import Fingerprint, KvLayout
from ...engine.kv_cache.specs import KvCacheSpecs
from ...transfer.protocol import PROTOCOL_VERSIONS, Identity

MODEL_NAME = "stand-in"
VOCAB_SIZE = 50
PAGE_SIZE = 4
NUM_LAYER_SLICES = 3  # the layer slices in a KV page; each has one layer here
LAYOUT = KvLayout(NUM_LAYER_SLICES, 2, PAGE_SIZE, 1, "float32")
IDENTITY = Identity(PROTOCOL_VERSIONS, "stand-in", Fingerprint("config", "weights", LAYOUT))


def stand_in_specs(
    full: int = 1, sliding: int = 0, window: int = 0, page_size: int = PAGE_SIZE
) -> KvCacheSpecs:
    """Returns a simulated model's KV cache specs, given its numbers of full and sliding-window groups."""
    return KvCacheSpecs.from_layout(replace(LAYOUT, page_size=page_size), [None] * full + [window] * sliding)
