"""The real scheduler and HiCache controller over the simulator's model, with copies that the test ends."""

from collections import defaultdict

from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE
from twostroke.engine.hicache.backpressure import StorageConfig
from twostroke.engine.hicache.commands import CopyResult
from twostroke.engine.hicache.controller import HiCacheController
from twostroke.engine.request import Request

from .simulated_engine import check_events, simulated_engine

PROMPT = [token % 50 for token in range(20 * PAGE_SIZE + 1)]
STORAGE = StorageConfig(batch_pages=2, recompute_if_faster=False)
GARBAGE = [-9] * PAGE_SIZE


class HiCacheHarness:
    """An engine with HiCache, in virtual time. `store` is a dict that stands for storage, or None.

    A copy command does all its work at the moment that it ends, so reusing a page too early gives wrong
    tokens. Commands of the kinds in `stuck` do not end, and storage commands fail while `error` is set.
    """

    def __init__(self, store=None, pages=32, slots=64, storage=STORAGE, offloads_outputs=True, **limits):
        self.now, self.store, self.commands, self.stuck, self.error = 0.0, store, [], set(), ""
        self.engine = simulated_engine(pages, lambda: self.now, **limits)
        self.scheduler, self.stats = self.engine.scheduler, self.engine.scheduler.stats
        self.host, self.events = [GARBAGE] * slots, defaultdict(list)
        storage = None if store is None else storage
        self.tiers = HiCacheController(
            self.scheduler,
            slots,
            lambda *command: self.commands.append(command),
            storage,
            lambda: self.now,
            lambda: offloads_outputs,
        )

    def add(self, prompt, sampling=None, **fields):
        self.scheduler.add(request := Request("r", list(prompt), sampling or Sampling(1), **fields))
        request.request_id = str(request.serial)
        return request

    def end(self, index):
        """Carries out one of the commands in flight, and reports its result."""
        command, done = self.commands.pop(index)
        memory, moved = self.engine.executor.memory, 0
        if command.kind == "read":
            for slot in command.slots:
                self.host[slot] = GARBAGE
        if self.error and command.hashes:
            return done(CopyResult(0, self.error))
        if command.kind == "remove":
            for page_hash in command.hashes:
                self.store.pop(page_hash, None)
            return done(CopyResult(len(command.hashes)))
        for slot, other in zip(command.slots, command.pages or command.hashes, strict=True):
            if command.kind == "offload":
                self.host[slot] = memory[other].copy()
            elif command.kind == "load":
                memory[other][:] = self.host[slot]
            elif command.kind == "write":
                self.store[other] = self.host[slot]
            elif other in self.store:
                self.host[slot] = self.store[other]
            else:
                break
            moved += 1
        return done(CopyResult(moved))

    def advance(self, duration_s=0.01):
        self.now += duration_s
        self.tiers.advance()
        self.engine.advance()
        for request, event in self.scheduler.outbox:
            self.events[request.request_id].append(event)
        self.scheduler.outbox.clear()
        self.tiers.tick()
        if self.scheduler.idle:
            self.scheduler.pool.audit(self.tiers.owned_pages())

    def run(self, until=None):
        """Ends commands and runs the engine until the condition holds, or else until all is idle."""
        for _ in range(5000):
            if until() if until else self.scheduler.idle and not (self.commands or self.tiers.pending_pages):
                return
            for index in reversed(range(len(self.commands))):
                if self.commands[index][0].kind not in self.stuck:
                    self.end(index)
            self.advance()
        raise AssertionError("the engine made no progress")

    def answer(self, prompt=PROMPT, **fields):
        """Runs one request, checks its tokens, and returns how many came from a cache."""
        request = self.add(prompt, **fields)
        self.run(lambda: request.finished)
        check_events(self.events[request.request_id], prompt, Sampling(1))
        return request.cached_tokens

    def evict(self):
        """Lets all copies end, and then empties the prefix cache of the device only."""
        self.run()
        assert self.scheduler.pool.flush()
