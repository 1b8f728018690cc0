"""The real scheduler and tiers, over a model whose tokens depend on its pages, with copies that land late."""

from collections import defaultdict

from support.stand_ins import check_events, stand_in_engine
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE
from twostroke.engine.hicache.backpressure import StorageConfig
from twostroke.engine.hicache.commands import CopyResult
from twostroke.engine.hicache.controller import HiCacheController
from twostroke.engine.request import Request

PROMPT = [token % 50 for token in range(20 * PAGE_SIZE + 1)]
STORAGE = StorageConfig(batch_pages=2, stops_if_slower=False)
GARBAGE = [-9] * PAGE_SIZE


class Bench:
    """An order does all its work at the moment that it ends, so a page that is reused too early shows."""

    def __init__(self, store=None, pages=32, slots=64, plan=STORAGE, keeps_answers=True, **limits):
        self.now, self.store, self.orders, self.stuck, self.error = 0.0, store, [], set(), ""
        self.engine = stand_in_engine(pages, lambda: self.now, **limits)
        self.scheduler, self.stats = self.engine.scheduler, self.engine.scheduler.stats
        self.host, self.events = [GARBAGE] * slots, defaultdict(list)
        plan = None if store is None else plan
        self.tiers = HiCacheController(
            self.scheduler,
            slots,
            lambda *order: self.orders.append(order),
            plan,
            lambda: self.now,
            lambda: keeps_answers,
        )

    def add(self, prompt, sampling=None, **fields):
        self.scheduler.add(request := Request("r", list(prompt), sampling or Sampling(1), **fields))
        request.request_id = str(request.serial)
        return request

    def end(self, index):
        order, done = self.orders.pop(index)
        memory, moved = self.engine.executor.memory, 0
        if order.kind == "read":
            for slot in order.slots:
                self.host[slot] = GARBAGE
        if self.error and order.hashes:
            return done(CopyResult(0, self.error))
        if order.kind == "remove":
            for page_hash in order.hashes:
                self.store.pop(page_hash, None)
            return done(CopyResult(len(order.hashes)))
        for slot, other in zip(order.slots, order.pages or order.hashes, strict=True):
            if order.kind == "offload":
                self.host[slot] = memory[other].copy()
            elif order.kind == "load":
                memory[other][:] = self.host[slot]
            elif order.kind == "write":
                self.store[other] = self.host[slot]
            elif other in self.store:
                self.host[slot] = self.store[other]
            else:
                break
            moved += 1
        return done(CopyResult(moved))

    def turn(self, duration_s=0.01):
        self.now += duration_s
        self.tiers.turn()
        self.engine.turn()
        for request, event in self.scheduler.outbox:
            self.events[request.request_id].append(event)
        self.scheduler.outbox.clear()
        self.tiers.tick()
        if self.scheduler.idle:
            self.scheduler.pool.audit(self.tiers.owned_pages())

    def run(self, until=None):
        for _ in range(5000):
            if until() if until else self.scheduler.idle and not (self.orders or self.tiers.pending_pages):
                return
            for index in reversed(range(len(self.orders))):
                if self.orders[index][0].kind not in self.stuck:
                    self.end(index)
            self.turn()
        raise AssertionError("it is stuck")

    def answer(self, prompt=PROMPT, **fields):
        """Returns the cached tokens."""
        request = self.add(prompt, **fields)
        self.run(lambda: request.finished)
        check_events(self.events[request.request_id], prompt, Sampling(1))
        return request.cached_tokens

    def evict(self):
        self.run()
        assert self.scheduler.pool.flush()
