"""What all parts of one run share: time, chance, the faults that are in force, and the tally."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from random import Random
from typing import Literal

from .scenario import Scenario
from .timeline import Timeline

# Faults that last a while, and strike what passes in that time.
Trouble = Literal[
    "messages delayed",
    "messages repeated",
    "messages dropped",
    "hand-off link cut",
    "token link stalled",
    "writes late",
    "writes fail",
    "writes damaged",
    "step slow",
    "step hung",
]

_SECRET = re.compile(r"ticket=\d+, ")  # the one thing that the seed does not fix; it is only ever compared


@dataclass
class Tally:
    runs: Counter[str] = field(default_factory=Counter)  # by climate
    requests: Counter[str] = field(default_factory=Counter)  # by how they ended
    faults: Counter[str] = field(default_factory=Counter)  # that struck while a request was open
    effects: Counter[str] = field(default_factory=Counter)
    transitions: set[tuple[Enum, Enum]] = field(default_factory=set)

    def add(self, other: "Tally") -> None:
        for name, counts in vars(self).items():
            counts.update(vars(other)[name])


@dataclass(eq=False)
class _Spell:
    trouble: Trouble
    host: str | None  # None is everywhere
    share: float
    until: float
    has_struck: bool = False


class World(Timeline):
    def __init__(
        self, seed: int, trace: Callable[[str], None] | None, scenario: Scenario | None = None
    ) -> None:
        super().__init__()
        self.random = Random(seed)
        self.scenario = scenario or Scenario.draw(self.random)
        self.tally = Tally(runs=Counter([self.scenario.climate]))
        self.open_requests = 0
        self.calm_at = 0.0  # when all that has struck so far will be over
        self.spells: list[_Spell] = []
        self.trace = trace

    def note(self, who: object, *what: object) -> None:
        if self.trace:
            self.trace(_SECRET.sub("", f"{self.now:9.4f} {who}: {' '.join(map(str, what))}"))

    def about(self, duration_s: float) -> float:
        return duration_s * (0.5 + self.random.random())

    def outage_s(self) -> float:
        """Most are short. Some outlast the router's time-out, and some the hand-off's too."""
        scenario = self.scenario
        silence_s = scenario.router_settings.health_check_timeout_secs
        return self.random.uniform(0, self.random.choice([0.1, 0.6, 2 * silence_s, 2 * scenario.timeout_s]))

    def count_fault(self, name: str, where: object) -> bool:
        self.note(where, "FAULT:", name)
        if self.open_requests:
            self.tally.faults[name] += 1
        return bool(self.open_requests)

    def disturb(self, duration_s: float) -> None:
        self.calm_at = max(self.calm_at, self.now + duration_s)

    def cast(self, trouble: Trouble, host: str | None, share: float, duration_s: float) -> None:
        self.note(host or "everywhere", f"{trouble} with a chance of {share} for {duration_s:.3f} s")
        self.spells.append(spell := _Spell(trouble, host, share, self.now + duration_s))
        self.later(duration_s, lambda: self.spells.remove(spell) if spell in self.spells else None)

    def strikes(self, trouble: Trouble, *hosts: str) -> float:
        """How long the trouble still lasts, if it strikes this time, and otherwise 0."""
        for spell in self.spells:
            if (
                spell.trouble == trouble
                and spell.host in (None, *hosts)
                and self.random.random() < spell.share
            ):
                spell.has_struck = spell.has_struck or self.count_fault(trouble, " and ".join(hosts))
                return spell.until - self.now
        return 0.0
