"""An ended hand-off frees its prompt at once, and does not wait for a full garbage collection."""

import gc

from support.pair import PROMPT, Pair, is_right
from twostroke.prefill.kv_writes import KvWrites


def count_shipments():
    return sum(type(each) is KvWrites for each in gc.get_objects())


def test_an_ended_export_leaves_no_reference_cycle():
    gc.collect()
    gc.disable()
    try:
        before, pair = count_shipments(), Pair()
        pair.submit_prefill(PROMPT, room=5)
        request = pair.submit_decode(PROMPT, room=5)
        pair.run(3)
        assert is_right(request) and count_shipments() == before
    finally:
        gc.enable()
