"""Which tokenizer the router uses for a worker. Equal ones are one object, which is how versions compare."""

import asyncio
from collections.abc import Sequence

from ..common.api.tokenizer import Tokenizer, load_tokenizer
from ..common.errors import SetupError
from ..common.messages import WorkerInfo
from .workers import Worker


async def tokenizer_for(info: WorkerInfo, workers: Sequence[Worker], given_path: str | None) -> Tokenizer:
    """Of all the paths that the workers of one fingerprint name, the router need only be able to read one."""
    known = [worker for worker in workers if worker.life]
    peers = [worker for worker in known if worker.info.fingerprint == info.fingerprint]
    for peer in peers:
        if given_path or peer.info.tokenizer_path == info.tokenizer_path:
            return peer.model.tokenizer
    try:
        others = {worker.model.tokenizer for worker in known}
        return await asyncio.to_thread(_load, given_path or info.tokenizer_path, others)
    except SetupError:
        if not peers:
            raise
        return peers[0].model.tokenizer


def _load(path: str, others: set[Tokenizer]) -> Tokenizer:
    loaded = load_tokenizer(path)
    return next((other for other in others if other.digest == loaded.digest), loaded)
