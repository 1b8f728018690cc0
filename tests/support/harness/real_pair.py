"""The in-process hand-off of `handoff_pair.py`, between two real engines with one rank each."""

from types import SimpleNamespace

import torch
from msgspec.structs import replace

from twostroke.deploy.simulator.model import IDENTITY

from .handoff_pair import Pair, Worker


class RealPair(Pair):
    """Takes two `LocalEngine`s of one model. A write copies bytes between their KV pools."""

    def __init__(self, prefill, decode):
        self._engines = {"prefill": prefill, "decode": decode}
        self.identity = replace(IDENTITY, fingerprint=decode.loaded.fingerprint)
        self.vocab_size = decode.loaded.source.config.vocab_size
        super().__init__(decode_pages=decode.scheduler.pool.capacity, decode_identity=self.identity)

    def generate(self, prompt, count, **params):
        """Hands one request off, and returns its output tokens and the prefill worker's cached tokens."""
        request, _ = self.submit(prompt, count, **params)
        for _ in range(100):
            self.run(0.05)
            for engine in self._engines.values():
                while engine.advance():
                    pass
            if request.finished and self.held == (0, 0):
                return request.tokens[len(prompt) :], request.cached_tokens
        raise AssertionError("the hand-off made no progress")

    def _create_worker(self, name, pages, size, stages, clock, config):
        local, layout = self._engines[name], self.identity.fingerprint.layout
        memory = local.loaded.kv.view(torch.uint8).view(-1)
        pools = SimpleNamespace(
            layout=layout,
            size=1,
            stages=1,
            page_bytes=[layout.page_bytes],
            read=lambda rank, offset, size: memory[offset : offset + size],
            write=lambda rank, offset, data: memory[offset : offset + len(data)].copy_(data),
        )
        return Worker(name, local.engine, pools, self._transport, clock)
